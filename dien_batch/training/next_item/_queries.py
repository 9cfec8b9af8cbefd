"""What a model of lists holds out, and the queries that its ranker learns from.

For a job on a schedule, the latest periods are held out, and the schedule is replayed over them and
over the time before. For each next event, each user's latest events are held out.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from dien_batch._config import TrainingConfig
from dien_batch._errors import DienError
from dien_batch.evaluation import Queries, refresh_times
from dien_batch.replay import Log
from dien_batch.tables import NO_AS_OF, Indices, Mask, parts, sample_places
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._samples import Samples

_HELD_OUT_SHARE = 0.15  # of the events
_WARM_UP_SHARE = 0.1  # before so many of the events, too little has been counted
_JUDGED, _FURTHER, _EARLIER, _NEXT_EVENTS = 3000, 2500, 4000, 1500  # queries of each kind
_EARLIER_TARGETS, _MOST_EARLIER = 30_000, 12_000  # short lists need more queries to say as much
_EVENTS_FOR_A_CUT_OFF, _CUT_OFFS = 500, (8, 30)
# A real job differs from its schedule, so some of the queries do too.
_WITHOUT_AS_OF, _STALE, _WITHOUT_HISTORY, _AHEAD = 0.2, 0.1, 0.04, 0.6


def split(
    samples: Samples, log: Log, config: TrainingConfig, unseen: Mask | None
) -> tuple[Indices, Indices]:
    """The numbers of the training events, and of those held out."""
    if not log.recipe.scored_every:
        rng = np.random.default_rng(config.seed)
        return samples.split_by_user(config.validation_size, rng, unseen)
    times, period = log.events.times, log.recipe.scored_every
    size = min(config.validation_size or math.ceil(_HELD_OUT_SHARE * len(times)), len(times))
    start = times[-samples.fewer_if_learned(size, unseen)] - log.recipe.resolution
    # Whole periods, unless they would leave too little to train on.
    on_schedule = _end(log) - period * math.ceil((_end(log) - start) / period - 0.25)
    if times[len(times) // 2] < on_schedule <= log.end - log.recipe.resolution:
        start = on_schedule
    return samples.split(log.scratch.array(part >= start for part in parts(log.times)))


def held_out_start(data: Dataset) -> float:
    """Of a split by time: the first cut-off."""
    log, first = data.log, min(data.log.times[part].min() for part in parts(data.validation))
    period, last = log.recipe.scored_every, max(log.times[x].max() for x in parts(data.training))
    assert period
    on_schedule = _end(log) - period * math.ceil((_end(log) - first) / period)
    return float(on_schedule if on_schedule > last else first)


def make_queries(data: Dataset) -> tuple[Queries, Queries]:
    """Those that a backtest of the held-out events would judge, and further ones to learn from."""
    log, rng = data.log, np.random.default_rng(0)
    count = int(np.clip(len(log.times) // _EVENTS_FOR_A_CUT_OFF, *_CUT_OFFS))
    events = rng.permutation(data.validation[sample_places(len(data.validation))])
    basket_size = math.ceil(data.encoders.spec.basket_size)

    def next_events(size: int) -> Queries:
        return Queries.of_next_events(log, events[: size * basket_size], count // 2, data.weights)

    if not (period := log.recipe.scored_every):
        # As in a paper's protocol, these have no as-of time, and the counts of the whole log.
        judged = _some(next_events(_JUDGED + _FURTHER), _JUDGED + _FURTHER, rng)
        ones = np.ones(len(judged))
        judged = replace(judged, as_of=ones * NO_AS_OF, cut_offs=ones * log.end)
        further = _some(next_events(_FURTHER), _FURTHER, rng)
        # Such a model may still be asked some while before the event.
        ahead = rng.uniform(log.times[further.ends - 1], further.as_of)
        as_of = np.where(rng.random(len(further)) < _AHEAD, ahead, further.as_of)
        further = replace(
            further, as_of=as_of, cut_offs=refresh_times(as_of, log.recipe.day, count)
        )
        further = further if log.timing else judged[np.arange(0)]
        return judged, _varied(log, further, rng, stale=0)

    def scheduled(cut_offs: np.ndarray, size: int) -> Queries:
        each = size // max(len(cut_offs), 1) + 1
        choose = partial(_some_users, count=each, rng=rng)
        return Queries.at_cut_offs(log, cut_offs, period, choose=choose, weights=data.weights)

    start, end = held_out_start(data), log.end - log.recipe.resolution
    on_schedule = start + period * np.arange((end - start) // period + 1)
    judged = scheduled(on_schedule[:: len(on_schedule) // count + 1], _JUDGED)
    if len(judged) == 0:
        raise DienError(
            "No user has events both before and after a cut-off near the log's end, so no list can "
            "be judged. For anonymous sessions, give --scored-every 0."
        )
    # Cut-offs between those of the schedule show the same items at other ages.
    first = log.events.times[int(_WARM_UP_SHARE * len(log.events.times))]
    size = int(np.clip(_EARLIER_TARGETS / judged.sizes.mean(), _EARLIER, _MOST_EARLIER))
    many = int(np.clip(3 * (start - first) / period, count, 4 * count))
    further = scheduled(_spread(log, start, max(end - period / 2, start), count // 2), _FURTHER)
    earlier = scheduled(_spread(log, min(first, start), start, many), size)
    nexts = _some(next_events(_NEXT_EVENTS), min(_NEXT_EVENTS, len(judged) // 2), rng)
    # These need no refreshes of their own.
    grid = np.unique(np.concatenate([judged.cut_offs, further.cut_offs]))
    nexts = replace(nexts, cut_offs=grid[(grid.searchsorted(nexts.as_of, "right") - 1).clip(min=0)])
    scheduled_ones = _varied(log, Queries.concat([further, earlier]), rng)
    nexts = _varied(log, nexts, rng, without_as_of=0.7, stale=0.5)
    return judged, Queries.concat([scheduled_ones, nexts])


def _varied(
    log: Log,
    queries: Queries,
    rng: np.random.Generator,
    without_as_of: float = _WITHOUT_AS_OF,
    stale: float = _STALE,
) -> Queries:
    """Some lose their as-of time, some get the counts of an earlier cut-off, and some are of a new
    user. The two floats are shares of the queries.
    """
    draws = rng.random((4, len(queries)))
    grid, steps = np.unique(queries.cut_offs, return_inverse=True)
    return replace(
        queries,
        as_of=np.where(draws[0] < without_as_of, NO_AS_OF, queries.as_of),
        cut_offs=grid[np.where(draws[1] < stale, (steps * draws[2]).astype(int), steps)],
        ends=np.where(
            draws[3] < _WITHOUT_HISTORY, log.histories.starts[queries.users], queries.ends
        ),
    )


def _spread(log: Log, first: float, last: float, count: int) -> np.ndarray:
    """At most so many cut-offs from `first` up to `last`, with like numbers of events between."""
    times, step = log.events.between(first, last).times, max(log.recipe.resolution, 1)
    chosen = times[np.arange(count) * len(times) // count] if len(times) else times
    # An event's own time would make that event sure to be a target.
    shift = np.random.default_rng(0).random(len(chosen)) * min(
        log.recipe.scored_every or 0, log.recipe.day
    )
    return np.unique(((chosen - shift) // step * step).clip(min=first))


def _end(log: Log) -> float:
    """The first cut-off after the log. A period of over a day starts at a midnight."""
    step = min(log.recipe.scored_every or np.inf, log.recipe.day)
    return ((log.end - log.recipe.resolution) // step + 1) * step


def _some(queries: Queries, count: int, rng: np.random.Generator) -> Queries:
    return queries[_some_users(np.arange(len(queries)), count, rng)]


def _some_users(users: Indices, count: int, rng: np.random.Generator) -> Indices:
    return np.sort(rng.permutation(users)[:count])
