"""Samples of an event log: each event is a target, and the events before it are its history.

A sample is one index into the flat event array, so memory grows with the log, not its square.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dien_batch._errors import DienError
from dien_batch.tables._histories import Histories, windows
from dien_batch.tables._vocabulary import Indices

_MAX_VALIDATION_USERS = 20_000
# A batch is run in groups of like length, each four times as long as the last.
_GROUP_LIMITS = 3 * 4 ** np.arange(6)


@dataclass(frozen=True)
class Group:
    """Samples of like history length."""

    history: Indices
    """[samples, steps]"""
    lengths: Indices
    """[samples]"""
    candidates: Indices
    """[samples, 1 + negatives]: the positive comes first."""
    decoys: Indices
    """[samples, steps]: the auxiliary loss's negative for each behavior."""


def split_by_time(
    histories: Histories, share: float, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Training and validation samples. Validation is the latest event of some of the users.

    One cut-off date for everybody would keep the newest items out of training altogether.
    """
    latest = histories.starts[1:][np.diff(histories.starts) >= 2] - 1
    if len(latest) == 0:
        raise DienError(
            "No user has two usable events, so there is no sequence to learn from. "
            "Check the events table and its user_id column."
        )
    count = np.clip(round(share * len(latest)), 1, _MAX_VALIDATION_USERS)
    validation = np.sort(rng.choice(latest, count, replace=False))
    return np.delete(np.arange(len(histories.events)), validation), validation


class Sampler:
    """
    Args:
        events: [events], the item index of each event.
        lengths: [events], how many events before it form its history.
        training: the training samples, whose items define popularity.
    """

    def __init__(self, events: Indices, lengths: Indices, training: Indices) -> None:
        self._events, self._lengths = events, lengths
        self._by_popularity = np.sort(events[training])
        counts = np.bincount(self._by_popularity, minlength=events.max() + 1)
        if np.count_nonzero(counts) < 2:
            raise DienError(
                "The events hold only one item to train on, so there is nothing to rank. "
                "Check the events table and its item_id column."
            )
        self._counts, self._firsts = counts, counts.cumsum() - counts

    def batches(
        self, samples: Indices, size: int, negatives: int, rng: np.random.Generator
    ) -> Iterator[list[Group]]:
        """The samples in random order.

        Each batch mixes all lengths, since Dice's batch statistics must match those it stores.
        """
        shuffled = rng.permutation(samples)
        for batch in np.array_split(shuffled, batch_count(samples, size)):
            group_of = np.searchsorted(_GROUP_LIMITS, self._lengths[batch])
            yield [self._group(batch[group_of == g], negatives, rng) for g in np.unique(group_of)]

    def _group(self, samples: Indices, negatives: int, rng: np.random.Generator) -> Group:
        lengths = self._lengths[samples]
        history = windows(self._events, samples, lengths)
        positives = self._events[samples, None]
        drawn = self.other_than(np.repeat(positives, negatives, axis=1), rng)
        return Group(history, lengths, np.hstack([positives, drawn]), self.other_than(history, rng))

    def other_than(self, items: Indices, rng: np.random.Generator) -> Indices:
        """For each item, a different one, drawn by popularity."""
        # Draw a training event from outside the item's own stretch of the sorted events.
        counts = self._counts[items]
        draws = rng.integers(len(self._by_popularity) - counts)
        return self._by_popularity[draws + counts * (draws >= self._firsts[items])]


def batch_count(samples: Indices, size: int) -> int:
    return -(-len(samples) // size)
