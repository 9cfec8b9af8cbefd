"""Whether, how often and how lately a user had this very item. Time is in typical gaps."""

import numpy as np

from dien_batch.signals._facts import Facts, shared
from dien_batch.tables import NO_AS_OF, Floats, Indices, Mask, group_starts

_SIGHTINGS, _OWN_EVENTS = 32, 200
_FORGETTING = 0.7
_DECAYS = 0.5, 0.8, 0.95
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


def habits(facts: Facts) -> np.ndarray:
    """The user's baskets and events, and the share of those events that repeat an item."""
    rows, histories = facts.rows, facts.histories
    starts = histories.starts[histories.known_users(rows.users)]
    events, repeats = rows.ends - starts, histories.repeats[rows.ends] - histories.repeats[starts]
    return np.column_stack([np.log1p(_baskets(facts)), np.log1p(events), repeats / (events + 1)])


def frequency(facts: Facts) -> np.ndarray:
    """The sightings, fading with each later basket at several rates; and their share of the user's
    baskets, of all and of those since the earliest sighting.
    """
    (rows, events), size = _sightings(facts), len(facts.rows)
    ages = facts.histories.ages(events, facts.rows.ends[rows])
    faded = [np.log1p(np.bincount(rows, decay**ages, size)) for decay in _DECAYS]
    counts, since = np.bincount(rows, minlength=size), np.zeros(size)
    np.maximum.at(since, rows, ages + 1)
    shares = _count_and_age(facts)[0] / (_baskets(facts) + 1), counts / (since + 1)
    return np.column_stack([*faded, *np.log1p(shares)])


def overdue(facts: Facts) -> np.ndarray:
    """For an item that the user took at several times: 1, and the log of the time since the latest
    over the mean time between them.
    """
    rows, lapses, values = _sightings(facts)[0], _lapses(facts), np.zeros((len(facts.rows), 2))
    firsts = group_starts(rows)
    counts = np.diff(firsts, append=len(rows))
    rhythms = (lapses[firsts + counts - 1] - lapses[firsts]) / (counts - 1).clip(min=1)
    again = firsts[rhythms > 0]
    values[rows[again], 0] = 1
    values[rows[again], 1] = np.log1p(lapses[again]) - np.log1p(rhythms[rhythms > 0])
    return values


def own_counts(facts: Facts) -> np.ndarray:
    """The days on which the user had the item, under each of the counters' three longest
    half-lives. One evening on repeat says less than as many plays over a week.
    """
    timing, recipe, (rows, events) = (
        facts.encoders.spec.timing,
        facts.encoders.spec.recipe,
        _latest(facts, _OWN_EVENTS),
    )
    assert timing
    days = facts.rows.events["time"][events] // recipe.day
    is_last = (np.diff(days, prepend=np.nan) != 0) | (np.diff(rows, prepend=-1) != 0)
    rows, ages = (
        rows[is_last],
        _time_since(facts, rows[is_last], events[is_last]) * timing.typical_gap,
    )
    counts = [
        np.bincount(rows, np.exp2(-ages / x), len(facts.rows)) for x in recipe.half_lives[-3:]
    ]
    return np.log1p(10 * np.column_stack(counts))


def has_moment(facts: Facts) -> Mask:
    return (facts.rows.as_of != NO_AS_OF) & (facts.rows.lengths > 0)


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
def _baskets(facts: Facts) -> Indices:
    """[rows]: how many the user has."""
    rows, histories = facts.rows, facts.histories
    starts = histories.starts[histories.known_users(rows.users)]
    return histories.baskets[rows.ends] - histories.baskets[starts]


@shared
def _count_and_age(facts: Facts) -> tuple[Indices, Indices]:
    return facts.histories.sightings(facts.rows.users, facts.known_items, facts.rows.ends)


@shared
def _sightings(facts: Facts) -> tuple[Indices, Indices]:
    return _latest(facts, _SIGHTINGS)


def _latest(facts: Facts, most: int) -> tuple[Indices, Indices]:
    """The row and the position of each row's latest events with its item, the newest first."""
    rows, again = facts.rows, np.flatnonzero(seen(facts))
    sighted, events = facts.histories.latest_sightings(
        rows.users[again], facts.known_items[again], rows.ends[again], most
    )
    return again[sighted], events


@shared
def _waits(facts: Facts) -> Floats:
    """[rows]: from the user's latest event to the moment of scoring, or 0."""
    rows, timing, chosen = facts.rows, facts.encoders.spec.timing, has_moment(facts)
    assert timing
    assert rows.as_of is not None
    waits = np.zeros(len(rows), np.float32)
    waits[chosen] = rows.as_of[chosen] - rows.events["time"][rows.ends[chosen] - 1]
    return waits / timing.typical_gap


@shared
def _lapses(facts: Facts) -> np.ndarray:
    return _time_since(facts, *_sightings(facts))


def _time_since(facts: Facts, rows: Indices, events: Indices) -> np.ndarray:
    """From some of the rows' events to the as-of time."""
    times, timing = facts.rows.events["time"], facts.encoders.spec.timing
    assert timing
    latest = facts.rows.ends[rows] - 1
    lapses = _waits(facts)[rows] + (times[latest] - times[events]) / timing.typical_gap
    # Events without times count as one typical gap apart.
    return np.where(np.isnan(lapses), latest - events, lapses)
