"""The two kinds of related items, as sources. A row of their query is a history of one item."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

from dien_batch._errors import DienError
from dien_batch.retrieval import ItemVectors, Pairs, Query, Retriever
from dien_batch.tables import UNKNOWN, Floats, Indices, Mask

_COVISITED_SHARE = 0.05  # enough to order the items that share no visit with this one
_TREND_POWER, _SMOOTHING = 1 / 3, 5


class Kind(ABC):
    """Scores pairs of items, and finds the best."""

    is_described: Mask
    """[items]: those that it can say anything about. The others get no list, and are in none."""

    @abstractmethod
    def best(self, query: Query, count: int) -> Pairs: ...

    @abstractmethod
    def scores(self, items: Indices, others: Indices) -> Floats: ...


class Similar(Kind):
    """The cosine of two items' vectors, each of which adds up an id and the item's features."""

    def __init__(self, retriever: Retriever | None, eligible: Mask) -> None:
        if retriever is None or retriever.vectors is None:
            raise DienError(
                "The model has no item vectors to compare. Train one of the default preset on "
                "the events alone, without --samples, and export it."
            )
        self._directions = directions = retriever.vectors.vectors[:, :-1]
        # Without events and features an item has the unknown one's vector, as all such items do.
        self.is_described = (directions != directions[UNKNOWN]).any(axis=1)
        # An index of its own, so that a search meets only items in stock, and ignores popularity.
        self._indexed = np.append(UNKNOWN, np.flatnonzero(eligible & self.is_described))
        indexed = directions[self._indexed].astype(np.float32)
        self._vectors = ItemVectors.of(indexed, np.zeros(len(indexed), np.float32))
        self._vectors.search(np.zeros((1, self._vectors.width), np.float32), 1)  # builds it once

    def best(self, query: Query, count: int) -> Pairs:
        wanted = np.pad(self._directions[query.users].astype(np.float32), [(0, 0), (0, 1)])
        found = self._indexed[self._vectors.search(wanted, count + 1)]
        pairs = Pairs(np.arange(len(query)).repeat(count + 1), found.ravel())
        return pairs.where((pairs.items != UNKNOWN) & (pairs.items != query.users[pairs.rows]))

    def scores(self, items: Indices, others: Indices) -> Floats:
        first, second = (self._directions[x].astype(np.float32) for x in (items, others))
        return np.einsum("ij,ij->i", first, second).clip(-1, 1)


class Together(Kind):
    """How much likelier an item is in a visit that has the other, with rising items favored."""

    def __init__(self, retriever: Retriever | None, eligible: Mask) -> None:
        if retriever is None or retriever.statistics.covisitation.nnz == 0:
            raise DienError(
                "The model has not counted which items go together. Train one on the events "
                "alone, without --samples, and export it."
            )
        statistics = retriever.statistics
        self.is_described = np.ones(len(eligible), bool)
        totals = statistics.covisitation.sum(axis=1).clip(min=1e-9)
        pairs = sparse.diags_array(_COVISITED_SHARE / totals) @ statistics.covisitation
        pairs = pairs + statistics.together
        trends = (statistics.recent_counts + _SMOOTHING) / (statistics.counts + _SMOOTHING)
        pairs.data *= trends[pairs.indices] ** _TREND_POWER
        pairs.sort_indices()
        self._pairs = pairs

    def best(self, query: Query, count: int) -> Pairs:
        found = self._pairs[query.users].tocoo()
        return query.best(Pairs(*np.array(found.coords, np.int64)), found.data, count)

    def scores(self, items: Indices, others: Indices) -> Floats:
        return self._pairs[items, others] if len(items) else np.empty(0, np.float32)


KINDS = {"similar": Similar, "together": Together}
