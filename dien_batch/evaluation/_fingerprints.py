"""A small sample of a model's training data, as hashes, so that a backtest can recognize them.

An event's fingerprint stands for "this user, whose log begins with that event, took this item for
the n-th time". With n, a repeat purchase is another event. With the first event, n is never
compared between logs that reach back to different times.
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

ENOUGH = 5
"""Fewer matches may be chance."""
_USERS = _SAMPLES = 400
_BITS = 40  # too few to work an event back from, and enough that hardly any two are equal by chance


def event_fingerprints(histories: Histories) -> list[int]:
    """Of some users' latest events, which are the ones that a test would hold out.

    Runs and bundles store these, so the hash must stay as it is.
    """
    users = _some_users(histories, _USERS)
    latest = histories.starts[users + 1] - 1
    items = histories.items.decode(histories.events[latest])
    return sorted(next_fingerprints(histories, users, items, latest).tolist())


def next_fingerprints(
    histories: Histories, users: Indices, items: pa.Array, ends: Indices
) -> np.ndarray:
    """[rows]: of each user taking an item after their events up to `ends`. Each has an event.

    Equal rows stand for taking the item again and again.
    """
    pairs = Vocabulary.encoding(items)[1] * histories.users.size + users
    order = np.argsort(pairs, kind="stable")
    times_taken = histories.sightings(users, histories.items.encode(items), ends)[0]
    times_taken[order] += positions_in_groups(pairs[order])
    firsts = histories.starts[users]
    times = histories.times.take(firsts).floats() if histories.times else np.zeros(len(users))
    parts = [
        hash_ids(histories.items.decode(histories.events[firsts])),
        np.floor(times).astype(np.float64).view(np.uint64),
        hash_ids(items),
        times_taken.astype(np.uint64),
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
    """Of some impressions, from their users, items and first labels. Stored with the events'."""
    smallest = [_sample_hashes(*part)[:_SAMPLES].copy() for part in parts]
    return np.unique(np.concatenate(smallest))[:_SAMPLES].tolist()


def share_trained_on(
    trained_on: Sequence[int], users: pa.Array, items: pa.Array, labels: np.ndarray
) -> float | None:
    """About what share of these impressions a model was trained on, if that can be told.

    Training kept its smallest hashes, so it met one that is as small only if it kept it.
    """
    kept = [value for value in trained_on if value >> _BITS]
    hashes = _sample_hashes(users, items, labels)
    tested = hashes[hashes <= max(kept)] if len(kept) >= _SAMPLES else hashes
    return float(np.isin(tested, kept).mean()) if kept and len(tested) >= ENOUGH else None


def _sample_hashes(users: pa.Array, items: pa.Array, labels: np.ndarray) -> np.ndarray:
    """Sorted and distinct. One more bit tells them from those of events."""
    hashes = scramble(
        scramble(scramble(hash_ids(users)) ^ hash_ids(items)) ^ labels.astype(np.uint64)
    )
    return np.unique(hashes >> np.uint64(64 - _BITS)).astype(np.int64) | 1 << _BITS


def _some_users(histories: Histories, count: int) -> Indices:
    users = np.flatnonzero(np.diff(histories.starts) > 1)
    return users[hash_sample(histories.users.decode(users), count)]


def hash_sample(ids: pa.Array, count: int) -> Indices:
    """The places of so many ids. Training and the backtests get the same ones, in any order."""
    return np.argsort(scramble(hash_ids(ids)), kind="stable")[:count]
