"""Scored parts wait in a hidden folder of the output until the job publishes them.

_unfinished/TOKEN.snapshots     the versions of Delta and Iceberg tables that the job reads
_unfinished/attempt-ID/         that attempt's list of reads, its shuffle, and its summary
_unfinished/00003-TOKEN.scored  bucket 3's part; also `.rejected`, or `.best` for --top-users
_unfinished/00003-TOKEN.json    its receipt, written last
"""

import json
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._storage import Location
from dien_batch.output import Claim
from dien_batch.scoring import Counts, Outcome
from dien_batch.tables import WORK, with_types

Part = Outcome | Literal["best"]
_PINNED_SECONDS = 12 * 3600  # after that, the same command counts as the next night's job


@dataclass(frozen=True)
class Receipt:
    """The proof that a bucket is scored and staged, with its counts."""

    bucket: int
    device: str
    engine: str
    parts: list[Part]
    stored_counts: str
    """As JSON, which takes a tenth of the memory. The last step holds those of all buckets."""
    reused: bool = False

    @classmethod
    def of(
        cls, bucket: int, device: str, engine: str, parts: list[Part], counts: Counts
    ) -> "Receipt":
        return cls(bucket, device, engine, parts, json.dumps(vars(counts)))

    @property
    def counts(self) -> Counts:
        return Counts.from_json(json.loads(self.stored_counts))


class Writers:
    """The threads of this process that write for one attempt.

    After Ctrl-C or one thread's error, Beam leaves the other threads running. The launcher stops
    them through this object before it cleans up.
    """

    _by_attempt: ClassVar[dict[str, "Writers"]] = {}

    def __init__(self) -> None:
        self.stopped, self._active, self._change = False, 0, threading.Condition()

    @classmethod
    def of(cls, attempt: str) -> "Writers":
        """Beam gives each thread its own copy of a DoFn, so they look this object up by name."""
        return cls._by_attempt.setdefault(attempt, cls())

    def require_running(self) -> None:
        if self.stopped:
            raise InterruptedError("The job was stopped.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._change:
            self.require_running()
            self._active += 1
        try:
            yield
        finally:
            with self._change:
                self._active -= 1
                self._change.notify_all()

    def stop(self) -> None:
        """Wait for the writes in progress, and allow no more."""
        with self._change:
            self.stopped = True
            self._change.wait_for(lambda: not self._active)


@dataclass(frozen=True)
class Staging(Claim):
    """A job's claim on its output, with the parts that it has staged under its token."""

    @property
    def writers(self) -> Writers:
        return Writers.of(self.attempt)

    def pin(self, snapshots: dict[str, dict[str, Any]]) -> None:
        """Record the versions of the tables that the job reads, so that a rerun reads the same."""
        file = self.folder / f"{self.token}.snapshots"
        if snapshots and not file.exists():
            pins = {"fingerprint": self.fingerprint, "time": time.time(), "snapshots": snapshots}
            file.write_bytes(json.dumps(pins).encode())

    def unpin(self) -> None:
        if self.claimant() == self.attempt:
            (self.folder / f"{self.token}.snapshots").delete()

    @staticmethod
    def pinned(output: Location) -> tuple[str, dict[str, dict[str, Any]]]:
        """The fingerprint and the snapshots of a recent unfinished job on this output, if any."""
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

    def read(self, bucket: int, part: Part, schema: pa.Schema) -> pa.Table:
        data = pa.BufferReader(self.file(bucket, part).read_bytes())
        return with_types(pq.read_table(data, page_checksum_verification=True), schema)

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
    # Scores hardly repeat, and trying to build a dictionary of them would take most of the time.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(
        stream, schema, compression="zstd", use_dictionary=repeating, write_page_checksum=True
    )
