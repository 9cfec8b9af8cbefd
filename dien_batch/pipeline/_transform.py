"""`ScoreCandidates`: the shuffle and the scoring step, for use in other Beam pipelines."""

import secrets
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.pipeline._buckets import (
    ScoredBucket,
    SharedModel,
    make_pieces,
    merge_best,
    score_bucket,
    split_best,
)
from dien_batch.pipeline._pieces import Piece
from dien_batch.pipeline._shuffle import GroupByBucket, Key, Pieces, Shuffle
from dien_batch.scoring import (
    Available,
    BundleManifest,
    Counts,
    Device,
    EngineChoice,
    Hardware,
    Options,
    check_call,
)
from dien_batch.tables import with_types, with_wide_codes

_ROLES = {"candidates", "histories", "users", "available", "exclude", "for_users"}
_Result = tuple[int, str, Any]
"""A bucket's number, a kind ("scored", "rejected", "best" or "counts"), and a table or counts."""


class ScoreCandidates(beam.PTransform):
    """Joins candidates with histories by user, and scores them with a bundle.

    It takes a dict of bounded PCollections under "candidates", "histories" and, if they are needed,
    "users", "available", "exclude" and "for_users". Their elements are Arrow tables or record
    batches, with one schema in each collection. It gives a dict of PCollections of Arrow tables:
    "scored" and "rejected". The pipeline fails where `Scorer` would refuse the same tables.

    Args:
        buckets: how many groups of users to make; aim for 250,000 input rows in each.
    """

    def __init__(
        self,
        bundle: PathLike,
        *,
        options: Options | None = None,
        device: Device = "auto",
        allow_tf32: bool = False,
        engine: EngineChoice = "auto",
        buckets: int = 64,
    ) -> None:
        super().__init__()
        if buckets < 1:
            raise DienError(f"buckets must be at least 1, not {buckets}.")
        folder = Location.parse(bundle)
        hardware = Hardware(device, allow_tf32, engine)
        self._model = SharedModel(folder, BundleManifest.read(folder), hardware)
        self._options, self._shuffle = options or Options(), Shuffle(buckets)

    def expand(self, tables: Any) -> Any:  # Beam warns about any hint for a dict of collections
        if not isinstance(tables, Mapping) or "histories" not in tables or set(tables) - _ROLES:
            raise DienError('Apply ScoreCandidates to {"candidates": ..., "histories": ...}.')
        if type(tables["histories"].pipeline.runner).__name__ == "DaskRunner":
            raise DienError(
                "Beam's Dask runner computes only a pipeline's last branch, so it would skip the "
                "checks of ScoreCandidates. Write the tables as Parquet and call dien_batch.score "
                'with beam_options=["--runner=DaskRunner"], or choose another runner.'
            )
        model, options, shuffle = self._model, self._options, self._shuffle
        options.require_tables(tables.get("users"), tables.get("available"))
        columns = model.manifest.columns.updated(options.columns, "columns")
        tables, available = {role: _checked(x, role) for role, x in tables.items()}, None
        if "available" in tables:
            available = beam.pvalue.AsSingleton(
                tables.pop("available")
                | "Gather available" >> beam.combiners.ToList()
                | "Read available" >> beam.Map(_read_available, columns, options)
            )
        # A bucket may get no row of a table, and must still know its columns.
        schemas = {
            role: beam.pvalue.AsSingleton(
                collection
                | f"Schemas of {role}" >> beam.Map(lambda table: with_wide_codes(table.schema))
                | f"Schema of {role}" >> beam.CombineGlobally(_only_schema, role)
            )
            for role, collection in tables.items()
        }
        pieces = [
            collection | f"Split {role}" >> beam.FlatMap(_split, role, model, options, shuffle)
            for role, collection in tables.items()
        ]
        results = (
            pieces
            | beam.Flatten()
            | "ShuffleByUser" >> GroupByBucket(shuffle)
            | "Score" >> beam.ParDo(_Score(model, options), available=available, **schemas)
        )
        if options.top_users:  # an item's best users come from all buckets
            merged = (
                results
                | "SplitBest" >> beam.FlatMap(_split_best, columns, shuffle)
                | "ShuffleByItem" >> GroupByBucket(shuffle)
                | "MergeBest" >> beam.FlatMap(_merge_best, columns, options)
            )
            results = (results, merged) | "AllResults" >> beam.Flatten()
        _ = (
            results
            | "Take counts" >> beam.FlatMapTuple(lambda _, kind, x: [x] if kind == "counts" else [])
            | "Sum counts" >> beam.CombineGlobally(lambda counts: sum(counts, Counts()))
            | "Check" >> beam.Map(check_call, options, model.manifest.unknown_rates)
        )
        # Given columns get their types back, unless --nested has made lists of them.
        given = schemas.get("candidates")
        types = {"scored": None if options.nested else given, "rejected": given}
        return {x: results | f"Take {x}" >> beam.FlatMap(_take, x, types[x]) for x in types}


class _Score(beam.DoFn):
    """Scores one bucket of users. The tables' schemas and `available` are side inputs."""

    def __init__(self, model: SharedModel, options: Options) -> None:
        self._model, self._options = model, options

    def process(
        self, element: tuple[Key, Iterable[Piece]], available: Available | None, **schemas: Any
    ) -> Iterator[_Result]:
        for role, schema in schemas.items():
            if schema is None:
                raise DienError(f"The {role} collection is empty. Give at least an empty table.")
        # The DoFn keeps a reference, since Beam drops a shared object that nothing refers to.
        engine = self._engine = self._model.acquire()
        key, pieces = element
        yield from _results(key, score_bucket(engine, self._options, schemas, pieces, available))


def _results(key: Key, scored: ScoredBucket) -> Iterator[_Result]:
    yield from ((key[1], part, table) for part, table in scored.parts())
    yield key[1], "counts", scored.counts


def _split_best(result: _Result, columns: Columns, shuffle: Shuffle) -> Pieces:
    bucket, kind, table = result
    return split_best(table, columns, shuffle, bucket) if kind == "best" else ()


def _merge_best(
    element: tuple[Key, Iterable[Piece]], columns: Columns, options: Options
) -> Iterator[_Result]:
    return _results(element[0], merge_best(element[1], columns, options))


def _checked(collection: beam.PCollection, role: str) -> beam.PCollection:
    if not collection.windowing.is_default():
        raise DienError(
            f"The {role} collection has windows or triggers, and ScoreCandidates joins each user's "
            "whole histories. Apply beam.WindowInto(beam.window.GlobalWindows()) to it first."
        )
    return collection | f"Check {role}" >> beam.Map(_require_arrow, role)


def _require_arrow(element: Any, role: str) -> Any:
    if not isinstance(element, pa.Table | pa.RecordBatch):
        raise DienError(
            f"The {role} collection has a {type(element).__name__}, where ScoreCandidates takes "
            "Arrow tables. Read with ReadFromParquetBatched, or turn rows into tables with "
            "beam.BatchElements() | beam.Map(pyarrow.Table.from_pylist)."
        )
    return element


def _take(result: Any, wanted: str, given: pa.Schema | None) -> Iterator[pa.Table]:
    _, part, table = result
    if part == wanted:
        yield with_types(table, given or pa.schema([]))


def _read_available(tables: list[Any], columns: Columns, options: Options) -> Available:
    if _only_schema((table.schema.remove_metadata() for table in tables), "available") is None:
        raise DienError("The available collection is empty. Check what makes it.")
    return Available.read(pa.concat_tables(map(pa.table, tables)), columns, options)


def _split(table: Any, role: str, model: SharedModel, options: Options, shuffle: Shuffle) -> Pieces:
    """A collection's tables are not numbered, so a table's position is the time of its arrival.
    In a shuffle of several rounds, a hash of its first row chooses its block.
    """
    number = zlib.crc32(str(table.slice(0, 1)).encode()) % shuffle.buckets
    position = number - number % shuffle.fan_out, time.time_ns() << 64 | secrets.randbits(64)
    return make_pieces(pa.table(table), role, model.acquire().encoders, options, shuffle, position)


def _only_schema(schemas: Iterable[pa.Schema | None], role: str) -> pa.Schema | None:
    distinct = {schema for schema in schemas if schema is not None}
    if len(distinct) > 1:
        raise DienError(
            f"The {role} tables differ in their columns or types. Cast them to one schema."
        )
    return next(iter(distinct), None)
