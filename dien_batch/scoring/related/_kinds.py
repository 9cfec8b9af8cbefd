"""The two kinds of related items. Each is a source whose query has items in place of users.

Both have `scores` for pairs of items, and two arrays [items]. `is_described` marks the items that
the kind can say anything about: the others get no list, and are in none. `groups` numbers the items
that are fastest to ask for together.
"""

import numpy as np
from scipy import sparse

from dien_batch._errors import DienError
from dien_batch.retrieval import Pairs, Query, Retriever
from dien_batch.tables import UNKNOWN, Floats, Indices, Mask, expand_groups

_COMPARED_ITEMS = 25_000  # in a clustered catalog, an item is compared with about this many


class Similar:
    """Substitutes, by the cosine of two items' vectors.

    A vector adds up the embeddings of an id and of its features, so an item without events has
    similar items too.
    """

    def __init__(self, retriever: Retriever | None, eligible: Mask) -> None:
        if retriever is None or retriever.vectors is None:
            raise DienError(
                "The model has no item vectors to compare. Train one of the default preset on "
                "the events alone, without --samples, and export it."
            )
        vectors = retriever.vectors
        self._directions = directions = vectors.vectors[:, :-1]  # the last column is popularity
        # An item with neither events nor features has the unknown item's vector, or none at all.
        padding = 0, len(eligible) - len(directions)
        self.is_described = np.pad((directions != directions[UNKNOWN]).any(axis=1), padding)
        self.groups = np.pad(vectors.clusters, padding)
        centers = vectors.centroids[:, :-1] if len(vectors.centroids) else np.ones((1, 1))
        self._centers = centers / np.linalg.norm(centers, axis=1, keepdims=True).clip(min=1e-9)
        listed = np.flatnonzero(eligible & self.is_described)
        self._by_cluster = listed[np.argsort(self.groups[listed], kind="stable")]
        self._sizes = np.bincount(self.groups[listed], minlength=len(centers))  # [clusters]

    def best(self, query: Query, count: int) -> Pairs:
        """A cluster's items share their candidates, so one matrix product compares them all.

        That is ten times as fast as searching an index for each item.
        """
        import faiss

        faiss.omp_set_num_threads(1)  # for this thread, since the caller already uses every core
        found, groups = np.full((len(query), count + 1), UNKNOWN), self.groups[query.users]
        for group in np.unique(groups):
            rows, near = np.flatnonzero(groups == group), self._near(group)
            wanted, others = self._vectors(query.users[rows]), self._vectors(near)
            places = faiss.knn(wanted, others, count + 1, faiss.METRIC_INNER_PRODUCT)[1]
            found[rows] = np.append(near, UNKNOWN)[places]  # -1 marks a missing result
        pairs = Pairs(np.arange(len(query)).repeat(count + 1), found.ravel())
        return pairs.where((pairs.items != UNKNOWN) & (pairs.items != query.users[pairs.rows]))

    def _near(self, group: int) -> Indices:
        """The eligible items of the clusters that are nearest to this one."""
        order = np.argsort(-self._centers @ self._centers[group])
        order = order[: np.searchsorted(self._sizes[order].cumsum(), _COMPARED_ITEMS) + 1]
        clusters, steps = expand_groups(self._sizes[order])
        return self._by_cluster[(self._sizes.cumsum() - self._sizes)[order][clusters] + steps]

    def scores(self, items: Indices, others: Indices) -> Floats:
        return np.einsum("ij,ij->i", self._vectors(items), self._vectors(others)).clip(-1, 1)

    def _vectors(self, items: Indices) -> Floats:
        return self._directions[items].astype(np.float32)


class Together:
    """Complements, by how much likelier an item is in a session with the other than in any session.

    Training counts that with `count_together`. An older bundle has only the co-visitation.
    """

    covisited_share = 0.05
    """This much co-visitation is added to each row, to order the items that share no session."""
    trend_power, smoothing = 1 / 3, 5
    """A weight is multiplied by ((recent count + smoothing) / (count + smoothing)) ** trend_power.
    That favors rising items, and is the only part that `refresh` updates."""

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
        pairs = sparse.diags_array(self.covisited_share / totals) @ statistics.covisitation
        if statistics.together is not None:
            pairs = pairs + statistics.together
        trends = (statistics.recent_counts + self.smoothing) / (statistics.counts + self.smoothing)
        pairs.data *= trends[pairs.indices] ** self.trend_power
        pairs.sort_indices()
        self._pairs = pairs

    def best(self, query: Query, count: int) -> Pairs:
        found = self._pairs[query.users]
        return query.best(Pairs.of_matrix(found), found.data, count)

    def scores(self, items: Indices, others: Indices) -> Floats:
        return self._pairs[items, others] if len(items) else np.empty(0, np.float32)


KINDS: dict[str, type[Similar | Together]] = {"similar": Similar, "together": Together}
