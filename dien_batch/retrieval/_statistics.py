"""What is counted, and not learned, about items: how popular each is, and which go together."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from dien_batch.retrieval._counters import Counters, Counting
from dien_batch.retrieval._covisitation import (
    COVISITATION,
    TRANSITIONS,
    Baskets,
    ShardEvents,
    count_tastes,
)
from dien_batch.retrieval._outliers import OutlierLimits
from dien_batch.retrieval._timeline import Timeline
from dien_batch.tables import (
    UNKNOWN,
    Floats,
    Indices,
    Mask,
    Vocabulary,
    group_starts,
    sample_places,
)

_NEW_ITEMS_SHARE = 0.1  # of all events: what new items are credited with together, at most
_RECENT_SHARE = 0.1  # recent counts halve in the time that this share of the latest events took
_PRIOR_REPEATS = 3
_LEAST_BASKET = 2  # events, on average. In a sequence, an item's neighbors tell more than tastes.
_TASTE_HALF_LIVES = 3  # in those of the recent counts
_COUNTS_FILE = "popularity.parquet"
_PAIRS = "covisitation", "transitions", "tastes", "together"


@dataclass(frozen=True)
class ItemStatistics:
    """Counts over a log, by index of a catalog. The unknown item has none."""

    counts: Floats
    """[items]: each item's events."""
    recent_counts: Floats
    """[items]: the same total, with the later events of the log counting for more."""
    covisitation: sparse.csr_array
    """[items, items]: how strongly the column's item occurs near the row's."""
    transitions: sparse.csr_array
    """[items, items]: how strongly the column's item comes right after the row's."""
    counters: Counters | None = None
    """What the two counts are read from. A model that was trained before they existed has none."""
    repeat_lifts: Floats | None = None
    """[items]: the log of how much more often than most items each is taken again by one user."""
    tastes: sparse.csr_array | None = None
    """[items, items]: how alike two items' recent users are. Only for a log of baskets."""
    together: sparse.csr_array | None = None
    """[items, items]: how much likelier the column's item is in a visit with the row's."""

    @classmethod
    def count(
        cls,
        log: Timeline,
        size: int,
        chosen: Indices | None = None,
        counting: Counting | None = None,
    ) -> "ItemStatistics":
        """Over the events at the sorted positions `chosen`, or all, for a catalog of `size`.

        Outliers' events do not count. Counts over different parts of a log share a `counting`.
        """
        histories, scratch = log.histories, log.scratch
        if len(log.times if chosen is None else chosen) == 0:
            empty = cls.of_counters(None, histories.items, size)
            return replace(empty, repeat_lifts=np.zeros(size, np.float32))
        counted = _without_outliers(log, chosen)
        counters = _count_popularity(log, counted, counting)
        statistics = cls.of_counters(counters, histories.items, size)

        def shards() -> Iterator[ShardEvents]:
            for events in log.shards(counted):
                items = histories.events[events]
                known = np.where(items < size, items, UNKNOWN)
                yield ShardEvents(histories.owners[events], histories.baskets[events], known)

        tastes = None
        if len(log.times) >= _LEAST_BASKET * histories.baskets[-1]:
            half_life = _TASTE_HALF_LIVES * counters.counting.half_lives[-1]
            ages = ((counters.watermark - log.times[x]).clip(min=0) for x in log.shards(counted))
            weights = (np.exp2(-each / half_life).astype(np.float32) for each in ages)
            tastes = count_tastes(zip(shards(), weights, strict=True), size, scratch)
        baskets = Baskets.of(shards, size, scratch)
        return replace(
            statistics,
            covisitation=baskets.count_pairs(statistics.counts, COVISITATION),
            transitions=baskets.count_pairs(statistics.counts, TRANSITIONS),
            repeat_lifts=_repeat_lifts(shards(), size),
            tastes=tastes,
        )

    @classmethod
    def of_counters(
        cls, counters: Counters | None, items: Vocabulary, size: int
    ) -> "ItemStatistics":
        """For the first `size` indices of `items`, with no pairs of them."""
        counts, recent = np.zeros((2, size), np.float32)
        if counters:
            known = min(size, items.size)
            decayed = counters.read(items.decode(np.arange(1, known))).counts[..., 0]
            counts[1:known], recent[1:known] = decayed[:, -1], decayed[:, -2]
            recent *= counts.sum() / (recent.sum() or 1)
        no_pairs = sparse.csr_array((size, size), dtype=np.float32)
        return cls(counts, recent, no_pairs, no_pairs, counters)

    def refreshed(self, counters: Counters, catalog: Vocabulary) -> "ItemStatistics":
        """With the counts of later counters. The pairs and repeats stay as they were."""
        counted = ItemStatistics.of_counters(counters, catalog, catalog.size)
        counts = {"counts": counted.counts, "recent_counts": counted.recent_counts}
        return replace(self, **counts, counters=counters).with_typical_counts()

    def with_typical_counts(self, is_new: Mask | None = None) -> "ItemStatistics":
        """That nobody has taken a new item yet says nothing against it, so it counts as a typical
        one. Unless `is_new` says otherwise, the new items are those without an event.
        """
        if is_new is None:
            is_new = (self.counts == 0) & (np.arange(len(self.counts)) != UNKNOWN)
        typical = np.median(self.counts[self.counts > 0]) if self.counts.any() else 0
        credit = np.float32(
            min(typical, _NEW_ITEMS_SHARE * self.counts.sum() / max(is_new.sum(), 1))
        )
        counts, recent = (np.where(is_new, credit, x) for x in (self.counts, self.recent_counts))
        return replace(self, counts=counts, recent_counts=recent)

    @cached_property
    def log_shares(self) -> Floats:
        """[items, 2]: the log of each item's share of all events, and of recent ones."""
        smoothed = np.column_stack([self.counts, self.recent_counts]).astype(np.float64) + 1
        return np.log(smoothed / smoothed.sum(axis=0)).astype(np.float32)

    @cached_property
    def by_popularity(self) -> Indices:
        """All indices, the most popular first, overall and lately."""
        return np.argsort(-(self.counts + self.recent_counts), kind="stable")

    def reindexed(self, places: Indices, size: int) -> "ItemStatistics":
        """For a larger catalog, in which index i has moved to `places[i]`."""

        def moved(matrix: sparse.csr_array) -> sparse.csr_array:
            pairs = matrix.tocoo()
            return _matrix(places[pairs.row], places[pairs.col], pairs.data, size)

        counts, is_new = np.zeros((2, size), np.float32), np.ones(size, bool)
        counts[:, places], is_new[places] = (self.counts, self.recent_counts), False
        lifts = None
        if self.repeat_lifts is not None:
            lifts = np.zeros(size, np.float32)
            lifts[places] = self.repeat_lifts
        matrices: dict[str, Any] = {name: moved(pairs) for name, pairs in self._pairs.items()}
        larger = replace(
            self, counts=counts[0], recent_counts=counts[1], repeat_lifts=lifts, **matrices
        )
        return larger.with_typical_counts(is_new)

    def to_files(self) -> dict[str, bytes]:
        tables = {_COUNTS_FILE: {"count": self.counts, "recent_count": self.recent_counts}}
        if self.repeat_lifts is not None:
            tables[_COUNTS_FILE]["repeat_lift"] = self.repeat_lifts
        for name, matrix in self._pairs.items():
            pairs = matrix.tocoo()
            columns = {"source": pairs.row, "target": pairs.col, "weight": pairs.data}
            tables[f"{name}.parquet"] = columns
        files = {file: _to_parquet(columns) for file, columns in tables.items()}
        return files | (self.counters.to_files() if self.counters else {})

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "ItemStatistics | None":
        """None for a model that was stored without them."""
        if _COUNTS_FILE not in files:
            return None
        counts, recent_counts, *lifts = _from_parquet(files[_COUNTS_FILE])
        parts: dict[str, Any] = {"repeat_lifts": next(iter(lifts), None)}
        for name in _PAIRS:
            if f"{name}.parquet" in files:
                sources, targets, weights = _from_parquet(files[f"{name}.parquet"])
                parts[name] = _matrix(sources, targets, weights, len(counts))
        return cls(counts, recent_counts, counters=Counters.from_files(files), **parts)

    @property
    def _pairs(self) -> dict[str, sparse.csr_array]:
        return {name: pairs for name in _PAIRS if (pairs := getattr(self, name)) is not None}


def _without_outliers(log: Timeline, chosen: Indices | None) -> Indices:
    owners, items = log.histories.owners, log.histories.events
    limits = OutlierLimits.fit((owners[events], items[events]) for events in log.shards(chosen))
    return log.scratch.array(x[limits.counted(owners[x], items[x])] for x in log.shards(chosen))


def _count_popularity(log: Timeline, chosen: Indices, counting: Counting | None) -> Counters:
    """Counters with half-lives that follow the log's length."""
    own = counting or log.fit_counting(chosen)
    counted = log.counted_log(own, chosen)
    watermark = counted.end(own.period)
    if counting is None:
        times = counted.times[sample_places(len(counted.times))]
        ages = watermark - times[times < watermark]
        recent = float(np.quantile(ages, _RECENT_SHARE)) if len(ages) else 1.0
        own = own.model_copy(update={"half_lives": (recent / 9, recent / 3, recent)})
    return Counters.count(own, counted, watermark)


def _repeat_lifts(shards: Iterable[ShardEvents], size: int) -> Floats:
    """Each item's baskets that repeat it, over those that items with as many users have."""
    takers, takings = np.zeros((2, size), np.int64)
    for users, baskets, items in shards:
        for totals, groups in [(takers, users), (takings, baskets)]:
            pairs = np.sort(groups * size + items)
            np.add.at(totals, pairs[group_starts(pairs)] % size, 1)
    expected = takers * (takings.sum() / max(takers.sum(), 1) - 1)
    lifts = np.log((takings - takers + _PRIOR_REPEATS) / (expected + _PRIOR_REPEATS))
    return np.where(np.arange(size) == UNKNOWN, 0, lifts).astype(np.float32)


def _matrix(sources: Indices, targets: Indices, weights: Floats, size: int) -> sparse.csr_array:
    places = sources.astype(np.int32, copy=False), targets.astype(np.int32, copy=False)
    return sparse.csr_array((weights, places), shape=(size, size))


def _to_parquet(columns: Mapping[str, np.ndarray]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="zstd", use_dictionary=False)
    return sink.getvalue().to_pybytes()


def _from_parquet(data: bytes) -> list[np.ndarray]:
    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    return [column.to_numpy() for column in table.columns]
