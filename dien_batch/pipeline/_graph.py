"""The part of the Beam graph that the job and `ScoreCandidates` share.

    pieces -> shuffle (users) -> ScoreBucket -> results

With --top-users, each bucket's best go on to SplitBest -> shuffle (items) -> MergeBest.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics

from dien_batch._config import Columns
from dien_batch.pipeline._buckets import SharedModel, group_pieces, score_bucket
from dien_batch.pipeline._pieces import Piece, by_role
from dien_batch.pipeline._shuffle import Key, Pieces, Shuffle
from dien_batch.pipeline.sinks import Part
from dien_batch.scoring import Available, Counts, Engine, Options, Outcome, merge_audiences
from dien_batch.tables import rechunk, require_column

_CHUNK_ROWS, _CHUNK_BYTES = 500_000, 64 << 20


@dataclass(frozen=True)
class Loaded:
    """What a worker needs to score any bucket."""

    engine: Engine
    schemas: Mapping[str, pa.Schema]
    available: Available | None


@dataclass
class Scored:
    """A bucket's rows, which are scored as `parts` is read. Only then are its counts whole."""

    bucket: int
    counts: Counts
    tables: Iterable[tuple[Outcome, pa.Table]]
    engine: Engine | None = None
    awaits_merge: bool = False

    def parts(self) -> Iterator[tuple[Part, pa.Table]]:
        for outcome, table in self.tables:
            if len(table):
                yield "best" if self.awaits_merge and outcome == "scored" else outcome, table
        if self.awaits_merge:
            self.counts = self.counts.before_merging()
        report_counters(self.counts)


@dataclass(frozen=True)
class ScoringGraph(ABC):
    """A subclass says what a result is: the job's are receipts, and a user's are tables."""

    model: SharedModel
    columns: Columns
    options: Options
    buckets: int
    item_groups: int
    """Their numbers follow those of the buckets."""

    @property
    def by_user(self) -> Shuffle:
        return Shuffle(self.buckets)

    def score(self, pieces: beam.PCollection, **side_inputs: Any) -> beam.PCollection:
        scoring = beam.ParDo(ScoreBucket(self), **side_inputs)
        pieces = self._regrouped(pieces, self.by_user, "Users")
        results = group_pieces(pieces, self.step) | "ScoreBucket" >> scoring
        if not self.options.top_users:
            return results
        best = results | "SplitBest" >> beam.ParDo(SplitBest(self))
        merged = (
            self._regrouped(best, Shuffle(self.item_groups), "Items")
            | "GroupByItems" >> beam.GroupByKey()
            | "MergeBest" >> beam.ParDo(MergeBest(self))
        )
        return (results, merged) | "AllResults" >> beam.Flatten()

    def _regrouped(self, pieces: beam.PCollection, shuffle: Shuffle, name: str) -> beam.PCollection:
        """After the shuffle's further rounds, if it has any."""
        for round_ in range(1, shuffle.rounds):
            pieces |= f"Gather{name}{round_}" >> beam.GroupByKey()
            pieces |= f"Regroup{name}{round_}" >> beam.ParDo(Regroup(self), shuffle, round_)
        return pieces

    @abstractmethod
    def load(self, **side_inputs: Any) -> Loaded: ...

    @abstractmethod
    def results(self, scored: Scored) -> Iterable[Any]: ...

    @abstractmethod
    def best(self, result: Any) -> tuple[int, pa.Table] | None:
        """The bucket and the rows of a result that holds a bucket's best users."""

    def earlier_results(self, bucket: int) -> list[Any]:
        return []

    def to_shuffle(self, pieces: Pieces) -> Pieces:
        return pieces

    def step(self) -> AbstractContextManager[None]:
        """Encloses the work on each element."""
        return nullcontext()


_Graph = TypeVar("_Graph", bound=ScoringGraph)


class GraphDoFn(beam.DoFn, Generic[_Graph]):
    """A DoFn that knows its graph."""

    def __init__(self, graph: _Graph) -> None:
        self.graph = graph


class Regroup(GraphDoFn[ScoringGraph]):
    """Cuts finer what a block of reads has for a range of buckets."""

    def process(
        self, element: tuple[Key, Iterable[Piece]], shuffle: Shuffle, round_: int
    ) -> Iterator[tuple[Key, Piece]]:
        with self.graph.step():
            yield from self.graph.to_shuffle(shuffle.regroup(round_, element[1]))


class ScoreBucket(GraphDoFn[ScoringGraph]):
    """Scores a bucket of users, unless an earlier attempt has."""

    def process(self, element: tuple[Key, Iterable[Piece]], **side_inputs: Any) -> Iterator[Any]:
        ((_, bucket), pieces), graph = element, self.graph
        with graph.step():
            yield from graph.earlier_results(bucket) or self._score(bucket, pieces, side_inputs)

    def _score(self, bucket: int, pieces: Iterable[Piece], inputs: dict[str, Any]) -> Iterable[Any]:
        # Kept by this step, since Beam drops a shared object that nothing refers to.
        loaded = self._loaded = self.graph.load(**inputs)
        engine, options = loaded.engine, self.graph.options
        counts, tables = score_bucket(engine, options, loaded.schemas, pieces, loaded.available)
        return self.graph.results(Scored(bucket, counts, tables, engine, bool(options.top_users)))


class SplitBest(GraphDoFn[ScoringGraph]):
    """Cuts a bucket's best rows into a piece for each group of items."""

    def process(self, result: Any) -> Iterator[tuple[Key, Piece]]:
        graph = self.graph
        with graph.step():
            if best := graph.best(result):
                bucket, table = best
                item = require_column(table.schema, graph.columns.item_id, "item_id", "scored")
                shuffle = Shuffle(graph.item_groups)
                yield from graph.to_shuffle(shuffle.split(table, item, "scored", (bucket, 0)))


class MergeBest(GraphDoFn[ScoringGraph]):
    """Makes the audiences of a group of items."""

    def process(self, element: tuple[Key, Iterable[Piece]]) -> Iterator[Any]:
        group = self.graph.buckets + element[0][1]
        with self.graph.step():
            yield from self.graph.earlier_results(group) or self._merge(group, element[1])

    def _merge(self, group: int, pieces: Iterable[Piece]) -> Iterable[Any]:
        graph = self.graph
        chunks = rechunk(map(Piece.table, by_role(pieces)["scored"]), _CHUNK_ROWS, _CHUNK_BYTES)
        table, counts = merge_audiences(chunks, graph.columns, graph.options)
        return graph.results(Scored(group, counts, [("scored", table)]))


def report_counters(counts: Counts) -> None:
    for name, value in counts.totals().items():
        Metrics.counter("dien_batch", name).inc(value)
