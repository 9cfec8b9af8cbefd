"""Reading a part of one Parquet file, in the schema of its whole table."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.columns._schemas import find_column
from dien_batch.tables.parquet._drift import as_common

# A footer does not tell how large a dictionary's values are once they are decoded.
_BATCH_ROWS = 8192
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
        with open_parquet(self.file) as parquet:
            own_schema = parquet.schema_arrow
            stored = {name: find_column(own_schema, name) for name in schema.names}
            indexes = range_indexes(parquet)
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
                    columns.append(
                        column if column.type == field.type else self._cast(column, field)
                    )
                row += len(batch)
                yield pa.table(columns, schema=schema)
        self._require_unchanged()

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


@contextmanager
def open_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    """Open a file for streaming, and put its name on anything that goes wrong with it."""
    try:
        with file.filesystem.open_input_file(file.path) as source:
            if source.read(4) != b"PAR1":
                raise DienError(
                    f"{file} is not a Parquet file. If it is a CSV, convert it first: "
                    "dien-batch prepare csv FILE --output FILE.parquet"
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
    """Join small tables until they reach either limit."""
    held, rows, nbytes = [], 0, 0
    for table in tables:
        held.append(table)
        rows, nbytes = rows + len(table), nbytes + table.nbytes
        if rows >= max_rows or nbytes >= max_bytes:
            yield pa.concat_tables(held)
            held, rows, nbytes = [], 0, 0
    if held:
        yield pa.concat_tables(held)
