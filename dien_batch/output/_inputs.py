"""Keeping an output away from what its command reads, and from other results."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from dien_batch._errors import DienError
from dien_batch._storage import Location

_PARENTS_SEARCHED = 2  # for the summary of a scored table


class InputTable(Protocol):
    """A table that the command reads."""

    @property
    def role(self) -> str:
        """What messages call it, such as "events"."""

    def holds(self, place: Location) -> bool:
        """Whether a file or folder is, or once written would be, part of the table."""


def require_apart(places: list[Location], inputs: Iterable[InputTable | None], flag: str) -> None:
    """Refuse an output that overlaps an input. `places` is the output, then files it will hold."""
    for table in filter(None, inputs):
        if any(map(table.holds, places)):
            raise DienError(
                f"{places[0]} overlaps the {table.role} table, which is one of the inputs. "
                f"Choose another {flag}."
            )


def require_outside_results(place: Location, flag: str) -> None:
    """Refuse a place inside a scored table, unless it is hidden. It would break that table."""
    above = place
    for _ in range(_PARENTS_SEARCHED):
        if above.name.startswith(("_", ".")):
            return
        above = above.parent
        with suppress(OSError):  # one may have access to a folder but not to its parents
            if {"format_version", "counts"} <= (above / "_summary.json").read_json().keys():
                raise DienError(f"{place} lies in the scored table {above}. Choose another {flag}.")
