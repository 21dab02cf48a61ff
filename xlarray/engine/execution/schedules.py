"""Write a schedule of kernel calls; see `kernels.schedule`. Importing this module loads LLVM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.driving import drive, most_threads
from xlarray.kernels import schedule
from xlarray.kernels.primitives.records import Record, WordTable
from xlarray.kernels.program import Program

# Steps that are added together share one number, or have one each.
Numbers: TypeAlias = int | NDArray[np.int64]

_EXTRAS = 3


class Place(NamedTuple):
    """A place is an address, as an offset from one of the bases that a schedule is run with."""

    base: Numbers
    offset: Numbers = 0

    @classmethod
    def in_buffer(cls, index: Numbers, offset: Numbers = 0, in_bits: Numbers = 0) -> Place:
        return cls(schedule.FIRST_GIVEN + _EXTRAS + 2 * index + in_bits, offset)

    @classmethod
    def extra(cls, index: int, offset: Numbers = 0) -> Place:
        """Name one of the few buffers that a job has beside its arrays."""
        assert index < _EXTRAS
        return cls(schedule.FIRST_GIVEN + index, offset)

    def moved_by(self, offset: Numbers) -> Place:
        return Place(self.base, self.offset + offset)


SCRATCH = Place(schedule.SCRATCH)


class ScheduleWriter:
    """Add steps for many blocks at once. Each block runs its steps in the order they were added."""

    def __init__(self) -> None:
        self._blocks: list[NDArray[np.int64]] = []
        self._steps: list[NDArray[np.int64]] = []
        self._owners: list[object] = []

    def call(self, blocks: NDArray[np.int64], kernel: Numbers, *arguments: Place | Numbers) -> None:
        steps = np.zeros((len(blocks), schedule.STEP_WORDS), np.int64)
        steps[:, schedule.KERNEL] = kernel
        for position, argument in enumerate(arguments):
            base, offset = argument if isinstance(argument, Place) else (schedule.ZERO, argument)
            steps[:, schedule.BASES + position] = base
            steps[:, schedule.OFFSETS + position] = offset
        self._blocks.append(blocks)
        self._steps.append(steps)
        self._owners += [
            argument for argument in arguments if isinstance(argument, Record | WordTable)
        ]

    def run_whole(
        self, blocks: NDArray[np.int64], program: Program, source: Place, target: Place | Numbers
    ) -> None:
        self.call(blocks, program.worker, program, source, target, SCRATCH, 0, program.blocks)

    def finish(self, moved_bytes: int, *, stops_early: bool = False) -> Schedule:
        """Build the schedule. The blocks must be numbered from 0, without gaps."""
        blocks = np.concatenate([np.empty(0, np.int64), *self._blocks])
        steps = np.concatenate([np.empty((0, schedule.STEP_WORDS), np.int64), *self._steps])
        order = np.argsort(blocks, kind="stable")
        starts = np.concatenate([[0], np.cumsum(np.bincount(blocks))]).astype(np.int64)
        program = schedule.Steps(
            worker=schedule.scheduled().address,
            blocks=len(starts) - 1,
            steps=WordTable(steps[order].tobytes()),
            starts=WordTable(starts.tobytes()),
            stops_early=stops_early,
        )
        most = most_threads(program.blocks, moved_bytes)
        return Schedule(program, most, self._owners, steps.nbytes + starts.nbytes)


class Schedule(NamedTuple):
    program: Program
    most_threads: int
    owners: object  # keeps the records alive that steps point to
    byte_size: int

    def run(self, buffers: Sequence[Buffer], extras: Sequence[Buffer] = ()) -> int:
        """Run all blocks, and return the sum of their steps' results."""
        bases = [0] * (schedule.FIRST_GIVEN + _EXTRAS)
        for index, extra in enumerate(extras):
            bases[schedule.FIRST_GIVEN + index] = extra.address
        for buffer in buffers:
            bases += buffer.address, 8 * buffer.address
        return drive(self.program, WordTable(bases), 0, self.most_threads, (self, buffers, extras))
