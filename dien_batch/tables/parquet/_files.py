"""Which files a path, a folder or a glob means, and what their Hive folders say.

Arrow's own discovery has no globs, skips partitions whose key starts with `_`, and would read a
Delta table's deleted rows, so only the partitions are left to it.
"""

import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location

_WILDCARD = re.compile(r"[*?[]")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLAIN_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]{0,19}[1-9])?([eE]-[0-9]+)?|NaN|nan")


def find_files(location: Location, role: str) -> tuple[Location, list[fs.FileInfo]]:
    """The folder that the table starts in, and its data files in path order."""
    if location.is_file():
        return location.parent, [location.info()]

    # A name that exists is taken as it is, even if it looks like a glob.
    root, pattern = location, list[str]()
    while _WILDCARD.search(root.path) and not root.exists():
        root, pattern = root.parent, [root.name, *pattern]
    if not root.exists():
        raise DienError(f"The {role} table {location} does not exist. Check the path.")

    files = []
    for entry in root.entries(recursive=True):
        parts = entry.path.removeprefix(root.path).strip("/").split("/")
        if not _matches(parts, pattern):
            continue
        if entry.base_name == "_delta_log":
            raise DienError(
                f"The {role} table {location} is a Delta table, whose folder also holds deleted "
                "rows. Export it as plain Parquet first."
            )
        if entry.is_file and entry.size and not any(map(_is_hidden, parts)):
            files.append(entry)
    if not files:
        raise DienError(f"The {role} table {location} has no data files. Check the path.")
    return root, files


def hive_partition(root: Location, path: str) -> dict[str, str | None]:
    """The `key=value` folders between a table's root and one of its files."""
    below = path.removeprefix(root.path)
    keys = [unquote(name.partition("=")[0]) for name in below.split("/")[:-1] if "=" in name]
    # As text: left to infer types, Arrow would read the id "007" as the number 7.
    partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    try:
        return ds.get_partition_keys(partitioning.parse(below))
    except pa.ArrowInvalid as error:
        raise DienError(f"Cannot read the folders of {path}: {error}. Rename them.") from error


def _is_hidden(name: str) -> bool:
    # As in Spark, a leading underscore hides a name unless it is a partition.
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether a glob matches this path or one of the folders that hold it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def partition_type(key: str, values: set[str]) -> pa.DataType:
    """The type that writes these folder names. No number writes "007" or "1.10"."""
    if all(map(_PLAIN_INTEGER.fullmatch, values)):
        return pa.int64()
    if values <= {"true", "false"} or values <= {"True", "False"}:
        return pa.bool_()
    if not all(map(_PLAIN_FLOAT.fullmatch, values)):
        return pa.string()
    numbers = pa.array(values).cast(pa.float64())
    is_whole = pc.all(pc.equal(pc.floor(numbers), numbers)).as_py()
    # Two folders are never one value, and 1.5 is an id only as text.
    is_lossless = len(numbers.unique()) == len(values) and (
        is_whole or not key.lower().endswith("id")
    )
    return pa.float64() if is_lossless else pa.string()
