"""Packing rows into the users x candidates grids that the network takes."""

from collections.abc import Iterator

import numpy as np

from dien_batch.tables._vocabulary import Indices

# Candidate counts within this ratio of each other share a grid. A CPU pays for padding, and a
# GPU for each call.
_WIDTH_RATIOS = {"cpu": 1.2, "cuda": 2.5}
# The graph is vectorized over a grid's users, so a long list is cut into this many lines or more.
_MIN_LINES = 8


def pack_grids(
    groups: Indices, lengths: Indices, max_cells: int, device: str = "cpu"
) -> Iterator[Indices]:
    """Put each row into one grid of at most `max_cells`, among rows of like history length.

    Args:
        groups: [rows], sorted. Rows of one group share a user and a history.
        lengths: [rows], the length of each row's history.

    Yields:
        [users, candidates] row numbers. A short line is padded by repeating its last row.
    """
    if len(groups) == 0:
        return
    firsts = _line_starts(groups, max(max_cells // _MIN_LINES, 1))
    counts = np.diff(firsts, append=len(groups))

    width_class = np.ceil(np.log(counts) / np.log(_WIDTH_RATIOS[device]))
    order = np.lexsort((lengths[firsts], width_class))
    for like_width in np.split(order, np.flatnonzero(np.diff(width_class[order])) + 1):
        users = max_cells // counts[like_width].max()
        for start in range(0, len(like_width), users):
            lines = like_width[start : start + users, None]
            yield firsts[lines] + np.minimum(np.arange(counts[lines].max()), counts[lines] - 1)


def _line_starts(groups: Indices, max_width: int) -> Indices:
    """A grid's line is a group, or one of the equal parts of a group that is too wide."""
    starts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
    sizes = np.diff(starts, append=len(groups))
    parts = -(-sizes // max_width)
    group = np.repeat(np.arange(len(starts)), parts)
    part = np.arange(len(group)) - (parts.cumsum() - parts)[group]
    return starts[group] + part * sizes[group] // parts[group]
