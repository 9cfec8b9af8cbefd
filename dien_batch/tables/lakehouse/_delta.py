"""Delta tables, through `deltalake`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.lakehouse._snapshot import FIELD_ID, DataFile, Snapshot, mark, require_extra

if TYPE_CHECKING:
    from deltalake import DeltaTable

DELTA_LOG = "_delta_log"
_VERSION = re.compile(r"(.+)@v([0-9]{1,18})")
# Any other may change what the files mean.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}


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
        mapping = table.metadata().configuration.get("delta.columnMapping.mode")
        return Snapshot(
            "delta",
            table.version(),
            f"{root}@v{table.version()}",
            root,
            pa.schema(table.schema().to_arrow()),
            _files(table),
            partial(_is_same, mapping),
        )


@contextmanager
def using_delta(root: Location) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the URI and storage options of a table, and puts its name on the library's errors."""
    require_extra("delta", "deltalake", f"The Delta table {root}")
    if root.origin.startswith("gs://") and os.environ.get("STORAGE_EMULATOR_HOST"):
        raise DienError(
            f"For the Delta table {root}, deltalake would go to Cloud Storage itself, and not to "
            "STORAGE_EMULATOR_HOST. Unset that, or keep the table elsewhere."
        )
    # Arrow, which reads the same store, takes such an endpoint without being asked twice.
    is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    options = {"allow_http": "true"} if is_plain and root.origin.startswith("s3://") else {}
    try:
        yield quote(str(root), safe=":/") if root.origin else root.path, options
    except DienError:
        raise
    except Exception as error:  # some of the library's errors have no class of their own
        cause = str(error).partition("\n")[0]
        raise DienError(
            f"Cannot use the Delta table {root}: {cause}. Check its {DELTA_LOG}, and your rights."
        ) from error


def _files(table: "DeltaTable") -> list[DataFile]:
    def location(uri: str) -> Location:
        is_absolute = re.match(r"\w+:/", uri)
        return Location.parse(unquote(uri if is_absolute else f"{table.table_uri}/{uri}"))

    deleted = {
        location(uri.as_py()): pc.indices_nonzero(pc.invert(kept.values)).to_numpy()
        for batch in map(pa.record_batch, table.deletion_vectors())
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }
    added, files = pa.table(table.get_add_actions()), []
    for number in range(len(added)):
        row = {name: added[name][number] for name in added.column_names}
        file = location(row["path"].as_py())
        has_vector = "deletion_vector" in row and row["deletion_vector"].is_valid
        partition = dict(row.get("partition", {}))
        files.append(DataFile(file, partition, deleted[file] if has_vector else None))
    return files


def _is_same(mapping: str | None, column: pa.Field, stored: pa.Field) -> bool:
    if mapping == "id":
        return mark(column, b"delta.columnMapping.id") == mark(stored, FIELD_ID)
    name = mark(column, b"delta.columnMapping.physicalName") if mapping == "name" else None
    return (name or column.name).casefold() == stored.name.casefold()
