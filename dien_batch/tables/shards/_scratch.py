"""Temporary files for arrays that are as long as a log.

They are written in parts, and read through a memory map. The files have no names, so the system
frees each one with its last array, or with the process, however that ends.
"""

import io
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError


@dataclass(frozen=True)
class Scratch:
    """Joins parts into read-only arrays, without holding them in memory."""

    folder: str | None = None
    """With None the arrays stay in memory, which suits a log that is in memory anyway."""

    def array(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        """`np.concatenate` of one part or more."""
        return self.arrays([part] for part in parts)[0]

    def arrays(self, parts: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Like `array`, for several arrays whose parts are computed together."""
        arrays = self._writable(parts)
        for array in arrays:
            array.flags.writeable = False
        return arrays

    def sorted(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        (values,) = self._writable([part] for part in parts)
        values.sort()
        return values

    def _writable(self, parts: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
        files: list[_ScratchFile] = []
        rows: list[int] = []
        for part in parts:
            if not files:
                files, rows = [_ScratchFile(self.folder) for _ in part], [0] * len(part)
                kinds = [(array.dtype, array.shape[1:]) for array in part]
            for number, (array, kind) in enumerate(zip(part, kinds, strict=True)):
                assert (array.dtype, array.shape[1:]) == kind
                files[number].write(array.ravel().view(np.uint8).data)
                rows[number] += len(array)
        return [
            np.frombuffer(file.map(), dtype).reshape(count, *shape)
            for file, count, (dtype, shape) in zip(files, rows, kinds, strict=True)
        ]


class Spool:
    """Arrow tables, which are written one by one and then mapped. Their types may differ."""

    def __init__(self, scratch: Scratch) -> None:
        self._file, self._offsets = _ScratchFile(scratch.folder), [0]

    def append(self, table: pa.Table) -> None:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table.combine_chunks())
        self._offsets.append(self._offsets[-1] + self._file.write(sink.getvalue()))

    def tables(self) -> list[pa.Table]:
        """Maps all the tables. Call it once, after the last `append`."""
        data = pa.py_buffer(self._file.map())
        return [pa.ipc.open_stream(data[a:b]).read_all() for a, b in pairwise(self._offsets)]


def rows_between(runs: Iterable[pa.Table], key: str, low: int, high: int) -> Iterator[pa.Table]:
    """From each table, which is sorted by `key`, the rows whose key is from `low` up to `high`."""
    for run in runs:
        keys = run[key].to_numpy()
        first, stop = keys.searchsorted(np.array([low, high], keys.dtype))
        yield run[first:stop]


class _ScratchFile:
    """A file that is written once and then mapped, so a full disk is an error and not a crash."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._stream = folder, io.BytesIO()
        if folder is not None:
            with self._explained():
                self._stream = tempfile.TemporaryFile(dir=folder)  # type: ignore[assignment]  # noqa: SIM115

    def __del__(self) -> None:
        if self._folder is not None:
            with suppress(OSError):  # closing flushes data that nobody needs any more
                self._stream.close()

    def write(self, data: Any) -> int:
        with self._explained():
            return self._stream.write(data)

    def map(self) -> Any:
        if self._folder is None:
            return self._stream.getbuffer()
        with self._explained():
            self._stream.flush()
            return mmap.mmap(self._stream.fileno(), 0) if self._stream.tell() else bytearray()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DienError(
                f"Cannot keep the log's shards in {self._folder}: {error.strerror}. "
                "Give --scratch a folder on a local disk with room."
            ) from error
