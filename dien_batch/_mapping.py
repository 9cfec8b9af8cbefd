"""Memory-mapping a model's large files, so that all processes of a machine share one copy."""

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

_KEPT_SECONDS = 86_400  # a cached file is deleted this long after its last use
_NPY_HEADER_BYTES = 4096  # at most


class ChecksumError(Exception):
    """A file does not match its checksum."""


def map_checked(file: Location, checksum: str) -> pa.Buffer:
    """Map a file. Only the first process to ask checks its SHA-256, and fetches it if remote."""

    def check(stream: io.BufferedReader) -> None:
        if hashlib.file_digest(stream, "sha256").hexdigest() != checksum:
            raise ChecksumError

    def fetch(copy: Path) -> None:
        with file.filesystem.open_input_file(file.path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target, 16 << 20)
        with copy.open("rb") as stream:
            check(stream)

    with open(made_once(checksum, fetch) if file.origin else file.path, "rb") as stream:
        if not file.origin:  # an empty marker says that this very file passed, and is unchanged
            status = os.fstat(stream.fileno())
            marker = f"{checksum}-{status.st_dev}-{status.st_ino}-{status.st_ctime_ns}"
            made_once(marker, lambda _: check(stream))
        return pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def made_once(name: str, make: Callable[[Path], object]) -> Path:
    """A file in this user's cache. If it is missing, one process makes it while the others wait."""
    import fcntl  # Windows lacks it, and never gets here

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
