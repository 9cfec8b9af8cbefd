"""Converting JSON lines to Parquet, with a column for each leaf of the objects.

DuckDB reads the files twice: once to infer their structure, and once for the values. Its own
typed reader is not used, since that rewrites texts which look like times or UUIDs.
"""

import glob
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError, did_you_mean
from dien_batch.datasets._duckdb import database
from dien_batch.datasets._files import TextFiles, write_rows
from dien_batch.output import OutputFile

_OBJECTS = "read_json_objects($files, format = 'auto', hive_types_autocast = false)"
# For each object, a list of its values at the JSON pointers, and any partition columns.
_LEAVES = f"(SELECT json_extract(json, $pointers) AS found, * EXCLUDE (json) FROM {_OBJECTS})"
_GROUP_ROWS = 250_000
# These match JSON text with a whole number that may not fit a float, or an int64.
_PAST_FLOAT = r"(^|[:,\[])\s*-?([0-9]{16})"
_PAST_INT64 = r"(^|[:,\[])\s*-?(9[0-9]{18}|[0-9]{20})"
# The type to read for each type that DuckDB infers. It infers JSON for values of several types.
_TYPES = {"JSON": "VARCHAR", "NULL": "VARCHAR", "HUGEINT": "BIGINT", "UBIGINT": "BIGINT"}
_IF_PAST_FLOAT = {"DOUBLE": "VARCHAR"}
_IF_PAST_INT64 = {"HUGEINT": "VARCHAR", "UBIGINT": "UBIGINT"}
_Path = tuple[str, ...]
_Structure = Any
"""As DuckDB gives it: the name of a type, a list of one structure, or a dict of them."""
_log = logging.getLogger(__name__)


def convert_json(sources: Sequence[str], output: OutputFile, explode: str | None) -> None:
    """Each source is a file, a folder or a glob. With `explode`, a row is an entry of that list."""
    found = TextFiles.find(sources)
    output.check([found])
    files = [glob.escape(str(file)) for file in found.files]
    try:
        leaves = _infer_types(files, sources[0])
        lists = [".".join(path) for path, leaf in leaves.items() if isinstance(leaf, list)]
        if explode and explode not in lists:
            hint = did_you_mean(explode, lists)
            raise DienError(
                f"--explode names {explode!r}, which is not a list in these files.{hint}"
            )
        write_rows(_tables(files, leaves, explode), output)
        if lists and not explode:
            _log.info(f"To write a row per entry of a list, give --explode {' or '.join(lists)}.")
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].rpartition("Error: ")[2].rstrip(". ")
        raise DienError(
            f"Cannot read {sources[0]} as JSON: {cause}. Check that each file is whole, and in "
            "UTF-8."
        ) from error


def _infer_types(files: list[str], source: str) -> dict[_Path, _Structure]:
    """The type of each leaf, by its keys. A list is a leaf, whatever it holds."""
    facts = "json_group_structure(json), count(*), bool_or(regexp_matches(json, $wide))"
    parameters = {"files": files, "wide": _PAST_FLOAT}
    query = database().execute(f"SELECT {facts} FROM {_OBJECTS}", parameters)
    ((structure, count, has_long_numbers),) = query.fetchall()
    if not (count and isinstance(structure := json.loads(structure), dict) and structure):
        raise DienError(f"{source} does not hold one JSON object a line. Check the export.")
    _log.info(f"Read {count:,} objects of {len(files):,} file{'s' * (len(files) > 1)}.")
    leaves = dict(_leaves(structure, ()))
    if mixed := [".".join(path) for path, leaf in leaves.items() if leaf == "JSON"]:
        _log.warning(f"These hold values of several types, and stay text: {', '.join(mixed)}.")
    types = _exact_types(files, leaves) if has_long_numbers else [_TYPES] * len(leaves)
    return {path: _with_types(leaves[path], x) for path, x in zip(leaves, types, strict=True)}


def _leaves(structure: _Structure, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(structure, dict) and structure:
        for key, inner in structure.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, structure


def _exact_types(files: list[str], leaves: dict[_Path, _Structure]) -> list[dict[str, str]]:
    """For each leaf, a variant of `_TYPES` that loses no digit. This reads the files once more."""
    tests = (
        f"bool_or(regexp_matches(found[{n + 1}]::VARCHAR, ${pattern}))"
        for n in range(len(leaves))
        for pattern in ("float", "int")
    )
    values = _parameters(files, leaves) | {"float": _PAST_FLOAT, "int": _PAST_INT64}
    (found,) = database().execute(f"SELECT {', '.join(tests)} FROM {_LEAVES}", values).fetchall()
    return [
        _TYPES | (_IF_PAST_FLOAT if is_long else {}) | (_IF_PAST_INT64 if is_longer else {})
        for is_long, is_longer in zip(found[::2], found[1::2], strict=True)
    ]


def _parameters(files: list[str], paths: Iterable[_Path]) -> dict[str, object]:
    """The parameters of `_LEAVES`."""
    escaped = ([key.replace("~", "~0").replace("/", "~1") for key in path] for path in paths)
    return {"files": files, "pointers": ["/" + "/".join(path) for path in escaped]}


def _with_types(structure: _Structure, types: dict[str, str]) -> _Structure:
    if isinstance(structure, list):
        return [_with_types(structure[0], types)]
    if isinstance(structure, dict):
        if twice := [x for x, n in Counter(map(str.casefold, structure)).items() if n > 1]:
            raise DienError(f"A list's objects spell the key {twice[0]!r} in two ways. Rename one.")
        return {key: _with_types(inner, types) for key, inner in structure.items()} or "VARCHAR"
    return types.get(structure, structure)


def _tables(
    files: list[str], leaves: dict[_Path, _Structure], explode: str | None
) -> Iterator[pa.Table]:
    """Tables with a column for each leaf, named by its path, as in `properties.sku`."""
    values = _parameters(files, leaves)
    values |= {f"s{n}": json.dumps(leaf) for n, leaf in enumerate(leaves.values())}
    columns = ", ".join(f"json_transform(found[{n + 1}], $s{n})" for n in range(len(leaves)))
    query = f"SELECT {columns}, * EXCLUDE (found) FROM {_LEAVES}"
    for batch in database().sql(query, params=values).to_arrow_reader(_GROUP_ROWS):
        names = [*map(".".join, leaves), *batch.schema.names[len(leaves) :]]
        table = pa.table(batch.columns, names=names)
        yield _flattened(_exploded(table, explode) if explode else table)


def _exploded(table: pa.Table, name: str) -> pa.Table:
    lists = table[name]
    rows = table.drop_columns(name).take(pc.list_parent_indices(lists))
    return rows.append_column(name, pc.list_flatten(lists))


def _flattened(table: pa.Table) -> pa.Table:
    """A list of objects becomes a list for each of their keys, which is how histories are given."""
    columns: dict[str, pa.Array] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        for path, values in _columns(name, column.combine_chunks()):
            if columns.setdefault(path, values) is not values:
                raise DienError(f"Two values would both be the column {path!r}. Rename one.")
    return pa.table(columns)


def _columns(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            yield from _columns(f"{name}.{field.name}", inner)
    elif pa.types.is_list(values.type):
        for path, inner in _columns(name, values.values):
            yield path, pa.ListArray.from_arrays(values.offsets, inner, mask=values.is_null())
    else:
        yield name, values
