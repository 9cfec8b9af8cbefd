"""The items that may be listed today in each store, with their capped values and boosts."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.options import Options
from dien_batch.retrieval import Cap
from dien_batch.tables import (
    UNKNOWN,
    Encoders,
    Indices,
    KeyedTable,
    Mask,
    Vocabulary,
    canonical_ids,
    example_ids,
    find_column,
    flag_column,
    is_text,
    number_values,
    plain_column,
    require_column,
)

_ROLE = "available"
_CHANCE_OVERLAP = 0.1  # even misspelled ids, such as those without leading zeros, match this often
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_LEAST_BOOST = 1e-20  # replaces 0, so that such items come last but still in order of score
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stock:
    """What the lists of one store may hold, by index of a catalog."""

    eligible: Mask
    caps: list[Cap]
    boosts: np.ndarray | None = None
    """[items], like `eligible` and each cap's values."""

    @classmethod
    def whole(cls, encoders: Encoders) -> "Stock":
        """Without `--available`: all of a model's items that have not left the catalog."""
        eligible = np.ones(encoders.items.size, bool)
        eligible[UNKNOWN] = eligible[encoders.retired] = False
        return cls(eligible, [])


@dataclass(frozen=True)
class Available:
    """The table given as `--available`, with those of its columns that the options name.

    Its distinct rows are *offers*: an item in a store. Without `--available-by`, all users and all
    offers have the store UNKNOWN. Offer 0 stands for "not offered".
    """

    items: Vocabulary
    id_type: pa.DataType
    by: str | None
    """The column that names the store."""
    stores: Vocabulary
    keys: Indices
    """[offers], sorted: store * items.size + item."""
    values: dict[str, Indices]
    """For each capped column, [offers]: a number for its value, or UNKNOWN."""
    boosts: np.ndarray | None
    """[offers], if the table has the column of `--boost`."""

    @staticmethod
    def needed(schema: pa.Schema, columns: Columns, options: Options) -> list[str]:
        """The columns to read."""
        key = require_column(schema, columns.item_id, "item_id", _ROLE)
        named = filter(None, [*options.max_per, options.boost])
        by = options.available_by
        stores = [flag_column(schema, by, "--available-by", _ROLE)] if by else []
        return [key, *stores, *filter(None, (find_column(schema, name) for name in named))]

    @classmethod
    def read(cls, table: pa.Table, columns: Columns, options: Options) -> "Available":
        key = require_column(table.schema, columns.item_id, "item_id", _ROLE)
        items, item = Vocabulary.encoding(canonical_ids(table[key], key))
        stores, store, is_offer = Vocabulary.of(), 0, item != UNKNOWN
        if options.available_by:
            by = flag_column(table.schema, options.available_by, "--available-by", _ROLE)
            stores, store_of_row = Vocabulary.encoding(canonical_ids(table[by], by))
            is_offer &= store_of_row != UNKNOWN
            store = store_of_row[is_offer]
        if not is_offer.any():
            where = f" with a value of {options.available_by!r}" * bool(options.available_by)
            raise DienError(f"The {_ROLE} table has no item{where}. Check what wrote it.")
        table, item = table.filter(is_offer), item[is_offer]
        keys, offers = np.unique(store * items.size + item, return_inverse=True)

        def by_offer(column: str, values: np.ndarray) -> np.ndarray:
            """[offers], from `values` [rows]. The rows of one offer must agree."""
            result = np.zeros(len(keys) + 1, values.dtype)
            result[offers + 1] = values
            if len(conflicts := item[result[offers + 1] != values]):
                raise DienError(
                    f"The {_ROLE} table has several rows for "
                    f"{example_ids(items.decode(conflicts[:1]))} that differ in {column!r}. Keep "
                    f"one row for each item{' in each store' * bool(options.available_by)}."
                )
            return result

        values, boosts = {}, None
        for name in options.max_per:
            if column := find_column(table.schema, name):
                values[name] = by_offer(column, number_values(table[column], column))
        if options.boost and (column := find_column(table.schema, options.boost)):
            boosts = by_offer(column, read_boosts(table, column, lambda x: items.decode(item[x])))
        keys = np.append(0, keys)
        return cls(items, table[key].type, options.available_by, stores, keys, values, boosts)

    def store_names(self, profiles: KeyedTable) -> pa.Array:
        """The store of each row of the users table, as canonical ids."""
        assert self.by
        name = flag_column(profiles.rows.schema, self.by, "--available-by", profiles.role)
        return canonical_ids(profiles.rows[name], name)

    def stores_of(self, users: Vocabulary, profiles: KeyedTable | None) -> Indices:
        """[users.size]: each user's store, or UNKNOWN."""
        if not (self.by and profiles):
            return np.full(users.size, UNKNOWN)
        stores = self.stores.encode(self.store_names(profiles))
        return profiles.by_id(self.by, stores[:, None], users)[:, 0]

    @property
    def offered(self) -> Mask:
        """[items.size]: whether any store offers the item."""
        return np.bincount(self.keys[1:] % self.items.size, minlength=self.items.size) > 0

    def offers(self, stores: Indices, items: Indices) -> Indices:
        """[rows]: the offer of each pair of indices into `self.stores` and `self.items`, or 0."""
        wanted = stores * self.items.size + items
        found = np.searchsorted(self.keys, wanted)
        return found * (self.keys.take(found, mode="clip") == wanted)

    def stock(self, store: int, places: Indices, size: int, limits: Mapping[str, int]) -> Stock:
        """One store's stock, for a catalog of `size` indices.

        Args:
            places: [items.size]: each item's index in that catalog, or UNKNOWN.
            limits: those of `--max-per`, by column.
        """
        own = np.arange(*np.searchsorted(self.keys, np.array([store, store + 1]) * self.items.size))
        offers = np.zeros(size, np.int64)
        offers[places[self.keys[own] % self.items.size]] = own
        offers[UNKNOWN] = 0
        caps = [Cap(values[offers], limits[name]) for name, values in self.values.items()]
        return Stock(offers != 0, caps, None if self.boosts is None else self.boosts[offers])

    def where(self, kept: Mask) -> "Available":
        """Only the offers of the items that are `kept` [items.size]."""
        offers = np.append(0, np.flatnonzero(kept[self.keys[1:] % self.items.size]) + 1)
        return replace(
            self,
            keys=self.keys[offers],
            values={name: values[offers] for name, values in self.values.items()},
            boosts=None if self.boosts is None else self.boosts[offers],
        )

    def check_against(self, catalog: Vocabulary) -> None:
        """Warn of available items that a list cannot hold, since the model's catalog lacks them.

        Refuse if the two share no more than `_CHANCE_OVERLAP` of the smaller one.
        """
        fix = "`dien-batch refresh` adds those with events, and with --items those with features."
        ids = self.items.ids
        unknown = ids.filter(catalog.encode(ids) == UNKNOWN)
        known, total = len(ids) - len(unknown), len(ids)
        if known <= _CHANCE_OVERLAP * min(total, len(catalog.ids)):
            raise DienError(
                f"The model knows {f'only {known:,}' if known else 'none'} of the {total:,} "
                f"available items (those: {example_ids(unknown)}; the model's: "
                f"{example_ids(catalog.ids)}). Check that their ids are spelled as in training. "
                f"{fix}"
            )
        if known < total:
            _log.warning(
                f"The model does not know {total - known:,} of the {total:,} available items, so "
                f"it cannot rank them. {fix}"
            )


def read_boosts(table: pa.Table, name: str, items_of: Callable[[Indices], pa.Array]) -> np.ndarray:
    """[rows]: the column of `--boost`. `items_of` gives the ids of some rows, for a message."""
    column = numbers = plain_column(table[name])
    if is_text(column.type):
        numbers = pc.if_else(pc.match_substring_regex(column, _NUMBER), column, None)
    try:
        boosts = numbers.cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
    except pa.ArrowException:
        boosts = np.full(len(column), np.nan)
    if len(wrong := np.flatnonzero(~(np.isfinite(boosts) & (boosts >= 0)))):
        value = column[wrong[0]].as_py()
        raise DienError(
            f"The boost {name!r} of item {example_ids(items_of(wrong[:1]))} is "
            f"{'missing' if value is None else f'{value!r:.40}'}"
            f"{f', and {len(wrong) - 1:,} more rows have no usable one' * (len(wrong) > 1)}. "
            "Give each item a number that is not negative; 1 leaves its score as it is."
        )
    return boosts.clip(min=_LEAST_BOOST)
