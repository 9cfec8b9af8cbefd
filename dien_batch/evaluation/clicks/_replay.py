"""Scoring impressions as a job in each period would have, with the bundle refreshed before it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import hash_sample
from dien_batch.evaluation._queries import refresh_times, split_by
from dien_batch.evaluation._setup import Setup, on_all_cores
from dien_batch.evaluation.clicks._impressions import LabelledRows
from dien_batch.replay import Log
from dien_batch.scoring import Cohort, Engine, open_users
from dien_batch.tables import EventColumns, Floats, Histories, Indices, Rows, Scratch, Times

_BATCH_ROWS, _KEPT_ROWS = 8192, 20_000
_MAX_REFRESHES = 1000


@dataclass(frozen=True)
class Replay:
    """One model's scores for all the impressions."""

    engine: Engine
    histories: Histories
    layout: EventColumns
    rows: Rows
    probabilities: Floats
    """[rows, labels]"""
    rates: Floats | None
    """[rows]: the baseline's probabilities, if the model has one."""
    kept: Indices
    kept_rows: Rows
    """The rows numbered `kept`, of a sample of the users, with the signals of their period."""

    @classmethod
    def run(
        cls, name: str, setup: Setup, log: pa.Table, shown: LabelledRows, ignore_time: bool
    ) -> "Replay":
        """The log is read once, for all periods."""
        engine = setup.engine(name)
        encoders = engine.encoders
        profiles = setup.users and open_users(setup.users, encoders, setup.options)
        whole_log = setup.options_of(name).model_copy(update={"as_of": None})
        cohort = Cohort(encoders, whole_log, log, profiles.read() if profiles else None)
        histories = cohort.histories
        users, items = cohort.encode_users(shown.user_ids), cohort.encode_items(shown.item_ids)
        rows = cohort.rows(
            users, items, shown.table, _cutoffs(setup, shown, histories, ignore_time)
        )

        probabilities = np.empty((len(rows), max(len(encoders.spec.labels), 1)), np.float32)
        rates = np.empty(len(rows), np.float32) if encoders.seen.baseline else None
        output = "probabilities" if "probabilities" in encoders.outputs else "scores"

        keep = np.zeros(len(rows), bool)
        keep[hash_sample(shown.user_ids, _KEPT_ROWS)] = True

        def score(refreshed: Engine, batch: Indices) -> tuple[Indices, Rows]:
            own = refreshed.with_signals(rows[batch], histories)
            probabilities[batch] = refreshed.values(output, own, histories).reshape(len(own), -1)
            if rates is not None:
                rates[batch] = refreshed.rates(own, histories)
            return batch[keep[batch]], own[keep[batch]]

        steps = (
            (refreshed, part[np.lexsort((rows.ends[part], rows.users[part]))])
            for refreshed, part in _periods(engine, histories, rows, setup)
        )
        scored = on_all_cores("Scoring", score, steps, _BATCH_ROWS, len(rows))
        numbers, parts = zip(*scored, strict=True)
        kept = np.concatenate(numbers), Rows.concat(parts)
        return cls(engine, histories, cohort.layout, rows, probabilities, rates, *kept)

    def of_label(self, name: str) -> Floats | None:
        labels = self.engine.encoders.spec.labels
        return self.probabilities[:, labels.index(name)] if name in labels else None


def _cutoffs(
    setup: Setup, shown: LabelledRows, histories: Histories, ignore_time: bool
) -> Times | None:
    if ignore_time:
        as_of = setup.as_of if histories.times else None
        return as_of and as_of.take(np.zeros(len(shown), np.int64))
    if histories.times is None:
        raise DienError(
            "The histories are lists without times, so nothing tells what a sample may see. "
            "Add a list of timestamps or, if they are all earlier than the samples, --ignore-time."
        )
    return shown.cutoffs(setup)


def _periods(
    engine: Engine, histories: Histories, rows: Rows, setup: Setup
) -> Iterator[tuple[Engine, Indices]]:
    """In time order, the engine as `refresh` would have left it, and the rows that it scores."""
    encoders, moments = engine.encoders, rows.as_of
    if (
        not (engine.counters and encoders.spec.signals)
        or moments is None
        or np.isinf(moments).any()
    ):
        yield engine, np.arange(len(rows))
        return
    assert engine.retriever
    if not setup.period:
        moments = moments.clip(min=engine.counters.watermark)
        moments = refresh_times(moments, encoders.spec.recipe.day, _MAX_REFRESHES)
    log, parts = Log.for_model(histories, encoders, Scratch()), split_by(moments)
    replayed = engine.retriever.statistics.replay(log, (moments[part[0]] for part in parts))
    for statistics, part in zip(replayed, parts, strict=True):
        yield engine.with_statistics(statistics, encoders), part
