"""A generated shop in which order matters: each shopper's interest drifts along a ring."""

import numpy as np
import pyarrow as pa

from dien_batch.datasets._folder import Tables

_CATEGORIES = [  # each leads to the next
    "tents", "hiking", "running", "cycling", "fitness", "cooking",
    "baking", "coffee", "books", "music", "cameras", "travel",
]  # fmt: skip
_PER_CATEGORY, _STYLES, _LONGEST_HISTORY, _NEGATIVES = 40, 4, 30, 99
# The chances that an event moves on to the next category, and that it has a random one.
_DRIFT, _NOISE = 0.25, 0.1


def drifting_interests(users: int) -> Tables:
    """Events, items, and each user's next event: alone, and as a candidate among negatives."""
    rng, categories = np.random.default_rng(0), len(_CATEGORIES)
    shape = users, _LONGEST_HISTORY + 1
    drifts = (rng.random(shape) < _DRIFT).cumsum(axis=1)
    category = (rng.integers(categories, size=(users, 1)) + drifts) % categories
    category = np.where(rng.random(shape) < _NOISE, rng.integers(categories, size=shape), category)
    # Within a category, each shopper keeps to one style, which no feature reveals.
    style = rng.integers(_STYLES, size=(users, 1))
    variant = rng.integers(_PER_CATEGORY // _STYLES, size=shape)
    chosen = category * _PER_CATEGORY + _STYLES * variant + style  # [users, steps] items

    items = categories * _PER_CATEGORY
    lengths = rng.integers(4, _LONGEST_HISTORY + 1, size=users)
    user, step = np.nonzero(np.arange(_LONGEST_HISTORY) < lengths[:, None])
    held_out = chosen[np.arange(users), lengths][:, None]
    offsets = rng.permuted(np.tile(np.arange(1, items), (users, 1)), axis=1)[:, :_NEGATIVES]
    candidates = np.hstack([held_out, (held_out + offsets) % items])  # [users, 1 + negatives]

    user_ids = pa.array(np.char.mod("user-%05d", np.arange(users)))
    item_ids = pa.array(np.char.mod("item-%04d", rng.permutation(items)))
    hours = rng.integers(1000, size=users)[user] + 24 * step
    tables = {
        "events": {
            "user_id": user_ids.take(user),
            "item_id": item_ids.take(chosen[user, step]),
            "timestamp": np.datetime64("2024-01-01", "ms") + hours.astype("timedelta64[h]"),
        },
        "items": {"item_id": item_ids, "category": np.repeat(_CATEGORIES, _PER_CATEGORY)},
        "held_out": {"user_id": user_ids, "item_id": item_ids.take(held_out[:, 0])},
        "candidates": {
            "user_id": user_ids.take(np.arange(users).repeat(candidates.shape[1])),
            "item_id": item_ids.take(candidates.ravel()),
            "label": (candidates == held_out).ravel().astype(np.int8),
        },
    }
    return {name: pa.table(columns) for name, columns in tables.items()}
