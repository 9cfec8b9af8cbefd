"""Packing rows into the users x candidates grids that the network takes."""

import math
from collections.abc import Iterator

import numpy as np

from dien_batch.tables.columns._groups import expand_groups, group_starts
from dien_batch.tables.columns._vocabulary import Indices

# The graph is vectorized over a grid's users, so a long list is cut into this many lines or more.
_MIN_LINES = 8
# A grid of lanes has this many blocks of them, so that its histories are of like length and fit the
# cache. It takes more while they stay so, since each call has a cost of its own.
_BLOCKS, _LENGTH_RATIO, _MAX_STEPS = 4, 1.1, 2**14


def pack_grids(
    groups: Indices, lengths: Indices, max_cells: int, width_ratio: float = 1.2, lanes: int = 1
) -> Iterator[Indices]:
    """Put each row into one grid of at most `max_cells`, among rows of like history length.

    Args:
        groups: [rows], sorted. Rows of one group share a user and a history.
        lengths: [rows], the length of each row's history.
        width_ratio: users whose candidate counts are within this ratio may share a grid.
        lanes: for an engine that takes so many lines at once, and as long for fewer.

    Yields:
        [users, candidates] row numbers. A short line is padded by repeating its last row.
    """
    if len(groups) == 0:
        return
    max_width = max(max_cells // max(_MIN_LINES, lanes), 1)
    firsts = _line_starts(groups, min(max_width, math.ceil(len(groups) / lanes)))
    counts = np.diff(firsts, append=len(groups))

    width_class = np.ceil(np.log(counts) / np.log(width_ratio))
    order = np.lexsort((lengths[firsts], -width_class))
    # The widest come first, and fill their last lanes with narrower lines.
    cuts = np.unique((np.flatnonzero(np.diff(width_class[order])) // lanes + 1) * lanes)
    for like_width in np.split(order, cuts[cuts < len(order)]):
        users = max_cells // counts[like_width].max()
        if lanes > 1:
            users = max(users // lanes, 1) * lanes
        while len(like_width):
            lines = like_width[:users, None]
            if lanes > 1:
                lines = lines[: _of_like_length(lengths[firsts[lines[:, 0]]], lanes)]
            like_width = like_width[len(lines) :]
            columns = np.arange(counts[lines].max())
            yield firsts[lines] + np.minimum(columns, counts[lines] - 1)


def _of_like_length(lengths: Indices, lanes: int) -> int:
    """How many of these lines, from the first on, should share a grid."""
    longest = np.maximum.accumulate(lengths)
    steps = longest * np.arange(1, len(lengths) + 1)
    fitting = np.count_nonzero((longest <= _LENGTH_RATIO * lengths[0]) & (steps <= _MAX_STEPS))
    return max(math.ceil(fitting / lanes), _BLOCKS) * lanes


def _line_starts(groups: Indices, max_width: int) -> Indices:
    """A grid's line is a group, or one of the equal parts of a group that is too wide."""
    starts = group_starts(groups)
    sizes = np.diff(starts, append=len(groups))
    parts = np.ceil(sizes / max_width).astype(np.int64)
    group, part = expand_groups(parts)
    return starts[group] + part * sizes[group] // parts[group]
