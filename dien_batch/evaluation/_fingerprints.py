"""A small sample of a model's training data, as hashes, so that a backtest can detect leaks.

An event's fingerprint hashes its user, that user's first event, its item, and how often the user
had the item before. So a repeat purchase is another event, and those counts are never compared
between logs that start at different times. Models store the hashes, so they must not change.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from dien_batch.tables import (
    Histories,
    Indices,
    Vocabulary,
    expand_groups,
    hash_ids,
    positions_in_groups,
    scramble,
)

MIN_MATCHES = 5  # fewer may be chance
_USERS = _SAMPLES = 400  # how many hashes of each kind a model stores
_BITS = 40  # too few to recover an event from, and enough that collisions are rare


def event_fingerprints(histories: Histories) -> list[int]:
    """For some users' latest events, which are the ones that a test would hold out."""
    users = _some_users(histories, _USERS)
    latest = histories.starts[users + 1] - 1
    items = histories.items.decode(histories.events[latest])
    return sorted(next_fingerprints(histories, users, items, latest).tolist())


def next_fingerprints(
    histories: Histories, users: Indices, items: pa.Array, ends: Indices
) -> np.ndarray:
    """[rows]: for the event in which each user has the item next, after a history up to `ends`.

    Every user must have an event. Equal rows stand for successive repeats of the item.
    """
    pairs = Vocabulary.encoding(items)[1] * histories.users.size + users
    order = np.argsort(pairs, kind="stable")
    repeats = histories.earlier_interactions(users, histories.items.encode(items), ends)[0]
    repeats[order] += positions_in_groups(pairs[order])
    firsts = histories.starts[users]
    times = histories.times.take(firsts).floats() if histories.times else np.zeros(len(users))
    parts = [
        hash_ids(histories.items.decode(histories.events[firsts])),
        np.floor(times).astype(np.float64).view(np.uint64),
        hash_ids(items),
        repeats.astype(np.uint64),
    ]
    hashes = hash_ids(histories.users.decode(users))
    for part in parts:
        hashes = scramble(scramble(hashes) ^ part)
    return (hashes >> np.uint64(64 - _BITS)).astype(np.int64)


def recognized_events(trained_on: Sequence[int], histories: Histories) -> Indices:
    """The positions of the events that were their users' latest in training."""
    users = _some_users(histories, 10 * _USERS)  # the log may have gained many since
    rows, steps = expand_groups(np.diff(histories.starts)[users])
    users, firsts = users[rows], histories.starts[users[rows]]
    items = histories.items.decode(histories.events[firsts + steps])
    return (firsts + steps)[np.isin(next_fingerprints(histories, users, items, firsts), trained_on)]


def sample_fingerprints(parts: Iterable[tuple[pa.Array, pa.Array, np.ndarray]]) -> list[int]:
    """The smallest hashes of some impressions, from each part's users, items and first labels."""
    smallest = [_sample_hashes(*part)[:_SAMPLES].copy() for part in parts]
    return np.unique(np.concatenate(smallest))[:_SAMPLES].tolist()


def share_trained_on(
    trained_on: Sequence[int], users: pa.Array, items: pa.Array, labels: np.ndarray
) -> float | None:
    """About what share of these impressions a model was trained on, if that can be told.

    Training stored all its hashes below some value, so only those below it can be tested.
    """
    kept = [value for value in trained_on if value >> _BITS]
    hashes = _sample_hashes(users, items, labels)
    tested = hashes[hashes <= max(kept)] if len(kept) >= _SAMPLES else hashes
    return float(np.isin(tested, kept).mean()) if kept and len(tested) >= MIN_MATCHES else None


def _sample_hashes(users: pa.Array, items: pa.Array, labels: np.ndarray) -> np.ndarray:
    """Sorted and distinct. One more bit tells them from the events' hashes, in the same list."""
    hashes = scramble(
        scramble(scramble(hash_ids(users)) ^ hash_ids(items)) ^ labels.astype(np.uint64)
    )
    return np.unique(hashes >> np.uint64(64 - _BITS)).astype(np.int64) | 1 << _BITS


def _some_users(histories: Histories, count: int) -> Indices:
    users = np.flatnonzero(np.diff(histories.starts) > 1)
    return users[hash_sample(histories.users.decode(users), count)]


def hash_sample(ids: pa.Array, count: int) -> Indices:
    """The positions of the `count` ids with the smallest hashes, so row order plays no part."""
    return np.argsort(scramble(hash_ids(ids)), kind="stable")[:count]
