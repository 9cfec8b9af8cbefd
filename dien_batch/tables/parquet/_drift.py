"""Finds one schema for the files of a table, whose columns and types may differ."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._schemas import find_column
from dien_batch.tables.columns._time_forms import NANOSECONDS
from dien_batch.tables.columns._types import is_text, map_children, plain_type, with_wide_codes
from dien_batch.tables.parquet._footer import TableFile

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLAIN_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]{0,19}[1-9])?([eE]-[0-9]+)?|NaN|nan")
_Largest = Callable[[pa.DataType], float]
"""Gives the largest magnitude of a column in the files that store it in a given type."""


def common_schema(files: Sequence[TableFile], role: str) -> tuple[pa.Schema, dict[str, str]]:
    """A schema that holds every file's values, and a message for each column that has no type."""
    schema, conflicts = files[0].schema, {}
    drifted: dict[str, dict[pa.DataType, TableFile]] = defaultdict(dict)
    for file in files[1:]:
        for column in file.schema if file.schema != files[0].schema else ():
            name = find_column(schema, column.name)
            if name is None:
                schema = schema.append(column)
            elif column.type != schema.field(name).type:
                drifted[name][column.type] = file

    for name, others in drifted.items():
        first = schema.field(name)
        common = _common_type({first.type, *others}, partial(_largest, files, name))
        if common is not None:
            schema = schema.set(schema.get_field_index(name), first.with_type(common))
        else:
            where = ", ".join(f"{dtype} in {file.location}" for dtype, file in others.items())
            conflicts[name] = (
                f"Column {name!r} is {where}, but {first.type} in other {role} files. "
                "Write them all with one type."
            )

    for key in dict.fromkeys(key for file in files for key in file.partition):
        if not find_column(schema, key):
            values = {value for file in files if (value := file.partition.get(key))}
            schema = schema.append(pa.field(key, _partition_type(key, values)))
    if sum(len(file.group_rows) for file in files) > 1:
        schema = with_wide_codes(schema)
    return pa.schema(column.with_nullable(True) for column in schema), conflicts


def _common_type(types: set[pa.DataType], largest: _Largest) -> pa.DataType | None:
    """A type that holds every value exactly, or None."""
    plain = {plain_type(dtype) for dtype in types} - {pa.null()}
    if not plain:
        return pa.null()
    if all(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype) for dtype in plain):
        return _common_time(plain, largest)
    numbers = {x for x in plain if pa.types.is_integer(x) or pa.types.is_floating(x)}
    texts = set(filter(is_text, plain))
    if texts and plain <= texts | numbers | {pa.bool_()}:
        return pa.large_string() if len(plain) > 1 else texts.pop()
    if numbers:
        plain.discard(pa.bool_())
    try:
        common = reduce(_unified, sorted(plain, key=str))
    except pa.ArrowException:
        return None
    # An id such as 2^60 + 1 fits no float, and 2^63 no int64. Text holds both.
    limit = 2**53 if pa.types.is_floating(common) else 2**63
    wide = (numbers - {common}) & {pa.int64(), pa.uint64()}
    return pa.large_string() if any(largest(dtype) >= limit for dtype in wide) else common


def _common_time(types: set[pa.DataType], largest: _Largest) -> pa.DataType | None:
    zones = {getattr(dtype, "tz", None) for dtype in types}
    if None in zones and len(zones) > 1:
        return None
    stamps = list(filter(pa.types.is_timestamp, types))
    if not stamps:
        return pa.date32()
    unit = min((dtype.unit for dtype in stamps), key=NANOSECONDS.__getitem__)
    if unit == "ns" and any(largest(x) * NANOSECONDS[x.unit] >= 2**63 for x in stamps):
        unit = "us"  # nanoseconds end in the year 2262
    return pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")


def _largest(files: Sequence[TableFile], name: str, dtype: pa.DataType) -> float:
    largest = 0.0
    for file in files:
        stored = find_column(file.schema, name)
        if stored is None or plain_type(file.schema.field(stored).type) != dtype:
            continue
        schema = pa.schema([(stored, dtype)])
        for batch in (batch for split in file.splits(file.rows) for batch in split.read(schema)):
            numbers = batch[0].cast(pa.int64()) if pa.types.is_timestamp(dtype) else batch[0]
            largest = max(largest, pc.max(pc.abs(numbers.cast("float64", safe=False))).as_py() or 0)
    return largest


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("both", _nullable(dtype))]) for dtype in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _nullable(dtype: pa.DataType) -> pa.DataType:
    """Makes a struct's fields nullable, since one that was added is missing in earlier files."""
    dtype = map_children(dtype, _nullable)
    return pa.struct(x.with_nullable(True) for x in dtype) if pa.types.is_struct(dtype) else dtype


def _partition_type(key: str, values: set[str]) -> pa.DataType:
    """The type of a Hive partition, from its folders' names. "007" and "1.10" stay text."""
    if all(map(_PLAIN_INTEGER.fullmatch, values)):
        return pa.int64()
    if values <= {"true", "false"} or values <= {"True", "False"}:
        return pa.bool_()
    if not all(map(_PLAIN_FLOAT.fullmatch, values)):
        return pa.string()
    numbers = pa.array(values).cast(pa.float64())
    # Two folders must not become one value, and 1.5 is an id only as text.
    has_fractions = pc.not_equal(pc.floor(numbers), numbers).true_count > 0
    if len(numbers.unique()) < len(values) or (has_fractions and key.lower().endswith("id")):
        return pa.string()
    return pa.float64()
