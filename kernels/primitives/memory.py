"""Primitives on raw addresses, shared by all kernels."""

from llvmlite import ir

from xlarray.kernels.compiler import primitive
from xlarray.kernels.primitives.records import WORD
from xlarray.kernels.primitives.vectors import INT32, INT64, Builder, Value, call_intrinsic, pointer

_BYTE = ir.IntType(8)


def emit_read(builder: Builder, table: Value, index: Value) -> Value:
    """Load entry `index` of a table of int64."""
    return builder.load(builder.gep(pointer(builder, table, INT64), [index]))


read = primitive(emit_read)


@primitive
def write(builder: Builder, table: Value, index: Value, value: Value) -> None:
    builder.store(value, builder.gep(pointer(builder, table, INT64), [index]))


@primitive
def fetch_and_add(builder: Builder, table: Value, index: Value, value: Value) -> Value:
    """Add to an entry atomically, and return its previous value."""
    place = builder.gep(pointer(builder, table, INT64), [index])
    return builder.atomic_rmw("add", place, value, "seq_cst")


@primitive
def exchange(builder: Builder, table: Value, index: Value, value: Value) -> Value:
    """Set an entry atomically, and return its previous value."""
    place = builder.gep(pointer(builder, table, INT64), [index])
    return builder.atomic_rmw("xchg", place, value, "seq_cst")


@primitive
def observe(builder: Builder, table: Value, index: Value) -> Value:
    """Read an entry that other threads change."""
    return builder.load_atomic(
        builder.gep(pointer(builder, table, INT64), [index]), "seq_cst", WORD
    )


@primitive
def move(builder: Builder, source: Value, target: Value, size: Value) -> None:
    """Copy bytes between places that do not overlap."""
    places = pointer(builder, target, _BYTE), pointer(builder, source, _BYTE)
    call_intrinsic(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *places, size, ir.IntType(1)(0))


@primitive
def call(builder: Builder, address: Value, *arguments: Value) -> Value:
    """Run the kernel at `address`. Composing kernels this way keeps their number small."""
    signature = ir.FunctionType(INT64, [INT64] * len(arguments))
    return builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@primitive
def quotient(builder: Builder, dividend: Value, divisor: Value) -> Value:
    """Divide nonnegative numbers, without the sign corrections of `//`."""
    return builder.udiv(dividend, divisor)


@primitive
def smaller(builder: Builder, first: Value, second: Value) -> Value:
    """Return the smaller number. Kernels cannot call `min`."""
    return builder.select(builder.icmp_signed("<", first, second), first, second)


@primitive
def to_boundary(builder: Builder, address: Value, alignment: Value) -> Value:
    """Return the distance up to a multiple of `alignment`, a power of two. It may be 0."""
    return builder.and_(builder.neg(address), builder.sub(alignment, INT64(1)))


def emit_prefetch(builder: Builder, address: Value, offset: int = 0, *, level: int = 1) -> None:
    """Ask for a line in the cache of the given level. Any address is allowed: it never faults."""
    hints = INT32(0), INT32(4 - level), INT32(1)
    place = pointer(builder, address, _BYTE, offset)
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), place, *hints)


@primitive
def prefetch(builder: Builder, address: Value) -> None:
    emit_prefetch(builder, address, level=2)
