"""Signals of a user's habits: in general, with this item, and with its author or its tags."""

from typing import NamedTuple

import numpy as np

from dien_batch.retrieval import cached
from dien_batch.signals._facts import Facts
from dien_batch.signals._items import lifts
from dien_batch.tables import NO_AS_OF, UNKNOWN, Floats, Indices, expand_groups, group_starts

_PRIOR_EVENTS = 4  # it pulls a rate from few events toward its base rate


class _Pasts(NamedTuple):
    """The rows' distinct histories, and all events of their users, numbered from 0.

    It leaves the other users' events out, so that a few rows cost little in a large log.
    """

    history_of_row: Indices
    """[rows]"""
    first_rows: Indices
    starts: Indices
    lengths: Indices
    user_lengths: Indices
    """[histories]: each one's first row, its first event, its events, and all its user's events."""
    positions: Indices
    event_starts: Indices
    event_lengths: Indices
    """[events]: each one's position in the whole log, and its user's start and number of events."""
    actions: np.ndarray
    """[events, actions]"""


def history_length(facts: Facts) -> Floats:
    """The number of events that the network reads."""
    return np.log1p(facts.rows.lengths, dtype=np.float32)


def user_pace(facts: Facts) -> Floats:
    """The log of the user's decayed count of events over an average user's.

    Unlike a count, it does not grow with the age of the log, so a steady user's score stays put.
    """
    pasts, recipe = _pasts(facts), facts.encoders.spec.recipe
    half_life, as_of = recipe.half_lives[-1], facts.as_of_or_latest()[pasts.first_rows]
    owners, steps_back = expand_groups(np.minimum(pasts.lengths, 1000))
    events = facts.rows.ends[pasts.first_rows][owners] - 1 - steps_back
    ages = np.nan_to_num(as_of[owners] - facts.rows.events["time"][events])
    own = np.bincount(owners, np.exp2(-ages / half_life), len(as_of))
    # At a steady pace, a decayed count approaches its limit as the log grows older.
    limit = recipe.daily_pace * half_life / recipe.day / np.log(2)
    average = limit * (1 - np.exp2(-(as_of - recipe.start).clip(min=0) / half_life))
    return np.log((own + 2) / (average + 2), dtype=np.float32)[pasts.history_of_row]


def user_activity(facts: Facts) -> Floats:
    """[rows, 2]: the user's events in the day and the week before the as-of time.

    Without an as-of time they are counted up to the latest event, and without times they are 0.
    """
    pasts, rows, day = _pasts(facts), facts.rows, facts.encoders.spec.recipe.day
    as_of = facts.as_of_or_latest()[pasts.first_rows]
    users, ends = rows.users[pasts.first_rows], rows.ends[pasts.first_rows]
    times, counts = rows.events["time"], np.zeros((len(as_of), 2), np.float32)
    timed = (pasts.lengths > 0) & (as_of != NO_AS_OF)
    timed[timed] = np.isfinite(times[ends[timed] - 1])
    for column, span in enumerate([day, 7 * day]):
        firsts = facts.histories.first_from(users[timed], times, as_of[timed] - span)
        counts[timed, column] = (ends[timed] - firsts).clip(min=0)
    return np.log1p(counts)[pasts.history_of_row]


def user_rates(facts: Facts) -> Floats:
    """[rows, actions]: the user's rate of each action, against the rate that training saw."""
    return _user_lifts(facts)[_pasts(facts).history_of_row]


def matches(facts: Facts) -> Floats:
    """[rows, (1 + item features) * (2 + actions)]: the user's events that match the item.

    An event matches by the item's id, and then by each feature. For each of those, the columns are
    the number of matches, how recent the latest is, and each action's rate against the user's own.
    """
    pasts, encoders = _pasts(facts), facts.encoders
    own_rates = (_training_rates(facts) * np.exp(_user_lifts(facts)))[pasts.history_of_row]
    items = facts.histories.events[pasts.positions]
    known = np.where(items < encoders.items.size, items, UNKNOWN)
    keys = [(items[:, None], facts.rows.items[:, None])]
    keys += [(codes[known], codes[facts.known_items()]) for codes in encoders.item_features]

    values = np.zeros((len(facts.rows), len(keys), 2 + own_rates.shape[1]), np.float32)
    for number, (event_values, row_values) in enumerate(keys):
        rows, counts, ages = _matching_events(pasts, event_values, row_values)
        rates = lifts(counts[:, 1:], counts[:, :1], own_rates[rows], _PRIOR_EVENTS)
        values[rows, number] = np.column_stack([np.log1p(counts[:, 0]), (1 + ages) ** -0.5, rates])
    return values.reshape(len(values), values.shape[1] * values.shape[2])


def _matching_events(
    pasts: _Pasts, event_values: Indices, row_values: Indices
) -> tuple[Indices, Floats, Indices]:
    """Find the events of each row's history that share a value with the row.

    Args:
        event_values: [events, slots], padded with UNKNOWN.
        row_values: [rows, slots], likewise.

    Returns:
        The rows that have a match; their counts of matches [those rows, 1 + actions]; and how many
        events follow their latest match.
    """
    size = int(max(event_values.max(initial=0), row_values.max(initial=0))) + 1
    # The keys sort by user, then by value, then by time. So a row's matches are one range of them.
    events, slots = np.nonzero(event_values)
    starts, lengths = pasts.event_starts[events], pasts.event_lengths[events]
    keys = starts * size + event_values[events, slots] * lengths + (events - starts)
    order = np.argsort(keys, kind="stable")  # the faster sort, since the users are in order
    keys, events = keys[order], events[order]
    totals = _running_totals(np.column_stack([np.ones(len(events), bool), pasts.actions[events]]))

    rows, slots = np.nonzero(row_values)
    history = pasts.history_of_row[rows]
    low = pasts.starts[history] * size + row_values[rows, slots] * pasts.user_lengths[history]
    high, firsts = low + pasts.lengths[history], keys.searchsorted(low)
    found = np.flatnonzero(np.append(keys, np.iinfo(np.int64).max)[firsts] < high)
    rows, firsts, stops = rows[found], firsts[found], keys.searchsorted(high[found])
    counts, ages = totals[stops] - totals[firsts], high[found] - 1 - keys[stops - 1]
    if row_values.shape[1] > 1 and len(rows):  # join the slots of each row
        bounds = group_starts(rows)
        counts, ages = np.add.reduceat(counts, bounds), np.minimum.reduceat(ages, bounds)
        rows = rows[bounds]
    return rows, counts.astype(np.float32), ages


@cached
def _user_lifts(facts: Facts) -> Floats:
    """[histories, actions]"""
    pasts = _pasts(facts)
    totals = _running_totals(pasts.actions)
    hits = totals[pasts.starts + pasts.lengths] - totals[pasts.starts]
    return lifts(hits, pasts.lengths[:, None], _training_rates(facts), _PRIOR_EVENTS)


def _training_rates(facts: Facts) -> Floats:
    """[actions]"""
    return np.array([action.usual_rate for action in facts.encoders.spec.actions], np.float32)


def _running_totals(values: np.ndarray) -> np.ndarray:
    """[rows + 1, columns]: the sum of the rows before each."""
    totals = np.zeros((len(values) + 1, values.shape[1]), np.int32)
    values.cumsum(axis=0, dtype=np.int32, out=totals[1:])
    return totals


@cached
def _pasts(facts: Facts) -> _Pasts:
    rows, histories = facts.rows, facts.histories
    history_of_row = rows.history_numbers() - 1
    first_rows = group_starts(history_of_row)
    users, user_of = np.unique(histories.known_users(rows.users[first_rows]), return_inverse=True)
    log_starts = histories.starts[users]
    lengths = histories.starts[users + 1] - log_starts
    starts, (owners, steps) = lengths.cumsum() - lengths, expand_groups(lengths)
    positions = log_starts[owners] + steps
    has_actions = bool(facts.encoders.spec.actions)
    return _Pasts(
        history_of_row,
        first_rows,
        starts=starts[user_of],
        lengths=rows.ends[first_rows] - log_starts[user_of],
        user_lengths=lengths[user_of],
        positions=positions,
        event_starts=starts[owners],
        event_lengths=lengths[owners],
        actions=rows.events["actions"][positions]
        if has_actions
        else np.empty((len(steps), 0), bool),
    )
