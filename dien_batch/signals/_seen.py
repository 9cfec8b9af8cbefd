"""Signals of the user's earlier events with the row's own item, which are called its *repeats*.

An event's *age* is the number of the user's baskets after it. Its *lapse* is the time from it to
the as-of time, in units of the typical gap between two events of a user.
"""

import numpy as np

from dien_batch.retrieval import cached
from dien_batch.signals._facts import Facts
from dien_batch.tables import NO_AS_OF, Floats, Indices, Mask, group_starts

MAX_REPEATS = 32
"""Most signals read only this many of a row's latest repeats."""


def seen(facts: Facts) -> Mask:
    return _count_and_age(facts)[0] > 0


def times_seen(facts: Facts) -> Floats:
    return np.log1p(_count_and_age(facts)[0], dtype=np.float32)


def age(facts: Facts) -> Floats:
    """The age of the latest repeat, or 0."""
    return np.log1p(_count_and_age(facts)[1], dtype=np.float32)


def is_latest(facts: Facts) -> Mask:
    """Whether the item is in the user's latest basket."""
    counts, ages = _count_and_age(facts)
    return (counts > 0) & (ages == 0)


def has_moment(facts: Facts) -> Mask:
    """Whether the row has an as-of time, and an event before it."""
    return (facts.rows.as_of != NO_AS_OF) & (facts.rows.lengths > 0)


def wait(facts: Facts) -> Floats:
    """The lapse of the user's latest event with any item, or 0."""
    return np.log1p(_waits(facts))


def time_since_seen(facts: Facts) -> Floats:
    """The lapse of the latest repeat, or 0."""
    rows, _ = repeats(facts, MAX_REPEATS)
    values, latest = np.zeros(len(facts.rows), np.float32), group_starts(rows)
    values[rows[latest]] = np.log1p(lapses(facts, MAX_REPEATS)[latest])
    return values


def recency(facts: Facts) -> np.ndarray:
    """The log of a sum over the repeats, whose weight falls as a power of their lapse."""
    rows, _ = repeats(facts, MAX_REPEATS)
    totals = np.bincount(rows, (1 + lapses(facts, MAX_REPEATS)) ** -0.7, len(facts.rows))
    return np.log(np.where(seen(facts), totals, 1))


def seen_as(facts: Facts) -> np.ndarray:
    """The repeats with each value of each event feature that has up to 16, such as the action."""
    columns = [np.empty((len(facts.rows), 0))]
    for number, field in enumerate(facts.encoders.event):
        if field.size - 1 <= 16:
            rows, events = repeats(facts, MAX_REPEATS)
            cells = rows * field.size + facts.rows.events["features"][events, number]
            counts = np.bincount(cells, minlength=len(facts.rows) * field.size)
            columns.append(np.log1p(counts.reshape(-1, field.size)[:, 1:], dtype=np.float32))
    return np.concatenate(columns, axis=1)


def frequency(facts: Facts) -> np.ndarray:
    """[rows, 5]: the repeats, decayed by their age at three rates; the repeats per basket; and the
    repeats per basket since the earliest of them.
    """
    (rows, events), size = repeats(facts, MAX_REPEATS), len(facts.rows)
    ages = facts.histories.ages(events, facts.rows.ends[rows])
    decayed = [np.bincount(rows, decay**ages, size) for decay in (0.5, 0.8, 0.95)]
    baskets_since = np.zeros(size)
    np.maximum.at(baskets_since, rows, ages + 1)
    overall = _count_and_age(facts)[0] / (count_baskets(facts) + 1)
    lately = np.bincount(rows, minlength=size) / (baskets_since + 1)
    return np.log1p([*decayed, overall, lately]).T


def own_counts(facts: Facts) -> np.ndarray:
    """[rows, 3]: the days with a repeat, decayed by each of the counters' longest half-lives.

    It counts days, since one evening of replays says less than as many plays over a week.
    """
    spec, (rows, events) = facts.encoders.spec, repeats(facts, 200)
    assert spec.timing
    days = facts.rows.events["time"][events] // spec.recipe.day
    ends_day = np.ones(len(rows), bool)
    ends_day[1:] = (days[1:] != days[:-1]) | (rows[1:] != rows[:-1])
    rows, ages = rows[ends_day], lapses(facts, 200)[ends_day] * spec.timing.typical_gap
    weights = [np.exp2(-ages / half_life) for half_life in spec.recipe.half_lives[-3:]]
    return np.log1p([10 * np.bincount(rows, each, len(facts.rows)) for each in weights]).T


def count_baskets(facts: Facts) -> Indices:
    """[rows]: how many baskets the user has."""
    rows, histories = facts.rows, facts.histories
    starts = histories.starts[histories.known_users(rows.users)]
    return histories.baskets[rows.ends] - histories.baskets[starts]


@cached
def repeats(facts: Facts, limit: int) -> tuple[Indices, Indices]:
    """[repeats]: the row and the position of each row's latest `limit` repeats, newest first."""
    rows, repeated = facts.rows, seen(facts).nonzero()[0]
    owners, events = facts.histories.latest_interactions(
        rows.users[repeated], facts.known_items()[repeated], rows.ends[repeated], limit
    )
    return repeated[owners], events


@cached
def lapses(facts: Facts, limit: int) -> np.ndarray:
    """[repeats]: the lapse of each. Events without times count as one typical gap apart."""
    (rows, events), timing = repeats(facts, limit), facts.encoders.spec.timing
    assert timing
    times, latest = facts.rows.events["time"], facts.rows.ends[rows] - 1
    values = _waits(facts)[rows] + (times[latest] - times[events]) / timing.typical_gap
    return np.where(np.isnan(values), latest - events, values)


@cached
def _count_and_age(facts: Facts) -> tuple[Indices, Indices]:
    """[rows]: the number of all repeats, and the age of the latest."""
    return facts.histories.earlier_interactions(
        facts.rows.users, facts.known_items(), facts.rows.ends
    )


@cached
def _waits(facts: Facts) -> Floats:
    rows, timing, chosen = facts.rows, facts.encoders.spec.timing, has_moment(facts)
    assert timing
    assert rows.as_of is not None
    waits = np.zeros(len(rows), np.float32)
    waits[chosen] = rows.as_of[chosen] - rows.events["time"][rows.ends[chosen] - 1]
    return waits / timing.typical_gap
