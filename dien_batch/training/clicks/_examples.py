"""Samples as a scoring job would meet them, and the log's other events as further examples.

A job's counters may be fresh, stale or unusable, and its rows may have the period's cut-off, their
own, or none. Training meets each of these, so that scores stay calibrated in all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dien_batch.replay import CounterHistory
from dien_batch.retrieval import ItemStatistics
from dien_batch.signals import SIGNALS, Facts, count_signals, declared_columns
from dien_batch.tables import (
    NO_AS_OF,
    UNKNOWN,
    Floats,
    Indices,
    Rows,
    by_shard,
    encode_inputs,
    expand_groups,
    group_starts,
    parts,
    positions_in_groups,
    slices,
)
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._batches import Group, Sampler, hide_some_times
from dien_batch.training.data._rows import events_before
from dien_batch.training.data._shuffling import shuffle_pools

_EXACT_SHARE, _NO_AS_OF_SHARE = 0.15, 0.1
_STALE_SHARE, _HIDDEN_SHARE = 0.15, 0.15
_STALEST = 30  # days
_RUN = 8  # so many of a user's events in a row are predicted from one history
_MOST_ROWS_OF_A_HISTORY = 16  # in one batch, so that one long page is not most of it
_ROWS_AT_ONCE = 500_000
_OTHER_LABELS_WEIGHT, _ACTIONS_WEIGHT = 0.5, 1.0


@dataclass(frozen=True)
class Examples:
    """Rows with what they are to predict. Those of one history are neighbors."""

    rows: Rows
    targets: Floats
    weights: Floats
    """With `targets`, [rows, labels + actions]. A row has no weight on what it does not tell."""
    watermarks: np.ndarray
    """[rows]: when the row's counters were refreshed; NaN if it goes without."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Examples":
        return Examples(*(each[chosen] for each in vars(self).values()))

    def arrays(self) -> list[np.ndarray]:
        return [self.targets, self.weights, self.watermarks, *self.rows.columns().values()]

    def with_arrays(self, arrays: Sequence[np.ndarray]) -> "Examples":
        of_rows: dict[str, Any] = dict(zip(self.rows.columns(), arrays[3:], strict=True))
        return Examples(replace(self.rows, **of_rows), *arrays[:3])

    def __add__(self, other: "Examples") -> "Examples":
        pairs = zip(self.arrays(), other.arrays(), strict=True)
        return other.with_arrays(list(map(np.concatenate, pairs)))


class ExampleMaker:
    """Draws an epoch's examples, counts their signals, and cuts them into batches."""

    def __init__(self, sampler: Sampler, statistics: ItemStatistics, negative_rate: float) -> None:
        self._sampler, self._data, self._statistics = sampler, sampler.data, statistics
        self._negative_rate, labels = negative_rate, self._data.samples.labels
        assert labels is not None
        self._labels, share = labels, np.count_nonzero(labels[:, 0]) / len(labels)
        self._mean_population = share + (1 - share) / negative_rate

    def population(self, samples: Indices) -> Floats:
        """How many impressions each stands for."""
        return np.where(self._labels[samples, 0] == 1, 1, 1 / self._negative_rate).astype(
            np.float32
        )

    def on_schedule(self, samples: Indices) -> Examples:
        """As a job at the start of their period sees them, just after a refresh."""
        rows, labels = self._data.rows[samples], self._labels[samples]
        watermarks = np.full(len(rows), np.nan) if rows.as_of is None else rows.as_of
        # The first label is learned as it was sampled, and the others as the population has them.
        weights = ~np.isnan(labels) * (self.population(samples) / self._mean_population)[:, None]
        weights = np.column_stack([np.ones(len(labels)), _OTHER_LABELS_WEIGHT * weights[:, 1:]])
        targets, padded = (
            np.pad(each, [(0, 0), (0, len(self._data.encoders.spec.actions))]).astype(np.float32)
            for each in (np.nan_to_num(labels), weights)
        )
        return Examples(rows, targets, padded, watermarks)

    def for_training(self, samples: Indices, rng: np.random.Generator) -> Examples:
        examples, data = self.on_schedule(np.sort(samples)), self._data
        rows, watermarks = examples.rows, examples.watermarks
        if rows.as_of is None or len(rows) == 0:
            return examples
        # One draw for each history, so that its rows go on sharing it.
        histories = rows.history_numbers() - 1
        cut_off, counters, lag = rng.random((3, histories[-1] + 1))[:, histories]
        is_exact, exact = cut_off < _EXACT_SHARE, data.exact_rows[np.sort(samples)]
        assert exact.as_of is not None
        moments = np.where(is_exact, exact.as_of, rows.as_of)
        rows = replace(
            rows,
            ends=np.where(is_exact, exact.ends, rows.ends),
            lengths=np.where(is_exact, exact.lengths, rows.lengths),
            as_of=np.where(cut_off > 1 - _NO_AS_OF_SHARE, NO_AS_OF, moments),
        )
        if self._statistics.counters:
            day = data.log.recipe.day
            step = data.encoders.spec.scored_every or day / 96
            lags = step * np.floor(max(_STALEST * day / step, 2) ** lag)
            watermarks = np.where(counters < _STALE_SHARE, watermarks - lags, watermarks)
            is_hidden = (counters > 1 - _HIDDEN_SHARE) | (watermarks <= self._first_time)
            watermarks = np.where(is_hidden, np.nan, watermarks)
        return replace(examples, rows=rows, watermarks=watermarks)

    @property
    def other_events(self) -> int:
        return len(self._other_events)

    def events_each_epoch(self) -> int:
        return min(len(self._other_events), len(self._data.training))

    def of_events(self, count: int, rng: np.random.Generator) -> Examples:
        """About so many events that are no samples, each to predict its own actions."""
        data, others = self._data, self._other_events
        shifts = rng.integers(_RUN, size=data.histories.users.size)

        def drawn(events: Indices) -> list[np.ndarray]:
            users = data.histories.owners[events]
            places = positions_in_groups(users) + shifts[users]
            is_first = (places % _RUN == 0) | (np.diff(users, prepend=-1) != 0)
            runs = is_first.cumsum() - 1
            is_drawn = (rng.random(is_first.sum()) < count / max(len(others), 1))[runs]
            return self._of_events(events[is_drawn], events[is_first][runs][is_drawn]).arrays()

        shards = by_shard(others, data.histories.spans) or [others]
        return self._of_events(others[:0], others[:0]).with_arrays(
            data.histories.scratch.arrays(map(drawn, shards))
        )

    def _of_events(self, events: Indices, ends: Indices) -> Examples:
        """Each from the history that ends at the first event of its run."""
        data = self._data
        histories, encoders, users = data.histories, data.encoders, data.histories.owners[events]
        moments, watermarks = None, np.full(len(events), np.nan)
        if encoders.spec.timing:
            moments = watermarks = data.rows.events["time"][ends]
            ends = histories.first_from(users, data.rows.events["time"], moments)
            if encoders.spec.scored_every:
                watermarks = moments // encoders.spec.scored_every * encoders.spec.scored_every
        rows = replace(
            data.rows,
            users=users,
            ends=ends,
            lengths=np.minimum(ends - histories.starts[users], encoders.spec.max_history),
            items=histories.events[events],
            profile=data.profiles[users],
            context=np.full((len(events), len(encoders.context)), UNKNOWN),
            as_of=moments,
        )
        outputs = self._labels.shape[1] + len(encoders.spec.actions)
        targets, weights = np.zeros((2, len(events), outputs), np.float32)
        if encoders.spec.actions:
            targets[:, len(encoders.spec.labels) :] = rows.events["actions"][events]
            weights[:, len(encoders.spec.labels) :] = (
                _ACTIONS_WEIGHT / len(encoders.spec.actions) ** 0.5
            )
        return Examples(rows, targets, weights, watermarks)

    def with_signals(self, examples: Examples) -> Examples:
        encoders, is_hidden = self._data.encoders, np.isnan(examples.watermarks)
        if not encoders.spec.signals or examples.rows.signals is not None:
            return examples
        data, rows = self._data, examples.rows
        of_counters = np.array([each.source == "counters" for each in declared_columns(encoders)])
        signals = np.empty((len(rows), len(of_counters)), np.float32)

        def count(chosen: Indices, is_of_counters: bool, **more: Any) -> None:
            names = [
                x
                for x in encoders.spec.signals
                if (SIGNALS[x].source == "counters") == is_of_counters
            ]
            facts = Facts(rows[chosen], data.histories, self._statistics, encoders, **more)
            signals[np.ix_(chosen, of_counters == is_of_counters)] = count_signals(facts, names)

        if of_counters.any():
            watermarks = np.where(is_hidden, self._first_time, examples.watermarks)
            count(np.arange(len(rows)), True, replayed=(self._counter_history, watermarks))
            signals[np.ix_(is_hidden, of_counters)] = 0
        # The others read all the events of the rows' users, so they take a shard's at a time.
        shards = np.searchsorted([span.start for span in data.histories.spans], rows.ends)
        for shard in np.unique(shards):
            count(np.flatnonzero(shards == shard), False)
        return replace(examples, rows=replace(rows, signals=signals))

    def batches(
        self, samples: Indices, events: int, rng: np.random.Generator, workers: Workers = ALONE
    ) -> Iterator[Group]:
        """This worker's share of each batch of the samples, and of about so many other events.

        They come in random order, each with histories of like length, since padding would be most
        of the work. Signals are counted for a part at a time, so memory stays bounded.
        """
        others, count = self.of_events(events, rng), len(samples)
        for pool in shuffle_pools(count + len(others), rng):
            examples = self.for_training(samples[pool[pool < count]], rng)
            yield from self._batches(examples + others[pool[pool >= count] - count], rng, workers)

    def _batches(
        self, examples: Examples, rng: np.random.Generator, workers: Workers
    ) -> Iterator[Group]:
        own_rng = workers.own_generator(rng)
        places = positions_in_groups(examples.rows.history_numbers())
        starts = np.flatnonzero(places % _MOST_ROWS_OF_A_HISTORY == 0)
        order = rng.permutation(len(starts))
        runs, steps = expand_groups(np.diff(starts, append=len(examples))[order])
        shuffled = starts[order][runs] + steps
        for part in np.array_split(shuffled, len(shuffled) // _ROWS_AT_ONCE + 1):
            by_length = np.concatenate(self._sampler.by_length(examples.rows.lengths[part]))
            batches = list(map(workers.share, np.array_split(by_length, self._sampler.count(part))))
            own = np.sort(np.concatenate(batches))
            counted = self.with_signals(examples[part[own]])
            for number in rng.permutation(len(batches)):
                yield self.group(counted[own.searchsorted(batches[number])], own_rng)

    def group(self, examples: Examples, rng: np.random.Generator | None = None) -> Group:
        """A line for each row, and each history once. With `rng`, it is for training."""
        rows, tensor = examples.rows, self._sampler.tensor
        owners = rows.history_numbers() - 1
        grids = {True: np.arange(len(rows))[:, None], False: group_starts(owners)[:, None]}
        inputs = {"owners": owners}
        for each in self._data.encoders.inputs:
            inputs |= encode_inputs([each], rows, grids[each.is_of_candidates])
        negatives = inputs["history"][owners]
        if rng:
            inputs = hide_some_times(inputs, rng)
            negatives = self._sampler.popularity.other_than(negatives, rng)
        return Group(
            {name: tensor(array) for name, array in inputs.items()},
            tensor(examples.targets[:, None]),
            tensor(negatives),
            tensor(examples.weights[:, None]),
        )

    @cached_property
    def _other_events(self) -> Indices:
        """The counted ones before the held-out samples, whose user and item no sample has."""
        data, size = self._data, self._data.rows.items.max() + self._data.histories.items.size
        if not data.encoders.spec.actions:
            return np.empty(0, np.int64)
        events, histories = data.earlier_events, data.histories
        if self._negative_rate < 1:
            # In the samples' own days, the other events are just the negatives that were dropped.
            events = events_before(
                histories, data.samples, np.array([data.samples.seconds.argmin()])
            )
        sampled = histories.scratch.sorted(
            data.rows.users[x] * size + data.rows.items[x] for x in slices(len(data.rows))
        )

        def without_sample(own: Indices) -> Indices:
            pairs = histories.owners[own] * size + histories.events[own]
            has_sample = sampled.take(sampled.searchsorted(pairs), mode="clip") == pairs
            return own[data.log.counted[own] & ~has_sample]

        events = histories.scratch.array(map(without_sample, parts(events)))
        actions = data.rows.events["actions"]
        differ = any((actions[part] != actions[events[:1]]).any() for part in parts(events))
        return events if differ else events[:0]

    @cached_property
    def _counter_history(self) -> CounterHistory:
        log = self._data.log
        # Without a clock, cut-offs may not be multiples of the period, so every time is kept.
        period = log.recipe.scored_every if log.has_clock else 0
        return CounterHistory.replay(log.recipe, log.events, period or 0, log.scratch)

    @cached_property
    def _first_time(self) -> float:
        times = self._data.rows.events.get("time")
        return 0.0 if times is None else float(times.min())
