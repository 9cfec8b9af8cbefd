"""Features of every kind as indices into an embedding table, with 0 for unknown or missing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Features, Settings
from dien_batch._errors import DienError
from dien_batch.tables.columns._categories import canonical_categories, look_up
from dien_batch.tables.columns._content import read_vectors, words
from dien_batch.tables.columns._groups import positions_in_groups
from dien_batch.tables.columns._ids import canonical_ids
from dien_batch.tables.columns._tags import MAX_TAGS, find_separator, split_tags
from dien_batch.tables.columns._types import is_list, is_text, list_lengths, plain_column
from dien_batch.tables.columns._vocabulary import UNKNOWN, Floats, Indices, Mask, Vocabulary

Kind = Literal["id", "category", "number", "list", "text", "vector"]
ITEM_KINDS = ("list", "text", "vector")
"""Only an item's features can be of these, and a user's can be a list."""
_MAX_WORDS = 32
_CHOOSE = "Convert it, or list the features to use under [features] in a --config file."


class FieldSpec(Settings):
    """What a manifest says about a field. Its categories are in a file of their own."""

    name: str
    kind: Kind
    edges: tuple[float, ...] = ()
    """Of a number's buckets."""
    center: tuple[float, ...] = ()
    spread: float = 1
    """The mean of a vector field, and its vectors' typical distance from that."""
    separator: str | None = None
    """Of a list field whose tags came joined in one text, as in `Action|Comedy`."""
    slots: int = 1
    """Of a user's list: the columns that it takes in the input `profile`."""


@dataclass(frozen=True)
class Field:
    """One feature column, and the index that each of its values has."""

    spec: FieldSpec
    values: Vocabulary
    """The categories that training saw often enough; empty for a number."""

    @classmethod
    def fit(
        cls, name: str, kind: Kind, column: pa.ChunkedArray, counts: Indices, settings: Features
    ) -> "Field":
        """Learn a column's values. `counts` says how often training sees each of its rows.

        A value that training never sees would keep a random vector, so it stays unknown.
        """
        if kind == "number":
            numbers = read_numbers(column, name)[counts > 0]
            if np.isnan(numbers).all():
                raise _no_values(name, "is missing in every row that training sees")
            edges = _bucket_edges(numbers[np.isfinite(numbers)], settings.number_buckets)
            return cls(FieldSpec(name=name, kind=kind, edges=edges), Vocabulary.of())
        if kind == "vector":
            return cls(_vector_spec(name, column, counts), Vocabulary.of())
        spec = FieldSpec(
            name=name, kind=kind, separator=find_separator(column) if kind == "list" else None
        )
        rows, values = _flat_categories(column, spec)
        seen, codes = Vocabulary.encoding(values)
        kept = np.bincount(codes, counts[rows], seen.size) >= settings.min_count
        if kind == "text":  # a word of a single item says no more than its id
            used = np.unique((rows * seen.size + codes)[counts[rows] > 0])
            kept &= np.bincount(used % seen.size, minlength=seen.size) >= 2
        if kind != "id" and not kept[1:].any():
            often = "two items" if kind == "text" else f"min_count = {settings.min_count} samples"
            raise _no_values(name, f"has no value that occurs in {often}")
        return cls(spec, Vocabulary(seen.ids.filter(kept[1:])))

    def with_slots(self, column: pa.ChunkedArray) -> "Field":
        """For a user's list: room for twice the longest in the column."""
        if self.spec.kind != "list":
            return self
        slots = min(2 * self.encode(column).shape[1], MAX_TAGS)
        return Field(self.spec.model_copy(update={"slots": slots}), self.values)

    def grown(self, newer: "Field") -> "Field":
        """This field with the categories of `newer` too. Buckets stay as they are."""
        return Field(self.spec, Vocabulary.of(self.values.ids, newer.values.ids))

    def translation_to(self, grown: "Field") -> Indices:
        """For each index here, the index of the same value in `grown`."""
        if self.spec.kind in ("number", "vector"):
            return np.arange(self.size)
        return self.values.translation_to(grown.values)

    def describe(self) -> str:
        unit = {"number": "buckets", "text": "words", "vector": "numbers"}.get(self.spec.kind)
        count = len(self.spec.center) or self.size - 1
        return f"{self.spec.name} ({self.spec.kind}, {count:,} {unit or 'values'})"

    @property
    def size(self) -> int:
        """The number of indices. A vector's says only whether there is one."""
        is_numeric = self.spec.kind in ("number", "vector")
        return len(self.spec.edges) + 2 if is_numeric else self.values.size

    def vectors(self, column: pa.ChunkedArray) -> np.ndarray:
        """[rows, width] in float16, centered and about 1 long; zeros where a row has none."""
        present, vectors = _vectors(column, self.spec.name, len(self.spec.center))
        filled = np.zeros((len(column), len(self.spec.center)), np.float16)
        scaled = (vectors - np.array(self.spec.center, np.float32)) / np.float32(self.spec.spread)
        filled[present] = scaled.clip(-100, 100)
        return filled

    def encode(self, column: pa.ChunkedArray) -> Indices:
        """[rows, slots]. Lists and text have more than one slot: known values, then zeros."""
        if self.spec.kind == "vector":
            present, _ = _vectors(column, self.spec.name, len(self.spec.center))
            return present.astype(np.int64)[:, None]
        if self.spec.kind == "number":
            numbers = read_numbers(column, self.spec.name)
            buckets = np.searchsorted(self.spec.edges, numbers) + 1
            return np.where(np.isnan(numbers), UNKNOWN, buckets)[:, None]
        if pa.types.is_date(column.type):  # training had it as text, from the name of a folder
            column = column.cast(pa.date32()).cast(pa.string())
        rows, values = _flat_categories(column, self.spec)
        is_exact = self.spec.kind in ("id", "text")
        codes = self.values.encode(values) if is_exact else look_up(self.values, values)
        if self.spec.kind not in ITEM_KINDS:
            return codes[:, None]

        # A list is a set: neither its order nor a repeat changes an item.
        known = codes != UNKNOWN
        distinct_pairs, firsts = np.unique(
            rows[known] * self.size + codes[known], return_index=True
        )
        if self.spec.kind == "text":
            firsts.sort()
            leading = firsts[positions_in_groups(rows[known][firsts]) < _MAX_WORDS]
            distinct_pairs = np.sort(rows[known][leading] * self.size + codes[known][leading])
        rows, codes = np.divmod(distinct_pairs, self.size)
        slots = positions_in_groups(rows)
        if slots.max(initial=0) >= MAX_TAGS:
            raise DienError(
                f"A list in column {self.spec.name!r} has {slots.max() + 1} categories, and the "
                f"limit is {MAX_TAGS}. Shorten the lists, or raise min_count."
            )
        padded = np.full((len(column), slots.max(initial=0) + 1), UNKNOWN, np.int64)
        padded[rows, slots] = codes
        return padded


def read_numbers(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Floats, with NaN where a value is missing."""
    try:
        return plain_column(column).cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
    except pa.ArrowException as error:
        raise DienError(f"Feature {name!r} must hold numbers: {error}. {_CHOOSE}") from error


def lists_of_numbers(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Texts such as "[0.5, 1.5]" as lists. Any other column stays as it is."""
    column = plain_column(column)
    if not is_text(column.type):
        return column
    texts = pc.utf8_trim(column, "[](){} \t\r\n")
    lists = pc.split_pattern_regex(pc.if_else(pc.equal(texts, ""), None, texts), r"[,;|\s]+")
    try:
        return lists.cast(pa.large_list(pa.float64()))
    except pa.ArrowInvalid as error:
        raise DienError(
            f"Feature {name!r} holds vectors as text, and one cannot be read: {error}. "
            "Write every vector in full, best as a list of floats."
        ) from error


def _no_values(name: str, cause: str) -> DienError:
    return DienError(
        f"Feature {name!r} {cause}, so nothing can be learned from it. Check the column, or list "
        "the features to use under [features] in a --config file."
    )


def _vectors(column: pa.ChunkedArray, name: str, width: int | None) -> tuple[Mask, Floats]:
    return read_vectors(lists_of_numbers(column, name), name, width)


def _vector_spec(name: str, column: pa.ChunkedArray, counts: Indices) -> FieldSpec:
    present, vectors = _vectors(column, name, None)
    vectors = vectors[counts[present] > 0]
    if len(vectors) == 0:
        raise DienError(f"No item that training sees has a vector in {name!r}. {_CHOOSE}")
    center = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    spread = float(np.linalg.norm(vectors - center, axis=1).mean(dtype=np.float64))
    return FieldSpec(name=name, kind="vector", center=tuple(center.tolist()), spread=spread or 1)


def _bucket_edges(numbers: np.ndarray, buckets: int) -> tuple[float, ...]:
    """Edges of about equally full buckets, halfway between values so that rounding moves none."""
    distinct, counts = np.unique(numbers, return_counts=True)
    below = np.arange(len(distinct) - 1)
    if len(distinct) > buckets:
        quantiles = np.searchsorted(counts.cumsum(), len(numbers) * np.arange(1, buckets) / buckets)
        below = np.unique(quantiles.clip(max=len(distinct) - 2))
    return tuple((distinct[below] / 2 + distinct[below + 1] / 2).tolist())


def _flat_categories(column: pa.ChunkedArray, spec: FieldSpec) -> tuple[Indices, pa.Array]:
    """The row of each category, and the categories as canonical ids."""
    column, rows, name, kind = plain_column(column), np.arange(len(column)), spec.name, spec.kind
    if kind == "text":
        column = words(column, name)
    if spec.separator and is_text(column.type):
        column = split_tags(column, spec.separator)
    if kind in ITEM_KINDS and is_list(column.type):
        rows = np.repeat(rows, list_lengths(column))
        column = pc.list_flatten(column)
    return rows, feature_categories(column, name, kind)


def feature_categories(column: pa.ChunkedArray, name: str, kind: Kind = "category") -> pa.Array:
    try:
        return (canonical_ids if kind == "id" else canonical_categories)(column, name)
    except DienError:
        raise DienError(
            f"Feature {name!r} holds {column.type}, which is no category. {_CHOOSE}"
        ) from None
