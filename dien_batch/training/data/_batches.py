"""Batches of samples, with negatives drawn by popularity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dien_batch._errors import DienError
from dien_batch.tables import NO_AS_OF, UNKNOWN, Arrays, Indices, encode_inputs
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._shuffling import shuffle_pools

_MIN_BATCHES = 50
_MOST_LISTED = 2_000_000
_GROUP_RATIO = 2.6  # each group is one more pass through the recurrences
# Scoring may lack a moment, and even the events' times, so training sometimes hides them.
AS_OF_HIDDEN, _TIMES_HIDDEN = 0.5, 0.05


@dataclass(frozen=True)
class Group:
    """The samples of a batch that have histories of like length."""

    inputs: dict[str, Tensor]
    """The network's arguments. A positive comes first among its candidates."""
    labels: Tensor
    """[samples, candidates, the head's outputs]"""
    negatives: Tensor
    """[samples, steps]: the auxiliary loss's negative for each behavior."""
    weights: Tensor | None = None
    """As `labels`, if they do not all count alike."""


class Popularity:
    """Draws items in proportion to `counts`, the number of times that training sees each."""

    def __init__(self, counts: Indices) -> None:
        if np.count_nonzero(counts) < 2:
            raise DienError(
                "There is only one item to train on, so there is nothing to rank. "
                "Check the events table and its item_id column."
            )
        self._counts, self._firsts = counts, counts.cumsum() - counts
        # Each item has a stretch of `counts` numbers. A table tells whose every `step`-th one is.
        self._stops = counts.cumsum()
        self._step = int(self._stops[-1]) // _MOST_LISTED + 1
        self._listed = self._stops.searchsorted(np.arange(0, self._stops[-1], self._step), "right")

    def other_than(self, items: Indices, rng: np.random.Generator) -> Indices:
        """For each item, a different one. Those outside the catalog are the unknown one."""
        items = np.where(items < len(self._counts), items, UNKNOWN)
        # Draw as if the item's own stretch were cut out.
        draws = rng.integers(self._stops[-1] - self._counts[items])
        draws += self._counts[items] * (draws >= self._firsts[items])
        drawn = self._listed[draws // self._step]
        is_past = draws >= self._stops[drawn]
        drawn[is_past] = self._stops.searchsorted(draws[is_past], "right")
        return drawn


class Sampler:
    """Turns a data set's samples into batches of tensors on a device."""

    def __init__(self, data: Dataset, batch_size: int, device: str) -> None:
        self.data, self._device = data, device
        # A small log gets smaller batches, or early stopping would come before any learning.
        self.batch_size = min(batch_size, max(len(data.training) // _MIN_BATCHES, 16))
        self.popularity = Popularity(data.counts)
        longest = data.encoders.spec.max_history
        # On a CPU, groups of like length spare most padding. A GPU prefers fewer calls.
        limits = np.round(longest / _GROUP_RATIO ** np.arange(8, 0, -1))
        self._group_limits = limits[limits >= 3] if device == "cpu" else limits[:0]

    def count(self, samples: Indices) -> int:
        """The number of batches."""
        return math.ceil(len(samples) / self.batch_size)

    def batches(
        self, samples: Indices, negatives: int, rng: np.random.Generator, workers: Workers = ALONE
    ) -> Iterator[list[Group]]:
        """A worker's share of an event log's samples in random order, with so many negatives each.

        Each batch mixes all lengths, since Dice's batch statistics must match those it stores.
        """
        own_rng = workers.own_generator(rng)
        for pool in shuffle_pools(len(samples), rng):
            batches = np.array_split(rng.permutation(samples[pool]), self.count(pool))
            for batch in map(workers.share, batches):
                parts = self.by_length(self.data.rows.lengths[batch])
                yield [self.group(batch[part], negatives, own_rng) for part in parts]

    def by_length(self, lengths: Indices) -> list[Indices]:
        """The places of `lengths`, in groups that are worth one pass through the network each."""
        group_of = np.searchsorted(self._group_limits, lengths)
        return [np.flatnonzero(group_of == group) for group in np.unique(group_of)]

    def group(self, samples: Indices, negatives: int, rng: np.random.Generator) -> Group:
        """Each sample's target, and `negatives` other items."""
        items = self.data.rows.items[samples, None]
        drawn = self.popularity.other_than(np.repeat(items, negatives, axis=1), rng)
        items = np.hstack([items, drawn])
        labels = np.tile(np.arange(1 + negatives)[:, None] == 0, (len(samples), 1, 1))
        inputs = self.inputs(samples, items, rng)
        return Group(
            {name: self.tensor(array) for name, array in inputs.items()},
            self.tensor(labels).float(),
            self.tensor(self.popularity.other_than(inputs["history"], rng)),
        )

    def inputs(self, samples: Indices, items: Indices, rng: np.random.Generator) -> Arrays:
        """The network's inputs for samples, with the candidates `items` [samples, candidates]."""
        rows = self.data.rows[samples]
        if rows.as_of is not None:
            hidden = rng.random(len(rows)) < AS_OF_HIDDEN
            rows = replace(rows, as_of=np.where(hidden, NO_AS_OF, rows.as_of))
        rows = rows.paired(np.arange(len(rows)).repeat(items.shape[1]), items.ravel())
        grid = np.arange(items.size).reshape(items.shape)
        declared = [each for each in self.data.encoders.inputs if each.name != "signals"]
        return hide_some_times(encode_inputs(declared, rows, grid), rng)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def hide_some_times(inputs: Arrays, rng: np.random.Generator) -> Arrays:
    """Make a few users' histories look as if they had come without times."""
    if "gaps" in inputs:
        hidden = rng.random(len(inputs["gaps"])) < _TIMES_HIDDEN
        inputs["gaps"][hidden] = inputs["ages"][hidden] = UNKNOWN
    return inputs
