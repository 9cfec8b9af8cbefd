"""An engine runs the model over rows, in calls of whatever size and shape suit it."""

import copy
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dien_batch._errors import DienError
from dien_batch.replay import Counters
from dien_batch.retrieval import ItemStatistics, Retriever
from dien_batch.scoring.engines._ranker import ScoreEstimator
from dien_batch.signals import Retrieved, tells_unknown_items_apart, with_signals
from dien_batch.tables import (
    CANDIDATES,
    STEPS,
    UNKNOWN,
    USERS,
    Arrays,
    Encoders,
    Floats,
    Histories,
    Indices,
    Rows,
    encode_inputs,
    pack_grids,
)


class Engine(ABC):
    """A model that is ready to score. A subclass implements `compute`.

    Rows are packed into grids of [users, candidates], so that a user's history is processed once
    for all of that user's candidates. One call computes one grid, and a cell is one of its rows.
    """

    name: str
    device: str = "cpu"
    max_cells: int
    """The most users x candidates in one call."""
    max_cell_steps: int = sys.maxsize
    """The most users x candidates x history steps in one call."""
    user_cells: int = 1
    """A user counts as at least this many cells, for the memory that their history takes."""
    lanes: int = 1
    """How many users are computed side by side. A grid is best a multiple of this."""
    min_width: int = 1
    """One user's candidates may be split over several lanes, each of which repeats the work on the
    history. A lane then gets about this many candidates or more."""
    width_ratio: float = 1.2
    """Users whose candidate counts are within this ratio share a call, and are padded."""
    ranker: ScoreEstimator | None = None

    def __init__(self, encoders: Encoders, retriever: Retriever | None) -> None:
        self.encoders, self.retriever = encoders, retriever

    @abstractmethod
    def compute(self, output: str, inputs: Arrays) -> Floats:
        """One of the model's outputs, for one grid of users x candidates."""

    @property
    def counters(self) -> Counters | None:
        return self.retriever.statistics.counters if self.retriever else None

    def with_statistics(self, statistics: ItemStatistics, encoders: Encoders) -> "Engine":
        """The same network, as `refresh` would leave it. The encoders may have more cold items."""
        assert self.retriever
        engine = copy.copy(self)
        engine.encoders = encoders
        engine.retriever = self.retriever.with_statistics(statistics, encoders)
        return engine

    def distinct(self, rows: Rows) -> tuple[Rows, Indices]:
        """The rows that are distinct to this model, and each row's index among them."""
        apart = tells_unknown_items_apart(self.encoders)
        return rows.distinct(sys.maxsize if apart else self.encoders.items.size)

    def with_signals(
        self, rows: Rows, histories: Histories, retrieved: Retrieved | None = None
    ) -> Rows:
        if not self.encoders.spec.signals:
            return rows
        assert self.retriever
        return with_signals(rows, histories, self.retriever.statistics, self.encoders, retrieved)

    def rates(self, rows: Rows, histories: Histories) -> Floats:
        """[rows]: a click model's baseline, which is a logistic regression on the signals alone."""
        distinct, places = self.distinct(rows)
        *slopes, bias = self.encoders.seen.baseline
        logits = self.with_signals(distinct, histories).signals @ np.array(slopes) + bias
        return (1 / (1 + np.exp(-logits))).astype(np.float32)[places]

    def values(self, output: str, rows: Rows, histories: Histories) -> Floats:
        """[rows, ...]: an output that has a value, or a vector of fixed size, for each row."""
        distinct, places = self.distinct(rows)
        values = np.empty(0, np.float32)
        for grid, result in self.run(output, distinct, histories):
            if len(values) == 0:
                values = np.full((len(distinct), *result.shape[2:]), np.nan, np.float32)
            values[grid] = result
        if np.isnan(values).any():
            raise DienError("The model gave a score that is not a number. Export it again.")
        return values[places]

    def user_vectors(
        self, rows: Rows, histories: Histories, with_popularity: bool
    ) -> Floats | None:
        """[rows, width]: the interest vectors to search the items with, if the model has them.

        An item's vector ends in its popularity. The last element here is 1 to count that, or 0.
        """
        if self.retriever is None or self.retriever.vectors is None:
            return None
        vectors = np.full((len(rows), self.retriever.vectors.width), with_popularity, np.float32)
        no_items = rows.paired(np.arange(len(rows)), np.full(len(rows), UNKNOWN))
        unread = np.zeros((len(rows), len(self.encoders.spec.signal_columns)), np.float32)
        no_items = replace(no_items, signals=unread)
        for grid, interest in self.run("interest", no_items, histories):
            vectors[grid, :-1] = interest[:, None]
        return vectors

    def run(
        self, output: str, rows: Rows, histories: Histories
    ) -> Iterator[tuple[Indices, Floats]]:
        """Grids of row numbers, each with its output. Rows are sorted by user and history."""
        for grid, inputs in self._calls(rows, histories):
            yield grid, self.compute(output, inputs)

    def cells_of_a_call(self, steps: int) -> int:
        return min(self.max_cells, self.max_cell_steps // steps)

    def users_of_a_call(self, cells: int) -> int:
        return max(cells // self.user_cells, 1)

    def _calls(self, rows: Rows, histories: Histories) -> Iterator[tuple[Indices, Arrays]]:
        rows = self.with_signals(rows, histories)
        inputs, groups = self.encoders.inputs, rows.history_numbers()
        cells = self.cells_of_a_call(int(rows.lengths.max(initial=1)))
        grids = pack_grids(
            groups, rows.lengths, cells, self.width_ratio, self.lanes, self.min_width
        )
        for grid in grids:
            for part in np.array_split(grid, math.ceil(len(grid) / self.users_of_a_call(cells))):
                yield part, encode_inputs(inputs, rows, part)


class DryRunEngine(Engine):
    """Gives zeros, so that a launcher can try a job's tables without opening the graph."""

    name = "none"
    max_cells = 65_536

    def user_vectors(self, rows: Rows, histories: Histories, with_popularity: bool) -> None:
        return None

    def compute(self, output: str, inputs: Arrays) -> Floats:
        (users, steps), (_, candidates) = inputs["history"].shape, inputs["candidates"].shape
        sizes: dict[Any, Any] = {USERS: users, STEPS: steps, CANDIDATES: candidates}
        return np.zeros([sizes.get(x, x) for x in self.encoders.outputs[output]], np.float32)
