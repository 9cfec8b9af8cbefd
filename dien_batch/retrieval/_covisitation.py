"""Co-visitation: items that the same users took close together.

Each pair of one user's events that are k baskets apart adds `decay ** k` from the earlier item to
the later, and a share of that the other way. A user's value for an item then sums the rows of their
own latest items, the newest first. In both, an event of a basket of n counts 1 / sqrt(n).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dien_batch.retrieval._groups import Groups, Strength
from dien_batch.retrieval._query import Query
from dien_batch.tables import UNKNOWN, Floats, Indices, Scratch, group_starts, positions_in_groups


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
"""Of the `tastes` that a stored model may have."""
COOCCURRENCE = Weighting(0, 1, backward=0, together=1, history_baskets=30, history_decay=0.95)

_SMOOTHING = 5  # added to each count, so that a single pair of rare items is not a certainty
_NEIGHBORS = (20, 100)  # kept for each item: as many as fit into `_MAX_PAIRS`
_MAX_PAIRS = 20_000_000
_MAX_BASKET = 100  # of a larger one only so many events are paired with others


class ShardEvents(NamedTuple):
    """Some events of a shard, in order of user and time. There is one at least."""

    users: Indices
    baskets: Indices
    items: Indices


@dataclass(frozen=True)
class Baskets:
    """A log's baskets, in order of user and time."""

    groups: Groups
    owners: Indices
    """[baskets]"""

    @classmethod
    def of(
        cls, shards: Callable[[], Iterable[ShardEvents]], size: int, scratch: Scratch
    ) -> "Baskets":
        def contents(events: ShardEvents) -> sparse.csr_array:
            baskets, items = (np.diff(events.baskets, prepend=-1) != 0).cumsum() - 1, events.items
            paired = (items != UNKNOWN) & (positions_in_groups(baskets) < _MAX_BASKET)
            places = baskets[paired], items[paired]
            weights = np.bincount(places[0])[places[0]].astype(np.float32) ** -0.5
            return sparse.csr_array((weights, places), shape=(baskets[-1] + 1, size))

        owners = scratch.array(each.users[group_starts(each.baskets)] for each in shards())
        return cls(Groups.join(map(contents, shards()), size, scratch), owners)

    def count_pairs(self, counts: Floats, weighting: Weighting) -> sparse.csr_array:
        """[items, items]. Each row keeps its strongest."""
        scale = (counts + _SMOOTHING) ** -0.5
        return self.groups.strongest(
            lambda own: self._near(own, weighting),
            _scaled(scale, np.sqrt(scale)),
            self.groups.neighbors(_MAX_PAIRS, *_NEIGHBORS),
            spread=2 * weighting.reach + 1,
        )

    def _near(self, own: sparse.coo_array, weighting: Weighting) -> sparse.csr_array:
        """[items, baskets]: from each item's own baskets, the weights of those around them."""
        owners, parts = self.owners[own.col], []
        for distance in range(-weighting.reach, weighting.reach + 1):
            share = {-1: weighting.backward, 0: weighting.together, 1: 1}[np.sign(distance)]
            others = own.col + distance
            counted = (others >= 0) & (others < len(self.owners)) & (share > 0)
            counted &= self.owners.take(others, mode="clip") == owners
            weight = np.float32(share * weighting.decay ** abs(distance))
            parts.append((own.row[counted], others[counted], weight * own.data[counted]))
        items, baskets, weights = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_array((weights, (items, baskets)), shape=own.shape)


def _scaled(by_source: Floats, by_target: Floats) -> Strength:
    return lambda sources, targets, sums: sums * by_source[sources] * by_target[targets]


def weighted_history(query: Query, weighting: Weighting) -> tuple[Indices, Indices, Floats]:
    """The row, the position and the weight of each event that a row's sum is over."""
    rows, ages, events = query.latest_baskets(weighting.history_baskets)
    weights = weighting.history_decay**ages / np.sqrt(query.histories.basket_sizes(events))
    return rows, events, weights.astype(np.float32)


def related_items(query: Query, pairs: sparse.csr_array, weighting: Weighting) -> sparse.csc_array:
    """[users, items]: each user's value for the items that go with their latest ones.

    A product's entries come in no order. Storing them by column sorts them in one pass.
    """
    if (key := (id(pairs), weighting)) not in query.looked_up:
        rows, events, weights = weighted_history(query, weighting)
        items = query.histories.events[events]
        known = items < pairs.shape[0]
        places = rows[known].astype(np.int32), items[known].astype(np.int32)
        own = sparse.csr_array((weights[known], places), shape=(len(query), pairs.shape[0]))
        query.looked_up[key] = pairs, (own @ pairs).tocsc()  # holding `pairs` keeps its id unique
    return query.looked_up[key][1]
