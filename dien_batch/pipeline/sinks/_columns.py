"""Mapping Arrow's column types to those that BigQuery and Delta can hold."""

import re
from collections.abc import Callable

import pyarrow as pa

from dien_batch._errors import DienError

_NOT_IN_BIGQUERY = re.compile(r"""[!"$()*,./;?@\[\\\]^`{}~]""")
_UINT64 = pa.decimal128(20, 0)  # their integers end at 2^63
_IN_DELTA = {
    **{dtype: dtype for dtype in (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.bool_())},
    **{dtype: dtype for dtype in (pa.float32(), pa.float64(), pa.date32())},
    **{dtype: dtype for dtype in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())},
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): _UINT64,
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.null(): pa.string(),
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
}


def for_bigquery(field: pa.Field) -> pa.Field:
    if forbidden := _NOT_IN_BIGQUERY.search(field.name):
        raise DienError(
            f"BigQuery takes no {forbidden[0]!r} in a name, as in the column {field.name!r}. "
            "Rename it, or drop --bigquery-table."
        )
    if field.type == pa.uint64():
        return field.with_type(_UINT64)
    if pa.types.is_timestamp(field.type) and field.type.unit == "ns":  # BigQuery loads integers
        return field.with_type(pa.timestamp("us", field.type.tz))
    return _inside(field, for_bigquery)


def for_delta(field: pa.Field) -> pa.Field:
    dtype = field.type
    if pa.types.is_timestamp(dtype):
        return field.with_type(pa.timestamp("us", dtype.tz and "UTC"))
    if pa.types.is_decimal(dtype) and 0 <= dtype.scale <= dtype.precision <= 38:
        return field.with_type(pa.decimal128(dtype.precision, dtype.scale))
    if pa.types.is_fixed_size_binary(dtype):
        return field.with_type(pa.binary())
    if isinstance(dtype, pa.BaseExtensionType):
        return for_delta(field.with_type(dtype.storage_type))
    if pa.types.is_nested(dtype) or pa.types.is_dictionary(dtype):
        return _inside(field, for_delta)
    if dtype not in _IN_DELTA:
        raise DienError(
            f"Delta has no {dtype}, the type of {field.name!r}. Store that column as a number or "
            "as text, or drop --output-format delta."
        )
    return field.with_type(_IN_DELTA[dtype])


def _inside(field: pa.Field, change: Callable[[pa.Field], pa.Field]) -> pa.Field:
    """Apply `change` to the fields inside a struct, a map, a dictionary or a list."""
    dtype = field.type
    if pa.types.is_struct(dtype):
        dtype = pa.struct(map(change, dtype))
    elif pa.types.is_map(dtype):
        dtype = pa.map_(change(dtype.key_field), change(dtype.item_field), dtype.keys_sorted)
    elif hasattr(dtype, "value_type"):
        values = change(field.with_type(dtype.value_type)).type
        if values != dtype.value_type:
            dtype = values if pa.types.is_dictionary(dtype) else pa.large_list(values)
    return field.with_type(dtype)
