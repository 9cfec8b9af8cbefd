"""Batches of samples, with negatives drawn by popularity."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dien_batch._errors import DienError
from dien_batch.tables._histories import windows
from dien_batch.tables._vocabulary import Indices
from dien_batch.training._dataset import Dataset

_MIN_BATCHES = 50
_GROUP_RATIO = 2.6  # each group is one more pass through the recurrences


@dataclass(frozen=True)
class Group:
    """The samples of a batch that have histories of like length."""

    inputs: dict[str, Tensor]
    """The network's arguments. A positive comes first among its candidates."""
    labels: Tensor
    """[samples, candidates]"""
    decoys: Tensor
    """[samples, steps]: the auxiliary loss's negative for each behavior."""


class Popularity:
    """Draws items in proportion to `uses`, the number of times that training sees each."""

    def __init__(self, uses: Indices) -> None:
        if np.count_nonzero(uses) < 2:
            raise DienError(
                "There is only one item to train on, so there is nothing to rank. "
                "Check the events table and its item_id column."
            )
        self._uses, self._firsts = uses, uses.cumsum() - uses
        self._pool = np.repeat(np.arange(len(uses)), uses)

    def other_than(self, items: Indices, rng: np.random.Generator) -> Indices:
        """For each item, a different one."""
        # Draw from the pool as if the item's own stretch of it were cut out.
        draws = rng.integers(len(self._pool) - self._uses[items])
        return self._pool[draws + self._uses[items] * (draws >= self._firsts[items])]


class Sampler:
    def __init__(self, data: Dataset, batch_size: int, device: str) -> None:
        self.data, self._device = data, device
        # A small log gets smaller batches, or early stopping would come before any learning.
        self._batch_size = min(batch_size, max(len(data.training) // _MIN_BATCHES, 16))
        self.popularity = Popularity(data.uses)
        self.has_labels = data.samples.labels is not None
        longest = data.encoders.max_history
        self._lengths = np.minimum(data.samples.earlier, longest)
        # On a CPU, groups of like length spare most padding. A GPU prefers fewer calls.
        limits = np.round(longest / _GROUP_RATIO ** np.arange(8, 0, -1))
        self._group_limits = [*limits[limits >= 3], longest] if device == "cpu" else [longest]

    def count(self, samples: Indices) -> int:
        """The number of batches."""
        return -(-len(samples) // self._batch_size)

    def batches(
        self, samples: Indices, negatives: int, rng: np.random.Generator
    ) -> Iterator[list[Group]]:
        """The samples in random order. `negatives` applies to samples without labels.

        Each batch mixes all lengths, since Dice's batch statistics must match those it stores.
        """
        for batch in np.array_split(rng.permutation(samples), self.count(samples)):
            group_of = np.searchsorted(self._group_limits, self._lengths[batch])
            yield [self.group(batch[group_of == g], negatives, rng) for g in np.unique(group_of)]

    def group(self, rows: Indices, negatives: int, rng: np.random.Generator) -> Group:
        data, samples = self.data, self.data.samples
        history = windows(data.events, samples.ends[rows], self._lengths[rows])
        candidates = data.targets[rows, None]
        if samples.labels is None:
            drawn = self.popularity.other_than(np.repeat(candidates, negatives, axis=1), rng)
            candidates = np.hstack([candidates, drawn])
            labels = np.tile(np.arange(1 + negatives) == 0, (len(rows), 1))
        else:
            labels = samples.labels[rows, None]

        inputs = {"history": history, "lengths": self._lengths[rows], "candidates": candidates}
        if data.encoders.profile:
            inputs["profile"] = data.profiles[samples.users[rows]]
        if data.encoders.context:
            inputs["context"] = data.contexts[rows, None]
        return Group(
            {name: self._tensor(array) for name, array in inputs.items()},
            self._tensor(labels).float(),
            self._tensor(self.popularity.other_than(history, rng)),
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
