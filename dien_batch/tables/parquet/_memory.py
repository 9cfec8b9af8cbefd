"""Tables that are already in memory, where files would do too."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.tables.columns._types import with_types, with_wide_codes
from dien_batch.tables.parquet._table import ParquetTable

TableLike = Any
"""Whatever `pyarrow.table` takes: an Arrow table, or a pandas or Polars DataFrame."""


def to_arrow(table: TableLike, role: str) -> pa.Table:
    try:
        # pandas would keep a named index of evenly spaced integers only as metadata.
        if any(getattr(getattr(table, "index", None), "names", ())):
            table = table.reset_index(drop=set(table.index.names) <= set(table.columns))
        arrow = pa.table(table)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DienError(
            f"Cannot read the {role} table, a {type(table).__name__}: {error}. Give an Arrow, "
            "pandas or Polars table, with values of one type in each column."
        ) from error
    if len(set(arrow.column_names)) < arrow.num_columns:
        raise DienError(f"The {role} table repeats a name in {arrow.column_names}. Rename one.")
    is_in_parts = any(column.num_chunks > 1 for column in arrow.columns)
    return with_types(arrow, with_wide_codes(arrow.schema)) if is_in_parts else arrow


@dataclass(frozen=True)
class MemoryTable:
    """An Arrow table that is read as a `ParquetTable` is."""

    role: str
    table: pa.Table

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema

    @property
    def rows(self) -> int:
        return len(self.table)

    def select(self, names: Sequence[str]) -> "MemoryTable":
        return replace(self, table=self.table.select(list(dict.fromkeys(names))))

    def batches(self) -> Iterator[pa.Table]:
        yield self.table

    def head(self) -> pa.Table:
        return self.table

    def read(self) -> pa.Table:
        return self.table


Table = ParquetTable | MemoryTable


def open_table(source: TableLike, role: str) -> Table:
    """From a path, or from a table in memory."""
    if isinstance(source, str | os.PathLike):
        return ParquetTable.open(source, role)
    return MemoryTable(role, to_arrow(source, role))
