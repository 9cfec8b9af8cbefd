"""A hashed sample of training's events, which tells whether a later log is of the same kind.

A later log that reaches back into training's period should have the same events there. If it has
many more, it is another kind of log: impressions in place of clicks, say, or views in place of
purchases. This test does not depend on column names, on the set of users, or on recent traffic.
"""

import numpy as np
import pyarrow as pa

from dien_batch.tables.columns._groups import expand_groups, is_in_sorted
from dien_batch.tables.columns._ids import hash_ids, mix_hashes, scramble
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Mask, Vocabulary
from dien_batch.tables.events._histories import Histories
from dien_batch.tables.events._timing import Timing

_USERS, _EVENTS_EACH = 500, 16
_LATEST_USERS = 20 * _USERS  # so that a later log is searched in a twentieth of its users at most
_BITS = 40  # too few to recover an event from its hash, and enough to make collisions rare


def sample_events(histories: Histories, timing: Timing | None) -> Indices:
    """The largest hash among the sampled users, and then the hashes of their latest events."""
    users = np.flatnonzero(np.diff(histories.starts) > 1)
    if not (timing and histories.times and len(users)):
        return np.empty(0, np.int64)
    # A later log may keep only the last days, so sample the users with two recent events.
    times = timing.read(histories.times.take(histories.starts[users + 1] - 2))
    users = users[np.argsort(-times, kind="stable")[:_LATEST_USERS]]
    hashes = _user_hashes(histories.users.decode(users))
    chosen = np.argsort(hashes, kind="stable")[:_USERS]
    ends = histories.starts[users[chosen] + 1]
    rows, steps = expand_groups(np.minimum(ends - histories.starts[users[chosen]], _EVENTS_EACH))
    events = _event_hashes(histories, timing, hashes[chosen][rows], ends[rows] - 1 - steps)
    return np.append(hashes[chosen].max(), np.unique(events))


def may_be_sampled(sample: Indices, users: pa.Array) -> Mask:
    """Whether `compare_events` would look at each of these users, given as canonical ids."""
    return _user_hashes(users) <= (sample[0] if len(sample) else -1)


def compare_events(
    sample: Indices, histories: Histories, timing: Timing | None, catalog: Vocabulary
) -> tuple[int, int, int]:
    """Compares each user's events, from the first one that is in the sample to the last.

    Returns:
        The number of users compared, of their events, and of those events that the sample lacks.
        Items outside the catalog do not count, since rare ones are often dropped before training.
    """
    if not (len(sample) and timing and histories.times):
        return 0, 0, 0
    hashes = _user_hashes(histories.users.ids)
    users = np.flatnonzero(hashes <= sample[0]) + 1
    rows, steps = expand_groups(np.diff(histories.starts)[users])
    events = histories.starts[users[rows]] + steps
    event_hashes = _event_hashes(histories, timing, hashes[users[rows] - 1], events)
    is_known = is_in_sorted(event_hashes, sample[1:])

    first, last = np.full(len(users), len(rows)), np.full(len(users), -1)
    np.minimum.at(first, rows[is_known], steps[is_known])
    np.maximum.at(last, rows[is_known], steps[is_known])
    is_inside = (first[rows] < steps) & (steps <= last[rows])
    others = histories.items.decode(histories.events[events[is_inside & ~is_known]])
    extra = int(np.count_nonzero(catalog.encode(others) != UNKNOWN))
    return int(np.sum(first < last)), int(np.sum(is_inside & is_known)) + extra, extra


def _user_hashes(ids: pa.Array) -> Indices:
    return _shortened(scramble(~hash_ids(ids)))


def _event_hashes(histories: Histories, timing: Timing, users: Indices, events: Indices) -> Indices:
    """Hashes the `events` at these positions with their `users`' hashes. Models store these."""
    assert histories.times
    times = np.floor(timing.read(histories.times.take(events))).astype(np.float64)
    items = hash_ids(histories.items.decode(histories.events[events]))
    return _shortened(mix_hashes(mix_hashes(users.astype(np.uint64), items), times.view(np.uint64)))


def _shortened(hashes: np.ndarray) -> Indices:
    return (hashes >> np.uint64(64 - _BITS)).astype(np.int64)
