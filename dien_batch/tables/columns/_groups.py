"""Rows that come in consecutive groups, such as each user's, without a loop over the groups."""

import numpy as np

from dien_batch.tables.columns._vocabulary import Indices, Mask


def positions_in_groups(groups: np.ndarray) -> Indices:
    """Each row's place in its group, from 0: [4, 4, 7, 7, 7] gives [0, 1, 0, 1, 2]."""
    starts = group_starts(groups)
    return np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups)))


def grouping_order(groups: np.ndarray) -> Indices:
    """The rows by group, and otherwise in their order. No group's number is negative.

    It is a radix sort, a byte at a time. NumPy's own sorts take three to eight times as long.
    """
    used = max(int(groups.max(initial=0)).bit_length() + 7 >> 3, 1)
    digits = np.ascontiguousarray(groups, groups.dtype.newbyteorder("<")).view(np.uint8)
    return np.lexsort(digits.reshape(-1, groups.itemsize).T[:used].copy())


def group_starts(groups: np.ndarray) -> Indices:
    """The first row of each group: [4, 4, 7, 7, 7] gives [0, 2]."""
    return np.flatnonzero(np.diff(groups, prepend=groups[:1] - 1))


def expand_groups(sizes: Indices) -> tuple[Indices, Indices]:
    """Each row's group and its place there: sizes [2, 0, 1] give [0, 0, 2] and [0, 1, 0]."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return groups, np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups]


def best_in_groups(groups: np.ndarray, values: np.ndarray, count: int) -> Indices:
    """The rows of each group's `count` largest values: by group, the largest first, ties in order.

    The values are float32 and not negative.
    """
    # Such floats sort as their bits do, so one integer key serves for both group and value.
    keys = (groups.astype(np.int64) << 32) - values.view(np.int32)
    order = np.argsort(keys, kind="stable")
    return order[positions_in_groups(groups[order]) < count]


def earlier_in_groups(groups: np.ndarray, chosen: Mask) -> Indices:
    """How many `chosen` rows come before each row in its group."""
    before = chosen.cumsum() - chosen
    return before - before[np.arange(len(groups)) - positions_in_groups(groups)]
