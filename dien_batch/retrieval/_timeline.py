"""A log with its times on one scale: what the counts about items are made from."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dien_batch.retrieval._counters import CountedLog, Counting
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Histories,
    Indices,
    Mask,
    Scratch,
    Times,
    Timing,
    by_shard,
    sample_step,
    shard_spans,
    time_parts,
)

_PAUSE_SECONDS = 1800


@dataclass(frozen=True)
class Timeline:
    """It is read a shard at a time, and what grows with its events goes to `scratch`."""

    histories: Histories
    times: np.ndarray
    """[events], on the scale of a model of this log. 0 if there are none."""
    timing: Timing | None
    scratch: Scratch

    @classmethod
    def of(cls, histories: Histories, timing: Timing | None, scratch: Scratch) -> "Timeline":
        if histories.times is None:
            return cls(histories, np.broadcast_to(0.0, len(histories.events)), None, scratch)
        times = scratch.array(
            map(timing.read if timing else Times.floats, time_parts(histories.times))
        )
        return cls(histories, times, timing, scratch)

    @classmethod
    def in_memory(cls, histories: Histories) -> "Timeline":
        return cls.of(histories, Timing.fit(histories, Clock()), Scratch())

    @property
    def has_clock(self) -> bool:
        return bool(self.timing and self.timing.seconds_per_unit)

    @property
    def spans(self) -> list[slice]:
        return shard_spans(self.histories.starts)

    def shards(self, chosen: Indices | None = None) -> Iterable[Indices]:
        """The sorted positions `chosen`, or else all, a shard at a time."""
        if chosen is None:
            return (np.arange(span.start, span.stop) for span in self.spans)
        return by_shard(chosen, self.spans)

    def starts_visit(self, events: Indices) -> Mask:
        """For some events of a shard. Without a clock, only equal times make a visit."""
        is_first = np.diff(self.histories.owners[events], prepend=UNKNOWN) != 0
        is_first[1:] |= np.diff(self.times[events]) > (_PAUSE_SECONDS if self.has_clock else 0)
        return is_first

    def fit_counting(self, chosen: Indices | None = None) -> Counting:
        """On a sample of the users who have any of these events."""
        owners, step = (
            self.histories.owners,
            sample_step(len(self.times if chosen is None else chosen)),
        )
        first = owners[0 if chosen is None else chosen[0]]
        events = np.concatenate([x[(owners[x] - first) % step == 0] for x in self.shards(chosen)])
        return Counting.fit(self.times[events], owners[events], self.has_clock)

    def counted_log(
        self, counting: Counting, chosen: Indices | None = None, actions: np.ndarray | None = None
    ) -> CountedLog:
        logs = (counting.log(self.histories, self.times, actions, x) for x in self.shards(chosen))
        return CountedLog(self.histories.items, *self.scratch.arrays(log[1:] for log in logs))
