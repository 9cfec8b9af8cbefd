"""Complements: items that are taken in one visit more often than their popularity explains."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Histories,
    Indices,
    Timing,
    best_in_groups,
    group_starts,
    positions_in_groups,
)

_PAUSE_SECONDS = 1800
_MAX_VISIT = 300  # events; a longer one counts as several
_SIZE_POWER = -0.25  # a pair in a large visit says less
_SMOOTHING = 5  # visits added to each item's, so that one shared visit is not a certainty
_NEIGHBORS = (10, 50)  # kept for each item: as many as fit into `_MAX_PAIRS`
_MAX_PAIRS = 10_000_000
_BLOCK_PAIRS = 5_000_000


def count_together(histories: Histories, size: int) -> sparse.csr_array:
    """[items, items]: the share of the row's item's visits that have the column's, minus the share
    of all visits that do. Each row keeps its largest, if they are above 0.
    """
    chosen = np.flatnonzero(histories.events < size)
    if histories.times is None or len(chosen) == 0:
        return sparse.csr_array((size, size), dtype=np.float32)
    visits, weights = _visits(histories, chosen)
    places = visits.astype(np.int32), histories.events[chosen].astype(np.int32)
    contents = sparse.csr_array((np.ones(len(chosen), bool), places), shape=(len(weights), size))
    contents, sizes = contents.astype(np.float32), np.diff(contents.indptr)
    weights = weights * sizes**_SIZE_POWER
    by_item = (
        sparse.diags_array((weights / weights.mean()).astype(np.float32)) @ contents
    ).T.tocsr()
    totals = by_item.sum(axis=1)
    neighbors = int(np.clip(_MAX_PAIRS // np.count_nonzero(totals), *_NEIGHBORS))

    # A block of items at a time, since all pairs of a large log would not fit in memory.
    starts = group_starts((contents.T @ sizes.astype(float)).cumsum() // _BLOCK_PAIRS)
    blocks = []
    for first, stop in pairwise([*starts, size]):
        pairs = (by_item[first:stop] @ contents).sorted_indices().tocoo()
        own = totals[pairs.row + first]
        excess = (pairs.data - own * totals[pairs.col] / len(weights)) / (own + _SMOOTHING)
        found = np.flatnonzero((excess > 0) & (pairs.row + first != pairs.col))
        kept = found[best_in_groups(pairs.row[found], excess[found], neighbors)]
        blocks.append(
            sparse.csr_array((excess[kept], (pairs.row[kept], pairs.col[kept])), pairs.shape)
        )
    return sparse.vstack(blocks, format="csr")


def _visits(histories: Histories, chosen: Indices) -> tuple[Indices, np.ndarray]:
    """Each event's visit, and each visit's weight: the latest has eight times the first one's.

    Without a clock, only equal times make a visit.
    """
    assert histories.times
    timing, times = Timing.fit(histories, Clock()), histories.times.take(chosen)
    has_clock = timing and timing.seconds_per_unit
    values = timing.read(times) if timing else times.floats()
    is_first = np.diff(histories.owners[chosen], prepend=UNKNOWN) != 0
    is_first[1:] |= np.diff(values) > (_PAUSE_SECONDS if has_clock else 0)
    is_first |= positions_in_groups(is_first.cumsum()) % _MAX_VISIT == 0
    starts = values[is_first]
    earlier = np.searchsorted(np.sort(starts), starts) / len(starts)  # ranks, since times may stray
    return is_first.cumsum() - 1, 8**earlier
