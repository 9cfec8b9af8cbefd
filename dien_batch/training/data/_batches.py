"""What all tasks need to make batches, and the paper's batches of a target and its negatives."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dien_batch._errors import DienError
from dien_batch.tables import NO_AS_OF, UNKNOWN, Arrays, Floats, Indices, encode_inputs
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._dataset import Dataset


@dataclass(frozen=True)
class BatchSettings:
    """The tunables of batching, for all tasks."""

    least_batches: int = 50  # in an epoch, or early stopping would come before any learning
    length_ratio: float = 2.6  # from one length group to the next; each is a pass of the GRUs
    buffer_samples: int = 1_000_000  # how many are shuffled in memory at once
    buffer_blocks: int = 500  # a buffer is read from this many places all over the log
    lookup_entries: int = 2_000_000  # bounds the memory of the table that speeds up `Popularity`
    # Scoring may lack an as-of time, or even the events' times, so training sometimes hides them.
    hidden_as_of: float = 0.5
    hidden_times: float = 0.05


SETTINGS = BatchSettings()


@dataclass(frozen=True)
class Group:
    """The samples of a batch whose histories have similar lengths."""

    inputs: dict[str, Tensor]
    """The network's arguments. If a sample has several candidates, the positive comes first."""
    labels: Tensor
    """[samples, candidates, the head's outputs]"""
    negatives: Tensor
    """[samples, steps]: the auxiliary loss's negative for each behavior."""
    weights: Tensor | None = None
    """The shape of `labels`, or None if all count alike."""


class Popularity:
    """Draws items in proportion to `counts`, the number of times that training sees each."""

    def __init__(self, counts: Indices) -> None:
        if np.count_nonzero(counts) < 2:
            raise DienError(
                "There is only one item to train on, so there is nothing to rank. "
                "Check the events table and its item_id column."
            )
        # Item i owns the `counts[i]` numbers below `stops[i]`. The table has the owner of every
        # `step`-th number, which spares most draws a binary search.
        self._counts, self._stops = counts, counts.cumsum()
        self._step = int(self._stops[-1]) // SETTINGS.lookup_entries + 1
        self._table = self._stops.searchsorted(np.arange(0, self._stops[-1], self._step), "right")

    def other_than(self, items: Indices, rng: np.random.Generator) -> Indices:
        """For each item, a different one. Those outside the catalog are the unknown one."""
        items = np.where(items < len(self._counts), items, UNKNOWN)
        counts = self._counts[items]
        draws = rng.integers(self._stops[-1] - counts)
        draws += counts * (draws >= self._stops[items] - counts)  # skip the item's own numbers
        drawn = self._table[draws // self._step]
        is_past = draws >= self._stops[drawn]
        drawn[is_past] = self._stops.searchsorted(draws[is_past], "right")
        return drawn


class Sampler:
    """Turns a data set's samples into batches of tensors on a device."""

    def __init__(self, data: Dataset, batch_size: int, device: str) -> None:
        self.data, self._device = data, device
        self.batch_size = min(batch_size, max(len(data.training) // SETTINGS.least_batches, 16))
        self.popularity = Popularity(data.counts)
        # On a CPU, groups of similar length spare most padding. A GPU prefers fewer calls.
        ratios = SETTINGS.length_ratio ** np.arange(8, 0, -1)
        limits = np.round(data.encoders.spec.max_history / ratios)
        self._length_limits = limits[limits >= 3] if device == "cpu" else limits[:0]

    def count(self, samples: Indices) -> int:
        """The number of batches that these samples make."""
        return math.ceil(len(samples) / self.batch_size)

    def by_length(self, lengths: Indices) -> list[Indices]:
        """The positions in `lengths`, in groups that each get one pass through the network."""
        groups = np.searchsorted(self._length_limits, lengths)
        return [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def by_weight(self, samples: Indices, rng: np.random.Generator) -> Indices:
        """The samples, or as many drawn in proportion to their target weights if there are any."""
        if self.data.weights is None:
            return samples
        return self.data.histories.scratch.array(draw_by_weight(samples, self.data.weights, rng))

    def batches(
        self, samples: Indices, negatives: int, rng: np.random.Generator, workers: Workers = ALONE
    ) -> Iterator[list[Group]]:
        """This worker's share of each batch of an event log's samples, in random order.

        Each batch mixes all lengths, since Dice's batch statistics must match those it stores.
        """
        own_rng = workers.own_generator(rng)
        for buffer in shuffle_buffers(len(samples), rng):
            batches = np.array_split(rng.permutation(samples[buffer]), self.count(buffer))
            for batch in map(workers.share, batches):
                parts = self.by_length(self.data.rows.lengths[batch])
                yield [self.group(batch[part], negatives, own_rng) for part in parts]

    def group(self, samples: Indices, negatives: int, rng: np.random.Generator) -> Group:
        """Each sample's target, followed by `negatives` other items drawn by popularity."""
        rows = self.data.rows[samples]
        drawn = self.popularity.other_than(rows.items[:, None].repeat(negatives, axis=1), rng)
        items = np.column_stack([rows.items, drawn])
        if rows.as_of is not None:
            rows = replace(rows, as_of=hide_some_as_of(rows.as_of, rng))
        rows = rows.paired(np.arange(len(rows)).repeat(1 + negatives), items.ravel())
        declared = [each for each in self.data.encoders.inputs if each.name != "signals"]
        inputs = encode_inputs(declared, rows, np.arange(items.size).reshape(items.shape))
        inputs = hide_some_times(inputs, rng)
        labels = np.tile(np.arange(1 + negatives)[:, None] == 0, (len(samples), 1, 1))
        return Group(
            {name: self.tensor(array) for name, array in inputs.items()},
            self.tensor(labels).float(),
            self.tensor(self.popularity.other_than(inputs["history"], rng)),
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def shuffle_buffers(count: int, rng: np.random.Generator) -> Iterator[Indices]:
    """The numbers below `count`, in sorted buffers that the caller can shuffle in memory.

    Samples lie on disk by user. A buffer is made of blocks from all over the log, so it is well
    mixed, and an epoch still reads each block once and in one piece. A small log is one buffer.
    """
    if count <= SETTINGS.buffer_samples:
        yield np.arange(count)
        return
    block_size = math.ceil(SETTINGS.buffer_samples / SETTINGS.buffer_blocks)
    blocks = rng.permutation(np.arange(0, count, block_size))
    for firsts in np.array_split(blocks, math.ceil(count / SETTINGS.buffer_samples)):
        buffer = (np.sort(firsts)[:, None] + np.arange(block_size)).ravel()
        yield buffer[buffer < count]


def draw_by_weight(
    samples: Indices, weights: Floats, rng: np.random.Generator
) -> Iterator[Indices]:
    """Draw `len(samples)` of them in proportion to `weights[samples]`, a buffer at a time."""
    size = SETTINGS.buffer_samples
    parts = np.array_split(samples, math.ceil(len(samples) / size))
    totals = np.array([weights[part].sum(dtype=np.float64) for part in parts])
    counts = rng.multinomial(len(samples), totals / totals.sum())
    for part, count in zip(parts, counts, strict=True):
        chances = weights[part].astype(np.float64)
        for left in range(count, 0, -size):
            yield rng.choice(part, min(left, size), p=chances / chances.sum())


def hide_some_as_of(as_of: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random(as_of.shape) < SETTINGS.hidden_as_of, NO_AS_OF, as_of)


def hide_some_times(inputs: Arrays, rng: np.random.Generator) -> Arrays:
    """Make a few users' histories look as if they had come without times."""
    if "gaps" in inputs:
        hidden = rng.random(len(inputs["gaps"])) < SETTINGS.hidden_times
        inputs["gaps"][hidden] = inputs["ages"][hidden] = UNKNOWN
    return inputs
