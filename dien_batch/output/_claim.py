"""Which attempt at a command may publish. It is noted in a hidden folder of the output.

    WORK/job.json       the claim
    WORK/attempt-ID/    files of that attempt alone
    WORK/...TOKEN...    finished work, which a rerun of the same command reuses

A later attempt deletes the earlier one's folder. A commit moves a file out of that folder, so an
attempt that was overtaken cannot commit, wherever it stalled.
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
    """The hidden one."""
    fingerprint: str
    """Equal for two attempts only if the later may go on from the earlier."""
    token: str
    """The same for all such attempts."""
    attempt: str
    resumed: bool

    @classmethod
    def open(cls, folder: Location, fingerprint: str) -> Self:
        """It writes nothing yet."""
        earlier = cls.stored(folder)
        resumed = earlier.get("fingerprint") == fingerprint
        token = earlier["token"] if resumed else secrets.token_hex(4)
        return cls(folder, fingerprint, token, secrets.token_hex(4), resumed)

    @staticmethod
    def stored(folder: Location) -> dict[str, str]:
        return (folder / _CLAIM).read_json()

    @property
    def own(self) -> Location:
        return self.folder / f"{_ATTEMPT}{self.attempt}"

    def take(self) -> None:
        """Take the output over. From here on, no earlier attempt can commit."""
        claim = {"fingerprint": self.fingerprint, "token": self.token, "attempt": self.attempt}
        with overtaken_if_removed(self.folder.parent):
            (self.folder / _CLAIM).write_bytes(json.dumps(claim).encode())
        self._remove([name for name in self._names() if name.startswith(_ATTEMPT)])

    def discard_others(self) -> None:
        """The work of other commands. Repair first, since some of it may have been committed."""
        self._remove([name for name in self._names() if self.token not in name])

    def claimant(self) -> str | None:
        """The attempt that may publish. None once one has published and cleared up."""
        return self.stored(self.folder).get("attempt")

    def is_anothers(self) -> bool:
        return self.claimant() not in (self.attempt, None)

    def require(self) -> None:
        """A job that waited in a queue must not replace the result of one that came after it."""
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
        if self.is_anothers():  # asked after the listing, so that no listed file is a later job's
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
    """A file that vanishes while it is written was removed by another job on the same output."""
    try:
        yield
    except OSError as error:
        if isinstance(error.__cause__, FileNotFoundError) and output.parent.exists():
            raise overtaken(output) from error
        raise
