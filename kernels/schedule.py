"""The worker for jobs that are many calls: a join of copies, or a pass over blocks of an array.

A *schedule* is a table of steps, and each of its blocks is some steps in a row. A step calls a
kernel with up to six arguments. Each is an offset from one of the job's *bases*, which are given
when it is run, so one schedule serves any buffers. Two bases are always there: zero, for plain
numbers, and the scratch memory of whichever thread takes the step.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, subroutine
from xlarray.kernels.primitives.memory import call, exchange, observe, read
from xlarray.kernels.primitives.records import WORD
from xlarray.kernels.program import Program

ARGUMENTS = 6
KERNEL, OFFSETS, BASES = 0, 1, 1 + ARGUMENTS  # the words of a step
STEP_WORDS = BASES + ARGUMENTS
# The table of bases. The entry for scratch memory is not needed, and holds the signal to stop.
ZERO, SCRATCH, FIRST_GIVEN = range(3)


class Steps(Program):
    steps: int
    starts: int  # the index of each block's first step, and then the number of steps
    stops_early: int  # 1 to begin no more steps once one has returned anything but 0


@subroutine
def _argument(step: int, position: int, bases: int, scratch: int) -> int:
    base = read(step, BASES + position)
    return read(step, OFFSETS + position) + (scratch if base == SCRATCH else read(bases, base))


@kernel
def scheduled() -> Callable[..., int]:
    def work(program: Steps, bases: int, _: int, scratch: int, first: int, last: int) -> int:
        step = program.steps + read(program.starts, first) * STEP_WORDS * WORD
        end = program.steps + read(program.starts, last) * STEP_WORDS * WORD
        total = 0
        while step < end and not observe(bases, SCRATCH):
            result = call(
                read(step, KERNEL),
                _argument(step, 0, bases, scratch),
                _argument(step, 1, bases, scratch),
                _argument(step, 2, bases, scratch),
                _argument(step, 3, bases, scratch),
                _argument(step, 4, bases, scratch),
                _argument(step, 5, bases, scratch),
            )
            if result and program.stops_early:
                exchange(bases, SCRATCH, 1)
            total += result
            step += STEP_WORDS * WORD
        return total

    return work
