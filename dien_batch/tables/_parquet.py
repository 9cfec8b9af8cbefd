"""A Parquet table of many files: checked from its footers, then read in independent splits."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.tables._files import find_files, hive_partition
from dien_batch.tables._schemas import cast_column, find_column, plain_column, plain_type

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_BATCH_ROWS = 65_536
_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Split:
    """Consecutive row groups of one file."""

    file: Location
    version: tuple[int, int]
    """Of the file whose footer was read."""
    partition: dict[str, str | None]
    row_groups: tuple[int, int]
    """The first, and the one after the last."""
    first_row: int
    rows: int
    nbytes: int
    """Uncompressed, by the footer."""

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """The columns of `schema`, in batches of bounded size however large a row group is."""
        batch_rows = int(np.clip(_BATCH_BYTES * self.rows // max(self.nbytes, 1), 1, _BATCH_ROWS))
        self._require_unchanged()
        with _open(self.file) as parquet:
            stored = {name: find_column(parquet.schema_arrow, name) for name in schema.names}
            indexes = _range_indexes(parquet)
            row = self.first_row
            # Some writers leave empty row groups that Arrow cannot decode.
            groups = [i for i in range(*self.row_groups) if parquet.metadata.row_group(i).num_rows]
            wanted = [name for name in stored.values() if name]
            for batch in parquet.iter_batches(batch_rows, groups, wanted, use_threads=False):
                columns = []
                for field in schema:
                    if stored[field.name]:
                        column = batch[stored[field.name]]
                    elif field.name in indexes:
                        index = indexes[field.name][row : row + len(batch)]
                        column = pa.array(np.arange(index.start, index.stop, index.step))
                    else:
                        column = pa.repeat(self.partition.get(field.name), len(batch))
                    if column.type != field.type:
                        column = cast_column(plain_column(column), field.type)
                    columns.append(column)
                row += len(batch)
                yield pa.table(columns, schema=schema)
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if _version(self.file.info()) != self.version:
            raise DienError(
                f"{self.file} was changed or removed while it was in use. "
                "Run again once the table's files stop changing."
            )


@dataclass(frozen=True)
class _File:
    location: Location
    info: fs.FileInfo
    schema: pa.Schema
    partition: dict[str, str | None]
    row_groups: list[tuple[int, int]]
    """Rows and uncompressed bytes of each."""

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.row_groups)


@dataclass(frozen=True)
class ParquetTable:
    role: str
    """What messages call the table, such as "candidates"."""
    location: Location
    schema: pa.Schema
    files: list[_File]

    @classmethod
    def open(cls, where: PathLike, role: str) -> "ParquetTable":
        location = Location.parse(where)
        root, infos = find_files(location, role)
        with ThreadPoolExecutor(16) as pool:
            files = list(pool.map(lambda info: _read_footer(root, info), infos))
        # An empty file often has placeholder types, so it speaks only if all are empty.
        files = [file for file in files if file.rows] or files[:1]
        return cls(role, location, _common_schema(files, role), files)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def holds(self, place: Location) -> bool:
        """Whether a file or folder is, or once written would be, part of this table."""
        return place.is_within(self.location) or any(
            file.location.is_within(place) for file in self.files
        )

    def versions(self) -> list[tuple[str, int, int]]:
        """Path, size and modification time of each file, to tell whether the table changed."""
        return [(str(file.location), file.info.size, file.info.mtime_ns) for file in self.files]

    def require_in_every_file(self, names: Sequence[str]) -> None:
        for file in self.files:
            for name in names:
                if name not in file.partition and not find_column(file.schema, name):
                    raise DienError(
                        f"{file.location} has no column {name!r}, unlike the other {self.role} "
                        "files. Rewrite it, or leave it out."
                    )

    def select(self, names: Sequence[str]) -> "ParquetTable":
        self.require_in_every_file(names)
        return replace(self, schema=pa.schema(map(self.schema.field, dict.fromkeys(names))))

    def splits(self, max_rows: int) -> Iterator[Split]:
        """Each file's row groups, joined up to `max_rows`. A larger row group stays whole."""
        for file in self.files:
            start = first_row = rows = nbytes = 0
            for stop, (group_rows, group_bytes) in enumerate(file.row_groups, start=1):
                rows, nbytes = rows + group_rows, nbytes + group_bytes
                last = stop == len(file.row_groups)
                if rows and (last or rows + file.row_groups[stop][0] > max_rows):
                    groups = start, stop
                    yield Split(
                        file.location,
                        _version(file.info),
                        file.partition,
                        groups,
                        first_row,
                        rows,
                        nbytes,
                    )
                    start, first_row, rows, nbytes = stop, first_row + rows, 0, 0

    def batches(self) -> Iterator[pa.Table]:
        for split in self.splits(self.rows):
            yield from split.read(self.schema)

    def head(self) -> pa.Table:
        return next(self.batches(), self.schema.empty_table())

    def read(self) -> pa.Table:
        return pa.concat_tables([self.schema.empty_table(), *self.batches()])


@contextmanager
def _open(file: Location) -> Iterator[pq.ParquetFile]:
    """Open a file for streaming, and put its name on anything that goes wrong with it."""
    try:
        with file.filesystem.open_input_file(file.path) as source:
            if source.read(4) != b"PAR1":
                raise DienError(
                    f"{file} is not a Parquet file. If it is a CSV, convert it first: "
                    "duckdb -c \"COPY (FROM read_csv('in.csv')) TO 'out.parquet'\""
                )
            # INT96 in nanoseconds would silently wrap dates such as 9999-12-31.
            yield pq.ParquetFile(
                source,
                buffer_size=1 << 20,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
    except (pa.ArrowException, OSError) as error:
        fix = "Check that you may read it. If it is damaged, rewrite it or leave it out."
        raise DienError(f"Cannot read {file}: {error}. {fix}") from error


def _version(info: fs.FileInfo) -> tuple[int, int]:
    # Whole seconds, since a store may list a file with more digits than it gives for it alone.
    return (info.size, info.mtime_ns // 10**9) if info.is_file else (-1, -1)


def _read_footer(root: Location, info: fs.FileInfo) -> _File:
    location = root.at(info.path)
    with _open(location) as parquet:
        indexes = [pa.field(name, pa.int64()) for name in _range_indexes(parquet)]
        schema = pa.schema([*parquet.schema_arrow, *indexes])
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        sizes = [(group.num_rows, group.total_byte_size) for group in groups]
    if len(set(schema.names)) < len(schema):
        raise DienError(f"{location} repeats a column name in {schema.names}. Rename one.")
    return _File(location, info, schema, hive_partition(root, info.path), sizes)


def _range_indexes(parquet: pq.ParquetFile) -> dict[str, range]:
    """Named pandas indexes of evenly spaced integers, which pandas stores only as metadata."""
    indexes = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and isinstance(index["name"], str)
    }
    return {
        name: values
        for name, values in ranges.items()
        if len(values) == parquet.metadata.num_rows and name not in parquet.schema_arrow.names
    }


def _common_schema(files: Sequence[_File], role: str) -> pa.Schema:
    schema = files[0].schema
    for file in files[1:]:
        for field in file.schema if file.schema != schema else ():
            name = find_column(schema, field.name)
            if name is None:
                schema = schema.append(field)
            elif field.type != schema.field(name).type:
                types = schema.field(name).type, field.type
                try:
                    both = [pa.schema([(name, plain_type(dtype))]) for dtype in types]
                    common = pa.unify_schemas(both, promote_options="permissive").field(name)
                except pa.ArrowException as error:
                    raise DienError(
                        f"Column {name!r} is {types[1]} in {file.location}, but {types[0]} in "
                        f"other {role} files. Write them all with one type."
                    ) from error
                schema = schema.set(schema.get_field_index(name), common)

    for key in dict.fromkeys(key for file in files for key in file.partition):
        if not find_column(schema, key):
            # "007" stays text: as a number it would turn into another id.
            values = filter(None, (file.partition.get(key) for file in files))
            whole = all(map(_PLAIN_INTEGER.fullmatch, values))
            schema = schema.append(pa.field(key, pa.int64() if whole else pa.string()))
    return pa.schema(field.with_nullable(True) for field in schema)
