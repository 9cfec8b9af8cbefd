"""A Parquet table of many files: checked from its footers, then read in independent splits.

Its files are those of a folder, or those of one snapshot of a Delta or Iceberg table.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.tables.columns._schemas import find_column
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._types import empty_table, plain_type, with_wide_codes
from dien_batch.tables.events._cutoffs import is_ruled_out
from dien_batch.tables.lakehouse._delta import delta_snapshot
from dien_batch.tables.lakehouse._iceberg import (
    iceberg_snapshot,
    require_no_data_file,
    table_location,
)
from dien_batch.tables.lakehouse._snapshot import DataFile, Snapshot
from dien_batch.tables.parquet._drift import as_common, common_type
from dien_batch.tables.parquet._files import find_files, hive_partition, partition_type, would_take
from dien_batch.tables.parquet._splits import (
    Split,
    constant_as_text,
    file_schema,
    leaf_names,
    open_parquet,
    pack_deleted,
    range_indexes,
    row_group_bounds,
    version_of,
)

_HEAD_ROWS = 50_000


@dataclass(frozen=True)
class _File:
    """What one file's footer and folders say."""

    location: Location
    info: fs.FileInfo
    schema: pa.Schema
    partition: dict[str, str | None]
    row_groups: list[tuple[int, int]]
    """Rows and uncompressed bytes of each."""
    entries: dict[str, int]
    """For each column of lists, their entries. An empty list counts as one."""
    footer_checksum: str
    names: dict[str, str] | None = None
    """What it calls the table's columns, where a log says so."""
    deleted: np.ndarray | None = None
    skipped: frozenset[int] = frozenset()
    """The row groups that are not to be read."""

    @cached_property
    def rows(self) -> int:
        sizes = np.array([rows for rows, _ in self.row_groups], np.int64)
        if self.deleted is not None:
            groups = np.searchsorted(sizes.cumsum(), self.deleted, side="right")
            sizes -= np.bincount(groups, minlength=len(sizes))
        return int(np.delete(sizes, list(self.skipped)).sum())


@dataclass(frozen=True)
class ParquetTable:
    """The files of one table, and the schema that they are all read in."""

    role: str
    """What messages call the table, such as "candidates"."""
    location: Location
    schema: pa.Schema
    files: list[_File]
    conflicts: dict[str, str] = field(default_factory=dict)
    """What is wrong with each column that has no one type. It matters only if that is read."""
    snapshot: dict[str, Any] | None = None
    """Of a Delta or Iceberg table: its `source`, `format`, `version`, and that one's `path`."""
    later_rows: int = 0
    """Those that `before` has ruled out. They are not among `rows`."""

    @classmethod
    def open(cls, where: PathLike, role: str) -> "ParquetTable":
        location = table_location(where)
        if snapshot := delta_snapshot(location) or iceberg_snapshot(location):
            return cls._of_snapshot(snapshot, str(where if "://" in str(where) else location), role)
        root, infos = find_files(location, role)
        with ThreadPoolExecutor(16) as pool:
            files = list(pool.map(lambda info: _read_footer(root, info), infos))
        # An empty file often has placeholder types. Use its schema only if no file has rows.
        files = [file for file in files if file.rows] or files[:1]
        schema, conflicts = _common_schema(files, role)
        return cls(role, location, schema, files, conflicts)

    @classmethod
    def _of_snapshot(cls, snapshot: Snapshot, source: str, role: str) -> "ParquetTable":
        # In path order, so that the same version is always read alike.
        listed, conflicts = (
            sorted(snapshot.files, key=lambda x: x.location.path),
            {**snapshot.conflicts},
        )
        with ThreadPoolExecutor(16) as pool:
            files = list(pool.map(lambda file: _as_logged(snapshot, file, conflicts), listed))
        facts = {name: getattr(snapshot, name) for name in ("format", "version", "path")}
        facts["source"] = source
        return cls(role, snapshot.root, snapshot.schema, files, conflicts, facts)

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
        """Path, size, time and footer of each file, to tell whether the table changed."""
        # A commit may delete rows or rename columns, and touch no file.
        logged = self.snapshot["path"] if self.snapshot else ""
        return [
            (str(file.location), file.info.size, file.info.mtime_ns, file.footer_checksum + logged)
            for file in self.files
        ]

    def require_in_every_file(self, names: Sequence[str]) -> None:
        # By a log, a column that was added later is null in the earlier files.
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
        """Without the row groups whose footers, or partitions, put every row at or after a cut-off.

        Other rows from after it stay.
        """
        if time is None or cutoff is None:
            return self
        column = self.schema.field(time)
        with ThreadPoolExecutor(16) as pool:
            bounds = list(pool.map(partial(_bounds, column), self.files))
        is_later = is_ruled_out(pa.chunked_array(bounds, column.type), clock, cutoff, is_whole=True)
        ends = np.cumsum([len(file.row_groups) for file in self.files])
        files = [
            replace(file, skipped=frozenset(np.flatnonzero(groups).tolist()))
            for file, groups in zip(
                self.files, np.split(is_later.reshape(-1, 2).all(axis=1), ends), strict=False
            )
        ]
        later_rows = self.later_rows + self.rows - sum(file.rows for file in files)
        return replace(self, files=files, later_rows=later_rows)

    def splits(self, max_rows: int) -> Iterator[Split]:
        """Each file's row groups, joined up to `max_rows`. A larger row group stays whole."""
        for name in self.schema.names:
            if name in self.conflicts:
                raise DienError(self.conflicts[name])
        for file in self.files:
            start = first_row = rows = nbytes = 0
            for stop, (group_rows, group_bytes) in enumerate(file.row_groups, start=1):
                if stop - 1 in file.skipped:
                    start, first_row = stop, first_row + group_rows
                    continue
                rows, nbytes = rows + group_rows, nbytes + group_bytes
                last = stop == len(file.row_groups) or stop in file.skipped
                if rows and (last or rows + file.row_groups[stop][0] > max_rows):
                    groups = start, stop
                    yield Split(
                        file.location,
                        version_of(file.info),
                        file.partition,
                        groups,
                        first_row,
                        rows,
                        nbytes,
                        file.names,
                        pack_deleted(file.deleted, first_row, rows),
                    )
                    start, first_row, rows, nbytes = stop, first_row + rows, 0, 0

    def batches(self) -> Iterator[pa.Table]:
        for split in self.splits(self.rows):
            yield from split.read(self.schema)

    def head(self) -> pa.Table:
        """The first batch. A small split spares looking into a file's other row groups."""
        batches = (batch for split in self.splits(_HEAD_ROWS) for batch in split.read(self.schema))
        return next(batches, empty_table(self.schema))

    def read(self) -> pa.Table:
        return pa.concat_tables([empty_table(self.schema), *self.batches()])


def _read_footer(root: Location, info: fs.FileInfo, is_logged: bool = False) -> _File:
    location = root.at(info.path)
    with open_parquet(location) as parquet:
        if not is_logged:
            require_no_data_file(parquet, location)
        indexes = [pa.field(name, pa.int64()) for name in range_indexes(parquet)]
        schema = pa.schema([*file_schema(parquet), *indexes])
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        entries = {
            name.casefold(): sum(group.column(i).num_values for group in groups)
            for i, name in enumerate(leaf_names(parquet))
            if parquet.schema.column(i).max_repetition_level
        }
        parquet.metadata.write_metadata_file(footer := pa.BufferOutputStream())
    if len(set(schema.names)) < len(schema):
        raise DienError(f"{location} repeats a column name in {schema.names}. Rename one.")
    checksum = hashlib.sha256(footer.getvalue()).hexdigest()
    partition = hive_partition(root, info.path)
    return _File(location, info, schema, partition, sizes, entries, checksum)


def _bounds(column: pa.Field, file: _File) -> pa.Array:
    """[row groups x 2]: each one's least and greatest time. Null unless all its rows have one."""
    stored = find_column(file.schema, column.name)
    if file.names is not None:
        stored = file.names.get(column.name)
    with suppress(pa.ArrowException):  # reading the column will say what is wrong with it
        if stored is None:
            bounds = pa.repeat(file.partition.get(column.name), 2 * len(file.row_groups))
        else:
            bounds = row_group_bounds(file.location, file.schema.field(stored))
        return bounds if bounds.type == column.type else as_common(bounds, column.type)
    return pa.nulls(2 * len(file.row_groups), column.type)


def _as_logged(snapshot: Snapshot, logged: DataFile, conflicts: dict[str, str]) -> _File:
    """A file as its table's log says to read it. Unreadable columns are added to `conflicts`."""
    if not (info := logged.location.info()).is_file:
        raise DienError(
            f"{logged.location} is missing from {snapshot.path}. If the table was vacuumed, read "
            "a later version. If not, restore that file."
        )
    file = _read_footer(logged.location.parent, info, is_logged=True)
    stored = snapshot.stored(snapshot.columns, list(file.schema))
    if not stored:
        raise DienError(f"{file.location} has none of its table's columns. Rewrite the table.")
    for name, own in stored.items():
        if not snapshot.is_castable(snapshot.columns.field(name).type, own.type):
            conflicts[name] = (
                f"Fields inside column {name!r} have other names in {file.location}, or are "
                "missing there and have a default. dien-batch applies both only to whole columns. "
                "Compact the table, or give a copy with those fields as columns."
            )
    lacking = {name: value for name, value in logged.constants.items() if name not in stored}
    return replace(
        file,
        partition={name: constant_as_text(value) for name, value in lacking.items()},
        entries={
            name.casefold(): file.entries[key]
            for name, own in stored.items()
            if (key := own.name.casefold()) in file.entries
        },
        names={name: own.name for name, own in stored.items()},
        deleted=logged.deleted,
    )


def _common_schema(files: Sequence[_File], role: str) -> tuple[pa.Schema, dict[str, str]]:
    schema, conflicts = files[0].schema, {}
    drifted: dict[str, dict[pa.DataType, _File]] = defaultdict(dict)
    for file in files[1:]:
        for column in file.schema if file.schema != files[0].schema else ():
            name = find_column(schema, column.name)
            if name is None:
                schema = schema.append(column)
            elif column.type != schema.field(name).type:
                drifted[name][column.type] = file

    for name, others in drifted.items():
        first = schema.field(name)
        common = common_type({first.type, *others}, partial(_largest, files, name))
        if common is not None:
            schema = schema.set(schema.get_field_index(name), first.with_type(common))
        else:
            where = ", ".join(f"{dtype} in {file.location}" for dtype, file in others.items())
            conflicts[name] = (
                f"Column {name!r} is {where}, but {first.type} in other {role} files. "
                "Write them all with one type."
            )

    for key in dict.fromkeys(key for file in files for key in file.partition):
        if not find_column(schema, key):
            values = {value for file in files if (value := file.partition.get(key))}
            schema = schema.append(pa.field(key, partition_type(key, values)))
    if sum(len(file.row_groups) for file in files) > 1:
        schema = with_wide_codes(schema)
    return pa.schema(column.with_nullable(True) for column in schema), conflicts


def _largest(files: Sequence[_File], name: str, dtype: pa.DataType) -> float:
    """The largest magnitude of a column, in the files that store it as `dtype`."""
    largest = 0.0
    for file in files:
        stored = find_column(file.schema, name)
        if stored is None or plain_type(file.schema.field(stored).type) != dtype:
            continue
        own = ParquetTable(name, file.location, pa.schema([(stored, dtype)]), [file])
        for (column,) in (batch.columns for batch in own.batches()):
            numbers = column.cast(pa.int64()) if pa.types.is_timestamp(dtype) else column
            largest = max(largest, pc.max(pc.abs(numbers.cast("float64", safe=False))).as_py() or 0)
    return largest
