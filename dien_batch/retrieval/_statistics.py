"""All that is counted over users: how popular each item is, and which items go together."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from dien_batch.replay import Counters, Log
from dien_batch.retrieval._cooccurrence import count_cooccurrence
from dien_batch.retrieval._covisitation import COVISITATION, TRANSITIONS, Baskets, ShardEvents
from dien_batch.tables import UNKNOWN, Encoders, Floats, Indices, Mask, Vocabulary

_COLD_ITEMS_SHARE = 0.1  # all cold items together are credited with at most this share of events
_TRENDING_RANK = 20  # `trending` compares an item's count with that of the item at this rank
_COUNTS_FILE = "popularity.parquet"
_COLUMNS = {  # the fields that are [items], and their names in that file
    "counts": "count",
    "recent_counts": "recent_count",
    "repeat_lifts": "repeat_lift",
    "trending": "trending",
    "is_trained": "is_trained",
    "is_described": "is_described",
}
_PAIRS = "covisitation", "transitions", "tastes", "together", "cooccurrence"  # each has a file


@dataclass(frozen=True)
class ItemStatistics:
    """Counts for each item of a catalog. An older model lacks the parts that may be None.

    `replay` moves `counters`, `counts`, `recent_counts`, `trending` and `cooccurrence` to a later
    time. The rest stays as training counted it.
    """

    catalog: Vocabulary
    counts: Floats
    """[items]: each item's events."""
    recent_counts: Floats
    """[items]: decayed by the counters' longest half-life, and scaled to the sum of `counts`."""
    covisitation: sparse.csr_array
    """[items, items]: how strongly the column's item occurs near the row's."""
    transitions: sparse.csr_array
    """[items, items]: how strongly the column's item comes right after the row's."""
    counters: Counters | None = None
    trending: Floats | None = None
    """[items]: each one's count over the 20th item's, at the half-life that favors it most."""
    cooccurrence: sparse.csr_array | None = None
    """[items, items]: how much the users of the row's item have had the column's lately."""
    together: sparse.csr_array | None = None
    """[items, items]: how much likelier the column's item is in a session with the row's."""
    is_trained: Mask | None = None
    is_described: Mask | None = None
    """[items]: whether the network has learned the item's id, and whether it knows a feature."""
    repeat_lifts: Floats | None = None
    tastes: sparse.csr_array | None = None
    """[items] and [items, items]. Only models of format 3 have these two, for two old signals."""

    @classmethod
    def empty(cls, catalog: Vocabulary) -> "ItemStatistics":
        counts = np.zeros(catalog.size, np.float32)
        no_pairs = sparse.csr_array((catalog.size, catalog.size), dtype=np.float32)
        return cls(catalog, counts, counts, no_pairs, no_pairs)

    @classmethod
    def count(cls, log: Log, catalog: Vocabulary, as_of: float | None = None) -> "ItemStatistics":
        """At the log's end, or at `as_of`. The log's items start with those of the catalog."""
        histories, size = log.histories, catalog.size
        as_of = log.end if as_of is None else as_of
        statistics = cls.empty(catalog).at(log, as_of)
        if not statistics.counts.any():
            return statistics

        def shards() -> Iterator[ShardEvents]:
            for events in log.shards(as_of):
                items = histories.events[events]
                known = np.where(items < size, items, UNKNOWN)
                yield ShardEvents(histories.owners[events], histories.baskets[events], known)

        baskets = Baskets.of(shards, size, log.scratch)
        return replace(
            statistics,
            covisitation=baskets.count_pairs(statistics.counts, COVISITATION),
            transitions=baskets.count_pairs(statistics.counts, TRANSITIONS),
        )

    def replay(self, log: Log, cut_offs: Iterable[float]) -> Iterator["ItemStatistics"]:
        """What was known at each of the sorted cut-offs: these statistics, refreshed up to it.

        Each step reads only the events since the one before. Counts cannot be taken back, so at a
        cut-off before the watermark they stay as they are.
        """
        statistics, after = self, -np.inf
        for cut_off in cut_offs:
            counters = statistics.counters
            if counters is None or cut_off >= counters.watermark:
                if counters is None:
                    counters = Counters.count(log.recipe, log.events, cut_off)
                else:
                    counters = counters.advanced(log.events.between(after, cut_off), cut_off)
                statistics, after = statistics._with_counters(counters), cut_off
                if log.recipe.pair_half_life:
                    pairs = count_cooccurrence(log, cut_off, self.catalog)
                    statistics = replace(statistics, cooccurrence=pairs)
            yield statistics

    def at(self, log: Log, as_of: float) -> "ItemStatistics":
        return next(self.replay(log, [as_of]))

    def _with_counters(self, counters: Counters) -> "ItemStatistics":
        # [items, half-lives]. The last half-life is infinite.
        decayed = np.pad(counters.read(self.catalog.ids).counts[..., 0], [(1, 0), (0, 0)])
        counts, recent = decayed[:, -1].round(), decayed[:, -2]
        place = -min(_TRENDING_RANK, len(decayed))
        trending = (decayed / (np.partition(decayed, place, axis=0)[place] + 1)).max(axis=1)
        recent = recent * (counts.sum() / (recent.sum() or 1))
        return replace(
            self, counters=counters, counts=counts, recent_counts=recent, trending=trending
        )

    def with_typical_counts(self, is_new: Mask | None = None) -> "ItemStatistics":
        """Give cold items the median count: having no events yet says nothing against them.

        `is_new` [items] marks the cold items. By default they are those without an event.
        """
        if is_new is None:
            is_new = (self.counts == 0) & (np.arange(len(self.counts)) != UNKNOWN)
        typical = np.median(self.counts[self.counts > 0]) if self.counts.any() else 0
        limit = _COLD_ITEMS_SHARE * self.counts.sum() / max(is_new.sum(), 1)
        credit = np.float32(min(typical, limit))
        counts, recent = (np.where(is_new, credit, x) for x in (self.counts, self.recent_counts))
        return replace(self, counts=counts, recent_counts=recent)

    @cached_property
    def log_shares(self) -> Floats:
        """[items, 2]: the log of each item's share of all events, and of recent ones."""
        smoothed = np.column_stack([self.counts, self.recent_counts]).astype(np.float64) + 1
        return np.log(smoothed / smoothed.sum(axis=0)).astype(np.float32)

    @cached_property
    def cooccurrence_shares(self) -> Floats:
        """[items]: each one's share of the weight of all pairs, as their target."""
        assert self.cooccurrence is not None
        return self.cooccurrence.sum(axis=0) / (self.cooccurrence.sum() or 1)

    @property
    def popularity(self) -> Floats:
        """[items]: high for those that are among the most popular at any half-life."""
        return self.counts + self.recent_counts if self.trending is None else self.trending

    @cached_property
    def by_popularity(self) -> Indices:
        return np.argsort(-self.popularity, kind="stable")

    def reindexed(self, catalog: Vocabulary) -> "ItemStatistics":
        """For a larger catalog. Its new items get counts of 0, and no pairs."""
        places = self.catalog.translation_to(catalog)
        moved: dict[str, Any] = {}
        for name, values in self._parts(_COLUMNS).items():
            moved[name] = np.zeros(catalog.size, values.dtype)
            moved[name][places] = values
        for name, matrix in self._parts(_PAIRS).items():
            pairs = matrix.tocoo()
            moved[name] = _matrix(places[pairs.row], places[pairs.col], pairs.data, catalog.size)
        return replace(self, catalog=catalog, **moved)

    def to_files(self) -> dict[str, bytes]:
        tables = {_COUNTS_FILE: {_COLUMNS[name]: x for name, x in self._parts(_COLUMNS).items()}}
        for name, matrix in self._parts(_PAIRS).items():
            pairs = matrix.tocoo()
            columns = {"source": pairs.row, "target": pairs.col, "weight": pairs.data}
            tables[f"{name}.parquet"] = columns
        files = {file: _to_parquet(columns) for file, columns in tables.items()}
        return files | (self.counters.to_files() if self.counters else {})

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], encoders: Encoders) -> "ItemStatistics | None":
        """None for a model that was stored without them."""
        if _COUNTS_FILE not in files:
            return None
        stored, catalog = _from_parquet(files[_COUNTS_FILE]), encoders.items
        parts: dict[str, Any] = {name: stored.get(column) for name, column in _COLUMNS.items()}
        for name in _PAIRS:
            if f"{name}.parquet" in files:
                sources, targets, weights = _from_parquet(files[f"{name}.parquet"]).values()
                parts[name] = _matrix(sources, targets, weights, catalog.size)
        return cls(catalog, counters=Counters.from_files(files, encoders.spec.recipe), **parts)

    def _parts(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of the named fields that are not None."""
        return {name: part for name in names if (part := getattr(self, name)) is not None}


def _matrix(sources: Indices, targets: Indices, weights: Floats, size: int) -> sparse.csr_array:
    places = sources.astype(np.int32, copy=False), targets.astype(np.int32, copy=False)
    return sparse.csr_array((weights, places), shape=(size, size))


def _to_parquet(columns: Mapping[str, np.ndarray]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="zstd", use_dictionary=False)
    return sink.getvalue().to_pybytes()


def _from_parquet(data: bytes) -> dict[str, np.ndarray]:
    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    return {name: table[name].to_numpy() for name in table.column_names}
