"""What a model was made from. It holds no user ids, and no wall-clock time."""

import re
from importlib.metadata import version
from typing import Any, Literal

from pydantic import Field

from dien_batch._config import Settings
from dien_batch._formats import Manifest
from dien_batch._storage import Location
from dien_batch.tables import ParquetTable, Table, Times


class SourceTable(Settings):
    """A table that a command read."""

    path: str | None
    """It includes the version of a Delta or Iceberg table. None for a table in memory."""
    rows: int
    first: str | None = None
    last: str | None = None
    """The times of the earliest and the latest row that the command used."""

    @classmethod
    def of(cls, table: Table, times: Times | None = None) -> "SourceTable":
        path, rows = None, table.rows
        if isinstance(table, ParquetTable):
            path = public_path(table.snapshot["path"] if table.snapshot else table.location)
            rows += table.later_rows
        first, last = (times.earliest(), times.latest()) if times else (None, None)
        return cls(path=path, rows=rows, first=first, last=last)


class Origin(Settings):
    """The run or the bundle that a command started from."""

    path: str
    model_checksum: str

    @classmethod
    def of(cls, folder: Location, manifest: Manifest) -> "Origin":
        return cls(path=public_path(folder), model_checksum=manifest.model_checksum)


class Step(Settings):
    """One of the commands that led to a model."""

    command: Literal["train", "recbole", "export", "refresh"]
    release: str = Field(default_factory=lambda: version("dien-batch"))
    made_from: Origin | None = None
    tables: dict[str, SourceTable] = Field(default_factory=dict)


class Provenance(Settings):
    """How a model was made. It is empty for a model of format 3 or earlier."""

    steps: tuple[Step, ...] = ()
    network: str | None = None
    """The name of a user's subclass of DIEN. It is shown, and never imported."""
    item_features: dict[str, str] | None = None
    """Each item feature's kind by its name, which a bundle's graph no longer shows."""
    validation: dict[str, Any] | None = None
    """What training reported: a title, each method's metrics, and a verdict."""

    def then(self, step: Step) -> "Provenance":
        """Add a step. A refresh replaces any earlier one, so that a manifest does not grow."""
        earlier = [each for each in self.steps if not each.command == step.command == "refresh"]
        return self.model_copy(update={"steps": (*earlier, step)})


def public_path(place: object) -> str:
    """A path as text, without any credentials that its URI has."""
    text = re.sub(r"(?<=://)[^/:@]*:[^@]*@", "", str(place))
    return text.partition("?")[0] if "://" in text else text
