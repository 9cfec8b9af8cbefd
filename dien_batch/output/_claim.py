"""The claim says which attempt, or run of a command, may publish to an output.

It lives in a hidden folder of the output:

    job.json        the claim
    attempt-ID/     the files of one attempt
    *TOKEN*         finished work, which a rerun of the same command reuses

A later attempt takes over by deleting the earlier one's folder. Since a commit moves a file out of
that folder, the earlier attempt can then no longer commit, wherever it had stalled.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from dien_batch._errors import DienError
from dien_batch._storage import Location

_CLAIM, _ATTEMPT = "job.json", "attempt-"
_OURS = re.compile(r"(.*-)?[0-9a-f]{8}.*")  # each name has a token, an attempt or a checksum


@dataclass(frozen=True)
class Claim:
    """One attempt's hold on an output."""

    folder: Location
    """The output's hidden folder."""
    fingerprint: str
    """Identifies the command. An attempt reuses the work of an earlier one with the same."""
    token: str
    """A random id in the names of reusable files, which all such attempts share."""
    attempt: str
    """This attempt's own random id."""
    resumed: bool
    """Whether it follows an unfinished attempt with the same fingerprint."""

    @classmethod
    def open(cls, folder: Location, fingerprint: str) -> Self:
        """Start an attempt. Nothing is written until `take`."""
        earlier = cls.stored(folder)
        resumed = earlier.get("fingerprint") == fingerprint
        token = earlier["token"] if resumed else secrets.token_hex(4)
        return cls(folder, fingerprint, token, secrets.token_hex(4), resumed)

    @staticmethod
    def stored(folder: Location) -> dict[str, str]:
        return (folder / _CLAIM).read_json()

    @property
    def own(self) -> Location:
        """The folder for this attempt's files."""
        return self.folder / f"{_ATTEMPT}{self.attempt}"

    def take(self) -> None:
        """Take the output over. From here on, no earlier attempt can commit."""
        claim = {"fingerprint": self.fingerprint, "token": self.token, "attempt": self.attempt}
        with overtaken_if_removed(self.folder.parent):
            (self.folder / _CLAIM).write_bytes(json.dumps(claim).encode())
        self._remove([name for name in self._names() if name.startswith(_ATTEMPT)])

    def discard_others(self) -> None:
        """Delete other commands' work. Repair first, since some of it may have been committed."""
        self._remove([name for name in self._names() if self.token not in name])

    def claimant(self) -> str | None:
        """The attempt that may publish. None once one has published and cleared up."""
        return self.stored(self.folder).get("attempt")

    def is_anothers(self) -> bool:
        return self.claimant() not in (self.attempt, None)

    def require(self) -> None:
        """Fail unless this attempt has the claim. A queued job must not replace a newer result."""
        if self.claimant() != self.attempt:
            raise overtaken(self.folder.parent)

    def clear(self) -> None:
        # The claim goes last: while it is there, the same command may still be run again.
        self._remove([*self._names(), _CLAIM])
        self.folder.delete_if_empty()

    def _names(self) -> list[str]:
        return [
            entry.base_name for entry in self.folder.entries() if _OURS.fullmatch(entry.base_name)
        ]

    def _remove(self, names: list[str]) -> None:
        if self.is_anothers():  # checked after the listing, so no listed file is a later job's
            return
        for place in (self.folder / name for name in names):
            # An attempt that was overtaken may still be writing there. It clears up after itself.
            with suppress(OSError):
                if place.is_file():
                    place.delete()
                else:
                    place.delete_folder()


def overtaken(output: Location) -> DienError:
    return DienError(
        f"A later job has taken over {output}, so this one published nothing. "
        "Run only one job at a time on one --output."
    )


@contextmanager
def overtaken_if_removed(output: Location) -> Iterator[None]:
    """If a file vanishes while it is written, report that a later job has taken over the output."""
    try:
        yield
    except OSError as error:
        if isinstance(error.__cause__, FileNotFoundError) and output.parent.exists():
            raise overtaken(output) from error
        raise
