"""Vectorized operations on rows that come in consecutive groups, such as each user's rows."""

import numpy as np

from dien_batch.tables.columns._vocabulary import Indices, Mask


def starts_a_group(key: np.ndarray, *more_keys: np.ndarray) -> Mask:
    """Whether each row differs from the row before it in any key. The first row does."""
    is_first = np.ones(len(key), bool)
    is_first[1:] = key[1:] != key[:-1]
    for other in more_keys:
        is_first[1:] |= other[1:] != other[:-1]
    return is_first


def group_starts(groups: np.ndarray) -> Indices:
    """The first row of each group: [4, 4, 7, 7, 7] gives [0, 2]."""
    return starts_a_group(groups).nonzero()[0]


def positions_in_groups(groups: np.ndarray) -> Indices:
    """Each row's position in its group, from 0: [4, 4, 7, 7, 7] gives [0, 1, 0, 1, 2]."""
    starts = group_starts(groups)
    sizes = np.concatenate([starts[1:], [len(groups)]])[: len(starts)] - starts
    return np.arange(len(groups)) - starts.repeat(sizes)


def expand_groups(sizes: Indices) -> tuple[Indices, Indices]:
    """Each row's group and its position there: sizes [2, 0, 1] give [0, 0, 2] and [0, 1, 0]."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return groups, np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups]


def earlier_in_groups(groups: np.ndarray, chosen: Mask) -> Indices:
    """How many `chosen` rows come before each row in its group."""
    before = chosen.cumsum() - chosen
    return before - before[np.arange(len(groups)) - positions_in_groups(groups)]


def distinct_indices(indices: Indices) -> tuple[Indices, Indices]:
    """`np.unique` with its inverse, for indices into a vocabulary. It needs no sort."""
    is_used = np.zeros(indices.max(initial=0) + 1, bool)
    is_used[indices] = True
    used, places = is_used.nonzero()[0], np.empty(len(is_used), np.int32)
    places[used] = np.arange(len(used))
    return used, places[indices].astype(np.int64)


def is_in_sorted(values: np.ndarray, ordered: np.ndarray) -> Mask:
    """`np.isin`, for an `ordered` array that is sorted already and need not be sorted again."""
    if len(ordered) == 0:
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def grouping_order(groups: np.ndarray) -> Indices:
    """A stable argsort of integers that are not negative.

    It is a radix sort, a byte at a time. NumPy's own sorts take three to eight times as long.
    """
    bytes_used = max((int(groups.max(initial=0)).bit_length() + 7) // 8, 1)
    digits = np.ascontiguousarray(groups, groups.dtype.newbyteorder("<")).view(np.uint8)
    return np.lexsort(digits.reshape(-1, groups.itemsize).T[:bytes_used].copy())


def best_in_groups(groups: np.ndarray, values: np.ndarray, count: int) -> Indices:
    """The rows of each group's `count` largest values, which must be float32 and not negative.

    They come by group, with the largest value first, and ties in the order of the rows.
    """
    # Such floats sort as their bits do. With the row's number in the low bits no two keys are
    # equal, so NumPy's fastest sort will do, although it is not stable.
    keys = np.arange(len(values)) - (values.view(np.int32).astype(np.int64) << 32)
    keys.sort()
    order = keys & 0xFFFF_FFFF
    order = order[grouping_order(groups[order])]
    return order[positions_in_groups(groups[order]) < count]
