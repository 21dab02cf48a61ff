"""Bind a plan to its kernels, and run it. Importing this module loads LLVM."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.driving import (
    BRIEF_BYTES,
    GIL_SCRATCH,
    drive,
    most_threads,
)
from xlarray.engine.execution.shuffles import shuffles_for
from xlarray.engine.planning.loops import Loop
from xlarray.engine.planning.planner import plan_copy
from xlarray.engine.planning.plans import CopyPlan, Extent, Gatherer, Packing, Traffic
from xlarray.engine.planning.processor import processor_with
from xlarray.engine.planning.routes import ConversionStep
from xlarray.kernels import driver
from xlarray.kernels.compiler.loader import Kernel
from xlarray.kernels.copying import direct, gather, packing, shuffling, staging, store, transpose
from xlarray.kernels.copying.convert import converter
from xlarray.kernels.formats import BYTE, Format
from xlarray.kernels.machine import HAS_BYTE_SHUFFLE, VECTOR_BYTES
from xlarray.kernels.primitives.records import WordTable
from xlarray.kernels.program import STAGE_BYTES, TABLE_ENTRIES, Program

Offset = TypeVar("Offset", int, NDArray[np.int64], int | NDArray[np.int64])

PROCESSOR = processor_with(VECTOR_BYTES, HAS_BYTE_SHUFFLE)

_NO_LOOP = Loop(1, 0, 0)
_PLAIN_COPY = ConversionStep(BYTE, BYTE)  # copies any format as bytes
_GATHERERS: dict[str, Callable[..., Kernel]] = {
    "runs": gather.runs,
    "short_runs": gather.short_runs,
    "strided": gather.strided,
    "interleaved": gather.interleaved,
    "cells": gather.cells,
    "shuffled": shuffling.shuffled,
    "unpacked": packing.unpacked,
}


@functools.lru_cache(maxsize=1024)
def executable(
    loops: tuple[Loop, ...],
    source: Format,
    target: Format,
    saturate: bool,
    packed: Packing,
    traffic: Traffic,
) -> Executable:
    return Executable(plan_copy(loops, source, target, saturate, PROCESSOR, packed, traffic))


class Executable:
    """An executable is a copy plan, bound to its compiled kernels."""

    def __init__(self, plan: CopyPlan) -> None:
        self.plan = plan
        # Kernels address a packed side in bits: its addresses are scaled, and so is an element.
        self._source_scale, self._target_scale = (8 if bits else 1 for bits in plan.packing)
        self._source_step = plan.packing.source or plan.source.size
        self._target_step = plan.packing.target or plan.target.size
        self.program = self._staged(plan.gatherer) if plan.gatherer else self._direct()
        self.moved = plan.elements * (plan.source.size + plan.target.size)
        self.is_brief = self.moved <= BRIEF_BYTES
        self.most_threads = most_threads(plan.blocks, self.moved)

    def source_at(self, offset: Offset) -> tuple[Offset, bool]:
        """Convert an offset in elements to the kernels' unit. The flag is true if that is bits."""
        return offset * self._source_step, self._source_scale > 1

    def target_at(self, offset: Offset) -> tuple[Offset, bool]:
        return offset * self._target_step, self._target_scale > 1

    def run(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int) -> None:
        """Run the copy. The offsets count elements."""
        origin = source.address * self._source_scale + source_offset * self._source_step
        destination = target.address * self._target_scale + target_offset * self._target_step
        drive(self.program, origin, destination, self.most_threads, (source, target))

    def bound(self, source_offset: int, target_offset: int) -> Callable[[Buffer, Buffer], None]:
        """Return `run` with these offsets fixed.

        This saves Python calls, each of which costs as much as the copy of a tiny array.
        """
        if not self.is_brief or any(self.plan.packing):
            return lambda source, target: self.run(source, source_offset, target, target_offset)
        call, program, scratch = driver.driver().call_with_gil, self.program, GIL_SCRATCH.address
        origin, destination = source_offset * self._source_step, target_offset * self._target_step

        def run(source: Buffer, target: Buffer) -> None:
            call(program, source.address + origin, target.address + destination, scratch, 0, 0)

        return run

    def _direct(self) -> Program:
        plan, vector_bytes = self.plan, self.plan.processor.vector_bytes
        stride, scale = plan.unit.loops[0].source, 1
        source_size, target_size = plan.source.size, plan.target.size
        if plan.conversions:
            make = functools.partial(converter, *plan.conversions[0])
        elif stride != 1:
            make = functools.partial(gather.picker, source_size, stride)
        else:
            make = functools.partial(converter, *_PLAIN_COPY)
            scale, source_size, target_size = source_size, 1, 1
        return direct.DirectCopy(
            worker=direct.direct().address,
            blocks=plan.blocks,
            runs=self._loops(plan.outer),
            run_elements=plan.unit.total * scale,
            block_elements=plan.unit.share * scale,
            blocks_in_run=plan.unit.blocks,
            source_stride=stride * source_size,
            source_size=source_size,
            target_size=target_size,
            convert=make(vector_bytes, False).address,
            convert_streaming=make(vector_bytes, True).address if plan.streaming else 0,
            keeps_bytes=stride == 1 and not plan.conversions,
        )

    def _staged(self, gatherer: Gatherer) -> Program:
        plan = self.plan
        assert plan.stage_bytes <= STAGE_BYTES, plan
        assert max(plan.rows.largest, plan.columns.largest + plan.overlap) <= TABLE_ENTRIES, plan
        stages, staged = self._stages(gatherer)
        unit, row, layer = map(_innermost_loop, (plan.unit, plan.rows, plan.layers))
        staged_rows = (
            plan.rows.loops if plan.is_one_stretch else (Loop(TABLE_ENTRIES, 0, plan.pitch),)
        )
        return staging.StagedCopy(
            worker=staging.staged().address,
            blocks=plan.blocks,
            outer_loops=self._loops(plan.outer),
            layers=self._side(plan.layers, layer.source, layer.target),
            units=self._side(plan.unit, unit.source, unit.target),
            columns=self._side(plan.columns, 0, unit.length * unit.target),
            rows=self._side(plan.rows, row.source, 0),
            stages=stages,
            batching=staging.Batching(
                rows=plan.batch,
                least_rows=plan.rows.least,
                pitch=plan.pitch,
                staged_loops=_loop_table(staged_rows, 0, plan.source.size),
                is_one_stretch=plan.is_one_stretch,
                aligns=plan.aligns,
            ),
            unit_elements=plan.unit_elements,
            source_size=plan.source.size,
            staged_size=staged.size,
            target_size=plan.target.size,
            overlap=plan.overlap,
            misalignment=plan.misalignment,
            rows_repeat=plan.rows_repeat * self._target_step,
            rows_first=plan.rows_first,
            span_columns=plan.span_columns,
        )

    def _stages(self, gatherer: Gatherer) -> tuple[staging.Stages, Format]:
        """Return a staged copy's kernels, and the format in which the store receives a batch."""
        plan, conversions = self.plan, list(self.plan.conversions)
        if plan.packing.target:
            storer = packing.packed(plan.packing.target).address
        elif plan.spacing > 1:
            storer = store.scattered(plan.target.size).address
        elif plan.is_staged:
            last = conversions.pop() if conversions else _PLAIN_COPY
            storer = store.lines(*last, plan.streaming).address
        else:
            storer = 0
        vector_bytes = plan.processor.vector_bytes
        converters = [converter(*step, vector_bytes, False).address for step in conversions]
        stages = staging.Stages(
            gather=self._gatherer(gatherer, False),
            gather_streaming=self._gatherer(gatherer, True) if plan.streams_tiles else 0,
            gather_step=gatherer.step * self._source_step,
            gather_table=self._shuffles() if gatherer.name == "shuffled" else 0,
            **dict(zip(("convert", "convert_again"), converters, strict=False)),
            store=storer,
            store_step=plan.spacing * self._target_step,
        )
        return stages, conversions[-1].target if conversions else plan.source

    def _shuffles(self) -> shuffling.Shuffles:
        plan, size = self.plan, self.plan.source.size
        group = plan.rows.loops[0]._replace(length=plan.rows.least)
        loops = *plan.unit.loops, *plan.columns.loops
        return shuffles_for(loops, group, plan.unit_elements * size, size)

    def _gatherer(self, gatherer: Gatherer, streaming: bool) -> int:
        plan = self.plan
        if plan.tile is None:
            return _GATHERERS[gatherer.name](*gatherer.arguments).address
        prefetched = math.prod(plan.tile) if plan.prefetches else 0
        if plan.streaming and not streaming:
            prefetched //= 2  # the store does the rest
        return transpose.transposed(plan.tile, plan.piece, prefetched, streaming).address

    def _side(self, extent: Extent, source_stride: int, target_stride: int) -> staging.Side:
        return staging.Side(
            total=extent.total,
            share=extent.share,
            blocks=extent.blocks,
            loops=self._loops(extent.loops),
            source_stride=source_stride * self._source_step,
            target_stride=target_stride * self._target_step,
        )

    def _loops(self, loops: tuple[Loop, ...]) -> WordTable:
        return _loop_table(loops, self._source_step, self._target_step)


def _innermost_loop(extent: Extent) -> Loop:
    return extent.loops[0] if extent.loops else _NO_LOOP


def _loop_table(loops: tuple[Loop, ...], source_step: int, target_step: int) -> WordTable:
    words = []
    for length, source, target in (*loops, _NO_LOOP, _NO_LOOP):
        words += [length, source * source_step, target * target_step]
    return WordTable(words)
