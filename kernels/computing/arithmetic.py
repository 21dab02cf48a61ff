"""The kernel that evaluates a formula on runs of elements, and converts the result.

A formula is data: a list of steps, each of which combines a running value with one operand. That
value is a *tile* of several registers, so choosing the next step costs little beside taking it,
and nothing is stored in between. One kernel serves every formula with the same three formats.

A run's last tile is pulled back to end with the run, and only its new elements are written. So no
byte beyond a run is touched, and a target may be one of the operands.
"""

import contextlib
from collections.abc import Callable, Iterator

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.computing.operations import OPERATIONS
from xlarray.kernels.copying.convert import convert_lanes
from xlarray.kernels.formats import Format, Kind, Rounding
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.memory import (
    emit_prefetch,
    emit_read,
    move,
    prefetch,
    read,
    smaller,
    to_boundary,
)
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.rounding import convert_float, widen
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, counting, variable
from xlarray.kernels.program import LINE

# An operand is a run in the narrow format, a run in the wide one, or one wide number for each run.
NARROW, WIDE, SCALAR, ABSENT = range(4)
_KIND, _OPERATION, _LIST = range(3)  # the words of a step; the last is an offset among the lists
_STEP_BYTES = 3 * WORD
_TILE_REGISTERS = 8
_ELEMENTS_AHEAD = 2048


class Formula(Record):
    """Each operand has a list with the address of each of its runs, and so has the target."""

    steps: int
    step_count: int
    target_list: int
    runs: int
    length: int  # of a run. An operand must have room for a tile even if this is less.
    streams: int


def tile_length(wide: Format) -> int:
    return _TILE_REGISTERS * VECTOR_BYTES // wide.size


@contextlib.contextmanager
def _switching(builder: Builder, number: Value) -> Iterator[Callable[[int], None]]:
    """Give a function that starts the code for one value of the number. Any other does nothing."""
    after = builder.append_basic_block()
    switch = builder.switch(number, after)

    def case(value: int) -> None:
        if not builder.block.is_terminated:
            builder.branch(after)
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(INT64(value), builder.block)

    yield case
    builder.branch(after)
    builder.position_at_end(after)


def _widened(bits: Vector, form: Format, wide: Format) -> Vector:
    if form.kind is Kind.FLOAT and not form.has_spare_bits:
        return widen(bits, form, wide)
    return convert_lanes(bits, form, wide, Rounding.NEAREST)


def _rounded(value: Vector, wide: Format, target: Format, rounding: Rounding) -> Vector:
    if target.part == wide and rounding is Rounding.NEAREST:
        # A NaN loses its payload here too, so the result does not depend on how it was loaded.
        computed = value
        value = value.unless_any(
            value.has_nan(), lambda: convert_float(computed, wide, wide, saturate=False)
        )
    return convert_lanes(value, wide, target, rounding)


@primitive
def _stream_line(builder: Builder, origin: Value, destination: Value) -> None:
    Vector.load(builder, origin, 8, LINE).stream(destination)


@subroutine
def _put(origin: int, destination: int, size: int, streams: int) -> None:
    """Write part of a tile. Only whole lines can go past the caches."""
    while streams and size >= LINE and not to_boundary(destination, LINE):
        _stream_line(origin, destination)
        origin, destination, size = origin + LINE, destination + LINE, size - LINE
    move(origin, destination, size)


@kernel
def evaluator(
    narrow: Format, wide: Format, target: Format, rounding: Rounding
) -> Callable[..., int]:
    """Arithmetic is in the wide format, which holds every value of the narrow one."""
    tile, size = tile_length(wide), target.size
    # The tile is taken in parts that fill a register in the narrowest format.
    lanes = min(VECTOR_BYTES // min(narrow.size, size, wide.size // 2), tile)
    starts = range(0, tile, lanes)
    can_stream = tile * size % LINE == 0

    @primitive
    def evaluate(builder: Builder, steps: Value, count: Value, *given: Value) -> None:
        lists, at, later_lists, later_at, destination, streams = given
        zeros = Vector.repeat(builder, INT64(0), wide.bits, lanes)
        values, operands = ([variable(builder, zeros.value) for _ in starts] for _ in range(2))

        def held(place: Value) -> Vector:
            return Vector(builder, builder.load(place))

        def address(table: Value, offset: Value, index: Value, form: Format) -> Value:
            run = emit_read(builder, builder.add(table, offset), INT64(0))
            return builder.add(run, builder.mul(index, INT64(form.size)))

        with counting(builder, count) as number:
            step = builder.add(steps, builder.mul(number, INT64(_STEP_BYTES)))
            kind, operation, offset = (
                emit_read(builder, step, INT64(word)) for word in (_KIND, _OPERATION, _LIST)
            )
            for place in operands:  # or they would be kept from step to step
                builder.store(zeros.value.type(None), place)
            with _switching(builder, kind) as case:
                for known, form in (NARROW, narrow), (WIDE, wide):
                    case(known)
                    origin = address(lists, offset, at, form)
                    for line in range(0, tile * form.size, LINE):
                        emit_prefetch(builder, address(later_lists, offset, later_at, form), line)
                    for start, place in zip(starts, operands, strict=True):
                        bits = Vector.load(builder, origin, 8 * form.size, lanes, start * form.size)
                        builder.store(_widened(bits, form, wide).value, place)
                case(SCALAR)
                scalar = Vector.load(builder, address(lists, offset, INT64(0), wide), wide.bits, 1)
                for place in operands:
                    builder.store(scalar.shuffle([0] * lanes).value, place)
            with _switching(builder, operation) as case:
                for known, combine in enumerate(OPERATIONS.values()):
                    case(known)
                    for value, operand in zip(values, operands, strict=True):
                        builder.store(combine(held(value), held(operand)).value, value)

        results = [_rounded(held(value), wide, target, rounding) for value in values]
        with builder.if_else(builder.icmp_signed("!=", streams, INT64(0))) as (past, through):
            with past:
                for start, result in zip(starts, results, strict=True):
                    result.stream(destination, start * size)
            with through:
                for start, result in zip(starts, results, strict=True):
                    result.store(destination, start * size)

    def work(formula: Formula, lists: int, scratch: int) -> int:
        steps, count, length = formula.steps, formula.step_count, formula.length
        last_lists, last_tile = lists + (formula.runs - 1) * WORD, length - smaller(tile, length)
        later_lists, later_at = lists, _ELEMENTS_AHEAD
        while lists <= last_lists:
            destination, done = read(lists + formula.target_list, 0), 0
            streams = can_stream and formula.streams and not to_boundary(destination, size)
            part = to_boundary(destination, LINE) // size if streams else 0
            if streams:  # a partial line must be read before it is written
                prefetch(destination + length * size - 1)
            while done < length:
                while later_at >= length and later_lists < last_lists:
                    later_lists, later_at = later_lists + WORD, later_at - length
                at, part = smaller(done, last_tile), smaller(part or tile, length - done)
                is_whole = part == tile
                if destination >= 0:
                    place = destination + done * size
                    result = place if is_whole else scratch
                    flag = streams and is_whole
                    evaluate(steps, count, lists, at, later_lists, later_at, result, flag)
                    if not is_whole:
                        _put(scratch + (done - at) * size, place, part * size, streams)
                done, later_at, part = done + part, later_at + part, 0
            lists += WORD
        return 0

    return work
