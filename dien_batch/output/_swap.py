"""Replacing a local folder atomically, by exchanging it with a changed copy in one system call.

The copy consists of hard links, and lies beside the folder NAME:

    .NAME.dien-twin-ID/new        the copy, while it is changed
    .NAME.dien-twin-ID/ready/new  the finished copy; after the exchange, the earlier folder
"""

import ctypes
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dien_batch._storage import Location

_EXCHANGE_CALL = "renameatx_np" if sys.platform == "darwin" else "renameat2"
_EXCHANGE_FLAG = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def swapped(folder: Location, work: str) -> Iterator[Location]:
    """Yield a copy of the folder, with the same owners and modes, and swap it in afterwards.

    Args:
        work: the name of the claim's hidden folder, whose late files are not carried over.

    Raises:
        OSError: if the folder cannot be swapped. It is then as it was.
    """
    if folder.origin or os.name != "posix" or Location.parse(".").is_within(folder):
        raise OSError(f"{folder} cannot be swapped")
    real = folder.real_path()  # a link to the folder stays as it is
    swap = _new_name(real)
    try:
        # Nothing else makes `ready`, so the rename below fails once a later job has removed this.
        (swap / "ready").mkdir(parents=True)
        shutil.copytree(real, swap / "new", symlinks=True, copy_function=os.link)
        for path, _, _ in os.walk(real):
            status, copy = os.stat(path), swap / "new" / os.path.relpath(path, real)
            if os.path.ismount(path):
                raise OSError(f"{path} is a mount point")
            if (status.st_uid, status.st_gid) != (copy.stat().st_uid, copy.stat().st_gid):
                os.chown(copy, status.st_uid, status.st_gid)
        copied = _files(swap / "new")
        yield Location.parse(swap / "new")
        exchange(earlier := (swap / "new").rename(swap / "ready/new"), real)
        for name, _ in _files(earlier) - copied:  # keep what others have written meanwhile
            if name.parts[0] != work:
                with suppress(OSError):
                    os.renames(earlier / name, real / name)
    finally:
        _remove(swap, real)


def exchange(first: Path, second: Path) -> None:
    """Swap two absolute paths atomically. Python has no function for that."""
    call = getattr(ctypes.CDLL(None, use_errno=True), _EXCHANGE_CALL, None)
    if call is None or call(-1, bytes(first), -1, bytes(second), _EXCHANGE_FLAG):
        raise OSError(ctypes.get_errno(), f"Cannot exchange {first} and {second}")


def remove_copies(folder: Location) -> None:
    """Remove the copies that killed or overtaken jobs have left beside a folder."""
    if not folder.origin:
        real = folder.real_path()
        for swap in list(real.parent.glob(f".{glob.escape(real.name)}.dien-twin-*")):
            _remove(swap, real)


def _files(folder: Path) -> set[tuple[Path, int]]:
    """The relative path and the inode of every file in a folder."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {(file.relative_to(folder), file.lstat().st_ino) for file in files}


def _remove(swap: Path, real: Path) -> None:
    # Its job may still be running, so rename it first. Then no half-deleted copy can be swapped in.
    with suppress(FileNotFoundError):
        shutil.rmtree(swap.rename(_new_name(real)), ignore_errors=True)


def _new_name(real: Path) -> Path:
    return real.with_name(f".{real.name}.dien-twin-{uuid.uuid4().hex[:12]}")
