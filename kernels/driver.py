"""The driver, which runs every program, on one thread or on many without Python.

Each thread enters `driver`, which claims ranges of blocks until none are left and hands them to
the program's worker: `direct` or `staging` for a copy, `hash`, or `schedule` for all else.

Each *seat* at a job has its own stretch of the blocks, and only afterwards takes from the others'.
So when a job is repeated, a core finds its part in its own cache.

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
    write,
)
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.vectors import INT32, Builder, call_intrinsic
from xlarray.kernels.program import MOST_THREADS, Program

_PATIENCE = 2048  # pauses, which is 30 to 150 microseconds
_PARTS = 8  # the work that is worth one thread may be cut into this many ranges
# The counters that threads change atomically. Each seat's tickets are on lines of their own.
_SEATS, _ACTIVE, _TOTAL, _TICKETS, _SEAT_WORDS = 8, 9, 10, 24, 16
COUNTER_WORDS = _TICKETS + MOST_THREADS * _SEAT_WORDS


class Board(Record):
    counters: int
    driver: int
    program: Program
    source: int
    target: int
    threads: int
    least_blocks: int  # a range this short is not cut: moving to another core would take longer
    total: int  # the sum of the workers' results, once no helper is active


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
        program: Program, source: int, target: int, scratch: int, board: int, seat: int
    ) -> int:
        """Run blocks until none are left. Without a board, this thread runs them all."""
        mode, total, threads = swap_float_mode(IEEE_MODE), 0, 0
        if board:
            threads = Board(board).threads
        else:
            total = call(program.worker, program, source, target, scratch, 0, program.blocks)
        visited = 0
        while visited < threads:
            # A ticket is for half of what is left of a stretch: long ranges first, for the
            # prefetchers, and short ones last, so that all threads finish together.
            ticket = fetch_and_add(Board(board).counters, _TICKETS + seat * _SEAT_WORDS, 1)
            end = quotient(program.blocks * (seat + 1), threads)
            size = end - quotient(program.blocks * seat, threads)
            left, least = size >> smaller(ticket, 63), Board(board).least_blocks
            if left and (ticket == 0 or size >> (ticket - 1) > least):
                last = end - (left >> 1) if left > least else end
                total += call(program.worker, program, source, target, scratch, end - left, last)
            if left <= least:
                seat, visited = seat + 1 if seat + 1 < threads else 0, visited + 1
        if board and total:
            fetch_and_add(Board(board).counters, _TOTAL, total)
        _fence()
        swap_float_mode(mode)
        return total

    return drive


@kernel
def leader() -> Callable[..., int]:
    def lead(
        board: Board,
        program: Program,
        source: int,
        target: int,
        scratch: int,
        threads: int,
        most: int,
    ) -> int:
        """Lead a job, and return 1 if helpers are still at work. With `threads=0`, only wait.

        `most` is the number of threads that the job's size is worth.
        """
        counters = board.counters
        if threads:
            board.program, board.source, board.target = program, source, target
            board.threads, board.least_blocks = threads, quotient(program.blocks, _PARTS * most) + 1
            while threads:
                threads -= 1
                write(counters, _TICKETS + threads * _SEAT_WORDS, 0)
            write(counters, _TOTAL, 0)
            exchange(counters, _SEATS, board.threads - 1)
            call(board.driver, program, source, target, scratch, board, 0)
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
                seat = fetch_and_add(counters, _SEATS, -1)
                if seat > 0:
                    program, source, target = board.program, board.source, board.target
                    call(board.driver, program, source, target, scratch, board, seat)
                    waited = 0
                fetch_and_add(counters, _ACTIVE, -1)
            _pause()
            waited += 1
        return 0

    return attend
