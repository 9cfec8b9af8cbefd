"""Stopping a command at each of its writes in turn."""

import errno
import shutil
from itertools import count
from pathlib import Path

import pytest

from dien_batch._storage import Location
from dien_batch.output import _swap

WRITES = {
    Location: ["move_to", "copy_to", "delete", "delete_folder", "delete_if_empty"],
    Path: ["rename"],
    _swap: ["exchange"],
}


class KilledError(Exception):
    pass


def before_write(patch, number, action):
    """Call `action` before write `number` with True, and before each later write with False."""
    calls, begun = count(1), []

    def watched(real):
        def write(place, *arguments):
            # The probe of `require_writable` changes nothing, so it does not count.
            is_probe = place.name.endswith(".tmp") and not arguments and not begun
            if place.exists() and not is_probe and (call := next(calls)) >= number:
                begun.append(call)
                action(call == number)
            return real(place, *arguments)

        return write

    for owner, names in WRITES.items():
        for name in names:
            patch.setattr(owner, name, watched(getattr(owner, name)))


def kill(_):
    """Nothing is written or cleaned up from here on, as after a real kill."""
    raise KilledError("killed")  # Beam keeps the type only of an error that has a message


def each_kill(command, place, earlier):
    """Kill the command at its first write, its second and so on, and yield after each kill."""
    for number in count(1):
        restore(place, earlier)
        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, number, kill)
            try:
                command()
            except KilledError:
                pass
            else:
                assert number > (8 if place.is_dir() else 1)
                return
        yield


def is_over(folder):
    """Whether the command had finished when it was killed, but for removing an empty folder."""
    return not list(folder.glob("*unfinished/job.json")) and any(folder.glob("[!._]*"))


def restore(place, earlier):
    """Make the file or folder a copy of the earlier one, or remove it if there is none."""
    shutil.rmtree(place) if place.is_dir() else place.unlink(missing_ok=True)
    if earlier:
        place.parent.mkdir(exist_ok=True)
        (shutil.copytree if earlier.is_dir() else shutil.copy)(earlier, place)


def forbid_swaps(patch):
    """Make hard links fail, so that a folder is replaced in place, as in an object store."""

    def link(*_):
        raise OSError(errno.EXDEV, "as across a mount point")

    patch.setattr("os.link", link)
