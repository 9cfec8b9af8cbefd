"""Which files a path, a folder or a glob means, and what their Hive folders say.

Arrow's own discovery has no globs, skips partitions whose key starts with `_`, and would read a
Delta table's deleted rows, so only the partitions are left to it.
"""

import re
from functools import cache
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.parquet._writers import is_hidden, marks_above, require_no_log, require_whole

_WILDCARD = re.compile(r"[*?[]")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLAIN_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]{0,19}[1-9])?([eE]-[0-9]+)?|NaN|nan")


def find_files(location: Location, role: str) -> tuple[Location, list[fs.FileInfo]]:
    """The folder that the table starts in, and its data files in path order."""
    table = f"The {role} table {location}"
    if location.is_file():
        require_no_log(table, location, marks_above(location))
        return location.parent, [location.info()]
    root, pattern = _split_glob(location)
    if not root.exists():
        raise DienError(f"{table} does not exist. Check the path.")
    entries = {
        tuple(entry.path.removeprefix(root.path).strip("/").split("/")): entry
        for entry in root.entries(recursive=True)
    }

    shown = {parts: entry for parts, entry in entries.items() if not any(map(is_hidden, parts))}
    files = [entry for parts, entry in shown.items() if entry.is_file and _matches(parts, pattern)]
    # A writer's marks count in each folder that the pattern leads through, or that it takes whole.
    folders = {(), *(parts for parts, entry in shown.items() if not entry.is_file)}
    folders = {parts for parts in folders if _matches(parts, pattern[: len(parts)])}
    marks = [
        entry
        for parts, entry in entries.items()
        if parts[:-1] in folders or (parts[-2:-1] == ("metadata",) and parts[:-2] in folders)
    ]
    require_whole(table, root, marks, files)
    if not (files := [file for file in files if file.size]):
        raise DienError(f"{table} has no data files. Check the path.")
    return root, files


def would_take(location: Location, place: Location) -> bool:
    """Whether a file or folder, which need not exist yet, lies in a path or matches a glob."""
    root, pattern = _split_glob(location)
    parts: tuple[str, ...] = ()
    while pattern and place.is_within(root) and not root.is_within(place):
        place, parts = place.parent, (place.name, *parts)
    return place.is_within(root) and not any(map(is_hidden, parts)) and _matches(parts, pattern)


def _split_glob(location: Location) -> tuple[Location, list[str]]:
    """A name that exists is taken as it is, even if it looks like a glob."""
    root, pattern = location, list[str]()
    while _WILDCARD.search(root.path) and not root.exists():
        root, pattern = root.parent, [root.name, *pattern]
    return root, pattern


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


def _matches(parts: tuple[str, ...], pattern: list[str]) -> bool:
    """Whether a glob matches this path or one of the folders that hold it."""
    return not pattern or bool(_translate("/".join(pattern)).match("/".join(parts) + "/"))


@cache
def _translate(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate  # here, since workers list no files and lack it

    try:
        return re.compile(glob_translate(f"{pattern}/**"))
    except ValueError as error:
        raise DienError(f"Cannot use the glob {pattern}. {error}.") from error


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
