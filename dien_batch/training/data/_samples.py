"""Samples as index arrays into the flat events, so memory grows with a log and not its square."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.options import TrainLimits
from dien_batch.scoring import Measure, check_inputs
from dien_batch.tables import (
    Clock,
    Floats,
    Histories,
    Indices,
    Mask,
    Times,
    Vocabulary,
    canonical_ids,
    hash_ids,
    read_labels,
    require_column,
)
from dien_batch.training.data._kinds import is_listed

_ENOUGH_UNSEEN = 400
_MANY_SAMPLES = 10  # of one user
_HELD_OUT_SHARE, _HELD_OUT_SAMPLES = 0.15, (2000, 100_000)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    """One entry for each sample, by user and then by time."""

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
    def from_events(cls, histories: Histories) -> "Samples":
        """Each event is a target, and the baskets before its own are its history."""
        ends = histories.basket_starts[histories.baskets[:-1]]
        earlier = ends - histories.starts[histories.owners]
        return cls(
            histories.users,
            histories.items,
            histories.owners,
            histories.events,
            ends,
            earlier,
            histories.times,
        )

    @classmethod
    def from_impressions(
        cls,
        table: pa.Table,
        histories: Histories,
        config: Config,
        clock: Clock,
        limits: TrainLimits,
    ) -> "Samples":
        """Each row is a target, and sees the user's events that are surely before its time."""
        names = impression_columns(table.schema, config)
        (user, item), label_names = names[:2], label_columns(table.schema, config)
        times = None
        if not config.training.ignore_time:
            times = clock.read(table[names[2]], f"column {names[2]!r} of the samples table")
        labels = [read_labels(table[name], name) for name in label_names]
        keys = pa.table(
            {
                "user": canonical_ids(table[user], user),
                "time": times.values if times else np.zeros(len(table)),
                "item": canonical_ids(table[item], item),
                "label": labels[0],
                "row": np.arange(len(table)),
            }
        ).drop_null()
        if skipped := len(table) - len(keys):
            nulls = count_nulls(table, *names[: len(names) - len(label_names) + 1])
            check_inputs([Measure("skipped_samples", skipped, len(table), examples=nulls)], limits)
            _log.warning(f"Skipped {skipped:,} samples without a usable user, item, time or label.")
        keys = keys.combine_chunks().sort_by([(name, "ascending") for name in keys.column_names])
        labels = [column.take(keys["row"]) for column in labels]
        for name, column in zip(label_names, labels, strict=True):
            if len(column.drop_null().unique()) < 2:
                raise DienError(
                    f"The samples need both labels, 0 and 1, in column {name!r}. "
                    "To learn from clicks alone, leave --samples out."
                )

        (user_ids, users), (item_ids, items) = (
            Vocabulary.encoding(keys[x]) for x in ("user", "item")
        )
        owners = user_ids.translation_to(histories.users)[users]
        times = times and Times(times.name, keys["time"])
        ends = histories.ends_before(owners, times) if times else histories.starts[owners + 1]
        others = table.drop_columns(names).column_names
        context = [name for name in others if is_listed(name, config.features.context)]
        return cls(
            user_ids,
            item_ids,
            users,
            items,
            ends,
            ends - histories.starts[owners],
            times,
            np.column_stack([column.cast(pa.float32()).to_numpy() for column in labels]),
            table.select(context).take(keys["row"]),
        )

    def where(self, chosen: Mask) -> "Samples":
        """Some of the impressions, of which each user must keep one."""
        assert self.labels is not None
        rows = np.flatnonzero(chosen)
        return replace(
            self,
            users=self.users[rows],
            items=self.items[rows],
            ends=self.ends[rows],
            earlier=self.earlier[rows],
            times=self.times and self.times.take(rows),
            labels=self.labels[rows],
            context=self.context.take(rows) if self.context else None,
        )

    @staticmethod
    def fewer_if_learned(size: int, unseen: Mask | None) -> int:
        """How many of the latest samples to hold out, with `unseen` as in `split_by_user`."""
        if unseen is not None and unseen.sum() >= _ENOUGH_UNSEEN:
            return min(size, unseen.sum() // 2)
        return size

    def split_by_time(self, size: int | None, unseen: Mask | None) -> tuple[Indices, Indices]:
        """The numbers of the earlier samples and of the latest, about `size`, whatever the seed.

        Where too many share the latest time for that, some users are held out instead. `unseen` is
        as in `split_by_user`.
        """
        count, (least, most) = len(self.users), _HELD_OUT_SAMPLES
        size = size or int(np.clip(_HELD_OUT_SHARE * count, min(least, count // 5 + 1), most))
        size = self.fewer_if_learned(min(size, count), unseen)
        lottery = hash_ids(self.user_ids.ids)[self.users - 1]
        times = self.times.floats() if self.times else np.zeros(count)
        is_held_out = times >= np.sort(times)[-size]
        if is_held_out.sum() > max(2 * size, count / 2):
            is_held_out &= lottery <= np.sort(lottery[is_held_out])[size - 1]
        training = self._all_but(np.flatnonzero(is_held_out))
        assert self.labels is not None
        if np.ptp(self.labels[training, 0]) == 0:
            raise DienError(
                f"Every sample with the label {int(not self.labels[training[0], 0])} is among the "
                "latest, which are held out, so none is left to learn from. Bring more data, or "
                "lower validation_size."
            )
        return training, np.flatnonzero(is_held_out)

    def split_by_user(
        self,
        size: int | None,
        rng: np.random.Generator,
        unseen: Mask | None = None,
        visits: Indices | None = None,
    ) -> tuple[Indices, Indices]:
        """For an event log: the numbers of the training samples, and of about `size` others.

        Validation takes the latest samples of users in random order, then their second latest,
        and so on. One cut-off date for everybody would keep the newest items out of training.

        `unseen` marks the samples that a warm start's weights have not learned already. If there
        are enough, up to half of them are held out, and no others. `visits` numbers runs of samples
        that are held out together. They tell less than as many apart, so more are held out.
        """
        count, baskets = len(self.users), np.cumsum(np.diff(self.ends, prepend=-1) != 0)
        least, most = np.array([2000 if visits is None else 5000, 20_000]) * count / baskets[-1]
        size = size or int(np.clip(0.03 * count, min(least, max(count // 10, 1)), most))
        units = baskets if visits is None else visits
        latest = np.searchsorted(self.users, self.users, side="right") - 1
        # The whole part counts back from a user's latest unit; the fraction orders the users.
        turn = units[latest] - units + rng.random(self.user_ids.size)[self.users]
        # An event with no history says nothing about sequences, so it is never held out.
        eligible = np.flatnonzero(self.earlier > 0)
        if len(eligible) == 0:
            raise DienError(
                "No user has two usable events, one after the other, so there is no sequence to "
                "learn from. Check the events table's user_id and timestamp columns. If another "
                "column orders events of equal time, name it with --column tiebreak=NAME."
            )
        if unseen is not None and unseen[eligible].sum() >= _ENOUGH_UNSEEN:
            eligible = eligible[unseen[eligible]]
            size = min(size, len(eligible) // 2)
        last_turn = np.sort(turn[eligible])[:size][-1]
        validation = eligible[turn[eligible] <= last_turn]
        return self._all_but(validation), validation

    def all_precede(self, earlier: Indices, later: Indices) -> bool:
        times = self.times.floats() if self.times else None
        return times is not None and times[earlier].max() < times[later].min()

    def are_of_strangers(self, latest: Indices) -> bool:
        """Whether these are mostly of new users and old items, in a log of long-standing users."""
        users, items = (
            np.isin(ids[latest], np.delete(ids, latest)).mean() for ids in (self.users, self.items)
        )
        return users < 0.5 < items and len(self.users) > _MANY_SAMPLES * self.user_ids.size

    def _all_but(self, validation: Indices) -> Indices:
        count = len(self.users)
        if count - len(validation) < 2:
            raise DienError(
                f"Only {count - len(validation)} of {count:,} samples are left to train on after "
                "holding out the latest. Bring more data, or lower validation_size."
            )
        return np.delete(np.arange(count), validation)


def count_nulls(table: pa.Table, *names: str) -> dict[str, str]:
    """For a message: which of the columns have gaps."""
    counts = {name: table[name].is_null(nan_is_null=True).to_numpy().sum() for name in names}
    return {f"nulls in {name!r}": f"{count:,}" for name, count in counts.items() if count}


def impression_columns(schema: pa.Schema, config: Config) -> list[str]:
    """The user, the item, the time unless it is ignored, and the labels."""
    keys = ("user_id", "item_id", "timestamp")[: 2 if config.training.ignore_time else 3]
    names = [require_column(schema, getattr(config.columns, key), key, "samples") for key in keys]
    return names + label_columns(schema, config)


def label_columns(schema: pa.Schema, config: Config) -> list[str]:
    names = config.training.labels or [config.columns.label]
    return [require_column(schema, name, "label", "samples") for name in names]
