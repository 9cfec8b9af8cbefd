"""The signals that only stored models of format 3 or earlier have. No new model gets them."""

from dataclasses import replace

import numpy as np

from dien_batch.retrieval import HistoryWeights
from dien_batch.signals._facts import FLAG, LIFT, LOG_SHARE, Facts, Signal
from dien_batch.signals._items import decayed_counts, has_events
from dien_batch.signals._seen import MAX_REPEATS, count_baskets, lapses, repeats
from dien_batch.tables import NO_AS_OF, Floats, group_starts

TASTE = HistoryWeights(baskets=50, decay=0.9)


def with_guessed_as_of(facts: Facts) -> Facts:
    """A model with a `usual_wait` takes the counters' watermark for a missing as-of time.

    For a user with an event since then, it takes that wait after their latest event.
    """
    rows, usual_wait = facts.rows, facts.encoders.spec.legacy.usual_wait
    if usual_wait is None:
        return facts
    assert facts.statistics.counters
    latest, watermark = facts.as_of_or_latest(), facts.statistics.counters.watermark
    guesses = np.where((latest < watermark) & (latest != NO_AS_OF), watermark, latest + usual_wait)
    as_of = np.where(rows.as_of == NO_AS_OF, guesses, latest)
    return replace(facts, rows=replace(rows, as_of=as_of))


def _recent_popularity(facts: Facts) -> Floats:
    return facts.statistics.log_shares[facts.known_items(), 1]


def _taste(facts: Facts) -> Floats:
    """An item-item cosine, summed over the history, relative to the user's best item."""
    values = np.zeros(len(facts.rows), np.float32)
    for query, rows, owners, items in facts.queries():
        related = query.related_items(facts.statistics.tastes, TASTE)
        best = np.zeros(len(query), np.float32)
        np.maximum.at(best, related.indices, related.data)
        values[rows] = related[owners, items] / np.where(best, best, 1)[owners]
    return np.log1p(30 * values)


def _repeat_lift(facts: Facts) -> Floats:
    assert facts.statistics.repeat_lifts is not None
    return facts.statistics.repeat_lifts[facts.known_items()]


def _trend(facts: Facts) -> Floats:
    """For each half-life, the item's events against those that its all-time share would give."""
    reading, places = facts.counters()
    counts, totals = reading.counts[..., 0], reading.totals[..., 0]
    expected = counts[:, -1:] * totals[:, :-1] / totals[:, -1:]
    return np.log((counts[:, :-1] + 1) / (expected + 1))[places]


def _launch(facts: Facts) -> Floats:
    """How recent the item's first and latest event are: 1 for just now, or if it has none."""
    reading, places = facts.counters()
    ages = reading.watermarks - np.column_stack([reading.first, reading.latest])
    half_lives = facts.encoders.spec.recipe.half_lives
    ages = np.where(np.isfinite(ages), ages, 0) / [half_lives[-1], half_lives[0]]
    return (1 / (1 + ages)).astype(np.float32)[places]


def _habits(facts: Facts) -> np.ndarray:
    """The user's baskets and events, and the share of those events that repeat an item."""
    rows, histories = facts.rows, facts.histories
    starts = histories.starts[histories.known_users(rows.users)]
    events, repeated = rows.ends - starts, histories.repeats[rows.ends] - histories.repeats[starts]
    return np.column_stack([*np.log1p([count_baskets(facts), events]), repeated / (events + 1)])


def _overdue(facts: Facts) -> np.ndarray:
    """For an item with repeats at several times: 1, and the log of the time since the latest over
    the mean time between them.
    """
    (rows, _), times = repeats(facts, MAX_REPEATS), lapses(facts, MAX_REPEATS)
    firsts, values = group_starts(rows), np.zeros((len(facts.rows), 2))
    counts = np.diff(firsts, append=len(rows))
    gaps = (times[firsts + counts - 1] - times[firsts]) / (counts - 1).clip(min=1)
    latest = firsts[gaps > 0]
    values[rows[latest], 0] = 1
    values[rows[latest], 1] = np.log1p(times[latest]) - np.log1p(gaps[gaps > 0])
    return values


def _user_events(facts: Facts) -> Floats:
    starts = facts.histories.starts[facts.histories.known_users(facts.rows.users)]
    return np.log1p(facts.rows.ends - starts, dtype=np.float32)


LEGACY_SIGNALS = {
    "recent_popularity": Signal(_recent_popularity, "statistics", "item", LOG_SHARE),
    "taste": Signal(_taste, "statistics", "pair"),
    "repeat_lift": Signal(_repeat_lift, "statistics", "item", LIFT),
    "is_new": Signal(lambda facts: ~has_events(facts), "statistics", "item", FLAG),
    "trend": Signal(_trend, "statistics", "item", LIFT, needs_time=True),
    "launch": Signal(_launch, "statistics", "item", FLAG, needs_time=True),
    "habits": Signal(_habits, "history", "user"),
    "overdue": Signal(_overdue, "history", "repeat", LIFT, needs_time=True),
    "item_events": Signal(decayed_counts, "counters", "item", needs_time=True),
    "user_events": Signal(_user_events, "history", "user"),
}
