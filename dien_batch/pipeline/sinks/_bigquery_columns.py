"""The names and types of columns that BigQuery loads, whatever their values."""

import re

import pyarrow as pa

from dien_batch._errors import DienError

_FORBIDDEN = re.compile(r"""[!"$()*,./;?@\[\\\]^`{}~]""")


def loadable(field: pa.Field) -> pa.Field:
    """The field, at any depth of lists and structs, with types that keep its values there."""
    if forbidden := _FORBIDDEN.search(field.name):
        raise DienError(
            f"BigQuery takes no {forbidden[0]!r} in a name, as in the column {field.name!r}. "
            "Rename it, or drop --bigquery-table."
        )
    return field.with_type(_loadable_type(field.type))


def _loadable_type(dtype: pa.DataType) -> pa.DataType:
    if dtype == pa.uint64():  # an INTEGER ends at 2^63, and a NUMERIC holds them all
        return pa.decimal128(20, 0)
    if pa.types.is_timestamp(dtype) and dtype.unit == "ns":  # it would load them as integers
        return pa.timestamp("us", dtype.tz)
    if pa.types.is_struct(dtype):
        return pa.struct(map(loadable, dtype))
    if pa.types.is_map(dtype):
        return pa.map_(loadable(dtype.key_field), loadable(dtype.item_field), dtype.keys_sorted)
    if hasattr(dtype, "value_type"):  # a dictionary, or any kind of list
        values = _loadable_type(dtype.value_type)
        if values != dtype.value_type:
            return values if pa.types.is_dictionary(dtype) else pa.large_list(values)
    return dtype
