"""Keeping an output away from what its command reads."""

from collections.abc import Iterable
from typing import Protocol

from dien_batch._errors import DienError
from dien_batch._storage import Location


class Input(Protocol):
    """A table that the command reads."""

    @property
    def role(self) -> str:
        """What messages call it, such as "events"."""

    def holds(self, place: Location) -> bool:
        """Whether a file or folder is, or once written would be, part of the table."""


def require_apart(places: list[Location], inputs: Iterable[Input | None], flag: str) -> None:
    """The first of the places is the output. Any others are files that it will hold."""
    for table in filter(None, inputs):
        if any(map(table.holds, places)):
            raise DienError(
                f"{places[0]} overlaps the {table.role} table, which is one of the inputs. "
                f"Choose another {flag}."
            )
