"""Reads the metadata of an Iceberg table, through `pyiceberg`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.tables.lakehouse._snapshot import (
    FIELD_ID,
    DataFile,
    Snapshot,
    metadata_of,
    require_extra,
)

if TYPE_CHECKING:
    from pyiceberg.table import StaticTable

_SCHEME = "iceberg://"
# Numbered as v12 or as 00012-UUID. A commit that is under way may have only a UUID.
_METADATA = re.compile(r"(?:v?([0-9]+)(?:-[0-9a-f-]{36}|\.gz)*|.*)\.metadata\.json(\.gz)?")
_COMPACT = "Compact the table into plain Parquet files, as rewrite_data_files does."
_NAME_IT = f"Name it as {_SCHEME}CATALOG/NAMESPACE.TABLE, or give its current metadata file."


def table_location(name: PathLike) -> Location:
    """Parses any table's path. iceberg://CATALOG/NAMESPACE.TABLE gives its metadata file."""
    if not (isinstance(name, str) and name.startswith(_SCHEME)):
        return Location.parse(name)
    catalog, _, table = name.removeprefix(_SCHEME).partition("/")
    fix = f"Check that it is {_SCHEME}CATALOG/NAMESPACE.TABLE, with a catalog of .pyiceberg.yaml."
    with _using_iceberg(name, fix):
        from pyiceberg.catalog import load_catalog

        return Location.parse(load_catalog(catalog).load_table(table).metadata_location)


def iceberg_snapshot(location: Location) -> Snapshot | None:
    """The snapshot of a metadata file, or the latest in a table's folder. None for other paths."""
    file = location if _METADATA.fullmatch(location.name) else _latest(location)
    if file is None:
        return None
    with _using_iceberg(location, "Check its metadata, and your rights."):
        from pyiceberg.io.pyarrow import schema_to_pyarrow
        from pyiceberg.schema import index_by_id

        table = _open(file)
        root = Location.parse(table.location())
        if file != location and not root.is_within(location):
            raise DienError(
                f"The Iceberg table {location} was copied or moved, and its metadata still names "
                f"the files in {root}. Give that folder, or rewrite the table's paths."
            )
        columns = schema_to_pyarrow(table.schema())
        # Imported files have no field ids. The table's name mapping gives their columns' names.
        names, mapped = defaultdict(list), list(table.name_mapping() or ())
        for field in mapped:
            names[str(field.field_id)] = field.names
            mapped += field.fields
        version, files = table.metadata.current_snapshot_id, list(_files(table, columns))
        fields = index_by_id(table.schema()).values()
        defaults = frozenset(str(x.field_id) for x in fields if x.initial_default is not None)
    is_same = partial(_is_same, names)
    return Snapshot("iceberg", version, str(file), root, columns, files, is_same, {}, defaults)


def require_no_data_file(parquet: pq.ParquetFile, file: Location) -> None:
    """Refuses a file that was written for an Iceberg table, whose metadata may lie anywhere.

    Iceberg's Java writer puts its schema in the footer. Its other writers only give each column a
    field id. So do the writers of Protobuf and Thrift, which add footer keys of their own, and so
    did Arrow before 2021.
    """
    keys = set(parquet.metadata.metadata or ())
    has_ids = all(metadata_of(field, FIELD_ID) for field in parquet.schema_arrow)
    writer = parquet.metadata.created_by or ""
    is_bare = keys <= {b"ARROW:schema"} and not writer.startswith("parquet-cpp version")
    if b"iceberg.schema" in keys or (has_ids and (is_bare or "trino" in writer)):
        raise DienError(
            f"{file} is a data file of an Iceberg table, and only the table knows which of its "
            f"rows were deleted. {_NAME_IT} If it is an export, drop its field ids, as reading "
            "and writing it with pandas does."
        )


@contextmanager
def _using_iceberg(table: object, fix: str) -> Iterator[None]:
    require_extra("iceberg", "pyiceberg", f"The Iceberg table {table}")
    try:
        yield
    except DienError:
        raise
    except Exception as error:  # the library's errors, and its catalogs', have no common class
        cause = str(error).partition("\n")[0]
        raise DienError(f"Cannot read the Iceberg table {table}: {cause}. {fix}") from error


def _latest(root: Location) -> Location | None:
    """The newest metadata file of a table's folder, if the folder leaves no doubt about it."""
    folder = root / "metadata"
    entries = [] if root.is_file() or folder.is_file() else folder.entries()
    files = [(int(m[1] or 0), x) for x in entries if (m := _METADATA.fullmatch(x.base_name))]
    if not files:
        return None
    *earlier, (number, latest) = sorted(files, key=lambda file: file[0])
    # A commit that failed, or a table that was dropped and made again, leaves such files.
    if any(other == number or info.mtime_ns > latest.mtime_ns for other, info in earlier):
        raise DienError(f"Only its catalog knows the Iceberg table {root}'s version. {_NAME_IT}")
    return root.at(latest.path)


def _open(file: Location) -> "StaticTable":
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
    from pyiceberg.table import StaticTable
    from pyiceberg.table.metadata import TableMetadataUtil

    class OurFileIO(PyArrowFileIO):
        """Opens the manifests with the credentials of the data, and not the table's properties."""

        def new_input(self, location: str) -> PyArrowFile:
            manifest = Location.parse(location)
            return PyArrowFile(location, manifest.path, manifest.filesystem)

    text = file.read_bytes()
    if text.startswith(b"\x1f\x8b"):
        text = pa.input_stream(pa.py_buffer(text), "gzip").read()
    metadata = TableMetadataUtil.parse_raw(text.decode())
    return StaticTable((file.name,), metadata, str(file), OurFileIO(), NoopCatalog("none"))


def _files(table: "StaticTable", columns: pa.Schema) -> Iterator[DataFile]:
    from pyiceberg.transforms import IdentityTransform

    fields, deleted_by = {x.field_id: x for x in table.schema().fields}, cache(_deleted_rows)
    defaults = {x.name: x.initial_default for x in fields.values() if x.initial_default is not None}
    try:
        tasks = table.scan().plan_files()
    except ValueError as error:  # the library's own message names the cause, equality deletes
        raise DienError(f"Cannot read {table.metadata_location}: {error}. {_COMPACT}") from error
    for task in tasks:
        for file in (task.file, *task.delete_files):
            if file.file_format.name != "PARQUET":
                raise DienError(
                    f"The Iceberg table {table.location()} has a {file.file_format.name} file, "
                    f"{file.file_path}. {_COMPACT}"
                )
        values = defaults | {
            fields[part.source_id].name: task.file.partition[place]
            for place, part in enumerate(table.specs()[task.file.spec_id].fields)
            if isinstance(part.transform, IdentityTransform) and part.source_id in fields
        }
        path = task.file.file_path
        deletes = (deleted_by(file.file_path) for file in task.delete_files)
        deleted = [rows[path] for rows in deletes if path in rows]
        yield DataFile(
            Location.parse(path),
            {name: _scalar(value, columns.field(name).type) for name, value in values.items()},
            np.unique(np.concatenate(deleted)) if deleted else None,
        )


def _scalar(value: object, dtype: pa.DataType) -> pa.Scalar:
    if dtype == pa.uuid():
        value = UUID(value) if isinstance(value, str) else value
        return pa.scalar(getattr(value, "bytes", value), dtype.storage_type)
    return pa.scalar(value, dtype)


def _deleted_rows(path: str) -> dict[str, np.ndarray]:
    """Reads a file of position deletes: the deleted row numbers of each data file."""
    file = Location.parse(path)
    with file.filesystem.open_input_file(file.path) as source:
        rows = pq.read_table(source, columns=["file_path", "pos"])
    paths, lists = rows.group_by("file_path").aggregate([("pos", "list")]).columns
    return {path.as_py(): own.values.to_numpy() for path, own in zip(paths, lists, strict=True)}


def _is_same(names: dict[str, list[str]], column: pa.Field, stored: pa.Field) -> bool:
    """`Snapshot.is_same`: by field id, or by the table's name mapping if the file has no ids."""
    wanted, found = metadata_of(column, FIELD_ID), metadata_of(stored, FIELD_ID)
    return wanted == found if found else stored.name in names[wanted]
