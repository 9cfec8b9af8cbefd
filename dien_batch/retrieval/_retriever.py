"""The candidate generator: it takes a few items from each source, for the ranker to score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dien_batch.retrieval._cooccurrence import COOCCURRENCE
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Query
from dien_batch.retrieval._sources import (
    Covisited,
    Favorites,
    Frequent,
    Latest,
    Nearest,
    Popular,
    Source,
)
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._vectors import ItemVectors
from dien_batch.tables import Encoders, Floats, Indices


class Quotas(NamedTuple):
    """How many items each source gives for a list of up to `_LIST_LENGTH` items.

    A list of up to twice that length gets twice as many, and so on.
    """

    nearest: int = 100
    covisited: int = 60
    cooccurring: int = 20
    favorites: int = 20
    """Shared between the item features."""
    latest: int = 20
    frequent_lately: int = 60
    frequent: int = 70
    popular: int = 50
    """These alone are enough for a user without history."""


_QUOTAS, _LIST_LENGTH = Quotas(), 25
_SMALL_CATALOG = 1000  # up to this size, scoring every item costs little more than retrieval


@dataclass(frozen=True)
class Retriever:
    """Gathers the few hundred items that are worth ranking for each user."""

    statistics: ItemStatistics
    vectors: ItemVectors | None
    """None if the model has no interest vector."""
    item_features: Sequence[Indices] = ()
    """For each feature, [items, slots], as in `Encoders`."""
    refreshed_until: float | None = None
    """The time of the latest event that was counted, if it came after training."""

    def candidates_each(self, k: int) -> int:
        """The most items that a user gets for a list of `k`."""
        return sum(_QUOTAS) * math.ceil(k / _LIST_LENGTH)

    def is_worthwhile(self, k: int, items: int) -> bool:
        """Whether there are too many `items` to score them all for lists of `k`."""
        return items > max(_SMALL_CATALOG, 2 * self.candidates_each(k))

    def retrieve(
        self, query: Query, k: int, user_vectors: Floats | None, share: float = 1
    ) -> Pairs:
        """`k` distinct items or more for each row, if the query allows that many.

        Args:
            user_vectors: [rows, width], to search the items' vectors with.
            share: multiplies every source's quota.
        """
        scale = share * math.ceil(k / _LIST_LENGTH)
        sources = self._sources(query, user_vectors)
        found = [source.best(query, math.ceil(quota * scale)) for source, quota in sources]
        return Pairs.merge(found).distinct()

    def _sources(self, query: Query, user_vectors: Floats | None) -> list[tuple[Source, float]]:
        """Each with its quota."""
        statistics, quotas = self.statistics, _QUOTAS
        covisited = Covisited(statistics.covisitation)
        sources: list[tuple[Source, float]]
        if self.vectors is None or user_vectors is None:
            sources = [(covisited, quotas.covisited + quotas.nearest)]
        else:
            nearest = Nearest(self.vectors, user_vectors)
            sources = [(nearest, quotas.nearest), (covisited, quotas.covisited)]
        if statistics.cooccurrence is not None:
            cooccurring = Covisited(statistics.cooccurrence, COOCCURRENCE.history)
            sources.append((cooccurring, quotas.cooccurring))
        sources += [(each, quotas.favorites / len(self._favorites)) for each in self._favorites]
        if not query.exclude_seen:
            counts = statistics.recent_counts
            sources += [
                (Latest(), quotas.latest),
                (Frequent(counts, decay=0.9, popular_weight=0.3), quotas.frequent_lately),
                (Frequent(counts, decay=0.997, popular_weight=0.3), quotas.frequent),
            ]
        return [*sources, (self.popular(query), quotas.popular)]

    def popular(self, query: Query) -> Popular:
        if query.boosts is None:
            return Popular(self.statistics.by_popularity)  # which is sorted only once
        return Popular.of(self.statistics.popularity, query)

    @cached_property
    def _favorites(self) -> list[Favorites]:
        popularity = self.statistics.popularity
        return [Favorites.of(codes, popularity, _QUOTAS.favorites) for codes in self.item_features]

    def with_statistics(self, statistics: ItemStatistics, encoders: Encoders) -> "Retriever":
        statistics = statistics.with_typical_counts()
        return replace(self, statistics=statistics, item_features=encoders.item_features)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], encoders: Encoders) -> "Retriever | None":
        """None for a bundle that has no statistics."""
        statistics = ItemStatistics.from_files(files, encoders)
        vectors = ItemVectors.from_files(files)
        return cls(statistics, vectors, encoders.item_features) if statistics else None

    def to_files(self) -> dict[str, bytes]:
        return self.statistics.to_files() | (self.vectors.to_files() if self.vectors else {})
