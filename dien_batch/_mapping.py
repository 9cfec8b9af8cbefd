"""Large files in memory once for a whole machine, however many of its processes read them."""

import hashlib
import io
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location

_KEPT_SECONDS = 86_400  # since the last use
_NPY_HEADER_BYTES = 4096  # at most


class ChecksumError(Exception):
    """A file is not what its manifest says."""


def map_checked(file: Location, checksum: str) -> pa.Buffer:
    """The first process to ask fetches a remote file and checks the SHA-256. The others map it."""

    def check(stream: io.BufferedReader) -> None:
        if hashlib.file_digest(stream, "sha256").hexdigest() != checksum:
            raise ChecksumError

    def fetch(copy: Path) -> None:
        with file.filesystem.open_input_file(file.path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target, 16 << 20)
        with copy.open("rb") as stream:
            check(stream)

    with open(made_once(checksum, fetch) if file.origin else file.path, "rb") as stream:
        if not file.origin:  # an empty file says that it was checked, and has not changed since
            at = os.fstat(stream.fileno())
            made_once(
                f"{checksum}-{at.st_dev}-{at.st_ino}-{at.st_ctime_ns}", lambda _: check(stream)
            )
        return pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def made_once(name: str, make: Callable[[Path], object]) -> Path:
    """A temporary file that one of this user's processes makes, while the others wait for it."""
    import fcntl  # Windows has none, and maps nothing

    folder = Path(tempfile.gettempdir(), f"dien-batch-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise DienError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    file, unfinished = folder / f"{name}.kept", folder / "unfinished"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            for other in folder.glob("*.kept"):
                if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    other.unlink()
            try:
                unfinished.write_bytes(b"")
                make(unfinished)
                unfinished.rename(file)
            except OSError as error:
                raise DienError(
                    f"Cannot make a file in {folder}: {error}. If its disk is full, set TMPDIR."
                ) from error
            finally:
                unfinished.unlink(missing_ok=True)
        file.touch()
    return file


def to_npy(array: np.ndarray) -> bytes:
    np.save(stream := io.BytesIO(), np.ascontiguousarray(array))
    return stream.getvalue()


def view_npy(data: bytes) -> np.ndarray:
    """Unlike `np.load`, it copies nothing, so a mapped file stays shared."""
    header = io.BytesIO(data[:_NPY_HEADER_BYTES])
    np.lib.format.read_magic(header)
    shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(header)
    return np.ndarray(shape, dtype, data, header.tell(), order="F" if is_by_column else "C")
