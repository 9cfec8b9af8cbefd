"""A small sample of a model's training events, as hashes, so that a backtest can recognize them.

A fingerprint stands for "this user, whose log begins with that event, took this item for the n-th
time". With n, a repeat purchase is another event. With the first event, n is never compared between
logs that reach back to different times.
"""

import numpy as np
import pyarrow as pa

from dien_batch.tables import (
    Histories,
    Indices,
    Vocabulary,
    hash_ids,
    positions_in_groups,
    scramble,
)

_USERS = 400
_BITS = 40  # too few to work an event back from, and enough that hardly any two are equal by chance


def event_fingerprints(histories: Histories) -> list[int]:
    """Of some users' latest events, which are the ones that a test would hold out.

    Runs and bundles store these, so the hash must stay as it is.
    """
    users = np.flatnonzero(np.diff(histories.starts) > 1)
    users = users[np.argsort(lottery(histories.users.decode(users)), kind="stable")[:_USERS]]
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
    order = np.argsort(pairs)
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


def lottery(ids: pa.Array) -> np.ndarray:
    """A number from 0 to 1 for each id, so that training and backtests sample the same users."""
    return scramble(hash_ids(ids)) / 2.0**64
