"""Choosing a new model's signals, and computing those of a model for some rows."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from dien_batch.retrieval import ItemStatistics
from dien_batch.signals._declared import CLICK_SIGNALS, NEXT_ITEM_SIGNALS, SIGNALS
from dien_batch.signals._facts import FLAG, Facts, Retrieved, Signal
from dien_batch.signals._legacy import LEGACY_SIGNALS, with_guessed_as_of
from dien_batch.tables import NO_AS_OF, Encoders, Floats, Histories, Mask, Rows

_ROWS_AT_ONCE = 2048  # so that rows stay in the CPU's cache while their columns are filled
_FROM_COUNTERS = {name for name, signal in SIGNALS.items() if signal.source == "counters"}


def choose_signals(facts: Facts, earlier: Collection[str] = ()) -> dict[str, int]:
    """A new model's signals, each with its number of columns. `facts` needs only one row.

    A warm start from an `earlier` model that has retired signals keeps that model's signals.
    """
    spec = facts.encoders.spec
    current = CLICK_SIGNALS if spec.task == "click" else NEXT_ITEM_SIGNALS
    names = earlier if LEGACY_SIGNALS.keys() & earlier else current
    usable = (name for name in names if spec.timing or not SIGNALS[name].needs_time)
    return {name: width for name in usable if (width := count_signals(facts, [name]).shape[1])}


def with_signals(
    rows: Rows,
    histories: Histories,
    statistics: ItemStatistics,
    encoders: Encoders,
    retrieved: Retrieved | None = None,
) -> Rows:
    """The rows with their `signals`. The rows of one user and history should be neighbors."""
    facts = with_guessed_as_of(Facts(rows, histories, statistics, encoders, retrieved=retrieved))
    if rows.signals is not None:
        return facts.rows
    values = count_signals(facts, encoders.spec.signals)
    if (too_early := is_before_watermark(facts.rows, statistics, encoders)).any():
        from_counters = np.array([name in _FROM_COUNTERS for name in encoders.spec.signal_columns])
        values[np.ix_(too_early, from_counters)] = 0
    return replace(facts.rows, signals=values)


def count_signals(facts: Facts, names: Iterable[str]) -> Floats:
    """[rows, columns]: the named signals side by side."""
    blocks = [SIGNALS[name].count(facts) for name in names]
    blocks = [block[:, None] if block.ndim == 1 else block for block in blocks]
    values = np.empty((len(facts.rows), sum([block.shape[1] for block in blocks])), np.float32)
    for start in range(0, len(values) if blocks else 0, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        np.concatenate([block[rows] for block in blocks], axis=1, out=values[rows])
    return values


def is_before_watermark(rows: Rows, statistics: ItemStatistics, encoders: Encoders) -> Mask:
    """[rows]: those that must go without the counters, since these may hold their answer."""
    if _FROM_COUNTERS.isdisjoint(encoders.spec.signals):
        return np.zeros(len(rows), bool)
    assert statistics.counters
    assert rows.as_of is not None
    return (rows.as_of != NO_AS_OF) & (rows.as_of < statistics.counters.watermark)


def declared_columns(encoders: Encoders) -> list[Signal]:
    """The declaration of each column of a model's signals."""
    return [SIGNALS[name] for name in encoders.spec.signal_columns]


def tells_unknown_items_apart(encoders: Encoders) -> bool:
    """Whether two items that are not in the model's catalog can differ in their signals."""
    return encoders.spec.task == "click" and bool(encoders.spec.signals)


def ranks_cold_items(encoders: Encoders) -> bool:
    """Whether the model can tell from an item's counts alone how good it is."""
    return tells_unknown_items_apart(encoders) or "has_events" in encoders.spec.signals


def random_signals(encoders: Encoders, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """[*shape, columns], in their typical ranges. Where a range includes 0, half are 0."""
    low, high = np.array([signal.typical_range for signal in declared_columns(encoders)]).T
    values = rng.uniform(low, high, (*shape, len(low)))
    values[..., (low == FLAG[0]) & (high == FLAG[1])] = 1
    is_zero = (rng.random(values.shape) < 0.5) & (low <= 0) & (high >= 0)
    return np.where(is_zero, 0, values).astype(np.float32)
