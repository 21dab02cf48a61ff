"""The driver, which runs every program, on one thread or on many without Python.

Each thread enters `driver`, which claims ranges of blocks until none are left and hands them to
the program's worker: `direct` or `staging` for a copy, `hash`, or `schedule` for all else.

Threads meet at a *board* in memory. Waking one takes as long as copying a megabyte. So a helper
that has finished watches the board a little longer, and joins the next job within a microsecond.

The leader writes the job, opens some seats, works, closes the seats, and waits until no helper is
active. A helper counts itself active *before* it asks for a seat. So either the leader waits for
it, or it finds the seats closed and reads nothing.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.machine import IS_ARM, IS_X86
from xlarray.kernels.primitives.environment import IEEE_MODE, swap_float_mode
from xlarray.kernels.primitives.memory import (
    call,
    exchange,
    fetch_and_add,
    observe,
    quotient,
    smaller,
)
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.vectors import INT32, Builder, call_intrinsic
from xlarray.kernels.program import Program

_PATIENCE = 2048  # pauses, which is 30 to 150 microseconds
# The counters that threads change atomically. Tickets are on a line of their own.
_SEATS, _ACTIVE, _TOTAL, _TICKETS = 8, 9, 10, 24
COUNTER_WORDS = 40


class Board(Record):
    counters: int
    driver: int
    program: Program
    source: int
    target: int
    threads: int
    total: int  # of what the workers returned, once no helper is active


@primitive
def _fence(builder: Builder) -> None:
    """Streaming stores are weakly ordered: finish them before another thread is told."""
    if IS_X86:
        call_intrinsic(builder, "llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("seq_cst")


@primitive
def _pause(builder: Builder) -> None:
    if IS_X86:
        call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        call_intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


@kernel
def driver() -> Callable[..., int]:
    def drive(
        program: Program, source: int, target: int, scratch: int, counters: int, threads: int
    ) -> int:
        mode, total = swap_float_mode(IEEE_MODE), 0
        if threads == 1:
            total = call(program.worker, program, source, target, scratch, 0, program.blocks)
        while threads > 1:
            # Each round of tickets shares out half of what is left: long ranges first, for the
            # prefetchers, and short ones last, so that all threads finish together.
            ticket = fetch_and_add(counters, _TICKETS, 1)
            halvings = quotient(ticket, threads)
            left = program.blocks >> smaller(halvings, 63)
            if left == 0:
                fetch_and_add(counters, _TOTAL, total)
                break
            start, size = program.blocks - left, left - (left >> 1)
            seat = ticket - halvings * threads
            first = start + quotient(size * seat, threads)
            last = start + quotient(size * (seat + 1), threads)
            if first < last:
                total += call(program.worker, program, source, target, scratch, first, last)
        _fence()
        swap_float_mode(mode)
        return total

    return drive


@kernel
def leader() -> Callable[..., int]:
    def lead(
        board: Board, program: Program, source: int, target: int, scratch: int, threads: int
    ) -> int:
        """Whether helpers are still at work. With no threads, it only waits."""
        counters = board.counters
        if threads:
            board.program, board.source, board.target = program, source, target
            board.threads = threads
            exchange(counters, _TICKETS, 0)
            exchange(counters, _TOTAL, 0)
            exchange(counters, _SEATS, threads - 1)
            call(board.driver, program, source, target, scratch, counters, threads)
            exchange(counters, _SEATS, 0)
        waited = 0
        while observe(counters, _ACTIVE):
            if waited == _PATIENCE:
                return 1
            _pause()
            waited += 1
        board.total = observe(counters, _TOTAL)
        return 0

    return lead


@kernel
def helper() -> Callable[..., int]:
    def attend(board: Board, scratch: int) -> int:
        counters, waited = board.counters, 0
        while waited < _PATIENCE:
            if observe(counters, _SEATS) > 0:
                fetch_and_add(counters, _ACTIVE, 1)
                if fetch_and_add(counters, _SEATS, -1) > 0:
                    program, source, target = board.program, board.source, board.target
                    call(board.driver, program, source, target, scratch, counters, board.threads)
                    waited = 0
                fetch_and_add(counters, _ACTIVE, -1)
            _pause()
            waited += 1
        return 0

    return attend
