"""Finds the files that a path, a folder or a glob means, and reads their Hive partitions.

Arrow's own discovery has no globs, skips partitions whose key starts with `_`, and would read a
Delta table's deleted rows, so only the partitions are left to it. A folder is refused if the
*markers* that its writer left show that it is unfinished, or that it holds deleted rows.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import product
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.parquet._scored import SUCCESS

_WILDCARD = re.compile(r"[*?[]")
_BY_ITS_FOLDER = "give the table's own folder, {}, and nothing in it or above it"
_LOGS = [
    ("a Delta", re.compile(r"/_delta_log$"), _BY_ITS_FOLDER),
    ("a Hudi", re.compile(r"/\.hoodie$"), "export {} as plain Parquet first"),
    ("an Iceberg", re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$"), _BY_ITS_FOLDER),
]
# Where Spark, Hive, Hadoop on S3, Beam and this package's job keep what they have not committed.
_STAGING = re.compile(r"_temporary$|\.spark-staging|\.hive-staging|__magic|beam-temp-|_unfinished$")
_PART = re.compile(r"^part-|\.(parquet|parq|pq)$|^[^=]*[0-9]{6}(_[0-9]+)?$", re.IGNORECASE)
_COPY_SECONDS = 60  # a copy of a finished table may get its _SUCCESS before its parts


def find_files(location: Location, role: str) -> tuple[Location, list[fs.FileInfo]]:
    """The folder that the table starts in, and its data files in path order."""
    table = f"The {role} table {location}"
    if location.is_file():
        _require_no_log(table, location, _markers_above(location))
        return location.parent, [location.info()]
    root, pattern = _split_glob(location)
    if not root.exists():
        raise DienError(f"{table} does not exist. Check the path.")
    entries = {
        tuple(entry.path.removeprefix(root.path).strip("/").split("/")): entry
        for entry in root.entries(recursive=True)
    }

    shown = {parts: entry for parts, entry in entries.items() if not any(map(_is_hidden, parts))}
    files = [entry for parts, entry in shown.items() if entry.is_file and _matches(parts, pattern)]
    # A writer's marker files count in each folder that the pattern passes through or matches.
    folders = {(), *(parts for parts, entry in shown.items() if not entry.is_file)}
    folders = {parts for parts in folders if _matches(parts, pattern[: len(parts)])}
    markers = [
        entry
        for parts, entry in entries.items()
        if parts[:-1] in folders or (parts[-2:-1] == ("metadata",) and parts[:-2] in folders)
    ]
    _require_whole(table, root, markers, files)
    if not (files := [file for file in files if file.size]):
        raise DienError(f"{table} has no data files. Check the path.")
    return root, files


def would_take(location: Location, place: Location) -> bool:
    """Whether a file or folder, which need not exist yet, lies in a path or matches a glob."""
    root, pattern = _split_glob(location)
    parts: tuple[str, ...] = ()
    while pattern and place.is_within(root) and not root.is_within(place):
        place, parts = place.parent, (place.name, *parts)
    return place.is_within(root) and not any(map(_is_hidden, parts)) and _matches(parts, pattern)


def _split_glob(location: Location) -> tuple[Location, list[str]]:
    """A folder, and the parts of the glob below it. A name that exists is never a glob."""
    root, pattern = location, list[str]()
    while _WILDCARD.search(root.path) and not root.exists():
        root, pattern = root.parent, [root.name, *pattern]
    if any("**" in part and part != "**" for part in pattern):
        raise DienError(f"Cannot use the glob {location}: '**' must be a whole part of the path.")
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
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _require_whole(
    table: str, root: Location, markers: list[fs.FileInfo], files: list[fs.FileInfo]
) -> None:
    """Refuses files that hold deleted rows, or that are only some of their table's.

    Args:
        table: what messages call the table.
        markers: every entry of the table's folders, hidden or not.
    """
    markers = [*markers, *_markers_above(root)]
    _require_no_log(table, root, markers)
    finished = {posixpath.dirname(x.path): x.mtime_ns for x in markers if x.base_name == SUCCESS}
    for marker in (marker for marker in markers if _STAGING.match(marker.base_name)):
        folder = posixpath.dirname(marker.path)
        # An append leaves the earlier _SUCCESS in place while it adds its parts.
        times = (file.mtime_ns for file in files if file.path.startswith(f"{folder}/"))
        if folder not in finished or max(times, default=0) > finished[folder] + _COPY_SECONDS * 1e9:
            raise DienError(
                f"{table} is unfinished: it has {root.at(marker.path)}, and no {SUCCESS} for its "
                "parts. Wait for the job that writes it, or run that again. If the table is whole, "
                f"delete {marker.base_name}."
            )
    for file in files:
        if file.size == 0 and _PART.search(file.base_name):
            raise DienError(
                f"{table} is unfinished: {root.at(file.path)} is empty (0 bytes), which no Parquet "
                "file is. Write or copy the table again. If it is whole, delete that file."
            )


def _require_no_log(table: str, root: Location, markers: Iterable[fs.FileInfo]) -> None:
    """Refuses the files of a Delta, Hudi or Iceberg table: only its log knows which rows count."""
    for marker, (kind, log, fix) in product(markers, _LOGS):
        if found := log.search(marker.path):
            raise DienError(
                f"{table} takes files of {kind} table: see {root.at(marker.path)}. They also hold "
                f"deleted rows, so {fix.format(root.at(marker.path[: found.start()]))}."
            )


def _is_hidden(name: str) -> bool:
    # As in Spark, a leading underscore hides a name unless it is a partition.
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _markers_above(root: Location) -> Iterator[fs.FileInfo]:
    """The marker files of any larger table that holds this folder. They are looked up by name."""
    in_partition = True
    while (folder := root.parent).path not in (root.path, "/") and not _is_hidden(root.name):
        in_partition &= "=" in root.name
        names = ["_delta_log", ".hoodie", *(["_temporary", SUCCESS] if in_partition else [])]
        with suppress(OSError):  # a user may be allowed to read a folder, but not those above it
            infos = ((folder / name).info() for name in names)
            yield from (info for info in infos if info.type != fs.FileType.NotFound)
            if root.name == "data":
                yield from (folder / "metadata").entries()
        root = folder
