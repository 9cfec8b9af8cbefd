"""Items in groups, such as baskets or visits, and each item's strongest pairs with others.

All pairs of a large log would not fit in memory. They are the product [items, groups] @ [groups,
items], which is worked out for a block of items at a time, and cut down to the strongest at once.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
import pyarrow as pa
from scipy import sparse

from dien_batch.tables import (
    Floats,
    Indices,
    Scratch,
    Spool,
    best_in_groups,
    group_starts,
    parts,
    rechunk,
    rows_between,
)

_BLOCK_PAIRS = 2_000_000
Strength = Callable[[Indices, Indices, Floats], Floats]
"""Of pairs, from their two items and their entry of the product."""


@dataclass(frozen=True)
class Groups:
    """A sparse matrix [groups, items] on disk, both by group and by item."""

    contents: sparse.csr_array
    by_item: list[pa.Table]
    """For each shard, its entries' `item`, `group` and `weight`, sorted by the first two."""
    work: Indices
    """[items]: the entries of all the groups that have each."""

    @classmethod
    def join(cls, shards: Iterable[sparse.csr_array], size: int, scratch: Scratch) -> "Groups":
        """From one shard or more, each with its own groups."""
        spool, work = Spool(scratch), np.zeros(size, np.int64)

        def columns() -> Iterator[tuple[np.ndarray, ...]]:
            groups = entries = 0
            yield np.empty(0, np.float32), np.empty(0, np.int32), np.zeros(1, np.int64)
            for shard in shards:
                own, sizes = shard.tocsc().tocoo(), np.diff(shard.indptr).astype(np.int64)
                np.add.at(work, own.col, sizes[own.row])
                group = own.row.astype(np.int64) + groups
                spool.append(pa.table({"item": own.col, "group": group, "weight": own.data}))
                yield shard.data, shard.indices.astype(np.int32), sizes.cumsum() + entries
                groups, entries = groups + len(sizes), entries + shard.nnz

        weights, items, starts = scratch.arrays(columns())
        # SciPy would copy either into memory, to give both one type.
        dtype = sparse.get_index_dtype(maxval=max(len(items), len(starts)))
        items, starts = (
            each if each.dtype == dtype else scratch.array(x.astype(dtype) for x in parts(each))
            for each in (items, starts)
        )
        contents = sparse.csr_array((weights, items, starts), shape=(len(starts) - 1, size))
        return cls(contents, spool.tables(), work)

    def neighbors(self, pairs: int, least: int, most: int) -> int:
        """How many each item may keep, for all to have about so many `pairs`."""
        return int(np.clip(pairs // max(int(np.count_nonzero(self.work)), 1), least, most))

    def strongest(
        self,
        weigh: Callable[[sparse.coo_array], sparse.csr_array],
        strength: Strength,
        neighbors: int,
        spread: int = 1,
    ) -> sparse.csr_array:
        """[items, items]: each item's strongest pairs with others, if they are above 0.

        Args:
            weigh: from some items' own entries [items, groups], their rows of the left factor.
            spread: how many entries that makes of each, at most.
        """
        size = len(self.work)
        cuts = group_starts((self.work.cumsum() - self.work) * spread // _BLOCK_PAIRS)
        blocks = []
        for first, stop in pairwise([*cuts, size]):
            products = (weigh(own) @ self.contents for own in self._entries(first, stop, spread))
            pairs = reduce(add, products, sparse.csr_array((stop - first, size), dtype=np.float32))
            blocks.append(strongest_pairs(pairs, first, strength, neighbors))
        return sparse.vstack(blocks, format="csr")

    def _entries(self, first: int, stop: int, spread: int) -> Iterator[sparse.coo_array]:
        """Of a block of items, all at once. Only a very popular item's come in several parts."""
        runs = rows_between(self.by_item, "item", first, stop)
        shape, dtype = (stop - first, self.contents.shape[0]), self.contents.indices.dtype
        for table in rechunk(runs, 2 * _BLOCK_PAIRS // spread, sys.maxsize):
            items, groups, weights = (column.to_numpy() for column in table.columns)
            places = (items - first).astype(dtype), groups.astype(dtype)
            yield sparse.coo_array((weights, places), shape=shape)


def strongest_pairs(
    pairs: sparse.csr_array, first: int, strength: Strength, count: int
) -> sparse.csr_array:
    """Of the rows of the items from `first` on. The earlier item wins a tie."""
    sizes = np.diff(pairs.indptr)
    rows, columns = np.arange(len(sizes)).repeat(sizes), pairs.indices
    values = strength(rows + first, columns, pairs.data).clip(min=0)
    values[rows + first == columns] = 0
    # A plain sort is many times as fast as the stable one, so it first rules most pairs out.
    keys = (rows << 32) - values.view(np.int32)
    lasts = np.minimum(pairs.indptr[:-1] + count, pairs.indptr[1:])[sizes > 0] - 1
    left = np.flatnonzero((keys <= np.sort(keys)[lasts].repeat(sizes[sizes > 0])) & (values > 0))
    places = rows[left].astype(np.int32), columns[left].astype(np.int32)
    rest = sparse.csr_array((values[left], places), shape=pairs.shape).tocoo()
    kept = np.sort(best_in_groups(rest.row, rest.data, count))
    return sparse.csr_array((rest.data[kept], (rest.row[kept], rest.col[kept])), shape=pairs.shape)
