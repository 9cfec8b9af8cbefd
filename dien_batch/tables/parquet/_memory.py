"""Tables in memory, and `open_table`, which takes either one of those or a path."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._types import with_types, with_wide_codes
from dien_batch.tables.parquet._table import ParquetTable

TableLike = Any
"""Whatever `pyarrow.table` takes: an Arrow table, or a pandas or Polars DataFrame."""
_NOT_CONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def to_arrow(table: TableLike, role: str) -> pa.Table:
    """Converts all of a table's columns. `open_table` converts only those that are selected."""
    with _explained(table, role):
        arrow = pa.table(_with_index_as_columns(table))
    _require_distinct(arrow.column_names, role)
    is_in_parts = any(column.num_chunks > 1 for column in arrow.columns)
    return with_types(arrow, with_wide_codes(arrow.schema)) if is_in_parts else arrow


@dataclass(frozen=True)
class MemoryTable:
    """A table in memory, with the methods of a `ParquetTable`."""

    role: str
    source: pa.Table | TableLike
    """A pandas DataFrame is converted only when read, so that unused columns may hold anything."""

    @cached_property
    def schema(self) -> pa.Schema:
        if isinstance(self.source, pa.Table):
            return self.source.schema
        return pa.schema((str(name), _type_of(column)) for name, column in self.source.items())

    @cached_property
    def table(self) -> pa.Table:
        if isinstance(self.source, pa.Table):
            return self.source
        with _explained(self.source, self.role):
            return pa.Table.from_pandas(self.source, preserve_index=False)

    @property
    def rows(self) -> int:
        return len(self.source)

    def holds(self, place: Location) -> bool:
        return False

    def select(self, names: Sequence[str]) -> "MemoryTable":
        places = [self.schema.names.index(name) for name in dict.fromkeys(names)]
        if isinstance(self.source, pa.Table):
            return replace(self, source=self.source.select(places))
        return replace(self, source=replace(self, source=self.source.iloc[:, places]).table)

    def before(self, time: str | None, clock: Clock, cutoff: Times | None) -> "MemoryTable":
        return self

    def batches(self) -> Iterator[pa.Table]:
        yield self.table

    def read(self) -> pa.Table:
        return self.table

    head = read


Table = ParquetTable | MemoryTable


def open_table(source: TableLike, role: str) -> Table:
    """Opens a path or a table in memory. A table that is already open only gets the role."""
    if isinstance(source, Table):
        return source if source.role == role else replace(source, role=role)
    if isinstance(source, str | os.PathLike):
        return ParquetTable.open(source, role)
    if not (hasattr(source, "iloc") and hasattr(source, "columns")):
        return MemoryTable(role, to_arrow(source, role))
    with _explained(source, role):
        frame = _with_index_as_columns(source)
    _require_distinct(list(map(str, frame.columns)), role)
    return MemoryTable(role, frame)


def open_optional(source: TableLike | None, role: str) -> Table | None:
    return None if source is None else open_table(source, role)


def _with_index_as_columns(table: TableLike) -> TableLike:
    # pandas would keep a named index of evenly spaced integers only as metadata.
    if any(getattr(getattr(table, "index", None), "names", ())):
        return table.reset_index(drop=set(table.index.names) <= set(table.columns))
    return table


def _type_of(column: TableLike) -> pa.DataType:
    """The Arrow type of a pandas column, found without converting it. Null if it has none."""
    with suppress(*_NOT_CONVERTIBLE):
        if column.dtype == object:
            return pa.infer_type(column.to_numpy(), from_pandas=True)
        return pa.array(column.iloc[:0]).type
    return pa.null()


def _require_distinct(names: list[str], role: str) -> None:
    if len(set(names)) < len(names):
        raise DienError(f"The {role} table repeats a name in {names}. Rename one.")


@contextmanager
def _explained(table: TableLike, role: str) -> Iterator[None]:
    try:
        yield
    except _NOT_CONVERTIBLE as error:
        raise DienError(
            f"Cannot read the {role} table, a {type(table).__name__}: {error}. Give an Arrow, "
            "pandas or Polars table, with values of one type in each column. Cast a type that "
            "Arrow lacks, such as Polars' Int128, to text."
        ) from error
