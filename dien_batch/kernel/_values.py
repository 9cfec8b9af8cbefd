"""Values of a kernel that is being written. Arithmetic on them writes LLVM instructions."""

from dataclasses import dataclass, replace
from functools import cache

from llvmlite import ir

FLOAT, INTEGER, POINTER = ir.FloatType(), ir.IntType(64), ir.PointerType()
_FUSED = ("contract",)  # a * b + c may be one instruction; nothing is reordered


@dataclass(frozen=True)
class Index:
    """A whole number that is known only when the kernel runs."""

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
    """The number in every lane. Cached, since llvmlite is slow to make it and to spell it out."""
    return kind(float(number))


@dataclass(frozen=True)
class Lanes:
    """One float for each of a block of users, side by side in vector registers."""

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
        """The float whose exponent is this one's lowest bits: 2^(n - 127), if they hold n."""
        bits = ir.VectorType(ir.IntType(32), self.value.type.count)
        shifted = self.code.shl(self.code.bitcast(self.value, bits), bits(23))
        return self._like(self.code.bitcast(shifted, self.value.type))

    def _other_if(self, comparison: str, other: ir.Value) -> "Lanes":
        """No comparison holds for a NaN, so it stays, and reaches the engine's check."""
        holds = self.code.fcmp_ordered(comparison, self.value, other)
        return self._like(self.code.select(holds, other, self.value))

    def _like(self, value: ir.Value) -> "Lanes":
        return Lanes(self.code, value)

    def _operand(self, other: "Lanes | float") -> ir.Value:
        return other.value if isinstance(other, Lanes) else splat(self.value.type, other)


@dataclass(frozen=True)
class Floats:
    """Floats in memory, from some address on."""

    code: ir.IRBuilder
    address: ir.Value

    def __add__(self, offset: Count) -> "Floats":
        return Floats(self.code, self.code.gep(self.address, [integer(offset)], source_etype=FLOAT))

    def load(self, kind: ir.Type = FLOAT) -> ir.Value:
        return self.code.load(self.address, align=4, typ=kind)

    def store(self, value: ir.Value) -> None:
        self.code.store(value, self.address, align=4)


@dataclass(frozen=True)
class Vector:
    """A vector of the equations, such as h, for each user of a block: [size] `Lanes` in memory."""

    memory: Floats
    size: Count
    kind: ir.VectorType

    def __getitem__(self, unit: Count) -> Lanes:
        return Lanes(self.memory.code, (self.memory + unit * self.kind.count).load(self.kind))

    def __setitem__(self, unit: Count, lanes: Lanes | float) -> None:
        value = lanes.value if isinstance(lanes, Lanes) else splat(self.kind, lanes)
        (self.memory + unit * self.kind.count).store(value)

    def part(self, number: Count, size: int) -> "Vector":
        """One of the parts of that size, such as a gate's or a step's."""
        return replace(self, memory=self.memory + number * size * self.kind.count, size=size)


@dataclass(frozen=True)
class Series:
    """A `Vector` for each step of a history."""

    units: Vector
    size: int

    def __getitem__(self, step: Count) -> Vector:
        return self.units.part(step, self.size)
