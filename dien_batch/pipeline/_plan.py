"""What is decided before the pipeline starts: schemas, buckets, and the shares of the reading."""

import json
import math
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch.options import VectorOptions
from dien_batch.scoring import Bundle, Counts, Hardware, JobTables, Options, retrieves
from dien_batch.tables import EventColumns, ParquetTable, Split, plain_table

READ_ROWS, READ_BYTES = 500_000, 64 << 20
# The input rows of a bucket. Each bucket becomes a file, so a job that would have more than
# _FEW_BUCKETS takes larger ones, up to the second number.
_BUCKET_ROWS = (250_000, 1_000_000)
_FEW_BUCKETS = 1024
_BUCKET_BYTES = 128 << 20
_BUCKET_GENERATED_ROWS = 20_000_000  # they are made a batch at a time, so this only bounds the time
_ROWS_WORTH_A_WORKER = 5_000
_EVENTS_PER_USER = 10  # a cautious guess, since the users have not been counted yet


@dataclass(frozen=True)
class Read:
    """One worker's share of the reading: a part of a large file, or several small files."""

    role: str
    splits: list[Split]


READS = TypeAdapter(list[Read])


def list_reads(inputs: JobTables) -> list[Read]:
    reads: list[Read] = []
    for table in inputs.by_user:
        rows = math.inf  # each table begins a read of its own
        for split in table.splits(READ_ROWS):
            if rows + split.rows > READ_ROWS:
                reads.append(Read(table.role, []))
                rows = 0
            reads[-1].splits.append(split)
            rows += split.rows
    return reads


@dataclass(frozen=True)
class Plan:
    """What a job reads and writes, and in how many buckets. Dicts are by the tables' roles."""

    options: Options
    columns: Columns
    input_schemas: dict[str, pa.Schema]
    output_schemas: dict[str, pa.Schema]
    input_rows: dict[str, int]
    """According to the files' footers. The job must account for every one."""
    later_rows: int
    """The rows of the histories that --as-of rules out without reading them."""
    has_available: bool
    nbytes: int
    """An estimate of the inputs' size in memory."""
    buckets: int
    item_buckets: int
    """For the shuffle by item, which only --top-users has."""
    snapshots: dict[str, dict[str, Any]]
    """The versions of the inputs that are Delta or Iceberg tables."""
    provenance: dict[str, object]
    """What the summary says about the bundle and the tables."""
    fingerprint: str
    """Equal for two jobs only if one can reuse the parts that the other has staged."""

    @classmethod
    def make(
        cls,
        bundle: Bundle,
        inputs: JobTables,
        options: Options,
        hardware: Hardware,
        workers: int,
        buckets: int | None,
    ) -> "Plan":
        available = inputs.read_available(options)
        output_schemas = inputs.dry_run(bundle.encoders, bundle.retriever, options, available)
        sizes = [_estimate(table, inputs) for table in inputs.by_user]
        rows, nbytes = map(sum, zip(*sizes, strict=True))
        items = len((available or bundle.encoders).items.ids)
        generated = 0
        if inputs.candidates is None:
            users = (
                inputs.for_users.rows if inputs.for_users else math.ceil(rows / _EVENTS_PER_USER)
            )
            generated = users * _candidates_per_user(bundle, options, items)
        buckets = buckets or _bucket_count(rows, nbytes, generated, workers)
        pairs = inputs.candidates.rows if inputs.candidates else rows * items
        best_rows = min(buckets * items * (options.top_users or 0), pairs)
        job = {
            "release": version("dien-batch"),
            "bundle": bundle.manifest.model_dump(mode="json", exclude={"provenance"}),
            "inputs": {table.role: table.versions() for table in inputs.tables},
            "options": options.model_dump(mode="json"),
            "hardware": vars(hardware),
            "buckets": buckets,
        }
        return cls(
            options=options,
            columns=inputs.columns,
            input_schemas={table.role: table.schema for table in inputs.by_user},
            output_schemas=output_schemas,
            input_rows={table.role: table.rows for table in inputs.by_user},
            later_rows=inputs.histories.later_rows,
            has_available=available is not None,
            nbytes=nbytes,
            buckets=buckets,
            item_buckets=min(math.ceil(best_rows / _BUCKET_ROWS[0]), buckets),
            snapshots=inputs.snapshots,
            provenance=bundle.in_a_summary() | {"tables": inputs.describe()},
            fingerprint=checksum(json.dumps(job, sort_keys=True).encode()),
        )

    def with_output_schema(self, schema: pa.Schema) -> "Plan":
        return replace(
            self,
            output_schemas={**self.output_schemas, "scored": schema},
            fingerprint=checksum(f"{self.fingerprint} as {schema}".encode()),
        )

    def require_all_rows(self, counts: Counts) -> None:
        arrived = {
            "candidates": counts.rows_read,
            "histories": counts.history_rows,
            "for_users": counts.named_rows,
            "exclude": counts.exclude_totals["rows"],
        }
        for role, read in arrived.items():
            if read != (expected := self.input_rows.get(role, read)):
                raise DienError(
                    f"The {role} table had {expected:,} rows when the job started, but {read:,} "
                    "arrived, so nothing was published. Run again once its files stop changing."
                )


def _candidates_per_user(bundle: Bundle, options: Options, items: int) -> int:
    if bundle.retriever and options.top_k and retrieves(bundle.retriever, options, items):
        return bundle.retriever.candidates_each(options.top_k)
    if isinstance(options, VectorOptions):
        return 1
    return _EVENTS_PER_USER if options.only_seen and options.top_k else items


def _estimate(table: ParquetTable, inputs: JobTables) -> tuple[int, int]:
    """A table's rows (for histories, events) and its bytes in memory, judged by its first rows."""
    head, rows = plain_table(table.head()), table.rows
    head_rows = len(head)
    if table is inputs.histories:
        layout = EventColumns.find(table.schema, inputs.columns, table.role)
        rows, head_rows = table.entries(layout.item), max(layout.count(head), len(head))
    stored = sum(split.nbytes for split in table.splits(rows)) if table is inputs.candidates else 0
    return rows, max(head.nbytes * rows // max(head_rows, 1), stored)


def _bucket_count(rows: int, nbytes: int, generated: int, workers: int) -> int:
    smallest, largest = _BUCKET_ROWS
    bucket_rows = min(max(rows / _FEW_BUCKETS, smallest), largest)
    for_generated = min(generated / _BUCKET_GENERATED_ROWS, _FEW_BUCKETS)
    needed = max(rows / bucket_rows, nbytes / _BUCKET_BYTES, for_generated)
    busy = max(min(workers, (rows + generated) // _ROWS_WORTH_A_WORKER), 1)
    # A multiple of the workers, so that none stands idle at the end.
    return busy * max(math.ceil(needed / busy), 1)
