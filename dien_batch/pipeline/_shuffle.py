"""The shuffle, which brings all rows of a user to one bucket. Rows travel in Arrow batches.

Splitting every chunk into a piece for every bucket would make the number of pieces grow with the
square of the input. So a job with many buckets shuffles in several rounds. The first splits each
chunk by ranges of buckets. What a block of chunks has for one range is again about as large as a
chunk, and the next round splits it finer. With 4 buckets and at most 2 pieces for each chunk:

    chunk 0 or 1  ->  buckets 0-1 of chunks 0-1, buckets 2-3 of chunks 0-1
    chunk 2 or 3  ->  buckets 0-1 of chunks 2-3, buckets 2-3 of chunks 2-3
    buckets 0-1 of two chunks  ->  bucket 0, bucket 1
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._pieces import Piece, by_role, serialize, spill
from dien_batch.pipeline.sinks import Writers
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
MAX_BUCKET_EVENTS = 10_000_000  # a bucket's histories are held in memory
# Twice a read's chunk, so that a block which is a little over stays one.
_CHUNK_ROWS, _CHUNK_BYTES = 1_000_000, 128 << 20
Key = tuple[int, int]
"""A block of reads and a range of buckets. In the last round, 0 and the bucket."""
Pieces = Iterable[tuple[Key, Piece]]
_Enclosing = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Shuffle:
    """Splits tables into keyed pieces. An id's bucket is the same in every table."""

    buckets: int
    compresses: bool = True
    spill_folder: Location | None = None
    """If given, the pieces' bytes go there, and only references to them cross Beam's shuffle."""
    attempt: str = ""
    """That of the job which spills, so that stopping the job also stops these writes."""

    @property
    def rounds(self) -> int:
        return next(rounds for rounds in range(1, 64) if MAX_FAN_OUT**rounds >= self.buckets)

    @property
    def fan_out(self) -> int:
        return math.ceil(self.buckets ** (1 / self.rounds))

    def split(
        self, table: pa.Table, key: str, role: str, position: tuple[int, int], later_rows: int = 0
    ) -> Pieces:
        """The first round, by a hash of the column `key`. The rows of one id keep their order."""
        table = plain_table(table)
        ids = canonical_ids(table[key], key)
        buckets = (hash_ids(ids) >> np.uint64(32)) * np.uint64(self.buckets) >> np.uint64(32)
        # Rows without an id are only counted, and together they might overfill a bucket.
        buckets[ids.is_null().to_numpy(False)] = np.arange(ids.null_count) % self.buckets
        buckets = buckets.astype(np.min_scalar_type(self.buckets))
        return self._spilled(self._cut(0, table, buckets, role, position, later_rows))

    def regroup(self, round_: int, pieces: Iterable[Piece]) -> Pieces:
        """A later round, on the pieces of one key of the round before."""
        for role, own in by_role(pieces).items():
            later_rows = sum(piece.later_rows for piece in own)
            chunks = rechunk((piece.table() for piece in own), _CHUNK_ROWS, _CHUNK_BYTES)
            for number, chunk in enumerate(chunks):
                table, buckets = chunk.remove_column(0), chunk.column(0).to_numpy()
                position = own[0].position[0], number
                cut = self._cut(round_, table, buckets, role, position, later_rows)
                yield from self._spilled(cut)
                later_rows = 0

    def _spilled(self, pieces: Pieces) -> Pieces:
        if self.spill_folder is None:
            return pieces
        with Writers.of(self.attempt).writing():
            return spill(pieces, self.spill_folder)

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


@beam.ptransform_fn
def GroupByBucket(
    pieces: beam.PCollection, shuffle: Shuffle, handling_errors: _Enclosing = nullcontext
) -> beam.PCollection:
    """From the pieces of `Shuffle.split` to ((0, bucket), all pieces of that bucket).

    Args:
        handling_errors: a context manager that encloses the work on each element.
    """
    for round_ in range(1, shuffle.rounds):
        pieces |= f"Gather{round_}" >> beam.GroupByKey()
        pieces |= f"Regroup{round_}" >> beam.FlatMap(_regroup, shuffle, round_, handling_errors)
    # This collection is empty, but the grouping waits for it, so that a bucket which is too large
    # is refused before any is scored. With a side input, Dask would read all tables again.
    checked = (
        pieces
        | "CountEvents" >> beam.MapTuple(lambda key, piece: (key[1], piece.events))
        | "SumEvents" >> beam.CombinePerKey(sum)
        | "CheckSizes" >> beam.FlatMap(_check_size, handling_errors)
    )
    return (pieces, checked) | "AwaitCheck" >> beam.Flatten() | beam.GroupByKey()


def _regroup(
    element: tuple[Key, Iterable[Piece]], shuffle: Shuffle, round_: int, handling_errors: _Enclosing
) -> Pieces:
    with handling_errors():
        yield from shuffle.regroup(round_, element[1])


def _check_size(element: tuple[int, int], handling_errors: _Enclosing) -> Pieces:
    with handling_errors():
        if element[1] > MAX_BUCKET_EVENTS:
            raise DienError(
                f"One bucket of users has {element[1]:,} events, and the limit is "
                f"{MAX_BUCKET_EVENTS:,}. If one user has most of them, remove bots and placeholder "
                "ids from the histories. If not, give more --buckets."
            )
    return ()
