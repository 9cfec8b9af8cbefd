"""The step that says what lists are ranked by."""

from dataclasses import replace

import numpy as np
import scipy

from dien_batch.replay import Counters
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.rules._available import read_boosts
from dien_batch.scoring.rules._item_features import boosts
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import NO_AS_OF, UNKNOWN, Floats, Rows, find_column

_SHORTEST_HALF_LIFE = 7 * 86_400
_STRAY_HALF_LIVES = 52  # an event that is so long after the latest count has a wrong time


def weigh(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Multiply each row's priority by its boost, and in an audience by its user's activity."""
    options, priority = cohort.options, batch.priority
    assert priority is not None
    if options.boost:
        priority = priority * _boosts(cohort, batch, options.boost)
    # A next-item score is a share of what the user will take, however little that is.
    if (
        options.top_users
        and cohort.encoders.spec.task == "next_item"
        and not options.without_activity
    ):
        priority = priority * activity(cohort, batch.rows, engine.counters)
    return replace(batch, priority=priority)


def without_popularity(engine: Engine, rows: Rows, scores: Floats) -> np.ndarray:
    """[rows] in float64: a model of lists' chances as lifts over the items' shares, from 0 to 1."""
    assert engine.retriever
    shares = engine.retriever.statistics.log_shares[:, 0]
    shares = shares[np.where(rows.items < len(shares), rows.items, UNKNOWN)]
    return scipy.special.expit(scipy.special.logit(scores.astype(np.float64)) - shares)


def activity(cohort: Cohort, rows: Rows, counters: Counters | None) -> np.ndarray:
    """[rows]: in proportion to the events that the user is expected to have.

    It is their past events. With a clock, those count half after half of a loyal user's time.
    """
    histories, timing = cohort.histories, cohort.encoders.spec.timing
    starts = histories.starts[histories.known_users(rows.users)]
    if not (timing and timing.seconds_per_unit and histories.times) or rows.as_of is None:
        return rows.ends - starts
    # One time for all cohorts, so that their users can be compared.
    origin = counters.watermark if counters else timing.typical_number * timing.seconds_per_unit

    def growth(times: np.ndarray) -> np.ndarray:
        half_lives = (times - origin) / max(timing.edges[-1], _SHORTEST_HALF_LIFE)
        return 2 ** np.where(half_lives < _STRAY_HALF_LIVES, half_lives, 0).clip(min=-500)

    # Each history is summed by itself, so that equal ones tie exactly in any cohort.
    _, firsts, places = np.unique(rows.ends * (rows.ends > starts), True, True)
    bounds = np.column_stack([starts[firsts], rows.ends[firsts]]).ravel()
    sums = np.add.reduceat(np.append(growth(rows.events["time"]), 0), bounds)[::2]
    moments = np.where(rows.as_of == NO_AS_OF, origin, rows.as_of)
    return sums[places] * (rows.ends > starts) / growth(moments)


def _boosts(cohort: Cohort, batch: Batch, name: str) -> np.ndarray:
    rows = batch.rows
    if cohort.available and cohort.available.boosts is not None:
        return cohort.available.boosts[cohort.offers(rows.users, rows.items)]
    if batch.given is not None and (column := find_column(batch.given.schema, name)):
        return read_boosts(batch.given, column, lambda x: cohort.items.decode(rows.items[x]))
    return cohort.of_items(boosts, name)[rows.items]
