"""Caps on how many items of a list may share a value, such as a category."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Query
from dien_batch.retrieval._sources import Popular
from dien_batch.tables import UNKNOWN, Indices, Mask, earlier_in_groups, positions_in_groups

_SEARCHED_AT_ONCE = 5_000_000  # pairs of a list and an item


class Cap(NamedTuple):
    """At most `limit` entries of a list share a value. UNKNOWN is no value, and is not capped."""

    values: Indices
    limit: int

    def of(self, chosen: Indices) -> "Cap":
        return Cap(self.values[chosen], self.limit)


def walk_lists(lists: Indices, caps: Sequence[Cap], k: int) -> tuple[Mask, Mask]:
    """Go down each list, and take each row that no cap forbids, until `k` are taken.

    All lists are walked at once. A row is surely taken if it would be even with all open rows
    before it taken, and surely not if those already taken forbid it. One cap needs one round.

    Args:
        lists: [rows], sorted. Within a list the best row comes first.
        caps: with a value for each row.

    Returns:
        The rows that are taken, and those that a cap made the walk pass over.
    """
    keys = [lists * (cap.values.max(initial=0) + 1) + cap.values for cap in caps]
    orders = [np.argsort(key, kind="stable") for key in keys]

    def forbidden_by(chosen: Mask) -> Mask:
        forbidden = np.zeros(len(lists), bool)
        for cap, key, order in zip(caps, keys, orders, strict=True):
            is_full = earlier_in_groups(key[order], chosen[order]) >= cap.limit
            forbidden[order] |= is_full & (cap.values[order] != UNKNOWN)
        return forbidden

    possible = np.ones(len(lists), bool)
    while True:
        taken = ~forbidden_by(possible)
        possible = ~forbidden_by(taken)
        is_reached = earlier_in_groups(lists, taken) < k
        if not (possible & ~taken & is_reached).any():
            return taken & is_reached, ~taken & is_reached


@dataclass(frozen=True)
class ItemCaps:
    """Caps with a value for each item of a catalog, and the items that can fill a short list."""

    caps: Sequence[Cap]
    k: int
    fillers: Indices
    """By popularity. Of items that are alike in every value, only as many as any list can need."""
    longest: int
    """No list can have more items."""

    @classmethod
    def of(cls, caps: Sequence[Cap], k: int, by_popularity: Indices, query: Query) -> "ItemCaps":
        items = by_popularity[by_popularity != UNKNOWN]
        items = items if query.eligible is None else items[query.eligible[items]]
        kinds = np.zeros(len(items), np.int64)
        longest = k
        for values, limit in (cap.of(items) for cap in caps):
            kinds = np.unique(kinds * (values.max(initial=0) + 1) + values, return_inverse=True)[1]
            counts = np.bincount(values, minlength=1)
            longest = min(longest, int(counts[UNKNOWN] + counts[1:].clip(max=limit).sum()))
        most_seen = np.diff(query.histories.starts).max() if query.exclude_seen else 0
        dropped = len(items) if query.only_seen else most_seen + query.most_dropped
        order = np.argsort(kinds, kind="stable")
        needed = order[positions_in_groups(kinds[order]) < k + dropped]
        return cls(caps, k, items[np.sort(needed)], longest)

    def apply(self, ranked: Pairs) -> Pairs:
        caps = [cap.of(ranked.items) for cap in self.caps]
        return ranked.where(walk_lists(ranked.rows, caps, self.k)[0])

    def additions(self, query: Query, lists: Pairs) -> Pairs:
        """For each short list, popular items of which it could take any one."""
        short = np.flatnonzero(np.bincount(lists.rows, minlength=len(query)) < self.longest)
        parts, step = [lists.where(short[:0])], _SEARCHED_AT_ONCE // max(len(self.fillers), 1) + 1
        for start in range(0, len(short), step):
            rows = short[start : start + step]
            own = lists.where(np.isin(lists.rows, rows))
            found = self._fitting(query[rows], Pairs(np.searchsorted(rows, own.rows), own.items))
            parts.append(Pairs(rows[found.rows], found.items))
        return Pairs.merge(parts)

    def _fitting(self, query: Query, lists: Pairs) -> Pairs:
        full = []
        for cap in self.caps:
            values = Pairs(lists.rows, cap.values[lists.items])
            full.append(values.where((values.copies() >= cap.limit) & (values.items != UNKNOWN)))

        def fits(rows: Indices, items: Indices) -> Mask:
            allowed = ~Pairs(rows, items).is_in(lists)
            for cap, values in zip(self.caps, full, strict=True):
                allowed &= ~Pairs(rows, cap.values[items]).is_in(values)
            return allowed

        return Popular(self.fillers).best(replace(query, also=fits), 4 * self.k)
