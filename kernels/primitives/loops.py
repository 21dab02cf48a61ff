"""Walk a program's lists of loops."""

from xlarray.kernels.compiler import subroutine
from xlarray.kernels.primitives.memory import quotient, read, smaller, write
from xlarray.kernels.primitives.records import WORD

LENGTH, SOURCE, TARGET = range(3)  # the words of one loop
LOOP_BYTES = 3 * WORD


@subroutine
def offsets(loops: int, index: int) -> tuple[int, int]:
    """Return the source and target offsets of iteration `index` of the loops."""
    source = target = 0
    while index:
        count = read(loops, LENGTH)
        rest = quotient(index, count)
        source += (index - rest * count) * read(loops, SOURCE)
        target += (index - rest * count) * read(loops, TARGET)
        index = rest
        loops += LOOP_BYTES
    return source, target


@subroutine
def tabulate(table: int, loops: int, side: int, start: int, count: int) -> None:
    """Write the offsets, on one side, of `count` iterations of two or more loops."""
    length, stride = read(loops, LENGTH), read(loops, side)
    second_length, second_stride = read(loops + LOOP_BYTES, LENGTH), read(loops + LOOP_BYTES, side)
    outer = quotient(start, length)
    place = start - outer * length
    done = left = base = 0
    while done < count:
        if not left:  # dividing is slow, so it is done once for each round of the second loop
            source, target = offsets(loops + LOOP_BYTES, outer)
            base = source if side == SOURCE else target
            left = (quotient(outer, second_length) + 1) * second_length - outer
        offset, end = base + place * stride, smaller(count, done + length - place)
        while done < end:
            write(table, done, offset)
            offset += stride
            done += 1
        place, outer, left, base = 0, outer + 1, left - 1, base + second_stride
