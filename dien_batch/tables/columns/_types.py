"""Arrow types: tells them apart, and casts the columns of different writers to common ones.

A *plain* column has no dictionary encoding and no string or binary views. A slice of either would
carry the whole column's data with it, and Arrow cannot take rows from a view.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError

Column: TypeAlias = pa.Array | pa.ChunkedArray
# From these sizes on, neighbouring integers round to the same float.
EXACT_BELOW = {pa.float32(): 2.0**24, pa.float64(): 2.0**53}


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(dtype: pa.DataType) -> bool:
    plain = dtype in (pa.binary(), pa.large_binary(), pa.uuid())
    return plain or pa.types.is_fixed_size_binary(dtype)


def list_lengths(lists: Column) -> np.ndarray:
    """The length of each list, and 0 for a missing one."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def whole_numbers(floats: Column) -> Column:
    """Floats as int64. One that is not a whole number, or is too large to be exact, is null."""
    is_small = pc.less(pc.abs(floats), EXACT_BELOW.get(floats.type, 2.0**53))
    is_exact = pc.and_(pc.equal(pc.floor(floats), floats), is_small)
    return pc.if_else(is_exact, floats, None).cast(pa.int64())


def empty_table(schema: pa.Schema) -> pa.Table:
    """Replaces `Schema.empty_table`, which fails on a UUID inside a struct."""
    return pa.table([pa.nulls(0, dtype) for dtype in schema.types], schema=schema)


def map_children(dtype: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Applies `change` to the types inside a list or a struct. Other types stay as they are."""
    if not (is_list(dtype) or pa.types.is_struct(dtype)):
        return dtype
    children = [dtype.field(i) for i in range(dtype.num_fields)]
    children = [child.with_type(change(child.type)) for child in children]
    if pa.types.is_struct(dtype):
        return pa.struct(children)
    if pa.types.is_large_list(dtype):
        return pa.large_list(children[0])
    return pa.list_(children[0], getattr(dtype, "list_size", -1))


def plain_type(dtype: pa.DataType) -> pa.DataType:
    """The type without dictionaries and views. A tensor becomes the list of its numbers."""
    if isinstance(dtype, pa.FixedShapeTensorType):
        return dtype.storage_type
    if pa.types.is_dictionary(dtype) and not isinstance(dtype.value_type, pa.BaseExtensionType):
        return plain_type(dtype.value_type)
    return _without_views(map_children(dtype, plain_type))


def plain_column(column: Column) -> Column:
    # Arrow cannot decode a dictionary of views in one step.
    return _cast(_cast(column, _without_views(column.type)), plain_type(column.type))


def without_views(table: pa.Table) -> pa.Table:
    """A table from which Arrow can take rows. `with_types` restores the original types."""
    columns = [_cast(column, _without_views(column.type)) for column in table.columns]
    return pa.table(columns, names=table.column_names)


def plain_table(table: pa.Table) -> pa.Table:
    """A table of plain columns, whose rows are cheap to shuffle. `with_types` undoes this."""
    # An ordered dictionary stays, because its order is part of the data.
    columns = [
        column if getattr(column.type, "ordered", False) else plain_column(column)
        for column in without_views(table).columns
    ]
    return pa.table(columns, names=table.column_names)


def cast_column(column: Column, dtype: pa.DataType) -> Column:
    """Like `column.cast`, but it can also cast to dictionaries and views."""
    if pa.types.is_dictionary(dtype) and not pa.types.is_dictionary(column.type):
        column = _cast(plain_column(column), plain_type(dtype)).dictionary_encode()
    return column if column.type == dtype else _cast(_cast(column, _without_views(dtype)), dtype)


def with_types(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Casts the table's first columns to the types of `schema`, and keeps any after them."""
    fields = [*schema, *list(table.schema)[len(schema) :]]
    schema = pa.schema(map(pa.Field.with_name, fields, table.column_names))
    return pa.table(list(map(cast_column, table.columns, schema.types)), schema=schema)


def with_wide_codes(schema: pa.Schema) -> pa.Schema:
    """Widens dictionary indices to 32 bits, so that the dictionaries of many parts can merge."""

    def widened(dtype: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(dtype) and dtype.index_type.bit_width < 32:
            return pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered)
        return map_children(dtype, widened)

    return pa.schema(field.with_type(widened(field.type)) for field in schema)


def sortable(column: Column) -> Column:
    """The column in a type that Arrow can sort and compare, unless it is nested."""
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = column.cast(column.type.storage_type)
    return column.cast(pa.float32()) if column.type in (pa.null(), pa.float16()) else column


def number_values(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """The dense rank of each value, from 1. A missing value or an empty text gets 0."""
    column = plain_column(column)
    if pa.types.is_dictionary(column.type):  # such as the intervals of pandas' `cut`
        column = pa.chunked_array([column.combine_chunks().indices])
    column = sortable(column)
    if pa.types.is_nested(column.type):
        raise DienError(
            f"Column {name!r} holds {column.type}. Choose one with a single value a row."
        )
    missing = column.is_null(nan_is_null=True).to_numpy()
    if is_text(column.type):
        missing = missing | pc.equal(column, "").fill_null(True).to_numpy()
    numbers = np.zeros(len(column), np.int64)
    numbers[~missing] = pc.rank(column.filter(~missing), tiebreaker="dense").to_numpy()
    return numbers


def _without_views(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _without_views(dtype.value_type), dtype.ordered)
    if pa.types.is_string_view(dtype):
        return pa.large_string()
    if pa.types.is_binary_view(dtype):
        return pa.large_binary()
    return map_children(dtype, _without_views)


def _cast(column: Column, dtype: pa.DataType) -> Column:
    return column if column.type == dtype else column.cast(dtype)
