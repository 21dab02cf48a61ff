"""Kernels that compare memory with other memory, a repeated value or a progression."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.primitives.memory import emit_prefetch, fetch_and_add, move, read, write
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.vectors import (
    INT32,
    INT64,
    Builder,
    Value,
    Vector,
    call_intrinsic,
    pointer,
)
from xlarray.kernels.program import AHEAD_BYTES, LINE


@primitive
def _memcmp(builder: Builder, first: Value, second: Value, size: Value) -> Value:
    places = pointer(builder, first, INT32), pointer(builder, second, INT32)
    return builder.sext(call_intrinsic(builder, "memcmp", INT32, *places, size), INT64)


@kernel
def comparer() -> Callable[..., int]:
    def differ(first: int, second: int, size: int) -> int:
        return _memcmp(first, second, size) != 0

    return differ


@primitive
def _line_differs(builder: Builder, address: Value, pattern: Value, mask: Value) -> Value:
    line, wanted, kept = (Vector.load(builder, a, 64, LINE // 8) for a in (address, pattern, mask))
    emit_prefetch(builder, address, AHEAD_BYTES)
    wrong = ((line ^ wanted) & kept).compare("!=", 0).regroup(8)
    return builder.zext(wrong.lane(0), INT64)


@kernel
def matcher() -> Callable[..., int]:
    def differ(address: int, size: int, pattern: int, mask: int, scratch: int) -> int:
        """Return nonzero if any masked bit differs from the pattern. Both repeat every line."""
        end = address + size
        while address + LINE <= end:
            if _line_differs(address, pattern, mask):
                return 1
            address += LINE
        move(pattern, scratch, LINE)
        move(address, scratch, end - address)
        return _line_differs(scratch, pattern, mask)

    return differ


class Ranges(Record):
    """Each range is three words: a mask, and the least and the greatest signed bits under it."""

    count: int
    table: int


@kernel
def counter(size: int) -> Callable[..., int]:
    bits, lanes = 8 * size, LINE // size

    @primitive
    def count_line(
        builder: Builder, address: Value, live: Value, mask: Value, low: Value, high: Value
    ) -> Value:
        ends, kept, least, most = (
            Vector.repeat(builder, n, bits, lanes) for n in (live, mask, low, high)
        )
        line = Vector.load(builder, address, bits, lanes) & kept
        is_live = ends.compare(">", ends.constant(range(lanes)))
        return (line.compare(">=", least) & line.compare("<=", most) & is_live).count()

    def count(ranges: Ranges, block: int, elements: int, tallies: int, scratch: int) -> int:
        """Add to the tally of each range how many elements lie in it."""
        rest = elements % lanes
        end = block + (elements - rest) * size
        move(end, scratch, rest * size)
        for number in range(ranges.count):
            row = ranges.table + 3 * number * WORD
            mask, low, high = read(row, 0), read(row, 1), read(row, 2)
            found = count_line(scratch, rest, mask, low, high)
            for address in range(block, end, LINE):
                found += count_line(address, lanes, mask, low, high)
            fetch_and_add(tallies, number, found)
        return 0

    return count


@kernel
def progression() -> Callable[..., int]:
    def fill(address: int, count: int, first: int, step: int) -> int:
        for index in range(count):
            write(address, index, first)
            first += step
        return 0

    return fill
