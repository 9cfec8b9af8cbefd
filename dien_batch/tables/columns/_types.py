"""Making the columns of different writers alike."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def list_lengths(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """0 for a missing list."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(dtype: pa.DataType) -> bool:
    plain = dtype in (pa.binary(), pa.large_binary(), pa.uuid())
    return plain or pa.types.is_fixed_size_binary(dtype)


def empty_table(schema: pa.Schema) -> pa.Table:
    """`Schema.empty_table` fails on a UUID inside a struct."""
    return pa.table([pa.nulls(0, dtype) for dtype in schema.types], schema=schema)


def plain_type(dtype: pa.DataType) -> pa.DataType:
    """The type without dictionaries and views, whose slices would drag all their data along.

    A tensor becomes the list of its numbers.
    """
    if isinstance(dtype, pa.FixedShapeTensorType):
        return dtype.storage_type
    if pa.types.is_dictionary(dtype) and not isinstance(dtype.value_type, pa.BaseExtensionType):
        return plain_type(dtype.value_type)
    return _without_views(map_children(dtype, plain_type))


def with_wide_codes(schema: pa.Schema) -> pa.Schema:
    """For tables whose parts each have a dictionary of their own: together they need more codes."""

    def widened(dtype: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(dtype) and dtype.index_type.bit_width < 32:
            return pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered)
        return map_children(dtype, widened)

    return pa.schema(field.with_type(widened(field.type)) for field in schema)


def map_children(dtype: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """A list or a struct, with the types inside it changed. Any other type stays as it is."""
    if not (is_list(dtype) or pa.types.is_struct(dtype)):
        return dtype
    children = [dtype.field(i) for i in range(dtype.num_fields)]
    children = [child.with_type(change(child.type)) for child in children]
    if pa.types.is_struct(dtype):
        return pa.struct(children)
    if pa.types.is_large_list(dtype):
        return pa.large_list(children[0])
    return pa.list_(children[0], getattr(dtype, "list_size", -1))


def plain_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    # Arrow cannot decode a dictionary of views in one step.
    return _cast(_cast(column, _without_views(column.type)), plain_type(column.type))


def without_views(table: pa.Table) -> pa.Table:
    """A table whose rows can be taken; `with_types` undoes it."""
    columns = [_cast(column, _without_views(column.type)) for column in table.columns]
    return pa.table(columns, names=table.column_names)


def plain_table(table: pa.Table) -> pa.Table:
    """A table whose rows can also be shuffled cheaply; `with_types` undoes it."""
    # An ordered dictionary stays, because its order is part of the data.
    columns = [
        column if getattr(column.type, "ordered", False) else plain_column(column)
        for column in without_views(table).columns
    ]
    return pa.table(columns, names=table.column_names)


def cast_column(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_dictionary(dtype) and not pa.types.is_dictionary(column.type):
        column = _cast(plain_column(column), plain_type(dtype)).dictionary_encode()
    return column if column.type == dtype else _cast(_cast(column, _without_views(dtype)), dtype)


def with_types(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast the table's first columns to the types of `schema`, and keep any after them."""
    fields = [*schema, *list(table.schema)[len(schema) :]]
    schema = pa.schema(map(pa.Field.with_name, fields, table.column_names))
    return pa.table(list(map(cast_column, table.columns, schema.types)), schema=schema)


def _without_views(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _without_views(dtype.value_type), dtype.ordered)
    if pa.types.is_string_view(dtype):
        return pa.large_string()
    if pa.types.is_binary_view(dtype):
        return pa.large_binary()
    return map_children(dtype, _without_views)


def _cast(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    return column if column.type == dtype else column.cast(dtype)


def sortable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In a type that Arrow can sort and compare, unless it is nested."""
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = column.cast(column.type.storage_type)
    return column.cast(pa.float32()) if column.type in (pa.null(), pa.float16()) else column


def number_values(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Equal values get equal numbers, from 1 and in their order. A missing value gets 0."""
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
    if not missing.all():
        numbers[~missing] = pc.rank(column.filter(~missing), tiebreaker="dense").to_numpy()
    return numbers
