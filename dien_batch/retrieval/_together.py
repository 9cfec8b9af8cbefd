"""Complements: items that share a session more often than their popularity explains.

A session is a basket, or a user's events with no pause of over 30 minutes between them. The weight
from item i to item j is P(j is in a session | i is) - P(j is in a session). So an item that is in
every basket, such as a bag, goes with nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dien_batch.replay import Log
from dien_batch.retrieval._groups import Groups, Neighbors
from dien_batch.tables import Floats, Indices, Mask, parts, positions_in_groups, slices, tally


class TogetherSettings(NamedTuple):
    """How items that are taken together are counted."""

    max_session: int = 300
    """In events. A longer session is cut into several, since its pairs grow as the square."""
    size_power: float = -0.25
    """A session's weight is its size to this power, since a pair in a large one says less."""
    latest_weight: int = 8
    """The latest session counts this many times as much as the first, since habits change."""
    smoothing: float = 5
    """Added to each item's sessions, so that one shared session is not taken as certain."""
    neighbors: Neighbors = Neighbors(least=10, most=50, in_all=10_000_000)


_SETTINGS = TogetherSettings()


def count_together(log: Log, size: int) -> sparse.csr_array:
    """[items, items], for a catalog of `size`. Each row keeps its largest weights above 0."""
    items = log.histories.events
    if log.histories.times is None or not any((items[x] < size).any() for x in log.shards()):
        return sparse.csr_array((size, size), dtype=np.float32)

    def contents(events: Indices, is_first: Mask) -> sparse.csr_array:
        """[a shard's sessions, items]: 1 if the session has the item, however often."""
        entries = np.ones(len(events), bool), (is_first.cumsum() - 1, items[events])
        return sparse.csr_array(entries, shape=(is_first.sum(), size)).astype(np.float32)

    sessions = Groups.join((contents(*each) for each in _sessions(log, size)), size, log.scratch)
    weights = _session_weights(log, size, sessions.contents.indptr)
    entry_items = (shard["item"].to_numpy() for shard in sessions.by_item)
    entry_weights = (weights[shard["group"].to_numpy()] for shard in sessions.by_item)
    totals = tally(entry_items, size, entry_weights, np.float64).astype(np.float32)  # [items]

    def weigh(own: sparse.coo_array) -> sparse.csr_array:
        return sparse.csr_array((weights[own.col], own.coords), shape=own.shape)

    def excess(sources: Indices, targets: Indices, shared: Floats) -> Floats:
        by_chance = totals[sources] * totals[targets] / len(weights)
        return (shared - by_chance) / (totals[sources] + _SETTINGS.smoothing)

    return sessions.strongest(weigh, excess, _SETTINGS.neighbors)


def _sessions(log: Log, size: int) -> Iterator[tuple[Indices, Mask]]:
    """For each shard, its events with an item of the catalog, and which of them start a session."""
    for events in log.shards():
        known = events[log.histories.events[events] < size]
        steps = positions_in_groups(log.starts_session(known).cumsum())
        yield known, steps % _SETTINGS.max_session == 0


def _session_weights(log: Log, size: int, bounds: Indices) -> Floats:
    """[sessions], 1 on average. The differences of `bounds` [sessions + 1] are their sizes."""
    starts = log.scratch.array(log.times[x[is_first]] for x, is_first in _sessions(log, size))
    in_order = log.scratch.sorted(parts(starts))  # ranks are robust to stray times

    def of_part(part: slice) -> np.ndarray:
        times, places = np.unique(starts[part], return_inverse=True)  # a sorted search is faster
        share_earlier = in_order.searchsorted(times)[places] / len(starts)
        sizes = bounds[1:][part] - bounds[part]
        return _SETTINGS.latest_weight**share_earlier * sizes**_SETTINGS.size_power

    weights = log.scratch.array(map(of_part, slices(len(starts))))
    mean = weights.mean()
    return log.scratch.array((part / mean).astype(np.float32) for part in parts(weights))
