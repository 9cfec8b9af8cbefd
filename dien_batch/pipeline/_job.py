"""The scoring job's pipeline and its DoFns.

Users are divided into buckets by a hash of their id. Each bucket is scored by itself and staged as
a Parquet file, where readers do not see it. The last step checks the counts and publishes all the
files at once. A rerun of a stopped job reuses the buckets that were staged.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import apache_beam as beam
from apache_beam.utils.shared import Shared

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._buckets import (
    ScoredBucket,
    SharedModel,
    make_pieces,
    merge_best,
    report_counters,
    score_bucket,
    split_best,
)
from dien_batch.pipeline._pieces import Piece, deserialize
from dien_batch.pipeline._plan import READ_BYTES, READ_ROWS, READS, Plan, Read
from dien_batch.pipeline._shuffle import GroupByBucket, Key, Pieces, Shuffle
from dien_batch.pipeline.sinks import Receipt, Sink, Staging
from dien_batch.scoring import Available, Counts, Engine, Summary, check_counts, make_summary
from dien_batch.tables import empty_table, plain_table, rechunk

# The launcher stores these two files for the workers. The list of reads would make the job graph
# too large, and a copy of --available lets all workers see the same items however long they take.
READS_FILE, AVAILABLE_FILE = "reads.json", "available.arrow"


def build_pipeline(pipeline: beam.Pipeline, job: "Job", partitions: int) -> None:
    """Add the job's steps. Beam's Dask runner has no Impulse and no side inputs, so none is used.

    Args:
        partitions: the Dask runner divides each step only as finely as the first one.
    """
    receipts = (
        pipeline
        | "Start" >> beam.Create(range(partitions), reshuffle=False)
        | "ListReads" >> beam.ParDo(ListReads(job))
        | "DistributeReads" >> beam.GroupByKey()
        | "Read" >> beam.ParDo(ReadPieces(job))
        | "ShuffleByUser" >> GroupByBucket(job.by_user, job.handling_errors)
        | "Score" >> beam.ParDo(ScoreBucket(job))
    )
    if job.plan.options.top_users:  # an item's best users come from all buckets
        merged = (
            receipts
            | "SplitBest" >> beam.ParDo(SplitBest(job))
            | "ShuffleByItem" >> GroupByBucket(job.by_item, job.handling_errors)
            | "MergeBest" >> beam.ParDo(MergeBest(job))
        )
        receipts = (receipts, merged) | "AllReceipts" >> beam.Flatten()
    # An empty input gives no receipt, and must be published all the same.
    no_receipt = pipeline | "NoReceipt" >> beam.Create([None])
    _ = (
        (receipts, no_receipt)
        | "AtLeastOne" >> beam.Flatten()
        | "OneKey" >> beam.Map(lambda receipt: (0, receipt))
        | "CollectReceipts" >> beam.GroupByKey()
        | "Publish" >> beam.ParDo(Publish(job))
    )


@dataclass(frozen=True)
class Loaded:
    """What each worker process loads once. Beam keeps only one shared object alive between steps,
    so the two are one object.
    """

    engine: Engine
    available: Available | None


@dataclass(frozen=True)
class Job:
    """What the DoFns need to know. Each worker gets a copy."""

    model: SharedModel
    plan: Plan
    by_user: Shuffle
    by_item: Shuffle
    sink: Sink
    staging: Staging
    started: float
    local_inputs: list[Location]
    """Inputs that the launcher found on its disk, and that the workers must find on theirs."""
    shared: Shared = field(default_factory=Shared)

    def load(self) -> Loaded:
        def load() -> Loaded:
            available = None
            if self.plan.has_available:
                table = deserialize((self.staging.own / AVAILABLE_FILE).read_bytes())
                available = Available.read(table, self.plan.columns, self.plan.options)
            return Loaded(self.model.acquire(), available)

        return self.shared.acquire(load)

    def require_current(self) -> None:
        """Raise if this job was stopped, a later job has its output, or its files are not here."""
        self.staging.writers.require_running()
        unseen = [place for place in self.local_inputs if not place.exists()]
        # With neither a claim nor a later job's result, this is not the launcher's folder.
        if self.staging.claimant() is None and not self.sink.summary():
            unseen.append(self.sink.folder)
        if unseen:
            raise DienError(
                f"A worker cannot see {unseen[0]}. Keep the bundle, the tables and the output on a "
                "disk that the workers share with this command, or in an object store."
            )
        self.staging.require()

    @contextmanager
    def handling_errors(self) -> Iterator[None]:
        """Encloses the work of each step."""
        try:
            yield
        except Exception as error:
            if isinstance(error, DienError):  # the user's fix may be a new version of an input
                self.staging.unpin()
            if self.staging.writers.stopped:  # Beam would only log the error
                return
            if isinstance(error, OSError):  # Beam would turn one with an errno into a RuntimeError
                raise OSError(str(error)) from error
            raise

    def stage(self, bucket: int, scored: ScoredBucket, engine: Engine | None = None) -> Receipt:
        """Write a bucket's tables, and then the receipt that proves them complete."""
        schemas = self.plan.output_schemas
        tables = ((part, self.sink.cast(rows, schemas[part])) for part, rows in scored.parts())
        parts = self.staging.stage(bucket, tables)
        scored_by = (engine.device, engine.name) if engine else ("", "")
        receipt = Receipt.of(bucket, *scored_by, parts, scored.counts)
        self.staging.confirm(receipt)
        return receipt

    def already_staged(self, bucket: int) -> Receipt | None:
        self.require_current()
        receipt = self.staging.earlier_receipt(bucket)
        if receipt:
            report_counters(receipt.counts)
        return receipt


class _JobDoFn(beam.DoFn):
    """A step of the job."""

    def __init__(self, job: Job) -> None:
        self.job = job


class ListReads(_JobDoFn):
    """Gives each read a key of its own, so that the runner distributes them over its workers."""

    def process(self, partition: int) -> Iterator[tuple[int, Read]]:
        if partition == 0:
            with self.job.handling_errors():
                self.job.require_current()
                stored = (self.job.staging.own / READS_FILE).read_bytes()
                yield from enumerate(READS.validate_json(stored))


class ReadPieces(_JobDoFn):
    """Reads a share of one table in Arrow chunks, and splits each chunk by the users' buckets."""

    def process(self, element: tuple[int, Iterable[Read]]) -> Pieces:
        job, number, read = self.job, element[0], next(iter(element[1]))
        schema, options = job.plan.input_schemas[read.role], job.plan.options
        batches = (plain_table(batch) for split in read.splits for batch in split.read(schema))
        with job.handling_errors():
            job.require_current()
            encoders = job.load().engine.encoders
            for index, chunk in enumerate(rechunk(batches, READ_ROWS, READ_BYTES)):
                position = number, index
                yield from make_pieces(chunk, read.role, encoders, options, job.by_user, position)


class ScoreBucket(_JobDoFn):
    """Scores one bucket of users, and stages the result."""

    def process(self, element: tuple[Key, Iterable[Piece]]) -> Iterator[Receipt]:
        (_, bucket), pieces = element
        with self.job.handling_errors():
            yield self.job.already_staged(bucket) or self._score(bucket, pieces)

    def _score(self, bucket: int, pieces: Iterable[Piece]) -> Receipt:
        # The DoFn keeps a reference, since Beam drops a shared object that nothing refers to.
        loaded = self._loaded = self.job.load()
        options, schemas = self.job.plan.options, self.job.plan.input_schemas
        scored = score_bucket(loaded.engine, options, schemas, pieces, loaded.available)
        # `scored` is a generator, so the rows are scored while they are staged.
        return self.job.stage(bucket, scored, loaded.engine)


class SplitBest(_JobDoFn):
    """For --top-users: splits a bucket's best users for each item by the items' buckets."""

    def process(self, receipt: Receipt) -> Pieces:
        job = self.job
        if "best" in receipt.parts:
            with job.handling_errors():
                job.require_current()
                best = job.staging.read(receipt.bucket, "best", job.plan.output_schemas["best"])
                yield from split_best(best, job.plan.columns, job.by_item, receipt.bucket)


class MergeBest(_JobDoFn):
    """For --top-users: finds the best users overall for one bucket of items, and stages them."""

    def process(self, element: tuple[Key, Iterable[Piece]]) -> Iterator[Receipt]:
        job, plan, ((_, item_bucket), pieces) = self.job, self.job.plan, element
        bucket = plan.buckets + item_bucket  # numbered after the buckets of users
        with job.handling_errors():
            yield job.already_staged(bucket) or job.stage(
                bucket, merge_best(pieces, plan.columns, plan.options)
            )


class Publish(_JobDoFn):
    """Checks and publishes the staged parts, on a worker, so that the launcher need not wait."""

    def process(self, element: tuple[int, Iterable[Receipt | None]]) -> None:
        sink, staging = self.job.sink, self.job.staging
        receipts = {receipt.bucket: receipt for receipt in element[1] if receipt}
        with self.job.handling_errors(), staging.writers.writing():
            try:
                if not sink.has_published(staging):
                    self._publish(list(receipts.values()))
            except Exception:
                if not sink.has_published(staging):  # a runner may run this step twice at once
                    sink.repair(staging)  # there may be no launcher left to do it
                    raise
            sink.finish(staging)

    def _publish(self, receipts: list[Receipt]) -> None:
        job = self.job
        job.require_current()
        summary = self._checked_summary(receipts)
        parts = [(r.bucket, part) for r in receipts for part in r.parts if part != "best"]
        if not any(part == "scored" for _, part in parts):
            # Readers need one file to learn the columns from.
            job.staging.stage(0, [("scored", empty_table(job.plan.output_schemas["scored"]))])
            parts.append((0, "scored"))
        job.sink.publish(job.staging, parts, summary)

    def _checked_summary(self, receipts: list[Receipt]) -> Summary:
        job, plan, in_training = self.job, self.job.plan, self.job.model.manifest.unknown_rates
        counts = sum((receipt.counts for receipt in receipts), Counts())
        plan.require_all_rows(counts)
        counts.add_later(plan.later_rows)
        check_counts(counts, plan.options, plan.options, in_training, job.sink.replaced(counts))
        of_users = [receipt for receipt in receipts if receipt.bucket < plan.buckets]
        return make_summary(
            counts,
            job.started,
            in_training,
            device=", ".join(sorted({receipt.device for receipt in of_users})) or "none",
            engine=", ".join(sorted({receipt.engine for receipt in of_users})) or "none",
            **plan.provenance,
            columns=plan.columns.model_dump(),
            options=plan.options.model_dump(exclude={"columns"}),
            snapshots=plan.snapshots,
            buckets=len(of_users),
            reused_buckets=sum(receipt.reused for receipt in of_users),
            token=job.staging.token,
            attempt=job.staging.attempt,
        )
