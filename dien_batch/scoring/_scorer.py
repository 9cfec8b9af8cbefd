"""Scoring tables that are already in memory."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError, explaining_os_errors
from dien_batch._storage import Location, PathLike
from dien_batch.options import Options
from dien_batch.scoring._job_tables import (
    open_available,
    open_exclude,
    open_for_users,
    open_histories,
    open_users,
)
from dien_batch.scoring.accounting._measures import check_call
from dien_batch.scoring.bundle._bundle import Bundle
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.engines._choice import open_engine
from dien_batch.scoring.engines._devices import Device, EngineChoice, Hardware
from dien_batch.scoring.rules._available import Available
from dien_batch.scoring.steps._candidates import check_catalog
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._line import score_cohort
from dien_batch.tables import Encoders, TableLike, empty_table, open_table, to_arrow

_COLLECTIONS = list, tuple, set, range, pa.Array, pa.ChunkedArray


@dataclass(frozen=True)
class Scores:
    """What `Scorer.score` returns."""

    scored: pa.Table
    """In the candidates' order; under `top_k`, by user and rank; under `top_users`, by item."""
    rejected: pa.Table
    """The rows that could not be scored, each with its `reason`."""
    counts: dict[str, int]
    """As in a job's `_summary.json`."""

    @classmethod
    def collect(cls, engine: Engine, cohort: Cohort, given: Iterable[pa.Table] | None) -> "Scores":
        tables = list(score_cohort(engine, cohort, given))
        scored = pa.concat_tables(table for outcome, table in tables if outcome == "scored")
        rejected = pa.concat_tables(table for outcome, table in tables if outcome == "rejected")
        return cls(scored, rejected, cohort.counts.totals())


class Scorer:
    """Scores with a bundle. One scorer may serve many threads."""

    @explaining_os_errors
    def __init__(
        self,
        bundle: PathLike,
        *,
        device: Device = "auto",
        allow_tf32: bool = False,
        engine: EngineChoice = "auto",
    ) -> None:
        loaded = Bundle.load(Location.parse(bundle))
        self._source = (
            loaded.folder,
            loaded.manifest.model_checksum,
            Hardware(device, allow_tf32, engine),
        )
        self._engine = open_engine(loaded, self._source[2])

    def __getstate__(self) -> dict[str, object]:
        """A pickle names the bundle, and the process that gets it loads that on first use."""
        return {"_source": self._source}

    @cached_property
    def _engine(self) -> Engine:
        return _engine_of(*self._source)

    @property
    def device(self) -> str:
        """Where the model runs: "cpu" or "cuda"."""
        return self._engine.device

    @property
    def engine(self) -> str:
        """What runs it: "fused" or "onnxruntime"."""
        return self._engine.name

    @explaining_os_errors
    def score(
        self,
        candidates: TableLike | None,
        histories: TableLike | None,
        users: TableLike | None = None,
        options: Options | None = None,
        *,
        available: TableLike | None = None,
        exclude: TableLike | None = None,
        for_users: TableLike | Collection[object] | None = None,
    ) -> Scores:
        """Score each candidate, or, with none and `top_k` or `top_users`, make lists.

        `for_users` is a table or a collection of ids. If they are all new, `histories` may be None.
        """
        engine, options, items = self._engine, options or Options(), None
        if not isinstance(options, Options):
            raise DienError(f"options is a {type(options).__name__}. Give a dien_batch.Options.")
        options.require_tables(users, available)
        encoders, profiles = engine.encoders, None
        columns = encoders.spec.columns.updated(options.columns, "columns")
        if available is not None:
            stock = open_available(open_table(available, "available"), columns, options)
            items = Available.read(stock.read(), columns, options)
        if candidates is None:
            check_catalog(encoders, engine.retriever, options, items)
        if users is not None and (
            table := open_users(open_table(users, "users"), encoders, options)
        ):
            profiles = table.read()
        is_one_column = hasattr(for_users, "dtype")  # as NumPy's, pandas' and Polars' have
        if is_one_column or isinstance(for_users, _COLLECTIONS):
            for_users = {columns.user_id: pa.array(for_users)}
        if for_users is not None:
            for_users = open_for_users(open_table(for_users, "for_users"), columns).read()
            histories = _no_events(encoders, columns) if histories is None else histories
        events = open_histories(open_table(histories, "histories"), encoders, options).read()
        if exclude is not None:
            exclude = open_exclude(open_table(exclude, "exclude"), columns).read()
        cohort = Cohort(encoders, options, events, profiles, items, exclude, for_users)
        given = None if candidates is None else [to_arrow(candidates, "candidates")]
        scores = Scores.collect(engine, cohort, given)
        check_call(cohort.counts, options, encoders.seen.unknown_rates)
        return scores


@lru_cache(maxsize=2)  # a pool sends its scorer again with each task
def _engine_of(folder: Location, model_checksum: str, hardware: Hardware) -> Engine:
    bundle = Bundle.load(folder)
    if bundle.manifest.model_checksum != model_checksum:
        raise DienError(
            f"The bundle {folder} was replaced after this Scorer was made. Make a new Scorer."
        )
    return open_engine(bundle, hardware)


def _no_events(encoders: Encoders, columns: Columns) -> pa.Table:
    others = [columns.user_id, columns.timestamp, columns.tiebreak, *encoders.event_columns]
    types = {name: pa.null() for name in others if name}
    return empty_table(pa.schema(types | {columns.item_id: encoders.item_type or pa.string()}))
