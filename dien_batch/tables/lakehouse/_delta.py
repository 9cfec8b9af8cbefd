"""Reads the log of a Delta table, through `deltalake`."""

import base64
import os
import re
import string
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.lakehouse._snapshot import (
    FIELD_ID,
    DataFile,
    Snapshot,
    metadata_of,
    require_extra,
)

if TYPE_CHECKING:
    from deltalake import DeltaTable

DELTA_LOG = "_delta_log"
_VERSION = re.compile(r"(.+)@v([0-9]{1,18})")
_ZONE = re.compile(r":[0-9.]+ ?(Z|[-+][0-9:]+)$")
_COLORS, _SHOWN_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|↳"), 500
_LOCAL_TIME = pa.timestamp("us")
_MISREAD_IN_PATH = re.compile(r"%[0-9a-fA-F]{2}|\\")
# Any other reader feature may change what the files mean, so it is refused.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_MAGIC = (1681511377).to_bytes(4, "little")  # starts each deletion vector
_UUID_CHARACTERS = 20
# Z85 is Python's base 85 in another alphabet.
_FROM_Z85 = str.maketrans(
    f"{string.digits}{string.ascii_letters}.-:+=^!/*?&<>()[]{{}}@%$#",
    f"{string.digits}{string.ascii_letters.swapcase()}!#$%&()*+-;<=>?@^_`{{|}}~",
)


def delta_snapshot(location: Location) -> Snapshot | None:
    """The latest version of a table's folder, or that of FOLDER@v12. None for any other path."""
    root, version = location, None
    if (match := _VERSION.fullmatch(location.path)) and not location.exists():
        root, version = location.at(match[1]), int(match[2])
    if root.is_file() or not (root / DELTA_LOG).exists():
        return None
    with using_delta(root) as (uri, options):
        from deltalake import DeltaTable

        table = DeltaTable(uri, version, options)
        if unknown := sorted({*(table.protocol().reader_features or ())} - _READER_FEATURES):
            raise DienError(
                f"The Delta table {root} uses the feature {unknown[0]}, which dien-batch cannot "
                "read. Give a copy of the table without it."
            )
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        columns, conflicts = _columns(table, root)
        is_same = partial(_is_same, mapping, table.metadata().partition_columns)
        version, files = table.version(), _files(table, root, columns)
    return Snapshot(
        "delta", version, f"{root}@v{version}", root, columns, files, is_same, conflicts
    )


@contextmanager
def using_delta(root: Location) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives a table's URI and storage options, and adds its name to the library's errors."""
    require_extra("delta", "deltalake", f"The Delta table {root}")
    if root.origin.startswith("gs://") and os.environ.get("STORAGE_EMULATOR_HOST"):
        raise DienError(
            f"For the Delta table {root}, deltalake would go to Cloud Storage itself, and not to "
            "STORAGE_EMULATOR_HOST. Unset that, or keep the table elsewhere."
        )
    if found := _MISREAD_IN_PATH.search(root.path):
        raise DienError(
            f"deltalake would take the {found[0]!r} in {root} for another character, and use "
            "another folder. Keep the table under a path without it."
        )
    options = {}
    if root.origin.startswith("s3://"):
        # Arrow reads the same store. It looks up the bucket's region and allows HTTP, so do both.
        options["aws_region"] = root.filesystem.region
        if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            options["allow_http"] = "true"
    try:
        yield quote(str(root), safe=":/") if root.origin else root.path, options
    except DienError:
        raise
    except Exception as error:  # some of the library's errors have no class of their own
        cause = " ".join(_COLORS.sub("", str(error)).split())[:_SHOWN_CHARACTERS]
        raise DienError(
            f"Cannot use the Delta table {root}: {cause}. Check its {DELTA_LOG}, your rights "
            "and the free space."
        ) from error


def _columns(table: "DeltaTable", root: Location) -> tuple[pa.Schema, dict[str, str]]:
    """The table's schema, and the error message of each column that cannot be read.

    A partition's time without an offset is in its writer's zone, which the log does not hold. The
    library takes it for UTC. Here it stays a time without a zone, to which --time-zone applies.
    """
    columns, conflicts = pa.schema(table.schema().to_arrow()), {}
    for name in table.metadata().partition_columns:
        if getattr((field := columns.field(name)).type, "tz", None):
            texts = filter(None, (partition[name] for partition in table.partitions()))
            has_zone = {bool(_ZONE.search(text)) for text in texts}
            if has_zone == {False}:
                columns = columns.set(columns.names.index(name), field.with_type(_LOCAL_TIME))
            elif len(has_zone) > 1:
                conflicts[name] = (
                    f"Some partitions {name!r} of the Delta table {root} have a zone, and some "
                    "are in their writer's, which is unknown. Rewrite the table with one writer."
                )
    return columns, conflicts


def _files(table: "DeltaTable", root: Location, columns: pa.Schema) -> list[DataFile]:
    added, files = pa.table(table.get_add_actions()), []
    for number in range(len(added)):
        row = {name: added[name][number] for name in added.column_names}
        vector = row["deletion_vector"].as_py() if "deletion_vector" in row else None
        partition = dict(row.get("partition", {}))
        constants = {name: x.cast(columns.field(name).type) for name, x in partition.items()}
        deleted = _deleted_rows(vector, root) if vector else None
        files.append(DataFile(_locate(root, row["path"].as_py()), constants, deleted))
    return files


def _locate(root: Location, uri: str) -> Location:
    """Resolves a path of the log."""
    if re.match(r"\w+:/", uri):
        return Location.parse(unquote(uri))
    if uri.startswith("/"):  # from the top of the disk, or of the bucket
        return Location.parse(root.origin + unquote(uri))
    return root / unquote(uri)


def _is_same(mapping: str, partitions: list[str], column: pa.Field, stored: pa.Field) -> bool:
    """`Snapshot.is_same`, by the table's mode of column mapping."""
    if column.name in partitions and column.type == _LOCAL_TIME:
        return False  # a file that also stores it has it in UTC
    if mapping == "id":
        return metadata_of(column, b"delta.columnMapping.id") == metadata_of(stored, FIELD_ID)
    name = metadata_of(column, b"delta.columnMapping.physicalName") if mapping == "name" else None
    return (name or column.name).casefold() == stored.name.casefold()


def _deleted_rows(vector: dict[str, Any], root: Location) -> np.ndarray:
    """The row numbers in a file's `deletionVector`, as the Delta protocol encodes them.

    `deltalake` has a reader for these, but it refuses tables that also have type widening.
    """
    from pyroaring import BitMap64

    kind, text, size = vector["storageType"], vector["pathOrInlineDv"], vector["sizeInBytes"]
    if kind == "i":
        data, is_whole = _from_z85(text)[:size], True
    else:
        file = _locate(root, text) if kind == "p" else _relative_file(root, text)
        with file.filesystem.open_input_file(file.path) as stream:
            stored = stream.read_at(size + 8, vector["offset"] or 1)  # a size, the data and a CRC
        data = stored[4:-4]
        is_whole = zlib.crc32(data).to_bytes(4, "big") == stored[-4:]
    if is_whole and data.startswith(_MAGIC):
        rows = np.array(BitMap64.deserialize(data[len(_MAGIC) :]).to_array(), np.int64)
        if len(rows) == vector["cardinality"]:
            return rows
    raise DienError(
        f"A deletion vector of the Delta table {root} is damaged, or in an unknown format. "
        "Restore it, or give a copy of the table."
    )


def _relative_file(root: Location, text: str) -> Location:
    prefix, name = text[:-_UUID_CHARACTERS], uuid.UUID(bytes=_from_z85(text[-_UUID_CHARACTERS:]))
    return root / prefix / f"deletion_vector_{name}.bin"


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_FROM_Z85))
