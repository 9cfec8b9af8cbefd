"""The users that items are retrieved for: what they may get, and what their histories point to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from scipy import sparse

from dien_batch.retrieval._pairs import Pairs
from dien_batch.tables import (
    UNKNOWN,
    Floats,
    Histories,
    Indices,
    Mask,
    best_in_groups,
    expand_groups,
)

MAX_OWN_EVENTS = 1000
"""A query reads no more than this many of one user's latest events."""
Drops = Callable[[Indices, Indices, Indices], Mask]
"""A rule's test: which rows to drop, given their user, their item and where their history ends."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached(function: _Function) -> _Function:
    """Keep the result on the first argument, for as long as that object lives.

    Other arguments are given by position and compared by identity, so they may be arrays. Unlike
    `cached_property` in Python 3.11, this takes no lock that the job's threads would wait for.
    """

    @wraps(function)
    def wrapper(owner: object, *arguments: object) -> object:
        cache, key = owner.__dict__.setdefault("_cache", {}), (function, *map(id, arguments))
        if key not in cache:  # holding the arguments keeps their ids from being used again
            cache[key] = function(owner, *arguments), arguments
        return cache[key][0]

    return cast(_Function, wrapper)


class HistoryWeights(NamedTuple):
    """How much each of a user's events counts in a sum over their history."""

    baskets: int
    """Only the events of this many latest baskets count."""
    decay: float
    """An event's weight is multiplied by this for each later basket."""


_FAVORITES = HistoryWeights(baskets=100, decay=0.9)


@dataclass(frozen=True)
class Query:
    """Users at an as-of time. A row is one user, with their events up to `ends`.

    Its sums over histories are cached, since the signals read what the sources have computed.
    """

    histories: Histories
    users: Indices
    ends: Indices
    eligible: Mask | None = None
    """[items]: those that a list may hold. `histories.items` starts with the same catalog."""
    exclude_seen: bool = False
    rules: Sequence[Drops] = ()
    most_dropped: int = 0
    """The most items that the rules drop for one row, apart from its seen or unseen ones."""
    only_seen: bool = False
    """Whether the rules drop all unseen items, so that no source needs to search the catalog."""
    boosts: np.ndarray | None = None
    """[items]: a source multiplies its own value of an item by this."""
    extra_test: Callable[[Indices, Indices], Mask] | None = None
    """A further condition on rows and items, which is true for the pairs that are allowed."""

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: Indices) -> "Query":
        return replace(self, users=self.users[rows], ends=self.ends[rows])

    def allows(self, rows: Indices, items: Indices) -> Mask:
        if self.eligible is None:
            allowed = np.ones(len(items), bool)
        else:
            allowed = (items < len(self.eligible)) & self.eligible.take(items, mode="clip")
        seen = [self.histories.has_seen] if self.exclude_seen else []
        for drops in {*self.rules, *seen}:  # a set, since the rules may have that test too
            allowed &= ~drops(self.users[rows], items, self.ends[rows])
        return allowed & self.extra_test(rows, items) if self.extra_test else allowed

    def boosted(self, items: Indices, values: np.ndarray) -> np.ndarray:
        return values if self.boosts is None else values * self.boosts.take(items, mode="clip")

    def best(self, pairs: Pairs, values: np.ndarray, count: int) -> Pairs:
        """Each row's `count` allowed items with the largest `values`. The earlier wins a tie."""
        allowed = self.allows(*pairs)
        pairs, values = pairs.where(allowed), values[allowed].astype(np.float32)
        return pairs.where(best_in_groups(pairs.rows, values, count))

    def own_items(self) -> Pairs:
        return Pairs(*self.histories.seen_items(self.users, self.ends))

    def latest_events(self, limit: int) -> tuple[Indices, Indices, Indices]:
        """The row, the age in baskets and the item of each row's latest `limit` events."""
        rows, ages, events = self.latest_baskets(limit, limit)
        return rows, ages, self.histories.events[events]

    @cached
    def latest_baskets(self, limit: int, max_events: int = MAX_OWN_EVENTS) -> tuple[Indices, ...]:
        """The row, the age in baskets and the position of the events in a row's latest baskets.

        The newest come first. Events that show no interest, such as dislikes, are left out.
        """
        histories = self.histories
        first_event = histories.starts[histories.known_users(self.users)]
        first_basket = np.maximum(histories.baskets[self.ends] - limit, 0)
        lengths = self.ends - np.maximum(histories.basket_starts[first_basket], first_event)
        rows, steps_back = expand_groups(np.minimum(lengths, max_events))
        events = self.ends[rows] - 1 - steps_back
        if histories.positive is not None:
            kept = histories.positive[events]
            rows, events = rows[kept], events[kept]
        return rows, histories.ages(events, self.ends[rows]), events

    def weighted_history(self, weights: HistoryWeights) -> tuple[Indices, Indices, Floats]:
        """The row, the position and the weight of each event that `related_items` sums over.

        An event in a basket of n counts 1 / sqrt(n) as much as a single one.
        """
        rows, ages, events = self.latest_baskets(weights.baskets)
        values = weights.decay**ages / np.sqrt(self.histories.basket_sizes(events))
        return rows, events, values.astype(np.float32)

    @cached
    def related_items(self, pairs: sparse.csr_array, weights: HistoryWeights) -> sparse.csc_array:
        """[rows, items]: a weighted sum of the rows of `pairs` [items, items] over each history."""
        rows, events, values = self.weighted_history(weights)
        items, size = self.histories.events[events], pairs.shape[0]
        known = items < size
        history = Pairs(rows, items).where(known).to_matrix(values[known], (len(self), size))
        # A product's entries come in no order. Storing them by column sorts them in one pass.
        return (history @ pairs).tocsc()

    @cached
    def favorite_values(self, codes: Indices) -> sparse.csr_array:
        """[rows, values]: the weighted share of a user's events that have each value of a feature.

        `codes` [items, slots] has each item's values of that feature, padded with UNKNOWN.
        """
        rows, ages, events = self.latest_baskets(_FAVORITES.baskets)
        weights, items = _FAVORITES.decay**ages, self.histories.events[events]
        shares = (weights / np.bincount(rows, weights)[rows]).astype(np.float32)
        values = codes[np.where(items < len(codes), items, UNKNOWN)]
        event, slot = values.nonzero()
        shape = len(self), codes.max() + 1
        return Pairs(rows[event], values[event, slot]).to_matrix(shares[event], shape)
