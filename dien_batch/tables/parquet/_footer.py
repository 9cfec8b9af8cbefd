"""One file of a table, as its footer, its folders and any Delta or Iceberg log describe it."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.columns._schemas import find_column
from dien_batch.tables.columns._types import map_children
from dien_batch.tables.lakehouse._iceberg import require_no_data_file
from dien_batch.tables.lakehouse._snapshot import DataFile, Snapshot
from dien_batch.tables.parquet import _splits
from dien_batch.tables.parquet._files import hive_partition
from dien_batch.tables.parquet._splits import Split, leaf_names, open_parquet


@dataclass(frozen=True)
class TableFile:
    """All that is known about a file before its rows are read."""

    location: Location
    info: fs.FileInfo
    schema: pa.Schema
    partition: dict[str, str | None]
    """The values of the columns that are the same in all its rows, as text."""
    group_rows: list[int]
    group_bytes: list[int]
    """The rows and the uncompressed bytes of each row group."""
    entries: dict[str, int]
    """The number of entries in each column of lists. An empty list counts as one."""
    footer_checksum: str
    names: dict[str, str] | None = None
    """The file's name for each of the table's columns, if a log maps them."""
    deleted: np.ndarray | None = None
    """The numbers of the rows that a log has deleted."""
    skipped: frozenset[int] = frozenset()
    """The row groups that are not to be read."""

    @classmethod
    def open(cls, root: Location, info: fs.FileInfo, is_logged: bool = False) -> "TableFile":
        location = root.at(info.path)
        with open_parquet(location) as parquet:
            if not is_logged:
                require_no_data_file(parquet, location)
            schema = _file_schema(parquet)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            rows, nbytes = [x.num_rows for x in groups], [x.total_byte_size for x in groups]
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
        return cls(location, info, schema, partition, rows, nbytes, entries, checksum)

    @classmethod
    def open_logged(cls, snapshot: Snapshot, logged: DataFile, conflicts: dict) -> "TableFile":
        """Opens a file as its table's log says. Adds its unreadable columns to `conflicts`."""
        if not (info := logged.location.info()).is_file:
            raise DienError(
                f"{logged.location} is missing from {snapshot.path}. If the table was vacuumed, "
                "read a later version. If not, restore that file."
            )
        file = cls.open(logged.location.parent, info, is_logged=True)
        stored = snapshot.stored(snapshot.columns, list(file.schema))
        if not stored:
            raise DienError(f"{file.location} has none of its table's columns. Rewrite the table.")
        entries = {}
        for name, own in stored.items():
            if own.name.casefold() in file.entries:
                entries[name.casefold()] = file.entries[own.name.casefold()]
            if not snapshot.is_castable(snapshot.columns.field(name).type, own.type):
                conflicts[name] = (
                    f"Fields inside column {name!r} have other names in {file.location}, or are "
                    "missing there and have a default. dien-batch applies both only to whole "
                    "columns. Compact the table, or give a copy with those fields as columns."
                )
        lacking = logged.constants.keys() - stored.keys()
        constants = {name: _splits.as_text(logged.constants[name]) for name in sorted(lacking)}
        names = {name: own.name for name, own in stored.items()}
        return replace(
            file, partition=constants, entries=entries, names=names, deleted=logged.deleted
        )

    @cached_property
    def rows(self) -> int:
        """The number of rows that are neither deleted nor skipped."""
        sizes = np.array(self.group_rows, np.int64)
        if self.deleted is not None:
            groups = np.searchsorted(sizes.cumsum(), self.deleted, side="right")
            sizes -= np.bincount(groups, minlength=len(sizes))
        return int(np.delete(sizes, list(self.skipped)).sum())

    def splits(self, max_rows: int) -> Iterator[Split]:
        """Joins consecutive row groups up to `max_rows`. A larger row group stays whole."""
        start, first_rows = 0, [0, *accumulate(self.group_rows)]
        for stop in range(1, len(first_rows)):
            first_row, rows = first_rows[start], first_rows[stop] - first_rows[start]
            is_last = stop == len(self.group_rows) or stop in self.skipped
            if stop - 1 in self.skipped:
                start = stop
            elif rows and (is_last or rows + self.group_rows[stop] > max_rows):
                version, nbytes = _splits.version_of(self.info), sum(self.group_bytes[start:stop])
                deleted = _splits.pack_deleted(self.deleted, first_row, rows)
                file = self.location, version, self.partition, self.names
                yield Split(*file, (start, stop), first_row, rows, nbytes, deleted)
                start = stop

    def bounds(self, column: pa.Field) -> pa.Array:
        """[row groups x 2]: each one's least and greatest time, or nulls if any is missing."""
        name, count = column.name, 2 * len(self.group_rows)
        stored = find_column(self.schema, name) if self.names is None else self.names.get(name)
        with suppress(pa.ArrowException):  # reading the column will say what is wrong with it
            if stored is None:
                return _splits.as_common(pa.repeat(self.partition.get(name), count), column.type)
            return _splits.as_common(self._stored_bounds(stored), column.type)
        return pa.nulls(count, column.type)

    def _stored_bounds(self, name: str) -> pa.Array:
        """Only for timestamps, dates and signed integers: a float's statistics leave out NaN."""
        dtype = self.schema.field(name).type
        bounds: list[int | None] = [None] * (2 * len(self.group_rows))
        is_exact = pa.types.is_timestamp(dtype) or pa.types.is_signed_integer(dtype)
        with open_parquet(self.location) as parquet:
            if not ((is_exact or dtype == pa.date32()) and name in leaf_names(parquet)):
                return pa.nulls(len(bounds))
            leaf = leaf_names(parquet).index(name)
            for group in range(parquet.num_row_groups):
                known = parquet.metadata.row_group(group).column(leaf).statistics
                is_whole = known and known.has_min_max and known.null_count == 0
                if is_whole and known.physical_type != "INT96":
                    bounds[2 * group : 2 * group + 2] = known.min_raw, known.max_raw
        return pa.array(bounds, dtype)


def _file_schema(parquet: pq.ParquetFile) -> pa.Schema:
    """Arrow's schema, with any pandas index, and with INT96 times in UTC as Spark means them."""
    leaves = zip(leaf_names(parquet), parquet.schema, strict=True)
    instants = {name for name, leaf in leaves if leaf.physical_type == "INT96"}
    if instants and (written := (parquet.metadata.metadata or {}).get(b"ARROW:schema")):
        # Arrow also writes times without a zone as INT96, and then notes that they have none.
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
        instants -= {field.name for field in schema if _in_utc(field.type) != field.type}
    fields = [
        field.with_type((_in_utc if field.name in instants else _unpermuted)(field.type))
        for field in parquet.schema_arrow
    ]
    return pa.schema([*fields, *((name, pa.int64()) for name in _splits.range_indexes(parquet))])


def _unpermuted(dtype: pa.DataType) -> pa.DataType:
    """Drops a tensor's permutation of its axes, with which Arrow cannot make an empty table."""
    if not isinstance(dtype, pa.FixedShapeTensorType):
        return dtype
    plain = pa.fixed_shape_tensor(dtype.value_type, dtype.shape, dtype.dim_names)
    return plain if plain == dtype else dtype.storage_type


def _in_utc(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(dtype):
        return pa.timestamp(dtype.unit, dtype.tz or "UTC")
    return map_children(dtype, _in_utc)
