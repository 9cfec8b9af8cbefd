"""Packing (history, item) pairs into the users x candidates grids that the network takes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dien_batch.tables._histories import windows
from dien_batch.tables._vocabulary import UNKNOWN, Indices

# Candidate counts within this ratio of each other share a grid, which bounds its padding.
_WIDTH_RATIO = 1.2


@dataclass(frozen=True)
class Grid:
    history: Indices
    """[users, steps]"""
    lengths: Indices
    """[users]"""
    candidates: Indices
    """[users, candidates]"""
    real: NDArray[np.bool_]
    """[users, candidates]: false where a candidate is padding."""
    pairs: Indices
    """[real cells]: which pair each real cell holds."""


def pack_grids(
    events: Indices, ends: Indices, lengths: Indices, items: Indices, max_cells: int
) -> Iterator[Grid]:
    """Put each pair into exactly one grid of at most `max_cells`, with little padding.

    Args:
        events: [events], the flat array that histories are windows into.
        ends, lengths: [pairs], each pair's window. Pairs with one window must be adjacent.
        items: [pairs], each pair's candidate.
    """
    if len(items) == 0:
        return
    # A grid's row is a run of pairs with one window, cut where it would not fit into a grid.
    position = np.arange(len(items))
    run_start = np.maximum.accumulate(np.where(np.diff(ends, prepend=-1) != 0, position, 0))
    firsts = np.flatnonzero((position - run_start) % max_cells == 0)
    counts = np.diff(firsts, append=len(items))

    width_class = np.ceil(np.log(counts) / np.log(_WIDTH_RATIO))
    order = np.lexsort((lengths[firsts], width_class))
    for like_width in np.split(order, np.flatnonzero(np.diff(width_class[order])) + 1):
        users = max_cells // counts[like_width].max()
        for start in range(0, len(like_width), users):
            rows = like_width[start : start + users]
            first, columns = firsts[rows], np.arange(counts[rows].max())
            real = columns < counts[rows, None]
            pairs = (first[:, None] + columns)[real]
            candidates = np.full(real.shape, UNKNOWN, np.int64)
            candidates[real] = items[pairs]
            history = windows(events, ends[first], lengths[first])
            yield Grid(history, lengths[first], candidates, real, pairs)
