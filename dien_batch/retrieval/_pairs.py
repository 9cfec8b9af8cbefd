"""Lists of items for many users, as two flat arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dien_batch.tables import Indices, Mask, positions_in_groups


class Pairs(NamedTuple):
    """Items for the rows of a query: by row, and within a row the best first."""

    rows: Indices
    items: Indices

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(self.rows[chosen], self.items[chosen])

    def first(self, count: int) -> "Pairs":
        """Each row's best `count`."""
        return self.where(positions_in_groups(self.rows) < count)

    def distinct(self) -> "Pairs":
        """Each of a row's items once, in its best place."""
        keys = self._keys(self.items.max(initial=0) + 1)
        return self.where(np.sort(np.unique(keys, return_index=True)[1]))

    def copies(self) -> Indices:
        """How often each pair occurs."""
        keys = self._keys(self.items.max(initial=0) + 1)
        _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return counts[places]

    def is_in(self, other: "Pairs") -> Mask:
        size = max(self.items.max(initial=0), other.items.max(initial=0)) + 1
        # Pairs come by row, so both the sort and the search stay near where they were.
        own, others = self._keys(size), np.sort(other._keys(size), kind="stable")
        return np.append(others, -1)[others.searchsorted(own)] == own

    def look_up(self, other: "Pairs", values: np.ndarray) -> np.ndarray:
        """Each pair's entry in `values` [other's pairs], or 0. Both have distinct pairs."""
        size = max(self.items.max(initial=0), other.items.max(initial=0)) + 1
        _, own, places = np.intersect1d(self._keys(size), other._keys(size), True, True)
        found = np.zeros(len(self.rows))
        found[own] = values[places]
        return found

    def _keys(self, size: int) -> Indices:
        return self.rows * size + self.items

    @staticmethod
    def merge(parts: Sequence["Pairs"]) -> "Pairs":
        """Within a row, the items of an earlier part come first."""
        joined = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
        return joined.where(np.argsort(joined.rows, kind="stable"))
