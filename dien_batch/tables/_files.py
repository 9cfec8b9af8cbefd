"""Which files a path, a folder or a glob means, and what their Hive folders say."""

import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pyarrow import fs

from dien_batch._errors import DienError
from dien_batch._storage import Location

_WILDCARD = re.compile(r"[*?[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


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
    folders = path.removeprefix(root.path).split("/")[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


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
