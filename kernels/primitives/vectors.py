"""Portable LLVM vectors with Python's operators, for writing primitives.

A `Vector` always holds integers. Float operations read its lanes as IEEE floats of that width.
LLVM splits a vector that is wider than the processor's, so any lane count is correct anywhere.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from xlarray.kernels.machine import HAS_BYTE_SHUFFLE, IS_ARM

Builder: TypeAlias = Any
Value: TypeAlias = Any

INT32, INT64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}


def call_intrinsic(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def variable(builder: Builder, first: Value) -> Value:
    """Allocate a variable and return its address. LLVM keeps it in a register if it can."""
    with builder.goto_entry_block():
        place = builder.alloca(first.type)
    builder.store(first, place)
    return place


@contextlib.contextmanager
def looping(builder: Builder, condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a `while` loop, whose body is what the `with` block emits."""
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition(), body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


@contextlib.contextmanager
def counting(builder: Builder, count: Value) -> Iterator[Value]:
    """Emit a loop over `range(count)`, and yield the index."""
    place = variable(builder, INT64(0))
    with looping(builder, lambda: builder.icmp_signed("<", builder.load(place), count)):
        index = builder.load(place)
        yield index
        builder.store(builder.add(index, INT64(1)), place)


def pointer(builder: Builder, address: Value, pointee: Any, offset: int = 0) -> Value:
    return builder.inttoptr(builder.add(address, INT64(offset)), pointee.as_pointer())


def constant_table(builder: Builder, element: Any, numbers: Sequence[float]) -> Value:
    """Embed numbers in the kernel, and return their address."""
    kind = ir.ArrayType(element, len(numbers))
    table = ir.GlobalVariable(builder.module, kind, builder.module.get_unique_name("table"))
    table.initializer, table.global_constant, table.linkage = kind([*numbers]), True, "internal"
    return table.ptrtoint(INT64)


def constant_bytes(builder: Builder, name: str, data: bytes) -> Value:
    """Embed a large table in the kernel, once for each name, and return its address."""
    if (table := builder.module.globals.get(name)) is None:
        kind = ir.ArrayType(ir.IntType(8), len(data))
        table = ir.GlobalVariable(builder.module, kind, name)
        table.initializer, table.global_constant = kind(bytearray(data)), True
        table.linkage, table.align = "internal", 64
    return table.ptrtoint(INT64)


@dataclass(frozen=True)
class Vector:
    builder: Builder
    value: Value

    @classmethod
    def load(
        cls, builder: Builder, address: Value, bits: int, lanes: int, offset: int = 0
    ) -> Vector:
        """Read from any address, aligned or not."""
        kind = ir.VectorType(ir.IntType(bits), lanes)
        return cls(builder, builder.load(pointer(builder, address, kind, offset), align=1))

    @classmethod
    def repeat(cls, builder: Builder, number: Value, bits: int, lanes: int) -> Vector:
        """Put the low bits of an int64 in every lane."""
        one = builder.bitcast(
            builder.trunc(number, ir.IntType(bits)), ir.VectorType(ir.IntType(bits), 1)
        )
        return cls(builder, one).shuffle([0] * lanes)

    def store(self, address: Value, offset: int = 0) -> None:
        place = pointer(self.builder, address, self.value.type, offset)
        self.builder.store(self.value, place, align=1)

    def stream(self, address: Value, offset: int = 0) -> None:
        """Write past the caches. The address is aligned to the vector, or to a cache line."""
        place = pointer(self.builder, address, self.value.type, offset)
        written = self.builder.store(self.value, place, align=min(self.size, 64))
        written.set_metadata("nontemporal", self.builder.module.add_metadata([INT32(1)]))

    @property
    def bits(self) -> int:
        return int(self.value.type.element.width)

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    def constant(self, numbers: int | Sequence[int]) -> Vector:
        """Return a vector of this type with the given numbers, or one number in every lane."""
        lanes = [numbers] * self.lanes if isinstance(numbers, int) else numbers
        return self._like(ir.Constant(self.value.type, [n % (1 << self.bits) for n in lanes]))

    # Integer arithmetic. It wraps, `>>` shifts zeros in, and comparisons are signed.

    def __add__(self, other: Operand) -> Vector:
        return self._like(self.builder.add(self.value, self._operand(other)))

    def __sub__(self, other: Operand) -> Vector:
        return self._like(self.builder.sub(self.value, self._operand(other)))

    def __mul__(self, other: Operand) -> Vector:
        return self._like(self.builder.mul(self.value, self._operand(other)))

    def __and__(self, other: Operand) -> Vector:
        return self._like(self.builder.and_(self.value, self._operand(other)))

    def __or__(self, other: Operand) -> Vector:
        return self._like(self.builder.or_(self.value, self._operand(other)))

    def __xor__(self, other: Operand) -> Vector:
        return self._like(self.builder.xor(self.value, self._operand(other)))

    def __lshift__(self, other: Operand) -> Vector:
        return self._like(self.builder.shl(self.value, self._operand(other)))

    def __rshift__(self, other: Operand) -> Vector:
        return self._like(self.builder.lshr(self.value, self._operand(other)))

    def shift_signed(self, other: Operand) -> Vector:
        return self._like(self.builder.ashr(self.value, self._operand(other)))

    def compare(self, relation: str, other: Operand) -> Vector:
        return self._like(self.builder.icmp_signed(relation, self.value, self._operand(other)))

    def where(self, condition: Vector, other: Operand) -> Vector:
        """Return `other` in the lanes where the condition holds, and this vector elsewhere."""
        return self._like(self.builder.select(condition.value, self._operand(other), self.value))

    def unless_any(self, condition: Vector, rare: Callable[[], Vector]) -> Vector:
        """Return this vector or, if the condition holds in any lane, the result of `rare`."""
        builder, usual = self.builder, self.builder.block
        mask = builder.bitcast(condition.value, ir.IntType(condition.lanes))
        with builder.if_then(builder.icmp_unsigned("!=", mask, mask.type(0)), likely=False):
            replacement, unusual = rare().value, builder.block
        result = builder.phi(self.value.type)
        result.add_incoming(self.value, usual)
        result.add_incoming(replacement, unusual)
        return self._like(result)

    def at_most(self, other: Operand) -> Vector:
        return self.where(self.compare(">", other), other)

    def at_least(self, other: Operand) -> Vector:
        return self.where(self.compare("<", other), other)

    def resize(self, bits: int, *, signed: bool = False) -> Vector:
        """Truncate or extend each lane."""
        if bits == self.bits:
            return self
        extend = self.builder.sext if signed else self.builder.zext
        change = self.builder.trunc if bits < self.bits else extend
        return self._like(change(self.value, self._integers(bits)))

    # Float arithmetic.

    def float_add(self, other: Operand) -> Vector:
        return self._from_floats(self.builder.fadd(self._floats(self), self._floats(other)))

    def float_subtract(self, other: Operand) -> Vector:
        return self._from_floats(self.builder.fsub(self._floats(self), self._floats(other)))

    def float_multiply(self, other: Operand) -> Vector:
        return self._from_floats(self.builder.fmul(self._floats(self), self._floats(other)))

    def float_divide(self, other: Operand) -> Vector:
        """Divide with correct rounding, and never multiply by a reciprocal instead."""
        return self._from_floats(self.builder.fdiv(self._floats(self), self._floats(other)))

    def float_compare(self, relation: str, other: Operand) -> Vector:
        """Compare as floats. The result is false wherever either side is NaN."""
        sides = self._floats(self), self._floats(other)
        return self._like(self.builder.fcmp_ordered(relation, *sides))

    def float_at_most(self, other: Operand) -> Vector:
        ours, theirs = self._floats(self), self._floats(other)
        is_less = self.builder.fcmp_ordered("<", ours, theirs)
        return self._from_floats(self.builder.select(is_less, ours, theirs))

    def has_nan(self) -> Vector:
        """Return a condition of fewer lanes, some of which are true if any lane here is NaN."""
        half = self.lanes // 2
        low, high = self.shuffle(range(half)), self.shuffle(range(half, self.lanes))
        if IS_ARM and low.size > 16:
            # There a test for NaN takes three instructions, and a maximum that keeps it takes one.
            sides, name = (low._floats(low), low._floats(high)), f"llvm.maximum.v{half}f{self.bits}"
            larger = call_intrinsic(self.builder, name, sides[0].type, *sides)
            return low._from_floats(larger).has_nan()
        return self._like(self.builder.fcmp_unordered("uno", low._floats(low), low._floats(high)))

    def float_resize(self, bits: int) -> Vector:
        change = self.builder.fptrunc if bits < self.bits else self.builder.fpext
        kind = ir.VectorType(_FLOATS[bits], self.lanes)
        return self._from_floats(change(self._floats(self), kind), bits)

    def float_to_integer(self, bits: int, *, signed: bool) -> Vector:
        """Truncate to integers. The caller must replace lanes out of range, which are undefined."""
        change = self.builder.fptosi if signed else self.builder.fptoui
        return self._like(change(self._floats(self), self._integers(bits)))

    def integer_to_float(self, bits: int, *, signed: bool) -> Vector:
        change = self.builder.sitofp if signed else self.builder.uitofp
        return self._from_floats(change(self.value, ir.VectorType(_FLOATS[bits], self.lanes)), bits)

    # Lanes.

    def regroup(self, bits: int) -> Vector:
        """Reinterpret the same bytes as lanes of another width."""
        kind = ir.VectorType(ir.IntType(bits), self.bits * self.lanes // bits)
        return self._like(self.builder.bitcast(self.value, kind))

    def shuffle(self, picks: Iterable[int], other: Vector | None = None) -> Vector:
        """Pick lanes by number. Those of `other` are numbered after this vector's."""
        lanes = list(picks)
        mask = ir.Constant(ir.VectorType(INT32, len(lanes)), lanes)
        return self._like(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def look_up(self, table: Sequence[int] | Vector) -> Vector:
        """Replace each byte by its entry in a table of up to 16 bytes."""
        if not isinstance(table, Vector):
            table = self.shuffle(range(16)).constant([*table, *[0] * (16 - len(table))])
        if HAS_BYTE_SHUFFLE:
            return table.shuffle(lane % 16 for lane in range(self.lanes)).pick_bytes(self)
        found = self.constant(0)
        for index in range(table.lanes):
            found = found.where(self.compare("==", index), table.shuffle([index] * self.lanes))
        return found

    def pick_bytes(self, picks: Vector) -> Vector:
        """Pick within each 16 bytes; 0x80 picks a zero. It needs `HAS_BYTE_SHUFFLE`."""
        if IS_ARM:
            name, lanes = "llvm.aarch64.neon.tbl1.v16i8", 16
        elif self.lanes == 16:
            name, lanes = "llvm.x86.ssse3.pshuf.b.128", 16
        else:
            name, lanes = "llvm.x86.avx2.pshuf.b", 32
        parts = []
        for at in range(0, self.lanes, lanes):
            table, own = (one.shuffle(range(at, at + lanes)).value for one in (self, picks))
            parts.append(self._like(call_intrinsic(self.builder, name, table.type, table, own)))
        return join(parts)

    def pick_words(self, picks: Vector, bits: int) -> Vector:
        """Pick among eight f32 by the three low bits, or within each four by two. It needs AVX2."""
        name = "llvm.x86.avx2.permps" if bits == 3 else "llvm.x86.avx.vpermilvar.ps.256"
        table = self._floats(self)
        return self._from_floats(call_intrinsic(self.builder, name, table.type, table, picks.value))

    def fenced(self) -> Vector:
        """Return the same lanes of 32 or 64 bits, but keep LLVM from merging steps across them."""
        floats, name = self._floats(self), f"llvm.arithmetic.fence.v{self.lanes}f{self.bits}"
        return self._from_floats(call_intrinsic(self.builder, name, floats.type, floats))

    def lane(self, index: int) -> Value:
        return self.builder.extract_element(self.value, INT32(index))

    def largest(self) -> Value:
        """Return the largest lane, read as unsigned, as an int64."""
        name = f"llvm.vector.reduce.umax.v{self.lanes}i{self.bits}"
        found = call_intrinsic(self.builder, name, self.value.type.element, self.value)
        return self.builder.zext(found, INT64)

    def count(self) -> Value:
        """Count the lanes of a condition that hold, as an int64."""
        mask = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return self.builder.ctpop(self.builder.zext(mask, INT64))

    def _like(self, value: Value) -> Vector:
        return Vector(self.builder, value)

    def _operand(self, other: Operand) -> Value:
        return (other if isinstance(other, Vector) else self.constant(other)).value

    def _integers(self, bits: int) -> Any:
        return ir.VectorType(ir.IntType(bits), self.lanes)

    def _floats(self, other: Operand) -> Value:
        kind = ir.VectorType(_FLOATS[self.bits], self.lanes)
        return self.builder.bitcast(self._operand(other), kind)

    def _from_floats(self, value: Value, bits: int | None = None) -> Vector:
        return self._like(self.builder.bitcast(value, self._integers(bits or self.bits)))


Operand: TypeAlias = Vector | int


def join(vectors: Sequence[Vector]) -> Vector:
    """Concatenate vectors of one type. The last repeats until their number is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return vectors[0]
