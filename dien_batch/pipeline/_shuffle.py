"""The way of a row to its bucket, in rounds that each cut a chunk into a bounded number of pieces.

A piece for each chunk and each bucket would make their number grow with the square of the input.
So with many buckets, a chunk is first cut by ranges of them. What a block of chunks has for one
range is again about a chunk, which the next round cuts finer. With 4 buckets and 2 pieces a chunk:

    chunk 0 or 1  ->  buckets 0-1 of chunks 0-1, buckets 2-3 of chunks 0-1
    chunk 2 or 3  ->  buckets 0-1 of chunks 2-3, buckets 2-3 of chunks 2-3
    buckets 0-1 of two chunks  ->  bucket 0, bucket 1
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dien_batch.pipeline._pieces import Piece, by_role, serialize
from dien_batch.tables import (
    Events,
    canonical_ids,
    group_starts,
    grouping_order,
    hash_ids,
    plain_table,
    rechunk,
)

MAX_FAN_OUT = 64
# Twice a read's chunk, so that a block which is a little over stays one.
_CHUNK_ROWS, _CHUNK_BYTES = 1_000_000, 128 << 20
Key = tuple[int, int]
"""A block of reads and a range of buckets. In the last round, 0 and the bucket."""
Pieces = Iterable[tuple[Key, Piece]]


@dataclass(frozen=True)
class Shuffle:
    """Brings together the rows of each id. An id's bucket is the same in every table."""

    buckets: int
    compresses: bool = True

    @property
    def rounds(self) -> int:
        return next(rounds for rounds in range(1, 64) if MAX_FAN_OUT**rounds >= self.buckets)

    @property
    def fan_out(self) -> int:
        return math.ceil(self.buckets ** (1 / self.rounds))

    def split(
        self, table: pa.Table, key: str, role: str, position: tuple[int, int], later_rows: int = 0
    ) -> Pieces:
        """The first round. The rows of one id keep their order."""
        table = plain_table(table)
        ids = canonical_ids(table[key], key)
        buckets = (hash_ids(ids) >> np.uint64(32)) * np.uint64(self.buckets) >> np.uint64(32)
        # Rows without an id are only counted, and together they might overfill a bucket.
        buckets[ids.is_null().to_numpy(False)] = np.arange(ids.null_count) % self.buckets
        buckets = buckets.astype(np.min_scalar_type(self.buckets))
        return self._cut(0, table, buckets, role, position, later_rows)

    def regroup(self, round_: int, pieces: Iterable[Piece]) -> Pieces:
        """A later round, on the pieces of one key of the round before."""
        for role, own in by_role(pieces).items():
            later_rows = sum(piece.later_rows for piece in own)
            chunks = rechunk((piece.table() for piece in own), _CHUNK_ROWS, _CHUNK_BYTES)
            for number, chunk in enumerate(chunks):
                table, buckets = chunk.remove_column(0), chunk.column(0).to_numpy()
                position = own[0].position[0], number
                yield from self._cut(round_, table, buckets, role, position, later_rows)
                later_rows = 0

    def _cut(
        self,
        round_: int,
        table: pa.Table,
        buckets: np.ndarray,
        role: str,
        position: tuple[int, int],
        later_rows: int,
    ) -> Iterator[tuple[Key, Piece]]:
        ranges, block = buckets // self.fan_out ** (self.rounds - 1 - round_), 0
        if round_ < self.rounds - 1:  # the next round need not hash the ids again
            table = table.add_column(0, "bucket", pa.array(buckets))
            block = position[0] // self.fan_out ** (round_ + 1)
        if (ranges[1:] < ranges[:-1]).any():
            order = grouping_order(ranges)
            table, ranges = table.take(order), ranges[order]
        starts = group_starts(ranges).tolist()
        if later_rows and not starts:
            starts, ranges = [0], np.zeros(1, int)
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=False):
            rows = table.slice(start, stop - start)
            events = Events.count(rows) if role == "histories" else 0
            piece = Piece(role, position, serialize(rows, self.compresses), events, later_rows)
            yield (block, int(ranges[start])), piece
            later_rows = 0
