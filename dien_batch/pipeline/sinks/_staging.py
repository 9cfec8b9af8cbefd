"""The parts that a job has scored, which wait beside its claim where readers do not look.

_unfinished/TOKEN.snapshots     the versions of Delta and Iceberg tables that the job reads
_unfinished/attempt-ID/         that attempt's list of reads, its shuffle, and its summary
_unfinished/00003-TOKEN.scored  bucket 3's part; also `.rejected`, or `.best` for --top-users
_unfinished/00003-TOKEN.json    its receipt, written last
"""

import json
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._storage import Location
from dien_batch.output import Claim
from dien_batch.pipeline._writers import Writers, writers_of
from dien_batch.scoring import Counts, Outcome
from dien_batch.tables import WORK

Part = Outcome | Literal["best"]
_PINNED_SECONDS = 12 * 3600  # so that the next night's job is no rerun of this night's


@dataclass(frozen=True)
class Receipt:
    """The proof that a bucket is scored and staged, with its counts."""

    bucket: int
    device: str
    engine: str
    parts: list[Part]
    stored_counts: str
    """As JSON, a tenth of their size as objects: the last step holds every bucket's."""
    reused: bool = False

    @property
    def counts(self) -> Counts:
        return Counts.from_json(json.loads(self.stored_counts))


@dataclass(frozen=True)
class Staging(Claim):
    """A claim on a table. Its token is in the name of each part."""

    @property
    def writers(self) -> Writers:
        return writers_of(self.attempt)

    def pin(self, snapshots: dict[str, dict[str, Any]]) -> None:
        """Note what the job reads, for a rerun."""
        file = self.folder / f"{self.token}.snapshots"
        if snapshots and not file.exists():
            pins = {"fingerprint": self.fingerprint, "time": time.time(), "snapshots": snapshots}
            file.write_bytes(json.dumps(pins).encode())

    def unpin(self) -> None:
        if self.claimant() == self.attempt:
            (self.folder / f"{self.token}.snapshots").delete()

    @staticmethod
    def pinned(output: Location) -> tuple[str, dict[str, dict[str, Any]]]:
        """The fingerprint and the snapshots of a job on this output that began lately."""
        token = Claim.stored(output / WORK).get("token")
        pins = (output / WORK / f"{token}.snapshots").read_json() if token else {}
        is_recent = time.time() - pins.get("time", 0) < _PINNED_SECONDS
        return (pins["fingerprint"], pins["snapshots"]) if is_recent else ("", {})

    def file(self, bucket: int, suffix: str) -> Location:
        return self.folder / f"{bucket:05d}-{self.token}.{suffix}"

    def stage(self, bucket: int, tables: Iterable[tuple[Part, pa.Table]]) -> list[Part]:
        """Write a bucket's tables as they are scored, and return the parts that they make."""
        parts: dict[Part, pq.ParquetWriter] = {}
        with ExitStack() as files:
            for part, table in tables:
                with self.writers.writing():
                    if part not in parts:
                        stream = files.enter_context(self.file(bucket, part).create())
                        parts[part] = files.enter_context(_writer(stream, table.schema))
                    parts[part].write_table(table)
            with self.writers.writing():
                files.close()
        return list(parts)

    def confirm(self, receipt: Receipt) -> None:
        stored = json.dumps(vars(receipt))
        with self.writers.writing():
            self.file(receipt.bucket, "json").write_bytes(stored.encode())

    def earlier_receipt(self, bucket: int) -> Receipt | None:
        """The receipt of a bucket that an earlier attempt finished."""
        stored = self.file(bucket, "json").read_json()
        if not stored or not all(self.file(bucket, part).exists() for part in stored["parts"]):
            return None
        return replace(Receipt(**stored), reused=True)

    def finished_buckets(self) -> int:
        return sum(entry.path.endswith(f"-{self.token}.json") for entry in self.folder.entries())


def _writer(stream: pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
    # Scores hardly repeat, and the search for a dictionary of them takes most of the writing.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(
        stream, schema, compression="zstd", use_dictionary=repeating, write_page_checksum=True
    )
