"""A job's unfinished work, kept in its output folder where readers do not look.

    _unfinished/job.json            the job's token, and which attempt at it may publish
    _unfinished/TOKEN.snapshots     the versions of Delta and Iceberg tables that the job reads
    _unfinished/attempt-ID/         that attempt's list of reads, its shuffle, and its summary
    _unfinished/00003-TOKEN.scored  bucket 3's part; also `.rejected`, or `.best` for --top-users
    _unfinished/00003-TOKEN.json    its receipt, written last

A later attempt deletes the earlier one's folder. Publishing moves files out of that folder, so an
attempt that was overtaken cannot publish, wherever it stalled.
"""

import json
import secrets
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._writers import Writers, writers_of
from dien_batch.scoring import Counts, Outcome
from dien_batch.tables import WORK

Part = Outcome | Literal["best"]
_CLAIM = "job.json"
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
class Staging:
    """One attempt's hold on that work."""

    folder: Location
    fingerprint: str
    token: str
    """In the name of each part. A rerun of a stopped job has the same, and so reuses its parts."""
    attempt: str
    resumed: bool

    @classmethod
    def open(cls, output: Location, fingerprint: str) -> "Staging":
        earlier = read_json(output / WORK / _CLAIM)
        resumed = earlier.get("fingerprint") == fingerprint
        token = earlier["token"] if resumed else secrets.token_hex(4)
        return cls(output / WORK, fingerprint, token, secrets.token_hex(4), resumed)

    @property
    def own(self) -> Location:
        return self.folder / f"attempt-{self.attempt}"

    @property
    def writers(self) -> Writers:
        return writers_of(self.attempt)

    def claim(self) -> None:
        """Take the output over from any earlier job."""
        claim = {"fingerprint": self.fingerprint, "token": self.token, "attempt": self.attempt}
        (self.folder / _CLAIM).write_bytes(json.dumps(claim).encode())
        for entry in self.folder.entries():
            if entry.base_name != _CLAIM and self.token not in entry.base_name:
                _remove(self.folder.at(entry.path))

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
        token = read_json(output / WORK / _CLAIM).get("token")
        pins = read_json(output / WORK / f"{token}.snapshots") if token else {}
        is_recent = time.time() - pins.get("time", 0) < _PINNED_SECONDS
        return (pins["fingerprint"], pins["snapshots"]) if is_recent else ("", {})

    def claimant(self) -> str | None:
        """The attempt that may publish. None once a job has published and cleared up."""
        return read_json(self.folder / _CLAIM).get("attempt")

    def require_claim(self) -> None:
        """A job that waited in a queue must not replace the result of one that came after it."""
        if self.claimant() != self.attempt:
            raise DienError(
                f"A later job has taken over {self.folder.parent}, so this one published nothing. "
                "Run only one job at a time on one --output."
            )

    def is_anothers(self) -> bool:
        return self.claimant() not in (self.attempt, None)

    def clear(self) -> None:
        if not self.is_anothers():
            # The claim goes last: while it is there, the same command may still be run again.
            for entry in self.folder.entries():
                if entry.base_name != _CLAIM:
                    _remove(self.folder.at(entry.path))
            _remove(self.folder)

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
        stored = read_json(self.file(bucket, "json"))
        if not stored or not all(self.file(bucket, part).exists() for part in stored["parts"]):
            return None
        return replace(Receipt(**stored), reused=True)

    def finished_buckets(self) -> int:
        return sum(entry.path.endswith(f"-{self.token}.json") for entry in self.folder.entries())


def read_json(file: Location) -> dict[str, Any]:
    """Empty if the file is missing, or is someone else's."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _remove(place: Location) -> None:
    """A job that was overtaken may still be writing there. It clears up after itself."""
    with suppress(OSError):
        if place.is_file():
            place.delete()
        else:
            place.delete_folder()


def _writer(stream: pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
    # Scores hardly repeat, and the search for a dictionary of them takes most of the writing.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(
        stream, schema, compression="zstd", use_dictionary=repeating, write_page_checksum=True
    )
