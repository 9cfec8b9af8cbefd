"""The two kinds of related items, as sources. A row of their query is a history of one item."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

from dien_batch._errors import DienError
from dien_batch.retrieval import Pairs, Query, Retriever
from dien_batch.tables import UNKNOWN, Floats, Indices, Mask, expand_groups

_COMPARED_ITEMS = 25_000
_COVISITED_SHARE = 0.05  # enough to order the items that share no visit with this one
_TREND_POWER, _SMOOTHING = 1 / 3, 5


class Kind(ABC):
    """Scores pairs of items, and finds the best."""

    is_described: Mask
    """[items]: those that it can say anything about. The others get no list, and are in none."""
    groups: np.ndarray
    """[items]: those of one group are best asked for together."""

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
        vectors = retriever.vectors
        self._directions = directions = vectors.vectors[:, :-1]  # the last column is popularity
        # Without events and features an item has the unknown one's vector, as all such items do.
        cold = 0, len(eligible) - len(directions)
        self.is_described = np.pad((directions != directions[UNKNOWN]).any(axis=1), cold)
        self.groups = np.pad(vectors.clusters, cold)
        centers = vectors.centroids[:, :-1] if len(vectors.centroids) else np.ones((1, 1))
        self._centers = centers / np.linalg.norm(centers, axis=1, keepdims=True).clip(min=1e-9)
        listed = np.flatnonzero(eligible & self.is_described)
        self._listed = listed[np.argsort(self.groups[listed], kind="stable")]
        self._sizes = np.bincount(self.groups[listed], minlength=len(centers))

    def best(self, query: Query, count: int) -> Pairs:
        """A cluster's items share their candidates, so that one product of matrices compares them.

        That is ten times as fast as searching an index for each.
        """
        import faiss

        faiss.omp_set_num_threads(1)  # for this thread; each core has its own work already
        found, groups = np.full((len(query), count + 1), UNKNOWN), self.groups[query.users]
        for group in np.unique(groups):
            rows, near = np.flatnonzero(groups == group), self._near(group)
            wanted, others = (
                self._directions[x].astype(np.float32) for x in (query.users[rows], near)
            )
            places = faiss.knn(wanted, others, count + 1, faiss.METRIC_INNER_PRODUCT)[1]
            found[rows] = np.append(near, UNKNOWN)[places]  # -1 marks a missing result
        pairs = Pairs(np.arange(len(query)).repeat(count + 1), found.ravel())
        return pairs.where((pairs.items != UNKNOWN) & (pairs.items != query.users[pairs.rows]))

    def _near(self, group: int) -> Indices:
        """The items in stock of the nearest clusters."""
        order = np.argsort(-self._centers @ self._centers[group])
        order = order[: np.searchsorted(self._sizes[order].cumsum(), _COMPARED_ITEMS) + 1]
        clusters, steps = expand_groups(self._sizes[order])
        return self._listed[(self._sizes.cumsum() - self._sizes)[order][clusters] + steps]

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
        self.groups = np.zeros(len(eligible), np.int32)
        totals = statistics.covisitation.sum(axis=1).clip(min=1e-9)
        pairs = sparse.diags_array(_COVISITED_SHARE / totals) @ statistics.covisitation
        if statistics.together is not None:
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


KINDS: dict[str, type[Similar | Together]] = {"similar": Similar, "together": Together}
