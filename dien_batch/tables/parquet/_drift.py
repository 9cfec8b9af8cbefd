"""One type for a column that the files of a table store in different ones."""

from collections.abc import Callable
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._types import (
    cast_column,
    is_text,
    map_children,
    plain_column,
    plain_type,
)

_EXACT_FLOATS = 2**53
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def common_type(
    types: set[pa.DataType], largest: Callable[[pa.DataType], float]
) -> pa.DataType | None:
    """One that holds every value, or None.

    Args:
        largest: the largest magnitude that the files of a type have, as the number they store.
    """
    plain = {plain_type(dtype) for dtype in types} - {pa.null()}
    if not plain:
        return pa.null()
    if all(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype) for dtype in plain):
        return _common_time(plain, largest)
    numbers = set(filter(_is_number, plain))
    if plain != numbers and all(map(_is_written_as_text, plain)) and any(map(is_text, plain)):
        return pa.large_string() if len(plain) > 1 else next(iter(plain))
    if numbers:
        plain.discard(pa.bool_())
    try:
        common = reduce(_unified, sorted(plain, key=str))
    except pa.ArrowException:
        return None
    # An id such as 2^60 + 1 is no float, and 2^63 no int64.
    limit = _EXACT_FLOATS if pa.types.is_floating(common) else 2**63
    wide = [dtype for dtype in numbers - {common} if dtype in (pa.int64(), pa.uint64())]
    return pa.large_string() if any(largest(dtype) >= limit for dtype in wide) else common


def as_common(column: pa.Array, dtype: pa.DataType) -> pa.Array:
    """A file's column in its table's type."""
    if pa.types.is_floating(column.type) and is_text(dtype):  # 1e15 must read as the id that it is
        column = pc.if_else(pc.is_nan(column), None, column)
        exact_below = 2**24 if column.type == pa.float32() else _EXACT_FLOATS
        is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), exact_below))
        whole = pc.if_else(is_whole, column, None).cast(pa.int64()).cast(dtype)
        return pc.coalesce(whole, column.cast(dtype))
    if pa.types.is_dictionary(column.type) and pa.types.is_dictionary(dtype):
        return cast_column(column, dtype)
    return cast_column(plain_column(column), dtype)


def _common_time(
    types: set[pa.DataType], largest: Callable[[pa.DataType], float]
) -> pa.DataType | None:
    zones = {getattr(dtype, "tz", None) for dtype in types}
    if None in zones and len(zones) > 1:
        return None
    stamps = list(filter(pa.types.is_timestamp, types))
    if not stamps:
        return pa.date32()
    unit = min((dtype.unit for dtype in stamps), key=_NANOSECONDS.__getitem__)
    if unit == "ns" and any(largest(x) * _NANOSECONDS[x.unit] >= 2**63 for x in stamps):
        unit = "us"  # nanoseconds end in the year 2262
    return pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("both", _nullable(dtype))]) for dtype in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _nullable(dtype: pa.DataType) -> pa.DataType:
    """A field that a struct gained is missing in the earlier files."""
    dtype = map_children(dtype, _nullable)
    return pa.struct(x.with_nullable(True) for x in dtype) if pa.types.is_struct(dtype) else dtype


def _is_number(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def _is_written_as_text(dtype: pa.DataType) -> bool:
    return is_text(dtype) or _is_number(dtype) or dtype == pa.bool_()
