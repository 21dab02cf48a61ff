"""Running plans: binding one to its kernels, and sharing its blocks among threads.

Importing this module loads Numba.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable
from typing import Any

from xlarray.engine import threads
from xlarray.engine.boards import run_shared
from xlarray.engine.buffers import Buffer, thread_scratch
from xlarray.engine.loops import Loop
from xlarray.engine.planner import plan_copy
from xlarray.engine.plans import CopyPlan, Gatherer, Packing
from xlarray.engine.routes import Conversion
from xlarray.kernels import copy, gather, packing, staging, store, transpose
from xlarray.kernels.convert import converter
from xlarray.kernels.formats import BYTE, Format
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.program import STAGE_BYTES, TABLE_ENTRIES, Program

# One helper is often awake already, so it pays for a smaller copy than the others do.
_HEAD_START_BYTES = 1280 << 10

_GATHERERS: dict[str, Any] = {
    "runs": gather.runs,
    "strided": gather.strided,
    "interleaved": gather.interleaved,
    "cells": gather.cells,
    "transposed": transpose.transposed,
    "unpacked": packing.unpacked,
}


@functools.lru_cache(maxsize=1024)
def executable(
    loops: tuple[Loop, ...],
    source: Format,
    target: Format,
    saturate: bool,
    packed: Packing,
    streams: bool,
) -> Executable:
    return Executable(plan_copy(loops, source, target, saturate, VECTOR_BYTES, packed, streams))


def most_threads(blocks: int, moved_bytes: int) -> int:
    return min(blocks, threads.worthwhile(moved_bytes + _HEAD_START_BYTES))


def drive(program: int, source: int, target: int, most: int, owners: object) -> None:
    """Run a program on up to `most` threads. `owners` keep all that it uses alive."""
    if (count := threads.available(most)) > 1:
        run_shared(program, source, target, count, owners)
    else:
        copy.driver().call(program, source, target, thread_scratch.address, 0, 1)


class Executable:
    """A plan with its kernels compiled."""

    def __init__(self, plan: CopyPlan) -> None:
        self.plan = plan
        # Kernels address a packed side in bits: its addresses are scaled, and so is an element.
        self._source_scale, self._target_scale = (8 if bits else 1 for bits in plan.packing)
        self._source_step = plan.packing.source or plan.source.size
        self._target_step = plan.packing.target or plan.target.size
        self._tables: list[array[int]] = []
        program = self._staged(plan.gatherer) if plan.gatherer else self._direct()
        self._program = self._table(list(program))
        self.moved = plan.elements * (plan.source.size + plan.target.size)
        self._most_threads = most_threads(plan.blocks, self.moved)

    def arguments(
        self, source: Buffer, source_offset: int, target: Buffer, target_offset: int
    ) -> tuple[int, int, int]:
        """The addresses of the program, the source and the target. The offsets count elements."""
        origin = source.address * self._source_scale + source_offset * self._source_step
        destination = target.address * self._target_scale + target_offset * self._target_step
        return self._program, origin, destination

    def run(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int) -> None:
        arguments = self.arguments(source, source_offset, target, target_offset)
        drive(*arguments, self._most_threads, (self, source, target))

    def bound(self, source_offset: int, target_offset: int) -> Callable[[Buffer, Buffer], None]:
        """`run` at these offsets. For a tiny array, each Python call costs as much as the copy."""
        if self._most_threads > 1 or any(self.plan.packing):
            return lambda source, target: self.run(source, source_offset, target, target_offset)
        call = copy.driver().call
        origin, destination = source_offset * self._source_step, target_offset * self._target_step

        def run(source: Buffer, target: Buffer) -> None:
            first, second = source.address + origin, target.address + destination
            call(self._program, first, second, thread_scratch.address, 0, 1)

        return run

    def _direct(self) -> Program:
        plan = self.plan
        stride, scale = plan.unit.loops[0].source, 1
        source_size, target_size = plan.source.size, plan.target.size
        if plan.conversions:
            make = functools.partial(converter, *plan.conversions[0])
        elif stride != 1:
            make = functools.partial(gather.picker, source_size, stride)
        else:
            # A plain copy is one of bytes, whatever the format.
            make = functools.partial(converter, *Conversion(BYTE, BYTE))
            scale, source_size, target_size = source_size, 1, 1
        return Program(
            worker=copy.direct().address,
            blocks=plan.blocks,
            outer_loops=self._loops(plan.outer),
            units=plan.unit.total * scale,
            unit_share=plan.unit.share * scale,
            unit_blocks=plan.unit.blocks,
            unit_source_stride=stride * source_size,
            convert=make(plan.vector_bytes, False).address,
            convert_streaming=make(plan.vector_bytes, True).address if plan.streaming else 0,
            keeps_bytes=stride == 1 and not plan.conversions,
            source_size=source_size,
            target_size=target_size,
        )

    def _staged(self, gatherer: Gatherer) -> Program:
        plan = self.plan
        source_size, target_size = plan.source.size, plan.target.size
        assert plan.stage_bytes <= STAGE_BYTES, plan
        assert max(plan.rows.largest, plan.columns.largest) <= TABLE_ENTRIES, plan

        if plan.packing.target:
            storer = packing.packed(plan.packing.target).address
        elif plan.spacing > 1:
            storer = store.scattered(target_size).address
        elif plan.is_staged:
            storer = store.lines(plan.streaming).address
        else:
            storer = 0
        level = 2 if plan.narrows else 1
        converters = [
            converter(*step, plan.vector_bytes, False, level).address for step in plan.conversions
        ] + [0, 0]
        (unit,) = plan.unit.loops
        return Program(
            worker=staging.staged().address,
            blocks=plan.blocks,
            outer_loops=self._loops(plan.outer),
            units=plan.unit.total,
            unit_share=plan.unit.share,
            unit_blocks=plan.unit.blocks,
            columns=plan.columns.total,
            column_share=plan.columns.share,
            column_blocks=plan.columns.blocks,
            rows=plan.rows.total,
            row_share=plan.rows.share,
            row_blocks=plan.rows.blocks,
            unit_source_stride=unit.source * self._source_step,
            unit_target_stride=unit.target * self._target_step,
            column_loops=self._loops(plan.columns.loops),
            column_target_stride=unit.length * unit.target * self._target_step,
            row_loops=self._loops(plan.rows.loops),
            row_source_stride=plan.rows.loops[0].source * self._source_step
            if plan.rows.loops
            else 0,
            narrow=staging.narrower().address if plan.narrows else 0,
            gather=_GATHERERS[gatherer.name](*gatherer.arguments).address,
            gather_step=gatherer.step * self._source_step,
            convert=converters[0],
            convert_again=converters[1],
            store=storer,
            store_step=plan.spacing * self._target_step,
            source_size=source_size,
            gathered_size=plan.gathered_size,
            target_size=target_size,
            unit_elements=plan.unit_elements,
            pitch=plan.pitch,
            overlap=plan.overlap,
            misalignment=plan.misalignment,
            prefetches=plan.prefetches,
            rows_first=plan.rows_first,
            batch=plan.batch,
            least_batch=plan.rows.least,
            aligns=plan.aligns,
            slots=plan.slots,
            slot_size=plan.slot_size,
        )

    def _loops(self, loops: tuple[Loop, ...]) -> int:
        words = []
        for length, source, target in loops or [Loop(1, 0, 0)]:
            words += [length, source * self._source_step, target * self._target_step]
        return self._table(words)

    def _table(self, words: list[int]) -> int:
        self._tables.append(array("q", words))
        return self._tables[-1].buffer_info()[0]
