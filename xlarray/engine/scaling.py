"""Quantising and dequantising: arrays of codes in which each block has a scale.

The kernels see one *tile* at a time: a box of the array, dense and row-major, with the scales of
the blocks that it touches. Scales are f32 here, whatever type they are stored in.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source, read_box, row_major_order
from xlarray.engine.buffers import Buffer, thread_scratch
from xlarray.engine.views import View
from xlarray.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from xlarray.kernels.program import SLOT_BYTES
from xlarray.kernels.records import Record, Table
from xlarray.shape.boxes import Box
from xlarray.shape.tiling import row_major_strides

if TYPE_CHECKING:
    from xlarray.engine.schedules import Schedule

LARGEST_TILE_BYTES = SLOT_BYTES
_SHORTEST_ROW = 512  # elements
Scales: TypeAlias = NDArray[np.float32]


def working_format(form: Format) -> Format:
    """What values are read as. Three formats have kernels; the others are converted to f32."""
    return form if form in (BFLOAT16, FLOAT16) else FLOAT32


def covering(box: Box, block: tuple[int, ...]) -> Box:
    """The blocks that a box touches, as a box of the scales."""
    start = tuple(low // extent for low, extent in zip(box.start, block, strict=True))
    limit = tuple(-(-high // extent) for high, extent in zip(box.limit, block, strict=True))
    return Box.between(start, limit)


class _Pass(NamedTuple):
    """What is done to each tile: the addresses of `kernels.scaling`'s steps, or 0."""

    measure: int = 0
    choose: int = 0
    apply: int = 0


class Quantizer(NamedTuple):
    """`rounding` is "floor" or "ceil" for scales that are powers of two, and otherwise None."""

    source: Format
    code: Format
    block: tuple[int, ...]
    rounding: str | None

    def run(self, source: Source, codes: View, target: Buffer, scales: Scales) -> None:
        """Fill `target`, and `scales`, which are dense and start as zeros."""
        from xlarray.kernels import scaling

        choose = scaling.chooser(self.source, self.code, self.rounding)
        encode = scaling.encoder(self.source, self.code).address
        buffers = source.buffer, target, Buffer.borrow(scales)

        def sweep(steps: _Pass) -> None:
            _sweeping(source.view, self.source, codes, self.block, steps).run(buffers)

        if (
            math.prod(_least_tile(codes.dimensions, self.block)) * self.source.size
            <= LARGEST_TILE_BYTES
        ):
            sweep(_Pass(scaling.measurer(self.source, False).address, choose.address, encode))
            return
        # Blocks this large are shared among threads, and read twice.
        sweep(_Pass(measure=scaling.measurer(self.source, True).address))
        choose.call(buffers[2].address, scales.size, thread_scratch.address)
        sweep(_Pass(apply=encode))


class Dequantizer(NamedTuple):
    """Multiplies codes by the scales of their blocks."""

    code: Format
    block: tuple[int, ...]
    saturate: bool = False

    def tile(self, box: Box, codes: Buffer, scales: Buffer, values: View, target: Buffer) -> None:
        """Write the values of any box, given the scales of the blocks that it touches."""
        from xlarray.kernels.scaling import sweeper

        phases = Box(tuple(map(int.__mod__, box.start, self.block)), box.dimensions)
        counts = covering(box, self.block).dimensions
        tile = _tile(phases, self.block, self.code, values, counts, self._pass(values))
        destination = target.address + values.offset * values.format.size
        sweeper().call(tile, codes.address, destination, scales.address, thread_scratch.address)

    def run(self, codes: Source, scales: Source, values: View, target: Buffer) -> None:
        factors = read_box(scales, Box.whole(scales.view.dimensions))
        schedule = _sweeping(codes.view, self.code, values, self.block, self._pass(values))
        schedule.run([codes.buffer, target, factors])

    def _pass(self, values: View) -> _Pass:
        from xlarray.kernels.scaling import decoder

        return _Pass(apply=decoder(self.code, values.format, self.saturate).address)


def _least_tile(dimensions: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """The smallest tile of whole blocks whose rows are worth a kernel's call."""
    if not block:
        return ()
    return *block[:-1], min(-(-_SHORTEST_ROW // block[-1]) * block[-1], dimensions[-1])


@functools.lru_cache(maxsize=64)
def _sweeping(
    view: View, form: Format, results: View, block: tuple[int, ...], steps: _Pass
) -> Schedule:
    """A pass over all tiles. Its buffers are those of the view, the results and the scales."""
    from xlarray.engine.scans import Reading, scan
    from xlarray.engine.schedules import SCRATCH, Place, ScheduleWriter
    from xlarray.kernels.scaling import sweeper

    writer, order, size = ScheduleWriter(), row_major_order(len(block)), results.format.size
    counts = covering(Box.whole(view.dimensions), block).dimensions
    granule = _least_tile(view.dimensions, block) if steps.choose else None
    for family, (tiles,) in scan(
        writer, [Reading(view, form)], order, granule=granule, walls=block
    ):
        targets = Place.in_buffer(1, (results.offset + family.offsets(results.strides)) * size)
        scales = Place.in_buffer(2, family.offsets(row_major_strides(counts), block) * FLOAT32.size)
        tile = _tile(family.first, block, form, results, counts, steps)
        writer.call(family.numbers, sweeper().address, tile, tiles, targets, scales, SCRATCH)
    return writer.finish(view.count * (form.size + size))


class _Axis(NamedTuple):
    size: int
    extent: int  # of a block
    phase: int  # how far into its block the tile starts
    target_stride: int
    scale_stride: int


@functools.lru_cache(maxsize=64)
def _tile(
    box: Box,
    block: tuple[int, ...],
    form: Format,
    results: View,
    counts: tuple[int, ...],
    steps: _Pass,
) -> Record:
    """The sweeper's record for a box. The scales are row-major, with the dimensions `counts`."""
    from xlarray.kernels.scaling import Sweep

    phases = map(int.__mod__, box.start, block)
    axes = map(_Axis, box.dimensions, block, phases, results.strides, row_major_strides(counts))
    *outer, last = _folded(list(axes))
    targets = scales = np.zeros(1, np.int64)
    for size, extent, phase, target_stride, scale_stride in outer:
        indices = np.arange(size)
        targets = np.add.outer(targets, indices * target_stride).ravel()
        scales = np.add.outer(scales, (indices + phase) // extent * scale_stride).ravel()
    rows = np.argsort(scales, kind="stable")  # so that each band's rows follow one another
    return Sweep(
        **steps._asdict(),
        rows=len(rows),
        source_rows=Table((rows * (last.size * form.size)).tobytes()),
        target_rows=Table((targets[rows] * results.format.size).tobytes()),
        scale_rows=Table((scales[rows] * FLOAT32.size).tobytes()),
        columns=last.size,
        width=last.extent,
        phase=last.phase,
        source_size=form.size,
        target_size=results.format.size,
    )


def _folded(axes: list[_Axis]) -> list[_Axis]:
    """Join the last axes where blocks allow it, so that short rows become one long row."""
    size, extent, phase, *_ = axes.pop() if axes else (1, 1, 0)
    while axes and axes[-1].target_stride == size:
        rows, height, start, *_ = axes[-1]
        if phase + size <= extent:
            extent, phase = height * size, start * size
        elif height > 1 or phase or size % extent:
            break
        size *= rows
        axes.pop()
    return [*axes, _Axis(size, extent, phase, 1, 1)]
