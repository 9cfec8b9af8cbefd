"""A model's sources of candidates, together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dien_batch.retrieval._caps import Cap, ItemCaps
from dien_batch.retrieval._counters import Counters
from dien_batch.retrieval._frequent import Frequent
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Query
from dien_batch.retrieval._sources import (
    Covisited,
    Latest,
    Nearest,
    Popular,
    Source,
    Valued,
    gather,
)
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._vectors import ItemVectors
from dien_batch.tables import Floats, Vocabulary

# How many items each source gives, for lists of up to `_LIST_LENGTH`. Longer lists get multiples.
_NEAREST, _COVISITED, _LATEST, _FREQUENT, _POPULAR = 120, 60, 40, 100, 40
_LIST_LENGTH = 25
_SMALL_CATALOG = 1000
_CAPPED_DEPTHS = 3, 20  # under caps, a source is first searched this many lists deep, then that
_NO_VALUE = 1e-12  # below any that a source gives


@dataclass(frozen=True)
class Retriever:
    """Gathers the few hundred items that are worth ranking for each user."""

    statistics: ItemStatistics
    vectors: ItemVectors | None
    """None if the model has no interest vector."""

    def candidates_each(self, k: int) -> int:
        """At most how many items a user gets, for a list of `k`."""
        each = _NEAREST + _COVISITED + _LATEST + _FREQUENT + _POPULAR
        return each * math.ceil(k / _LIST_LENGTH)

    def is_worthwhile(self, k: int, items: int) -> bool:
        """If not, so few `items` may be listed that they are better scored whole."""
        return items > max(_SMALL_CATALOG, 2 * self.candidates_each(k))

    def retrieve(
        self, query: Query, k: int, user_vectors: Floats | None, share: float = 1
    ) -> Pairs:
        """`k` items or more for each row, if the query allows so many.

        `share` scales what each source gives: below 1 for a quick estimate.
        """
        covisited = Covisited(self.statistics.covisitation)
        popular = self.popular(query)
        counts: list[tuple[Source, int]]
        if self.vectors is None or user_vectors is None:
            counts = [(covisited, _COVISITED + _NEAREST)]
        else:
            counts = [(Nearest(self.vectors, user_vectors), _NEAREST), (covisited, _COVISITED)]
        frequent = Frequent(self.statistics.recent_counts)
        counts += [(Latest(), _LATEST), (frequent, _FREQUENT), (popular, _POPULAR)]
        multiple = share * math.ceil(k / _LIST_LENGTH)
        return gather([(source, round(count * multiple)) for source, count in counts], query)

    def popular(self, query: Query) -> Popular:
        if query.boosts is None:
            return Popular(self.statistics.by_popularity)  # which is sorted only once
        return Popular.of(self.statistics.counts + self.statistics.recent_counts, query)

    def refreshed(self, counters: Counters, catalog: Vocabulary) -> "Retriever":
        statistics = self.statistics.refreshed(counters, catalog)
        return Retriever(statistics, self.vectors and self.vectors.with_counts(statistics.counts))

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Retriever | None":
        """None for a bundle that has no statistics."""
        statistics = ItemStatistics.from_files(files)
        return None if statistics is None else cls(statistics, ItemVectors.from_files(files))

    def to_files(self) -> dict[str, bytes]:
        return self.statistics.to_files() | (self.vectors.to_files() if self.vectors else {})


@dataclass(frozen=True)
class Baselines:
    """The simple methods that a model has to beat."""

    counts: Floats
    """[items]: what the most popular are ranked by."""
    sources: Mapping[str, Valued]

    @classmethod
    def fit(cls, statistics: ItemStatistics, query: Query, k: int, lately: bool) -> "Baselines":
        """
        Args:
            query: the users whose pasts tell what suits lists of `k`.
            lately: rank popular items by recent events, as suits a list for the time after the log.
        """
        sources = {
            "recent": Latest(),
            "frequent": Frequent.fit(statistics.recent_counts, query, k),
            "covisitation": Covisited(statistics.covisitation),
        }
        return cls(statistics.recent_counts if lately else statistics.counts, sources)

    def lists(self, query: Query, k: int, caps: Sequence[Cap] = ()) -> dict[str, Pairs]:
        """Each method's best `k`. A list that would be short is filled with popular items."""
        popular = Popular.of(self.counts, query)
        rules = ItemCaps.of(caps, k, popular.order, query)
        sources: dict[str, Source] = {"popular": popular, **self.sources}
        return {name: full_lists(source, query, rules) for name, source in sources.items()}

    def values(self, query: Query) -> tuple[Pairs, dict[str, np.ndarray]]:
        """For audiences: all allowed pairs, and each method's value of them, which is never 0.

        To "active" they are all alike, so that only how much a user takes is left to rank by.
        """
        assert query.eligible is not None
        items = np.flatnonzero(query.eligible)
        pairs = Pairs(np.arange(len(query)).repeat(len(items)), np.tile(items, len(query)))
        pairs = pairs.where(query.allows(*pairs))
        values = {"active": np.ones(len(pairs.rows))}
        for name, source in self.sources.items():
            values[name] = pairs.look_up(*source.values(query)) + _NO_VALUE
        return pairs, {name: query.boosted(pairs.items, each) for name, each in values.items()}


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
