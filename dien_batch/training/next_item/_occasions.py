"""What is held out, and how it becomes rows like those that scoring meets.

Where people come back, visit after visit, a list is for the next visit. The latest part of such a
log is held out, and lists are made at cut-offs, from counts as they stood then. Elsewhere, as with
reviews, each user's latest events are held out, and a list is for their next event.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dien_batch._config import TrainingConfig
from dien_batch.retrieval import Counting, ItemStatistics, Pairs, Query, Timeline
from dien_batch.tables import (
    NO_MOMENT,
    UNKNOWN,
    Histories,
    Indices,
    Mask,
    Rows,
    group_starts,
    parts,
    positions_in_groups,
    sample_places,
    tally,
    where,
)
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._log import Log

RARE_REPEATS = 0.01
_MAX_VISIT = 20  # baskets; a longer one is held out in parts
_LEAST_VISIT = 1.5  # events, on average. Below that, the next event is the next visit.
_HELD_OUT_SHARE = 0.15
_LEAST_RETURNING = 100  # users, across the cut-off
_FIRST_CUT = 0.2  # of the log: before it, too little has been counted
_ROWS_AT_A_CUT, _EARLIER_ROWS, _HELD_OUT_ROWS = 2500, 8000, 5000
# A job has no cut-off, the event's own time, or an `--as-of` some while before the next visit.
_SHARES = _NO_CUT_OFF, _OWN_TIME, _AS_OF = 0.45, 0.1, 0.45
_LOOK_BACK = 50


@dataclass(frozen=True)
class Occasions:
    """Lists to be made: users at a moment, the counts that a job has, and what each user takes."""

    rows: Rows
    wanted: Pairs
    """Within a row, in random order."""
    statistics: ItemStatistics

    def thinned(self, most: int) -> "Occasions":
        step, (rows, items) = len(self.rows) // most + 1, self.wanted
        wanted = Pairs(rows // step, items).where(rows % step == 0)
        return replace(self, rows=self.rows[np.arange(0, len(self.rows), step)], wanted=wanted)

    def query(self, histories: Histories) -> Query:
        catalog = np.arange(len(self.statistics.counts)) != UNKNOWN
        return Query(histories, self.rows.users, self.rows.ends, catalog)


def split(log: Log, config: TrainingConfig) -> tuple[Indices, Indices]:
    """The numbers of the training events, and of those held out."""
    samples, timeline, scratch = log.samples, log.timeline, log.timeline.scratch
    visits = _visit_starts(timeline) if log.timing else None
    if visits is not None and _has_regulars(log.histories, visits):
        times, starts = timeline.times, log.histories.starts
        in_order, firsts, lasts = scratch.sorted(parts(times)), starts[1:-1], starts[2:] - 1
        size = min(config.validation_size or int(_HELD_OUT_SHARE * len(times)), len(times))
        for count in (samples.fewer_if_learned(size, log.unseen), size):
            cut = in_order[-count]
            if np.count_nonzero((times[firsts] < cut) & (times[lasts] >= cut)) >= _LEAST_RETURNING:
                return samples.split(scratch.array(part >= cut for part in parts(times)))
    rng = np.random.default_rng(config.seed)
    return samples.split_by_user(config.validation_size, rng, log.unseen, visits)


def is_for_next_visit(data: Dataset) -> bool:
    """Whether `split` has held out the latest time of a log with regulars."""
    visits = (
        _visit_starts(data.timeline) if data.encoders.timing and data.is_split_by_time else None
    )
    return visits is not None and _has_regulars(data.histories, visits)


def after_cut_offs(data: Dataset, counting: Counting) -> list[Occasions]:
    """At the start of the held-out time and, if that gives few, halfway through it."""
    log = data.timeline
    times = log.scratch.sorted(log.times[part] for part in parts(data.validation))
    first = _at_cut_off(data, counting, times[0], np.inf)
    if len(first.rows) >= _ROWS_AT_A_CUT:
        return [first]
    second = _at_cut_off(data, counting, times[len(times) // 2], np.inf)
    return [first, second] if len(second.rows) else [first]


def earlier_cut_offs(data: Dataset, counting: Counting) -> Iterator[Occasions]:
    """Among the training events, the latest first. Each is followed by a like part of the log."""
    times, rows = data.timeline.scratch.sorted(parts(data.timeline.times)), 0
    reach = int(_HELD_OUT_SHARE * len(times))
    for cut in range(len(data.training) - reach, int(_FIRST_CUT * len(times)), -reach // 2):
        occasions = _at_cut_off(data, counting, times[cut], times[cut + reach])
        if len(occasions.rows):
            yield occasions
        if (rows := rows + len(occasions.rows)) >= _EARLIER_ROWS:
            return


def latest_of_each_user(data: Dataset, counting: Counting) -> Occasions:
    """Held-out baskets, with each kind of cut-off, so that the blend suits them all."""
    rng = np.random.default_rng(0)
    statistics = data.statistics_of(data.training, counting)
    events = _answers(data, data.validation, rng)
    starts = np.unique(data.rows.ends[events])
    if data.rows.moments is None or data.samples.times is None:
        starts = np.sort(rng.permutation(starts)[:_HELD_OUT_ROWS])
        return Occasions(data.rows[starts], _wanted(data, events, starts, starts), statistics)

    # A small log's baskets are each used in several ways.
    total = min(_HELD_OUT_ROWS, len(starts) / max(_SHARES))
    drawn = [rng.permutation(starts)[: math.ceil(share * total)] for share in _SHARES]
    order = np.argsort(np.concatenate(drawn), kind="stable")
    starts = np.concatenate(drawn)[order]
    way = np.repeat(np.arange(len(drawn)), list(map(len, drawn)))[order]
    times = data.rows.events["time"]
    ends = np.where(way == 2, _after_longest_gap(data, starts), starts)
    ahead = rng.uniform(times[ends - 1], times[ends])
    rows = _rows(data, ends, np.choose(way, [NO_MOMENT, times[starts], ahead]))
    return Occasions(rows, _wanted(data, events, starts, starts), statistics)


def _at_cut_off(data: Dataset, counting: Counting, cut: float, until: float) -> Occasions:
    """Known users with all that they take up to `until`, and some baskets at their own time."""
    rng, histories, times = np.random.default_rng(0), data.histories, data.rows.events["time"]
    scratch = histories.scratch
    events = scratch.array(where((part >= cut) & (part < until) for part in parts(times)))
    events = _answers(data, events, rng)
    users = np.flatnonzero(
        tally((histories.owners[x] for x in parts(events)), histories.users.size)
    )
    ends, stops = (histories.first_from(users, times, np.array(x)) for x in (cut, until))
    known = rng.permutation(np.flatnonzero(ends > histories.starts[users]))[:_ROWS_AT_A_CUT]
    some = events[sample_places(len(events))]
    starts = np.unique(data.rows.ends[some[data.rows.lengths[some] > 0]])
    starts = rng.permutation(starts)[: math.ceil(_OWN_TIME * len(known))]

    firsts, lasts = np.append(ends[known], starts), np.append(stops[known] - 1, starts)
    moments, order = np.append(np.full(len(known), cut), times[starts]), firsts.argsort()
    statistics = data.statistics_of(
        scratch.array(where(part < cut for part in parts(times))), counting
    )
    wanted = _wanted(data, events, firsts[order], lasts[order])
    return Occasions(_rows(data, firsts[order], moments[order]), wanted, statistics)


def _rows(data: Dataset, ends: Indices, moments: np.ndarray) -> Rows:
    """Those whose histories end at `ends`, where a basket starts."""
    return replace(data.rows[ends], moments=moments)


def _wanted(data: Dataset, events: Indices, firsts: Indices, lasts: Indices) -> Pairs:
    """For each row, the items of those `events` that are in the baskets from its first to last."""
    baskets, starts = data.histories.baskets, data.histories.basket_starts
    low, high = events.searchsorted([starts[baskets[firsts]], starts[baskets[lasts] + 1]])
    rows = np.repeat(np.arange(len(low)), high - low)
    pairs = Pairs(rows, data.rows.items[events[low[rows] + positions_in_groups(rows)]]).distinct()
    lottery = np.random.default_rng(0).random(len(pairs.rows))
    return pairs.where(np.lexsort((lottery, pairs.rows)))


def _answers(data: Dataset, events: Indices, rng: np.random.Generator) -> Indices:
    """Each event is an answer with a chance in proportion to its weight, if it has one."""
    if data.weights is None:
        return events
    weights = data.weights
    most = max(weights[part].max(initial=0) for part in parts(events))
    return data.histories.scratch.array(
        x[rng.random(len(x)) * most < weights[x]] for x in parts(events)
    )


def _has_regulars(histories: Histories, visits: Mask) -> bool:
    """Whether users come back to items, and take several in a visit."""
    events = len(histories.events)
    has_several = events >= _LEAST_VISIT * np.count_nonzero(visits)
    return bool(has_several and histories.repeats[-1] >= RARE_REPEATS * events)


def _visit_starts(log: Timeline) -> Mask | None:
    """[events]: whether each is the first of a visit. None without a clock."""

    def of_shard(events: Indices) -> Mask:
        baskets, is_first = group_starts(log.histories.baskets[events]), log.starts_visit(events)
        baskets_left = positions_in_groups(is_first[baskets].cumsum()[::-1])[::-1] + 1
        is_first[baskets[baskets_left % _MAX_VISIT == 0]] = True
        return is_first

    return log.scratch.array(map(of_shard, log.shards())) if log.has_clock else None


def _after_longest_gap(data: Dataset, samples: Indices) -> Indices:
    """Of each sample and its user's held-out events before it, the one after the longest gap."""
    times, held_out = data.rows.events["time"], data.validation
    events = (samples[:, None] - np.arange(_LOOK_BACK)).clip(min=0)
    # A user's first event is never held out, so this stays within one user.
    is_held_out = held_out.take(held_out.searchsorted(events), mode="clip") == events
    unbroken = np.logical_and.accumulate(is_held_out, axis=1)
    gaps = np.where(unbroken, times[events] - times[events - 1], -1)
    return samples - gaps.argmax(axis=1)
