"""The items' vectors. A large catalog's are searched with Faiss.

They are stored as plain arrays and not as a Faiss index, so that a bundle outlives any version of
that library. Faiss is imported on first use: most jobs never need it.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dien_batch._config import TEMPERATURE
from dien_batch._mapping import to_npy, view_npy
from dien_batch.tables import UNKNOWN, Floats, Indices, distinct_indices

# Up to this many items, a search compares them all. A larger catalog is split into 2 * sqrt(items)
# clusters, and a search compares only the items of the nearest ones.
_EXACT_ITEMS = 40_000
_CLUSTERS_SEARCHED = 32
_ITEMS_ADDED_AT_ONCE = 65_536  # to the index, which needs a float32 copy of them
_PAIRS_AT_ONCE, _QUERIES_AT_ONCE = 2048, 64  # so that their arrays stay in the CPU's cache
_FILES = {
    "vectors": "item-vectors.npy",
    "centroids": "cluster-centroids.npy",
    "clusters": "item-clusters.npy",
}
_building = (
    threading.Lock()
)  # so that one thread builds the index; Python 3.12 no longer ensures it


@dataclass(frozen=True)
class ItemVectors:
    """One vector for each index of a catalog. The unknown item's is never found."""

    vectors: NDArray[np.float16]
    """[items, width]: the item's direction, and then its popularity."""
    centroids: Floats
    """[clusters, width]; none for a catalog that is searched exactly."""
    clusters: NDArray[np.int32]
    """[items]: each item's cluster."""

    @classmethod
    def of(cls, directions: Floats, counts: Floats) -> "ItemVectors":
        """Vectors whose product with [interest, 1] orders items by affinity + popularity."""
        vectors = np.column_stack([directions, _popularity(counts)])
        items, width = vectors.shape
        centroids, clusters = np.empty((0, width), np.float32), np.zeros(items, np.int32)
        if items > _EXACT_ITEMS:
            import faiss

            sample = {"min_points_per_centroid": 1, "max_points_per_centroid": 64}
            kmeans = faiss.Kmeans(width, 2 * int(items**0.5), niter=10, **sample)
            kmeans.train(vectors)
            centroids = np.asarray(kmeans.centroids)
            clusters = kmeans.assign(vectors)[1].astype(np.int32)
        return cls(vectors.astype(np.float16), centroids, clusters)

    def extended(self, directions: Floats, counts: Floats) -> "ItemVectors":
        """With more items. Each joins the nearest of the existing clusters."""
        added = np.column_stack([directions, _popularity(counts)]).astype(np.float32)
        clusters = np.zeros(len(added), np.int32)
        if len(self.centroids):
            import faiss

            clusters[:] = faiss.knn(added, self.centroids, 1)[1][:, 0]
        vectors = np.vstack([self.vectors, added.astype(np.float16)])
        return replace(self, vectors=vectors, clusters=np.append(self.clusters, clusters))

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def affinities(self, queries: Floats, rows: Indices, items: Indices) -> Floats:
        """[pairs]: the affinity of `queries[rows]` and `items`, without the items' popularity."""
        items = np.where(items < len(self.vectors), items, UNKNOWN)  # a cold item may have none
        used, places = distinct_indices(items)
        products = np.empty(len(items), np.float32)
        vectors = self.vectors[used, :-1].astype(np.float32)
        for start in range(0, len(items), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            own = queries.take(rows[part], axis=0)[:, :-1]
            products[part] = np.vecdot(vectors.take(places[part], axis=0), own)
        return (products / TEMPERATURE).astype(np.float32)

    def search(self, queries: Floats, count: int) -> Indices:
        """[queries, count] items by falling inner product, and UNKNOWN where there are no more."""
        if len(self.centroids) == 0:
            return self._search_all(queries, count)
        import faiss

        # The job already uses every core. PyTorch shares this setting, so restore it afterwards.
        threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        try:
            with _building:
                index = self._index
            # Faiss numbers the known items from 0, and marks a missing result with -1.
            return index.search(queries, count)[1] + 1
        finally:
            faiss.omp_set_num_threads(threads)

    def _search_all(self, queries: Floats, count: int) -> Indices:
        """A matrix product and a partition take under half the time of Faiss's exact search."""
        known, found = self._known, np.full((len(queries), count), UNKNOWN)
        count = min(count, known.shape[1])
        for start in range(0, len(queries) if count else 0, _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            distances = -queries[rows] @ known
            best = np.sort(distances.argpartition(count - 1)[:, :count])
            order = np.take_along_axis(distances, best, 1).argsort(kind="stable")
            found[rows, :count] = np.take_along_axis(best, order, 1) + 1
        return found

    @cached_property
    def _known(self) -> Floats:
        """[width, items - 1]: the vectors without the unknown item's."""
        return self.vectors[1:].T.astype(np.float32, order="C")

    @cached_property
    def _index(self) -> Any:
        import faiss
        from faiss.contrib.ivf_tools import add_preassigned

        width, known = self.width, self.vectors[1:]
        exact = faiss.IndexFlatIP(width)
        exact.add(self.centroids)
        half, metric = faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
        index = faiss.IndexIVFScalarQuantizer(exact, width, exact.ntotal, half, metric, False)
        index.train(self.centroids)  # fp16 has nothing to learn, but Faiss wants the call
        index.nprobe = _CLUSTERS_SEARCHED
        for start in range(0, len(known), _ITEMS_ADDED_AT_ONCE):
            part = slice(start, start + _ITEMS_ADDED_AT_ONCE)
            clusters = self.clusters[1:][part].astype(np.int64)
            add_preassigned(index, known[part].astype(np.float32), clusters)
        return index

    def to_files(self) -> dict[str, bytes]:
        return {file: to_npy(getattr(self, name)) for name, file in _FILES.items()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "ItemVectors | None":
        """None for a model that has no interest vector."""
        if _FILES["vectors"] not in files:
            return None
        return cls(**{name: view_npy(files[file]) for name, file in _FILES.items()})


def _popularity(counts: Floats) -> np.ndarray:
    return TEMPERATURE * np.log1p(counts)
