"""Encodes features of every kind as indices into an embedding table; 0 is unknown or missing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Features, Settings
from dien_batch._errors import DienError
from dien_batch.tables.columns import _features
from dien_batch.tables.columns._features import CHOOSE_FEATURES, read_numbers, read_vectors
from dien_batch.tables.columns._groups import positions_in_groups
from dien_batch.tables.columns._types import is_list, is_text, list_lengths, plain_column
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Vocabulary

Kind = Literal["id", "category", "number", "list", "text", "vector"]
ITEM_KINDS = ("list", "text", "vector")
"""Only an item's features can be of these kinds, except that a user's can be a list."""
_MAX_WORDS = 32
_MAX_TAGS = 64


class FieldSpec(Settings):
    """What a manifest says about a field. Its categories are in a file of their own."""

    name: str
    kind: Kind
    edges: tuple[float, ...] = ()
    """For a number: the edges of its buckets."""
    center: tuple[float, ...] = ()
    spread: float = 1
    """For vectors: their mean, and their mean distance from it."""
    separator: str | None = None
    """For a list whose tags came joined in one text, as in `Action|Comedy`."""
    slots: int = 1
    """For a user's list: the number of columns that it takes in the input `profile`."""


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
        """Learns a column's values. `counts` says how often training sees each of its rows.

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
        separator = _features.find_separator(column) if kind == "list" else None
        spec = FieldSpec(name=name, kind=kind, separator=separator)
        rows, values = _flat_categories(column, spec)
        seen, codes = Vocabulary.encoding(values)
        kept = np.bincount(codes, counts[rows], seen.size) >= settings.min_count
        if kind == "text":  # a word that only one item has says no more than that item's id
            used = np.unique((rows * seen.size + codes)[counts[rows] > 0])
            kept &= np.bincount(used % seen.size, minlength=seen.size) >= 2
        if kind != "id" and not kept[1:].any():
            often = "two items" if kind == "text" else f"min_count = {settings.min_count} samples"
            raise _no_values(name, f"has no value that occurs in {often}")
        return cls(spec, Vocabulary(seen.ids.filter(kept[1:])))

    def with_slots(self, column: pa.ChunkedArray) -> "Field":
        """Gives a user's list room for twice the longest list in the column."""
        if self.spec.kind != "list":
            return self
        slots = min(2 * self.encode(column).shape[1], _MAX_TAGS)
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
        """The number of indices. A vector's index says only whether the row has a vector."""
        is_numeric = self.spec.kind in ("number", "vector")
        return len(self.spec.edges) + 2 if is_numeric else self.values.size

    def vectors(self, column: pa.ChunkedArray) -> np.ndarray:
        """[rows, width] in float16, centered and of norm near 1; zeros where a row has none."""
        present, vectors = read_vectors(column, self.spec.name, len(self.spec.center))
        filled = np.zeros((len(column), len(self.spec.center)), np.float16)
        scaled = (vectors - np.array(self.spec.center, np.float32)) / np.float32(self.spec.spread)
        filled[present] = scaled.clip(-100, 100)
        return filled

    def encode(self, column: pa.ChunkedArray) -> Indices:
        """[rows, slots]. Lists and text have more than one slot: known values, then zeros."""
        if self.spec.kind == "vector":
            present, _ = read_vectors(column, self.spec.name, len(self.spec.center))
            return present.astype(np.int64)[:, None]
        if self.spec.kind == "number":
            numbers = read_numbers(column, self.spec.name)
            buckets = np.searchsorted(self.spec.edges, numbers) + 1
            return np.where(np.isnan(numbers), UNKNOWN, buckets)[:, None]
        if pa.types.is_date(column.type):  # training had it as text, from the name of a folder
            column = column.cast(pa.date32()).cast(pa.string())
        rows, values = _flat_categories(column, self.spec)
        is_exact = self.spec.kind in ("id", "text")
        codes = self.values.encode(values) if is_exact else _features.look_up(self.values, values)
        if self.spec.kind not in ITEM_KINDS:
            return codes[:, None]
        known = codes != UNKNOWN
        return self._padded_sets(rows[known], codes[known], len(column))

    def _padded_sets(self, rows: Indices, codes: Indices, count: int) -> Indices:
        """[count, slots]: each row's distinct codes, sorted, so that a list's order is ignored."""
        pairs = rows * self.size + codes
        distinct, firsts = np.unique(pairs, return_index=True)
        if self.spec.kind == "text":  # only its first words count
            firsts.sort()
            distinct = np.sort(pairs[firsts[positions_in_groups(rows[firsts]) < _MAX_WORDS]])
        rows, codes = np.divmod(distinct, self.size)
        slots = positions_in_groups(rows)
        if slots.max(initial=0) >= _MAX_TAGS:
            raise DienError(
                f"A list in column {self.spec.name!r} has {slots.max() + 1} categories, and the "
                f"limit is {_MAX_TAGS}. Shorten the lists, or raise min_count."
            )
        padded = np.full((count, slots.max(initial=0) + 1), UNKNOWN, np.int64)
        padded[rows, slots] = codes
        return padded


def _no_values(name: str, cause: str) -> DienError:
    return DienError(
        f"Feature {name!r} {cause}, so nothing can be learned from it. "
        f"Check the column, or {CHOOSE_FEATURES}"
    )


def _vector_spec(name: str, column: pa.ChunkedArray, counts: Indices) -> FieldSpec:
    present, vectors = read_vectors(column, name)
    vectors = vectors[counts[present] > 0]
    if len(vectors) == 0:
        raise DienError(
            f"No item that training sees has a vector in {name!r}. Convert it, or {CHOOSE_FEATURES}"
        )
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
        column = _features.split_words(column, name)
    if spec.separator and is_text(column.type):
        column = _features.split_tags(column, spec.separator)
    if kind in ITEM_KINDS and is_list(column.type):
        rows = np.repeat(rows, list_lengths(column))
        column = pc.list_flatten(column)
    return rows, _features.feature_categories(column, name, kind)
