"""Batches for a next-item model: whole sequences, in which every event is a target.

A target is predicted from the baskets before its own, and never from the rest of that basket.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dien_batch.tables import (
    UNKNOWN,
    Arrays,
    Indices,
    Mask,
    Rows,
    encode_inputs,
    expand_groups,
    group_starts,
    positions_in_groups,
    windows,
)
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._batches import (
    Sampler,
    hide_some_as_of,
    hide_some_times,
    shuffle_buffers,
)


@dataclass(frozen=True)
class Sequences:
    """The sequences of a batch that have similar lengths. Items are positions in its `items`.

    For one user with the baskets a | b c | d:

        history       a b c       the last basket is in nobody's history
        targets       a b c d
        basket        0 1 1 2
        steps_before  0 1 3
    """

    history: Tensor
    """[sequences, steps]"""
    steps_before: Tensor
    """[sequences, baskets]: how many steps come before each basket of targets."""
    sequence: Tensor
    basket: Tensor
    targets: Tensor
    """These three are [targets]: each one's sequence, its basket there, and its item."""
    excluded: Tensor
    """[2, pairs]: a target, and one of the shared negatives that it does not compete with."""
    weights: Tensor
    """[targets]"""
    profile: Tensor | None = None
    """[sequences, fields]"""
    events: Tensor | None = None
    """[sequences, steps, fields]"""
    gaps: Tensor | None = None
    """[sequences, steps]"""
    ages: Tensor | None = None
    """[sequences, baskets, steps]: the age of each step at the time of each basket."""


@dataclass(frozen=True)
class SequenceBatch:
    """Groups of sequences, and the negatives that all their targets share."""

    items: Tensor
    """The distinct items of the batch, so that each is embedded once."""
    log_counts: Tensor
    """[items of the batch]: the log of each one's popularity."""
    negatives: Tensor
    """[negatives], as positions in `items`."""
    log_draws: Tensor
    """[negatives]: the log of how often each is expected to be drawn, for the log-Q correction."""
    groups: list[Sequences]
    share: float = 1
    """The fraction of the whole batch's targets that this worker has."""
    weight: float = 1
    """Multiplies the loss, so that the mean over the workers weighs all targets alike."""


class SequenceSampler:
    """Cuts each user's `events` into sequences, and draws negatives from the catalog."""

    most_targets = 1000  # of one sequence, since a basket may be of any size
    most_older = 1000  # how many earlier events are searched to tell if an item is new to its user
    negative_power = 0.5  # between uniform and by popularity, so rare items are pushed down too

    def __init__(
        self, sampler: Sampler, events: Indices, counts: np.ndarray, negatives: int
    ) -> None:
        """`counts` [items] are the popularity that the network learns each item's lift over."""
        self._sampler, self._data, self._events = sampler, sampler.data, events
        self._negatives = negatives
        self._log_counts = np.log1p(counts, dtype=np.float32)
        weights = (counts + 1.0) ** self.negative_power
        weights[UNKNOWN] = 0
        self._chances = weights / weights.sum()
        self._cumulative = self._chances.cumsum()

    def batches(
        self, rng: np.random.Generator, workers: Workers = ALONE
    ) -> Iterator[SequenceBatch]:
        """This worker's share of each batch. Every event is a target in exactly one batch."""
        own_rng = workers.own_generator(rng)
        for buffer in shuffle_buffers(len(self._events), rng):
            firsts, sizes = self._cut(self._events[buffer], rng)
            order = rng.permutation(len(firsts))
            batch_of = (sizes[order].cumsum() - 1) // self._sampler.batch_size
            for batch in np.split(order, group_starts(batch_of)[1:]):
                own = workers.share(batch)
                share = sizes[own].sum() / sizes[batch].sum()
                weight = share * workers.count if share < 1 else 1
                tensors = self._batch(firsts[own], sizes[own], own_rng)
                yield replace(tensors, share=share, weight=weight)

    def _cut(self, events: Indices, rng: np.random.Generator) -> tuple[Indices, Indices]:
        """The first target of each sequence, and how many targets it has.

        A long history is cut between baskets, at different places in each epoch.
        """
        data, longest = self._data, self._data.encoders.spec.max_history
        users, earlier = data.samples.users[events], data.samples.earlier[events]
        is_long = np.bincount(users) > longest
        shifts = rng.integers(longest, size=len(is_long)) * is_long
        # This key changes with the user, and after every `longest` events of one user.
        keys = users * (len(data.rows) + longest) + (earlier + shifts[users]) // longest
        # A buffer may have two stretches of one user's events, and lack those between.
        is_first = (np.diff(keys, prepend=-1) != 0) | (np.diff(events, prepend=-1) != 1)
        starts = np.flatnonzero(positions_in_groups(is_first.cumsum()) % self.most_targets == 0)
        return events[starts], np.diff(starts, append=len(users))

    def _batch(self, firsts: Indices, sizes: Indices, rng: np.random.Generator) -> SequenceBatch:
        data, tensor = self._data, self._sampler.tensor
        # Stratified sampling, which is less noisy than independent draws.
        count = min(self._negatives, 4 * len(self._chances))
        draws = (np.arange(count) + rng.random(count)) / count * self._cumulative[-1]
        negatives = np.searchsorted(self._cumulative[:-1], draws, side="right")

        rows = data.rows[firsts + sizes - 1]  # the last target's history holds those of the others
        parts = self._sampler.by_length(rows.lengths)
        inputs = [self._inputs(rows[part], firsts[part], sizes[part], rng) for part in parts]
        used = (x[name].ravel() for x in inputs for name in ("history", "targets"))
        items = np.unique(np.concatenate([negatives, *used]))
        negative_places = np.searchsorted(items, negatives)

        groups = []
        for part, arrays in zip(parts, inputs, strict=True):
            for name in ("history", "targets"):
                arrays[name] = np.searchsorted(items, arrays[name])
            is_older = self._older_items(rows[part], items)
            arrays["excluded"] = _excluded(arrays, negative_places, is_older)
            groups.append(Sequences(**{name: tensor(array) for name, array in arrays.items()}))
        return SequenceBatch(
            tensor(items),
            tensor(self._log_counts[items]),
            tensor(negative_places),
            tensor(np.log(self._chances[negatives] * len(negatives))).to(torch.float32),
            groups,
        )

    def _older_items(self, rows: Rows, items: Indices) -> Mask:
        """[rows, items]: the sorted `items` that a user interacted with before the history."""
        firsts = rows.ends - rows.lengths
        counts = firsts - self._data.histories.starts[rows.users]
        row, back = expand_groups(counts.clip(max=self.most_older))
        older = rows.events["item"][firsts[row] - 1 - back]
        places = np.searchsorted(items, older).clip(max=len(items) - 1)
        is_older, is_in_batch = np.zeros((len(rows), len(items)), bool), items[places] == older
        is_older[row[is_in_batch], places[is_in_batch]] = True
        return is_older

    def _inputs(
        self, rows: Rows, firsts: Indices, sizes: Indices, rng: np.random.Generator
    ) -> Arrays:
        """The fields of `Sequences` but for `excluded`, with items as indices into the catalog."""
        data, encoders = self._data, self._data.encoders
        names = "history", "profile", "events", "gaps"
        declared = [each for each in encoders.inputs if each.name in names]
        inputs = encode_inputs(declared, rows, np.arange(len(rows))[:, None])

        sequence, places = expand_groups(sizes)
        events, baskets = firsts[sequence] + places, data.histories.baskets
        basket = baskets[events] - baskets[firsts][sequence]
        before = np.zeros((len(rows), basket.max() + 1), np.int64)
        before[sequence, basket] = data.rows.ends[events] - (rows.ends - rows.lengths)[sequence]
        items, weights = data.rows.items[events], np.ones(len(events), np.float32)
        inputs |= {
            "steps_before": before,
            "sequence": sequence,
            "basket": basket,
            "targets": np.where(items < encoders.items.size, items, UNKNOWN),
            "weights": weights if data.weights is None else data.weights[events],
        }
        if encoders.spec.timing:
            times = windows(rows.events["time"], rows.ends, rows.lengths)
            as_of = np.zeros(before.shape)
            as_of[sequence, basket] = rows.events["time"][events]
            as_of = hide_some_as_of(as_of, rng)
            latest = np.take_along_axis(times, before - 1, axis=1)
            inputs["ages"] = encoders.spec.timing.ages(times[:, None], latest, as_of)
        return hide_some_times(inputs, rng)


def _excluded(arrays: Arrays, negatives: Indices, is_older: Mask) -> Indices:
    """A target that is new to its user competes only with new items, and a repeat with all.

    How often users come back to an item is for the ranker to learn. The network would spend much of
    its capacity on pushing down the very items that its interest is made of.
    """
    history, sequence, targets = arrays["history"], arrays["sequence"], arrays["targets"]
    sequences, steps = np.indices(history.shape)
    first_step = np.where(is_older, np.int16(-1), np.int16(history.shape[1]))
    np.minimum.at(first_step, (sequences, history), steps.astype(np.int16))

    before = arrays["steps_before"][sequence, arrays["basket"]].astype(np.int16)
    is_excluded = first_step.take(negatives, axis=1)[sequence] < before[:, None]
    is_excluded[first_step[sequence, targets] < before] = False
    is_excluded |= negatives == targets[:, None]
    return np.stack(np.divmod(np.flatnonzero(is_excluded), len(negatives)))
