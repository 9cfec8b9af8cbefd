"""The items that may be listed today."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.tables import (
    UNKNOWN,
    Indices,
    Mask,
    Vocabulary,
    canonical_ids,
    example_ids,
    find_column,
    number_values,
    require_column,
)

_ROLE = "available"
_ADD_THEM = (
    "Train again to add them. For a model with item features, `dien-batch export --items` does too."
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Available:
    """The table given as `--available`, with those of its columns that `--max-per` names."""

    items: Vocabulary
    id_type: pa.DataType
    values: dict[str, Indices]
    """For each such column, [items.size]: a number for each item's value, or UNKNOWN."""

    @staticmethod
    def needed(schema: pa.Schema, columns: Columns, capped: Iterable[str]) -> list[str]:
        key = require_column(schema, columns.item_id, "item_id", _ROLE)
        return [key, *filter(None, (find_column(schema, name) for name in capped))]

    @classmethod
    def read(cls, table: pa.Table, columns: Columns, capped: Iterable[str]) -> "Available":
        key = require_column(table.schema, columns.item_id, "item_id", _ROLE)
        items, owners = Vocabulary.encoding(canonical_ids(table[key], key))
        if len(items.ids) == 0:
            raise DienError(f"The {_ROLE} table has no item. Check what wrote it.")
        values = {}
        for name in capped:
            if column := find_column(table.schema, name):
                numbers = np.where(owners == UNKNOWN, UNKNOWN, number_values(table[column], column))
                values[name] = np.full(items.size, UNKNOWN)
                values[name][owners] = numbers
                if len(conflicts := owners[values[name][owners] != numbers]):
                    item = example_ids(items.decode(conflicts[:1]))
                    raise DienError(
                        f"The {_ROLE} table has several rows for {item} that differ in "
                        f"{column!r}. Keep one row for each item."
                    )
        return cls(items, table[key].type, values)

    def where(self, kept: Mask) -> "Available":
        """`kept` is [items.size]."""
        rows = np.append(UNKNOWN, np.flatnonzero(kept[1:]) + 1)
        values = {name: numbers[rows] for name, numbers in self.values.items()}
        return replace(self, items=Vocabulary(self.items.decode(rows[1:])), values=values)

    def check_against(self, catalog: Vocabulary) -> None:
        """For lists that are made from the model's catalog, which hold only items that it knows."""
        known, total = np.count_nonzero(catalog.encode(self.items.ids)), len(self.items.ids)
        if known == 0:
            raise DienError(
                f"The model knows none of the {total:,} available items (those: "
                f"{example_ids(self.items.ids)}; the model's: {example_ids(catalog.ids)}). Check "
                f"that their ids are spelled as in training. {_ADD_THEM}"
            )
        if known < total:
            _log.warning(
                f"The model does not know {total - known:,} of the {total:,} available items, so "
                f"it cannot rank them. {_ADD_THEM}"
            )
