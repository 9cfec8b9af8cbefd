"""A model's sources of candidates, together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dien_batch.retrieval._caps import ItemCaps
from dien_batch.retrieval._covisitation import COOCCURRENCE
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
    gather,
)
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._vectors import ItemVectors
from dien_batch.tables import Encoders, Floats, Indices

# How many items each source gives, for lists of up to `_LIST_LENGTH`. Longer lists get multiples.
_NEAREST, _COVISITED, _COOCCURRING, _POPULAR, _FAVORITES = 100, 60, 20, 50, 20
_LATEST, _FREQUENT_LATELY, _FREQUENT = 20, 60, 70
_LIST_LENGTH = 25
_SMALL_CATALOG = 1000
_CAPPED_DEPTHS = 3, 20  # under caps, a source is first searched this many lists deep, then that


@dataclass(frozen=True)
class Retriever:
    """Gathers the few hundred items that are worth ranking for each user."""

    statistics: ItemStatistics
    vectors: ItemVectors | None
    """None if the model has no interest vector."""
    item_features: Sequence[Indices] = ()
    """As in `Encoders`."""
    refreshed_until: float | None = None
    """The time of the latest event that was counted, if it came after training."""

    def candidates_each(self, k: int) -> int:
        """At most how many items a user gets, for a list of `k`."""
        of_others = _NEAREST + _COVISITED + _COOCCURRING + _POPULAR + _FAVORITES
        return (of_others + _LATEST + _FREQUENT_LATELY + _FREQUENT) * math.ceil(k / _LIST_LENGTH)

    def is_worthwhile(self, k: int, items: int) -> bool:
        """If not, so few `items` may be listed that they are better scored whole."""
        return items > max(_SMALL_CATALOG, 2 * self.candidates_each(k))

    def retrieve(
        self, query: Query, k: int, user_vectors: Floats | None, share: float = 1
    ) -> Pairs:
        """`k` items or more for each row, if the query allows so many.

        `share` scales what each source gives: below 1 for a quick estimate.
        """
        statistics, favorites = self.statistics, self._favorites
        covisited = Covisited(statistics.covisitation)
        counts: list[tuple[Source, float]] = [(covisited, _COVISITED + _NEAREST)]
        if self.vectors is not None and user_vectors is not None:
            counts = [(Nearest(self.vectors, user_vectors), _NEAREST), (covisited, _COVISITED)]
        if statistics.cooccurrence is not None:
            counts.append((Covisited(statistics.cooccurrence, COOCCURRENCE), _COOCCURRING))
        counts += [(source, _FAVORITES / len(favorites)) for source in favorites]
        counts += [
            (Latest(), _LATEST),
            (Frequent(statistics.recent_counts, 0.9, 0.3), _FREQUENT_LATELY),
            (Frequent(statistics.recent_counts, 0.997, 0.3), _FREQUENT),
            (self.popular(query), _POPULAR),
        ]
        multiple = share * math.ceil(k / _LIST_LENGTH)
        return gather([(source, math.ceil(count * multiple)) for source, count in counts], query)

    def popular(self, query: Query) -> Popular:
        if query.boosts is None:
            return Popular(self.statistics.by_popularity)  # which is sorted only once
        return Popular.of(self.statistics.popularity, query)

    @cached_property
    def _favorites(self) -> list[Favorites]:
        popularity = self.statistics.popularity
        return [Favorites.of(codes, popularity, _FAVORITES) for codes in self.item_features]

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


def full_lists(source: Source, query: Query, rules: ItemCaps) -> Pairs:
    """A source's best that the caps allow, and then popular items until nothing can be added."""
    lists = rules.apply(source.best(query, rules.k * (_CAPPED_DEPTHS[0] if rules.caps else 1)))
    if rules.caps:  # a deep search is costly, so it is only for the lists that need it
        is_short = np.bincount(lists.rows, minlength=len(query)) < rules.longest
        short = np.flatnonzero(is_short)
        rows, items = rules.apply(source.best(query[short], rules.k * _CAPPED_DEPTHS[1]))
        lists = Pairs.merge([lists.where(~is_short[lists.rows]), Pairs(short[rows], items)])
    while len((more := rules.additions(query, lists)).rows):
        lists = rules.apply(Pairs.merge([lists, more]))
    return lists
