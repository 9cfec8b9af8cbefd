"""How popular an item is, and how well it goes with a user's latest ones."""

import numpy as np
from scipy import sparse

from dien_batch.retrieval import (
    COVISITATION,
    TASTE,
    TRANSITIONS,
    ItemStatistics,
    Query,
    Weighting,
    related_items,
    weighted_history,
)
from dien_batch.signals._facts import Facts
from dien_batch.tables import UNKNOWN, Floats, Histories, Indices, Rows

_HISTORIES_AT_ONCE = 4096
_TASTE_SCALE = 30
_PAIR_SCALE = 100  # typical values are below 1, where log(1 + x) would be linear


def popularity(facts: Facts) -> Floats:
    return facts.statistics.log_shares[facts.known_items, 0]


def recent_popularity(facts: Facts) -> Floats:
    return facts.statistics.log_shares[facts.known_items, 1]


def covisitation(facts: Facts) -> Floats:
    return np.log1p(_PAIR_SCALE * _look_up(facts, facts.statistics.covisitation, COVISITATION))


def taste(facts: Facts) -> Floats:
    """Against the user's best item, since a heavy buyer has large sums for all."""
    if facts.statistics.tastes is None:
        return np.empty((len(facts.rows), 0), np.float32)
    return np.log1p(_TASTE_SCALE * _look_up(facts, facts.statistics.tastes, TASTE, relative=True))


def repeat_lift(facts: Facts) -> Floats:
    lifts = facts.statistics.repeat_lifts
    return np.zeros(len(facts.rows), np.float32) if lifts is None else lifts[facts.known_items]


def transition(facts: Facts) -> Floats:
    return np.log1p(_PAIR_SCALE * _look_up(facts, facts.statistics.transitions, TRANSITIONS))


def covisitation_by_event(
    rows: Rows, histories: Histories, statistics: ItemStatistics
) -> tuple[Indices, Indices, Floats]:
    """The terms of each row's co-visitation and transition: their row, their event's position,
    and their value. A row that has none gets those of its taste. The rows' items must be known.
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
    if statistics.tastes is not None:
        others = np.setdiff1d(every, np.concatenate([row for row, _, _ in found]))
        found.append(terms(others, statistics.tastes, TASTE))
    row, positions, values = map(np.concatenate, zip(*found, strict=True))
    return row, positions, values


def _look_up(
    facts: Facts, pairs: sparse.csr_array, weighting: Weighting, relative: bool = False
) -> Floats:
    """[rows]: each row's entry of `related_items`, which is worked out once for each history."""
    rows, items, histories = facts.rows, facts.known_items, facts.histories
    values = np.zeros(len(rows), np.float32)
    wanted = np.flatnonzero(items != UNKNOWN)
    is_first = np.diff(rows.history_numbers()[wanted], prepend=-1) != 0
    firsts, history_of = np.flatnonzero(is_first), is_first.cumsum() - 1
    for start in range(0, len(firsts), _HISTORIES_AT_ONCE):
        leaders = wanted[firsts[start : start + _HISTORIES_AT_ONCE]]
        query = Query(histories, rows.users[leaders], rows.ends[leaders])
        part = slice(*np.searchsorted(history_of, [start, start + _HISTORIES_AT_ONCE]))
        related = related_items(query, pairs, weighting)
        values[wanted[part]] = related[history_of[part] - start, items[wanted[part]]]
        if relative:
            best = related.max(axis=1).toarray().ravel()
            values[wanted[part]] /= np.where(best > 0, best, 1)[history_of[part] - start]
    return values
