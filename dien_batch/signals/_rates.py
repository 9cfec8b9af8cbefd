"""What a user tends to do: with anything, with this item, and with its author or its tags."""

from typing import NamedTuple

import numpy as np

from dien_batch.signals._facts import Facts, shared
from dien_batch.signals._items import as_of_or_latest, lifts
from dien_batch.tables import NO_AS_OF, UNKNOWN, Floats, Indices, expand_groups

_PACE_EVENTS, _PACE_PRIOR = 1000, 2
_USER_PRIOR_EVENTS, _MATCH_PRIOR_EVENTS = 4, 4


class _Pasts(NamedTuple):
    """The rows' distinct histories, and the events of their users, renumbered from 0."""

    leaders: Indices
    """[histories]: the first row of each."""
    of_rows: Indices
    """[rows]: each row's history."""
    starts: Indices
    ends: Indices
    lengths: Indices
    """[histories]: where its user's events start, where it ends, and how many the user has."""
    events: Indices
    """[events]: each one's position in the whole log."""
    event_starts: Indices
    event_lengths: Indices
    """[events]: as `starts` and `lengths`."""
    actions: np.ndarray
    """[events, actions]"""


def user_events(facts: Facts) -> Floats:
    pasts = _pasts(facts)
    return np.log1p(pasts.ends - pasts.starts, dtype=np.float32)[pasts.of_rows]


def user_pace(facts: Facts) -> Floats:
    """The user's decayed events over an average user's. Unlike a count, it does not grow with the
    age of the log, so a steady user's score stays as it is.
    """
    pasts, recipe = _pasts(facts), facts.encoders.spec.recipe
    half_life, times = recipe.half_lives[-1], facts.rows.events["time"][pasts.events]
    moments = as_of_or_latest(facts.rows[pasts.leaders])
    owners, steps = expand_groups(np.minimum(pasts.ends - pasts.starts, _PACE_EVENTS))
    ages = moments[owners] - times[pasts.ends[owners] - 1 - steps]
    own = np.bincount(owners, np.exp2(-np.nan_to_num(ages) / half_life), len(moments))
    filled = 1 - np.exp2(-(moments - recipe.start).clip(min=0) / half_life)
    usual = recipe.daily_pace * half_life / recipe.day / np.log(2) * filled
    return np.log((own + _PACE_PRIOR) / (usual + _PACE_PRIOR), dtype=np.float32)[pasts.of_rows]


def user_activity(facts: Facts) -> Floats:
    """The user's events in the day and the week before the moment, or else up to their latest."""
    pasts, histories, day = _pasts(facts), facts.histories, facts.encoders.spec.recipe.day
    spans = day, 7 * day
    counts = np.zeros((len(pasts.leaders), len(spans)), np.float32)
    warm = np.flatnonzero(pasts.ends > pasts.starts)
    rows = facts.rows[pasts.leaders[warm]]
    assert rows.as_of is not None
    times = rows.events["time"]
    moments = np.where(rows.as_of == NO_AS_OF, times[rows.ends - 1], rows.as_of)
    for column, span in enumerate(spans):
        firsts = histories.first_from(rows.users, times, moments - span)
        counts[warm, column] = (rows.ends - firsts).clip(min=0) * np.isfinite(
            moments - times[rows.ends - 1]
        )
    return np.log1p(counts)[pasts.of_rows]


def user_rates(facts: Facts) -> Floats:
    """For each action, the user's rate over all their events, against the one that training saw."""
    return _user_lifts(facts)[_pasts(facts).of_rows]


def matches(facts: Facts) -> Floats:
    """For the item, then for each of its features, from the user's events that share it: how many
    there are, how lately the last was, and each action's rate against the user's own.
    """
    pasts, encoders = _pasts(facts), facts.encoders
    usual = (_usual_rates(facts) * np.exp(_user_lifts(facts)))[pasts.of_rows]
    items = facts.histories.events[pasts.events]
    known = np.where(items < encoders.items.size, items, UNKNOWN)
    keys = [(items[:, None], facts.rows.items[:, None])]
    keys += [(codes[known], codes[facts.known_items]) for codes in encoders.item_features]

    values = np.zeros((len(facts.rows), len(keys), 2 + usual.shape[1]), np.float32)
    for number, (of_events, of_rows) in enumerate(keys):
        rows, counts, ages = _matching_events(pasts, of_events, of_rows)
        rates = lifts(counts[:, 1:], counts[:, :1], usual[rows], _MATCH_PRIOR_EVENTS)
        values[rows, number] = np.column_stack([np.log1p(counts[:, 0]), (1 + ages) ** -0.5, rates])
    return values.reshape(len(values), values.shape[1] * values.shape[2])


def _matching_events(
    pasts: _Pasts, of_events: Indices, of_rows: Indices
) -> tuple[Indices, Floats, Indices]:
    """The rows whose history has any of their values, the counts [those rows, 1 + actions] of such
    events, and the age of the latest. Both tables of values are [events or rows, slots].
    """
    size = int(max(of_events.max(initial=0), of_rows.max(initial=0))) + 1
    # One number that sorts by user, then by value, then by time.
    events, slots = np.nonzero(of_events)
    starts, lengths = pasts.event_starts[events], pasts.event_lengths[events]
    keys = starts * size + of_events[events, slots] * lengths + (events - starts)
    order = np.argsort(keys, kind="stable")  # the quicker, since the users are in order
    keys, events = keys[order], events[order]
    totals = _running_totals(np.column_stack([np.ones(len(events), bool), pasts.actions[events]]))

    rows, slots = np.nonzero(of_rows)
    past = pasts.of_rows[rows]
    lowest = pasts.starts[past] * size + of_rows[rows, slots] * pasts.lengths[past]
    above = lowest + (pasts.ends - pasts.starts)[past]
    firsts = keys.searchsorted(lowest)
    found = np.flatnonzero(np.append(keys, np.iinfo(np.int64).max)[firsts] < above)
    rows, firsts, stops = rows[found], firsts[found], keys.searchsorted(above[found])
    counts, ages = totals[stops] - totals[firsts], above[found] - 1 - keys[stops - 1]
    if of_rows.shape[1] > 1 and len(rows):
        rows, bounds = np.unique(rows, return_index=True)
        counts, ages = np.add.reduceat(counts, bounds), np.minimum.reduceat(ages, bounds)
    return rows, counts.astype(np.float32), ages


@shared
def _user_lifts(facts: Facts) -> Floats:
    """[histories, actions]"""
    pasts = _pasts(facts)
    totals, events = _running_totals(pasts.actions), (pasts.ends - pasts.starts)[:, None]
    hits = totals[pasts.ends] - totals[pasts.starts]
    return lifts(hits, events, _usual_rates(facts), _USER_PRIOR_EVENTS)


def _usual_rates(facts: Facts) -> Floats:
    return np.array([action.usual_rate for action in facts.encoders.spec.actions], np.float32)


def _running_totals(values: np.ndarray) -> np.ndarray:
    """[rows + 1, columns]: the sum of the rows before each."""
    return np.pad(values, [(1, 0), (0, 0)]).cumsum(axis=0, dtype=np.int32)


@shared
def _pasts(facts: Facts) -> _Pasts:
    """Only these users' events, so that a batch of a few users costs little in a large log."""
    rows, histories = facts.rows, facts.histories
    of_rows = rows.history_numbers() - 1
    leaders = np.flatnonzero(np.diff(of_rows, prepend=-1))
    users, user_of = np.unique(histories.known_users(rows.users[leaders]), return_inverse=True)
    lengths = histories.starts[users + 1] - histories.starts[users]
    starts = lengths.cumsum() - lengths
    owners, steps = expand_groups(lengths)
    events = histories.starts[users][owners] + steps
    actions = rows.events["actions"][events] if facts.encoders.spec.actions else None
    return _Pasts(
        leaders,
        of_rows,
        starts[user_of],
        rows.ends[leaders] - (histories.starts[users] - starts)[user_of],
        lengths[user_of],
        events,
        starts[owners],
        lengths[owners],
        np.empty((len(events), 0), bool) if actions is None else actions,
    )
