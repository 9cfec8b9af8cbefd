"""Lists of items for many users, as two flat arrays.

rows    0 0 0 | 2 2      The list of row 0 is [7, 3, 9], that of row 1 is empty,
items   7 3 9 | 4 7      and that of row 2 is [4, 7].
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dien_batch.tables import Indices, Mask, is_in_sorted, positions_in_groups


class Pairs(NamedTuple):
    """Items for the rows of a query, sorted by row. In a ranked list the best item comes first."""

    rows: Indices
    items: Indices

    @staticmethod
    def merge(parts: Sequence["Pairs"]) -> "Pairs":
        """Within a row, the items of an earlier part come first."""
        joined = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
        return joined.where(joined.rows.argsort(kind="stable"))

    @staticmethod
    def of_matrix(matrix: sparse.csr_array) -> "Pairs":
        """The row and the column of each entry of `matrix.data`."""
        sizes = matrix.indptr[1:] - matrix.indptr[:-1]
        return Pairs(np.arange(len(sizes)).repeat(sizes), matrix.indices.astype(np.int64))

    def to_matrix(self, values: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
        """[rows, items], from `values` [pairs]. The values of equal pairs add up."""
        # With 64-bit indices, a product would first copy the other matrix's indices to that type.
        starts = self.rows.searchsorted(np.arange(shape[0] + 1)).astype(np.int32)
        matrix = sparse.csr_array((values.copy(), self.items.astype(np.int32), starts), shape)
        matrix.sum_duplicates()
        return matrix

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(self.rows[chosen], self.items[chosen])

    def first(self, count: int) -> "Pairs":
        """Each row's first `count` items."""
        return self.where(positions_in_groups(self.rows) < count)

    def distinct(self) -> "Pairs":
        """Each of a row's items once, in its first place."""
        return self.where(np.sort(np.unique(self._keys(), return_index=True)[1]))

    def summed(self, values: np.ndarray) -> tuple["Pairs", np.ndarray]:
        """The distinct pairs, by row and item, and the sum of `values` [pairs] for each."""
        _, firsts, places = np.unique(self._keys(), return_index=True, return_inverse=True)
        sums = np.zeros(len(firsts), values.dtype)
        np.add.at(sums, places, values)
        return self.where(firsts), sums

    def is_in(self, other: "Pairs") -> Mask:
        # Pairs come by row, so the keys are nearly sorted, which the stable sort is fastest for.
        return is_in_sorted(self._keys(), np.sort(other._keys(), kind="stable"))

    def look_up(self, other: "Pairs", values: np.ndarray) -> np.ndarray:
        """[pairs]: each one's entry in `values` [other's pairs], or 0. Neither repeats a pair."""
        _, own, places = np.intersect1d(self._keys(), other._keys(), True, return_indices=True)
        found = np.zeros(len(self.rows))
        found[own] = values[places]
        return found

    def _keys(self) -> Indices:
        """[pairs]: numbers that sort by row and then by item."""
        return self.rows.astype(np.int64, copy=False) << 32 | self.items
