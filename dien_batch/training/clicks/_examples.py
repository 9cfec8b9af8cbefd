"""The training examples of a click model: the labelled samples, and the log's other events.

A scoring job's counters may be fresh, stale or unusable. Its rows may be scored as of the period's
cut-off, as of their own time, or with no time at all. Training shows the model each of these cases,
so that its scores stay calibrated in all of them.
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
    is_in_sorted,
    parts,
    positions_in_groups,
    slices,
)
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._batches import Group, Sampler, hide_some_times, shuffle_buffers


@dataclass(frozen=True)
class ExampleSettings:
    """The first four are the shares of the histories that differ from a punctual job's."""

    exact_as_of: float = 0.15
    no_as_of: float = 0.1
    stale_counters: float = 0.15
    no_counters: float = 0.15
    stalest_days: int = 30
    events_of_a_history: int = 8  # consecutive events share one history, and so one GRU pass
    rows_of_a_history: int = 16  # at most, in one batch, so that one long page is not most of it
    rows_at_once: int = 500_000  # bounds the memory of the signals
    other_labels_weight: float = 0.5  # the first label is the score, so it counts most


SETTINGS = ExampleSettings()


@dataclass(frozen=True)
class Examples:
    """Rows and what they are to predict. The rows of one history are neighbors."""

    rows: Rows
    targets: Floats
    weights: Floats
    """These two are [rows, labels + actions]. An unknown target has a weight of 0."""
    watermarks: np.ndarray
    """[rows]: when the row's counters were last refreshed, or NaN if it has none."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Examples":
        return Examples(*(each[chosen] for each in vars(self).values()))

    def __add__(self, other: "Examples") -> "Examples":
        pairs = zip(self.arrays(), other.arrays(), strict=True)
        return other.with_arrays(list(map(np.concatenate, pairs)))

    def arrays(self) -> list[np.ndarray]:
        return [self.targets, self.weights, self.watermarks, *self.rows.columns().values()]

    def with_arrays(self, arrays: Sequence[np.ndarray]) -> "Examples":
        """The inverse of `arrays`, for other rows."""
        of_rows: dict[str, Any] = dict(zip(self.rows.columns(), arrays[3:], strict=True))
        return Examples(replace(self.rows, **of_rows), *arrays[:3])


class ExampleMaker:
    """Draws an epoch's examples, counts their signals, and cuts them into batches."""

    def __init__(self, sampler: Sampler, statistics: ItemStatistics, negative_rate: float) -> None:
        data = self._data = sampler.data
        assert data.samples.labels is not None
        self._sampler, self._statistics, self._negative_rate = sampler, statistics, negative_rate
        self._spec, self.labels = data.encoders.spec, data.samples.labels
        positives = np.count_nonzero(self.labels[:, 0]) / len(self.labels)
        self._mean_impressions = positives + (1 - positives) / negative_rate
        sources = [signal.source for signal in declared_columns(data.encoders)]
        self._is_from_counters = np.array([source == "counters" for source in sources], bool)
        self._first_time = float(data.rows.events["time"].min()) if self._spec.timing else 0.0
        self._other_events = self._find_other_events()
        self.other_events = len(self._other_events)
        """How many events are no samples, and can be examples of their own actions."""

    def batches(
        self, samples: Indices, events: int, rng: np.random.Generator, workers: Workers = ALONE
    ) -> Iterator[Group]:
        """This worker's share of each batch of the `samples` and of about `events` other events."""
        others, count = self.of_events(events, rng), len(samples)
        for buffer in shuffle_buffers(count + len(others), rng):
            examples = self.for_training(samples[buffer[buffer < count]], rng)
            yield from self._cut(examples + others[buffer[buffer >= count] - count], rng, workers)

    def _cut(
        self, examples: Examples, rng: np.random.Generator, workers: Workers
    ) -> Iterator[Group]:
        """Into batches of similar history lengths, since padding would be most of the work."""
        own_rng = workers.own_generator(rng)
        # Shuffle runs of rows that share a history, so that the network reads it once for all.
        places = positions_in_groups(examples.rows.history_numbers())
        starts = np.flatnonzero(places % SETTINGS.rows_of_a_history == 0)
        order = rng.permutation(len(starts))
        runs, steps = expand_groups(np.diff(starts, append=len(examples))[order])
        shuffled = starts[order][runs] + steps
        for part in np.array_split(shuffled, len(shuffled) // SETTINGS.rows_at_once + 1):
            by_length = np.concatenate(self._sampler.by_length(examples.rows.lengths[part]))
            batches = list(map(workers.share, np.array_split(by_length, self._sampler.count(part))))
            own = np.sort(np.concatenate(batches))
            counted = self.with_signals(examples[part[own]])
            for number in rng.permutation(len(batches)):
                yield self.group(counted[own.searchsorted(batches[number])], own_rng)

    def group(self, examples: Examples, rng: np.random.Generator | None = None) -> Group:
        """As tensors that hold each history once. With `rng`, they are for training."""
        rows, tensor = examples.rows, self._sampler.tensor
        owners = rows.history_numbers() - 1
        inputs, first_rows = {"owners": owners}, group_starts(owners)
        for each in self._data.encoders.inputs:
            grid = np.arange(len(rows)) if each.is_of_candidates else first_rows
            inputs |= encode_inputs([each], rows, grid[:, None])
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

    def impressions(self, samples: Indices) -> Floats:
        """How many impressions each sample stands for: several, if it is a sampled negative."""
        is_positive = self.labels[samples, 0] == 1
        return np.where(is_positive, 1, 1 / self._negative_rate).astype(np.float32)

    def on_schedule(self, samples: Indices) -> Examples:
        """The samples as a job sees them at the start of their period, just after a refresh."""
        rows, labels = self._data.rows[samples], self.labels[samples]
        count = labels.shape[1]
        targets, weights = np.zeros((2, len(rows), count + len(self._spec.actions)), np.float32)
        targets[:, :count] = np.nan_to_num(labels)
        # The first label is learned as it was sampled. The weights undo that for the others.
        unsampled = self.impressions(samples) / self._mean_impressions
        weights[:, :count] = SETTINGS.other_labels_weight * ~np.isnan(labels) * unsampled[:, None]
        weights[:, 0] = 1
        watermarks = np.full(len(rows), np.nan) if rows.as_of is None else rows.as_of
        return Examples(rows, targets, weights, watermarks)

    def for_training(self, samples: Indices, rng: np.random.Generator) -> Examples:
        """Like `on_schedule`, but some get another as-of time, and some stale counters or none."""
        samples = np.sort(samples)
        examples, exact = self.on_schedule(samples), self._data.exact_rows[samples]
        rows, watermarks = examples.rows, examples.watermarks
        if rows.as_of is None or exact.as_of is None or len(rows) == 0:
            return examples
        # There is one draw for each history, so that its rows go on sharing it.
        histories = rows.history_numbers() - 1
        time_draws, counter_draws, lag_draws = rng.random((3, histories[-1] + 1))[:, histories]
        is_exact = time_draws < SETTINGS.exact_as_of
        as_of = np.where(is_exact, exact.as_of, rows.as_of)
        rows = replace(
            rows,
            ends=np.where(is_exact, exact.ends, rows.ends),
            lengths=np.where(is_exact, exact.lengths, rows.lengths),
            as_of=np.where(time_draws > 1 - SETTINGS.no_as_of, NO_AS_OF, as_of),
        )
        if self._statistics.counters:
            day = self._data.log.recipe.day
            period = self._spec.scored_every or day / 96
            # A lag is a whole number of periods, drawn uniformly on a log scale.
            lags = period * np.floor(max(SETTINGS.stalest_days * day / period, 2) ** lag_draws)
            watermarks = watermarks - lags * (counter_draws < SETTINGS.stale_counters)
            has_none = (counter_draws > 1 - SETTINGS.no_counters) | (watermarks <= self._first_time)
            watermarks[has_none] = np.nan
        return replace(examples, rows=rows, watermarks=watermarks)

    def of_events(self, count: int, rng: np.random.Generator) -> Examples:
        """Draw about `count` of the other events, in runs of consecutive events of one user."""
        histories, others = self._data.histories, self._other_events
        run = SETTINGS.events_of_a_history
        shifts = rng.integers(run, size=histories.users.size)

        def drawn(events: Indices) -> list[np.ndarray]:
            users = histories.owners[events]
            places = positions_in_groups(users) + shifts[users]
            is_first = (places % run == 0) | (np.diff(users, prepend=-1) != 0)
            runs = is_first.cumsum() - 1
            is_drawn = (rng.random(is_first.sum()) < count / max(len(others), 1))[runs]
            return self._of_runs(events[is_drawn], events[is_first][runs][is_drawn]).arrays()

        arrays = histories.scratch.arrays(map(drawn, by_shard(others, histories.spans) or [others]))
        return self._of_runs(others[:0], others[:0]).with_arrays(arrays)

    def _of_runs(self, events: Indices, ends: Indices) -> Examples:
        """Each event predicts its actions from the history before `ends`, where its run starts."""
        data, spec, histories = self._data, self._spec, self._data.histories
        users, as_of, watermarks = histories.owners[events], None, np.full(len(events), np.nan)
        if spec.timing:
            as_of = watermarks = data.rows.events["time"][ends]
            ends = histories.first_from(users, data.rows.events["time"], as_of)
            if spec.scored_every:
                watermarks = as_of // spec.scored_every * spec.scored_every
        rows = replace(
            data.rows,
            users=users,
            ends=ends,
            lengths=np.minimum(ends - histories.starts[users], spec.max_history),
            items=histories.events[events],
            profile=data.profiles[users],
            context=np.full((len(events), len(data.encoders.context)), UNKNOWN),
            as_of=as_of,
        )
        labels, actions = len(spec.labels), len(spec.actions)
        targets, weights = np.zeros((2, len(events), labels + actions), np.float32)
        if actions:
            targets[:, labels:] = rows.events["actions"][events]
            weights[:, labels:] = 1 / actions**0.5
        return Examples(rows, targets, weights, watermarks)

    def with_signals(self, examples: Examples, workers: Workers = ALONE) -> Examples:
        """Add the model's signals. If all `workers` have the same examples, they share the work."""
        if not self._spec.signals:
            return examples
        own = workers.share(np.arange(len(examples)))
        if len(own) == len(examples):
            signals = self._count_signals(examples.rows, examples.watermarks)
        else:
            counted = self._count_signals(examples.rows[own], examples.watermarks[own])
            signals = workers.concatenate(counted)
        return replace(examples, rows=replace(examples.rows, signals=signals))

    def _count_signals(self, rows: Rows, watermarks: np.ndarray) -> Floats:
        """[rows, signals], with the counters as they were at each row's watermark."""
        data, has_none = self._data, np.isnan(watermarks)
        signals = np.empty((len(rows), len(self._is_from_counters)), np.float32)
        from_counters = [x for x in self._spec.signals if SIGNALS[x].source == "counters"]
        if from_counters:
            replayed = self._counter_history, np.where(has_none, self._first_time, watermarks)
            facts = Facts(rows, data.histories, self._statistics, data.encoders, replayed=replayed)
            signals[:, self._is_from_counters] = count_signals(facts, from_counters)
            signals[np.ix_(has_none, self._is_from_counters)] = 0
        # The other signals read all the events of the rows' users, so they take a shard at a time.
        others = [name for name in self._spec.signals if name not in from_counters]
        shards = np.searchsorted([span.start for span in data.histories.spans], rows.ends)
        for shard in np.unique(shards):
            chosen = np.flatnonzero(shards == shard)
            facts = Facts(rows[chosen], data.histories, self._statistics, data.encoders)
            signals[np.ix_(chosen, ~self._is_from_counters)] = count_signals(facts, others)
        return signals

    def without_counters(self, counted: Examples) -> Examples:
        """Examples that have their signals, with zeros for those that come from the counters."""
        assert counted.rows.signals is not None
        signals = np.where(self._is_from_counters, 0, counted.rows.signals)
        return replace(counted, rows=replace(counted.rows, signals=signals))

    def _find_other_events(self) -> Indices:
        """The counted events before the held-out samples, whose user and item no sample has."""
        data, histories, events = self._data, self._data.histories, self._data.earlier_events
        if not self._spec.actions:
            return np.empty(0, np.int64)
        if self._negative_rate < 1:
            # In the samples' own days, the other events are just the negatives that were dropped.
            first = np.array([data.samples.seconds.argmin()])
            events = data.samples.events_before(first, histories)
        size = data.rows.items.max() + histories.items.size
        sampled = histories.scratch.sorted(
            data.rows.users[x] * size + data.rows.items[x] for x in slices(len(data.rows))
        )

        def without_sample(some: Indices) -> Indices:
            pairs = histories.owners[some] * size + histories.events[some]
            has_sample = is_in_sorted(pairs, sampled)
            return some[data.log.counted[some] & ~has_sample]

        events = histories.scratch.array(map(without_sample, parts(events)))
        # If they all have the same actions, there is nothing to learn from them.
        actions = data.rows.events["actions"]
        differ = any((actions[part] != actions[events[:1]]).any() for part in parts(events))
        return events if differ else events[:0]

    @cached_property
    def _counter_history(self) -> CounterHistory:
        log = self._data.log
        # Without a clock, cut-offs may not be multiples of the period, so every time is kept.
        period = log.recipe.scored_every if log.has_clock else 0
        return CounterHistory.replay(log.recipe, log.events, period or 0, log.scratch)
