"""Turning held-out events into rows like those that scoring meets.

A job may have no cut-off, the event's own time as its cut-off, or an `--as-of` some while before
the user's next visit. Validation mixes the three, so that the blend suits them all.
"""

import math
from dataclasses import replace

import numpy as np

from dien_batch.tables import (
    NO_MOMENT,
    Histories,
    Indices,
    Rows,
    Timing,
    gaps_between,
    positions_in_groups,
)
from dien_batch.training.data._dataset import Dataset

_SHARES = (0.45, 0.1, 0.45)  # of those three
_VISIT_GAP_SECONDS = 1800
_MAX_VISIT = 20  # events; a longer one counts as several
_LOOK_BACK = 50
_DAY = 86_400
_TRIES = 50  # for each comeback that is wanted


def occasions(data: Dataset, limit: int) -> Rows:
    """At most `limit` rows, whose items are held-out targets."""
    rng = np.random.default_rng(0)
    held_out = data.by_weight(data.validation, rng)
    if data.rows.moments is None or data.samples.times is None:
        return data.rows[np.sort(rng.permutation(held_out)[:limit])]

    # A small log's samples are each used in several ways.
    total = min(limit, len(held_out) / max(_SHARES))
    drawn = [rng.permutation(held_out)[: math.ceil(share * total)] for share in _SHARES]
    order = np.argsort(np.concatenate(drawn), kind="stable")
    samples = np.concatenate(drawn)[order]
    way = np.repeat(np.arange(len(drawn)), list(map(len, drawn)))[order]
    rows, times = data.rows[samples], data.rows.events["time"]
    ends = np.where(way == 2, _after_longest_gap(data, samples), rows.ends)
    ahead = rng.uniform(times[ends - 1], times[ends])
    earlier = data.samples.earlier[samples] - (rows.ends - ends)
    rows = rows.with_windows(ends, np.minimum(earlier, data.encoders.max_history))
    return replace(rows, moments=np.choose(way, [NO_MOMENT, times[samples], ahead]))


def comebacks(data: Dataset, limit: int) -> Rows:
    """At most `limit` training events in which a user came back to an item, as a nightly job
    would have asked for them up to a day before. The model's times must be those of a clock.
    """
    rng, histories = np.random.default_rng(0), data.histories
    tries = min(_TRIES * limit, 2 * len(data.training))
    samples = np.sort(rng.choice(data.by_weight(data.training, rng), tries))
    rows, times = data.rows[samples], data.rows.events["time"]
    moments = times[samples] - rng.uniform(0, _DAY, len(samples))
    ends = histories.first_from(rows.users, times, moments)
    by_then, by_now = (histories.sightings(rows.users, rows.items, x)[0] for x in (ends, rows.ends))
    lengths = np.minimum(ends - histories.starts[rows.users], data.encoders.max_history)
    rows = replace(rows.with_windows(ends, lengths), moments=moments)
    # A list is judged by distinct items, so only the first return after the moment counts.
    chosen = np.flatnonzero((by_then > 0) & (by_then == by_now))
    return rows[np.sort(rng.permutation(chosen)[:limit])]


def number_visits(histories: Histories, timing: Timing | None) -> Indices | None:
    """[events]: grows by one with each user, and with each new visit. None without a clock.

    A nightly list is for a user's next visit, so validation must hold out whole ones.
    """
    if timing is None or timing.seconds_per_unit is None or histories.times is None:
        return None
    gaps = gaps_between(timing.read(histories.times), histories)
    is_first = np.isnan(gaps) | (gaps > _VISIT_GAP_SECONDS)
    events_left = positions_in_groups(is_first.cumsum()[::-1])[::-1] + 1
    return (is_first | (events_left % _MAX_VISIT == 0)).cumsum()


def _after_longest_gap(data: Dataset, samples: Indices) -> Indices:
    """Of each sample and its user's held-out events before it, the one after the longest gap."""
    times, is_held_out = data.rows.events["time"], np.zeros(len(data.rows), bool)
    is_held_out[data.validation] = True
    events = (samples[:, None] - np.arange(_LOOK_BACK)).clip(min=0)
    # A user's first event is never held out, so this stays within one user.
    unbroken = np.logical_and.accumulate(is_held_out[events], axis=1)
    gaps = np.where(unbroken, times[events] - times[events - 1], -1)
    return samples - gaps.argmax(axis=1)
