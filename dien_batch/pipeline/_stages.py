"""The job's Beam graph and its steps.

ListReads -> ReadPieces -> GroupByKey (bucket) -> ScoreBucket -> receipts -> Publish

With --top-users, the receipts also go on to SplitBest -> GroupByKey (items) -> MergeBest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import apache_beam as beam
from apache_beam.utils.shared import Shared

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._audiences import merge_pieces, split_by_item
from dien_batch.pipeline._bigquery import BigQueryTable
from dien_batch.pipeline._buckets import (
    SharedModel,
    group_pieces,
    make_pieces,
    report_counters,
    score_bucket,
)
from dien_batch.pipeline._output import Output, Receipt
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline._reads import READ_BYTES, READ_ROWS, Read, parse_reads
from dien_batch.pipeline._shuffle import Piece, deserialize, spill
from dien_batch.scoring import (
    Available,
    Counts,
    Engine,
    Limits,
    Options,
    Summary,
    check_counts,
    make_summary,
)
from dien_batch.tables import plain_table, rechunk


@dataclass(frozen=True)
class Job:
    """All that the steps of one job need to know. Each worker gets a copy."""

    plan: Plan
    model: SharedModel
    columns: Columns
    options: Options
    limits: Limits
    output: Output
    bigquery: BigQueryTable | None
    spill_folder: Location | None
    started: float
    has_available: bool
    shared: Shared = field(default_factory=Shared)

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
        receipts = group_pieces(pieces) | "ScoreBucket" >> beam.ParDo(ScoreBucket(self))
        if self.options.top_users:
            merged = (
                receipts
                | "SplitBest" >> beam.ParDo(SplitBest(self))
                | "GroupByItems" >> beam.GroupByKey()
                | "MergeBest" >> beam.ParDo(MergeBest(self))
            )
            receipts = (receipts, merged) | "AllReceipts" >> beam.Flatten()
        # An empty input gives no receipt, and is published all the same.
        nothing = pipeline | "NoReceipt" >> beam.Create([None])
        _ = (
            (receipts, nothing)
            | "AtLeastOne" >> beam.Flatten()
            | "OneKey" >> beam.Map(lambda receipt: (0, receipt))
            | "CollectReceipts" >> beam.GroupByKey()
            | "Publish" >> beam.ParDo(Publish(self))
        )


class _Step(beam.DoFn):
    """A DoFn that knows its job."""

    def __init__(self, job: Job) -> None:
        self.job = job


class ListReads(_Step):
    """Gives each share of the reading a key of its own, so that workers divide them."""

    def process(self, partition: int) -> Iterator[tuple[int, Read]]:
        if partition == 0:
            self.job.output.require_claim()
            yield from enumerate(parse_reads(self.job.output.reads_file.read_bytes()))


class ReadPieces(_Step):
    """Reads one share, and cuts it into a piece for each bucket of users."""

    def process(self, element: tuple[int, Iterable[Read]]) -> Iterator[tuple[int, Piece]]:
        job, read = self.job, next(iter(element[1]))
        schema = job.plan.input_schemas[read.role]
        batches = (plain_table(batch) for split in read.splits for batch in split.read(schema))
        for number, chunk in enumerate(rechunk(batches, READ_ROWS, READ_BYTES)):
            pieces = make_pieces(
                chunk, read.role, job.columns, job.plan.buckets, (read.number, number)
            )
            yield from spill(pieces, job.spill_folder) if job.spill_folder else pieces


@dataclass(frozen=True)
class _Loaded:
    """What a process loads once. Beam keeps only one shared object alive between steps."""

    engine: Engine
    available: Available | None


class ScoreBucket(_Step):
    """Scores a bucket and stages its part, unless an earlier attempt has."""

    def setup(self) -> None:
        self.loaded = self.job.shared.acquire(self._load)

    def _load(self) -> _Loaded:
        job, available = self.job, None
        if job.has_available:
            table = deserialize(job.output.available_file.read_bytes())
            available = Available.read(table, job.columns, job.options.max_per)
        return _Loaded(job.model.acquire(), available)

    def process(self, element: tuple[int, Iterable[Piece]]) -> Iterator[Receipt]:
        (bucket, pieces), job = element, self.job
        job.output.require_claim()
        receipt = job.output.earlier_receipt(bucket)
        if receipt is None:
            schemas, is_final = job.plan.input_schemas, not job.options.top_users
            engine, available = self.loaded.engine, self.loaded.available
            counts, tables = score_bucket(engine, job.options, schemas, pieces, available)
            outcomes = job.output.stage(bucket, tables, job.plan.output_schemas, is_final)
            counts = counts if is_final else counts.before_merging()
            receipt = Receipt(bucket, engine.device, engine.name, outcomes, counts)
            job.output.confirm(receipt)
        report_counters(receipt.counts)
        yield receipt


class SplitBest(_Step):
    """Cuts a bucket's staged best into a piece for each group of items."""

    def process(self, receipt: Receipt) -> Iterator[tuple[int, Piece]]:
        job = self.job
        if "best" in receipt.outcomes:
            table = job.output.read_best(receipt.bucket, job.plan.output_schemas["scored"])
            pieces = split_by_item(table, receipt.bucket, job.columns, job.plan.item_groups)
            yield from spill(pieces, job.spill_folder) if job.spill_folder else pieces


class MergeBest(_Step):
    """Stages the audiences of a group of items, as one more bucket after those of the users."""

    def process(self, element: tuple[int, Iterable[Piece]]) -> Iterator[Receipt]:
        job, bucket = self.job, self.job.plan.buckets + element[0]
        receipt = job.output.earlier_receipt(bucket)
        if receipt is None:
            assert job.options.top_users
            table, counts = merge_pieces(element[1], job.columns, job.options.top_users)
            outcomes = job.output.stage(bucket, [("scored", table)], job.plan.output_schemas)
            receipt = Receipt(bucket, "", "", outcomes, counts)
            job.output.confirm(receipt)
        report_counters(receipt.counts)
        yield receipt


class Publish(_Step):
    """Inside the pipeline, so that the job finishes properly even if its launcher has gone."""

    def process(self, element: tuple[int, Iterable[Receipt | None]]) -> None:
        output = self.job.output
        receipts = {receipt.bucket: receipt for receipt in element[1] if receipt}
        try:
            if not output.is_published():
                self._publish(list(receipts.values()))
        except (DienError, OSError):
            if not output.mend_success():
                raise
        output.clear_work()

    def _publish(self, receipts: list[Receipt]) -> None:
        job, output = self.job, self.job.output
        counts = self._checked_counts(receipts)
        output.publish_parts(receipts, job.plan.output_schemas["scored"])
        if job.bigquery:
            output.require_claim()
            job.bigquery.load(output.scored_parts, output.token)
        output.finish(self._summary(counts, receipts))

    def _checked_counts(self, receipts: list[Receipt]) -> Counts:
        job = self.job
        counts = sum((receipt.counts for receipt in receipts), Counts())
        for role, read in [("candidates", counts.rows_read), ("histories", counts.history_rows)]:
            expected = job.plan.input_rows.get(role, read)
            if read != expected:
                raise DienError(
                    f"The {role} table had {expected:,} rows when the job started, but {read:,} "
                    "arrived, so nothing was published. Run again once its files stop changing."
                )
        check_counts(counts, job.options, job.limits, job.model.manifest.unknown_rates, None)
        return counts

    def _summary(self, counts: Counts, receipts: list[Receipt]) -> Summary:
        job = self.job
        receipts = [receipt for receipt in receipts if receipt.bucket < job.plan.buckets]
        return make_summary(
            counts,
            job.started,
            job.model.manifest.unknown_rates,
            device=", ".join(sorted({receipt.device for receipt in receipts})) or "none",
            engine=", ".join(sorted({receipt.engine for receipt in receipts})) or "none",
            model_checksum=job.model.manifest.model_checksum,
            columns=job.columns.model_dump(),
            options=job.options.model_dump(exclude={"columns"}),
            buckets=len(receipts),
            reused_buckets=sum(receipt.reused for receipt in receipts),
        )
