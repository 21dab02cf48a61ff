"""The step that finds each block's largest magnitude: first down the columns, then across them.

Magnitudes are compared as integers, so a NaN beats everything. A row's last vector overlaps the one
before it, and a row shorter than a vector passes through scratch memory.

Reducing one vector to one number wastes most lanes. So for the common narrow widths, as many blocks
as a vector has lanes are reduced together: each round halves both the vectors and the lanes that
belong to a block.
"""

import functools
from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.formats import Format
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.memory import emit_prefetch, move, quotient, read, smaller
from xlarray.kernels.primitives.vectors import (
    INT32,
    INT64,
    Builder,
    Value,
    Vector,
    counting,
    pointer,
    variable,
)
from xlarray.kernels.program import LINE
from xlarray.kernels.scaling.sweeping import AREA, SCALE, STRIP, Group

_AHEAD = 16 * LINE
_NARROWEST = 16  # the least width that is reduced many blocks at a time


def _magnitudes(values: Vector, source: Format, sign: int) -> Vector:
    """Return magnitudes. If `sign` is not 0, values of the other sign count as zero."""
    if sign > 0:
        return values.at_least(0)
    if sign < 0:
        return (values ^ source.sign_bit).at_least(0)
    return values & source.magnitude_mask


def _fold(first: Vector, second: Vector, distance: int) -> Vector:
    """Keep the larger of lanes that are `distance` apart, and interleave both vectors' results."""
    lanes = first.lanes
    low = [at - distance + lanes if at & distance else at for at in range(lanes)]
    return first.shuffle(low, second).at_least(first.shuffle([n + distance for n in low], second))


def _largest_of_each(vectors: list[Vector]) -> Vector:
    """Reduce n vectors of n lanes to one vector, with the largest lane of each."""
    distance = vectors[0].lanes // 2
    while distance:
        vectors = [_fold(vectors[at], vectors[at + distance], distance) for at in range(distance)]
        distance //= 2
    return vectors[0]


@kernel
def measurer(source: Format, sign: int, is_shared: bool, narrow: int) -> Callable[..., int]:
    """Raise each block's entry, a 32-bit integer, to the bits of its largest magnitude.

    With `is_shared`, other threads may be measuring the same block. Blocks whose width is `narrow`
    take no loop of their own.
    """
    size, bits, lanes = source.size, source.bits, LINE // source.size
    side = min(VECTOR_BYTES // size, _NARROWEST)  # blocks that are reduced together

    @primitive
    def raise_to(builder: Builder, address: Value, number: Value) -> None:
        place, new = pointer(builder, address, INT32), builder.trunc(number, INT32)
        old = builder.load_atomic(place, "monotonic", SCALE) if is_shared else builder.load(place)
        is_larger = builder.icmp_unsigned(">", new, old)
        if is_shared:
            with builder.if_then(is_larger):
                builder.atomic_rmw("umax", place, new, "monotonic")
        else:
            builder.store(builder.select(is_larger, new, old), place)

    @primitive
    def descend(builder: Builder, origin: Value, peaks: Value, mask: Value) -> None:
        known = Vector.load(builder, peaks, bits, lanes) & Vector.repeat(builder, mask, bits, lanes)
        emit_prefetch(builder, origin, _AHEAD)
        values = Vector.load(builder, origin, bits, lanes)
        _magnitudes(values, source, sign).at_least(known).store(peaks)

    @primitive
    def largest(builder: Builder, peaks: Value, count: Value) -> Value:
        whole = builder.udiv(builder.sub(count, INT64(1)), INT64(lanes))
        live = Vector.repeat(
            builder, builder.sub(count, builder.mul(whole, INT64(lanes))), bits, lanes
        )

        def line(index: Value) -> Vector:
            return Vector.load(
                builder, builder.add(peaks, builder.mul(index, INT64(LINE))), bits, lanes
            )

        last = line(whole).where(live.compare("<=", live.constant(range(lanes))), 0)
        found = variable(builder, last.value)
        with counting(builder, whole) as index:
            builder.store(line(index).at_least(Vector(builder, builder.load(found))).value, found)
        return Vector(builder, builder.load(found)).largest()

    @primitive
    def condense(builder: Builder, origin: Value, vectors: Value, place: Value) -> None:
        """Reduce a block of whole vectors to one vector of magnitudes."""
        found = variable(builder, Vector.repeat(builder, INT64(0), bits, side).value)
        with counting(builder, vectors) as index:
            address = builder.add(origin, builder.mul(index, INT64(side * size)))
            emit_prefetch(builder, address, _AHEAD)
            magnitudes = _magnitudes(Vector.load(builder, address, bits, side), source, sign)
            builder.store(magnitudes.at_least(Vector(builder, builder.load(found))).value, found)
        Vector(builder, builder.load(found)).store(place)

    @primitive
    def reduce_narrow(builder: Builder, origin: Value, maxima: Value) -> None:
        for offset in range(0, side * narrow * size, LINE):
            emit_prefetch(builder, origin, _AHEAD + offset)
        count = max(narrow // side, 1)  # of vectors in a block
        offsets = range(0, side * count * side * size, side * size)
        found = [
            _magnitudes(Vector.load(builder, origin, bits, side, n), source, sign) for n in offsets
        ]
        blocks = (found[at : at + count] for at in range(0, len(found), count))
        vectors = [functools.reduce(Vector.at_least, block) for block in blocks]
        _largest_of_each(vectors).resize(32).store(maxima)

    @primitive
    def reduce_condensed(builder: Builder, blocks: Value, maxima: Value) -> None:
        vectors = [Vector.load(builder, blocks, bits, side, at * side * size) for at in range(side)]
        _largest_of_each(vectors).resize(32).store(maxima)

    def measure(group: Group, maxima: int, scratch: int) -> int:
        start, limit, width = group.start, group.limit, group.width
        vectors = quotient(width, side)
        if group.height == 1 and vectors * side == width and not is_shared:
            origin, block = group.source + read(group.source_rows, 0), quotient(start, width)
            while start + side * width <= limit:
                blocks = origin + start * size
                if width == narrow:
                    reduce_narrow(blocks, maxima + block * SCALE)
                else:
                    for at in range(side):
                        condense(blocks + at * width * size, vectors, scratch + at * side * size)
                    reduce_condensed(scratch, maxima + block * SCALE)
                start, block = start + side * width, block + side
        while start < limit:
            count = smaller(limit - start, STRIP)
            last = (count - lanes) * size
            for row in range(group.height):
                origin = group.source + read(group.source_rows, row) + start * size
                mask = -1 if row else 0
                if last < 0:
                    move(origin, scratch + AREA, count * size)
                    descend(scratch + AREA, scratch, mask)
                    continue
                at = 0
                while at < last:
                    descend(origin + at, scratch + at, mask)
                    at += LINE
                descend(origin + last, scratch + last, mask)

            block, column = quotient(start, width), 0
            while column < count:
                end = smaller((block + 1) * width - start, count)
                raise_to(maxima + block * SCALE, largest(scratch + column * size, end - column))
                block, column = block + 1, end
            start += count
        return 0

    return measure
