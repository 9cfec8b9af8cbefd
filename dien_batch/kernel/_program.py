"""Writing a kernel: its loops and its memory.

This works like tracing. The Python that uses a `Program` runs once, and each operation on `Lanes`
emits an instruction. A `for` over `loop` or `blocks` runs its body once, and emits a loop.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from llvmlite import ir

from dien_batch.kernel._machine import AXES, Axes, Kernel, Target
from dien_batch.kernel._values import (
    FLOAT,
    INTEGER,
    POINTER,
    Constants,
    Count,
    Index,
    Lanes,
    Pointer,
    Series,
    Vector,
    integer,
    splat,
)


class Program:
    """A kernel that is being written. Its arrays are float32, with one row for each user."""

    def __init__(
        self, target: Target, inputs: Mapping[str, Axes], outputs: Mapping[str, Axes]
    ) -> None:
        self.target, self._inputs, self._outputs = target, inputs, outputs
        self._kind = ir.VectorType(FLOAT, target.lanes)
        signature = ir.FunctionType(ir.VoidType(), [POINTER] * 3 + [INTEGER] * len(AXES))
        function = ir.Function(ir.Module(), signature, "run")
        self._code = code = ir.IRBuilder(function.append_basic_block())

        addresses, weights, scratch, *sizes = function.args
        self._sizes = {axis: Index(code, size) for axis, size in zip(AXES, sizes, strict=True)}
        self.steps, self.candidates = self._sizes["steps"], self._sizes["candidates"]
        self._arrays = {}
        for number, name in enumerate([*inputs, *outputs]):
            entry = code.gep(addresses, [INTEGER(number)], source_etype=POINTER)
            self._arrays[name] = Pointer(code, code.load(entry, typ=POINTER))
        self._weights, self._weight_arrays = Pointer(code, weights), list[np.ndarray]()
        self._scratch, self._allocated, self._allocated_per_step = Pointer(code, scratch), 0, 0

    def compile(self) -> Kernel:
        self._code.ret_void()
        weights = np.concatenate([np.empty(0), *self._weight_arrays], dtype=np.float32)
        source, scratch = str(self._code.module), (self._allocated, self._allocated_per_step)
        return Kernel(source, self.target, self._inputs, self._outputs, weights, scratch)

    def loop(self, stop: Count, stride: int = 1) -> Iterator[Index]:
        """A loop in the kernel over `range(0, stop, stride)`."""
        for index, _ in self.carrying_loop(stop, stride, []):
            yield index

    def index(self, number: int) -> Index:
        return Index(self._code, INTEGER(number))

    def blocks(self) -> Iterator[None]:
        """A loop over the users, as many at a time as there are lanes."""
        for first in self.loop(self._sizes["users"], self.target.lanes):
            self._first_user = first
            yield

    def vector(self, size: int, value: float | None = None) -> Vector:
        """Scratch memory for `size` numbers, which start as `value` if it is given."""
        vector = self._allocate(size, 0)
        if value is not None:
            for unit in self.loop(size):
                vector[unit] = value
        return vector

    def by_step(self) -> Vector:
        """Scratch memory for one number for each step."""
        return self._allocate(0, 1)

    def series(self, size: int, spare: int = 0) -> Series:
        """Scratch memory for one vector of `size` for each step, and `spare` more vectors."""
        return Series(self._allocate(spare * size, size), size)

    def read(self, name: str, row: Count = 0) -> Vector:
        """Copy in `input[user, row]` for the block's users, or `input[user]` if it has two axes."""
        size = self._inputs[name][-1]
        vector = self.vector(size) if isinstance(size, int) else self.by_step()
        for in_array, in_vector in self._element_pairs(name, row, vector):
            in_vector.store(in_array.load())
        return vector

    def write(self, name: str, row: Count, vector: Vector) -> None:
        for in_array, in_vector in self._element_pairs(name, row, vector):
            in_array.store(in_vector.load())

    def constants(self, values: np.ndarray) -> Constants:
        start = sum(stored.size for stored in self._weight_arrays)
        self._weight_arrays.append(values.ravel())
        return Constants(self._weights + start, self._kind)

    def dot(self, x: Vector, y: Vector) -> Lanes:
        total = [Lanes(self._code, splat(self._kind, 0))]
        for unit, running in self.carrying_loop(x.size, 1, total):
            running[0] += x[unit] * y[unit]
        return total[0]

    def carrying_loop(
        self, stop: Count, stride: int, carried: list[Lanes]
    ) -> Iterator[tuple[Index, list[Lanes]]]:
        """A loop with accumulators, which stay in registers.

        It yields the index and a list of the accumulators, which the body updates in place.
        `carried` has their starting values, and is changed to hold their final ones.
        """
        code, before = self._code, self._code.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        starts = [INTEGER(0), *(lanes.value for lanes in carried)]
        index, *values = variables = [code.phi(start.type) for start in starts]
        code.cbranch(code.icmp_signed("<", index, integer(stop)), body, after)

        code.position_at_end(body)
        carried[:] = running = [Lanes(code, value) for value in values]
        yield Index(code, index), running
        updates = [code.add(index, INTEGER(stride)), *(lanes.value for lanes in running)]
        for variable, start, update in zip(variables, starts, updates, strict=True):
            variable.add_incoming(start, before)
            variable.add_incoming(update, code.block)
        code.branch(test)
        code.position_at_end(after)

    def _allocate(self, units: int, units_per_step: int) -> Vector:
        memory = self._scratch + (self.steps * self._allocated_per_step + self._allocated)
        self._allocated += units * self.target.lanes
        self._allocated_per_step += units_per_step * self.target.lanes
        return Vector(memory, units or self.steps * units_per_step, self._kind)

    def _element_pairs(
        self, name: str, row: Count, vector: Vector
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """A loop over one row of the block's users: each float's address in array and vector."""
        axes: Sequence[str | int] = {**self._inputs, **self._outputs}[name]
        _, *middle, size = (self._sizes[x] if isinstance(x, str) else x for x in axes)
        rows, lanes = middle[0] if middle else 1, self.target.lanes
        for lane in self.loop((self._sizes["users"] - self._first_user).at_most(lanes)):
            source = self._arrays[name] + ((self._first_user + lane) * rows + row) * size
            for unit in self.loop(size):
                yield source + unit, vector.memory + (unit * lanes + lane)
