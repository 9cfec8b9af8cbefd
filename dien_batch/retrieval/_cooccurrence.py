"""Which items the readers of each item have turned to lately. A refresh counts this anew.

It is how a user's older items lead to those that are only hours old. The weight from item i to item
j sums, over the users who had i, their decayed events with j. A user with many items counts less
for each, and so does an item with many users.
"""

import numpy as np
from scipy import sparse

from dien_batch._config import Recipe
from dien_batch.replay import Log
from dien_batch.retrieval._groups import strongest_pairs
from dien_batch.tables import Vocabulary, expand_groups, hash_ids, parts, scramble, tally

_HALF_LIVES_COUNTED = 4
_LEAST_DAYS = 7  # of earlier items
_MOST_EVENTS = 50  # of each user, the latest
_MOST_PRODUCTS = 2_000_000  # a sample of the users bounds the cost of one cut-off
_SMOOTHING = 5
_NEIGHBORS = 100


def cooccurrence_reach(recipe: Recipe) -> float:
    """How far back the events go that it is counted from."""
    if recipe.pair_half_life is None:
        return 0
    return max(_HALF_LIVES_COUNTED * recipe.pair_half_life, _LEAST_DAYS * recipe.day)


def count_cooccurrence(log: Log, as_of: float, catalog: Vocabulary) -> sparse.csr_array:
    """[items, items] of the catalog. Only the users who were active lately are read."""
    histories, half_life = log.histories, log.recipe.pair_half_life
    assert half_life
    window = _HALF_LIVES_COUNTED * half_life
    active = (
        histories.owners[x] for x in parts(log.events.between(as_of - window, as_of).positions)
    )
    users = np.flatnonzero(tally(active, histories.users.size))
    users = users[np.argsort(scramble(hash_ids(histories.users.decode(users))), kind="stable")]
    users = users[: _MOST_PRODUCTS // _MOST_EVENTS]

    ends = histories.first_from(users, log.times, np.array(as_of))
    rows, back = expand_groups(np.minimum(ends - histories.starts[users], _MOST_EVENTS))
    events = ends[rows] - 1 - back
    ages = as_of - log.known_at(log.times[events])
    kept = log.counted[events] & (ages >= 0) & (ages < cooccurrence_reach(log.recipe))
    products = np.bincount(rows, kept) * np.bincount(rows, kept & (ages < window))
    kept &= products.cumsum()[rows] <= _MOST_PRODUCTS
    rows, ages, (used, items) = (
        rows[kept],
        ages[kept],
        np.unique(histories.events[events[kept]], return_inverse=True),
    )

    def by_user(weights: np.ndarray) -> sparse.csr_array:
        matrix = sparse.csr_array((weights, (rows, items)), (len(users), len(used)), np.float32)
        matrix.eliminate_zeros()
        return matrix

    had, lately = by_user(np.ones(len(rows))), by_user(np.exp2(-ages / half_life) * (ages < window))
    scale = 1 / (had.sum(axis=0) + _SMOOTHING)
    pairs = (had / (had.sum(axis=1) + _SMOOTHING)[:, None]).T.tocsr() @ lately
    best = strongest_pairs(pairs, 0, lambda own, _, sums: sums * scale[own], _NEIGHBORS).tocoo()
    places = catalog.encode(histories.items.decode(used)).astype(np.int32)
    sources, targets = places[best.row], places[best.col]
    known = (sources > 0) & (targets > 0)
    entries = best.data[known], (sources[known], targets[known])
    return sparse.csr_array(entries, shape=(catalog.size, catalog.size))
