"""Rows as the model sees them, and running the model over them in grids."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from dien_batch._errors import DienError
from dien_batch.scoring._graph import Model
from dien_batch.tables._grids import pack_grids
from dien_batch.tables._histories import windows
from dien_batch.tables._vocabulary import Indices


@dataclass(frozen=True)
class Queries:
    """Each array has one entry for each row."""

    users: Indices
    ends: Indices
    lengths: Indices
    """With `ends`, the row's history: a window into the flat events."""
    items: Indices
    profile: Indices
    context: Indices

    def __getitem__(self, rows: np.ndarray) -> "Queries":
        return Queries(*(getattr(self, field.name)[rows] for field in fields(self)))


def score_queries(model: Model, events: Indices, queries: Queries) -> NDArray[np.float32]:
    """[rows]. Equal queries are scored once, so they tie exactly and row order changes no bit."""
    distinct, inverse = _sort_distinct(queries)
    scores = np.full(len(distinct.items), np.nan, np.float32)
    for cells, output in _run(model, "scores", events, distinct):
        scores[cells] = output
    if np.isnan(scores).any():
        raise DienError("The model gave a score that is not a number. Export it again.")
    return scores[inverse]


def strongest_attention(
    model: Model, events: Indices, queries: Queries, count: int
) -> tuple[Indices, NDArray[np.float32]]:
    """Each row's `count` most attended steps and their weights, both [rows, count].

    The strongest comes first, and the later of two equals. Steps past a row's length are padding.
    """
    distinct, inverse = _sort_distinct(queries)
    steps = np.zeros((len(distinct.items), count), np.int64)
    weights = np.zeros(steps.shape, np.float32)
    for cells, attention in _run(model, "attention", events, distinct):
        real = np.arange(attention.shape[-1]) < distinct.lengths[cells, None]
        best = np.where(real, attention, -1).argsort(kind="stable")[..., ::-1][..., :count]
        steps[cells, : best.shape[-1]] = best
        weights[cells, : best.shape[-1]] = np.take_along_axis(attention, best, axis=-1)
    return steps[inverse], weights[inverse]


def _sort_distinct(queries: Queries) -> tuple[Queries, Indices]:
    """The distinct queries by user and history, and the place of each original among them."""
    keys = [*queries.context.T, queries.items, queries.ends, queries.users]
    # Narrow keys are sorted by radix, in linear time.
    order = np.lexsort([key.astype(np.min_scalar_type(key.max(initial=0))) for key in keys])
    first = np.any([np.diff(key[order], prepend=-1) != 0 for key in keys], axis=0)
    inverse = np.empty_like(order)
    inverse[order] = first.cumsum() - 1
    return queries[order[first]], inverse


def _group_keys(queries: Queries) -> Indices:
    return queries.users * (queries.ends.max(initial=0) + 1) + queries.ends


def _run(
    model: Model, output: str, events: Indices, queries: Queries
) -> Iterator[tuple[Indices, NDArray[np.float32]]]:
    grids = pack_grids(_group_keys(queries), queries.lengths, model.max_cells, model.device)
    calls = ((cells, _inputs(model, events, queries, cells)) for cells in grids)
    if model.device == "cpu":
        yield from ((cells, model.compute(output, inputs)) for cells, inputs in calls)
        return
    # The next grid is prepared while the GPU works on this one.
    with ThreadPoolExecutor(1) as gpu:
        started = ((cells, gpu.submit(model.compute, output, inputs)) for cells, inputs in calls)
        running = next(started, None)
        while running:
            (cells, result), running = running, next(started, None)
            yield cells, result.result()


def _inputs(model: Model, events: Indices, queries: Queries, cells: Indices) -> dict[str, Indices]:
    lines = cells[:, 0]
    inputs = {
        "history": windows(events, queries.ends[lines], queries.lengths[lines]),
        "lengths": queries.lengths[lines],
        "candidates": queries.items[cells],
    }
    if model.encoders.profile:
        inputs["profile"] = queries.profile[lines]
    if model.encoders.context:
        inputs["context"] = queries.context[cells]
    return inputs
