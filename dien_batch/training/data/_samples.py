"""Samples as positions in the flat events, so that no history is ever copied."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.replay import read_times
from dien_batch.tables import (
    Clock,
    Floats,
    Indices,
    Mask,
    ShardedHistories,
    Times,
    parts,
    slices,
    time_parts,
    where,
)


class Samples:
    """What the model is asked to predict, by user and then by time. Each array is [samples]."""

    def __init__(
        self,
        rows: ShardedHistories,
        ends: Indices,
        earlier: Indices,
        labels: Floats | None = None,
        context: pa.Table | None = None,
    ) -> None:
        """
        Args:
            rows: the events or the impressions, of which each becomes a sample.
            ends: the position among the events at which each sample's history ends.
            earlier: how many events that history has.
            labels: [samples, labels], each 0 or 1. All but the first may be NaN. Events have none.
        """
        self.user_ids, self.item_ids = rows.users, rows.items
        self.users, self.items, self.times = rows.owners, rows.events, rows.times
        self.ends, self.earlier, self.labels, self.context = ends, earlier, labels, context
        self.starts = rows.starts
        """[users + 1]: user u has the samples from `starts[u]` up to `starts[u + 1]`."""
        self.spans, self.scratch = rows.spans, rows.scratch

    @classmethod
    def from_events(cls, histories: ShardedHistories) -> "Samples":
        """Each event is a target, and the baskets before its own are its history."""
        scratch, spans = histories.scratch, histories.spans
        ends = scratch.array(histories.basket_starts[histories.baskets[x]] for x in spans)
        earlier = scratch.array(ends[x] - histories.starts[histories.owners[x]] for x in spans)
        return cls(histories, ends, earlier)

    @classmethod
    def from_impressions(
        cls, rows: ShardedHistories, labels: list[str], histories: ShardedHistories
    ) -> "Samples":
        """Each row is a target, and its history is the user's events that surely came before."""
        to_histories = rows.users.translation_to(histories.users)

        def columns(part: slice) -> list[np.ndarray]:
            users = to_histories[rows.owners[part]]
            ends = histories.starts[users + 1]
            if rows.times:
                ends = histories.ends_before(users, Times(rows.times.name, rows.times.values[part]))
            values = [rows.extras[name][part].cast(pa.float32()).to_numpy() for name in labels]
            return [ends, ends - histories.starts[users], np.column_stack(values)]

        ends, earlier, values = rows.scratch.arrays(map(columns, slices(len(rows.events))))
        context = pa.table(rows.extras).drop_columns(labels)
        return cls(rows, ends, earlier, values, context if context.num_columns else None)

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def seconds(self) -> np.ndarray:
        """The times as floats, or zeros if there are none."""
        return read_times(self.times, len(self), None, self.scratch)

    def all_precede(self, earlier: Indices, later: Indices) -> bool:
        if self.times is None:
            return False
        last = max(self.times.take(part).floats().max() for part in parts(earlier))
        return all(last < self.times.take(part).floats().min() for part in parts(later))

    def events_before(self, chosen: Indices, histories: ShardedHistories) -> Indices:
        """The positions of the events that come before all of the `chosen` impressions."""
        if self.labels is None:
            return np.empty(0, np.int64)
        ends = histories.starts[1:]
        if self.times:
            first = self.times.take(chosen[[self.seconds[chosen].argmin()]])
            ends = histories.ends_before(np.arange(histories.users.size), first)
        masks = (np.arange(x.start, x.stop) < ends[histories.owners[x]] for x in histories.spans)
        return self.scratch.array(where(masks))

    def later_than(self, latest_event: str | None, clock: Clock) -> Mask | None:
        """Which samples come after an earlier run's latest event, or None if nothing tells."""
        if latest_event is None or self.times is None:
            return None
        with suppress(DienError):  # the two logs write their times in different ways
            latest = clock.parse(latest_event, "the run's latest event")
            return self.scratch.array(part.after(latest) for part in time_parts(self.times))
        return None
