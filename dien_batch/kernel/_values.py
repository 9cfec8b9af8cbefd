"""The values of a kernel that is being written. Arithmetic on them emits LLVM instructions."""

from dataclasses import dataclass, replace
from functools import cache

from llvmlite import ir

FLOAT, INTEGER, POINTER = ir.FloatType(), ir.IntType(64), ir.PointerType()
_FUSED = ("contract",)  # a * b + c may be one instruction; nothing is reordered


@dataclass(frozen=True)
class Index:
    """An integer that is known only when the kernel runs."""

    code: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: "Count") -> "Index":
        return Index(self.code, self.code.add(self.value, integer(other)))

    def __sub__(self, other: "Count") -> "Index":
        return Index(self.code, self.code.sub(self.value, integer(other)))

    def __mul__(self, other: "Count") -> "Index":
        return Index(self.code, self.code.mul(self.value, integer(other)))

    def __mod__(self, other: int) -> "Index":
        return Index(self.code, self.code.urem(self.value, integer(other)))

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, other: "Count") -> "Index":
        is_less = self.code.icmp_signed("<", self.value, integer(other))
        return Index(self.code, self.code.select(is_less, self.value, integer(other)))


Count = Index | int


def integer(count: Count) -> ir.Value:
    return count.value if isinstance(count, Index) else INTEGER(count)


@cache
def splat(kind: ir.VectorType, number: float) -> ir.Value:
    """The number in every lane. Cached, since llvmlite is slow to build and print a constant."""
    return kind(float(number))


@dataclass(frozen=True)
class Lanes:
    """A SIMD vector: one float for each user of a block."""

    code: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: "Lanes | float") -> "Lanes":
        return self._like(self.code.fadd(self.value, self._operand(other), flags=_FUSED))

    def __sub__(self, other: "Lanes | float") -> "Lanes":
        return self._like(self.code.fsub(self.value, self._operand(other), flags=_FUSED))

    def __rsub__(self, other: float) -> "Lanes":
        return self._like(self._operand(other)) - self

    def __mul__(self, other: "Lanes | float") -> "Lanes":
        return self._like(self.code.fmul(self.value, self._operand(other), flags=_FUSED))

    def __truediv__(self, other: "Lanes | float") -> "Lanes":
        return self._like(self.code.fdiv(self.value, self._operand(other)))

    __radd__, __rmul__ = __add__, __mul__

    def at_least(self, other: "Lanes | float") -> "Lanes":
        return self._other_if("<", self._operand(other))

    def at_most(self, other: "Lanes | float") -> "Lanes":
        return self._other_if(">", self._operand(other))

    def as_exponent(self) -> "Lanes":
        """2^(n - 127), where n is in this float's lowest bits, by shifting n into the exponent."""
        bits = ir.VectorType(ir.IntType(32), self.value.type.count)
        shifted = self.code.shl(self.code.bitcast(self.value, bits), bits(23))
        return self._like(self.code.bitcast(shifted, self.value.type))

    def _other_if(self, comparison: str, other: ir.Value) -> "Lanes":
        """`other` where the comparison holds. A NaN is kept, so the engine's check sees it."""
        holds = self.code.fcmp_ordered(comparison, self.value, other)
        return self._like(self.code.select(holds, other, self.value))

    def _like(self, value: ir.Value) -> "Lanes":
        return Lanes(self.code, value)

    def _operand(self, other: "Lanes | float") -> ir.Value:
        return other.value if isinstance(other, Lanes) else splat(self.value.type, other)


@dataclass(frozen=True)
class Pointer:
    """The address of a float. Adding n to it moves on by n floats."""

    code: ir.IRBuilder
    address: ir.Value

    def __add__(self, offset: Count) -> "Pointer":
        return Pointer(
            self.code, self.code.gep(self.address, [integer(offset)], source_etype=FLOAT)
        )

    def load(self, kind: ir.Type = FLOAT) -> ir.Value:
        return self.code.load(self.address, align=4, typ=kind)

    def store(self, value: ir.Value) -> None:
        self.code.store(value, self.address, align=4)


@dataclass(frozen=True)
class Vector:
    """A vector of the equations, such as h, for each user of a block: [size] `Lanes` in memory."""

    memory: Pointer
    size: Count
    kind: ir.VectorType

    def __getitem__(self, unit: Count) -> Lanes:
        return Lanes(self.memory.code, (self.memory + unit * self.kind.count).load(self.kind))

    def __setitem__(self, unit: Count, lanes: Lanes | float) -> None:
        value = lanes.value if isinstance(lanes, Lanes) else splat(self.kind, lanes)
        (self.memory + unit * self.kind.count).store(value)

    def part(self, number: Count, size: int) -> "Vector":
        """The slice [number * size, (number + 1) * size), such as one gate's or one step's."""
        return replace(self, memory=self.memory + number * size * self.kind.count, size=size)


@dataclass(frozen=True)
class Series:
    """A `Vector` for each step of a history."""

    units: Vector
    size: int

    def __getitem__(self, step: Count) -> Vector:
        return self.units.part(step, self.size)


@dataclass(frozen=True)
class Constants:
    """Weights in memory. All users share them, so reading one broadcasts it to every lane."""

    memory: Pointer
    kind: ir.VectorType

    def __add__(self, offset: Count) -> "Constants":
        return Constants(self.memory + offset, self.kind)

    def __getitem__(self, number: Count) -> Lanes:
        code, value = self.memory.code, (self.memory + number).load()
        first = code.insert_element(self.kind(ir.Undefined), value, ir.IntType(32)(0))
        from_first = ir.VectorType(ir.IntType(32), self.kind.count)(None)
        return Lanes(code, code.shuffle_vector(first, first, from_first))
