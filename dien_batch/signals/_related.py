"""Signals of how well the item goes with the user's other items."""

import numpy as np
from scipy import sparse

from dien_batch.retrieval import (
    COOCCURRENCE,
    COVISITATION,
    TRANSITIONS,
    HistoryWeights,
    ItemStatistics,
    Query,
)
from dien_batch.signals._facts import Facts
from dien_batch.signals._legacy import TASTE
from dien_batch.tables import UNKNOWN, Floats, Histories, Indices, Rows

_SCALE = 100  # typical values are far below 1, where log(1 + x) would be linear
_LEAST_SHARE = 0.001  # added to both shares of a lift, so that a lift of tiny shares stays near 1


def covisitation(facts: Facts) -> Floats:
    """How often the item occurs near the user's latest items in other histories."""
    return _related(facts, facts.statistics.covisitation, COVISITATION.history)


def transition(facts: Facts) -> Floats:
    """How often the item comes right after the user's latest items in other histories."""
    return _related(facts, facts.statistics.transitions, TRANSITIONS.history)


def _related(facts: Facts, pairs: sparse.csr_array, weights: HistoryWeights) -> Floats:
    values = np.zeros(len(facts.rows), np.float32)
    for query, rows, owners, items in facts.queries():
        values[rows] = query.related_items(pairs, weights)[owners, items]
    return np.log1p(_SCALE * values)


def cooccurrence(facts: Facts) -> Floats:
    """[rows, 2]: how much the users of this user's items have interacted with the item lately; and
    the log of the item's share of that sum for this user, over its share for all users.
    """
    statistics, values = facts.statistics, np.zeros((len(facts.rows), 2), np.float32)
    for query, rows, owners, items in facts.queries():
        related = query.related_items(statistics.cooccurrence, COOCCURRENCE.history)
        own, totals = related[owners, items], related @ np.ones(related.shape[1], np.float32)
        shares = own / np.where(totals, totals, 1)[owners]
        lifts = (shares + _LEAST_SHARE) / (statistics.cooccurrence_shares[items] + _LEAST_SHARE)
        values[rows, 0] = np.log1p(own / _LEAST_SHARE)
        values[rows, 1] = np.log(lifts) * (totals > 0)[owners]
    return values


def favorites(facts: Facts) -> Floats:
    """[rows, item features]: the share of the user's events that have the item's values."""
    features = facts.encoders.item_features
    shares = np.zeros((len(facts.rows), len(features)), np.float32)
    for query, rows, owners, items in facts.queries():
        for column, codes in enumerate(features):
            values = codes[items].T  # [slots, rows]
            found = query.favorite_values(codes)[np.tile(owners, len(values)), values.ravel()]
            shares[rows, column] = sum(found.reshape(values.shape))
    return np.log1p(_SCALE * shares)


def covisitation_by_event(
    rows: Rows, histories: Histories, statistics: ItemStatistics
) -> tuple[Indices, Indices, Floats]:
    """For explanations: what each of a user's events adds to `covisitation` and `transition`.

    A row to which none adds anything gets the terms of the model's other item-item matrices. The
    rows' items must be in the catalog.

    Returns:
        [terms] each: the row, the position of the event, and the value.
    """

    def terms(chosen: Indices, pairs: sparse.csr_array, weights: HistoryWeights) -> list:
        query = Query(histories, rows.users[chosen], rows.ends[chosen])
        row, events, shares = query.weighted_history(weights)
        row, sources = chosen[row], histories.events[events]
        sources = np.where(sources < pairs.shape[0], sources, UNKNOWN)
        values = shares * pairs[sources, rows.items[row]] if len(row) else shares
        return [x[values > 0] for x in (row, events, values)]

    every = np.arange(len(rows))
    found = [
        terms(every, statistics.covisitation, COVISITATION.history),
        terms(every, statistics.transitions, TRANSITIONS.history),
    ]
    fallbacks = (statistics.tastes, TASTE), (statistics.cooccurrence, COOCCURRENCE.history)
    for pairs, weights in fallbacks:
        if pairs is not None:
            without_terms = np.setdiff1d(every, np.concatenate([row for row, _, _ in found]))
            found.append(terms(without_terms, pairs, weights))
    row, positions, values = map(np.concatenate, zip(*found, strict=True))
    return row, positions, values
