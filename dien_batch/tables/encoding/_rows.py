"""Encoded rows, which training and scoring both turn into the model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dien_batch.tables.columns._groups import grouping_order, starts_a_group
from dien_batch.tables.columns._vocabulary import UNKNOWN, Floats, Indices, Vocabulary


@dataclass(frozen=True)
class Rows:
    """Pairs of a user and an item, as indices. Each array has one entry for each row."""

    events: Mapping[str, np.ndarray]
    """All users' events in the order of `Histories`, as `Encoders.encode_events` gives them."""
    users: Indices
    ends: Indices
    lengths: Indices
    """With `ends`, the row's history: a window into `events`."""
    items: Indices
    profile: Indices
    """[rows, fields]"""
    context: Indices
    """[rows, fields]"""
    as_of: np.ndarray | None = None
    """For a model that sees time: each row's as-of time, or NO_AS_OF."""
    signals: Floats | None = None
    """[rows, signals], once they have been worked out for a model that takes them."""
    item_ids: Vocabulary | None = None
    """What `items` index: the model's catalog, and after it any ids that the model lacks."""

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return replace(self, **{name: x[chosen] for name, x in self.columns().items()})

    def history_numbers(self) -> Indices:
        """[rows]: a number from 1, which grows wherever the user, history or as-of time changes."""
        return starts_a_group(*self._history_keys()).cumsum()

    def paired(self, chosen: Indices, items: Indices) -> "Rows":
        """The users and histories of the `chosen` rows, each with a new item."""
        return replace(self[chosen], items=items, signals=None)

    def distinct(self, catalog_size: int) -> tuple["Rows", Indices]:
        """The rows with distinct inputs, sorted by user and history, and each row's index in them.

        Items from `catalog_size` on are all unknown to the model. Scoring equal rows only once
        makes them tie exactly, and makes scores independent of the order of the rows.
        """
        known_items = np.where(self.items < catalog_size, self.items, UNKNOWN)
        keys = _as_one_key([*self._history_keys(), known_items, *self.context.T[::-1]])
        order = grouping_order(keys)
        is_new = starts_a_group(keys[order])
        places = np.empty_like(order)
        places[order] = is_new.cumsum() - 1
        return self[order[is_new]], places

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0].columns()
        }
        return replace(parts[-1], **columns)  # a later part has the ids of the earlier ones too

    def _history_keys(self) -> list[np.ndarray]:
        if self.as_of is None or (self.as_of == self.as_of[:1]).all():
            return [self.users, self.ends]
        return [self.users, self.ends, self.as_of]

    def columns(self) -> dict[str, Any]:
        """The arrays that have an entry for each row, by name."""
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}


def _as_one_key(keys: Sequence[np.ndarray]) -> Indices:
    """One integer key that sorts the rows as all the `keys` do. No integer may be negative."""
    joined = keys[0]
    for key in keys[1:]:
        if key.dtype.kind == "f":
            key = _ranks(key)
        size = int(key.max(initial=0)) + 1
        if (int(joined.max(initial=0)) + 1) * size >= 2**63:
            joined = _ranks(joined)
        joined = joined * size + key
    return joined


def _ranks(values: np.ndarray) -> Indices:
    """Dense ranks from 0. Equal values often come in runs, so only one of each run is sorted."""
    is_new = starts_a_group(values)
    return np.unique(values[is_new], return_inverse=True)[1][is_new.cumsum() - 1]
