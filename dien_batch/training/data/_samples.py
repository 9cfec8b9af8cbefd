"""Samples as index arrays into the flat events, so memory grows with a log and not its square."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.tables import (
    Clock,
    Histories,
    Indices,
    Mask,
    Times,
    Timing,
    Vocabulary,
    canonical_ids,
    gaps_between,
    positions_in_groups,
    read_labels,
    require_column,
)

_ENOUGH_UNSEEN = 400
_PAUSE_SECONDS = 1800
_MAX_VISIT = 20  # events; a longer one counts as several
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
    moments: Indices
    """Grows by one with each new user or time."""
    times: Times | None
    """None if the events were lists."""
    labels: NDArray[np.bool_] | None = None
    """None for an event log, in which every sample is a positive."""
    context: pa.Table | None = None

    @classmethod
    def from_events(cls, histories: Histories) -> "Samples":
        """Each event is a target, and the events before it are its history."""
        ends = np.arange(len(histories.events))
        earlier = ends - histories.starts[histories.owners]
        return cls(
            histories.users,
            histories.items,
            histories.owners,
            histories.events,
            ends,
            earlier,
            ends,
            histories.times,
        )

    @classmethod
    def from_impressions(
        cls, table: pa.Table, histories: Histories, columns: Columns, clock: Clock
    ) -> "Samples":
        """Each row is a target, and sees the user's events strictly before its time."""
        names = impression_columns(table.schema, columns)
        user, item, time, label = names
        times = clock.read(table[time], f"column {time!r} of the samples table")
        keys = pa.table(
            {
                "user": canonical_ids(table[user], user),
                "time": times.values,
                "item": canonical_ids(table[item], item),
                "label": read_labels(table[label], label),
                "row": np.arange(len(table)),
            }
        ).drop_null()
        if len(keys) < len(table):
            _log.warning(
                f"Skipped {len(table) - len(keys):,} samples "
                "without a usable user, item, time or label."
            )
        if len(keys["label"].unique()) < 2:
            raise DienError(
                f"The samples need both labels, 0 and 1, in column {label!r}. "
                "To learn from clicks alone, leave --samples out."
            )
        keys = keys.combine_chunks().sort_by([(name, "ascending") for name in keys.column_names])

        user_ids, item_ids = (
            Vocabulary.of(keys["user"]),
            Vocabulary.of(keys["item"]),
        )
        users = user_ids.encode(keys["user"])
        owners = user_ids.translation_to(histories.users)[users]
        times = Times(times.name, keys["time"])
        ends = histories.ends_before(owners, times)
        new_time = pc.not_equal(keys["time"][1:], keys["time"][:-1]).to_numpy()
        return cls(
            user_ids,
            item_ids,
            users,
            item_ids.encode(keys["item"]),
            ends,
            ends - histories.starts[owners],
            np.append(0, (new_time | (np.diff(users) != 0)).cumsum()),
            times,
            keys["label"].to_numpy(),
            table.drop_columns(names).take(keys["row"]),
        )

    def split_by_time(
        self,
        size: int | None,
        rng: np.random.Generator,
        unseen: Mask | None = None,
        visits: Indices | None = None,
    ) -> tuple[Indices, Indices]:
        """The numbers of the training samples and of about `size` validation samples.

        Validation takes the latest samples of users in random order, then their second latest,
        and so on. One cut-off date for everybody would keep the newest items out of training.

        `unseen` marks the samples that a warm start's weights have not learned already. If there
        are enough, up to half of them are held out, and no others. `visits` numbers runs of samples
        that are held out together. They tell less than as many apart, so more are held out.
        """
        count, least = len(self.users), 2000 if visits is None else 5000
        size = size or int(np.clip(0.03 * count, min(least, max(count // 10, 1)), 20_000))
        moments = self.moments if visits is None else visits
        latest = np.searchsorted(self.users, self.users, side="right") - 1
        # The whole part counts back from a user's latest moment; the fraction orders the users.
        turn = moments[latest] - moments + rng.random(self.user_ids.size)[self.users]
        # An event with no history says nothing about sequences, so it is never held out.
        eligible = np.flatnonzero(self.earlier > 0) if self.labels is None else np.arange(count)
        if len(eligible) == 0:
            raise DienError(
                "No user has two usable events, so there is no sequence to learn from. "
                "Check the events table and its user_id column."
            )
        if unseen is not None and unseen[eligible].sum() >= _ENOUGH_UNSEEN:
            eligible = eligible[unseen[eligible]]
            size = min(size, len(eligible) // 2)
        last_turn = np.sort(turn[eligible])[:size][-1]
        validation = eligible[turn[eligible] <= last_turn]
        if count - len(validation) < 2:
            raise DienError(
                f"Only {count - len(validation)} of {count:,} samples are left to train on after "
                "holding out the latest. Bring more data, or lower validation_size."
            )
        training = np.delete(np.arange(count), validation)
        if self.labels is not None and len(np.unique(self.labels[training])) < 2:
            raise DienError(
                f"Every sample with the label {int(not self.labels[training[0]])} is among the "
                "latest, which are held out, so none is left to learn from. Bring more data, or "
                "lower validation_size."
            )
        return training, validation


def number_visits(histories: Histories, timing: Timing | None) -> Indices | None:
    """[events]: grows by one with each user, and after each pause. None without a clock.

    A nightly list is for a user's next visit, so validation must hold out whole ones.
    """
    if timing is None or timing.seconds_per_unit is None or histories.times is None:
        return None
    gaps = gaps_between(timing.read(histories.times), histories)
    is_first = np.isnan(gaps) | (gaps > _PAUSE_SECONDS)
    events_left = positions_in_groups(is_first.cumsum()[::-1])[::-1] + 1
    return (is_first | (events_left % _MAX_VISIT == 0)).cumsum()


def impression_columns(schema: pa.Schema, columns: Columns) -> list[str]:
    keys = "user_id", "item_id", "timestamp", "label"
    return [require_column(schema, getattr(columns, key), key, "samples") for key in keys]
