"""Co-visitation: items that the same users interacted with close together in their histories.

Two events of one user that are k baskets apart add `decay ** k` to the weight from the earlier item
to the later one, and a share of that the other way. An event in a basket of n counts 1 / sqrt(n).
The weight from item i to item j is then divided by count(i) ** 0.5 * count(j) ** 0.25, so that
popular items do not go with everything.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dien_batch.retrieval._groups import Groups, Neighbors
from dien_batch.retrieval._query import HistoryWeights
from dien_batch.tables import UNKNOWN, Floats, Indices, Scratch, group_starts, positions_in_groups

_MAX_BASKET = 100  # only this many events of a basket are paired, since pairs grow as the square


class CovisitationSettings(NamedTuple):
    """How pairs of events are counted, and how a history is summed over those pairs."""

    reach: int
    """The most baskets that the two events of a pair may be apart."""
    decay: float
    backward: float
    """The weight from the later item to the earlier one, relative to the other direction."""
    together: float
    """The weight of a pair within one basket."""
    history: HistoryWeights
    smoothing: float = 5
    """Added to each item's count, so that one pair of rare items is not taken as certain."""
    neighbors: Neighbors = Neighbors(least=20, most=100, in_all=20_000_000)


COVISITATION = CovisitationSettings(
    reach=10, decay=0.8, backward=0.5, together=1, history=HistoryWeights(baskets=16, decay=0.6)
)
"""Items that occur near each other, in either order."""
TRANSITIONS = CovisitationSettings(
    reach=3, decay=0.3, backward=0.1, together=0, history=HistoryWeights(baskets=4, decay=0.3)
)
"""Items that come right after each other."""


class ShardEvents(NamedTuple):
    """One event or more of a shard, in order of user and time. Each array is [events]."""

    users: Indices
    baskets: Indices
    items: Indices


@dataclass(frozen=True)
class Baskets:
    """A log's baskets, in order of user and time."""

    groups: Groups
    owners: Indices
    """[baskets]: the user of each."""

    @classmethod
    def of(
        cls, shards: Callable[[], Iterable[ShardEvents]], size: int, scratch: Scratch
    ) -> "Baskets":
        """`size` is that of the catalog. The shards are read twice."""

        def contents(events: ShardEvents) -> sparse.csr_array:
            baskets, items = (np.diff(events.baskets, prepend=-1) != 0).cumsum() - 1, events.items
            paired = (items != UNKNOWN) & (positions_in_groups(baskets) < _MAX_BASKET)
            places = baskets[paired], items[paired]
            weights = np.bincount(places[0])[places[0]].astype(np.float32) ** -0.5
            return sparse.csr_array((weights, places), shape=(baskets[-1] + 1, size))

        owners = scratch.array(each.users[group_starts(each.baskets)] for each in shards())
        return cls(Groups.join(map(contents, shards()), size, scratch), owners)

    def count_pairs(self, counts: Floats, settings: CovisitationSettings) -> sparse.csr_array:
        """[items, items]. Each row keeps its strongest pairs. `counts` [items] are their events."""
        by_source = (counts + settings.smoothing) ** -0.5
        by_target = np.sqrt(by_source)
        return self.groups.strongest(
            lambda own: self._nearby(own, settings),
            lambda sources, targets, sums: sums * by_source[sources] * by_target[targets],
            settings.neighbors,
            spread=2 * settings.reach + 1,
        )

    def _nearby(self, own: sparse.coo_array, settings: CovisitationSettings) -> sparse.csr_array:
        """[items, baskets]: the weights of the baskets around those that have each item."""
        owners, parts = self.owners[own.col], []
        for distance in range(-settings.reach, settings.reach + 1):
            share = {-1: settings.backward, 0: settings.together, 1: 1}[np.sign(distance)]
            others = own.col + distance
            counted = (others >= 0) & (others < len(self.owners)) & (share > 0)
            counted &= self.owners.take(others, mode="clip") == owners
            weight = np.float32(share * settings.decay ** abs(distance))
            parts.append((own.row[counted], others[counted], weight * own.data[counted]))
        items, baskets, weights = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_array((weights, (items, baskets)), shape=own.shape)
