"""Co-visitation: items that the same users took close together.

Each pair of one user's events that are k baskets apart adds `decay ** k` from the earlier item to
the later, and a share of that the other way. A user's value for an item then sums the rows of their
own latest items, the newest first. In both, an event of a basket of n counts 1 / sqrt(n).
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from dien_batch.retrieval._query import Query
from dien_batch.tables import (
    UNKNOWN,
    Floats,
    Indices,
    best_in_groups,
    group_starts,
    positions_in_groups,
)


@dataclass(frozen=True)
class Weighting:
    """How pairs of events are counted, and how a history is summed over them."""

    reach: int
    """The largest distance between the two events of a pair."""
    decay: float
    backward: float
    together: float
    """The weight of a pair within one basket."""
    history_baskets: int
    history_decay: float


COVISITATION = Weighting(10, 0.8, backward=0.5, together=1, history_baskets=16, history_decay=0.6)
TRANSITIONS = Weighting(3, 0.3, backward=0.1, together=0, history_baskets=4, history_decay=0.3)
TASTE = Weighting(0, 1, backward=0, together=1, history_baskets=50, history_decay=0.9)
"""Counted with all of a user's events as one basket."""

_SMOOTHING = 5  # added to each count, so that a single pair of rare items is not a certainty
_NEIGHBORS = (20, 100)  # kept for each item: as many as fit into `_MAX_PAIRS`
_MAX_PAIRS = 20_000_000
_BLOCK_PAIRS = 5_000_000
_MAX_BASKET = 100  # of a larger one only so many events are paired with others
_MAX_TASTE_EVENTS = 300  # of each user, the latest


def count_pairs(
    users: Indices, baskets: Indices, items: Indices, counts: Floats, weighting: Weighting
) -> sparse.csr_array:
    """[items, items], from events in order of user and time. Each row keeps its strongest."""
    owners, baskets = users[group_starts(baskets)], np.unique(baskets, return_inverse=True)[1]
    events = np.flatnonzero((items != UNKNOWN) & (positions_in_groups(baskets) < _MAX_BASKET))
    places = baskets[events], items[events]
    weights = np.bincount(places[0])[places[0]].astype(np.float32) ** -0.5
    contents = sparse.csr_array((weights, places), shape=(len(owners), len(counts)))
    scale = (counts + _SMOOTHING) ** -0.5
    return _strongest(contents, owners, weighting, scale, np.sqrt(scale))


def count_tastes(users: Indices, items: Indices, weights: Floats, size: int) -> sparse.csr_array:
    """[items, items]: the cosine of two items' users, from weighted events as in `count_pairs`."""
    is_latest = positions_in_groups(users[::-1])[::-1] < _MAX_TASTE_EVENTS
    events = np.flatnonzero(is_latest & (items != UNKNOWN))
    shape = users.max(initial=0) + 1, size
    taken = sparse.csr_array((weights[events], (users[events], items[events])), shape=shape)
    contents = taken.sqrt() * ((taken.sum(axis=1) + _SMOOTHING) ** -0.5)[:, None]
    scale = (taken.sum(axis=0) + 2 * _SMOOTHING) ** -0.5
    return _strongest(contents.tocsr(), np.arange(shape[0]), TASTE, scale, scale)


def _strongest(
    contents: sparse.csr_array,
    owners: Indices,
    weighting: Weighting,
    source_scale: Floats,
    target_scale: Floats,
) -> sparse.csr_array:
    """Each item's strongest pairs, from the `contents` [baskets, items] and each basket's owner."""
    by_item, sizes = contents.T.tocsr(), np.diff(contents.indptr).astype(np.int64)
    items = max(int(np.count_nonzero(np.diff(by_item.indptr))), 1)
    neighbors = int(np.clip(_MAX_PAIRS // items, *_NEIGHBORS))

    # A block of source items at a time, since all pairs of a large log would not fit in memory.
    work = np.append(0, sizes[by_item.indices].cumsum())[by_item.indptr[:-1]]
    cuts = group_starts(work * (2 * weighting.reach + 1) // _BLOCK_PAIRS)
    blocks = []
    for first, stop in pairwise([*cuts, by_item.shape[0]]):
        pairs = _near_baskets(by_item[first:stop], owners, weighting) @ contents
        pairs = pairs.sorted_indices().tocoo()
        weights = pairs.data * source_scale[pairs.row + first] * target_scale[pairs.col]
        others = np.flatnonzero(pairs.row + first != pairs.col)
        kept = others[best_in_groups(pairs.row[others], weights[others], neighbors)]
        places = pairs.row[kept].astype(np.int32), pairs.col[kept].astype(np.int32)
        blocks.append(sparse.csr_array((weights[kept], places), shape=pairs.shape))
    return sparse.vstack(blocks, format="csr")


def weighted_history(query: Query, weighting: Weighting) -> tuple[Indices, Indices, Floats]:
    """The row, the position and the weight of each event that a row's sum is over."""
    rows, ages, events = query.latest_baskets(weighting.history_baskets)
    weights = weighting.history_decay**ages / np.sqrt(query.histories.basket_sizes(events))
    return rows, events, weights.astype(np.float32)


def related_items(query: Query, pairs: sparse.csr_array, weighting: Weighting) -> sparse.csr_array:
    """[users, items]: each user's value for the items that go with their latest ones."""
    rows, events, weights = weighted_history(query, weighting)
    items = query.histories.events[events]
    known = items < pairs.shape[0]
    places = rows[known].astype(np.int32), items[known].astype(np.int32)
    related = sparse.csr_array((weights[known], places), shape=(len(query), pairs.shape[0])) @ pairs
    related.sort_indices()
    return related


def _near_baskets(own: sparse.csr_array, owners: Indices, weighting: Weighting) -> sparse.csr_array:
    """[items, baskets]: from each item's own baskets, the weights of those around them."""
    entries, parts = own.tocoo(), []
    for distance in range(-weighting.reach, weighting.reach + 1):
        share = {-1: weighting.backward, 0: weighting.together, 1: 1}[np.sign(distance)]
        others = entries.col + distance
        counted = (others >= 0) & (others < len(owners)) & (share > 0)
        counted &= owners.take(others, mode="clip") == owners[entries.col]
        weight = np.float32(share * weighting.decay ** abs(distance))
        parts.append((entries.row[counted], others[counted], weight * entries.data[counted]))
    items, baskets, weights = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((weights, (items, baskets)), shape=own.shape)
