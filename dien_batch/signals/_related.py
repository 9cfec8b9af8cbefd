"""How popular an item is, and how well it goes with a user's latest ones."""

import numpy as np
from scipy import sparse

from dien_batch.retrieval import (
    COOCCURRENCE,
    COVISITATION,
    TASTE,
    TRANSITIONS,
    ItemStatistics,
    Query,
    Weighting,
    favorite_values,
    related_items,
    weighted_history,
)
from dien_batch.signals._facts import Facts, shared
from dien_batch.tables import UNKNOWN, Floats, Histories, Indices, Rows

_HISTORIES_AT_ONCE = 4096
_TASTE_SCALE = 30
_LEAST_SHARE = 0.001
_PAIR_SCALE = 100  # typical values are below 1, where log(1 + x) would be linear


def popularity(facts: Facts) -> Floats:
    return facts.statistics.log_shares[facts.known_items, 0]


def recent_popularity(facts: Facts) -> Floats:
    return facts.statistics.log_shares[facts.known_items, 1]


def covisitation(facts: Facts) -> Floats:
    return np.log1p(_PAIR_SCALE * _look_up(facts, facts.statistics.covisitation, COVISITATION))


def taste(facts: Facts) -> Floats:
    """Against the user's best item, since a heavy buyer has large sums for all."""
    assert facts.statistics.tastes is not None
    values = np.zeros(len(facts.rows), np.float32)
    for rows, query, owners in _by_history(facts):
        related = related_items(query, facts.statistics.tastes, TASTE)
        best = np.zeros(len(query), np.float32)
        np.maximum.at(best, related.indices, related.data)
        values[rows] = related[owners, facts.known_items[rows]] / np.where(best, best, 1)[owners]
    return np.log1p(_TASTE_SCALE * values)


def cooccurrence(facts: Facts) -> Floats:
    """How much the users of this user's items have turned to the item lately, and the log of its
    share of that over its share for all users.
    """
    pairs, values = facts.statistics.cooccurrence, np.zeros((len(facts.rows), 2), np.float32)
    assert pairs is not None
    usual = pairs.sum(axis=0) / (pairs.sum() or 1)
    for rows, query, owners in _by_history(facts):
        related, items = related_items(query, pairs, COOCCURRENCE), facts.known_items[rows]
        own, totals = related[owners, items], related.sum(axis=1)[owners]
        lifts = (own / np.where(totals, totals, 1) + _LEAST_SHARE) / (usual[items] + _LEAST_SHARE)
        values[rows] = np.column_stack([np.log1p(own / _LEAST_SHARE), np.log(lifts) * (totals > 0)])
    return values


def favorites(facts: Facts) -> Floats:
    """For each item feature, the share of the user's events that have the item's values."""
    features = facts.encoders.item_features
    shares = np.zeros((len(facts.rows), len(features)), np.float32)
    for rows, query, owners in _by_history(facts):
        for column, codes in enumerate(features):
            by_value = favorite_values(query, codes, codes.max() + 1)
            shares[rows, column] = sum(
                by_value[owners, x] for x in codes[facts.known_items[rows]].T
            )
    return np.log1p(_PAIR_SCALE * shares)


def repeat_lift(facts: Facts) -> Floats:
    assert facts.statistics.repeat_lifts is not None
    return facts.statistics.repeat_lifts[facts.known_items]


def transition(facts: Facts) -> Floats:
    return np.log1p(_PAIR_SCALE * _look_up(facts, facts.statistics.transitions, TRANSITIONS))


def covisitation_by_event(
    rows: Rows, histories: Histories, statistics: ItemStatistics
) -> tuple[Indices, Indices, Floats]:
    """The terms of each row's co-visitation and transition: their row, their event's position,
    and their value. A row that has none gets those of other pairs. The rows' items must be known.
    """

    def terms(chosen: Indices, pairs: sparse.csr_array, weighting: Weighting) -> list[np.ndarray]:
        query = Query(histories, rows.users[chosen], rows.ends[chosen])
        row, events, shares = weighted_history(query, weighting)
        row, sources = chosen[row], histories.events[events]
        sources = np.where(sources < pairs.shape[0], sources, UNKNOWN)
        values = shares * pairs[sources, rows.items[row]] if len(row) else shares
        return [x[values > 0] for x in (row, events, values)]

    every = np.arange(len(rows))
    found = [
        terms(every, statistics.covisitation, COVISITATION),
        terms(every, statistics.transitions, TRANSITIONS),
    ]
    for pairs, weighting in [(statistics.tastes, TASTE), (statistics.cooccurrence, COOCCURRENCE)]:
        if pairs is not None:
            others = np.setdiff1d(every, np.concatenate([row for row, _, _ in found]))
            found.append(terms(others, pairs, weighting))
    row, positions, values = map(np.concatenate, zip(*found, strict=True))
    return row, positions, values


def _look_up(facts: Facts, pairs: sparse.csr_array, weighting: Weighting) -> Floats:
    """[rows]: each row's entry of `related_items`."""
    values = np.zeros(len(facts.rows), np.float32)
    for rows, query, owners in _by_history(facts):
        values[rows] = related_items(query, pairs, weighting)[owners, facts.known_items[rows]]
    return values


@shared
def _by_history(facts: Facts) -> list[tuple[Indices, Query, Indices]]:
    """The rows with a known item, in parts: their numbers, their distinct histories, and each row's
    place among those. So what depends on a history alone is worked out once.
    """
    rows, wanted, parts = facts.rows, np.flatnonzero(facts.known_items != UNKNOWN), []
    if facts.retrieved and len(wanted):
        query, owners = facts.retrieved
        return [(wanted, query, owners[wanted])]
    is_first = np.diff(rows.history_numbers()[wanted], prepend=-1) != 0
    firsts, owners = np.flatnonzero(is_first), is_first.cumsum() - 1
    for start in range(0, len(firsts), _HISTORIES_AT_ONCE):
        leaders = wanted[firsts[start : start + _HISTORIES_AT_ONCE]]
        part = slice(*np.searchsorted(owners, [start, start + _HISTORIES_AT_ONCE]))
        query = Query(facts.histories, rows.users[leaders], rows.ends[leaders])
        parts.append((wanted[part], query, owners[part] - start))
    return parts
