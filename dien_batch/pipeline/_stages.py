"""The job's own steps, around the shared graph. Its results are receipts for staged parts.

ListReads -> ReadPieces -> (the shared graph) -> Publish
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.utils.shared import Shared

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._buckets import make_pieces
from dien_batch.pipeline._graph import GraphDoFn, Loaded, Scored, ScoringGraph, report_counters
from dien_batch.pipeline._pieces import Piece, deserialize, spill
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline._reads import READ_BYTES, READ_ROWS, Read, parse_reads
from dien_batch.pipeline._shuffle import Key, Pieces, Shuffle
from dien_batch.pipeline.sinks import Part, Receipt, Sink, Staging
from dien_batch.scoring import Available, Counts, Summary, check_counts, make_summary
from dien_batch.tables import empty_table, plain_table, rechunk, with_types

# Files of each attempt. With a copy of the stock, all workers see the same however long they take.
READS, AVAILABLE = "reads.json", "available.arrow"
# So much stays in the page cache, where to compress it would only cost time.
_CACHED_BYTES = 1 << 30


@dataclass(frozen=True)
class Job(ScoringGraph):
    """All that the steps of one job need to know. Each worker gets a copy."""

    plan: Plan
    sink: Sink
    staging: Staging
    spill_folder: Location | None
    started: float
    facts: dict[str, object]
    """For the summary: the bundle and the tables."""
    on_disk: list[Location]
    """Inputs that the launcher found on its disk, and that workers must find on theirs."""
    has_available: bool
    shared: Shared = field(default_factory=Shared)

    @property
    def by_user(self) -> Shuffle:
        is_on_disk = self.spill_folder is not None and not self.spill_folder.origin
        return Shuffle(self.buckets, not (is_on_disk and self.plan.nbytes <= _CACHED_BYTES))

    def add_to(self, pipeline: beam.Pipeline, partitions: int) -> None:
        """Only transforms that Dask's runner has too, which rules out Impulse and side inputs.

        Args:
            partitions: that runner divides each step only as finely as the first one.
        """
        pieces = (
            pipeline
            | "Start" >> beam.Create(range(partitions), reshuffle=False)
            | "ListReads" >> beam.ParDo(ListReads(self))
            | "ShareOut" >> beam.GroupByKey()
            | "ReadPieces" >> beam.ParDo(ReadPieces(self))
        )
        # An empty input gives no receipt, and is published all the same.
        _ = (
            (self.score(pieces), pipeline | "NoReceipt" >> beam.Create([None]))
            | "AtLeastOne" >> beam.Flatten()
            | "OneKey" >> beam.Map(lambda receipt: (0, receipt))
            | "CollectReceipts" >> beam.GroupByKey()
            | "Publish" >> beam.ParDo(Publish(self))
        )

    def load(self, **_: Any) -> Loaded:
        """One shared object for all of it, since Beam keeps only one alive between steps."""

        def load() -> Loaded:
            available = None
            if self.has_available:
                table = deserialize((self.staging.own / AVAILABLE).read_bytes())
                available = Available.read(table, self.columns, self.options)
            return Loaded(self.model.acquire(), self.plan.input_schemas, available)

        return self.shared.acquire(load)

    def results(self, scored: Scored) -> list[Receipt]:
        tables = ((part, self.sink.cast(rows, self.schema(part))) for part, rows in scored.parts())
        parts, engine = self.staging.stage(scored.bucket, tables), scored.engine
        scored_by = (engine.device, engine.name) if engine else ("", "")
        receipt = Receipt(scored.bucket, *scored_by, parts, json.dumps(vars(scored.counts)))
        self.staging.confirm(receipt)
        return [receipt]

    def earlier_results(self, bucket: int) -> list[Receipt]:
        self.require_turn()
        receipt = self.staging.earlier_receipt(bucket)
        if receipt is None:
            return []
        report_counters(receipt.counts)
        return [receipt]

    def best(self, result: Receipt) -> tuple[int, pa.Table] | None:
        if "best" not in result.parts:
            return None
        self.require_turn()
        data = pa.BufferReader(self.staging.file(result.bucket, "best").read_bytes())
        table = pq.read_table(data, page_checksum_verification=True)
        return result.bucket, with_types(table, self.schema("best"))

    def to_shuffle(self, pieces: Pieces) -> Pieces:
        if self.spill_folder is None:
            return pieces
        with self.staging.writers.writing():
            return spill(pieces, self.spill_folder)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Once the launcher has stopped its threads, Beam would only log their errors."""
        try:
            yield
        except Exception as error:
            if isinstance(error, DienError):  # the fix may be a new version of an input
                self.staging.unpin()
            if not self.staging.writers.stopped:
                raise

    def require_turn(self) -> None:
        """Begin nothing for a job that was stopped or overtaken, or whose files are elsewhere."""
        self.staging.writers.require_running()
        unseen = [place for place in self.on_disk if not place.exists()]
        # If a later job had ended, its result would be there.
        if self.staging.claimant() is None and not self.sink.summary():
            unseen.append(self.sink.folder)
        if unseen:
            raise DienError(
                f"A worker cannot see {unseen[0]}. Keep the bundle, the tables and the output on a "
                "disk that the workers share with this command, or in an object store."
            )
        self.staging.require()

    def schema(self, part: Part) -> pa.Schema:
        return self.plan.output_schemas[part]


class ListReads(GraphDoFn[Job]):
    """Gives each share of the reading a key of its own, so that workers divide them."""

    def process(self, partition: int) -> Iterator[tuple[int, Read]]:
        if partition == 0:
            self.graph.require_turn()
            yield from enumerate(parse_reads((self.graph.staging.own / READS).read_bytes()))


class ReadPieces(GraphDoFn[Job]):
    """Reads one share, and cuts it into pieces by user."""

    def process(self, element: tuple[int, Iterable[Read]]) -> Iterator[tuple[Key, Piece]]:
        job, number, read = self.graph, element[0], next(iter(element[1]))
        schema, shuffle = job.plan.input_schemas[read.role], job.by_user
        batches = (plain_table(batch) for split in read.splits for batch in split.read(schema))
        with job.step():
            job.require_turn()
            encoders = job.load().engine.encoders
            for part, chunk in enumerate(rechunk(batches, READ_ROWS, READ_BYTES)):
                yield from job.to_shuffle(
                    make_pieces(chunk, read.role, encoders, job.options, shuffle, (number, part))
                )


class Publish(GraphDoFn[Job]):
    """Inside the pipeline, so that the job finishes properly even if its launcher has gone."""

    def process(self, element: tuple[int, Iterable[Receipt | None]]) -> None:
        sink, staging = self.graph.sink, self.graph.staging
        receipts = {receipt.bucket: receipt for receipt in element[1] if receipt}
        with self.graph.step(), staging.writers.writing():
            try:
                if not sink.has_published(staging):
                    self._publish(list(receipts.values()))
            except Exception:
                if not sink.has_published(staging):  # a runner may run this step twice at once
                    sink.repair(staging)  # there may be no launcher left to do it
                    raise
            sink.finish(staging)

    def _publish(self, receipts: list[Receipt]) -> None:
        job = self.graph
        job.require_turn()
        summary = self._summary(self._checked_counts(receipts), receipts)
        parts = [(r.bucket, part) for r in receipts for part in r.parts if part != "best"]
        if not any(part == "scored" for _, part in parts):
            # Readers need one file to learn the columns from.
            job.staging.stage(0, [("scored", empty_table(job.schema("scored")))])
            parts.append((0, "scored"))
        job.sink.publish(job.staging, parts, summary)

    def _checked_counts(self, receipts: list[Receipt]) -> Counts:
        job = self.graph
        counts = sum((receipt.counts for receipt in receipts), Counts())
        arrived = {
            "candidates": counts.rows_read,
            "histories": counts.history_rows,
            "for_users": counts.named_rows,
            "exclude": counts.exclude_totals["rows"],
        }
        for role, read in arrived.items():
            expected = job.plan.input_rows.get(role, read)
            if read != expected:
                raise DienError(
                    f"The {role} table had {expected:,} rows when the job started, but {read:,} "
                    "arrived, so nothing was published. Run again once its files stop changing."
                )
        counts.add_later(job.plan.later_rows)
        in_training, replaced = job.model.manifest.unknown_rates, job.sink.replaced(counts)
        check_counts(counts, job.options, job.options, in_training, replaced)
        return counts

    def _summary(self, counts: Counts, receipts: list[Receipt]) -> Summary:
        job = self.graph
        receipts = [receipt for receipt in receipts if receipt.bucket < job.buckets]
        return make_summary(
            counts,
            job.started,
            job.model.manifest.unknown_rates,
            device=", ".join(sorted({receipt.device for receipt in receipts})) or "none",
            engine=", ".join(sorted({receipt.engine for receipt in receipts})) or "none",
            **job.facts,
            columns=job.columns.model_dump(),
            options=job.options.model_dump(exclude={"columns"}),
            snapshots=job.plan.snapshots,
            buckets=len(receipts),
            reused_buckets=sum(receipt.reused for receipt in receipts),
            token=job.staging.token,
            attempt=job.staging.attempt,
        )
