"""Complements: items that are taken in one visit more often than their popularity explains."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from dien_batch.replay import Log
from dien_batch.retrieval._groups import Groups
from dien_batch.tables import Floats, Indices, Mask, parts, positions_in_groups, slices, tally

_MAX_VISIT = 300  # events; a longer one counts as several
_SIZE_POWER = -0.25  # a pair in a large visit says less
_SMOOTHING = 5  # visits added to each item's, so that one shared visit is not a certainty
_NEIGHBORS = (10, 50)  # kept for each item: as many as fit into `_MAX_PAIRS`
_MAX_PAIRS = 10_000_000


def count_together(log: Log, size: int) -> sparse.csr_array:
    """[items, items]: the share of the row's item's visits that have the column's, minus the share
    of all visits that do. Each row keeps its largest, if they are above 0.
    """
    items = log.histories.events
    if log.histories.times is None or not any((items[x] < size).any() for x in log.shards()):
        return sparse.csr_array((size, size), dtype=np.float32)

    def contents(events: Indices, is_first: Mask) -> sparse.csr_array:
        places = is_first.cumsum() - 1, items[events]
        taken = sparse.csr_array((np.ones(len(events), bool), places), shape=(is_first.sum(), size))
        return taken.astype(np.float32)

    visits = Groups.join((contents(*each) for each in _visits(log, size)), size, log.scratch)
    weights = _weights(log, size, visits.contents.indptr)
    of_items = (run["item"].to_numpy() for run in visits.by_item)
    of_visits = (weights[run["group"].to_numpy()] for run in visits.by_item)
    totals = tally(of_items, size, of_visits, np.float64).astype(np.float32)

    def weigh(own: sparse.coo_array) -> sparse.csr_array:
        return sparse.csr_array((weights[own.col], own.coords), shape=own.shape)

    def excess(sources: Indices, targets: Indices, shared: Floats) -> Floats:
        own = totals[sources]
        return (shared - own * totals[targets] / len(weights)) / (own + _SMOOTHING)

    return visits.strongest(weigh, excess, visits.neighbors(_MAX_PAIRS, *_NEIGHBORS))


def _visits(log: Log, size: int) -> Iterator[tuple[Indices, Mask]]:
    """For each shard, its events with an item of the catalog, and which of them start a visit."""
    for events in log.shards():
        known = events[log.histories.events[events] < size]
        yield known, positions_in_groups(log.starts_session(known).cumsum()) % _MAX_VISIT == 0


def _weights(log: Log, size: int, bounds: Indices) -> Floats:
    """[visits], 1 on average. The latest has eight times the first one's, at the same size."""
    starts = log.scratch.array(log.times[x[is_first]] for x, is_first in _visits(log, size))
    in_order = log.scratch.sorted(parts(starts))  # for ranks, since times may stray

    def of_part(part: slice) -> np.ndarray:
        own, places = np.unique(starts[part], return_inverse=True)  # a search in order is faster
        earlier = in_order.searchsorted(own)[places] / len(starts)
        return 8**earlier * (bounds[1:][part] - bounds[part]) ** _SIZE_POWER

    weights = log.scratch.array(map(of_part, slices(len(starts))))
    mean = weights.mean()
    return log.scratch.array((part / mean).astype(np.float32) for part in parts(weights))
