"""The items that a model knows, and the categorical fields that describe each of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError, did_you_mean
from dien_batch.tables._ids import canonical_ids
from dien_batch.tables._parquet import ParquetTable
from dien_batch.tables._schemas import find_column, plain_column, require_column
from dien_batch.tables._vocabulary import UNKNOWN, Indices, Vocabulary

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_CHOOSE = 'List the columns to use in a --config file, under [features], as item = ["a", "b"].'


@dataclass(frozen=True)
class ItemTable:
    """Canonical ids and feature values, one row per row of the user's table."""

    ids: pa.Array
    features: dict[str, pa.Array]

    @classmethod
    def read(cls, source: ParquetTable, id_name: str, wanted: Sequence[str] | None) -> "ItemTable":
        id_name = require_column(source.schema, id_name, "item_id", source.role)
        others = [name for name in source.schema.names if name != id_name]
        if wanted is None:
            # Sorted, so that the order of columns in a file does not change the model.
            names = sorted((n for n in others if not _UNNAMED_INDEX.fullmatch(n)), key=str.casefold)
        else:
            names = [_find_feature(source.schema, name) for name in wanted]
        table = source.select([id_name, *names]).read()
        ids = canonical_ids(table[id_name], id_name)
        features = {name: _categories(table[name], name).filter(ids.is_valid()) for name in names}
        return cls(ids.drop_null(), features)


@dataclass(frozen=True)
class Catalog:
    items: Vocabulary
    """Every item that has a vector."""
    fields: list[Vocabulary]
    """The values that training saw: of the item id first, then of each feature."""
    features: list[str]
    codes: Indices
    """[items.size, fields]: each item's index in each field. The unknown item's are unknown."""

    @classmethod
    def build(cls, trained: Vocabulary, table: ItemTable | None) -> "Catalog":
        """Describe the `trained` items and those of the table.

        A value that no trained item has would keep its random vector, so it counts as unknown.
        An item without events is then known by its features alone.
        """
        if table is None:
            return cls(trained, [trained], [], np.arange(trained.size)[:, None])
        is_trained = trained.encode(table.ids) != UNKNOWN
        if not is_trained.any():
            raise DienError(
                "No item of the events table is in the items table. "
                "Check that both are the right tables, and that they spell ids alike."
            )
        items = Vocabulary.of(trained.ids, table.ids)
        rows = items.encode(table.ids)
        fields, codes = [trained], [items.translation_to(trained)]
        for name, values in table.features.items():
            fields.append(Vocabulary.of(values.filter(is_trained)))
            row_codes = fields[-1].encode(values)
            codes.append(np.full(items.size, UNKNOWN))
            codes[-1][rows] = row_codes
            conflicts = np.flatnonzero(codes[-1][rows] != row_codes)
            if len(conflicts):
                item = table.ids[conflicts[0]].as_py().decode(errors="replace")
                raise DienError(
                    f"Item {item!r} has several rows in the items table that differ in {name!r}. "
                    "Keep one row per item."
                )
        return cls(items, fields, list(table.features), np.stack(codes, axis=1))


def _find_feature(schema: pa.Schema, name: str) -> str:
    found = find_column(schema, name)
    if found is None:
        hint = did_you_mean(name, schema.names)
        raise DienError(f"The items table has no feature {name!r}.{hint} {_CHOOSE}")
    return found


def _categories(column: pa.ChunkedArray, name: str) -> pa.Array:
    column = plain_column(column)
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.string())
    refusal = DienError(
        f"Column {name!r} of the items table holds {column.type}, but item features must be "
        f"categories: text, whole numbers or booleans. {_CHOOSE}"
    )
    try:
        values = canonical_ids(column, name)
    except DienError:
        raise refusal from None
    # pandas turns integers into floats when some are missing; true fractions are not categories.
    missing = pc.sum(column.is_null(nan_is_null=True), min_count=0).as_py()
    fractional = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    if fractional and values.null_count > missing:
        raise refusal
    return values
