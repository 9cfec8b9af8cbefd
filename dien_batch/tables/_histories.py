"""Every user's events in time order, in one flat array.

A history is a window `[end - length, end)` into that array, never a copy:

    events   a b c | d | e f         `windows` of (end 3, length 2) and (end 4, length 1):
    user     1 1 1 | 2 | 3 3             b c
    starts   0       3   4               d 0    <- padding, on the right
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables._ids import hash_ids, scramble
from dien_batch.tables._vocabulary import UNKNOWN, Indices, Vocabulary


@dataclass(frozen=True)
class Histories:
    users: Vocabulary
    items: Vocabulary
    """The items that occur in these events."""
    events: Indices
    """[events]: indices into `items`, by user and then by time."""
    ticks: Indices
    """[events]"""
    starts: Indices
    """[users.size + 1]: user u has `events[starts[u]:starts[u + 1]]`; the unknown user, none."""
    skipped: int
    """Events left out for lack of a user, an item or a time."""

    @classmethod
    def from_events(cls, table: pa.Table) -> "Histories":
        """Order the rows that `EventColumns.read` gives."""
        valid = pc.and_(
            pc.and_(table["user"].is_valid(), table["item"].is_valid()), table["tick"].is_valid()
        )
        events = table.filter(valid)
        users = Vocabulary.of(*events["user"].chunks)
        items = Vocabulary.of(*events["item"].chunks)
        user, item = users.encode(events["user"]), items.encode(events["item"])

        # Ties fall to a hash of user and item: row order and id order often leak the answer.
        shuffle = scramble(scramble(hash_ids(users.ids))[user - 1] ^ hash_ids(items.ids)[item - 1])
        keys = {"user": user, "tick": events["tick"]}
        if "tiebreak" in events.column_names:
            keys["tiebreak"] = events["tiebreak"]
        keys["shuffle"] = shuffle
        order = pc.sort_indices(
            pa.table(keys).combine_chunks(), [(key, "ascending") for key in keys]
        ).to_numpy()

        starts = np.append(0, np.bincount(user, minlength=users.size).cumsum())
        ticks = events["tick"].to_numpy()[order]
        return cls(users, items, item[order], ticks, starts, len(table) - len(events))

    @cached_property
    def owners(self) -> Indices:
        """[events]: the user of each event."""
        return np.repeat(np.arange(self.users.size), np.diff(self.starts))

    def ends(self, users: Indices, before: Indices | None = None) -> Indices:
        """Where each user's events end; with `before`, those strictly before that tick."""
        if before is None:
            return self.starts[users + 1]
        distinct, keys = self._time_index
        return np.searchsorted(
            keys, users * (len(distinct) + 1) + np.searchsorted(distinct, before)
        )

    def has_seen(self, users: Indices, items: Indices, ends: Indices) -> np.ndarray:
        """Whether each user has the item, an index into `self.items`, anywhere before `ends`."""
        pairs, first_seen = self._first_sightings
        if len(pairs) == 0:
            return np.zeros(len(users), bool)
        wanted = users * self.items.size + items
        found = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
        return (pairs[found] == wanted) & (first_seen[found] < ends)

    @cached_property
    def _time_index(self) -> tuple[Indices, Indices]:
        # A tick's rank, unlike the tick, fits into one sorted key beside its user.
        distinct, ranks = np.unique(self.ticks, return_inverse=True)
        return distinct, self.owners * (len(distinct) + 1) + ranks

    @cached_property
    def _first_sightings(self) -> tuple[Indices, Indices]:
        return np.unique(self.owners * self.items.size + self.events, return_index=True)


def windows(events: Indices, ends: Indices, lengths: Indices) -> Indices:
    """[windows, steps]: each window's events, padded to the longest, and to one step at least."""
    steps = np.arange(max(lengths.max(initial=0), 1))
    real = steps < lengths[:, None]
    padded = np.full(real.shape, UNKNOWN, np.int64)
    padded[real] = events[((ends - lengths)[:, None] + steps)[real]]
    return padded
