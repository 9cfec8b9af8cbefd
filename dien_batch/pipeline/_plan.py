"""Everything that is decided, and checked, before the pipeline starts."""

import json
import math
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from dien_batch._formats import checksum
from dien_batch.options import VectorOptions
from dien_batch.scoring import Bundle, Hardware, JobTables, Options, retrieves
from dien_batch.tables import EventColumns, ParquetTable, plain_table

# Each bucket becomes a file, so the largest jobs take larger buckets.
_BUCKET_ROWS = (250_000, 1_000_000)
_FEW_BUCKETS = 1024
_BUCKET_BYTES = 128 << 20
_WORTH_A_WORKER = 5_000
_CATALOG_BUCKET_ROWS = 20_000_000


@dataclass(frozen=True)
class Plan:
    """A job's schemas, its expected rows and its number of buckets."""

    input_schemas: dict[str, pa.Schema]
    output_schemas: dict[str, pa.Schema]
    input_rows: dict[str, int]
    """By the files' footers: what the job must account for."""
    later_rows: int
    """Of the histories: those that --as-of rules out unread."""
    nbytes: int
    """An estimate of all inputs in memory."""
    buckets: int
    item_groups: int
    """Of the shuffle by item, which only --top-users has."""
    snapshots: dict[str, dict[str, Any]]
    """Of the inputs that are Delta or Iceberg tables."""
    fingerprint: str
    """Equal for two jobs only if the finished parts of one serve the other."""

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
        items, ranked = len((available or bundle.encoders).items.ids), 0
        if inputs.candidates is None:
            each = items
            if bundle.retriever and options.top_k and retrieves(bundle.retriever, options, items):
                each = bundle.retriever.candidates_each(options.top_k)
            elif isinstance(options, VectorOptions):
                each = 1
            elif options.only_seen and options.top_k:
                each = 10
            # The number of users is not known yet; ten events each is a cautious guess.
            ranked = (inputs.for_users.rows if inputs.for_users else math.ceil(rows / 10)) * each
        buckets = buckets or _bucket_count(rows, nbytes, ranked, workers)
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
            {table.role: table.schema for table in inputs.by_user},
            output_schemas,
            {table.role: table.rows for table in inputs.by_user},
            inputs.histories.later_rows,
            nbytes,
            buckets,
            min(math.ceil(best_rows / _BUCKET_ROWS[0]), buckets),
            inputs.snapshots,
            checksum(json.dumps(job, sort_keys=True).encode()),
        )

    def writing(self, schema: pa.Schema) -> "Plan":
        """With the scored rows in the types that the output holds."""
        return replace(
            self,
            output_schemas={**self.output_schemas, "scored": schema},
            fingerprint=checksum(f"{self.fingerprint} as {schema}".encode()),
        )


def _estimate(table: ParquetTable, inputs: JobTables) -> tuple[int, int]:
    """Rows (events, for lists), and bytes in memory. Footers tell only the encoded size."""
    head, rows = plain_table(table.head()), table.rows
    head_rows = len(head)
    if table is inputs.histories:
        layout = EventColumns.find(table.schema, inputs.columns, table.role)
        rows, head_rows = table.entries(layout.item), max(layout.count(head), len(head))
    stored = sum(split.nbytes for split in table.splits(rows)) if table is inputs.candidates else 0
    return rows, max(head.nbytes * rows // max(head_rows, 1), stored)


def _bucket_count(rows: int, nbytes: int, ranked: int, workers: int) -> int:
    smallest, largest = _BUCKET_ROWS
    bucket_rows = min(max(rows / _FEW_BUCKETS, smallest), largest)
    needed = max(
        rows / bucket_rows, nbytes / _BUCKET_BYTES, min(ranked / _CATALOG_BUCKET_ROWS, _FEW_BUCKETS)
    )
    busy = max(min(workers, (rows + ranked) // _WORTH_A_WORKER), 1)
    # A multiple of the workers, so that none stands idle at the end.
    return busy * max(math.ceil(needed / busy), 1)
