"""Items in groups, such as baskets or sessions, and each item's strongest pairs with others.

The pairs are the product [items, groups] @ [groups, items], which would not fit in memory for a
large log. So it is computed for one block of items at a time, and only the strongest are kept.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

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

_BLOCK_PAIRS = 2_000_000  # about the most entries of one block of the product
Strength = Callable[[Indices, Indices, Floats], Floats]
"""The strength of pairs, from their source, their target and their entry of the product."""


class Neighbors(NamedTuple):
    """How many pairs each item keeps: an even share of `in_all`, which bounds a model's size."""

    least: int
    most: int
    in_all: int


@dataclass(frozen=True)
class Groups:
    """A sparse matrix [groups, items] on disk, both by group and by item."""

    contents: sparse.csr_array
    by_item: list[pa.Table]
    """For each shard, its entries' `item`, `group` and `weight`, sorted by the first two."""
    work: Indices
    """[items]: the total size of the groups that have the item, which is the cost of its row."""

    @classmethod
    def join(cls, shards: Iterable[sparse.csr_array], size: int, scratch: Scratch) -> "Groups":
        """From one shard or more, each a matrix [its own groups, items]."""
        spool, work = Spool(scratch), np.zeros(size, np.int64)

        def columns() -> Iterator[tuple[np.ndarray, ...]]:
            """The parts of the joined matrix's `data`, `indices` and `indptr`."""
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
        # Unless both have the type that it prefers, SciPy copies them into memory.
        dtype = sparse.get_index_dtype(maxval=max(len(items), len(starts)))
        items, starts = (
            each if each.dtype == dtype else scratch.array(x.astype(dtype) for x in parts(each))
            for each in (items, starts)
        )
        contents = sparse.csr_array((weights, items, starts), shape=(len(starts) - 1, size))
        return cls(contents, spool.tables(), work)

    def strongest(
        self,
        weigh: Callable[[sparse.coo_array], sparse.csr_array],
        strength: Strength,
        neighbors: Neighbors,
        spread: int = 1,
    ) -> sparse.csr_array:
        """[items, items]: each item's strongest pairs with others, if they are above 0.

        Args:
            weigh: turns some entries of the transpose [items, groups] into the left factor's.
            spread: the most entries that `weigh` makes from one.
        """
        size, used = len(self.work), int(np.count_nonzero(self.work))
        count = min(max(neighbors.in_all // max(used, 1), neighbors.least), neighbors.most)
        cuts = group_starts((self.work.cumsum() - self.work) * spread // _BLOCK_PAIRS)
        blocks = []
        for first, stop in pairwise([*cuts, size]):
            products = (weigh(own) @ self.contents for own in self._entries(first, stop, spread))
            pairs = reduce(add, products, sparse.csr_array((stop - first, size), dtype=np.float32))
            blocks.append(strongest_pairs(pairs, first, strength, count))
        return sparse.vstack(blocks, format="csr")

    def _entries(self, first: int, stop: int, spread: int) -> Iterator[sparse.coo_array]:
        """[items of a block, groups]. Only a very popular item's entries come in several parts."""
        runs = rows_between(self.by_item, "item", first, stop)
        shape, dtype = (stop - first, self.contents.shape[0]), self.contents.indices.dtype
        for table in rechunk(runs, 2 * _BLOCK_PAIRS // spread, sys.maxsize):
            items, groups, weights = (column.to_numpy() for column in table.columns)
            places = (items - first).astype(dtype), groups.astype(dtype)
            yield sparse.coo_array((weights, places), shape=shape)


def strongest_pairs(
    pairs: sparse.csr_array, first: int, strength: Strength, count: int
) -> sparse.csr_array:
    """Each row's `count` strongest pairs with other items. The earlier item wins a tie.

    Row 0 of `pairs` [items of a block, items] is that of item `first`.
    """
    sizes = np.diff(pairs.indptr)
    rows, columns = np.arange(len(sizes)).repeat(sizes), pairs.indices
    values = strength(rows + first, columns, pairs.data).clip(min=0)
    values[rows + first == columns] = 0
    # A plain sort finds each row's threshold, which rules out most pairs before the slower, stable
    # selection. Floats that are not negative sort as their bits do.
    keys = (rows << 32) - values.view(np.int32)
    lasts = np.minimum(pairs.indptr[:-1] + count, pairs.indptr[1:])[sizes > 0] - 1
    left = np.flatnonzero((keys <= np.sort(keys)[lasts].repeat(sizes[sizes > 0])) & (values > 0))
    places = rows[left].astype(np.int32), columns[left].astype(np.int32)
    rest = sparse.csr_array((values[left], places), shape=pairs.shape).tocoo()
    kept = np.sort(best_in_groups(rest.row, rest.data, count))
    return sparse.csr_array((rest.data[kept], (rest.row[kept], rest.col[kept])), shape=pairs.shape)
