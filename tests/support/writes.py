"""Stopping a command at each of its writes in turn."""

import errno
import shutil
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock

import pytest

from dien_batch._storage import Location
from dien_batch.output import _swap

WRITES = {
    Location: ["move_to", "copy_to", "delete", "delete_folder", "delete_if_empty"],
    Path: ["rename"],
    _swap: ["exchange"],
}


def before_write(patch, number, action, lock=None):
    """Call `action` before write `number` with True, and before each later write with False.

    With a `lock`, the threads take turns, so that no other write falls into an `action`.
    """
    calls, begun = count(1), []

    def watched(real):
        def write(place, *arguments):
            # The probe of `require_writable` changes nothing, so it does not count.
            is_probe = place.name.endswith(".tmp") and not arguments and not begun
            with lock or nullcontext():
                if place.exists() and not is_probe and (call := next(calls)) >= number:
                    begun.append(call)
                    action(call == number)
                return real(place, *arguments)

        return write

    for owner, names in WRITES.items():
        for name in names:
            patch.setattr(owner, name, watched(getattr(owner, name)))


def each_kill(command, place, earlier):
    """Yield once for each state in which a kill before one of its writes would leave the command.

    A killed process cleans nothing up, so it leaves the files as they were at that moment. One run
    therefore gives all states: those of the folder that holds `place`, which are put back in turn.
    """
    restore(place, earlier)
    with TemporaryDirectory() as saved:
        states = []

        def save_state(_):
            states.append(shutil.copytree(place.parent, Path(saved, str(len(states)))))

        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, 1, save_state, RLock())
            command()
        assert len(states) >= (8 if place.is_dir() else 1)
        for state in states:
            restore(place.parent, state)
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
