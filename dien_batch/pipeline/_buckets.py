"""Joining and scoring one bucket of users, with a model that each process loads once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.shared import Shared

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._shuffle import Piece, serialize, split_by_id
from dien_batch.scoring import (
    Available,
    Bundle,
    BundleManifest,
    Cohort,
    Counts,
    Engine,
    Hardware,
    Options,
    Outcome,
    open_engine,
    score_cohort,
)
from dien_batch.tables import EventColumns, rechunk, require_column

MAX_BUCKET_EVENTS = 10_000_000
# Above a planned bucket's size, so that only a very heavy user's candidates are cut in chunks.
_CHUNK_ROWS = 1_250_000
_CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class SharedModel:
    """Travels in the job graph in place of the bundle, which workers fetch themselves."""

    bundle: Location
    manifest: BundleManifest
    hardware: Hardware
    handle: Shared = field(default_factory=Shared)

    def acquire(self) -> Engine:
        return self.handle.acquire(
            lambda: open_engine(Bundle.load(self.bundle, self.manifest), self.hardware)
        )


def make_pieces(
    table: pa.Table, role: str, columns: Columns, buckets: int, position: tuple[int, int]
) -> Iterator[tuple[int, Piece]]:
    user = require_column(table.schema, columns.user_id, "user_id", role)
    layout = EventColumns.find(table.schema, columns, role) if role == "histories" else None
    for bucket, rows in split_by_id(table, user, buckets):
        yield bucket, Piece(role, position, layout.count(rows) if layout else 0, serialize(rows))


def group_pieces(
    pieces: beam.PCollection, step: Callable[[], AbstractContextManager[None]]
) -> beam.PCollection:
    """The join: all pieces of a bucket together, once no bucket has proved too large."""
    # Empty, but the grouping waits for it. For a side input, Dask would read all tables again.
    checked = (
        pieces
        | "CountEvents" >> beam.MapTuple(lambda bucket, piece: (bucket, piece.events))
        | "SumEvents" >> beam.CombinePerKey(sum)
        | "CheckSizes" >> beam.FlatMap(_check_size, step)
    )
    return (pieces, checked) | "AwaitCheck" >> beam.Flatten() | "GroupByBucket" >> beam.GroupByKey()


def score_bucket(
    engine: Engine,
    options: Options,
    schemas: Mapping[str, pa.Schema],
    pieces: Iterable[Piece],
    available: Available | None,
) -> tuple[Counts, Iterator[tuple[Outcome, pa.Table]]]:
    """The bucket's tables, and counts that are whole once the tables have been read.

    `schemas` has each table that was given. Histories are held whole; candidates stream past.
    """
    pieces = sorted(pieces, key=lambda piece: piece.position)

    def tables(role: str) -> Iterator[pa.Table]:
        own = [piece for piece in pieces if piece.role == role]
        return (piece.table() for piece in own) if own else iter([schemas[role].empty_table()])

    histories, users, exclude = (
        pa.concat_tables(tables(role)) if role in schemas else None
        for role in ("histories", "users", "exclude")
    )
    cohort = Cohort(engine.encoders, options, histories, users, available, exclude)
    chunks = (
        rechunk(tables("candidates"), _CHUNK_ROWS, _CHUNK_BYTES)
        if "candidates" in schemas
        else None
    )
    return cohort.counts, score_cohort(engine, cohort, chunks, bool(options.top_users))


def _check_size(
    element: tuple[int, int], step: Callable[[], AbstractContextManager[None]]
) -> Iterable[tuple[int, Piece]]:
    with step():
        if element[1] > MAX_BUCKET_EVENTS:
            raise DienError(
                f"One bucket of users has {element[1]:,} events, and the limit is "
                f"{MAX_BUCKET_EVENTS:,}. If one user has most of them, remove bots and placeholder "
                "ids from the histories. If not, give more --buckets."
            )
    return ()
