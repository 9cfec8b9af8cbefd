"""Checking that the job can replace the rows of an existing Delta table."""

import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables import DELTA_LOG, is_list, is_text

if TYPE_CHECKING:
    from deltalake import DeltaTable

# The job only adds and removes files, so it cannot honor these settings.
_OF_TABLE = re.compile(r"delta\.(appendOnly=true|columnMapping\.mode=(name|id)|constraints\.)")
_OF_COLUMN = re.compile(r"delta\.(invariants|generationExpression|identity)")
_FIX = "Change the table, or choose another --output."


def require_committable(table: "DeltaTable", folder: Location) -> None:
    metadata = table.metadata()
    settings = (f"{name}={value}" for name, value in metadata.configuration.items())
    demands = [f"the partition column {name!r}" for name in metadata.partition_columns]
    demands += filter(_OF_TABLE.match, settings)
    for field in table.schema().fields:
        demands += (f"{key} on {field.name!r}" for key in field.metadata if _OF_COLUMN.match(key))
    if demands:
        raise DienError(
            f"The Delta table {folder} has {demands[0]}, which dien-batch cannot honor. {_FIX}"
        )
    _try_commit(table, folder)


def in_target_types(given: pa.Schema, table: "DeltaTable", folder: Location) -> pa.Schema:
    """The job's columns, with the names, types and NOT NULLs of those that the table has."""
    target = {field.name.casefold(): field for field in pa.schema(table.schema().to_arrow())}
    fields = []
    for field in given:
        own = target.pop(field.name.casefold(), field)
        if not _holds(own.type, field.type):
            raise DienError(
                f"Column {own.name!r} is {own.type} in the Delta table {folder}, and the job "
                f"gives {field.type}. {_FIX}"
            )
        fields.append(own.remove_metadata())
    for own in target.values():
        if not own.nullable:
            raise DienError(
                f"Column {own.name!r} of the Delta table {folder} is NOT NULL, and the job has no "
                f"such column. {_FIX}"
            )
    return pa.schema(fields)


def _holds(target: pa.DataType, given: pa.DataType) -> bool:
    """Whether a cast from `given` to `target` is safe: it keeps each value or raises an error."""
    if is_list(target) and is_list(given):
        return _holds(target.value_type, given.value_type)
    if pa.types.is_struct(target) and pa.types.is_struct(given):
        return given.names == target.names and all(
            _holds(own.type, field.type) for own, field in zip(target, given, strict=True)
        )
    if pa.types.is_map(target) and pa.types.is_map(given):
        return _holds(target.key_type, given.key_type) and _holds(target.item_type, given.item_type)
    if pa.types.is_integer(given) or pa.types.is_decimal(given):
        return pa.types.is_integer(target) or pa.types.is_decimal(target) or is_text(target)
    return given == target or (given, target) == (pa.float32(), pa.float64())


def _try_commit(table: "DeltaTable", folder: Location) -> None:
    """Find out whether deltalake supports the table's features, by committing to an empty copy."""
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    own = table.protocol()
    protocol = {
        "minReaderVersion": own.min_reader_version,
        "minWriterVersion": own.min_writer_version,
        "readerFeatures": own.reader_features,
        "writerFeatures": own.writer_features,
    }
    metadata = {
        "id": table.metadata().id,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": table.schema().to_json(),
        "partitionColumns": [],
        "configuration": {},
    }
    with tempfile.TemporaryDirectory(prefix="dien-batch-") as twin:
        (log := Path(twin, DELTA_LOG)).mkdir()
        actions = map(json.dumps, [{"protocol": protocol}, {"metaData": metadata}])
        (log / f"{0:020d}.json").write_text("\n".join(actions))
        try:
            DeltaTable(twin).create_write_transaction([], "overwrite", table.schema())
        except DeltaError as error:
            features = ", ".join(sorted(own.writer_features or ())) or "none"
            raise DienError(
                f"deltalake cannot write to the table {folder}, whose writer features are "
                f"{features}: {error}. Make the table without that feature (Databricks turns "
                "rowTracking on unless delta.enableRowTracking is false), or give a new folder."
            ) from error
