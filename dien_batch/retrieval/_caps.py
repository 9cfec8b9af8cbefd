"""Caps on how many items of a list may share a value, such as a category."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Query
from dien_batch.retrieval._sources import Popular, Source
from dien_batch.tables import UNKNOWN, Indices, Mask, earlier_in_groups, positions_in_groups

_SEARCHED_AT_ONCE = 5_000_000  # pairs of a list and an item; it bounds the memory
# Under caps, a source is asked for 3 times a list's length, and for 20 times if that falls short.
_FIRST_DEPTH, _SECOND_DEPTH = 3, 20


class Cap(NamedTuple):
    """At most `limit` entries of a list share a value. UNKNOWN is no value, and is not capped."""

    values: Indices
    limit: int

    def of(self, chosen: Indices) -> "Cap":
        return Cap(self.values[chosen], self.limit)


def walk_lists(lists: Indices, caps: Sequence[Cap], k: int) -> tuple[Mask, Mask]:
    """Go down each list, and take each row that no cap forbids, until `k` are taken.

    All lists are walked at once, by narrowing two bounds until they meet. A row is `taken` if the
    caps allow it even with all `possible` rows before it. It is `possible` if they allow it with
    only the `taken` ones. A single cap needs one round.

    Args:
        lists: [rows]: the number of each row's list, sorted. Within a list the best comes first.
        caps: with a value for each row.

    Returns:
        The rows that are taken, and those that a cap made the walk pass over.
    """
    keys = [lists * (cap.values.max(initial=0) + 1) + cap.values for cap in caps]
    orders = [np.argsort(key, kind="stable") for key in keys]

    def allowed_after(chosen: Mask) -> Mask:
        allowed = np.ones(len(lists), bool)
        for cap, key, order in zip(caps, keys, orders, strict=True):
            has_room = earlier_in_groups(key[order], chosen[order]) < cap.limit
            allowed[order] &= has_room | (cap.values[order] == UNKNOWN)
        return allowed

    possible = np.ones(len(lists), bool)
    while True:
        taken = allowed_after(possible)
        possible = allowed_after(taken)
        is_reached = earlier_in_groups(lists, taken) < k
        if not (possible & ~taken & is_reached).any():
            return taken & is_reached, ~taken & is_reached


@dataclass(frozen=True)
class ItemCaps:
    """Caps with a value for each item of a catalog, and the items that can fill a short list."""

    caps: Sequence[Cap]
    k: int
    fillers: Indices
    """By popularity. Of items that agree in every capped value, only as many as a list needs."""
    longest: int
    """The most items that the caps allow in one list, up to `k`."""

    @classmethod
    def of(cls, caps: Sequence[Cap], k: int, by_popularity: Indices, query: Query) -> "ItemCaps":
        items = by_popularity[by_popularity != UNKNOWN]
        items = items if query.eligible is None else items[query.eligible[items]]
        kinds = np.zeros(len(items), np.int64)  # items of one kind agree in every capped value
        longest = k
        for values, limit in (cap.of(items) for cap in caps):
            kinds = np.unique(kinds * (values.max(initial=0) + 1) + values, return_inverse=True)[1]
            counts = np.bincount(values, minlength=1)
            longest = min(longest, int(counts[UNKNOWN] + counts[1:].clip(max=limit).sum()))
        most_seen = np.diff(query.histories.starts).max() if query.exclude_seen else 0
        most_dropped = len(items) if query.only_seen else most_seen + query.most_dropped
        order = np.argsort(kinds, kind="stable")
        needed = order[positions_in_groups(kinds[order]) < k + most_dropped]
        return cls(caps, k, items[np.sort(needed)], longest)

    def apply(self, ranked: Pairs) -> Pairs:
        caps = [cap.of(ranked.items) for cap in self.caps]
        return ranked.where(walk_lists(ranked.rows, caps, self.k)[0])

    def is_short(self, query: Query, lists: Pairs) -> Mask:
        """[rows of the query]"""
        return np.bincount(lists.rows, minlength=len(query)) < self.longest

    def additions(self, query: Query, lists: Pairs) -> Pairs:
        """For each short list, popular items of which the caps allow it any one."""
        short = np.flatnonzero(self.is_short(query, lists))
        parts, step = [lists.where(short[:0])], _SEARCHED_AT_ONCE // max(len(self.fillers), 1) + 1
        for start in range(0, len(short), step):
            rows = short[start : start + step]
            own = lists.where(np.isin(lists.rows, rows))
            found = self._fitting(query[rows], Pairs(np.searchsorted(rows, own.rows), own.items))
            parts.append(Pairs(rows[found.rows], found.items))
        return Pairs.merge(parts)

    def _fitting(self, query: Query, lists: Pairs) -> Pairs:
        used_up, ones = [], np.ones_like(lists.rows)
        for cap in self.caps:
            values, counts = Pairs(lists.rows, cap.values[lists.items]).summed(ones)
            used_up.append(values.where((counts >= cap.limit) & (values.items != UNKNOWN)))

        def fits(rows: Indices, items: Indices) -> Mask:
            allowed = ~Pairs(rows, items).is_in(lists)
            for cap, values in zip(self.caps, used_up, strict=True):
                allowed &= ~Pairs(rows, cap.values[items]).is_in(values)
            return allowed

        return Popular(self.fillers).best(replace(query, extra_test=fits), 4 * self.k)


def full_lists(source: Source, query: Query, caps: ItemCaps) -> Pairs:
    """A source's best items that the caps allow, and then popular ones until none can be added."""
    lists = caps.apply(source.best(query, caps.k * (_FIRST_DEPTH if caps.caps else 1)))
    if caps.caps:  # a deep search is costly, so it is only for the lists that need it
        is_short = caps.is_short(query, lists)
        short = np.flatnonzero(is_short)
        rows, items = caps.apply(source.best(query[short], caps.k * _SECOND_DEPTH))
        lists = Pairs.merge([lists.where(~is_short[lists.rows]), Pairs(short[rows], items)])
    while len((more := caps.additions(query, lists)).rows):
        lists = caps.apply(Pairs.merge([lists, more]))
    return lists
