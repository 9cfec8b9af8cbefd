"""What signals are counted from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

from dien_batch.replay import CounterHistory, Reading
from dien_batch.retrieval import ItemStatistics, Query
from dien_batch.tables import UNKNOWN, Encoders, Histories, Indices, Rows, distinct_indices

_Result = TypeVar("_Result")
Retrieved = tuple[Query, Indices]
"""The query that some rows' items were retrieved for, and each row's place in it."""


@dataclass(frozen=True)
class Facts:
    """Some rows, and all that is known about them. Those of one history should be neighbors."""

    rows: Rows
    histories: Histories
    statistics: ItemStatistics
    encoders: Encoders
    replayed: tuple[CounterHistory, np.ndarray] | None = None
    """In training, the counters of every earlier time, and the watermark that each row meets."""
    retrieved: Retrieved | None = None
    """If it is given, what retrieval has looked up for its users is not looked up again."""
    memory: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def known_items(self) -> Indices:
        """[rows]: each row's item, or UNKNOWN if it is not in the catalog."""
        return np.where(self.rows.items < self.encoders.items.size, self.rows.items, UNKNOWN)

    @cached_property
    def reading(self) -> tuple[Reading, Indices]:
        """The counters of the rows' items, and each row's place among them."""
        rows, counters = self.rows, self.statistics.counters
        assert counters
        if self.replayed is None:
            assert rows.item_ids
            items, places = distinct_indices(rows.items)
            return counters.read(rows.item_ids.decode(items)), places
        history, watermarks = self.replayed
        return history.read(rows.items, watermarks), np.arange(len(rows))


def shared(work_out: Callable[[Facts], _Result]) -> Callable[[Facts], _Result]:
    """For what several signals need: it is worked out once for each set of facts."""

    @wraps(work_out)
    def remembered(facts: Facts) -> _Result:
        if work_out not in facts.memory:
            facts.memory[work_out] = work_out(facts)
        return facts.memory[work_out]

    return remembered
