"""Sources of candidates. Each gives its best items among those that the query allows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from dien_batch.retrieval._covisitation import COVISITATION
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import MAX_OWN_EVENTS, HistoryWeights, Query
from dien_batch.retrieval._vectors import ItemVectors
from dien_batch.tables import (
    UNKNOWN,
    Floats,
    Indices,
    best_in_groups,
    expand_groups,
    positions_in_groups,
)


class Source(Protocol):
    """A way to pick items for users without running the whole model on each."""

    def best(self, query: Query, count: int) -> Pairs:
        """At most `count` distinct items for each row, the best first."""
        ...


@dataclass(frozen=True)
class Popular:
    """The same items for everybody. Only this source never runs out, so it fills short lists."""

    order: Indices
    """All indices of a catalog, the most popular first."""

    @classmethod
    def of(cls, counts: Floats, query: Query) -> "Popular":
        """An item without events gets the smallest count above 0, so that a boost can lift it."""
        counts = np.maximum(counts, counts.min(initial=1, where=counts > 0))
        return cls(np.argsort(-query.boosted(np.arange(len(counts)), counts), kind="stable"))

    def best(self, query: Query, count: int) -> Pairs:
        is_listable = self.order != UNKNOWN
        if query.eligible is not None:
            is_listable &= query.eligible.take(self.order)
        order = self.order[is_listable]
        if query.only_seen:
            own = query.own_items()
            values = np.zeros(max(query.histories.items.size, order.max(initial=0) + 1))
            values[order] = np.arange(len(order), 0, -1)
            own = own.where(values[own.items] > 0)
            return query.best(own, values[own.items], count)

        def search(rows: Indices, width: int) -> Indices:
            return order[None, :width].repeat(len(rows), axis=0)

        return _search_until_full(search, query, count, limit=len(order))


@dataclass(frozen=True)
class Nearest:
    """The items whose vectors have the largest inner product with the user's."""

    vectors: ItemVectors
    user_vectors: Floats
    """[rows of the query, width]"""
    max_depth: int = 8192
    """A deeper search finds little that is near. Popular items then fill the list."""
    boosted_depth: int = 4
    """With boosts, search this many times deeper, since a boost can lift items from there."""

    def best(self, query: Query, count: int) -> Pairs:
        def search(rows: Indices, width: int) -> Indices:
            return self.vectors.search(self.user_vectors[rows], width)

        depth = count if query.boosts is None else self.boosted_depth * count
        nearest = _search_until_full(search, query, depth, limit=max(self.max_depth, depth))
        if query.boosts is None:
            return nearest
        return query.best(nearest, query.boosted(nearest.items, _reciprocal_ranks(nearest)), count)


class Valued(ABC):
    """A source that gives each user some items with a value, and has no opinion of the others."""

    @abstractmethod
    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        """Distinct pairs, and their positive values [pairs]."""

    def best(self, query: Query, count: int) -> Pairs:
        pairs, values = self.values(query)
        return query.best(pairs, query.boosted(pairs.items, values), count)


class Latest(Valued):
    """The user's own items, the latest first."""

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        rows, _, events = query.latest_baskets(0 if query.exclude_seen else MAX_OWN_EVENTS)
        pairs = Pairs(rows, query.histories.events[events]).distinct()
        return pairs, _reciprocal_ranks(pairs)


@dataclass(frozen=True)
class Frequent(Valued):
    """The user's own items, by a decayed count of their events plus a little popularity."""

    counts: Floats
    """[items]: their popularity."""
    decay: float
    """An event's weight is multiplied by this for each later basket."""
    popular_weight: float
    """What the most popular item gets on top. The others get less, in proportion."""
    day: float | None = None
    """To decay by the day and not by the basket: its length, in the unit of the histories."""

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        rows, ages, events = query.latest_baskets(0 if query.exclude_seen else MAX_OWN_EVENTS)
        if self.day and (times := query.histories.times):
            latest = times.take(query.ends[rows] - 1).floats()
            ages = (latest - times.take(events).floats()) / self.day
        pairs, values = Pairs(rows, query.histories.events[events]).summed(self.decay**ages)
        popularity = self.counts.take(pairs.items, mode="clip") * (pairs.items < len(self.counts))
        return pairs, values + self.popular_weight * popularity / max(self.counts.max(), 1)


@dataclass(frozen=True)
class Covisited(Valued):
    """Items that other users interacted with close to this user's latest items."""

    pairs: sparse.csr_array
    """[items, items]"""
    weights: HistoryWeights = COVISITATION.history

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        related = query.related_items(self.pairs, self.weights).tocsr()
        return Pairs.of_matrix(related), related.data


@dataclass(frozen=True)
class Favorites(Valued):
    """Popular items that share a feature value, such as an artist, with the user's own items."""

    codes: Indices
    """[items, slots]: each item's values of the feature."""
    top_items: sparse.csr_array
    """[values, items]: the counts of each value's most popular items."""
    values_per_user: int = 8
    """Only this many of a user's favorite values bring in candidates."""

    @classmethod
    def of(cls, codes: Indices, counts: Floats, items_per_value: int) -> "Favorites":
        items, slots = np.nonzero(codes * (counts[:, None] > 0))
        best = best_in_groups(codes[items, slots], counts[items], items_per_value)
        entries = counts[items[best]], (codes[items[best], slots[best]], items[best])
        return cls(codes, sparse.csr_array(entries, shape=(codes.max() + 1, len(counts))))

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        """For each item, the sum over its values of the user's share times the item's count."""
        shares, top = query.favorite_values(self.codes), self.top_items
        rows, values = Pairs.of_matrix(shares)
        best = np.sort(best_in_groups(rows, shares.data, self.values_per_user))
        starts = top.indptr[values[best]]
        favorite, steps = expand_groups(top.indptr[values[best] + 1] - starts)
        own, entries = best[favorite], starts[favorite] + steps
        pairs = Pairs(rows[own], top.indices[entries].astype(np.int64))
        pairs, sums = pairs.summed(shares.data[own] * top.data[entries])
        return pairs.where(sums > 0), sums[sums > 0]  # a long-decayed count can underflow


def _reciprocal_ranks(pairs: Pairs) -> np.ndarray:
    """Values for a source that has only an order. An item's chance falls about as 1 / rank."""
    return 1 / (positions_in_groups(pairs.rows) + 1)


def _search_until_full(
    search: Callable[[Indices, int], Indices], query: Query, count: int, limit: int
) -> Pairs:
    """Search ever deeper, up to `limit`, for the rows that have fewer than `count` allowed items.

    `search(rows, width)` gives [rows, width] items, the best first, and UNKNOWN past the last.
    """
    parts, rows, width = [], np.arange(len(query)), count + count // 4
    while True:
        width = min(width, limit)
        found = search(rows, width)
        pairs = Pairs(rows.repeat(width), found.ravel())
        allowed = ((pairs.items != UNKNOWN) & query.allows(*pairs)).reshape(found.shape)
        has_more = (found != UNKNOWN).all(axis=1) & (width < limit)
        is_short = (allowed.sum(axis=1) < count) & has_more
        kept = allowed & (allowed.cumsum(axis=1) <= count) & ~is_short[:, None]
        parts.append(pairs.where(kept.ravel()))
        if not is_short.any():
            return Pairs.merge(parts)
        rows, width = rows[is_short], 3 * width
