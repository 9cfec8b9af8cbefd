"""The items that a model knows, and the fields that describe each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._features import feature_categories, read_numbers
from dien_batch.tables.columns._schemas import feature_column
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Mask, Vocabulary
from dien_batch.tables.encoding._fields import Field
from dien_batch.tables.encoding._keyed import KeyedTable, encode_keyed

# Each feature that signals match against a history costs a search for every row and slot.
_MATCHED_FIELDS, _MATCHED_SLOTS = 4, 4
_ID = "dien_batch.id"


@dataclass(frozen=True)
class Catalog:
    """Each item's index, and its codes in the embedding table of each item field."""

    items: Vocabulary
    """Every item that has an embedding. One that training never saw gets it from its features."""
    fields: list[Field]
    """The item id, then each feature."""
    codes: list[Indices]
    """For each field, [items.size, slots]. The unknown item is unknown in every field."""
    vectors: dict[int, np.ndarray]
    """For each field of pretrained vectors, by its number: [items.size, width] in float16."""

    @classmethod
    def build(
        cls,
        fields: list[Field],
        table: KeyedTable | None,
        earlier: "Catalog | None",
        others: Sequence[pa.Array] = (),
    ) -> "Catalog":
        """The trained items, the table's, those of an `earlier` catalog, and `others` by id.

        An item keeps its earlier features unless the table has a row for it.
        """
        sources = [fields[0].values.ids, *others]
        sources += [table.ids] if table else []
        sources += [earlier.items.ids] if earlier else []
        items = Vocabulary.of(*sources)
        codes = encode_keyed(fields, table, items)
        vectors = {
            i: table.vectors(field, items)
            for i, field in enumerate(fields)
            if table and field.spec.kind == "vector"
        }
        if earlier:
            kept = items.translation_to(earlier.items)
            if table:
                kept[items.encode(table.ids)] = UNKNOWN
            is_kept = kept[:, None] != UNKNOWN
            for i in range(1, len(fields)):
                old = earlier.fields[i].translation_to(fields[i])[earlier.codes[i][kept]]
                slots = max(old.shape[1], codes[i].shape[1])
                codes[i] = np.where(is_kept, _pad(old, slots), _pad(codes[i], slots))
            for i, old in earlier.vectors.items():
                vectors[i] = np.where(is_kept, old[kept], vectors[i])
        return cls(items, fields, codes, vectors)

    @property
    def is_described(self) -> Mask:
        """[items.size]: whether each item has any feature value that the model knows."""
        known = [codes.any(axis=1) for codes in self.codes[1:]]
        return np.any([np.zeros(self.items.size, bool), *known], axis=0)

    def matched_features(self) -> list[Indices]:
        """`Encoders.item_features`: the codes of the features with the most distinct values."""
        kinds = "category", "list", "number"
        usable = [i for i, field in enumerate(self.fields) if field.spec.kind in kinds]
        kept = sorted(usable, key=lambda i: -self.fields[i].size)[:_MATCHED_FIELDS]
        return [self.codes[i][:, :_MATCHED_SLOTS] for i in sorted(kept)]


def item_values(
    fields: Sequence[Field], ids: pa.Array, rows: pa.Table, earlier: pa.Table | None = None
) -> pa.Table | None:
    """The raw values of the items' features, which `--max-per` and `--boost` may name.

    The first column has canonical ids. Numbers follow as floats, and categories as bytes. An item
    keeps its `earlier` values unless it is among `ids`.
    """
    columns = {_ID: ids}
    readers: dict[str, Callable] = {"number": read_numbers, "category": feature_categories}
    for spec in (field.spec for field in fields if field.spec.kind in readers):
        column = rows[feature_column(rows.schema, spec.name, "items")]
        columns[spec.name] = readers[spec.kind](column, spec.name)
    table = pa.table(columns)
    if earlier is not None:
        others = earlier.filter(pc.invert(pc.is_in(earlier[_ID], ids)))
        table = pa.concat_tables([table, others], promote_options="default")
    return table.filter(table[_ID].is_valid()).sort_by(_ID) if len(columns) > 1 else None


def _pad(codes: Indices, slots: int) -> Indices:
    return np.pad(codes, [(0, 0), (0, slots - codes.shape[1])])
