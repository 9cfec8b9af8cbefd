"""Whom items are retrieved for, and which items each of them may get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dien_batch.tables import Histories, Indices, Mask, expand_groups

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

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: Indices) -> "Query":
        return replace(self, users=self.users[rows], ends=self.ends[rows])

    def latest_events(self, limit: int) -> tuple[Indices, Indices, Indices]:
        """The row, the age in events and the item of each row's latest events, the newest first."""
        lengths = self.ends - self.histories.starts[self.histories.known_users(self.users)]
        rows, ages = expand_groups(np.minimum(lengths, limit))
        return rows, ages, self.histories.events[self.ends[rows] - 1 - ages]

    def allows(self, rows: Indices, items: Indices) -> Mask:
        allowed = np.ones(len(items), bool)
        if self.eligible is not None:
            allowed = (items < len(self.eligible)) & self.eligible.take(items, mode="clip")
        seen = [self.histories.has_seen] if self.exclude_seen else []
        for drops in {*self.rules, *seen}:  # a set, since the rules may have that test too
            allowed &= ~drops(self.users[rows], items, self.ends[rows])
        return allowed & self.also(rows, items) if self.also else allowed
