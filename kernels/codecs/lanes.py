"""Scalar-looking f32 code that runs on many records at once, one in each lane of a vector.

ggml's bytes depend on the order of every sum. A lane does what ggml does for one record, operation
for operation, and no two lanes meet. So a branch becomes `where`, and nothing is fused or
reordered. Like all emitters, this code runs once, to write a kernel: a `for` emits a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from llvmlite import ir

from xlarray.kernels.formats import FLOAT32, float_bits
from xlarray.kernels.machine import HAS_ROUNDING, VECTOR_BYTES
from xlarray.kernels.primitives.vectors import (
    INT32,
    INT64,
    Builder,
    Value,
    Vector,
    call_intrinsic,
    constant_table,
    counting,
    looping,
    pointer,
    variable,
)

REGISTER_LANES = VECTOR_BYTES // FLOAT32.size
LANES = 2 * REGISTER_LANES  # two registers take turns, to hide the latency of a sum
LANE_BYTES = LANES * FLOAT32.size

SAFE = 2.0**22 - 1  # ggml's rounding is right for magnitudes below this

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(INT32, LANES)
_ROUNDER = 1.5 * 2**23  # adding this rounds to an integer, since its last place is worth 1


@dataclass(frozen=True, eq=False)
class Mask:
    builder: Builder
    value: Value

    def __and__(self, other: Mask) -> Mask:
        return Mask(self.builder, self.builder.and_(self.value, other.value))

    def __or__(self, other: Mask) -> Mask:
        return Mask(self.builder, self.builder.or_(self.value, other.value))

    def __invert__(self) -> Mask:
        return Mask(self.builder, self.builder.not_(self.value))

    def any(self) -> Value:
        bits = self.builder.bitcast(self.value, ir.IntType(LANES))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))


@dataclass(frozen=True, eq=False)
class Floats:
    """A vector of floats has one f32 in each lane. As in C, a comparison with NaN is false."""

    builder: Builder
    value: Value

    @classmethod
    def of_bits(cls, bits: Vector) -> Floats:
        return cls(bits.builder, bits.builder.bitcast(bits.value, _FLOATS))

    @classmethod
    def of_integers(cls, integers: Vector) -> Floats:
        return cls(integers.builder, integers.builder.sitofp(integers.value, _FLOATS))

    @property
    def bits(self) -> Vector:
        return Vector(self.builder, self.builder.bitcast(self.value, _INTEGERS))

    @property
    def integers(self) -> Vector:
        """Truncate to integers. Every lane must be in range."""
        return Vector(self.builder, self.builder.fptosi(self.value, _INTEGERS))

    def __add__(self, other: Number) -> Floats:
        return Floats(self.builder, self.builder.fadd(self.value, _operand(other)))

    def __sub__(self, other: Number) -> Floats:
        return Floats(self.builder, self.builder.fsub(self.value, _operand(other)))

    def __mul__(self, other: Number) -> Floats:
        return Floats(self.builder, self.builder.fmul(self.value, _operand(other)))

    def __truediv__(self, other: Number) -> Floats:
        return Floats(self.builder, self.builder.fdiv(self.value, _operand(other)))

    def __rsub__(self, other: float) -> Floats:
        return Floats(self.builder, self.builder.fsub(_operand(other), self.value))

    def __rtruediv__(self, other: float) -> Floats:
        return Floats(self.builder, self.builder.fdiv(_operand(other), self.value))

    def __neg__(self) -> Floats:
        return Floats(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> Floats:
        return self._intrinsic("fabs")

    def sqrt(self) -> Floats:
        return self._intrinsic("sqrt")

    def reciprocal(self) -> Floats:
        """Return `1 / self`, or 0 where this is 0."""
        return where(self.differs(0), 1 / self, 0)

    def __lt__(self, other: Number) -> Mask:
        return self._compare("<", other)

    def __gt__(self, other: Number) -> Mask:
        return self._compare(">", other)

    def equals(self, other: Number) -> Mask:
        return self._compare("==", other)

    def differs(self, other: Number) -> Mask:
        return Mask(self.builder, self.builder.fcmp_unordered("!=", self.value, _operand(other)))

    def at_most(self, limit: Number) -> Floats:
        """Clamp from above. A NaN becomes the limit."""
        return where(self < limit, self, limit)

    def at_least(self, limit: Number) -> Floats:
        return where(self > limit, self, limit)

    def to_code(self, codes: range) -> Floats:
        """Round to the nearest code, ties to even. Magnitudes must be below `SAFE`."""
        # The bits are clamped as integers, which leaves the multipliers free. As signed, only
        # positive numbers exceed the upper bound, and as unsigned only negative ones the lower.
        bits, lowest = self.bits.at_most(float_bits(codes[-1])), float_bits(codes[0] - 0.25)
        bound = bits.constant(lowest).value
        name = f"llvm.umin.v{LANES}i32"
        clamped = call_intrinsic(self.builder, name, _INTEGERS, bits.value, bound)
        within = Floats.of_bits(Vector(self.builder, clamped))
        return within._intrinsic("roundeven") if HAS_ROUNDING else (within + _ROUNDER) - _ROUNDER

    def any_to_code(self, codes: range) -> Floats:
        return self.nearest().at_least(codes[0]).at_most(codes[-1])

    def to_position(self, count: int) -> Vector:
        """Do what `any_to_code` does for the codes from 0 on, and return them as integers."""
        zero = 1 << (FLOAT32.mantissa_bits - 1)
        mantissa = (self + _ROUNDER).bits & (2 * zero - 1)
        return mantissa.at_least(zero).at_most(zero + count - 1) - zero

    def nearest(self) -> Floats:
        """Round to the nearest integer, ties to even. From `SAFE` on it wraps, as in ggml."""
        mantissa = (self + _ROUNDER).bits & ((1 << FLOAT32.mantissa_bits) - 1)
        return Floats.of_bits(mantissa | FLOAT32.power_of_two(FLOAT32.mantissa_bits)) - _ROUNDER

    def as_byte(self) -> Floats:
        """Wrap an integer to 0..255, as storing it in an unsigned byte would."""
        return Floats.of_integers(self.integers & 0xFF)

    def _compare(self, relation: str, other: Number) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(relation, self.value, _operand(other)))

    def _intrinsic(self, name: str) -> Floats:
        result = call_intrinsic(self.builder, f"llvm.{name}.v{LANES}f32", _FLOATS, self.value)
        return Floats(self.builder, result)


Number: TypeAlias = Floats | float


def _operand(number: Number) -> Value:
    return number.value if isinstance(number, Floats) else _FLOATS([float(number)] * LANES)


def where(mask: Mask, chosen: Number, otherwise: Number) -> Floats:
    builder = mask.builder
    return Floats(builder, builder.select(mask.value, _operand(chosen), _operand(otherwise)))


class Variable:
    """A variable holds `Floats` that can change within an emitted loop."""

    def __init__(self, builder: Builder, first: Number) -> None:
        self._builder, self._place = builder, variable(builder, _operand(first))

    @property
    def value(self) -> Floats:
        return Floats(self._builder, self._builder.load(self._place))

    @value.setter
    def value(self, new: Floats) -> None:
        self._builder.store(new.value, self._place)

    def set_where(self, mask: Mask, new: Number) -> None:
        self.value = where(mask, new, self.value)


Index: TypeAlias = int | Value


@dataclass(frozen=True)
class LaneArray:
    """Each lane has its own array in scratch memory. With `is_shared`, all read one f32 array."""

    builder: Builder
    address: Value
    length: int
    is_shared: bool = False

    def __getitem__(self, index: Index) -> Floats:
        if self.is_shared:
            one = Vector.load(self.builder, self._at(index), 32, 1)
            return Floats.of_bits(one.shuffle([0] * LANES))
        return Floats.of_bits(Vector.load(self.builder, self._at(index), 32, LANES))

    def __setitem__(self, index: Index, new: Number) -> None:
        # Unfenced, a `where` that keeps old values becomes a masked store, which AMD makes slowly.
        fenced = Floats.of_bits(Floats(self.builder, _operand(new)).bits.fenced()).value
        self.builder.store(fenced, pointer(self.builder, self._at(index), _FLOATS), align=4)

    def indices(self) -> Iterator[Value]:
        return each_index(self.builder, self.length)

    def part(self, index: Index, length: int) -> LaneArray:
        """Cut the array into parts of this length, and return the one at `index`."""
        return replace(self, address=self._at(index, length), length=length)

    def after(self, count: int) -> LaneArray:
        """Return the array without its first `count` elements."""
        return replace(self, address=self._at(count), length=self.length - count)

    def number(self, index: Value) -> Floats:
        """Return an index as a number in every lane."""
        return Floats.of_integers(Vector.repeat(self.builder, index, 32, LANES))

    def scatter(self, *pairs: tuple[LaneArray, LaneArray]) -> None:
        """For each (source, target) pair, set `target[self[i]] = source[i]` in every lane."""
        builder = self.builder
        for index in self.indices():
            arrays = (one for source, target in pairs for one in (source.part(index, 1), target))
            for place, *addresses in each_lane(self.part(index, 1), *arrays):
                row = Vector.load(builder, place, 32, 1).float_to_integer(64, signed=True)
                for origin, first in zip(addresses[::2], addresses[1::2], strict=True):
                    destination = builder.add(first, (row * LANE_BYTES).lane(0))
                    Vector.load(builder, origin, 32, 1).store(destination)

    def sum(self, term: Callable[[Value], Floats]) -> Floats:
        """Add up `term(i)` over the array's indices, in order."""
        total = self.variable(0)
        for index in self.indices():
            total.value += term(index)
        return total.value

    def variable(self, first: Number) -> Variable:
        return Variable(self.builder, first)

    def _at(self, index: Index, length: int = 1) -> Value:
        step = length * (FLOAT32.size if self.is_shared else LANE_BYTES)
        index = INT64(index) if isinstance(index, int) else index
        return self.builder.add(self.address, self.builder.mul(index, INT64(step)))


def each_index(builder: Builder, count: int) -> Iterator[Value]:
    with counting(builder, INT64(count)) as index:
        yield index


def between(builder: Builder, first: Index, limit: Index) -> Iterator[Value]:
    first, limit = (INT64(end) if isinstance(end, int) else end for end in (first, limit))
    with counting(builder, builder.sub(limit, first)) as index:
        yield builder.add(first, index)


def each_lane(*arrays: LaneArray) -> Iterator[list[Value]]:
    """Emit a loop over the lanes. Yield the address of each array's first element in the lane."""
    builder = arrays[0].builder
    for lane in each_index(builder, LANES):
        offset = builder.mul(lane, INT64(FLOAT32.size))
        yield [builder.add(array.address, offset) for array in arrays]


def each_of(builder: Builder, numbers: Sequence[float]) -> Iterator[Floats]:
    table = LaneArray(builder, constant_table(builder, ir.FloatType(), numbers), len(numbers), True)
    for index in table.indices():
        yield table[index]


def roundings(is_unsafe: Mask) -> Iterator[Callable[[Floats, range], Floats]]:
    """Emit two branches, and yield the rounding for each: exact if any lane is unsafe, or quick."""
    with is_unsafe.builder.if_else(is_unsafe.any(), likely=False) as (rare, usual):
        with rare:
            yield Floats.any_to_code
        with usual:
            yield Floats.to_code


def until_settled(builder: Builder, most_rounds: int) -> Iterator[Variable]:
    """Emit a loop that ends after a round which leaves the yielded variable 0 in every lane."""
    changed, rounds = Variable(builder, 1), variable(builder, INT64(0))

    def goes_on() -> Value:
        has_rounds = builder.icmp_signed("<", builder.load(rounds), INT64(most_rounds))
        return builder.and_(has_rounds, (changed.value > 0).any())

    with looping(builder, goes_on):
        builder.store(builder.add(builder.load(rounds), INT64(1)), rounds)
        changed.value = Floats(builder, _operand(0))
        yield changed
