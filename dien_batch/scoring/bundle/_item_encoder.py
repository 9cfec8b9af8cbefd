"""What a bundle stores so that `refresh --items` can give a new item a vector without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dien_batch._mapping import to_npy, view_npy
from dien_batch.tables import Field, FieldSpec, Floats, fields_from_files, fields_to_files

_GROUP = "item-field"


@dataclass(frozen=True)
class ItemEncoder:
    """The item fields and their embeddings. Of the id field it keeps only the unknown entry."""

    fields: list[Field]
    tables: list[Floats]
    """For each field, [its size, embedding size]. For a field of pretrained vectors, row 0 is the
    unknown entry, and the other rows are the matrix that projects those vectors."""
    adds_fields: bool
    """Whether an item's vector is the normalized sum of its fields', or their concatenation."""

    def to_files(self) -> dict[str, bytes]:
        tables = {f"{_GROUP}-{i}.npy": to_npy(table) for i, table in enumerate(self.tables)}
        return tables | fields_to_files(_GROUP, self.fields)

    @classmethod
    def from_files(
        cls, files: Mapping[str, bytes], specs: Sequence[FieldSpec], adds_fields: bool
    ) -> "ItemEncoder | None":
        """None for a model without item features, or a bundle of format 3 or earlier."""
        tables = [view_npy(files[f"{_GROUP}-{i}.npy"]) for i in range(len(specs))]
        return cls(fields_from_files(_GROUP, specs, files), tables, adds_fields) if specs else None
