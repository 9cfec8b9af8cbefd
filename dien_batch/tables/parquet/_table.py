"""A Parquet table of many files: checked from their footers, then read in independent splits.

Its files are those of a folder or a glob, or those of one snapshot of a Delta or Iceberg table.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.tables.columns._schemas import find_column
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._types import empty_table
from dien_batch.tables.events._cutoffs import is_ruled_out
from dien_batch.tables.lakehouse._delta import delta_snapshot
from dien_batch.tables.lakehouse._iceberg import iceberg_snapshot, table_location
from dien_batch.tables.parquet._drift import common_schema
from dien_batch.tables.parquet._files import find_files, would_take
from dien_batch.tables.parquet._footer import TableFile
from dien_batch.tables.parquet._splits import Split

_HEAD_ROWS = 50_000
_FOOTERS_AT_ONCE = 16  # on an object store, reading a footer is mostly waiting


@dataclass(frozen=True)
class ParquetTable:
    """The files of one table, and the schema that they are all read in."""

    role: str
    """What messages call the table, such as "candidates"."""
    location: Location
    schema: pa.Schema
    files: list[TableFile]
    conflicts: dict[str, str]
    """The error message of each column that cannot be read. It is raised only if that is read."""
    snapshot: dict[str, Any] | None = None
    """For a Delta or Iceberg table: its `source`, `format`, `version`, and the version's `path`."""
    later_rows: int = 0
    """The number of rows that `before` has ruled out. They are not among `rows`."""

    @classmethod
    def open(cls, where: PathLike, role: str) -> "ParquetTable":
        location = table_location(where)
        if snapshot := delta_snapshot(location) or iceberg_snapshot(location):
            # In path order, so that the same version is always read alike.
            logged = sorted(snapshot.files, key=lambda file: file.location.path)
            conflicts = dict(snapshot.conflicts)
            files = _in_threads(lambda x: TableFile.open_logged(snapshot, x, conflicts), logged)
            facts = {name: getattr(snapshot, name) for name in ("format", "version", "path")}
            facts["source"] = str(where if "://" in str(where) else location)
            return cls(role, snapshot.root, snapshot.schema, files, conflicts, facts)
        root, infos = find_files(location, role)
        files = _in_threads(lambda info: TableFile.open(root, info), infos)
        # An empty file often has placeholder types. Use its schema only if no file has rows.
        files = [file for file in files if file.rows] or files[:1]
        schema, conflicts = common_schema(files, role)
        return cls(role, location, schema, files, conflicts)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def entries(self, name: str) -> int:
        """About how many values a column has, each entry of a list counting as one."""
        return sum(file.entries.get(name.casefold(), file.rows) for file in self.files)

    def holds(self, place: Location) -> bool:
        """Whether a file or folder is, or once written would be, part of this table."""
        return would_take(self.location, place) or (
            place.exists() and any(file.location.is_within(place) for file in self.files)
        )

    def versions(self) -> list[tuple[str, int, int, str]]:
        """The path, size, time and checksum of each file, to tell whether the table changed."""
        # A commit may delete rows or rename columns, and touch no file.
        logged = self.snapshot["path"] if self.snapshot else ""
        return [
            (str(file.location), file.info.size, file.info.mtime_ns, file.footer_checksum + logged)
            for file in self.files
        ]

    def require_in_every_file(self, names: Sequence[str]) -> None:
        # In a Delta or Iceberg table, a column that was added later is null in the earlier files.
        for file in () if self.snapshot else self.files:
            for name in names:
                if name not in file.partition and find_column(file.schema, name) is None:
                    raise DienError(
                        f"{file.location} has no column {name!r}, unlike the other {self.role} "
                        "files. Rewrite it, or leave it out."
                    )

    def select(self, names: Sequence[str]) -> "ParquetTable":
        self.require_in_every_file(names)
        return replace(self, schema=pa.schema(map(self.schema.field, dict.fromkeys(names))))

    def before(self, time: str | None, clock: Clock, cutoff: Times | None) -> "ParquetTable":
        """Skips each row group whose footer or partition puts all of it at or after the cut-off.

        Other rows from after the cut-off stay, so the caller must still filter.
        """
        if time is None or cutoff is None:
            return self
        column = self.schema.field(time)
        bounds = _in_threads(lambda file: file.bounds(column), self.files)
        is_later = is_ruled_out(pa.chunked_array(bounds, column.type), clock, cutoff, is_whole=True)
        ends = np.cumsum([len(file.group_rows) for file in self.files])
        by_file = np.split(is_later.reshape(-1, 2).all(axis=1), ends)
        files = [
            replace(file, skipped=frozenset(np.flatnonzero(is_skipped).tolist()))
            for file, is_skipped in zip(self.files, by_file, strict=False)
        ]
        later_rows = self.later_rows + self.rows - sum(file.rows for file in files)
        return replace(self, files=files, later_rows=later_rows)

    def splits(self, max_rows: int) -> Iterator[Split]:
        """Each file's row groups, joined up to `max_rows`. A larger row group stays whole."""
        for name in self.schema.names:
            if name in self.conflicts:
                raise DienError(self.conflicts[name])
        for file in self.files:
            yield from file.splits(max_rows)

    def batches(self) -> Iterator[pa.Table]:
        for split in self.splits(self.rows):
            yield from split.read(self.schema)

    def head(self) -> pa.Table:
        """The first batch. Small splits spare looking into a file's other row groups."""
        batches = (batch for split in self.splits(_HEAD_ROWS) for batch in split.read(self.schema))
        return next(batches, empty_table(self.schema))

    def read(self) -> pa.Table:
        return pa.concat_tables([empty_table(self.schema), *self.batches()])


def _in_threads(function: Callable[[Any], Any], files: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        return list(pool.map(function, files))
