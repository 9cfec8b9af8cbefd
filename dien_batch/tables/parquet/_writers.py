"""The marks which show that a folder's files are less than their table, or more."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product

from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location

_SUCCESS = "_SUCCESS"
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


def require_whole(
    table: str, root: Location, marks: list[fs.FileInfo], files: list[fs.FileInfo]
) -> None:
    """Refuse files that hold deleted rows, or that are only some of their table's.

    Args:
        table: what messages call it.
        marks: all that lies in the table's folders, hidden or not.
    """
    marks = [*marks, *marks_above(root)]
    require_no_log(table, root, marks)
    finished = {posixpath.dirname(x.path): x.mtime_ns for x in marks if x.base_name == _SUCCESS}
    for mark in (mark for mark in marks if _STAGING.match(mark.base_name)):
        folder = posixpath.dirname(mark.path)
        # An append leaves the earlier _SUCCESS in place while it adds its parts.
        times = (file.mtime_ns for file in files if file.path.startswith(f"{folder}/"))
        if folder not in finished or max(times, default=0) > finished[folder] + _COPY_SECONDS * 1e9:
            raise DienError(
                f"{table} is unfinished: it has {root.at(mark.path)}, and no {_SUCCESS} for its "
                "parts. Wait for the job that writes it, or run that again. If the table is whole, "
                f"delete {mark.base_name}."
            )
    for file in files:
        if file.size == 0 and _PART.search(file.base_name):
            raise DienError(
                f"{table} is unfinished: {root.at(file.path)} is empty (0 bytes), which no Parquet "
                "file is. Write or copy the table again. If it is whole, delete that file."
            )


def require_no_log(table: str, root: Location, marks: Iterable[fs.FileInfo]) -> None:
    """Refuse files of which only a log can tell whether they still count."""
    for mark, (kind, log, fix) in product(marks, _LOGS):
        if found := log.search(mark.path):
            raise DienError(
                f"{table} takes files of {kind} table: see {root.at(mark.path)}. They also hold "
                f"deleted rows, so {fix.format(root.at(mark.path[: found.start()]))}."
            )


def is_hidden(name: str) -> bool:
    # As in Spark, a leading underscore hides a name unless it is a partition.
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def marks_above(root: Location) -> Iterator[fs.FileInfo]:
    """Those of a larger table that this folder is a part of. They are looked up, not listed."""
    in_partition = True
    while (folder := root.parent).path not in (root.path, "/") and not is_hidden(root.name):
        in_partition &= "=" in root.name
        names = ["_delta_log", ".hoodie", *(["_temporary", _SUCCESS] if in_partition else [])]
        with suppress(OSError):  # one may have the right to a folder, and not to those above it
            infos = ((folder / name).info() for name in names)
            yield from (info for info in infos if info.type != fs.FileType.NotFound)
            if root.name == "data":
                yield from (folder / "metadata").entries()
        root = folder
