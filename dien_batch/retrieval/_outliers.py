"""Which events count, so that no bot, crawler or shared guest id can outvote everybody else.

The limits follow the log. A *heavy* user is at the 99th percentile, but has at least 3 and at most
100 users above them. A user may have 10 times a heavy user's events, and take one item 3 times as
often as a heavy user takes their favorite. Past a limit, the further the less counts: at twice the
limit, the latest events that make up half of it. So a wholesaler just past it loses little, and a
bot loses nearly all.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from dien_batch.tables import (
    Indices,
    Mask,
    Vocabulary,
    example_ids,
    group_starts,
    positions_in_groups,
)

_ENOUGH_USERS = 20  # to tell what is usual
_USERS_ABOVE_HEAVY = 3, 100
_EVENTS_FACTOR, _LEAST_EVENTS = 10, 100
_REPEATS_FACTOR, _LEAST_REPEATS = 3, 10


@dataclass(frozen=True)
class OutlierLimits:
    """How many events one user may have, in all and with one item."""

    events: float = np.inf
    repeats: float = np.inf

    @classmethod
    def fit(cls, shards: Iterable[tuple[Indices, Indices]]) -> "OutlierLimits":
        """From each shard's users and items, as in `counted`."""
        totals, favorites = map(np.concatenate, zip(*starmap(_of_each_user, shards), strict=True))
        if len(totals) < _ENOUGH_USERS:
            return cls()
        events = max(_EVENTS_FACTOR * _heavy(totals), _LEAST_EVENTS)
        repeats = max(_REPEATS_FACTOR * _heavy(favorites), _LEAST_REPEATS)
        # Where nobody is past a limit, `counted` need not look.
        return cls(
            events if totals.max() > events else np.inf,
            repeats if favorites.max() > repeats else np.inf,
        )

    def counted(self, users: Indices, items: Indices) -> Mask:
        """[events], which are in order of user and time."""
        counted = np.ones(len(users), bool)
        for keys, limit in [(users, self.events), (users << 32 | items, self.repeats)]:
            if limit < np.inf:
                _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
                over = np.flatnonzero((sizes > limit)[groups])[::-1]
                over = over[np.argsort(groups[over], kind="stable")]  # by group, the latest first
                counted[over] &= positions_in_groups(groups[over]) < limit**2 / sizes[groups[over]]
        return counted


def describe_outliers(ids: Vocabulary, totals: Indices, lost: Indices, rows: str) -> str:
    """Names the users who lose the most of their `rows`: events or samples. Both are [users]."""
    outliers = np.argsort(-lost, kind="stable")[: np.count_nonzero(lost)]
    named = [
        f"{example_ids(ids.decode(user[None]))} ({lost[user]:,} of {totals[user]:,})"
        for user in outliers[:5]
    ]
    more = f" and {len(outliers) - 5:,} more" if len(outliers) > 5 else ""
    return (
        f"Left out {lost.sum():,} {rows} of outliers: users who have far more than all others, in "
        f"all or with one item, as bots do. They are {', '.join(named)}{more}."
    )


def _of_each_user(users: Indices, items: Indices) -> tuple[Indices, Indices]:
    """How many events they have in all, and with their favorite item."""
    pairs, repeats = np.unique(users << 32 | items, return_counts=True)
    firsts = group_starts(pairs >> 32)
    return np.add.reduceat(repeats, firsts), np.maximum.reduceat(repeats, firsts)


def _heavy(values: Indices) -> int:
    above = int(np.clip(len(values) // 100, *_USERS_ABOVE_HEAVY))
    return int(np.partition(values, -above - 1)[-above - 1])
