"""Whom items are retrieved for, and which items each of them may get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dien_batch.retrieval._pairs import Pairs
from dien_batch.tables import Histories, Indices, Mask, best_in_groups, expand_groups

MAX_OWN_EVENTS = 1000
"""Of one user, at most so many events are read for candidates and co-visitation."""
Drops = Callable[[Indices, Indices, Indices], Mask]
"""A rule's test: which rows to drop, by their user, their item and where their history ends."""


@dataclass(frozen=True)
class Query:
    """Users at a moment. A row is one user, with their events up to `ends`."""

    histories: Histories
    users: Indices
    ends: Indices
    eligible: Mask | None = None
    """[items]: those that a list may hold, of a catalog that `histories.items` starts with."""
    exclude_seen: bool = False
    also: Callable[[Indices, Indices], Mask] | None = None
    """A further test of rows and items."""
    rules: Sequence[Drops] = ()
    most_dropped: int = 0
    """At most how many items the rules drop for one row, beside its seen or unseen ones."""
    only_seen: bool = False
    """Whether the rules drop all other items, so that no source needs to search the catalog."""
    boosts: np.ndarray | None = None
    """[items], as `eligible`: what a source multiplies its own value of an item by."""
    looked_up: dict[object, Any] = field(default_factory=dict, init=False, compare=False)
    """What has been worked out from its histories, for the sources and the signals to share."""

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: Indices) -> "Query":
        return replace(self, users=self.users[rows], ends=self.ends[rows])

    def latest_events(self, limit: int) -> tuple[Indices, Indices, Indices]:
        """The row, the age in events and the item of each row's latest events, the newest first."""
        rows, ages = expand_groups(np.minimum(self.ends - self._starts, limit))
        rows, ages, events = self._positives(rows, ages, self.ends[rows] - 1 - ages)
        return rows, ages, self.histories.events[events]

    def latest_baskets(self, limit: int) -> tuple[Indices, Indices, Indices]:
        """The row, the age in baskets and the position of each event in a row's latest baskets."""
        if limit not in self.looked_up:
            self.looked_up[limit] = self._latest_baskets(limit)
        return self.looked_up[limit]

    def _latest_baskets(self, limit: int) -> tuple[Indices, Indices, Indices]:
        histories = self.histories
        oldest = histories.basket_starts[(histories.baskets[self.ends] - limit).clip(min=0)]
        lengths = self.ends - np.maximum(oldest, self._starts)
        rows, back = expand_groups(np.minimum(lengths, MAX_OWN_EVENTS))
        events = self.ends[rows] - 1 - back
        return self._positives(rows, histories.ages(events, self.ends[rows]), events)

    def _positives(
        self, rows: Indices, ages: Indices, events: Indices
    ) -> tuple[Indices, Indices, Indices]:
        positive = self.histories.positive
        kept = slice(None) if positive is None else positive[events]
        return rows[kept], ages[kept], events[kept]

    @property
    def _starts(self) -> Indices:
        return self.histories.starts[self.histories.known_users(self.users)]

    def own_items(self) -> Pairs:
        return Pairs(*self.histories.seen_items(self.users, self.ends))

    def boosted(self, items: Indices, values: np.ndarray) -> np.ndarray:
        return values if self.boosts is None else values * self.boosts.take(items, mode="clip")

    def best(self, pairs: Pairs, values: np.ndarray, count: int) -> Pairs:
        """Each row's `count` allowed items of most value. The earlier wins a tie."""
        allowed = self.allows(*pairs)
        pairs, values = pairs.where(allowed), values[allowed].astype(np.float32)
        return pairs.where(best_in_groups(pairs.rows, values, count))

    def allows(self, rows: Indices, items: Indices) -> Mask:
        allowed = np.ones(len(items), bool)
        if self.eligible is not None:
            allowed = (items < len(self.eligible)) & self.eligible.take(items, mode="clip")
        seen = [self.histories.has_seen] if self.exclude_seen else []
        for drops in {*self.rules, *seen}:  # a set, since the rules may have that test too
            allowed &= ~drops(self.users[rows], items, self.ends[rows])
        return allowed & self.also(rows, items) if self.also else allowed
