"""Packs rows into the users x candidates grids that the network takes.

Each *line* of a grid is one user's history with some of that user's candidates.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dien_batch.tables.columns._groups import expand_groups, group_starts
from dien_batch.tables.columns._vocabulary import Indices


@dataclass(frozen=True)
class _GridLimits:
    """The last three apply only to an engine with several lanes."""

    min_lines: int = 8
    """The graph is vectorized over lines, so a full grid should have at least so many."""
    min_blocks: int = 4
    """Each call has a fixed cost, so a grid takes at least so many times `lanes` lines."""
    length_ratio: float = 1.1
    """It takes more while its longest history is within this ratio of the first, to limit padding,
    and while all its histories together have at most `max_steps` steps, to fit the cache."""
    max_steps: int = 2**14


_LIMITS = _GridLimits()


def pack_grids(
    groups: Indices,
    lengths: Indices,
    max_cells: int,
    width_ratio: float = 1.2,
    lanes: int = 1,
    min_width: int = 1,
) -> Iterator[Indices]:
    """Puts each row into one grid of at most `max_cells`, with rows of similar history length.

    Args:
        groups: [rows], sorted. Rows of one group share a user and a history.
        lengths: [rows], the length of each row's history.
        width_ratio: users whose candidate counts are within this ratio may share a grid.
        lanes: how many lines the engine computes at once. Fewer take just as long.
        min_width: if there are few users, each is cut into several lines to fill the lanes. Those
            lines get about this many candidates or more.

    Yields:
        [users, candidates] row numbers. A short line is padded by repeating its last row.
    """
    if len(groups) == 0:
        return
    max_width = max(max_cells // max(_LIMITS.min_lines, lanes), 1)
    width_to_fill_lanes = max(math.ceil(len(groups) / lanes), min_width)
    firsts = _line_starts(groups, min(max_width, width_to_fill_lanes))
    counts = np.diff(firsts, append=len(groups))

    width_class = np.ceil(np.log(counts) / np.log(width_ratio))
    order = np.lexsort((lengths[firsts], -width_class))
    # The widest class comes first. Each fills up its last lanes with lines of the next class.
    cuts = np.unique((np.flatnonzero(np.diff(width_class[order])) // lanes + 1) * lanes)
    for similar in np.split(order, cuts[cuts < len(order)]):
        users = max_cells // counts[similar].max()
        if lanes > 1:
            users = max(users // lanes, 1) * lanes
        while len(similar):
            lines = similar[:users, None]
            if lanes > 1:
                lines = lines[: _lines_in_grid(lengths[firsts[lines[:, 0]]], lanes)]
            similar = similar[len(lines) :]
            columns = np.arange(counts[lines].max())
            yield firsts[lines] + np.minimum(columns, counts[lines] - 1)


def _lines_in_grid(lengths: Indices, lanes: int) -> int:
    """How many of these lines, from the first on, should share a grid."""
    longest = np.maximum.accumulate(lengths)
    steps = longest * np.arange(1, len(lengths) + 1)
    fits = (longest <= _LIMITS.length_ratio * lengths[0]) & (steps <= _LIMITS.max_steps)
    return max(math.ceil(np.count_nonzero(fits) / lanes), _LIMITS.min_blocks) * lanes


def _line_starts(groups: Indices, max_width: int) -> Indices:
    """The first row of each line. A group that is too wide is cut into equal lines."""
    starts = group_starts(groups)
    sizes = np.diff(starts, append=len(groups))
    parts = np.ceil(sizes / max_width).astype(np.int64)
    group, part = expand_groups(parts)
    return starts[group] + part * sizes[group] // parts[group]
