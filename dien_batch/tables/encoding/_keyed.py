"""The item table and the user table, whose rows are looked up by id."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.tables.columns._ids import canonical_ids
from dien_batch.tables.columns._schemas import feature_column, require_column
from dien_batch.tables.columns._types import plain_type
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Vocabulary
from dien_batch.tables.encoding._fields import Field
from dien_batch.tables.parquet._memory import Table


@dataclass(frozen=True)
class KeyedTable:
    """The item table or the user table: features by id."""

    role: str
    ids: pa.Array
    """[rows]: canonical ids."""
    rows: pa.Table
    id_type: pa.DataType | None = None
    """The type in which the user gave the ids."""

    @classmethod
    def read(cls, table: pa.Table, columns: Columns, key: str, role: str) -> "KeyedTable":
        name = require_column(table.schema, getattr(columns, key), key, role)
        ids = canonical_ids(table[name], name)
        return cls(role, ids, table.drop_columns([name]), plain_type(table[name].type))

    @classmethod
    def of_items(cls, source: Table, columns: Columns, fields: Sequence[Field]) -> "KeyedTable":
        """Reads only the id and the columns of a model's `fields` from an item table."""
        features = [field.spec.name for field in fields if field.spec.kind != "id"]
        names = [require_column(source.schema, columns.item_id, "item_id", source.role)]
        names += [feature_column(source.schema, name, source.role) for name in features]
        return cls.read(source.select(names).read(), columns, "item_id", source.role)

    def encode(self, field: Field, wanted: Vocabulary) -> Indices:
        """[wanted.size, slots]: the field of each wanted id; unknown for those without a row."""
        return self.by_id(field.spec.name, field.encode(self._column(field)), wanted)

    def vectors(self, field: Field, wanted: Vocabulary) -> np.ndarray:
        """[wanted.size, width]: each wanted id's pretrained vector; zeros for those without."""
        return self.by_id(field.spec.name, field.vectors(self._column(field)), wanted)

    def _column(self, field: Field) -> pa.ChunkedArray:
        return self.rows[feature_column(self.rows.schema, field.spec.name, self.role)]

    def by_id(self, column: str, codes: np.ndarray, wanted: Vocabulary) -> np.ndarray:
        """[wanted.size, slots]: a column's `codes` [rows, slots], in the order of `wanted`."""
        owners = wanted.encode(self.ids)
        by_id = np.full((wanted.size, codes.shape[1]), UNKNOWN, codes.dtype)
        by_id[owners] = codes
        conflicts = np.flatnonzero((by_id[owners] != codes).any(axis=1) & (owners != UNKNOWN))
        if len(conflicts):
            example = self.ids[conflicts[0]].as_py().decode(errors="replace")
            raise DienError(
                f"The {self.role} table has several rows for {example!r} that differ in "
                f"{column!r}. Keep one row for each id."
            )
        by_id[UNKNOWN] = UNKNOWN
        return by_id


def encode_keyed(
    fields: Sequence[Field], table: KeyedTable | None, wanted: Vocabulary
) -> list[Indices]:
    """For each field, [wanted.size, slots]. An id field needs no table."""
    return [
        table.encode(field, wanted)
        if table and field.spec.kind != "id"
        else wanted.translation_to(field.values)[:, None]
        for field in fields
    ]


def encode_profiles(
    fields: Sequence[Field], table: KeyedTable | None, users: Vocabulary
) -> Indices:
    """[users.size, slots of all fields]: the input `profile` of each user."""
    needed = [field.spec.name for field in fields if field.spec.kind != "id"]
    if needed and table is None:
        raise DienError(f"The model uses the profile features {', '.join(needed)}. Give --users.")
    slots = (
        np.pad(codes, [(0, 0), (0, field.spec.slots)])[:, : field.spec.slots]
        for field, codes in zip(fields, encode_keyed(fields, table, users), strict=True)
    )
    return np.hstack([np.empty((users.size, 0), np.int64), *slots])
