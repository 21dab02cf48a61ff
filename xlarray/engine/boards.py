"""Running a copy on several threads; see `kernels.sharing`. Importing this module loads Numba."""

from __future__ import annotations

import time

from xlarray.engine import threads
from xlarray.engine.buffers import allocate_zeros, thread_scratch
from xlarray.kernels import copy, sharing

_NAP_SECONDS = 50e-6


class _Board:
    """Where one thread meets the helpers of one pool."""

    def __init__(self) -> None:
        self.memory = allocate_zeros(sharing.BOARD_BYTES)
        self.lead, self._attend = sharing.leader().call, sharing.helper().call
        self.driver = copy.driver().address
        self.wanted = 0
        self.invited: list[None] = []  # a count that threads can change without a lock
        self.job: object = None

    def attend(self) -> None:
        while True:
            try:
                self._attend(self.memory.address, thread_scratch.address)
            except MemoryError:  # without scratch memory, leave the work to the others
                return
            finally:
                self.invited.pop()
            # While this thread waited for the GIL, a new job may have counted on it.
            if len(self.invited) >= self.wanted:
                return
            self.invited.append(None)


def run_shared(program: int, source: int, target: int, count: int, owners: object) -> None:
    """`owners` keep the program and both buffers alive."""
    pool, helpers = threads.find_helpers(count)
    # If we are interrupted the board is not put back, and stays with its helpers and its owners.
    board = vars(pool.per_thread).pop("board", None) or _Board()
    board.job, board.wanted = owners, helpers
    try:
        for _ in range(helpers - len(board.invited)):
            board.invited.append(None)
            pool.put(board.attend)
        job = board.memory.address, board.driver, program, source, target, thread_scratch.address
        active = board.lead(*job, count)
    finally:
        board.wanted = 0
    while active:
        time.sleep(_NAP_SECONDS)  # a slow helper may need our core
        active = board.lead(*job, 0)
    board.job, pool.per_thread.board = None, board
