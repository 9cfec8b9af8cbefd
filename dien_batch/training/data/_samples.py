"""Samples as index arrays into the flat events, so memory grows with a log and not its square."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.replay import read_times
from dien_batch.tables import (
    Clock,
    Floats,
    Indices,
    Mask,
    Scratch,
    ShardedHistories,
    Times,
    Vocabulary,
    hash_ids,
    parts,
    require_column,
    shard_spans,
    slices,
    time_parts,
    where,
)

_ENOUGH_UNSEEN = 400
_HELD_OUT_SHARE, _HELD_OUT_SAMPLES = 0.15, (2000, 100_000)


@dataclass(frozen=True)
class Samples:
    """One entry for each sample, by user and then by time."""

    scratch: Scratch
    user_ids: Vocabulary
    item_ids: Vocabulary
    users: Indices
    items: Indices
    ends: Indices
    earlier: Indices
    """How many of the user's events come before the sample. They end at `ends`."""
    times: Times | None
    """None if the events were lists, or times are ignored."""
    labels: Floats | None = None
    """[samples, labels]: 0, 1 or, but for the first, NaN. None for an event log."""
    context: pa.Table | None = None

    @classmethod
    def from_events(cls, histories: ShardedHistories) -> "Samples":
        """Each event is a target, and the baskets before its own are its history."""
        scratch, spans = histories.scratch, histories.spans
        ends = scratch.array(histories.basket_starts[histories.baskets[x]] for x in spans)
        earlier = scratch.array(ends[x] - histories.starts[histories.owners[x]] for x in spans)
        return cls(
            scratch,
            histories.users,
            histories.items,
            histories.owners,
            histories.events,
            ends,
            earlier,
            histories.times,
        )

    @staticmethod
    def fewer_if_learned(size: int, unseen: Mask | None) -> int:
        """How many of the latest samples to hold out, with `unseen` as in `split_by_user`."""
        if unseen is not None and np.count_nonzero(unseen) >= _ENOUGH_UNSEEN:
            return min(size, int(np.count_nonzero(unseen)) // 2)
        return size

    def split_by_time(self, size: int | None, unseen: Mask | None) -> tuple[Indices, Indices]:
        """The numbers of the earlier samples and of the latest, about `size`, whatever the seed.

        Where too many share the latest time for that, some users are held out instead. `unseen` is
        as in `split_by_user`.
        """
        count, (least, most) = len(self.users), _HELD_OUT_SAMPLES
        size = size or int(np.clip(_HELD_OUT_SHARE * count, min(least, count // 5 + 1), most))
        size = self.fewer_if_learned(min(size, count), unseen)
        times = self.seconds
        start = self.scratch.sorted(parts(times))[-size]
        is_held_out = self.scratch.array(part >= start for part in parts(times))
        if np.count_nonzero(is_held_out) > max(2 * size, count / 2):
            hashes, spans = np.append(np.uint64(0), hash_ids(self.user_ids.ids)), slices(count)
            last = self.scratch.sorted(hashes[self.users[x][is_held_out[x]]] for x in spans)[
                size - 1
            ]
            is_held_out = self.scratch.array(
                is_held_out[x] & (hashes[self.users[x]] <= last) for x in spans
            )
        training, validation = self.split(is_held_out)
        assert self.labels is not None
        if sum(np.count_nonzero(self.labels[x, 0]) for x in parts(training)) in (0, len(training)):
            raise DienError(
                f"Every sample with the label {int(not self.labels[training[0], 0])} is among the "
                "latest, which are held out, so none is left to learn from. Bring more data, or "
                "lower validation_size."
            )
        return training, validation

    def split_by_user(
        self,
        size: int | None,
        rng: np.random.Generator,
        unseen: Mask | None = None,
    ) -> tuple[Indices, Indices]:
        """For an event log: the numbers of the training samples, and of about `size` others.

        Validation takes the latest samples of users in random order, then their second latest,
        and so on. One cut-off date for everybody would keep the newest items out of training.

        `unseen` marks the samples that a warm start's weights have not learned already. If there
        are enough, up to half of them are held out, and no others.
        """
        count, spans, scratch = len(self.users), self.spans, self.scratch
        baskets = scratch.array(
            np.diff(self.ends[x], prepend=self.ends[x.start - 1] if x.start else -1) != 0
            for x in spans
        )
        limits = np.array([5000, 20_000])
        least, most = limits * count / np.count_nonzero(baskets)
        size = size or int(np.clip(0.03 * count, min(least, max(count // 10, 1)), most))
        draws = rng.random(self.user_ids.size)

        def turns(span: slice) -> np.ndarray:
            """The whole part counts back from a user's latest unit; the fraction orders users."""
            users, units = self.users[span], baskets[span].cumsum()
            return units[self.starts[users + 1] - 1 - span.start] - units + draws[users]

        # An event with no history says nothing about sequences, so it is never held out.
        eligible = scratch.array(self.earlier[x] > 0 for x in spans)
        if not eligible.any():
            raise DienError(
                "No user has two usable events, one after the other, so there is no sequence to "
                "learn from. Check the events table's user_id and timestamp columns. If another "
                "column orders events of equal time, name it with --column tiebreak=NAME."
            )
        if unseen is not None:
            unlearned = scratch.array(eligible[x] & unseen[x] for x in spans)
            if np.count_nonzero(unlearned) >= _ENOUGH_UNSEEN:
                eligible, size = unlearned, self.fewer_if_learned(size, unlearned)
        last_turn = scratch.sorted(turns(x)[eligible[x]] for x in spans)[:size][-1]
        return self.split(scratch.array(eligible[x] & (turns(x) <= last_turn) for x in spans))

    def split(self, is_held_out: Mask) -> tuple[Indices, Indices]:
        """The numbers of the training samples, and of those held out."""
        count, masks = len(self.users), parts(is_held_out)
        training = self.scratch.array(where(~mask for mask in masks))
        if len(training) < 2:
            raise DienError(
                f"Only {len(training)} of {count:,} samples are left to train on after "
                "holding out the latest. Bring more data, or lower validation_size."
            )
        return training, self.scratch.array(where(masks))

    @cached_property
    def seconds(self) -> np.ndarray:
        """[samples]: their times as floats, or zeros if they have none."""
        return read_times(self.times, len(self.users), None, self.scratch)

    @cached_property
    def starts(self) -> Indices:
        """[users + 1]: user u has the samples from `starts[u]` up to `starts[u + 1]`."""
        return self.users.searchsorted(np.arange(self.user_ids.size + 1))

    @property
    def spans(self) -> list[slice]:
        return shard_spans(self.starts)

    def all_precede(self, earlier: Indices, later: Indices) -> bool:
        if self.times is None:
            return False
        last = max(self.times.take(part).floats().max() for part in parts(earlier))
        return all(last < self.times.take(part).floats().min() for part in parts(later))

    def later_than(self, latest_event: str | None, clock: Clock) -> Mask | None:
        """[samples]: those after the latest event of an earlier run, if that can be told."""
        if latest_event is None or self.times is None:
            return None
        with suppress(DienError):  # the two logs keep time in different ways
            latest = clock.parse(latest_event, "the run's latest event")
            return self.scratch.array(part.after(latest) for part in time_parts(self.times))
        return None


def count_nulls(tables: Iterable[pa.Table], *names: str) -> dict[str, str]:
    """For a message: which of the columns have gaps."""
    counts = Counter[str]()
    for table in tables:
        counts.update({x: table[x].is_null(nan_is_null=True).to_numpy().sum() for x in names})
    return {f"nulls in {name!r}": f"{count:,}" for name, count in counts.items() if count}


def impression_columns(schema: pa.Schema, config: Config) -> list[str]:
    """The user, the item, the time unless it is ignored, and the labels."""
    keys = ("user_id", "item_id", "timestamp")[: 2 if config.training.ignore_time else 3]
    names = [require_column(schema, getattr(config.columns, key), key, "samples") for key in keys]
    return names + label_columns(schema, config)


def label_columns(schema: pa.Schema, config: Config) -> list[str]:
    names = config.training.labels or [config.columns.label]
    return [require_column(schema, name, "label", "samples") for name in names]
