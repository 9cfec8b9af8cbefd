"""Every user's events in time order, in one flat array.

A history is a window `[end - length, end)` into that array, never a copy:

    events   a b c | d | e f         `windows` of (end 3, length 2) and (end 4, length 1):
    user     1 1 1 | 2 | 3 3             b c
    starts   0       3   4               d 0    <- padding, on the right

A *basket* is the events of one user at one time, unless a tiebreak orders them. It is a set: its
events' order in the array is only a hash. In a log without equal times, each event is a basket.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._groups import (
    expand_groups,
    group_starts,
    is_in_sorted,
    positions_in_groups,
)
from dien_batch.tables.columns._labels import read_labels
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._types import sortable
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Mask, Vocabulary
from dien_batch.tables.events._cutoffs import infer_resolutions, is_within
from dien_batch.tables.events._events import Events
from dien_batch.tables.events._layout import EventColumns
from dien_batch.tables.events._order import order_events


class PairIndex(NamedTuple):
    """The events sorted by user, item and time, to search for a user's events with an item."""

    pairs: Indices
    """[events], sorted: `user * items.size + item`."""
    positions: Indices
    """[events]: each one's position in `Histories.events`."""
    timeline: Indices
    """[events], sorted: `first * (events + 1) + position`; the pair starts at index `first`."""


@dataclass(frozen=True)
class Histories:
    """The events of many users, sorted by user and then by time."""

    users: Vocabulary
    items: Vocabulary
    """The items that occur in these events, and maybe others."""
    events: Indices
    """[events]: indices into `items`, by user and then by time."""
    times: Times | None
    """[events]; None if the table held lists of items alone."""
    extras: dict[str, pa.ChunkedArray]
    """[events]: each further column that the layout names."""
    starts: Indices
    """[users.size + 1]: user u has `events[starts[u]:starts[u + 1]]`; the unknown user, none."""
    skipped: int
    """The number of events left out for lack of a user, an item or a time."""
    untimed: pa.Table | None = None
    """The `user` and `item` ids of those that lack only a time."""
    untimed_pairs: Indices | None = None
    """Those events as sorted `_pair` numbers, once `with_untimed` has given them indices."""
    tiebreaks: pa.ChunkedArray | None = None
    """[events], if the layout names such a column."""
    has_baskets: bool = True
    """False for a model trained without baskets, for which each event is a basket of its own."""
    positive: Mask | None = None
    """[events]: whether each shows interest, if some do not. A disliked item is still seen."""

    @classmethod
    def read(
        cls, table: pa.Table, layout: EventColumns, clock: Clock, until: Times | None = None
    ) -> "Histories":
        """Like `of`, from a table. `items` are then only those that occur."""
        histories, _ = cls.of(Events.read(table, layout), clock, until)
        is_used = np.bincount(histories.events) > 0
        items = Vocabulary(histories.items.decode(np.flatnonzero(is_used)))
        return replace(histories, items=items, events=is_used.cumsum()[histories.events])

    @classmethod
    def of(
        cls, events: Events, clock: Clock, until: Times | None = None
    ) -> tuple["Histories", Mask]:
        """Sorts the events that are surely before `until`, or all of them without it.

        Also returns which of the `events` were left out as too late.
        """
        (users, user), item, layout = events.owners(), events.item, events.layout
        rows = pa.table({"user": user, "item": item, **_time_keys(events, clock)})
        has_ids = (user != UNKNOWN) & (item != UNKNOWN)
        has_time, is_later = rows["time"].is_valid().to_numpy(), np.zeros(len(rows), bool)
        if until is not None:
            if layout.time is None:
                raise _no_times(until)
            is_later = has_time & ~Times(layout.time_name, rows["time"]).before(until)
        is_event = ~is_later
        if name := layout.clicked:
            is_event &= read_labels(events.columns[name], name).fill_null(False).to_numpy()
        kept, is_skipped = is_event & has_ids & has_time, is_event & ~(has_ids & has_time)

        histories, order = cls._sort(events, users, rows, kept)
        if until is not None:  # only sorted histories tell their timestamps' resolution
            ends = histories.ends_before(np.arange(histories.users.size), until)
            if (unsure := np.arange(len(order)) >= ends[histories.owners]).any():
                is_later[np.flatnonzero(kept)[order[unsure]]] = True
                histories, _ = cls._sort(events, users, rows, kept & ~is_later)
        untimed = np.flatnonzero(is_skipped & has_ids)
        ids = {"user": users.decode(user[untimed]), "item": events.items.decode(item[untimed])}
        return replace(histories, skipped=int(is_skipped.sum()), untimed=pa.table(ids)), is_later

    @classmethod
    def _sort(
        cls, events: Events, users: Vocabulary, rows: pa.Table, kept: Mask
    ) -> tuple["Histories", Indices]:
        """The histories of the kept rows, and each event's number among those rows."""
        layout = events.layout
        extras = {name: events.columns[name] for name in layout.extras}
        if not kept.all():
            rows = rows.filter(kept)
            extras = {name: column.filter(kept) for name, column in extras.items()}
        order = order_events(rows, users, events.items, extras.values())

        sizes = np.bincount(rows["user"].to_numpy())
        present = np.flatnonzero(sizes)
        histories = cls(
            Vocabulary(users.decode(present)),
            events.items,
            rows["item"].to_numpy()[order],
            Times(layout.time_name, rows["time"].take(order)) if layout.time else None,
            {name: column.take(order) for name, column in extras.items()},
            np.append([0, 0], sizes[present].cumsum()),
            skipped=0,
            tiebreaks=rows["tiebreak"].take(order) if layout.tiebreak else None,
        )
        return histories, order

    def indexed_by(self, catalog: Vocabulary) -> "Histories":
        """The same events with a catalog's indices. Items that it lacks are numbered after it."""
        items, indices = catalog.extended(self.items.ids)
        return replace(self, items=items, events=indices[self.events - 1])

    def with_untimed(self) -> tuple["Histories", Vocabulary]:
        """The same, but `has_seen` also knows the events without a time. Call it last.

        Also returns the vocabulary of users for `has_seen`, which adds those with no timed event.
        """
        if self.untimed is None:
            return self, self.users
        users, owners = self.users.extended(self.untimed["user"].combine_chunks())
        items, events = self.items.extended(self.untimed["item"].combine_chunks())
        return replace(self, items=items, untimed_pairs=np.unique(_pair(owners, events))), users

    @cached_property
    def owners(self) -> Indices:
        """[events]: the user of each event."""
        return np.repeat(np.arange(self.users.size), np.diff(self.starts))

    @cached_property
    def baskets(self) -> Indices:
        """[events + 1]: the number of each event's basket, and then how many there are."""
        is_first = np.ones(len(self.events) + 1, bool)
        if self.has_baskets and self.times and len(self.events):
            is_first[1:-1] = np.diff(self.times.values.to_numpy()).astype(bool)
            if self.tiebreaks is not None:
                is_first[1:-1] |= np.diff(pc.rank(self.tiebreaks, tiebreaker="min")) != 0
            is_first[self.starts] = True
        return is_first.cumsum() - 1

    @cached_property
    def basket_starts(self) -> Indices:
        """[baskets + 1]: basket b has `events[basket_starts[b]:basket_starts[b + 1]]`."""
        return group_starts(self.baskets)

    def basket_sizes(self, events: Indices) -> Indices:
        """How many events are in the basket of each."""
        baskets = self.baskets[events]
        return self.basket_starts[baskets + 1] - self.basket_starts[baskets]

    def ages(self, events: Indices, ends: Indices) -> Indices:
        """How many baskets lie between each event's own and the end of a history."""
        return self.baskets[ends - 1] - self.baskets[events]

    def ends_before(self, users: Indices, cutoffs: Times) -> Indices:
        """[rows]: the end of each user's events that are surely before a cut-off.

        There is one cut-off for each row, or one for all. `_cutoffs.py` defines "surely before".
        """
        if self.times is None:
            raise _no_times(cutoffs)
        ends = self.first_from(users, *self.times.comparable_with(cutoffs))
        rows = np.flatnonzero(ends > self.starts[users])
        if len(rows) == 0:
            return ends
        # If the last event may have happened after the cut-off, drop all the events of its time.
        lasts, cutoffs = ends[rows] - 1, cutoffs.take(rows) if len(cutoffs.values) > 1 else cutoffs
        unsure = is_within(cutoffs, self.times.take(lasts), self._resolutions[lasts])
        times = self.times.values.to_numpy()
        ends[rows[unsure]] = self.first_from(users[rows[unsure]], times, times[lasts[unsure]])
        return ends

    @cached_property
    def _resolutions(self) -> Indices:
        assert self.times
        return infer_resolutions(self.times, self.owners)

    def first_from(self, users: Indices, times: np.ndarray, limits: np.ndarray) -> Indices:
        """Each user's first event whose entry in `times` [events] is not below the row's limit."""
        # A binary search within each user's events, for all rows at once.
        low, high = self.starts[users], self.starts[users + 1]
        while (unsettled := low < high).any():
            middle = (low + high) // 2
            earlier = unsettled & (times.take(middle, mode="clip") < limits)
            low, high = np.where(earlier, middle + 1, low), np.where(earlier, high, middle)
        return low

    def known_users(self, users: Indices) -> Indices:
        """Replaces an index past `self.users` by the unknown user, who has no events either."""
        return np.where(users < self.users.size, users, UNKNOWN)

    def has_seen(self, users: Indices, items: Indices, ends: Indices) -> Mask:
        """Whether each user interacted with the item before `ends`, or at an unknown time."""
        seen = self._search_pairs(users, items, ends)[0] > 0
        if self.untimed_pairs is not None:
            seen |= is_in_sorted(_pair(users, items), self.untimed_pairs)
        return seen

    def seen_items(self, users: Indices, ends: Indices) -> tuple[Indices, Indices]:
        """The distinct pairs of a row and an item for which `has_seen` is true, sorted."""
        starts = self.starts[self.known_users(users)]
        rows, steps = expand_groups(ends - starts)
        pairs = _pair(rows, self.events[starts[rows] + steps])
        if (untimed := self.untimed_pairs) is not None:
            firsts, stops = np.searchsorted(untimed, [users << 32, (users + 1) << 32])
            rows, steps = expand_groups(stops - firsts)
            pairs = np.append(pairs, _pair(rows, untimed[firsts[rows] + steps] % 2**32))
        return np.divmod(np.unique(pairs), 2**32)

    def earlier_interactions(
        self, users: Indices, items: Indices, ends: Indices
    ) -> tuple[Indices, Indices]:
        """How many events each user has with the item before `ends`, and the latest one's age.

        The age is in baskets. Both are 0 if there is no such event.
        """
        counts, stops = self._search_pairs(users, items, ends)
        seen, ages = counts > 0, np.zeros(len(users), np.int64)
        ages[seen] = self.ages(self.pair_index.positions[stops[seen] - 1], ends[seen])
        return counts, ages

    def latest_interactions(
        self, users: Indices, items: Indices, ends: Indices, limit: int
    ) -> tuple[Indices, Indices]:
        """Each row's latest `limit` events with its item, newest first: their row and position."""
        counts, stops = self._search_pairs(users, items, ends)
        rows, back = expand_groups(np.minimum(counts, limit))
        return rows, self.pair_index.positions[stops[rows] - 1 - back]

    @cached_property
    def repeats(self) -> Indices:
        """[events + 1]: a running count of the events that repeat a pair of a user and an item."""
        pairs, positions, _ = self.pair_index
        is_repeat = np.zeros(len(pairs) + 1, bool)
        is_repeat[positions[1:] + 1] = pairs[1:] == pairs[:-1]
        return is_repeat.cumsum()

    def _search_pairs(
        self, users: Indices, items: Indices, ends: Indices
    ) -> tuple[Indices, Indices]:
        """How many events each row has with its item, and where they end in `pair_index`."""
        counts, stops = np.zeros((2, len(users)), np.int64)
        if len(self.events) == 0:
            return counts, stops
        pairs, _, timeline = self.pair_index
        wanted = users * self.items.size + np.where(items < self.items.size, items, UNKNOWN)
        firsts = np.searchsorted(pairs, wanted)
        ever = np.flatnonzero(pairs.take(firsts, mode="clip") == wanted)
        stops[ever] = np.searchsorted(timeline, firsts[ever] * (len(pairs) + 1) + ends[ever])
        counts[ever] = stops[ever] - firsts[ever]
        return counts, stops

    @cached_property
    def pair_index(self) -> PairIndex:
        pairs = self.owners * self.items.size + self.events
        positions = np.argsort(pairs, kind="stable")
        pairs = pairs[positions]
        firsts = np.arange(len(pairs)) - positions_in_groups(pairs)
        return PairIndex(pairs, positions, firsts * (len(pairs) + 1) + positions)


def _time_keys(events: Events, clock: Clock) -> dict[str, pa.ChunkedArray | Indices]:
    """The `time` and any `tiebreak` to sort by. In lists, an event's position is one of them."""
    layout, keys = events.layout, {}
    if layout.time:
        keys["time"] = clock.read(events.columns[layout.time], layout.time_name).values
    if layout.in_lists:
        keys["tiebreak" if layout.time else "time"] = np.arange(len(events.item))
    elif layout.tiebreak:
        keys["tiebreak"] = sortable(events.columns[layout.tiebreak])
        if pa.types.is_nested(keys["tiebreak"].type):
            raise DienError(f"Column {layout.tiebreak!r} cannot be sorted. Use numbers or text.")
    return keys


def _pair(users: Indices, items: Indices) -> Indices:
    return users.astype(np.int64) << 32 | items


def _no_times(cutoff: Times) -> DienError:
    return DienError(
        f"Histories given as lists have no times to compare with {cutoff.name}. Add a list of "
        "timestamps beside them, give one row per event, or drop the cut-off."
    )


def windows(events: np.ndarray, ends: Indices, lengths: Indices) -> np.ndarray:
    """[windows, steps, ...]: their events, padded to the longest and to one step at least."""
    steps = np.arange(max(lengths.max(initial=0), 1))
    if len(events) == 0:
        return np.full((len(ends), len(steps), *events.shape[1:]), UNKNOWN, events.dtype)
    padded = events.take((ends - lengths)[:, None] + steps, axis=0, mode="clip")
    padded[steps >= lengths[:, None]] = UNKNOWN
    return padded
