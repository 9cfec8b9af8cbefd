"""Joining and scoring one bucket of users, with a model that each process loads once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.shared import Shared

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline._pieces import Piece, by_role
from dien_batch.pipeline._shuffle import Pieces, Shuffle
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
    history_layout,
    open_engine,
    read_as_of,
    score_cohort,
)
from dien_batch.tables import (
    Encoders,
    Events,
    empty_table,
    is_ruled_out,
    rechunk,
    require_column,
    without_views,
)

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

    def acquire(self, loaded: Bundle | None = None) -> Engine:
        return self.handle.acquire(
            lambda: open_engine(loaded or Bundle.load(self.bundle, self.manifest), self.hardware)
        )


def make_pieces(
    table: pa.Table,
    role: str,
    encoders: Encoders,
    options: Options,
    shuffle: Shuffle,
    position: tuple[int, int],
) -> Pieces:
    """Histories go as runs of item indices, and without what --as-of rules out."""
    if role != "histories":
        name = encoders.spec.columns.updated(options.columns, "--column").user_id
        user = require_column(table.schema, name, "user_id", role)
        return shuffle.split(table, user, role, position)
    layout, (clock, as_of) = (
        history_layout(table.schema, encoders, options),
        read_as_of(encoders, options),
    )
    rows, table = len(table), without_views(table.select(dict.fromkeys(layout.names)))
    if as_of and layout.time:
        is_later = is_ruled_out(table[layout.time], clock, as_of, is_whole=False)
        table = table.filter(~is_later) if is_later.any() else table
    runs = Events.read(table, layout, encoders.items).by_user().pack(encoders.items)
    return shuffle.split(runs, "user", role, position, later_rows=rows - len(table))


def group_pieces(
    pieces: beam.PCollection, step: Callable[[], AbstractContextManager[None]]
) -> beam.PCollection:
    """The join: all pieces of a bucket together, once no bucket has proved too large."""
    # Empty, but the grouping waits for it. For a side input, Dask would read all tables again.
    checked = (
        pieces
        | "CountEvents" >> beam.MapTuple(lambda key, piece: (key[1], piece.events))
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
    own, encoders = by_role(pieces), engine.encoders

    def tables(role: str) -> Iterator[pa.Table]:
        return map(Piece.table, own[role]) if role in own else iter([empty_table(schemas[role])])

    histories = pa.concat_tables(tables("histories"))
    if "histories" in own:
        layout = history_layout(schemas["histories"], encoders, options)
        histories = Events.unpack(histories, layout, schemas["histories"], encoders.items)
    users, exclude, named = (
        pa.concat_tables(tables(role)) if role in schemas else None
        for role in ("users", "exclude", "for_users")
    )
    cohort = Cohort(encoders, options, histories, users, available, exclude, named)
    cohort.counts.add_later(sum(piece.later_rows for piece in own.get("histories", ())))
    chunks = (
        rechunk(tables("candidates"), _CHUNK_ROWS, _CHUNK_BYTES)
        if "candidates" in schemas
        else None
    )
    return cohort.counts, score_cohort(engine, cohort, chunks, bool(options.top_users))


def _check_size(
    element: tuple[int, int], step: Callable[[], AbstractContextManager[None]]
) -> Pieces:
    with step():
        if element[1] > MAX_BUCKET_EVENTS:
            raise DienError(
                f"One bucket of users has {element[1]:,} events, and the limit is "
                f"{MAX_BUCKET_EVENTS:,}. If one user has most of them, remove bots and placeholder "
                "ids from the histories. If not, give more --buckets."
            )
    return ()
