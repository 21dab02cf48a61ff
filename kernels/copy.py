"""The kernels that run a copy plan.

Every thread enters `driver`, which claims ranges of blocks until none are left and hands them to
one of two workers:

- `direct` converts long runs that are contiguous on both sides, from source to target.
- `staging.staged` takes every other copy through scratch memory, block by block.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.environment import IEEE_MODE, swap_float_mode
from xlarray.kernels.loops import offsets, program_at
from xlarray.kernels.machine import IS_X86
from xlarray.kernels.memory import call, fetch_and_add, move, prefetch, quotient, smaller
from xlarray.kernels.program import GRANULE, LINE
from xlarray.kernels.vectors import Builder, call_intrinsic

_AHEAD_BYTES = 2048  # how far ahead a long run is prefetched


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
def direct() -> Callable[..., int]:
    def work(address: int, source: int, target: int, scratch: int, first: int, last: int) -> int:
        program = program_at(address)
        source_size, target_size = program.source_size, program.target_size
        while first < last:
            # Neighbouring blocks of one run are converted as one.
            outer = quotient(first, program.unit_blocks)
            run_first = outer * program.unit_blocks
            start = (first - run_first) * program.unit_share
            first = smaller(last, run_first + program.unit_blocks)
            count = smaller((first - run_first) * program.unit_share, program.units) - start
            origin, destination = offsets(program.outer_loops, outer)
            ahead = _AHEAD_BYTES
            if program.units * source_size <= 2 * _AHEAD_BYTES and first < last:
                ahead = offsets(program.outer_loops, outer + 1)[0] - origin
            origin += source + start * source_size
            destination += target + start * target_size

            streaming = program.convert_streaming != 0 and destination & target_size - 1 == 0
            if streaming:
                prefetch(destination + count * target_size - 1)
            while count:
                head = quotient(-destination & LINE - 1, target_size) if streaming else 0
                done = count & -GRANULE
                if done and not head:
                    convert = program.convert_streaming if streaming else program.convert
                    call(convert, origin, destination, done, ahead)
                else:
                    # A ragged end passes through scratch memory, where whole vectors fit.
                    done = smaller(head, count) if head else count
                    move(origin, scratch, done * source_size)
                    call(program.convert, scratch, scratch + 16 * GRANULE, GRANULE, 0)
                    move(scratch + 16 * GRANULE, destination, done * target_size)
                origin += done * source_size
                destination += done * target_size
                count -= done
        return 0

    return work
