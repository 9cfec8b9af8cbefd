"""The model's inputs and outputs, declared once. Everything that feeds the model reads this."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dien_batch._config import TaskName
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices
from dien_batch.tables.encoding._rows import Rows
from dien_batch.tables.events._histories import windows
from dien_batch.tables.events._timing import Timing

USERS, STEPS, CANDIDATES = "users", "steps", "candidates"
_OF_STEPS, _OF_PAIRS = (USERS, STEPS), (USERS, CANDIDATES)
Shape = tuple[str | int, ...]
"""A named axis is dynamic."""
Arrays = dict[str, np.ndarray]
"""The arguments of one call to the model, by name."""


@dataclass(frozen=True)
class Input:
    """One input of the model: an argument of `DIEN.forward`, and an input of the graph."""

    name: str
    axes: Shape
    column: Callable[[Rows], Any]
    """Its values: one for each event if it has a `steps` axis, or else one for each row."""
    size: int | tuple[int, ...] | None = None
    """The size of the embedding table that it indexes, or of each field's table. A larger index
    is an id that the model has never seen, and becomes UNKNOWN."""
    dtype: str = "int64"
    of_windows: Callable[[np.ndarray, Rows], np.ndarray] | None = None
    """If given, it computes the input from the histories' values [users, steps] and their rows."""

    @property
    def is_of_candidates(self) -> bool:
        return CANDIDATES in self.axes

    def select(self, values: Any, grid: Any) -> Any:
        """From an array or a tensor with one entry for each row, the entries of a grid's rows."""
        return values[grid] if self.is_of_candidates else values[grid[:, 0]]

    def encode(self, rows: Rows, grid: Indices) -> np.ndarray:
        """This input for a grid of row numbers, [users, candidates]."""
        if STEPS in self.axes:
            first = grid[:, 0]
            values = windows(self.column(rows), rows.ends[first], rows.lengths[first])
            if self.of_windows:
                values = self.of_windows(values, rows[first])
        else:
            values = self.select(self.column(rows), grid)
        return values if self.size is None else np.where(values < self.size, values, UNKNOWN)

    def shape(self, users: int, steps: int, candidates: int) -> tuple[int, ...]:
        sizes = {USERS: users, STEPS: steps, CANDIDATES: candidates}
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)


def declare_inputs(
    items: int,
    profile: tuple[int, ...],
    context: tuple[int, ...],
    event: tuple[int, ...],
    timing: Timing | None,
    signals: int,
) -> list[Input]:
    """The inputs of a model, from the sizes of its catalog and of each of its fields."""
    inputs = [
        Input("history", _OF_STEPS, lambda rows: rows.events["item"], items),
        Input("lengths", (USERS,), lambda rows: rows.lengths),
        Input("candidates", _OF_PAIRS, lambda rows: rows.items, items),
        Input("profile", (USERS, len(profile)), lambda rows: rows.profile, profile),
        Input("context", (*_OF_PAIRS, len(context)), lambda rows: rows.context, context),
        Input("signals", (*_OF_PAIRS, signals), lambda rows: rows.signals, dtype="float32"),
        Input("events", (*_OF_STEPS, len(event)), lambda rows: rows.events["features"], event),
    ]
    if timing:

        def ages(times: np.ndarray, rows: Rows) -> Indices:
            assert rows.as_of is not None
            return timing.ages(times, times[np.arange(len(rows)), rows.lengths - 1], rows.as_of)

        gap_size, age_size = timing.gap_size, timing.age_size
        inputs += [
            Input("gaps", _OF_STEPS, lambda rows: rows.events["gap"], gap_size),
            Input("ages", _OF_STEPS, lambda rows: rows.events["time"], age_size, of_windows=ages),
        ]
    return [each for each in inputs if 0 not in each.axes]  # a group without fields has no input


def declare_outputs(task: TaskName, labels: int) -> dict[str, Shape]:
    """The outputs of a model, in the order in which `forward` returns them. All are float32."""
    outputs: dict[str, Shape] = {"scores": _OF_PAIRS, "attention": (*_OF_PAIRS, STEPS)}
    if task == "next_item":
        return outputs | {"lift": _OF_PAIRS, "interest": (USERS, "width")}
    return outputs | {"probabilities": (*_OF_PAIRS, labels)} if labels > 1 else outputs


def encode_inputs(inputs: Iterable[Input], rows: Rows, grid: Indices) -> Arrays:
    """One call's arguments. The rows in each line of `grid` share a user and a history."""
    return {each.name: each.encode(rows, grid) for each in inputs}


def split_inputs(inputs: Iterable[Input], arrays: Arrays, axis: str) -> tuple[Arrays, Arrays]:
    """The two halves of a call along a named axis."""
    first, second = dict(arrays), dict(arrays)
    for each in inputs:
        if axis in each.axes:
            halves = np.array_split(arrays[each.name], 2, each.axes.index(axis))
            first[each.name], second[each.name] = halves
    return first, second


def random_inputs(
    inputs: Iterable[Input], users: int, steps: int, candidates: int, rng: np.random.Generator
) -> Arrays:
    """Random arguments for a call, in which some items are unknown and all signals are 0.

    The first three users have a full, an empty and a one-step history.
    """
    arrays: Arrays = {}
    for each in inputs:
        shape = each.shape(users, steps, candidates)
        if each.dtype == "int64":
            arrays[each.name] = rng.integers(each.size or steps + 1, size=shape)
        else:
            arrays[each.name] = np.zeros(shape, each.dtype)
    arrays["lengths"][:3] = [steps, 0, 1][:users]
    arrays["history"][::2, 1::5] = arrays["candidates"][::2, 1::5] = UNKNOWN
    return arrays
