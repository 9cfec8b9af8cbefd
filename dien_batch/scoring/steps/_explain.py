"""The step that says which items of a history each score rests on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.signals import covisitation_by_event, declared_columns
from dien_batch.tables import (
    UNKNOWN,
    Floats,
    Indices,
    Rows,
    best_in_groups,
    expand_groups,
    group_starts,
    restore_ids,
)

_REASONS = ("attention", "covisitation", "seen", "popularity")
_ATTENTION, _COVISITATION, _SEEN, _POPULARITY = range(4)


class _Credits(NamedTuple):
    """How much each of some events counts for a row."""

    rows: Indices
    events: Indices
    weights: Floats


def explain(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Add each row's "explanation", if the options ask for one.

    It runs the model again, so that only the rows that are written pay for it.
    """
    count = cohort.options.explain
    if not count:
        return batch
    rows, places = engine.distinct(batch.rows)
    reasons = _main_reasons(engine, cohort, rows)
    parts = [_strongest(cohort, part, count) for part in _credits(engine, cohort, rows, reasons)]
    credits = _Credits(*map(np.concatenate, zip(*parts, strict=True)))

    sizes = np.bincount(credits.rows, minlength=len(rows))
    owners, steps = expand_groups(sizes[places])
    by_row = np.argsort(credits.rows, kind="stable")
    chosen = by_row[(sizes.cumsum() - sizes)[places[owners]] + steps]
    events = credits.events[chosen]
    fields = {
        "item_id": restore_ids(
            cohort.items.decode(cohort.histories.events[events]),
            cohort.layout.item_type(cohort.table.schema),
        ),
        "weight": credits.weights[chosen],
        "reason": pa.array(_REASONS).take(reasons[places[owners]]),
    }
    for name, column in cohort.histories.extras.items():
        taken = name.casefold() in fields
        fields[f"event_{name}" if taken else name] = column.take(events).combine_chunks()
    entries = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    offsets = np.append(0, sizes[places].cumsum())
    return batch.with_result("explanation", pa.ListArray.from_arrays(offsets, entries))


def _main_reasons(engine: Engine, cohort: Cohort, rows: Rows) -> Indices:
    """[rows]: which of `_REASONS` lifts each logit most above that of an item picked by chance.

    The model is asked with no signal of the pair, then with co-visitation, then with all.
    """
    if "covisitation" not in engine.encoders.signals:
        return np.full(len(rows), _ATTENTION)
    assert engine.retriever
    statistics, names = engine.retriever.statistics, engine.encoders.signal_columns
    declared = declared_columns(engine.encoders)
    of_pair = np.array([signal.about == "pair" for signal in declared])
    of_others = of_pair & [signal.source == "statistics" for signal in declared]
    rows = engine.with_signals(rows, cohort.histories)
    assert rows.signals is not None

    def logits(signals: Floats) -> np.ndarray:
        scores = engine.values("scores", replace(rows, signals=signals), cohort.histories)
        scores = scores.astype(np.float64).clip(1e-30, 1 - 1e-9)
        return np.log(scores / (1 - scores))

    network = logits(rows.signals * ~of_pair)
    covisited = logits(rows.signals * (~of_pair | of_others))
    items = np.where(rows.items < len(statistics.counts), rows.items, UNKNOWN)
    share = statistics.log_shares[items, 0]
    popularity = (share + np.log(len(statistics.counts))) * (not cohort.options.without_popularity)
    gains = np.column_stack(
        [network - share, covisited - network, logits(rows.signals) - covisited, popularity]
    )
    gains[~rows.signals[:, of_others].any(axis=1), _COVISITATION] = -np.inf
    gains[rows.signals[:, names.index("seen")] == 0, _SEEN] = -np.inf
    return gains.argmax(axis=1)


def _credits(engine: Engine, cohort: Cohort, rows: Rows, reasons: Indices) -> Iterator[_Credits]:
    """All credits of a row come together. A row that popularity explains has none."""
    own = np.flatnonzero(reasons == _SEEN)
    row, events = cohort.histories.latest_sightings(
        rows.users[own], rows.items[own], rows.ends[own], 1
    )
    yield _Credits(own[row], events, np.ones(len(row), np.float32))

    if len(own := np.flatnonzero(reasons == _COVISITATION)):
        assert engine.retriever
        row, events, values = covisitation_by_event(
            rows[own], cohort.histories, engine.retriever.statistics
        )
        yield _Credits(
            own[row], events, (values / np.bincount(row, values)[row]).astype(np.float32)
        )

    own = np.flatnonzero(reasons == _ATTENTION)
    for grid, attention in engine.run("attention", rows[own], cohort.histories):
        numbers, cells = np.unique(own[grid], return_index=True)  # a grid repeats rows as padding
        row, steps = expand_groups(rows.lengths[numbers])
        first_events = rows.ends[numbers] - rows.lengths[numbers]
        weights = attention.reshape(grid.size, -1)[cells[row], steps]
        yield _Credits(numbers[row], first_events[row] + steps, weights)


def _strongest(cohort: Cohort, credits: _Credits, count: int) -> _Credits:
    """Each row's `count` items with most credit, as their latest event. The later wins a tie."""
    if len(credits.rows) == 0:
        return credits
    keys = credits.rows * cohort.items.size + cohort.histories.events[credits.events]
    order = np.argsort(keys, kind="stable")
    starts = group_starts(keys[order])
    rows, latest = credits.rows[order[starts]], np.maximum.reduceat(credits.events[order], starts)
    weights = np.add.reduceat(credits.weights[order], starts)
    newest_first = np.argsort(-latest, kind="stable")
    best = newest_first[best_in_groups(rows[newest_first], weights[newest_first], count)]
    return _Credits(rows[best], latest[best], weights[best])
