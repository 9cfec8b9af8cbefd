"""Sources of candidates. Each gives its best items among those that the query allows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from dien_batch.retrieval._covisitation import COVISITATION, related_items
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import MAX_OWN_EVENTS, Query
from dien_batch.retrieval._vectors import ItemVectors
from dien_batch.tables import UNKNOWN, Floats, Indices, positions_in_groups

# A search for more than this finds little that is near, and popular items fill the list.
_MAX_NEAREST = 8192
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

    covisitation: sparse.csr_array

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        related = related_items(query, self.covisitation, COVISITATION).tocoo()
        return Pairs(related.row.astype(np.int64), related.col.astype(np.int64)), related.data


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
