"""Co-occurrence: which items the users of each item have interacted with lately.

It leads from a user's older items to items that are only hours old, so `refresh` counts it anew.
The weight from item i to item j sums, over the users' events with i, their decayed events with j.
Each term is divided by that user's number of events, and the sum by item i's.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dien_batch._config import Recipe
from dien_batch.replay import Log
from dien_batch.retrieval._groups import strongest_pairs
from dien_batch.retrieval._query import HistoryWeights
from dien_batch.tables import Indices, Vocabulary, expand_groups, hash_ids, parts, scramble, tally

# These two bound the cost of one count, which is quadratic in each user's events.
_MOST_EVENTS = 50  # of each user, the latest
_MOST_PRODUCTS = 2_000_000  # pairs of events, over a sample of the users


class CooccurrenceSettings(NamedTuple):
    """How recent co-occurrence is counted."""

    half_lives: int = 4
    """An event is recent for this many half-lives, after which little is left of its weight."""
    least_days: int = 7
    """The events with item i go back at least this far, to include a user's previous visits."""
    smoothing: float = 5
    """Added to both divisors, so that one pair of events is not taken as certain."""
    neighbors: int = 100
    history: HistoryWeights = HistoryWeights(baskets=30, decay=0.95)


COOCCURRENCE = CooccurrenceSettings()


def cooccurrence_reach(recipe: Recipe) -> float:
    """How far back in time the count reads events."""
    if recipe.pair_half_life is None:
        return 0
    recent = COOCCURRENCE.half_lives * recipe.pair_half_life
    return max(recent, COOCCURRENCE.least_days * recipe.day)


def count_cooccurrence(log: Log, as_of: float, catalog: Vocabulary) -> sparse.csr_array:
    """[items, items] of the catalog. Only the users with a recent event are read."""
    histories, half_life, settings = log.histories, log.recipe.pair_half_life, COOCCURRENCE
    assert half_life
    recent = settings.half_lives * half_life
    users = _active_users(log, as_of - recent, as_of)[: _MOST_PRODUCTS // _MOST_EVENTS]

    ends = histories.first_from(users, log.times, np.array(as_of))
    rows, steps_back = expand_groups(np.minimum(ends - histories.starts[users], _MOST_EVENTS))
    events = ends[rows] - 1 - steps_back
    ages = as_of - log.known_at(log.times[events])
    kept = log.counted[events] & (ages >= 0) & (ages < cooccurrence_reach(log.recipe))
    products = np.bincount(rows, kept) * np.bincount(rows, kept & (ages < recent))
    kept &= products.cumsum()[rows] <= _MOST_PRODUCTS
    rows, ages = rows[kept], ages[kept]
    used, items = np.unique(histories.events[events[kept]], return_inverse=True)

    def by_user(weights: np.ndarray) -> sparse.csr_array:
        """[users, used items]"""
        matrix = sparse.csr_array((weights, (rows, items)), (len(users), len(used)), np.float32)
        matrix.eliminate_zeros()
        return matrix

    counts = by_user(np.ones(len(rows)))
    decayed = by_user(np.exp2(-ages / half_life) * (ages < recent))
    pairs = (counts / (counts.sum(axis=1) + settings.smoothing)[:, None]).T.tocsr() @ decayed
    scale = 1 / (counts.sum(axis=0) + settings.smoothing)
    best = strongest_pairs(pairs, 0, lambda i, j, sums: sums * scale[i], settings.neighbors).tocoo()

    places = catalog.encode(histories.items.decode(used)).astype(np.int32)
    sources, targets = places[best.row], places[best.col]
    known = (sources > 0) & (targets > 0)
    entries = best.data[known], (sources[known], targets[known])
    return sparse.csr_array(entries, shape=(catalog.size, catalog.size))


def _active_users(log: Log, start: float, stop: float) -> Indices:
    """The users with an event in that time, by a hash of their ids, so any prefix is a sample."""
    histories, positions = log.histories, log.events.between(start, stop).positions
    owners = (histories.owners[part] for part in parts(positions))
    users = np.flatnonzero(tally(owners, histories.users.size))
    return users[np.argsort(scramble(hash_ids(histories.users.decode(users))), kind="stable")]
