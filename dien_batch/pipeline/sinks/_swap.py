"""Replacing a folder on a disk as a whole, with two renames.

.NAME.dien-ID/new            the twin, until it takes the folder's place
.NAME.dien-ID/aside/earlier  the folder, once it has made room
"""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dien_batch._storage import Location


@contextmanager
def swapped(folder: Location) -> Iterator[Location]:
    """A twin to change, of hard links to all that the folder holds, with its owners and modes."""
    real = Path(os.path.realpath(folder.path))  # a link to the folder stays as it is
    if Location.parse(".").is_within(folder):
        raise OSError(f"{folder} is the working directory")
    swap = _new_name(real)
    try:
        # Nothing else makes `aside`, so the first rename fails once a later job has ended this.
        (swap / "aside").mkdir(parents=True)
        shutil.copytree(real, swap / "new", symlinks=True, copy_function=os.link)
        for path, _, _ in os.walk(real):
            status, twin = os.stat(path), swap / "new" / os.path.relpath(path, real)
            if (status.st_uid, status.st_gid) != (twin.stat().st_uid, twin.stat().st_gid):
                os.chown(twin, status.st_uid, status.st_gid)
        yield Location.parse(swap / "new")
        real.rename(swap / "aside/earlier")
        (swap / "new").rename(real)
    finally:
        _end(swap, real)


def undo_swaps(folder: Location) -> None:
    """Remove what stopped swaps left, and put the folder back if one of them had moved it."""
    if not folder.origin:
        real = Path(os.path.realpath(folder.path))
        for swap in list(real.parent.glob(f".{glob.escape(real.name)}.dien-{'?' * 12}")):
            _end(swap, real)


def _end(swap: Path, real: Path) -> None:
    try:
        swap = swap.rename(_new_name(real))  # its job may still be running, and must not go on
    except FileNotFoundError:
        return
    if (swap / "new").exists() and (swap / "aside/earlier").exists():
        (swap / "aside/earlier").rename(real)
    shutil.rmtree(swap, ignore_errors=True)


def _new_name(real: Path) -> Path:
    return real.with_name(f".{real.name}.dien-{uuid.uuid4().hex[:12]}")
