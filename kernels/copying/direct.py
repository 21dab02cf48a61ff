"""The worker that converts long runs, or picks every k-th element of them, where they are."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, subroutine
from xlarray.kernels.primitives.loops import LENGTH, SOURCE, TARGET, offsets
from xlarray.kernels.primitives.memory import (
    call,
    move,
    prefetch,
    quotient,
    read,
    smaller,
    to_boundary,
)
from xlarray.kernels.program import AHEAD_BYTES, GRANULE, LINE, Program


class DirectCopy(Program):
    runs: int  # a list of loops
    run_elements: int
    block_elements: int
    blocks_in_run: int
    source_stride: int
    source_size: int  # bytes of one element
    target_size: int
    convert: int
    convert_streaming: int
    keeps_bytes: int  # 1 if the converter changes nothing


@subroutine
def _convert_few(
    program: DirectCopy, origin: int, destination: int, count: int, scratch: int
) -> None:
    """Convert a ragged end through scratch memory, where whole vectors fit."""
    if program.keeps_bytes:
        move(origin, destination, count)
    else:
        converted = scratch + 16 * GRANULE
        move(origin, scratch, (count - 1) * program.source_stride + program.source_size)
        call(program.convert, scratch, converted, GRANULE, 0)
        move(converted, destination, count * program.target_size)


@kernel
def direct() -> Callable[..., int]:
    """Build the worker. A short run prefetches a later run; a long one itself, then the next."""

    def work(
        program: DirectCopy, source: int, target: int, scratch: int, first: int, last: int
    ) -> int:
        stride, target_size = program.source_stride, program.target_size
        loops, length = program.runs, read(program.runs, LENGTH)
        is_short = program.run_elements * stride <= AHEAD_BYTES
        elements_ahead = 0 if is_short else quotient(AHEAD_BYTES, stride)
        runs_ahead = quotient(AHEAD_BYTES, program.run_elements * stride + LINE)
        run = quotient(first, program.blocks_in_run)
        place = run - quotient(run, length) * length
        next_source, next_target = offsets(loops, run)
        while first < last:
            # Neighbouring blocks of one run are converted as one.
            run_first = run * program.blocks_in_run
            start = (first - run_first) * program.block_elements
            first = smaller(last, run_first + program.blocks_in_run)
            limit = smaller((first - run_first) * program.block_elements, program.run_elements)
            count = limit - start
            origin = source + next_source + start * stride
            destination = target + next_target + start * target_size

            run, place = run + 1, place + 1
            if place < length:
                next_source += read(loops, SOURCE)
                next_target += read(loops, TARGET)
            elif first < last:
                next_source, next_target = offsets(loops, run)
                place = 0
            ahead = source + next_source - origin if is_short else AHEAD_BYTES
            if runs_ahead > 1 and 0 < place < length - runs_ahead:
                ahead = runs_ahead * read(loops, SOURCE)
            left_at_turn = elements_ahead if limit == program.run_elements else 0

            convert, head = program.convert, 0
            if program.convert_streaming and not to_boundary(destination, target_size):
                convert = program.convert_streaming
                head = quotient(to_boundary(destination, LINE), target_size)
                if to_boundary(destination + count * target_size, LINE):
                    prefetch(destination + count * target_size - 1)
            if is_short:
                # The converter prefetches in step with its own work, which leaves out ragged ends.
                prefetch(origin + ahead)
                prefetch(origin + ahead + count * stride - LINE)
                prefetch(origin + ahead + count * stride - 1)
            while count:
                done = count & -GRANULE
                if count >= left_at_turn + GRANULE:
                    done = (count - left_at_turn) & -GRANULE
                elif left_at_turn:
                    ahead, left_at_turn = source + next_source - origin, 0
                if done and not head:
                    call(convert, origin, destination, done, ahead)
                else:
                    done = smaller(head, count) if head else count
                    _convert_few(program, origin, destination, done, scratch)
                origin += done * stride
                destination += done * target_size
                count, head = count - done, 0
        return 0

    return work
