"""Reads a part of one Parquet file, in the schema of its whole table."""

import base64
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.columns._schemas import find_column
from dien_batch.tables.columns._types import (
    cast_column,
    is_bytes,
    is_text,
    plain_column,
    whole_numbers,
)

_BATCH_ROWS = 16_384
_BATCH_BYTES = 32 << 20
_SMALL_CHUNK = 1024  # bytes; the dictionary of a smaller column chunk is not worth reading


@dataclass(frozen=True)
class Split:
    """Consecutive row groups of one file. The job sends splits to its workers as JSON."""

    file: Location
    version: tuple[int, int]
    """The file's size and time when its footer was read."""
    partition: dict[str, str | None]
    """The values of the columns that are the same in all its rows, as text."""
    names: dict[str, str] | None
    """The file's name for each of the table's columns, if a Delta or Iceberg log maps them."""
    row_groups: tuple[int, int]
    """The first, and the one after the last."""
    first_row: int
    rows: int
    nbytes: int
    """The uncompressed size, by the footer."""
    deleted: str
    """Which of its `rows` are no longer in the table, from `pack_deleted`."""

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """The columns of `schema`, in batches of bounded size however large a row group is."""
        self._require_unchanged()
        with open_parquet(self.file) as parquet:
            find = (
                partial(find_column, parquet.schema_arrow) if self.names is None else self.names.get
            )
            stored = {name: own for name in schema.names if (own := find(name)) is not None}
            indexes, deleted, done = range_indexes(parquet), _unpack_deleted(self.deleted), 0
            for batch in self._batches(parquet, list(stored.values())):
                columns = []
                for field in schema:
                    if field.name in stored:
                        column = batch[stored[field.name]]
                    elif field.name in indexes:
                        index = indexes[field.name][self.first_row + done :][: len(batch)]
                        column = pa.array(np.arange(index.start, index.stop, index.step))
                    else:
                        column = pa.repeat(self._constant(field), len(batch))
                    columns.append(self._cast(column, field))
                table = pa.table(columns, schema=schema)
                if deleted is not None:
                    table = table.filter(~deleted[done : done + len(batch)])
                done += len(batch)
                if len(table):
                    yield table
        self._require_unchanged()

    def _constant(self, field: pa.Field) -> pa.Scalar:
        """The value of a column that the file lacks: its partition's, or null."""
        text = self.partition.get(field.name)
        if text is not None and self.names is not None and is_bytes(field.type):
            return pa.scalar(bytes.fromhex(text))  # from `as_text`
        return pa.scalar(text)

    def _batches(self, parquet: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
        # Some writers leave empty row groups that Arrow cannot decode.
        groups = [i for i in range(*self.row_groups) if parquet.metadata.row_group(i).num_rows]
        sizes = _decoded_row_bytes(self.file, parquet, groups, names)
        limits = [int(np.clip(_BATCH_BYTES // max(size, 1), 1, _BATCH_ROWS)) for size in sizes]
        for rows, alike in groupby(zip(limits, groups, strict=True), itemgetter(0)):
            numbers = [group for _, group in alike]
            yield from parquet.iter_batches(rows, numbers, names, use_threads=False)

    def _cast(self, column: pa.Array, field: pa.Field) -> pa.Array:
        try:
            return as_common(column, field.type)
        except pa.ArrowException as error:
            raise DienError(
                f"Column {field.name!r} is {column.type} in {self.file}, and does not fit the "
                f"{field.type} of the table's other files: {error}. Write them all with one type."
            ) from error

    def _require_unchanged(self) -> None:
        if version_of(self.file.info()) != self.version:
            raise DienError(
                f"{self.file} was changed or removed while it was in use. "
                "Run again once the table's files stop changing."
            )


def as_common(column: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Casts a file's column to the type that its table has for all files."""
    if column.type == dtype:
        return column
    if pa.types.is_floating(column.type) and is_text(dtype):  # the id 1e15 is not the text "1e+15"
        column = pc.if_else(pc.is_nan(column), None, column)
        return pc.coalesce(whole_numbers(column).cast(dtype), column.cast(dtype))
    is_coded = pa.types.is_dictionary(column.type) and pa.types.is_dictionary(dtype)
    return cast_column(column if is_coded else plain_column(column), dtype)


def as_text(value: pa.Scalar) -> str | None:
    """A value from a table's log, for `Split.partition`. Bytes become hexadecimal."""
    if value.is_valid and is_bytes(value.type):
        return value.as_py().hex()
    return value.cast(pa.string()).as_py()


def pack_deleted(deleted: np.ndarray | None, first_row: int, rows: int) -> str:
    """A bit for each row of a split that says whether it is deleted, compressed to short text."""
    if deleted is None:
        return ""
    bits = np.isin(np.arange(first_row, first_row + rows), deleted)
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def _unpack_deleted(text: str) -> np.ndarray | None:
    if not text:
        return None
    return np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)) > 0


@contextmanager
def open_parquet(file: Location, **options: object) -> Iterator[pq.ParquetFile]:
    """Opens a file for streaming, and adds its name and a fix to any error."""
    try:
        with file.filesystem.open_input_file(file.path) as source:
            if source.read(4) != b"PAR1":
                raise DienError(
                    f"{file} is not a Parquet file. If it is a CSV, convert it first: "
                    "dien-batch prepare csv FILE --output FILE.parquet. JSON lines take "
                    "`prepare json`."
                )
            # INT96 in nanoseconds would silently wrap dates such as 9999-12-31.
            yield pq.ParquetFile(
                source,
                buffer_size=1 << 20,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
                **options,
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        fix = "Check that you may read it. If it is damaged, rewrite it or leave it out."
        if isinstance(error, pa.ArrowNotImplementedError):
            fix = "Arrow lacks one of its types, such as Polars' Int128. Write that column as text."
        raise DienError(f"Cannot read {file}: {error}. {fix}") from error


def leaf_names(parquet: pq.ParquetFile) -> list[str]:
    """For each of Parquet's leaf columns, the name of the top-level column that holds it."""
    return [path[0] for path in parquet.reader.column_paths]


def _decoded_row_bytes(
    file: Location, parquet: pq.ParquetFile, groups: list[int], names: list[str]
) -> list[float]:
    """For each row group, about the most that a row of these columns takes in memory.

    The footer does not tell, since a dictionary stores a value once however many rows have it.
    """
    leaves = [leaf for leaf, name in enumerate(leaf_names(parquet)) if name in names]
    sizes = []
    with ExitStack() as stack:
        coded = None
        for number in groups:
            group, nbytes = parquet.metadata.row_group(number), 0
            for leaf in leaves:
                chunk, column = group.column(leaf), parquet.schema.column(leaf)
                stored, width = chunk.total_uncompressed_size, max(column.length, 8)
                if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                    width = stored  # no value is longer than its chunk
                    if stored > _SMALL_CHUNK:  # Arrow gives the whole dictionary with the first row
                        coded = coded or stack.enter_context(
                            open_parquet(file, metadata=parquet.metadata, read_dictionary=leaves)
                        )
                        first = coded.iter_batches(1, [number], [column.path], use_threads=False)
                        width = _longest_entry(next(first).column(0))
                nbytes += max(stored, chunk.num_values * width)
            sizes.append(nbytes / group.num_rows)
    return sizes


def _longest_entry(column: pa.Array) -> int:
    """The bytes of the longest value in the dictionary of a column's one leaf, however nested."""
    if isinstance(column, pa.DictionaryArray):
        return pc.max(pc.binary_length(column.dictionary)).as_py() or 0
    if isinstance(column, pa.StructArray):
        return _longest_entry(column.field(0))
    return _longest_entry(column.values) if hasattr(column, "values") else column.nbytes


def version_of(info: fs.FileInfo) -> tuple[int, int]:
    # Whole seconds, since a store may list a file with more digits than it gives for it alone.
    return (info.size, info.mtime_ns // 10**9) if info.is_file else (-1, -1)


def range_indexes(parquet: pq.ParquetFile) -> dict[str, range]:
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


def rechunk(tables: Iterable[pa.Table], max_rows: int, max_bytes: int) -> Iterator[pa.Table]:
    """Joins small tables until they reach either limit."""
    held, rows, nbytes = [], 0, 0
    for table in tables:
        held.append(table)
        rows, nbytes = rows + len(table), nbytes + table.nbytes
        if rows >= max_rows or nbytes >= max_bytes:
            yield pa.concat_tables(held)
            held, rows, nbytes = [], 0, 0
    if held:
        yield pa.concat_tables(held)
