"""Run a program on the driver; see `kernels.driver`. Importing this module loads LLVM."""

from __future__ import annotations

import sys
import time

from xlarray.engine import threads
from xlarray.engine.buffers import allocate_zeros, thread_scratch
from xlarray.kernels import driver
from xlarray.kernels.primitives.records import WORD, WordTable
from xlarray.kernels.program import SCRATCH_BYTES, Program

_NAP_SECONDS = 50e-6
# One helper is often awake already, so it pays for a smaller job than the others do.
_HEAD_START_BYTES = 1664 << 10
# A copy that moves no more keeps the GIL, which a busy thread would not give back for 5 ms.
BRIEF_BYTES = 64 << 10 if getattr(sys, "_is_gil_enabled", lambda: True)() else 0
GIL_SCRATCH = allocate_zeros(SCRATCH_BYTES)  # only the thread that holds the GIL may use it


def most_threads(blocks: int, moved_bytes: int) -> int:
    return min(blocks, threads.worthwhile(moved_bytes + _HEAD_START_BYTES))


def drive(program: Program, source: int, target: int, most: int, owners: object) -> int:
    """Run a program on up to `most` threads, and add up what its worker returns.

    `owners` keep the memory that it uses alive.
    """
    if most <= 1 or (count := threads.for_kernels(most)) == 1:
        return driver.driver().call(program, source, target, thread_scratch.address, 0, 0)

    pool, helpers = threads.find_helpers(count)
    # If we are interrupted the team is not put back, and stays with its helpers and its owners.
    kept = pool.per_thread.__dict__
    team = kept.pop("team", None) or _Helpers()
    team.job, team.wanted = (program, source, owners), helpers
    try:
        for _ in range(helpers - len(team.invited)):
            team.invited.append(None)
            pool.put(team.attend)
        scratch = thread_scratch.address
        is_busy = team.lead(team.board, program, source, target, scratch, count, most)
    finally:
        team.wanted = 0
    while is_busy:
        time.sleep(_NAP_SECONDS)  # a slow helper may need our core
        is_busy = team.lead(team.board, 0, 0, 0, 0, 0, 0)
    total = team.board.read("total")
    team.job, kept["team"] = None, team
    return total


class _Helpers:
    """A leading thread keeps a board, and counts the pool's helpers that it has invited there."""

    def __init__(self) -> None:
        counters = WordTable(bytes(driver.COUNTER_WORDS * WORD))
        self.board = driver.Board(counters=counters, driver=driver.driver().address)
        self.lead, self._attend = driver.leader().call, driver.helper().call
        self.wanted = 0
        self.invited: list[None] = []  # a count that threads can change without a lock
        self.job: object = None

    def attend(self) -> None:
        while True:
            try:
                self._attend(self.board, thread_scratch.address)
            except MemoryError:  # without scratch memory, leave the work to the others
                return
            finally:
                self.invited.pop()
            # While this thread waited for the GIL, a new job may have counted on it.
            if len(self.invited) >= self.wanted:
                return
            self.invited.append(None)
