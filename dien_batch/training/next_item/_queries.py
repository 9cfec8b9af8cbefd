"""The queries that a next-item model is judged on, and those that its ranker learns from.

A query asks for one user's list at one time. For a job on a schedule, the schedule is replayed over
the held-out periods and over the time before. Otherwise each held-out event is a query.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation import Queries, refresh_times
from dien_batch.replay import Log
from dien_batch.tables import NO_AS_OF, Indices, parts, sample_places
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._splits import cut_off_before


@dataclass(frozen=True)
class QuerySettings:
    """More queries make the ranker and the figures less noisy, and take longer."""

    judged: int = 3000  # on the schedule, in the held-out periods
    between: int = 2500  # between its cut-offs, which shows the same items at other ages
    earlier: tuple[int, int] = 4000, 12_000  # before the held-out periods, at least and at most
    earlier_targets: int = 30_000  # those aim at this total, so short lists get more queries
    next_events: int = 1500  # at an event's own time, since a job may also be run off schedule
    events_for_a_cut_off: int = 500  # each cut-off costs a refresh of the statistics
    cut_offs: tuple[int, int] = 8, 30
    warm_up: float = 0.1  # in this first share of the events, too little has been counted
    # A real job differs from its schedule, so these shares of the queries do too.
    without_as_of: float = 0.2
    stale: float = 0.1
    without_history: float = 0.04
    ahead: float = 0.6  # of a model without a schedule: asked some time before the event


SETTINGS = QuerySettings()


def held_out_start(data: Dataset) -> float:
    """The first cut-off of a split by time."""
    first = min(data.log.times[part].min() for part in parts(data.validation))
    last_learned = max(data.log.times[part].max() for part in parts(data.training))
    cut_off = cut_off_before(data.log, first)
    return float(cut_off if cut_off > last_learned else first)


def make_queries(data: Dataset) -> tuple[Queries, Queries]:
    """Those that a backtest of the held-out events would judge, and further ones to learn from."""
    maker = _QueryMaker(data)
    period = data.log.recipe.scored_every
    return maker.on_schedule(period) if period else maker.for_next_events()


class _QueryMaker:
    """Draws the queries from one fixed seed, so that every worker has the same."""

    def __init__(self, data: Dataset) -> None:
        self._data, self._log, self._rng = data, data.log, np.random.default_rng(0)
        cut_offs = len(data.log.times) // SETTINGS.events_for_a_cut_off
        self._cut_offs = int(np.clip(cut_offs, *SETTINGS.cut_offs))
        self._events = self._rng.permutation(data.validation[sample_places(len(data.validation))])

    def for_next_events(self) -> tuple[Queries, Queries]:
        log, rng = self._log, self._rng
        # As in a paper's protocol, these have no as-of time, and the counts of the whole log.
        judged = self._next_events(SETTINGS.judged + SETTINGS.between)
        ones = np.ones(len(judged))
        judged = replace(judged, as_of=ones * NO_AS_OF, cut_offs=ones * log.end)
        if not log.timing:
            return judged, judged[np.arange(0)]
        further = self._next_events(SETTINGS.between)
        ahead = rng.uniform(log.times[further.ends - 1], further.as_of)
        as_of = np.where(rng.random(len(further)) < SETTINGS.ahead, ahead, further.as_of)
        cut_offs = refresh_times(as_of, log.recipe.day, self._cut_offs)
        further = replace(further, as_of=as_of, cut_offs=cut_offs)
        return judged, self._varied(further, SETTINGS.without_as_of, stale=0)

    def on_schedule(self, period: float) -> tuple[Queries, Queries]:
        log, count = self._log, self._cut_offs
        start, end = held_out_start(self._data), log.end - log.recipe.resolution
        schedule = start + period * np.arange((end - start) // period + 1)
        judged = self._at(schedule[:: len(schedule) // count + 1], period, SETTINGS.judged)
        if len(judged) == 0:
            raise DienError(
                "No user has events both before and after a cut-off near the log's end, so no list "
                "can be judged. For anonymous sessions, give --scored-every 0."
            )
        cut_offs = _spread(log, start, max(end - period / 2, start), count // 2)
        between = self._at(cut_offs, period, SETTINGS.between)

        first = log.events.times[int(SETTINGS.warm_up * len(log.events.times))]
        many = int(np.clip(3 * (start - first) / period, count, 4 * count))
        size = int(np.clip(SETTINGS.earlier_targets / judged.sizes.mean(), *SETTINGS.earlier))
        earlier = self._at(_spread(log, min(first, start), start, many), period, size)

        nexts = self._next_events(SETTINGS.next_events, most=len(judged) // 2)
        # These take the latest refresh of the other queries, so that they need none of their own.
        refreshes = np.union1d(judged.cut_offs, between.cut_offs)
        latest = (refreshes.searchsorted(nexts.as_of, "right") - 1).clip(min=0)
        nexts = replace(nexts, cut_offs=refreshes[latest])
        scheduled = Queries.concat([between, earlier])
        scheduled = self._varied(scheduled, SETTINGS.without_as_of, SETTINGS.stale)
        # A job that runs off its schedule often has no as-of time, and stale counts.
        nexts = self._varied(nexts, without_as_of=0.7, stale=0.5)
        return judged, Queries.concat([scheduled, nexts])

    def _at(self, cut_offs: np.ndarray, period: float, size: int) -> Queries:
        """About `size` queries, shared evenly between the cut-offs."""
        each, weights = size // max(len(cut_offs), 1) + 1, self._data.weights
        return Queries.at_cut_offs(
            self._log, cut_offs, period, choose=lambda x: self._some(x, each), weights=weights
        )

    def _next_events(self, size: int, most: float = math.inf) -> Queries:
        """For about `size` held-out baskets, each at its own time."""
        events = self._events[: size * math.ceil(self._data.encoders.spec.basket_size)]
        queries = Queries.of_next_events(self._log, events, self._cut_offs // 2, self._data.weights)
        return queries[self._some(np.arange(len(queries)), int(min(size, most)))]

    def _varied(self, queries: Queries, without_as_of: float, stale: float) -> Queries:
        """Some lose their as-of time, some get an earlier cut-off, and some lose their history."""
        as_of_draws, stale_draws, lag_draws, history_draws = self._rng.random((4, len(queries)))
        cut_offs, steps = np.unique(queries.cut_offs, return_inverse=True)
        no_history = self._log.histories.starts[queries.users]
        return replace(
            queries,
            as_of=np.where(as_of_draws < without_as_of, NO_AS_OF, queries.as_of),
            cut_offs=cut_offs[
                np.where(stale_draws < stale, (steps * lag_draws).astype(int), steps)
            ],
            ends=np.where(history_draws < SETTINGS.without_history, no_history, queries.ends),
        )

    def _some(self, values: Indices, count: int) -> Indices:
        return np.sort(self._rng.permutation(values)[:count])


def _spread(log: Log, first: float, last: float, count: int) -> np.ndarray:
    """At most `count` cut-offs from `first` up to `last`, with equally many events between them."""
    times, step = log.events.between(first, last).times, max(log.recipe.resolution, 1)
    chosen = times[np.arange(count) * len(times) // count] if len(times) else times
    # A cut-off at an event's own time would make that event sure to be a target.
    longest_shift = min(log.recipe.scored_every or 0, log.recipe.day)
    shifts = np.random.default_rng(0).random(len(chosen)) * longest_shift
    return np.unique(((chosen - shifts) // step * step).clip(min=first))
