"""The kernels that run a copy plan.

Every thread enters `driver`, which claims ranges of blocks until none are left and hands them to
one of three workers:

- `direct` converts long runs, or picks every k-th element of them, from source to target.
- `staging.staged` takes every other copy through scratch memory, block by block.
- `scheduled` passes them on to the workers of many copies; see `engine.joins`.

The hash has a worker of the same form.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.environment import IEEE_MODE, swap_float_mode
from xlarray.kernels.loops import LENGTH, SOURCE, TARGET, offsets, program_at
from xlarray.kernels.machine import IS_X86
from xlarray.kernels.memory import call, fetch_and_add, move, prefetch, quotient, read, smaller
from xlarray.kernels.program import AHEAD_BYTES, GRANULE, LINE
from xlarray.kernels.vectors import Builder, call_intrinsic


@primitive
def _fence(builder: Builder) -> None:
    """Streaming stores are weakly ordered: finish them before another thread is told."""
    if IS_X86:
        call_intrinsic(builder, "llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("seq_cst")


@kernel
def driver() -> Callable[..., int]:
    def drive(
        address: int, source: int, target: int, scratch: int, counter: int, threads: int
    ) -> int:
        program = program_at(address)
        mode = swap_float_mode(IEEE_MODE)
        if threads == 1:
            call(program.worker, address, source, target, scratch, 0, program.blocks)
        while threads > 1:
            # Each round of tickets shares out half of what is left: long ranges first, for the
            # prefetchers, and short ones last, so that all threads finish together.
            ticket = fetch_and_add(counter, 0, 1)
            halvings = quotient(ticket, threads)
            left = program.blocks >> smaller(halvings, 63)
            if left == 0:
                break
            start, size, seat = (
                program.blocks - left,
                left - (left >> 1),
                ticket - halvings * threads,
            )
            first = start + quotient(size * seat, threads)
            last = start + quotient(size * (seat + 1), threads)
            if first < last:
                call(program.worker, address, source, target, scratch, first, last)
        _fence()
        swap_float_mode(mode)
        return 0

    return drive


@kernel
def scheduled() -> Callable[..., int]:
    """Each block is a row of the schedule: a copy, and a range of its own blocks.

    Each copy is a row of `copies`: its program, its source and its target.
    """

    def work(address: int, schedule: int, copies: int, scratch: int, first: int, last: int) -> int:
        while first < last:
            index, start = read(schedule, 3 * first), read(schedule, 3 * first + 1)
            first += 1
            while first < last and read(schedule, 3 * first) == index:
                first += 1
            program, end = read(copies, 3 * index), read(schedule, 3 * first - 1)
            source, target = read(copies, 3 * index + 1), read(copies, 3 * index + 2)
            call(program_at(program).worker, program, source, target, scratch, start, end)
        return 0

    return work


@kernel
def direct() -> Callable[..., int]:
    """A short run prefetches a later run. A long one prefetches itself, then turns to the next."""

    def work(address: int, source: int, target: int, scratch: int, first: int, last: int) -> int:
        program = program_at(address)
        stride, target_size = program.unit_source_stride, program.target_size
        loops, length = program.outer_loops, read(program.outer_loops, LENGTH)
        is_short = program.units * stride <= AHEAD_BYTES
        units_ahead = 0 if is_short else quotient(AHEAD_BYTES, stride)
        runs_ahead = quotient(AHEAD_BYTES, program.units * stride + LINE)
        run = quotient(first, program.unit_blocks)
        place = run - quotient(run, length) * length
        next_source, next_target = offsets(loops, run)
        while first < last:
            # Neighbouring blocks of one run are converted as one.
            run_first = run * program.unit_blocks
            start = (first - run_first) * program.unit_share
            first = smaller(last, run_first + program.unit_blocks)
            count = smaller((first - run_first) * program.unit_share, program.units) - start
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
            left_at_turn = units_ahead if start + count == program.units else 0

            streaming = program.convert_streaming != 0 and destination & target_size - 1 == 0
            head = quotient(-destination & LINE - 1, target_size) if streaming else 0
            if is_short:
                # The converter prefetches in step with its own work, which leaves out ragged ends.
                prefetch(origin + ahead)
                prefetch(origin + ahead + count * stride - LINE)
                prefetch(origin + ahead + count * stride - 1)
            if streaming and (destination + count * target_size) & LINE - 1:
                prefetch(destination + count * target_size - 1)
            while count:
                done = count & -GRANULE
                if count >= left_at_turn + GRANULE:
                    done = count - left_at_turn & -GRANULE
                elif left_at_turn:
                    ahead, left_at_turn = source + next_source - origin, 0
                if done and not head:
                    convert = program.convert_streaming if streaming else program.convert
                    call(convert, origin, destination, done, ahead)
                else:
                    done = smaller(head, count) if head else count
                    if program.keeps_bytes:
                        move(origin, destination, done)
                    else:
                        # A ragged end passes through scratch memory, where whole vectors fit.
                        move(origin, scratch, (done - 1) * stride + program.source_size)
                        call(program.convert, scratch, scratch + 16 * GRANULE, GRANULE, 0)
                        move(scratch + 16 * GRANULE, destination, done * target_size)
                origin += done * stride
                destination += done * target_size
                count, head = count - done, 0
        return 0

    return work
