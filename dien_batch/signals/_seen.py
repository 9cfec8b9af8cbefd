"""Whether, how often and how lately a user had this very item. Time is in typical gaps."""

import numpy as np

from dien_batch.signals._facts import Facts, shared
from dien_batch.tables import NO_MOMENT, Floats, Indices, Mask, group_starts

_SIGHTINGS = 32
_FORGETTING = 0.7
_MAX_COUNTED_VALUES = 16


def seen(facts: Facts) -> Mask:
    return _count_and_age(facts)[0] > 0


def times_seen(facts: Facts) -> Floats:
    return np.log1p(_count_and_age(facts)[0], dtype=np.float32)


def age(facts: Facts) -> Floats:
    return np.log1p(_count_and_age(facts)[1], dtype=np.float32)


def is_latest(facts: Facts) -> Mask:
    return seen(facts) & (_count_and_age(facts)[1] == 0)


def history_length(facts: Facts) -> Floats:
    return np.log1p(facts.rows.lengths, dtype=np.float32)


def has_moment(facts: Facts) -> Mask:
    return (facts.rows.moments != NO_MOMENT) & (facts.rows.lengths > 0)


def wait(facts: Facts) -> Floats:
    return np.log1p(_waits(facts))


def time_since_seen(facts: Facts) -> Floats:
    rows, values = _sightings(facts)[0], np.zeros(len(facts.rows), np.float32)
    firsts = group_starts(rows)
    values[rows[firsts]] = np.log1p(_lapses(facts)[firsts])
    return values


def recency(facts: Facts) -> np.ndarray:
    weights = (1 + _lapses(facts)) ** -_FORGETTING
    totals = np.bincount(_sightings(facts)[0], weights, len(facts.rows))
    return np.log(np.where(seen(facts), totals, 1))


def seen_as(facts: Facts) -> np.ndarray:
    """For each value of each event field that has few, the sightings with that value."""
    columns = [np.empty((len(facts.rows), 0))]
    for number, field in enumerate(facts.encoders.event):
        if field.size - 1 <= _MAX_COUNTED_VALUES:
            rows, events = _sightings(facts)
            cells = rows * field.size + facts.rows.events["features"][events, number]
            counts = np.bincount(cells, minlength=len(facts.rows) * field.size)
            columns.append(np.log1p(counts.reshape(-1, field.size)[:, 1:], dtype=np.float32))
    return np.hstack(columns)


@shared
def _count_and_age(facts: Facts) -> tuple[Indices, Indices]:
    return facts.histories.sightings(facts.rows.users, facts.known_items, facts.rows.ends)


@shared
def _sightings(facts: Facts) -> tuple[Indices, Indices]:
    """The row and the position of each row's latest events with its item, the newest first."""
    rows, again = facts.rows, np.flatnonzero(seen(facts))
    sighted, events = facts.histories.latest_sightings(
        rows.users[again], facts.known_items[again], rows.ends[again], _SIGHTINGS
    )
    return again[sighted], events


@shared
def _waits(facts: Facts) -> Floats:
    """[rows]: from the user's latest event to the moment of scoring, or 0."""
    rows, timing, chosen = facts.rows, facts.encoders.timing, has_moment(facts)
    assert timing
    assert rows.moments is not None
    waits = np.zeros(len(rows), np.float32)
    waits[chosen] = rows.moments[chosen] - rows.events["time"][rows.ends[chosen] - 1]
    return waits / timing.typical_gap


@shared
def _lapses(facts: Facts) -> np.ndarray:
    """From each of the `_sightings` to the moment of scoring."""
    (rows, events), times, timing = (
        _sightings(facts),
        facts.rows.events["time"],
        facts.encoders.timing,
    )
    assert timing
    latest = facts.rows.ends[rows] - 1
    lapses = _waits(facts)[rows] + (times[latest] - times[events]) / timing.typical_gap
    # Events without times count as one typical gap apart.
    return np.where(np.isnan(lapses), latest - events, lapses)
