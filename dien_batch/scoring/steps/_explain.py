"""--explain: for each row, the main reason for its score and the history's items behind it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy

from dien_batch.retrieval import ItemStatistics
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.signals import covisitation_by_event, declared_columns
from dien_batch.tables import (
    UNKNOWN,
    Floats,
    Indices,
    Mask,
    Rows,
    best_in_groups,
    expand_groups,
    group_starts,
    restore_ids,
)

_REASONS = ("seen", "covisitation", "trending", "popular", "attention")
_SEEN, _COVISITATION, _TRENDING, _POPULAR, _ATTENTION, _NO_REASON = range(6)
_LEAST_GAIN = np.log(1.1)  # by which co-visitation must raise the logit to be the reason
_POPULAR_SHARE = 0.1  # this share of the items, those with most recent events, is popular
_TRENDING_RATIO = 2  # a trending item's share of recent events, over its share of all events
_TREND_EVENTS, _LEAST_TRENDING = 200, 2  # recent events that a trend needs: in all, and of the item
_NO_EVENT = -1


class _Credits(NamedTuple):
    """Triples of a row, an event of its history, and that event's weight in the row's score."""

    rows: Indices
    events: Indices
    weights: Floats


def explain(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Add each row's "explanation", if the options ask for one.

    It runs the model again on the selected rows, which costs less than explaining every candidate.
    """
    count = cohort.options.explain
    if not count:
        return batch
    rows, places = engine.distinct(batch.rows)
    reasons = _main_reasons(engine, cohort, rows)
    parts = [_strongest(cohort, part, count) for part in _credits(engine, cohort, rows, reasons)]
    others = np.flatnonzero(np.isin(reasons, [_TRENDING, _POPULAR]))
    parts.append(
        _Credits(others, np.full(len(others), _NO_EVENT), np.ones(len(others), np.float32))
    )
    credits = _Credits(*map(np.concatenate, zip(*parts, strict=True)))

    sizes = np.bincount(credits.rows, minlength=len(rows))
    owners, steps = expand_groups(sizes[places])
    by_row = np.argsort(credits.rows, kind="stable")
    chosen = by_row[(sizes.cumsum() - sizes)[places[owners]] + steps]
    events = pa.array(credits.events[chosen], mask=credits.events[chosen] == _NO_EVENT)
    items = pa.array(cohort.histories.events).take(events).fill_null(UNKNOWN).to_numpy()
    item_type = cohort.layout.item_type(cohort.log.schema)
    fields = {
        "item_id": restore_ids(cohort.items.decode(items), item_type),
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
    """[rows]: the first of `_REASONS` that holds. The most specific ones come first.

    "seen" and "covisitation" must also raise the score. So the model is run with and without the
    signals behind each of the two.
    """
    if "covisitation" not in engine.encoders.spec.signals:
        return np.full(len(rows), _ATTENTION)
    assert engine.retriever
    statistics, names = engine.retriever.statistics, engine.encoders.spec.signal_columns
    declared = declared_columns(engine.encoders)
    of_repeats = np.array([signal.about == "repeat" for signal in declared])
    of_pair = of_repeats | [signal.about == "pair" for signal in declared]
    of_others = of_pair & [signal.source == "statistics" for signal in declared]
    rows = engine.with_signals(rows, cohort.histories)
    assert rows.signals is not None

    def logits(some: Rows, kept: Mask | bool) -> np.ndarray:
        """With the columns of the signals that are not `kept` set to 0."""
        assert some.signals is not None
        scores = engine.values(
            "scores", replace(some, signals=some.signals * kept), cohort.histories
        )
        return scipy.special.logit(scores.astype(np.float64).clip(1e-30, 1 - 1e-9))

    network, covisited = logits(rows, ~of_pair), logits(rows, ~of_pair | of_others)
    is_seen = rows.signals[:, names.index("seen")] > 0
    if not cohort.options.only_seen:
        seen = np.flatnonzero(is_seen)
        is_seen[seen] = logits(rows[seen], True) > logits(rows[seen], ~of_repeats)
    items = np.where(rows.items < len(statistics.counts), rows.items, UNKNOWN)
    is_trending, is_popular = (
        marks[items] & (not cohort.options.without_popularity)
        for marks in _trending_and_popular(statistics)
    )
    holds = [
        is_seen,
        (covisited - network > _LEAST_GAIN) & (rows.signals[:, of_others] > 0).any(axis=1),
        is_trending,
        is_popular,
    ]
    reasons = np.select(holds, range(len(holds)), _ATTENTION)
    if "is_trained" in names:  # attention says nothing of an item that the network does not know
        is_trained, is_described, has_events = (
            rows.signals[:, names.index(x)] > 0
            for x in ("is_trained", "is_described", "has_events")
        )
        by_counts = np.where(
            has_events & (not cohort.options.without_popularity), _POPULAR, _NO_REASON
        )
        reasons = np.where(
            (reasons == _ATTENTION) & ~(is_trained | is_described), by_counts, reasons
        )
    return reasons


def _trending_and_popular(statistics: ItemStatistics) -> tuple[Mask, Mask]:
    """[items]: which are trending, and which are popular.

    A trend is read at the shortest half-life that has enough events. The next shorter half-life
    shows whether it is already over.
    """
    counts = recent = latest = statistics.recent_counts
    if counters := statistics.counters:
        reading = counters.read(statistics.catalog.ids)
        place = int(np.append(reading.totals[0, :-2, 0] >= _TREND_EVENTS, True).argmax())
        recent, latest = (np.append(0, reading.counts[:, x, 0]) for x in (place, max(place - 1, 0)))
    shares = statistics.counts / max(statistics.counts.sum(), 1)
    is_trending = recent > np.maximum(_TRENDING_RATIO * shares * recent.sum(), _LEAST_TRENDING)
    is_trending &= latest > shares * latest.sum()
    return is_trending, counts > np.quantile(counts, 1 - _POPULAR_SHARE)


def _credits(engine: Engine, cohort: Cohort, rows: Rows, reasons: Indices) -> Iterator[_Credits]:
    """For the rows whose reason is in their history. All credits of a row are in one part."""
    own = np.flatnonzero(reasons == _SEEN)
    row, events = cohort.histories.latest_interactions(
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
        attended = np.minimum(rows.lengths[numbers], attention.shape[-1])  # the latest events
        row, steps = expand_groups(attended)
        first_events = rows.ends[numbers] - attended
        weights = attention.reshape(grid.size, -1)[cells[row], steps]
        yield _Credits(numbers[row], first_events[row] + steps, weights)


def _strongest(cohort: Cohort, credits: _Credits, count: int) -> _Credits:
    """Each row's `count` items with most credit, each as its latest event. Later wins a tie."""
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
