"""Sources of candidates. Each gives its best items among those that the query allows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from dien_batch.retrieval._covisitation import COVISITATION, Weighting, related_items
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import MAX_OWN_EVENTS, Query
from dien_batch.retrieval._vectors import ItemVectors
from dien_batch.tables import UNKNOWN, Floats, Indices, best_in_groups, positions_in_groups

# A search for more than this finds little that is near, and popular items fill the list.
_MAX_NEAREST = 8192
_FAVORITE_BASKETS, _FAVORITE_DECAY = 100, 0.9
_FAVORITE_VALUES = 8  # of each user, whose items are candidates
_BOOSTED_DEPTH = 4  # a boost may lift items that are so many times further down


class Source(Protocol):
    """A way to pick items for users without running the whole model on each."""

    def best(self, query: Query, count: int) -> Pairs:
        """At most `count` distinct items for each row."""
        ...


@dataclass(frozen=True)
class Popular:
    """The same items for everybody. It alone always has enough, so it fills every list."""

    order: Indices
    """All indices of a catalog, the most popular first."""

    @classmethod
    def of(cls, counts: Floats, query: Query) -> "Popular":
        """An item without events counts as the rarest with some, so that its boost counts too."""
        counts = np.maximum(counts, counts.min(initial=1, where=counts > 0))
        return cls(np.argsort(-query.boosted(np.arange(len(counts)), counts), kind="stable"))

    def best(self, query: Query, count: int) -> Pairs:
        order = self.order[self.order != UNKNOWN]
        if query.eligible is not None:
            order = order[query.eligible[order]]
        if query.only_seen:
            own = query.own_items()
            values = np.zeros(max(query.histories.items.size, order.max(initial=0) + 1))
            values[order] = np.arange(len(order), 0, -1)
            own = own.where(values[own.items] > 0)
            return query.best(own, values[own.items], count)

        def leading(rows: Indices, width: int) -> Indices:
            return np.tile(order[:width], (len(rows), 1))

        return _search_until_full(leading, query, count, limit=len(order))


class Valued(ABC):
    """A source that has a value for some of each user's items, and none for the others."""

    @abstractmethod
    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        """Distinct pairs, by row, and their positive values."""

    def best(self, query: Query, count: int) -> Pairs:
        pairs, values = self.values(query)
        return query.best(pairs, query.boosted(pairs.items, values), count)


class Latest(Valued):
    """The user's own items, the latest first."""

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        rows, _, items = query.latest_events(0 if query.exclude_seen else MAX_OWN_EVENTS)
        return _by_rank(Pairs(rows, items).distinct())


@dataclass(frozen=True)
class Covisited(Valued):
    """Items that other users took close to this user's latest ones."""

    pairs: sparse.csr_array
    weighting: Weighting = COVISITATION

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        return _entries(related_items(query, self.pairs, self.weighting).tocsr())


@dataclass(frozen=True)
class Frequent(Valued):
    """The user's own items. Each event counts `decay` for every basket since, and the item's
    popularity adds up to `popular_weight`.
    """

    counts: Floats
    """[items]: their popularity."""
    decay: float
    popular_weight: float
    day: float | None = None
    """In the unit of the histories' times, if the decay is for each day and not each basket."""

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        rows, ages, events = query.latest_baskets(0 if query.exclude_seen else MAX_OWN_EVENTS)
        if self.day and (times := query.histories.times):
            ages = (
                times.take(query.ends[rows] - 1).floats() - times.take(events).floats()
            ) / self.day
        places = rows, query.histories.events[events]
        shape = len(query), query.histories.items.size
        pairs, values = _entries(sparse.csr_array((self.decay**ages, places), shape=shape))
        popularity = self.counts.take(pairs.items, mode="clip") * (pairs.items < len(self.counts))
        return pairs, values + self.popular_weight * popularity / max(self.counts.max(), 1)


@dataclass(frozen=True)
class Favorites(Valued):
    """Popular items that share a feature value, such as an artist, with the user's own."""

    codes: Indices
    """[items, slots]: each item's values of the feature."""
    leaders: sparse.csr_array
    """[values, items]: the counts of each value's most popular items."""

    @classmethod
    def of(cls, codes: Indices, counts: Floats, each: int) -> "Favorites":
        items, slots = np.nonzero(codes * (counts[:, None] > 0))
        best = best_in_groups(codes[items, slots], counts[items], each)
        entries = counts[items[best]], (codes[items[best], slots[best]], items[best])
        return cls(codes, sparse.csr_array(entries, shape=(codes.max() + 1, len(counts))))

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        shares = favorite_values(query, self.codes, self.leaders.shape[0]).tocoo()
        best = best_in_groups(shares.row, shares.data, _FAVORITE_VALUES)
        entries = shares.data[best], (shares.row[best], shares.col[best])
        return _entries(sparse.csr_array(entries, shape=shares.shape) @ self.leaders)


def favorite_values(query: Query, codes: Indices, values: int) -> sparse.csr_array:
    """[rows, values]: the share of the user's events, mostly the latest, that have each value."""
    rows, ages, events = query.latest_baskets(_FAVORITE_BASKETS)
    weights, items = _FAVORITE_DECAY**ages, query.histories.events[events]
    shares = (weights / np.bincount(rows, weights)[rows]).astype(np.float32)
    own = codes[np.where(items < len(codes), items, UNKNOWN)]
    event, slot = np.nonzero(own)
    entries = shares[event], (rows[event], own[event, slot])
    return sparse.csr_array(entries, shape=(len(query), values))


@dataclass(frozen=True)
class Nearest:
    """The items whose vectors have the largest inner product with the user's."""

    vectors: ItemVectors
    user_vectors: Floats
    """[rows of the query, width]"""

    def best(self, query: Query, count: int) -> Pairs:
        def search(rows: Indices, width: int) -> Indices:
            return self.vectors.search(self.user_vectors[rows], width)

        depth = count if query.boosts is None else _BOOSTED_DEPTH * count
        nearest = _search_until_full(search, query, depth, limit=max(_MAX_NEAREST, depth))
        if query.boosts is None:
            return nearest
        return query.best(nearest, query.boosted(nearest.items, _by_rank(nearest)[1]), count)


def gather(sources: Sequence[tuple[Source, int]], query: Query) -> Pairs:
    """Each source's best, up to its count. An item that two sources give is there once."""
    return Pairs.merge([source.best(query, count) for source, count in sources]).distinct()


def _entries(matrix: sparse.csr_array) -> tuple[Pairs, np.ndarray]:
    matrix.sort_indices()
    entries = matrix.tocoo()
    return Pairs(entries.row.astype(np.int64), entries.col.astype(np.int64)), entries.data


def _by_rank(pairs: Pairs) -> tuple[Pairs, np.ndarray]:
    """For a source that has only an order: chances fall about as 1 / rank does."""
    return pairs, 1 / (positions_in_groups(pairs.rows) + 1)


def _search_until_full(
    search: Callable[[Indices, int], Indices], query: Query, count: int, limit: int
) -> Pairs:
    """Search ever further for the rows that exclusions have left short of `count` items.

    `search(rows, width)` gives [rows, width] items, the best first, and UNKNOWN past the last.
    """
    parts, rows, width = [], np.arange(len(query)), count + count // 4
    while True:
        width = min(width, limit)
        found = search(rows, width)
        pairs = Pairs(rows.repeat(width), found.ravel())
        allowed = ((pairs.items != UNKNOWN) & query.allows(*pairs)).reshape(found.shape)
        has_more = (found != UNKNOWN).all(axis=1) & (width < limit)
        short = (allowed.sum(axis=1) < count) & has_more
        parts.append(pairs.where((allowed & ~short[:, None]).ravel()).first(count))
        if not short.any():
            return Pairs.merge(parts)
        rows, width = rows[short], 3 * width
