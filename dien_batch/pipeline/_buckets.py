"""What is done to a bucket before and after the shuffle, by the job and by `ScoreCandidates`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.utils.shared import Shared

from dien_batch._config import Columns
from dien_batch._storage import Location
from dien_batch.pipeline._pieces import Piece, by_role
from dien_batch.pipeline._shuffle import Pieces, Shuffle
from dien_batch.pipeline.sinks import Part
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
    merge_audiences,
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

# This is above a planned bucket's size, so only a very heavy user's candidates come in chunks.
_CHUNK_ROWS, _CHUNK_BYTES = 1_250_000, 256 << 20
_MERGE_ROWS, _MERGE_BYTES = 500_000, 64 << 20


@dataclass(frozen=True)
class SharedModel:
    """Stands for the bundle in the job graph. Each worker process loads the bundle once."""

    bundle: Location
    manifest: BundleManifest
    hardware: Hardware
    handle: Shared = field(default_factory=Shared)

    def acquire(self, loaded: Bundle | None = None) -> Engine:
        return self.handle.acquire(
            lambda: open_engine(loaded or Bundle.load(self.bundle, self.manifest), self.hardware)
        )


@dataclass
class ScoredBucket:
    """A bucket's result. Rows are scored as `parts` is read, and only then is `counts` final."""

    counts: Counts
    tables: Iterable[tuple[Outcome, pa.Table]]
    awaits_merge: bool = False
    """With --top-users, the scored rows are only this bucket's best, and go on to `merge_best`."""

    def parts(self) -> Iterator[tuple[Part, pa.Table]]:
        for outcome, table in self.tables:
            if len(table):
                yield "best" if self.awaits_merge and outcome == "scored" else outcome, table
        if self.awaits_merge:
            self.counts = self.counts.before_merging()
        report_counters(self.counts)


def report_counters(counts: Counts) -> None:
    for name, value in counts.totals().items():
        Metrics.counter("dien_batch", name).inc(value)


def make_pieces(
    table: pa.Table,
    role: str,
    encoders: Encoders,
    options: Options,
    shuffle: Shuffle,
    position: tuple[int, int],
) -> Pieces:
    """Split a chunk of an input table by the buckets of its users.

    Histories are made smaller first: rows from --as-of on are dropped, item ids become indices,
    and each user's events become one row.
    """
    if role != "histories":
        name = encoders.spec.columns.updated(options.columns, "--column").user_id
        user = require_column(table.schema, name, "user_id", role)
        return shuffle.split(table, user, role, position)
    layout = history_layout(table.schema, encoders, options)
    clock, as_of = read_as_of(encoders, options)
    rows, table = len(table), without_views(table.select(dict.fromkeys(layout.names)))
    if as_of and layout.time:
        is_later = is_ruled_out(table[layout.time], clock, as_of, is_whole=False)
        table = table.filter(~is_later) if is_later.any() else table
    packed = Events.read(table, layout, encoders.items).by_user().pack(encoders.items)
    return shuffle.split(packed, "user", role, position, later_rows=rows - len(table))


def score_bucket(
    engine: Engine,
    options: Options,
    schemas: Mapping[str, pa.Schema],
    pieces: Iterable[Piece],
    available: Available | None,
) -> ScoredBucket:
    """Join a bucket's pieces and score them. Histories are held whole; candidates are streamed.

    Args:
        schemas: of each table that the job was given, since a bucket may have no row of one.
    """
    own, encoders = by_role(pieces), engine.encoders

    def tables(role: str) -> Iterator[pa.Table]:
        return map(Piece.table, own[role]) if role in own else iter([empty_table(schemas[role])])

    histories = pa.concat_tables(tables("histories"))
    if "histories" in own:
        layout = history_layout(schemas["histories"], encoders, options)
        histories = Events.unpack(histories, layout, schemas["histories"], encoders.items)
    users, exclude, for_users = (
        pa.concat_tables(tables(role)) if role in schemas else None
        for role in ("users", "exclude", "for_users")
    )
    cohort = Cohort(encoders, options, histories, users, available, exclude, for_users)
    cohort.counts.add_later(sum(piece.later_rows for piece in own.get("histories", ())))
    candidates = None
    if "candidates" in schemas:
        candidates = rechunk(tables("candidates"), _CHUNK_ROWS, _CHUNK_BYTES)
    awaits_merge = bool(options.top_users)
    scored = score_cohort(engine, cohort, candidates, awaits_merge)
    return ScoredBucket(cohort.counts, scored, awaits_merge)


def split_best(best: pa.Table, columns: Columns, shuffle: Shuffle, bucket: int) -> Pieces:
    """For --top-users: split a bucket's best rows by the buckets of their items."""
    item = require_column(best.schema, columns.item_id, "item_id", "scored")
    return shuffle.split(best, item, "scored", (bucket, 0))


def merge_best(pieces: Iterable[Piece], columns: Columns, options: Options) -> ScoredBucket:
    """For --top-users: keep each item's best users among the best of all buckets."""
    chunks = rechunk(map(Piece.table, by_role(pieces)["scored"]), _MERGE_ROWS, _MERGE_BYTES)
    table, counts = merge_audiences(chunks, columns, options)
    return ScoredBucket(counts, [("scored", table)])
