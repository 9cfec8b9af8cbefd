"""A user's own items, by how often and how lately they took them: the rival in repeat shopping."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from dien_batch.retrieval._metrics import judge_lists
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import MAX_OWN_EVENTS, Query
from dien_batch.retrieval._sources import Valued
from dien_batch.tables import Floats, Indices, best_in_groups, expand_groups

_DECAYS = 0.9, 0.5, 0.7, 0.8, 0.95, 0.98, 1.0  # the first wins a draw
_POPULAR_WEIGHTS = 0.01, 0.3, 1.0
_FITTED_USERS = 2000
_HELD_OUT_SHARE = 0.15


@dataclass(frozen=True)
class Frequent(Valued):
    """Each time that the user took an item counts `decay` for every basket since. The item's
    popularity adds up to `popular_weight`.
    """

    counts: Floats
    """[items]: their popularity."""
    decay: float = _DECAYS[0]
    popular_weight: float = _POPULAR_WEIGHTS[1]

    @classmethod
    def fit(cls, counts: Floats, query: Query, k: int) -> "Frequent":
        """The settings whose lists of `k` best foresee the last part of these users' pasts."""
        if query.exclude_seen:
            return cls(counts)
        histories, rows = query.histories, np.arange(0, len(query), len(query) // _FITTED_USERS + 1)
        users, ends = histories.known_users(query.users[rows]), query.ends[rows]
        users, ends = (x[ends > histories.starts[users]] for x in (users, ends))
        starts = histories.starts[users]
        rows, steps = expand_groups(ends - starts)
        events = starts[rows] + steps
        # By time, so that the cut falls into a pause, as a nightly job's does.
        times = histories.times.take(events).floats() if histories.times else events
        first, last = times[steps == 0], times[events == ends[rows] - 1]
        is_later = times >= (last - _HELD_OUT_SHARE * (last - first))[rows]
        cuts = ends - np.bincount(rows[is_later], minlength=len(ends))
        wanted = Pairs(rows, histories.events[events]).where(is_later).distinct()
        own = _OwnItems.of(Query(histories, users, cuts))

        def ndcg(source: Frequent) -> float:
            lists = own.pairs.where(best_in_groups(own.pairs.rows, source._values(own), k))
            return float(judge_lists(lists, wanted, k)["ndcg"].sum())

        return max((cls(counts, *each) for each in product(_DECAYS, _POPULAR_WEIGHTS)), key=ndcg)

    def values(self, query: Query) -> tuple[Pairs, np.ndarray]:
        own = _OwnItems.of(query)
        return own.pairs, self._values(own)

    def _values(self, own: "_OwnItems") -> Floats:
        items = own.pairs.items
        popularity = self.counts.take(items, mode="clip") * (items < len(self.counts))
        values = np.bincount(own.pair_of_event, self.decay**own.ages, len(items))
        values = values + self.popular_weight * popularity / max(self.counts.max(), 1)
        return values.astype(np.float32)


@dataclass(frozen=True)
class _OwnItems:
    """The distinct items of each row, and the events that they come from."""

    pairs: Pairs
    pair_of_event: Indices
    ages: Indices

    @classmethod
    def of(cls, query: Query) -> "_OwnItems":
        rows, ages, events = query.latest_baskets(0 if query.exclude_seen else MAX_OWN_EVENTS)
        size = query.histories.items.size
        keys, places = np.unique(rows * size + query.histories.events[events], return_inverse=True)
        return cls(Pairs(*np.divmod(keys, size)), places, ages)
