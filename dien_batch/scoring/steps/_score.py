"""Scoring a batch, and weighing the scores into the priority that lists are ranked by."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import scipy

from dien_batch._errors import DienError
from dien_batch.replay import Counters
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.rules._available import read_boosts
from dien_batch.scoring.rules._item_features import boosts
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._output import score_keys
from dien_batch.signals import is_before_watermark
from dien_batch.tables import NO_AS_OF, UNKNOWN, Floats, Rows, find_column

_SHORTEST_HALF_LIFE = 7 * 86_400  # of a user's activity, in seconds
_ACTIVITY_POWER = 0.75  # below 1, since the busiest users regress to the mean
_STRAY_HALF_LIVES = 52  # an event this long after the latest count has a wrong timestamp


def score(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Add each row's "score", a score for each further label of the model, and its priority.

    The engine computes the signals as it scores, and scores equal rows only once.
    """
    encoders, options, rows = engine.encoders, cohort.options, batch.rows
    if engine.retriever:
        too_early = is_before_watermark(rows, engine.retriever.statistics, encoders)
        cohort.counts.rows_without_counters += int(too_early.sum())
    keys = score_keys(encoders)
    output = "probabilities" if "probabilities" in encoders.outputs else "scores"
    values = engine.values(output, rows, cohort.histories).reshape(-1, len(keys))
    priority = values[:, 0]
    if options.without_popularity and encoders.spec.task == "next_item":
        lifts = without_popularity(engine, rows, priority)
        # Lists are ranked in float64, since many rare items have a lift of 1 in float32. An item's
        # users all share one popularity, so they are ranked by the plain score.
        values, priority = (
            lifts.astype(np.float32)[:, None],
            priority if options.top_users else lifts,
        )
    return replace(
        batch,
        rows=replace(rows, signals=None),
        results=dict(zip(keys, map(pa.array, values.T), strict=True)),
        priority=weigh(engine, cohort, batch, priority),
    )


def refuse_backfill(engine: Engine, rows: Rows) -> None:
    """Refuse to make lists for a time that the bundle's refreshed counts have seen past.

    A click model scores such rows without its counters, but a list depends on them too much.
    """
    spec, until = engine.encoders.spec, engine.retriever and engine.retriever.refreshed_until
    if until and spec.task == "next_item" and spec.timing and rows.as_of is not None:
        earliest = rows.as_of[rows.as_of != NO_AS_OF].min(initial=np.inf)
        if earliest <= until:
            raise DienError(
                f"The bundle was refreshed with events up to {spec.timing.show(until)}, so its "
                f"counts hold what happened after the cut-off {spec.timing.show(earliest)}. "
                "Refresh the exported bundle with --as-of set to that cut-off, and score with that."
            )


def weigh(engine: Engine, cohort: Cohort, batch: Batch, scores: np.ndarray) -> np.ndarray:
    """[rows]: each score times its --boost and, with --top-users, times its user's activity."""
    options = cohort.options
    if options.boost:
        scores = scores * _boosts(cohort, batch, options.boost)
    # A next-item score is a share of the user's next events, and says nothing of their number.
    is_share = cohort.encoders.spec.task == "next_item"
    if options.top_users and is_share and not options.without_activity:
        scores = scores * activity(cohort, batch.rows, engine.counters)
    return scores


def without_popularity(engine: Engine, rows: Rows, scores: Floats) -> np.ndarray:
    """[rows] in float64: sigmoid(logit(score) - log(the item's share of all events))."""
    assert engine.retriever
    shares = engine.retriever.statistics.log_shares[:, 0]
    shares = shares[np.where(rows.items < len(shares), rows.items, UNKNOWN)]
    return scipy.special.expit(scipy.special.logit(scores.astype(np.float64)) - shares)


def activity(cohort: Cohort, rows: Rows, counters: Counters | None) -> np.ndarray:
    """[rows]: in proportion to the number of events that the user is expected to have."""
    return _past_events(cohort, rows, counters) ** _ACTIVITY_POWER


def _past_events(cohort: Cohort, rows: Rows, counters: Counters | None) -> np.ndarray:
    """[rows]: the number of the user's past events.

    If the events have real times, they decay with the model's longest time scale as the half-life.
    """
    histories, timing = cohort.histories, cohort.encoders.spec.timing
    starts = histories.starts[histories.known_users(rows.users)]
    if not (timing and timing.seconds_per_unit and histories.times) or rows.as_of is None:
        return rows.ends - starts
    # The origin is the same for all cohorts, so that their users can be compared.
    origin = counters.watermark if counters else timing.typical_number * timing.seconds_per_unit

    def growth(times: np.ndarray) -> np.ndarray:
        half_lives = (times - origin) / max(timing.edges[-1], _SHORTEST_HALF_LIFE)
        return 2 ** np.where(half_lives < _STRAY_HALF_LIVES, half_lives, 0).clip(min=-500)

    # Each history is summed by itself, so that equal ones tie exactly in any cohort.
    _, firsts, places = np.unique(rows.ends * (rows.ends > starts), True, True)
    bounds = np.column_stack([starts[firsts], rows.ends[firsts]]).ravel()
    sums = np.add.reduceat(np.append(growth(rows.events["time"]), 0), bounds)[::2]
    as_of = np.where(rows.as_of == NO_AS_OF, origin, rows.as_of)
    return sums[places] * (rows.ends > starts) / growth(as_of)


def _boosts(cohort: Cohort, batch: Batch, name: str) -> np.ndarray:
    rows = batch.rows
    if cohort.available and cohort.available.boosts is not None:
        return cohort.available.boosts[cohort.offers(rows.users, rows.items)]
    if batch.given is not None and (column := find_column(batch.given.schema, name)):
        return read_boosts(batch.given, column, lambda x: cohort.items.decode(rows.items[x]))
    return cohort.of_items(boosts, name)[rows.items]
