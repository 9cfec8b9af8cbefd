"""The items that a model knows, and the fields that describe each of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Mask, Vocabulary
from dien_batch.tables.encoding._fields import Field
from dien_batch.tables.encoding._keyed import KeyedTable, encode_keyed

_MATCHED_FIELDS, _MATCHED_SLOTS = 4, 4


@dataclass(frozen=True)
class Catalog:
    """Each item's index, and its codes in the embedding table of each item field."""

    items: Vocabulary
    """Every item that has a vector. One that training never saw has it from its features."""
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
            for i in range(1, len(fields)):
                old = earlier.fields[i].translation_to(fields[i])[earlier.codes[i][kept]]
                slots = max(old.shape[1], codes[i].shape[1])
                codes[i] = np.where(
                    kept[:, None] != UNKNOWN, _pad(old, slots), _pad(codes[i], slots)
                )
            for i, old in earlier.vectors.items():
                vectors[i] = np.where(kept[:, None] != UNKNOWN, old[kept], vectors[i])
        return cls(items, fields, codes, vectors)

    @property
    def is_described(self) -> Mask:
        """[items.size]: those with any feature value that the model knows."""
        return np.any(
            [np.zeros(self.items.size, bool), *(x.any(axis=1) for x in self.codes[1:])], 0
        )

    def matched_features(self) -> list[Indices]:
        """The codes of the features that signals match against a history, as in `Encoders`."""
        fields = self.fields
        usable = [
            i for i, each in enumerate(fields) if each.spec.kind in ("category", "list", "number")
        ]
        # The most specific say most about a taste, and each costs a search for every row.
        kept = sorted(usable, key=lambda i: -fields[i].size)[:_MATCHED_FIELDS]
        return [self.codes[i][:, :_MATCHED_SLOTS] for i in sorted(kept)]


def _pad(codes: Indices, slots: int) -> Indices:
    return np.pad(codes, [(0, 0), (0, slots - codes.shape[1])])
