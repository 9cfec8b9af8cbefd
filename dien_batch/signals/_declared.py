"""Each signal, declared once. A model stores the names of those that it was trained with."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dien_batch._config import TaskName
from dien_batch.retrieval import ItemStatistics
from dien_batch.signals import _items, _rates, _related, _seen, _trends
from dien_batch.signals._facts import Facts, Retrieved
from dien_batch.tables import NO_AS_OF, Encoders, Floats, Histories, Mask, Rows


@dataclass(frozen=True)
class Signal:
    """One or more columns of the input `signals`. Once released, its formula never changes."""

    count: Callable[[Facts], np.ndarray]
    """[rows] or [rows, columns]"""
    task: TaskName | None
    """Whose new models get it. None if only stored models have it."""
    source: Literal["history", "statistics", "counters"]
    """A user's history ends at the row's cut-off. Statistics are of the whole training log, and so
    have seen a training sample's answer. Counters have, if the cut-off is before their watermark.
    """
    about: Literal["user", "item", "pair"]
    needs_time: bool = False
    usual: tuple[float, float] = (0, 5)
    """Its range, for the inputs that export compares runtimes on."""


_ROWS_AT_ONCE = 2048  # so that rows stay in the cache while their columns are filled
_FLAG, _LIFT, _LOG_SHARE = (0, 1), (-2, 2), (-10, -3)
SIGNALS = {
    "popularity": Signal(_related.popularity, "next_item", "statistics", "item", usual=_LOG_SHARE),
    "recent_popularity": Signal(
        _related.recent_popularity, None, "statistics", "item", usual=_LOG_SHARE
    ),
    "covisitation": Signal(_related.covisitation, "next_item", "statistics", "pair"),
    "transition": Signal(_related.transition, "next_item", "statistics", "pair"),
    "seen": Signal(_seen.seen, "next_item", "history", "pair", usual=_FLAG),
    "times_seen": Signal(_seen.times_seen, "next_item", "history", "pair"),
    "age": Signal(_seen.age, "next_item", "history", "pair"),
    "is_latest": Signal(_seen.is_latest, "next_item", "history", "pair", usual=_FLAG),
    "history_length": Signal(_seen.history_length, "next_item", "history", "user"),
    "time_since_seen": Signal(_seen.time_since_seen, "next_item", "history", "pair", True),
    "recency": Signal(_seen.recency, "next_item", "history", "pair", True, (-5, 2)),
    "has_moment": Signal(_seen.has_moment, "next_item", "history", "user", True, _FLAG),
    "wait": Signal(_seen.wait, "next_item", "history", "user", True, (0, 8)),
    "seen_as": Signal(_seen.seen_as, "next_item", "history", "pair"),
    "taste": Signal(_related.taste, None, "statistics", "pair"),
    "repeat_lift": Signal(_related.repeat_lift, None, "statistics", "item", usual=_LIFT),
    "is_new": Signal(_items.is_new, None, "statistics", "item", usual=_FLAG),
    "trend": Signal(_items.trend, None, "statistics", "item", True, _LIFT),
    "launch": Signal(_items.launch, None, "statistics", "item", True, _FLAG),
    "habits": Signal(_seen.habits, None, "history", "user"),
    "frequency": Signal(_seen.frequency, "next_item", "history", "pair", usual=(0, 2)),
    "overdue": Signal(_seen.overdue, None, "history", "pair", True, _LIFT),
    "own_counts": Signal(_seen.own_counts, "next_item", "history", "pair", True),
    "favorites": Signal(_related.favorites, "next_item", "history", "pair"),
    "cooccurrence": Signal(_related.cooccurrence, "next_item", "statistics", "pair", usual=_LIFT),
    "is_trained": Signal(_trends.is_trained, "next_item", "statistics", "item", usual=_FLAG),
    "is_described": Signal(_trends.is_described, "next_item", "statistics", "item", usual=_FLAG),
    "has_events": Signal(_trends.has_events, "next_item", "statistics", "item", usual=_FLAG),
    "decayed_counts": Signal(_trends.decayed_counts, "next_item", "statistics", "item"),
    "decayed_shares": Signal(
        _trends.decayed_shares, "next_item", "statistics", "item", usual=_LOG_SHARE
    ),
    "event_ages": Signal(_trends.event_ages, "next_item", "statistics", "item", True),
    "counts_distance": Signal(_trends.counts_distance, "next_item", "statistics", "user", True),
    "freshness": Signal(_items.freshness, "click", "counters", "user", True),
    "item_events": Signal(_items.item_events, None, "counters", "item", True),
    "item_recent_events": Signal(_items.item_recent_events, "click", "counters", "item", True),
    "item_shares": Signal(_items.item_shares, "click", "counters", "item", True),
    "item_rates": Signal(_items.item_rates, "click", "counters", "item", True, _LIFT),
    "item_ages": Signal(_items.item_ages, "click", "counters", "item", True),
    "user_events": Signal(_rates.user_events, None, "history", "user"),
    "user_pace": Signal(_rates.user_pace, "click", "history", "user", True, _LIFT),
    "user_activity": Signal(_rates.user_activity, "click", "history", "user", True),
    "user_rates": Signal(_rates.user_rates, "click", "history", "user", usual=_LIFT),
    "matches": Signal(_rates.matches, "click", "history", "pair", usual=(-2, 3)),
}


def choose_signals(facts: Facts, earlier: Collection[str] = ()) -> dict[str, int]:
    """Those that a new model gets, each with its number of columns. One row will tell.

    A model that starts from an `earlier` one's signals keeps those that new models go without.
    """
    encoders, is_older = facts.encoders, any(SIGNALS[name].task is None for name in earlier)
    widths = {
        name: _columns(signal, facts).shape[1]
        for name, signal in SIGNALS.items()
        if (name in earlier if is_older else signal.task == encoders.spec.task)
        and (encoders.spec.timing or not signal.needs_time)
    }
    return {name: width for name, width in widths.items() if width}


def declared_columns(encoders: Encoders) -> list[Signal]:
    """The declaration of each column of a model's signals."""
    return [SIGNALS[name] for name in encoders.spec.signal_columns]


def with_signals(
    rows: Rows,
    histories: Histories,
    statistics: ItemStatistics,
    encoders: Encoders,
    retrieved: Retrieved | None = None,
) -> Rows:
    """The rows with their `signals`. Those of one user and history should be neighbors."""
    rows = _at_next_visit(rows, statistics, encoders)
    if rows.signals is not None:
        return rows
    facts = Facts(rows, histories, statistics, encoders, retrieved=retrieved)
    values = count_signals(facts, encoders.spec.signals)
    if (too_early := is_before_watermark(rows, statistics, encoders)).any():
        from_counters = [signal.source == "counters" for signal in declared_columns(encoders)]
        values[np.ix_(too_early, np.array(from_counters))] = 0
    return replace(rows, signals=values)


def count_signals(facts: Facts, names: Iterable[str]) -> Floats:
    """[rows, columns]"""
    columns = [_columns(SIGNALS[name], facts) for name in names]
    values = np.empty((len(facts.rows), sum(x.shape[1] for x in columns)), np.float32)
    for start in range(0, len(values) if columns else 0, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        np.concatenate([x[rows] for x in columns], axis=1, out=values[rows])
    return values


def tells_unknown_items_apart(encoders: Encoders) -> bool:
    """Whether two items that the network never saw can differ in their signals."""
    return encoders.spec.task == "click" and bool(encoders.spec.signals)


def ranks_cold_items(encoders: Encoders) -> bool:
    """Whether the model can tell from an item's counts alone how good it is."""
    return tells_unknown_items_apart(encoders) or "has_events" in encoders.spec.signals


def is_before_watermark(rows: Rows, statistics: ItemStatistics, encoders: Encoders) -> Mask:
    """[rows]: those that must go without the counters, which may hold their answer."""
    if not any(SIGNALS[name].source == "counters" for name in encoders.spec.signals):
        return np.zeros(len(rows), bool)
    assert statistics.counters
    assert rows.as_of is not None
    return (rows.as_of != NO_AS_OF) & (rows.as_of < statistics.counters.watermark)


def random_signals(encoders: Encoders, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """[*shape, columns]: of the sizes that real ones have. Half of those that can be 0 are, and a
    flag is otherwise 1.
    """
    low, high = np.array([signal.usual for signal in declared_columns(encoders)]).T
    values = rng.uniform(low, high, (*shape, len(low)))
    values[..., (low == _FLAG[0]) & (high == _FLAG[1])] = 1
    is_zero = (rng.random(values.shape) < 0.5) & (low <= 0) & (high >= 0)
    return np.where(is_zero, 0, values).astype(np.float32)


def _at_next_visit(rows: Rows, statistics: ItemStatistics, encoders: Encoders) -> Rows:
    """A model of format 3 may take the watermark for a missing as-of time. If the user has been
    there since, it is the usual wait after their latest event.
    """
    if encoders.spec.legacy.usual_wait is None:
        return rows
    assert statistics.counters
    assert rows.as_of is not None
    moments, watermark = rows.as_of.copy(), statistics.counters.watermark
    missing = np.flatnonzero((moments == NO_AS_OF) & (rows.lengths > 0))
    latest = np.nan_to_num(rows.events["time"][rows.ends[missing] - 1], nan=NO_AS_OF)
    is_earlier = (latest < watermark) & (latest != NO_AS_OF)
    moments[missing] = np.where(is_earlier, watermark, latest + encoders.spec.legacy.usual_wait)
    return replace(rows, as_of=moments)


def _columns(signal: Signal, facts: Facts) -> np.ndarray:
    values = signal.count(facts)
    return values[:, None] if values.ndim == 1 else values
