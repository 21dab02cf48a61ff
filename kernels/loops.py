"""Reading a `Program`, and walking its loops."""

from collections.abc import Callable
from typing import Any, cast

from numba.core import types
from numba.extending import intrinsic

from xlarray.kernels.compiler import subroutine
from xlarray.kernels.memory import quotient, read, smaller, write
from xlarray.kernels.program import WORD, Program
from xlarray.kernels.vectors import Builder, Value, pointer

LENGTH, SOURCE, TARGET = range(3)  # the words of one loop
_LOOP_BYTES = 3 * WORD


def _type_program_at(context: Any, address: Any) -> Any:
    kind = types.NamedUniTuple(types.int64, len(Program._fields), Program)

    def generate(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.load(pointer(builder, arguments[0], context.get_value_type(kind)))

    return kind(types.int64), generate


program_at = cast(Callable[[int], Program], intrinsic(_type_program_at))


@subroutine
def offsets(loops: int, index: int) -> tuple[int, int]:
    """The source and target offsets of an iteration of the loops."""
    source = target = 0
    while index:
        count = read(loops, LENGTH)
        rest = quotient(index, count)
        source += (index - rest * count) * read(loops, SOURCE)
        target += (index - rest * count) * read(loops, TARGET)
        index = rest
        loops += _LOOP_BYTES
    return source, target


@subroutine
def tabulate(table: int, loops: int, side: int, start: int, count: int) -> None:
    """Write the offsets, on one side, of `count` iterations of the loops."""
    length, stride = read(loops, LENGTH), read(loops, side)
    outer = quotient(start, length)
    place = start - outer * length
    done = 0
    while done < count:
        source, target = offsets(loops + _LOOP_BYTES, outer)
        offset = (source if side == SOURCE else target) + place * stride
        end = smaller(count, done + length - place)
        while done < end:
            write(table, done, offset)
            offset += stride
            done += 1
        place = 0
        outer += 1


@subroutine
def extent(index: int, total: int, share: int, blocks: int) -> tuple[int, int, int]:
    """A block's start and size along one extent, and its index along the remaining ones."""
    if blocks == 1:
        return 0, total, index
    rest = quotient(index, blocks)
    place = index - rest * blocks
    return place * share, (total - place * share if place == blocks - 1 else share), rest
