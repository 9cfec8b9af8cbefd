"""Works on long arrays a part at a time. A part's size bounds memory, and changes no result."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dien_batch.tables.columns._times import Times
from dien_batch.tables.columns._vocabulary import Indices

SHARD_EVENTS = 1_000_000
SAMPLE_EVENTS = 1_000_000
"""Statistics that only describe a log, such as its typical gap, use about so many events."""


def slices(count: int) -> list[slice]:
    """Cuts `count` rows into parts. There is always one, so that an empty array keeps its type."""
    return [slice(*x) for x in pairwise([*range(0, max(count, 1), SHARD_EVENTS), count])]


def parts(values: np.ndarray) -> list[np.ndarray]:
    return [values[part] for part in slices(len(values))]


def time_parts(times: Times) -> list[Times]:
    return [Times(times.name, times.values[part]) for part in slices(len(times.values))]


def shard_spans(starts: Indices) -> list[slice]:
    """Like `slices`, but cut only between users. User u has rows `starts[u]:starts[u + 1]`."""
    firsts = [part.start for part in slices(starts[-1])]
    cuts = np.unique(starts[np.searchsorted(starts, firsts, side="right") - 1])
    return [slice(*x) for x in pairwise([*cuts.tolist(), int(starts[-1])])]


def by_shard(positions: Indices, spans: Sequence[slice]) -> list[Indices]:
    """Sorted positions, cut where the spans are. None of the parts is empty."""
    cuts = np.searchsorted(positions, [span.start for span in spans[1:]])
    return [part for part in np.split(positions, cuts) if len(part)]


def where(masks: Iterable[np.ndarray]) -> Iterator[Indices]:
    """`np.flatnonzero` of a mask that comes in parts."""
    first = 0
    for mask in masks:
        yield np.flatnonzero(mask) + first
        first += len(mask)


def tally(
    indices: Iterable[Indices],
    size: int,
    weights: Iterable[np.ndarray] | None = None,
    dtype: DTypeLike = np.int64,
) -> np.ndarray:
    """`np.bincount` of indices that come in parts."""
    totals, values = np.zeros(size, dtype), None if weights is None else iter(weights)
    for part in indices:
        np.add.at(totals, part, 1 if values is None else next(values).astype(dtype, copy=False))
    return totals


def sample_step(count: int) -> int:
    """A sample of `count` events takes one in so many. It is 1 for a small log."""
    return count // SAMPLE_EVENTS + 1


def sample_places(count: int) -> Indices:
    """One random position in each step. Evenly spaced ones could match a period in the log."""
    step = sample_step(count)
    places = np.arange(0, count, step)
    return places + np.random.default_rng(0).integers(np.minimum(count - places, step))


def take_in_parts(column: pa.ChunkedArray, positions: Indices) -> pa.ChunkedArray:
    """Replaces `column.take`, which would first copy all the chunks into one."""
    order, spans = np.argsort(positions, kind="stable"), slices(len(column))
    cuts = np.searchsorted(positions[order], [span.start for span in spans[1:]])
    wanted = zip(spans, np.split(positions[order], cuts), strict=True)
    taken = [x for span, own in wanted for x in column[span].take(own - span.start).chunks]
    return pa.chunked_array(taken, column.type).take(np.argsort(order))
