"""What is counted, and not learned, about items: how popular each is, and which go together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from dien_batch.retrieval._counters import Counters, Counting
from dien_batch.retrieval._covisitation import COVISITATION, TRANSITIONS, count_pairs
from dien_batch.retrieval._outliers import counted_events
from dien_batch.retrieval._together import count_together
from dien_batch.tables import UNKNOWN, Clock, Floats, Histories, Indices, Mask, Timing, Vocabulary

_NEW_ITEMS_SHARE = 0.1  # of all events: what new items are credited with together, at most
_RECENT_SHARE = 0.1  # recent counts halve in the time that this share of the latest events took
_COUNTERS_FILE = "counters.arrow"
_COUNTS_FILE = "popularity.parquet"
_PAIR_FILES = {
    "covisitation": "covisitation.parquet",
    "transitions": "transitions.parquet",
    "together": "together.parquet",
}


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
    together: sparse.csr_array
    """[items, items]: how much likelier the column's item is in a visit with the row's."""
    counters: Counters | None = None
    """What the two counts are read from. A model that was trained before they existed has none."""

    @classmethod
    def count(cls, histories: Histories, size: int, chosen: Indices) -> "ItemStatistics":
        """Over the events at the sorted positions `chosen`, for a catalog of `size` indices.

        Outliers' events do not count.
        """
        chosen = chosen[counted_events(histories.owners[chosen], histories.events[chosen])]
        statistics = cls.of_counters(_count_popularity(histories, chosen), histories.items, size)
        items, users = histories.events[chosen], histories.owners[chosen]
        items = np.where(items < size, items, UNKNOWN)
        return replace(
            statistics,
            together=count_together(histories, chosen, size),
            covisitation=count_pairs(users, items, statistics.counts, COVISITATION),
            transitions=count_pairs(users, items, statistics.counts, TRANSITIONS),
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
        return cls(counts, recent, no_pairs, no_pairs, no_pairs, counters)

    def refreshed(self, counters: Counters, catalog: Vocabulary) -> "ItemStatistics":
        """With the counts of later counters. The pairs stay as they were."""
        counted = ItemStatistics.of_counters(counters, catalog, catalog.size)
        counted = replace(counted, **{name: getattr(self, name) for name in _PAIR_FILES})
        return counted.with_typical_counts()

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
        matrices = moved(self.covisitation), moved(self.transitions), moved(self.together)
        return ItemStatistics(counts[0], counts[1], *matrices, self.counters).with_typical_counts(
            is_new
        )

    def to_files(self) -> dict[str, bytes]:
        tables = {_COUNTS_FILE: {"count": self.counts, "recent_count": self.recent_counts}}
        for name, file in _PAIR_FILES.items():
            pairs = getattr(self, name).tocoo()
            tables[file] = {"source": pairs.row, "target": pairs.col, "weight": pairs.data}
        files = {file: _to_parquet(columns) for file, columns in tables.items()}
        return files | ({_COUNTERS_FILE: self.counters.to_arrow()} if self.counters else {})

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "ItemStatistics | None":
        """None for a model that was stored without them."""
        if _COUNTS_FILE not in files:
            return None
        counts, recent_counts = _from_parquet(files[_COUNTS_FILE])
        matrices = {}
        for name, file in _PAIR_FILES.items():
            no_pairs: list[np.ndarray] = [
                np.empty(0, np.float32)
            ] * 3  # `together`, before format 3
            sources, targets, weights = _from_parquet(files[file]) if file in files else no_pairs
            matrices[name] = _matrix(sources, targets, weights, len(counts))
        counters = Counters.from_arrow(files[_COUNTERS_FILE]) if _COUNTERS_FILE in files else None
        return cls(counts, recent_counts, **matrices, counters=counters)


def _count_popularity(histories: Histories, chosen: Indices) -> Counters | None:
    """Counters of one half-life, on the scale of time that a model of this log has."""
    if len(chosen) == 0:
        return None
    timing, times = Timing.fit(histories, Clock()), np.zeros(len(histories.events))
    if histories.times:
        times = timing.read(histories.times) if timing else histories.times.floats()
    has_clock = bool(timing and timing.seconds_per_unit)
    counting = Counting.fit(times[chosen], histories.owners[chosen], has_clock)
    log = counting.log(histories, times, chosen=chosen)
    watermark = log.end(counting.period)
    ages = watermark - log.times[log.times < watermark]
    half_life = float(np.quantile(ages, _RECENT_SHARE)) if len(ages) else 1.0
    return Counters.count(counting.model_copy(update={"half_lives": (half_life,)}), log, watermark)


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
