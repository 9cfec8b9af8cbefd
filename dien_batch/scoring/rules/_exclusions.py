"""The pairs of a user and an item that no list may hold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch.tables import (
    UNKNOWN,
    Indices,
    Mask,
    Vocabulary,
    canonical_ids,
    is_list,
    require_column,
)


@dataclass(frozen=True)
class Exclusions:
    """One cohort's rows of `--exclude`. That table is joined by user, as the histories are."""

    rows: int
    usable_rows: int
    """The pairs that have both ids."""
    users: Vocabulary
    items: Vocabulary
    pairs: Indices
    """Sorted and distinct: user * items.size + item."""

    @staticmethod
    def needed(schema: pa.Schema, columns: Columns) -> list[str]:
        keys = "user_id", "item_id"
        return [require_column(schema, getattr(columns, key), key, "exclude") for key in keys]

    @classmethod
    def read(cls, table: pa.Table, columns: Columns) -> "Exclusions":
        names = cls.needed(table.schema, columns)
        owners, listed = table.select(names).columns
        if is_list(listed.type):  # as --nested writes them
            owners, listed = owners.take(pc.list_parent_indices(listed)), pc.list_flatten(listed)
        users, user = Vocabulary.encoding(canonical_ids(owners, names[0]))
        items, item = Vocabulary.encoding(canonical_ids(listed, names[1]))
        pairs = (user * items.size + item)[(user != UNKNOWN) & (item != UNKNOWN)]
        return cls(len(table), len(pairs), users, items, np.unique(pairs))

    @cached_property
    def most_of_one_user(self) -> int:
        return int(np.bincount(self.pairs // self.items.size).max(initial=0))

    def has(self, users: Indices, items: Indices) -> Mask:
        """[rows], for indices into `self.users` and `self.items`."""
        wanted = users * self.items.size + items
        return np.searchsorted(self.pairs, wanted, "right") > np.searchsorted(self.pairs, wanted)
