"""Sharing a copy among threads through a *board* in memory, without Python.

Waking a thread takes as long as copying a megabyte. So a helper that has finished watches the board
a little longer, and joins the next copy within a microsecond if one comes.

The leader writes the job, opens some seats, works, closes the seats, and waits until no helper is
active. A helper counts itself active *before* it asks for a seat. So either the leader waits for
it, or it finds the seats closed and reads nothing.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.machine import IS_ARM, IS_X86
from xlarray.kernels.memory import call, fetch_and_add, read, write
from xlarray.kernels.program import WORD
from xlarray.kernels.vectors import INT32, INT64, Builder, Value, call_intrinsic, pointer

_SEATS, _ACTIVE, _DRIVER, _PROGRAM, _SOURCE, _TARGET, _THREADS = range(7)
_TICKETS = 16  # on a line of its own
BOARD_BYTES = 24 * WORD
_PATIENCE = 2048  # pauses, which is 30 to 150 microseconds


def _place(builder: Builder, board: Value, index: Value) -> Value:
    return builder.gep(pointer(builder, board, INT64), [index])


@primitive
def _look(builder: Builder, board: Value, index: Value) -> Value:
    return builder.load_atomic(_place(builder, board, index), "seq_cst", WORD)


@primitive
def _set(builder: Builder, board: Value, index: Value, value: Value) -> Value:
    return builder.atomic_rmw("xchg", _place(builder, board, index), value, "seq_cst")


@primitive
def _pause(builder: Builder) -> None:
    if IS_X86:
        call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        call_intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


@kernel
def leader() -> Callable[..., int]:
    def lead(
        board: int, driver: int, program: int, source: int, target: int, scratch: int, threads: int
    ) -> int:
        """The number of helpers that are still at work. With no threads, it only waits."""
        if threads:
            write(board, _DRIVER, driver)
            write(board, _PROGRAM, program)
            write(board, _SOURCE, source)
            write(board, _TARGET, target)
            write(board, _THREADS, threads)
            write(board, _TICKETS, 0)
            _set(board, _SEATS, threads - 1)
            call(driver, program, source, target, scratch, board + _TICKETS * WORD, threads)
            _set(board, _SEATS, 0)
        waited = 0
        while waited < _PATIENCE and _look(board, _ACTIVE):
            _pause()
            waited += 1
        return _look(board, _ACTIVE)

    return lead


@kernel
def helper() -> Callable[..., int]:
    def attend(board: int, scratch: int) -> int:
        waited = 0
        while waited < _PATIENCE:
            if _look(board, _SEATS) > 0:
                fetch_and_add(board, _ACTIVE, 1)
                if fetch_and_add(board, _SEATS, -1) > 0:
                    call(
                        read(board, _DRIVER),
                        read(board, _PROGRAM),
                        read(board, _SOURCE),
                        read(board, _TARGET),
                        scratch,
                        board + _TICKETS * WORD,
                        read(board, _THREADS),
                    )
                    waited = 0
                fetch_and_add(board, _ACTIVE, -1)
            _pause()
            waited += 1
        return 0

    return attend
