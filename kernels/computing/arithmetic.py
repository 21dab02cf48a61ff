"""The kernel that evaluates a formula on runs of elements, and converts the result.

A formula is data: a list of steps, each of which combines a running value with one operand. That
value is a *tile* of several registers, so choosing the next step costs little beside taking it,
and nothing is stored in between. One kernel serves every formula with the same three formats.

Results queue in the first-level cache, and leave it as whole lines of the target, however its runs
are aligned. A run's last tile is pulled back to end with the run, and only its new elements join
the queue. So no byte beyond a run is touched, and a target may be one of the operands.
"""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.computing.operations import OPERATIONS, UNARY
from xlarray.kernels.copying.convert import convert_lanes
from xlarray.kernels.formats import Format, Kind, Rounding
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.memory import (
    emit_prefetch,
    emit_read,
    move,
    prefetch,
    quotient,
    read,
    smaller,
    to_boundary,
)
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.rounding import convert_float, widen
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, counting, variable
from xlarray.kernels.program import LINE

# An operand is a run in the narrow format, a run in the wide one, or one wide number for each run.
# An upcoming one is only prefetched, for a later call, and has no operation.
NARROW, WIDE, SCALAR, UPCOMING, ABSENT = range(5)
# Each pair of operand kind and operation has its own code: a second branch would double the cost.
STEPS = [
    *((kind, name) for kind in (NARROW, WIDE, SCALAR) for name in OPERATIONS if name not in UNARY),
    *((ABSENT, name) for name in UNARY),
    (UPCOMING, ""),
]
_CODE, _LIST = range(2)  # a step's words: its index in `STEPS`, and its address list's offset
_STEP_BYTES = 2 * WORD
_TILE_REGISTERS = 8
_ELEMENTS_AHEAD = 2048
_QUEUE_BYTES = 8 << 10
_BATCH_BYTES = 2 << 10  # this much gathers in the queue before it is sent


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
    """Emit a switch. Yield a function that starts a case; the cases must cover every value."""
    after = builder.append_basic_block()
    never = builder.append_basic_block()
    with builder.goto_block(never):
        builder.unreachable()
    switch = builder.switch(number, never)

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
def _put_line(builder: Builder, origin: Value, destination: Value, streams: Value) -> None:
    line = Vector.load(builder, origin, 8, LINE)
    with builder.if_else(builder.icmp_signed("!=", streams, INT64(0))) as (past, through):
        with past:
            line.stream(destination)
        with through:
            line.store(destination)


@subroutine
def _send(first: int, limit: int, distance: int, streams: int) -> int:
    """Copy queued bytes `distance` further on, up to a line's end.

    Return the first unsent address.
    """
    head = to_boundary(first + distance, LINE)
    if head and first + head <= limit:
        move(first, first + distance, head)
        first += head
    while first + LINE <= limit:
        _put_line(first, first + distance, streams)
        first += LINE
    return first


@kernel
def evaluator(
    narrow: Format, wide: Format, target: Format, rounding: Rounding
) -> Callable[..., int]:
    """Compute in the `wide` format, which must hold every value of the `narrow` one."""
    tile, size = tile_length(wide), target.size
    # The tile is taken in parts that fill a register in the narrowest format.
    lanes = min(VECTOR_BYTES // min(narrow.size, size, wide.size // 2), tile)
    starts = range(0, tile, lanes)
    # A load waits long for a store that it only overlaps, so the last tile stays in the queue.
    lag = tile * size
    batch = max(tile, _BATCH_BYTES // size)

    @primitive
    def evaluate(builder: Builder, steps: Value, count: Value, *given: Value) -> None:
        lists, at, later_lists, later_at, destination = given
        zeros = Vector.repeat(builder, INT64(0), wide.bits, lanes)
        # There is at least one step, and the first is a load.
        builder.assume(builder.icmp_signed(">", count, INT64(0)))
        values = [variable(builder, zeros.value.type(ir.Undefined)) for _ in starts]

        def held(place: Value) -> Vector:
            return Vector(builder, builder.load(place))

        def address(table: Value, offset: Value, index: Value, form: Format) -> Value:
            run = emit_read(builder, builder.add(table, offset), INT64(0))
            return builder.add(run, builder.mul(index, INT64(form.size)))

        def operands(kind: int, offset: Value) -> Iterator[Vector]:
            """Load each part only when it is needed, so that it holds a register briefly."""
            if kind == ABSENT:
                yield from [zeros] * len(starts)
            elif kind == SCALAR:
                scalar = Vector.load(builder, address(lists, offset, INT64(0), wide), wide.bits, 1)
                yield from [scalar.shuffle([0] * lanes)] * len(starts)
            else:
                form = narrow if kind == NARROW else wide
                origin = address(lists, offset, at, form)
                for line in range(0, tile * form.size, LINE):
                    emit_prefetch(builder, address(later_lists, offset, later_at, form), line)
                for start in starts:
                    bits = Vector.load(builder, origin, 8 * form.size, lanes, start * form.size)
                    yield _widened(bits, form, wide)

        with counting(builder, count) as number:
            step = builder.add(steps, builder.mul(number, INT64(_STEP_BYTES)))
            code, offset = (emit_read(builder, step, INT64(word)) for word in (_CODE, _LIST))
            with _switching(builder, code) as case:
                for known, (kind, operation) in enumerate(STEPS):
                    case(known)
                    if kind == UPCOMING:
                        for line in range(0, tile * narrow.size, LINE):
                            upcoming = address(lists, offset, at, narrow)
                            emit_prefetch(builder, upcoming, line, level=2)
                        continue
                    for value, operand in zip(values, operands(kind, offset), strict=True):
                        builder.store(OPERATIONS[operation](held(value), operand).value, value)

        for start, value in zip(starts, values, strict=True):
            _rounded(held(value), wide, target, rounding).store(destination, start * size)

    def work(formula: Formula, lists: int, scratch: int) -> int:
        steps, count, length = formula.steps, formula.step_count, formula.length
        last_lists, last_tile = lists + (formula.runs - 1) * WORD, length - smaller(tile, length)
        later_lists, later_at, streams = lists, _ELEMENTS_AHEAD, formula.streams
        if length < later_at:  # then a whole run prefetches a whole run
            later_at = quotient(later_at, length) * length
        first = end = queue = scratch + lag
        while lists <= last_lists:
            destination, done = read(lists + formula.target_list, 0), 0
            following = read(lists + formula.target_list, 1) if lists < last_lists else -1
            is_last, distance = following != destination + length * size, destination - end
            if is_last:  # a partial line must be read before it is written
                prefetch(destination + length * size - 1)
            while done < length and destination >= 0:
                while later_at >= length and later_lists < last_lists:
                    later_lists, later_at = later_lists + WORD, later_at - length
                at, new = smaller(done, last_tile), smaller(batch, length - done)
                if new > tile:
                    new &= -tile
                place = end - (done - at) * size
                for more in range(0, new, tile):
                    evaluate(steps, count, lists, at + more, later_lists, later_at + more, place)
                    place += tile * size
                done, later_at, end = done + new, later_at + new, end + new * size
                if end - first >= _BATCH_BYTES:
                    first = _send(first, end - lag, distance, streams)
                if first > queue + _QUEUE_BYTES:
                    move(first, queue, end - first)
                    distance, first, end = distance + first - queue, queue, queue + end - first
            if is_last:
                first = _send(first, end, distance, streams)
                move(first, first + distance, end - first)
                first = end = queue
            lists += WORD
        return 0

    return work
