"""What crosses Beam's shuffle: serialized Arrow batches, or references to them on disk."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from dien_batch._storage import Location

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class _Spilled:
    """Where a piece's bytes lie on disk."""

    file: Location
    offset: int
    size: int


@dataclass(frozen=True)
class Piece:
    """The rows of one chunk of one table that go to the same bucket, or range of buckets."""

    role: str
    """Which table: "candidates", "histories" and so on."""
    position: tuple[int, int]
    """The number of the read, and of the chunk in it. The shuffle loses order; this restores it."""
    payload: bytes | _Spilled
    """Arrow IPC. A pickled slice would carry its whole table along."""
    events: int = 0
    later_rows: int = 0
    """The rows of the chunk that --as-of dropped. One of the chunk's pieces carries the count."""

    def table(self) -> pa.Table:
        data = self.payload
        if isinstance(data, _Spilled):
            with data.file.filesystem.open_input_file(data.file.path) as file:
                data = file.read_at(data.size, data.offset)
        return deserialize(data)


def by_role(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    """Each table's pieces in order, without the duplicates that a runner's retries deliver."""
    distinct = {(piece.role, piece.position): piece for piece in pieces}
    tables: dict[str, list[Piece]] = {}
    for role, position in sorted(distinct):
        tables.setdefault(role, []).append(distinct[role, position])
    return tables


def serialize(table: pa.Table, compress: bool = True) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4" if compress else None, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def deserialize(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def spill(pieces: Iterable[tuple[_Key, Piece]], folder: Location) -> list[tuple[_Key, Piece]]:
    """Move payloads to a file. The local runner and Dask keep all they shuffle in memory."""
    file, spilled, offset = folder / uuid.uuid4().hex, [], 0
    with file.create() as stream:
        for key, piece in pieces:
            size = stream.write(piece.payload)
            spilled.append((key, replace(piece, payload=_Spilled(file, offset, size))))
            offset += size
    return spilled
