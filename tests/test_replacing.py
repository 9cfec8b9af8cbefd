"""Replacing a run or a bundle leaves nothing of the earlier one, wherever the writer is killed."""

from contextlib import suppress
from itertools import count

import pytest

from dien_batch._formats import Manifest
from dien_batch._storage import Location

from helpers import visible


class Box(Manifest):
    KIND, FILE, VERSION, MADE_BY = "box", "box.json", 1, "the test"


def write_until_killed(folder, files, writes):
    """Whether it finished within that many moves and deletions."""
    calls = count()

    def mortal(real):
        def write(*arguments):
            if next(calls) >= writes:
                raise KeyboardInterrupt
            return real(*arguments)

        return write

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        for name in ("move_to", "delete", "delete_folder"):
            patch.setattr(Location, name, mortal(getattr(Location, name)))
        Box.write(folder, files, {})
        return True
    return False


def test_only_the_new_files_and_the_users_own_are_left(tmp_path):
    old, new = {"a": b"old", "secrets": b"old"}, {"a": b"new", "b": b"new"}
    for writes in count():
        path = tmp_path / str(writes)
        folder = Location.parse(path)
        Box.write(folder, old, {"report.html": b"old"})
        (path / "profile-7.parquet").write_bytes(b"of a version before that")
        (path / "notes.txt").write_bytes(b"mine")
        finished = write_until_killed(folder, new, writes)
        assert Box.read(folder).read_files(folder) in (old, new)
        if not finished:
            Box.write(folder, new, {})
        assert set(visible(path)) == {"a", "b", "box.json", "notes.txt"}
        if finished:
            break
    assert writes > 8
