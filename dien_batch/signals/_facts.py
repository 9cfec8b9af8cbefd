"""What a signal is, and what its function can read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dien_batch.replay import CounterHistory, Reading
from dien_batch.retrieval import ItemStatistics, Query, cached
from dien_batch.tables import (
    NO_AS_OF,
    UNKNOWN,
    Encoders,
    Histories,
    Indices,
    Rows,
    distinct_indices,
)

FLAG, LIFT, LOG_SHARE = (0, 1), (-2, 2), (-10, -3)
"""The typical ranges of a yes or no, of the log of a ratio, and of the log of a share."""
Retrieved = tuple[Query, Indices]
"""The query that the rows' items were retrieved for, and [rows]: each row's place in that query."""
_HISTORIES_AT_ONCE = 4096  # it bounds the memory of their related items


@dataclass(frozen=True)
class Signal:
    """One or more columns of the model's input `signals`."""

    count: Callable[["Facts"], np.ndarray]
    """Gives [rows] or [rows, columns]. The number of columns must not depend on the rows."""
    source: Literal["history", "statistics", "counters"]
    """What it reads, which decides whether it may hold a row's answer.

    - "history" ends at the row's cut-off, so it never holds the answer.
    - "statistics" cover the whole training log, so they may. This includes next-item counters.
    - "counters" are a click model's. They count as 0 for a cut-off before their watermark.
    """
    about: Literal["user", "item", "pair", "repeat"]
    """What its value depends on.

    "repeat" is for a signal of the user's earlier events with the candidate itself. It must be 0 if
    there are none. --explain credits such signals to the reason "seen". It credits "pair" signals
    whose source is "statistics" to "covisitation".

    A click model's backtest also groups signals by this for their permutation importance.
    """
    typical_range: tuple[float, float] = (0, 5)
    """For the random inputs on which export compares ONNX with PyTorch."""
    needs_time: bool = False
    """If so, a model that does not see time goes without it."""


@dataclass(frozen=True)
class Facts:
    """Some pairs of a user and an item, and all that is known about them.

    The rows of one history should be neighbors, so that work on a history is done once.
    """

    rows: Rows
    """Each row's `users`, `items` and `as_of`. An item may be beyond the model's catalog."""
    histories: Histories
    """A row's items are `histories.events[rows.ends - rows.lengths : rows.ends]`, oldest first.
    `lengths` is at most `max_history`, and may be 0. The user's whole history begins at
    `histories.starts[histories.known_users(rows.users)]`. Here too, an item beyond the catalog has
    an index from `encoders.items.size` on. Replace it by UNKNOWN before indexing by item."""
    statistics: ItemStatistics
    """What was counted over all users: popularity, related items and decayed counters."""
    encoders: Encoders
    """`encoders.item_features[n][item]` has an item's values of one feature, with 0 for none.
    `favorites` in `_related.py` shows how to use them."""
    replayed: tuple[CounterHistory, np.ndarray] | None = None
    """In a click model's training: the counters at all times, and [rows]: the time to read them."""
    retrieved: Retrieved | None = None
    """If it is given, the signals reuse the sums over histories that retrieval has computed."""

    @cached
    def known_items(self) -> Indices:
        """[rows]: each row's item, or UNKNOWN if it is not in the catalog."""
        return np.where(self.rows.items < self.encoders.items.size, self.rows.items, UNKNOWN)

    @cached
    def as_of_or_latest(self) -> np.ndarray:
        """[rows]: the as-of time, or else that of the user's latest event, or else NO_AS_OF."""
        rows = self.rows
        assert rows.as_of is not None
        times, missing = rows.as_of.copy(), (rows.as_of == NO_AS_OF) & (rows.lengths > 0)
        times[missing] = np.fmax(rows.events["time"][rows.ends[missing] - 1], NO_AS_OF)  # for NaN
        return times

    @cached
    def counters(self) -> tuple[Reading, Indices]:
        """The decayed counters of the rows' items, and [rows]: each row's place among those.

        Only a click model reads the counters of items that are not in its catalog.
        """
        rows, counters = self.rows, self.statistics.counters
        if self.replayed:
            history, watermarks = self.replayed
            return history.read(rows.items, watermarks), np.arange(len(rows))
        ids, items = self.encoders.items, self.known_items()
        if self.encoders.spec.task == "click":
            assert rows.item_ids
            ids, items = rows.item_ids, rows.items
        assert counters
        used, places = distinct_indices(items)
        return counters.read(ids.decode(used)), places

    @cached
    def queries(self) -> list[tuple[Query, Indices, Indices, Indices]]:
        """The rows whose item is in the catalog, in parts. A part has a query with each of its
        histories once, and for each of its rows: its number, its row of the query, and its item.
        """
        rows, items = self.rows, self.known_items()
        known = (items != UNKNOWN).nonzero()[0]
        if self.retrieved and len(known):
            query, owners = self.retrieved
            return [(query, known, owners[known], items[known])]
        is_first = np.diff(rows.history_numbers()[known], prepend=-1) != 0
        first_rows, owners, parts = known[is_first], is_first.cumsum() - 1, []
        for start in range(0, len(first_rows), _HISTORIES_AT_ONCE):
            firsts = first_rows[start : start + _HISTORIES_AT_ONCE]
            query = Query(self.histories, rows.users[firsts], rows.ends[firsts])
            part = slice(*owners.searchsorted([start, start + _HISTORIES_AT_ONCE]))
            parts.append((query, known[part], owners[part] - start, items[known[part]]))
        return parts
