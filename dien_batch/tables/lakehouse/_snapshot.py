"""One version of a table, as its log describes it. The files are then read like any others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.tables.columns._types import is_list, map_children

FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a snapshot."""

    location: Location
    constants: dict[str, pa.Scalar]
    """The values of columns that the file may lack, such as its partition."""
    deleted: np.ndarray | None
    """The numbers of its rows that are no longer in the table."""


@dataclass(frozen=True)
class Snapshot:
    """All that is needed to read one version, without the library that found it."""

    format: Literal["delta", "iceberg"]
    version: int | None
    """Delta's version, or the id of Iceberg's snapshot if there is one."""
    path: str
    """A path that opens this version, whatever is committed later."""
    root: Location
    columns: pa.Schema
    """The table's schema, with the log's field ids and stored names as metadata."""
    files: list[DataFile]
    is_same: Callable[[pa.Field, pa.Field], bool]
    """Whether a field of the table is a field of a file. Names alone do not tell, after renames."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """The error message of each column that cannot be read."""
    with_defaults: frozenset[str] = frozenset()
    """The ids of the fields that have a default value for the files that lack them."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(_bare(pa.struct(self.columns)))

    def stored(self, columns: Iterable[pa.Field], own: Iterable[pa.Field]) -> dict[str, pa.Field]:
        """Maps the name of each of the table's `columns` to its field among a file's `own`."""
        return {x.name: found for x in columns for found in own if self.is_same(x, found)}

    def is_castable(self, dtype: pa.DataType, own: pa.DataType) -> bool:
        """Whether Arrow casts `own` correctly: it matches fields by name, and fills in nulls."""
        if pa.types.is_map(dtype) and pa.types.is_map(own):
            inner = [(dtype.key_type, own.key_type), (dtype.item_type, own.item_type)]
        elif is_list(dtype) and is_list(own):
            inner = [(dtype.value_type, own.value_type)]
        elif pa.types.is_struct(dtype) and pa.types.is_struct(own):
            stored = self.stored(dtype, own)
            lacking = {metadata_of(x, FIELD_ID) for x in dtype if x.name not in stored}
            by_name = {x.name: x for x in own if x.name in dtype.names}
            if stored != by_name or lacking & self.with_defaults:
                return False
            inner = [(dtype.field(name).type, found.type) for name, found in stored.items()]
        else:
            inner = []
        return all(self.is_castable(*types) for types in inner)


def metadata_of(column: pa.Field, key: bytes) -> str:
    return (column.metadata or {}).get(key, b"").decode()


def require_extra(extra: str, library: str, what: str) -> None:
    if find_spec(library) is None:
        raise DienError(f"{what} needs {library}. Install dien-batch with its `{extra}` extra.")


def _bare(dtype: pa.DataType) -> pa.DataType:
    """Drops the log's metadata, and makes fields nullable, since older files may lack them."""
    dtype = map_children(dtype, _bare)
    if pa.types.is_struct(dtype):
        return pa.struct((child.name, child.type) for child in dtype)
    return pa.large_list(dtype.value_type) if is_list(dtype) else dtype
