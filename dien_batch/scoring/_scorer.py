"""Scoring tables that are already in memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from dien_batch._errors import DienError, explaining_os_errors
from dien_batch._storage import Location, PathLike
from dien_batch.options import Options
from dien_batch.scoring._job_tables import open_available, open_exclude, open_histories, open_users
from dien_batch.scoring.accounting._measures import check_call
from dien_batch.scoring.bundle._bundle import Bundle
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.engines._choice import open_engine
from dien_batch.scoring.engines._devices import Device, EngineChoice, Hardware
from dien_batch.scoring.rules._available import Available
from dien_batch.scoring.steps._candidates import check_catalog
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._line import score_cohort
from dien_batch.tables import TableLike, open_table, to_arrow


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
        self._engine = open_engine(
            Bundle.load(Location.parse(bundle)), Hardware(device, allow_tf32, engine)
        )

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
        histories: TableLike,
        users: TableLike | None = None,
        options: Options | None = None,
        *,
        available: TableLike | None = None,
        exclude: TableLike | None = None,
    ) -> Scores:
        """Score each candidate, or, with none and `top_k` or `top_users`, make lists."""
        engine, options, items = self._engine, options or Options(), None
        if not isinstance(options, Options):
            raise DienError(f"options is a {type(options).__name__}. Give a dien_batch.Options.")
        options.require_tables(users, available)
        encoders, profiles = engine.encoders, None
        columns = encoders.columns.updated(options.columns, "columns")
        if available is not None:
            stock = open_available(open_table(available, "available"), columns, options)
            items = Available.read(stock.read(), columns, options)
        if candidates is None:
            check_catalog(encoders, engine.retriever, options, items)
        if users is not None and (
            table := open_users(open_table(users, "users"), encoders, options)
        ):
            profiles = table.read()
        events = open_histories(open_table(histories, "histories"), encoders, options).read()
        if exclude is not None:
            exclude = open_exclude(open_table(exclude, "exclude"), columns).read()
        cohort = Cohort(encoders, options, events, profiles, items, exclude)
        given = None if candidates is None else [to_arrow(candidates, "candidates")]
        scores = Scores.collect(engine, cohort, given)
        check_call(cohort.counts, options, encoders.unknown_rates)
        return scores
