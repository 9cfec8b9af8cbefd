"""Which events count, so that no bot, crawler or shared guest id can outvote everybody else.

The limits follow the log. A *heavy* user is at the 99th percentile, but has at least 3 and at most
100 users above them. A user may have 10 times a heavy user's events, and take one item 3 times as
often as a heavy user takes their favorite. Past a limit, the further the less counts: at twice the
limit, the latest events that make up half of it. So a wholesaler just past it loses little, and a
bot loses nearly all.
"""

import numpy as np

from dien_batch.tables import Indices, Mask, Vocabulary, example_ids, positions_in_groups

_ENOUGH_USERS = 20  # to tell what is usual
_USERS_ABOVE_HEAVY = 3, 100
_EVENTS_FACTOR, _LEAST_EVENTS = 10, 100
_REPEATS_FACTOR, _LEAST_REPEATS = 3, 10


def counted_events(users: Indices, items: Indices) -> Mask:
    """[events], which are in order of user and time."""
    counted, totals = np.ones(len(users), bool), np.bincount(users)
    active = totals > 0
    if active.sum() < _ENOUGH_USERS:
        return counted
    _, pairs, repeats = np.unique(
        users.astype(np.int64) * (items.max() + 1) + items, return_inverse=True, return_counts=True
    )
    most_repeats = np.zeros(len(totals), np.int64)
    np.maximum.at(most_repeats, users, repeats[pairs])

    for groups, sizes, limit in [
        (users, totals, max(_EVENTS_FACTOR * _heavy(totals[active]), _LEAST_EVENTS)),
        (pairs, repeats, max(_REPEATS_FACTOR * _heavy(most_repeats[active]), _LEAST_REPEATS)),
    ]:
        over = np.flatnonzero((sizes > limit)[groups])[::-1]
        over = over[np.argsort(groups[over], kind="stable")]  # by group, the latest first
        counted[over] &= positions_in_groups(groups[over]) < limit**2 / sizes[groups[over]]
    return counted


def describe_outliers(ids: Vocabulary, users: Indices, counted: Mask, rows: str) -> str:
    """Names the users who lose the most of their `rows`: events or samples."""
    totals, lost = np.bincount(users), np.bincount(users[~counted])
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


def _heavy(values: Indices) -> int:
    above = int(np.clip(len(values) // 100, *_USERS_ABOVE_HEAVY))
    return int(np.partition(values, -above - 1)[-above - 1])
