"""Packing rows into the users x candidates grids that the network takes."""

from collections.abc import Iterator

import numpy as np

from dien_batch.tables._vocabulary import Indices

# Candidate counts within this ratio of each other share a grid, which bounds its padding.
_WIDTH_RATIO = 1.2


def pack_grids(groups: Indices, lengths: Indices, max_cells: int) -> Iterator[Indices]:
    """Put each row into one grid of at most `max_cells`, among rows of like history length.

    Args:
        groups: [rows], sorted. Rows of one group share a user and a history.
        lengths: [rows], the length of each row's history.

    Yields:
        [users, candidates] row numbers. A short line is padded by repeating its last row.
    """
    if len(groups) == 0:
        return
    # A grid's line is a group, cut where it would not fit.
    position = np.arange(len(groups)) - np.searchsorted(groups, groups)
    firsts = np.flatnonzero(position % max_cells == 0)
    counts = np.diff(firsts, append=len(groups))

    width_class = np.ceil(np.log(counts) / np.log(_WIDTH_RATIO))
    order = np.lexsort((lengths[firsts], width_class))
    for like_width in np.split(order, np.flatnonzero(np.diff(width_class[order])) + 1):
        users = max_cells // counts[like_width].max()
        for start in range(0, len(like_width), users):
            lines = like_width[start : start + users, None]
            yield firsts[lines] + np.minimum(np.arange(counts[lines].max()), counts[lines] - 1)
