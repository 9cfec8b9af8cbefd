"""Batches for a next-item model: whole sequences, in which every event is a target."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dien_batch.tables import (
    NO_MOMENT,
    UNKNOWN,
    Arrays,
    Indices,
    Rows,
    encode_inputs,
    group_starts,
    windows,
)
from dien_batch.training.data._batches import MOMENTS_HIDDEN, Sampler, hide_some_times

_SHARED_NEGATIVES = 1024
# Between uniform and by popularity, so that rare items are pushed down too.
_NEGATIVE_POWER = 0.5


@dataclass(frozen=True)
class Sequences:
    """The sequences of a batch that are of like length. Step t is predicted from those before."""

    history: Tensor
    """[sequences, steps], as places in the batch's `items`."""
    is_target: Tensor
    """[sequences, steps]: false on padding, and on an event that only continues a sequence."""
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
    """[sequences, steps, steps]: at the moment of each step, the age of each."""


@dataclass(frozen=True)
class SequenceBatch:
    """Groups of sequences, and the negatives that all their targets share."""

    items: Tensor
    """The distinct items of the batch, so that each is embedded once."""
    log_counts: Tensor
    """[items of the batch]: the log of each one's popularity."""
    negatives: Tensor
    """[negatives], as places in `items`."""
    log_draws: Tensor
    """[negatives]: the log of how often each is expected to be drawn, for the log-Q correction."""
    groups: list[Sequences]


class SequenceSampler:
    """Cuts each user's training events into sequences, and draws negatives from the catalog."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._data = sampler, sampler.data
        self._log_counts = np.log1p(self._data.counts, dtype=np.float32)
        weights = (self._data.counts + 1.0) ** _NEGATIVE_POWER
        weights[UNKNOWN] = 0
        self._chances = weights / weights.sum()
        self._cumulative = self._chances.cumsum()

    def batches(self, rng: np.random.Generator) -> Iterator[SequenceBatch]:
        """Each training event once, in batches of about the sampler's size."""
        lasts, sizes = self._cut(rng)
        order = rng.permutation(len(lasts))
        batch_of = (sizes[order].cumsum() - 1) // self._sampler.batch_size
        for batch in np.split(order, group_starts(batch_of)[1:]):
            yield self._batch(lasts[batch], sizes[batch], rng)

    def _cut(self, rng: np.random.Generator) -> tuple[Indices, Indices]:
        """The last sample of each sequence, and how many targets it has.

        A long history is cut at other places in each epoch.
        """
        data, longest = self._data, self._data.encoders.max_history
        users, earlier = data.samples.users[data.training], data.samples.earlier[data.training]
        is_long = np.bincount(users) > longest
        shifts = rng.integers(longest, size=len(is_long)) * is_long
        starts = np.flatnonzero((earlier == 0) | ((earlier + shifts[users]) % longest == 0))
        sizes = np.diff(starts, append=len(users))
        return data.training[starts + sizes - 1], sizes

    def _batch(self, lasts: Indices, sizes: Indices, rng: np.random.Generator) -> SequenceBatch:
        data, tensor = self._data, self._sampler.tensor
        draws = rng.random(min(_SHARED_NEGATIVES, 4 * len(self._chances))) * self._cumulative[-1]
        negatives = np.searchsorted(self._cumulative, draws, side="right")

        # A sequence that continues a history also has the event before its first target.
        continues = data.samples.earlier[lasts] >= sizes
        rows = data.rows[lasts].with_windows(data.rows.ends[lasts] + 1, sizes + continues)
        parts = self._sampler.by_length(rows.lengths)
        inputs = [self._inputs(rows[part], rng) for part in parts]
        items = np.unique(np.concatenate([negatives, *(x["history"].ravel() for x in inputs)]))
        negative_places = np.searchsorted(items, negatives)

        groups = []
        for part, arrays in zip(parts, inputs, strict=True):
            history = arrays["history"] = np.searchsorted(items, arrays["history"])
            steps, lengths = np.arange(history.shape[1]), rows.lengths[part]
            is_target = (steps >= continues[part, None]) & (steps < lengths[:, None])
            arrays["is_target"] = is_target
            arrays["excluded"] = _excluded(history, is_target, negative_places, len(items))
            arrays["weights"] = np.ones(is_target.sum(), np.float32)
            if data.weights is not None:
                arrays["weights"] = windows(data.weights, rows.ends[part], lengths)[is_target]
            groups.append(Sequences(**{name: tensor(array) for name, array in arrays.items()}))
        return SequenceBatch(
            tensor(items),
            tensor(self._log_counts[items]),
            tensor(negative_places),
            tensor(np.log(self._chances[negatives] * len(negatives))).to(torch.float32),
            groups,
        )

    def _inputs(self, rows: Rows, rng: np.random.Generator) -> Arrays:
        encoders = self._data.encoders
        names = "history", "profile", "events", "gaps"
        declared = [each for each in encoders.inputs if each.name in names]
        inputs = encode_inputs(declared, rows, np.arange(len(rows))[:, None])
        if encoders.timing:
            times = windows(rows.events["time"], rows.ends, rows.lengths)
            moments = np.where(rng.random(times.shape) < MOMENTS_HIDDEN, NO_MOMENT, times)
            latest = np.roll(times, 1, axis=1)
            inputs["ages"] = encoders.timing.ages(times[:, None], latest, moments)
        return hide_some_times(inputs, rng)


def _excluded(events: Indices, is_target: np.ndarray, negatives: Indices, items: int) -> Indices:
    """As in `Sequences`. A new item competes only with other new items, and a repeat with all.

    How often users come back to an item is for the blend to learn. The network would spend much of
    itself on pushing down the very items that its interest is made of.
    """
    sequences, steps = np.indices(events.shape)
    first_step = np.full((len(events), items), events.shape[1], np.int16)
    np.minimum.at(first_step, (sequences, events), steps.astype(np.int16))

    sequence, step = np.nonzero(is_target)
    targets = events[sequence, step]
    is_new = first_step[sequence, targets] == step
    is_excluded = first_step.take(negatives, axis=1)[sequence] <= step.astype(np.int16)[:, None]
    is_excluded[~is_new] = negatives == targets[~is_new, None]
    return np.stack(np.divmod(np.flatnonzero(is_excluded), len(negatives)))
