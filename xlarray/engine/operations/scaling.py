"""Quantising and dequantising: arrays of codes in which each block has a scale.

The kernels see one *tile* at a time: a box of the array, dense and row-major, with the scales of
the blocks that it touches. Scales and zero points are f32 here, whatever type they are stored in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source, row_major_order
from xlarray.engine.buffers import Buffer, thread_scratch
from xlarray.engine.copies import convert_bits
from xlarray.engine.views import View
from xlarray.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, Format, float_bits
from xlarray.kernels.primitives.records import Record, WordTable
from xlarray.kernels.program import SLOT_BYTES
from xlarray.kernels.scaling.codecs import Codes, ScaleRule, ScalingParameters
from xlarray.shape.boxes import Box
from xlarray.shape.storage.tiling import row_major_strides

if TYPE_CHECKING:
    from xlarray.engine.execution.schedules import Schedule
    from xlarray.kernels.compiler.loader import Kernel

LARGEST_TILE_BYTES = SLOT_BYTES
_SHORTEST_ROW = 512  # elements
_GRAINS = 32, 16, 1  # where so many columns always share a scale, the kernels load it once
_NARROW = 16, 32  # the widths of block that are measured by kernels of their own


def working_format(form: Format) -> Format:
    """What values are read as. Three formats have kernels; the others are converted to f32."""
    return form if form in (BFLOAT16, FLOAT16) else FLOAT32


def covering(box: Box, block: tuple[int, ...]) -> Box:
    """The blocks that a box touches, as a box of the scales."""
    start = tuple(low // extent for low, extent in zip(box.start, block, strict=True))
    limit = tuple(-(-high // extent) for high, extent in zip(box.limit, block, strict=True))
    return Box.between(start, limit)


class Factors(NamedTuple):
    """What turns codes into values. Scales and zero points are dense, with one for each block."""

    scales: Buffer
    zero_points: Buffer | None = None
    # Of the whole array, for every scale:
    multiplier: float = 1
    divisor: float = 1
    levels: NDArray[np.float32] | None = None  # what each of 16 codes stands for
    groups: NDArray[np.int64] | None = None  # each column's, if they are in no order

    def parameters(self) -> ScalingParameters:
        levels = (
            b"" if self.levels is None else self.levels.view(np.uint8).reshape(16, 4).T.tobytes()
        )
        return ScalingParameters(
            zero_points=(self.zero_points or self.scales).address - self.scales.address,
            multiplier=float_bits(self.multiplier),
            divisor=float_bits(self.divisor),
            levels=WordTable(levels) if levels else 0,
            groups=0 if self.groups is None else WordTable(self.groups.tobytes()),
        )


class _Pass(NamedTuple):
    """What is done to each tile: the addresses of `kernels.scaling`'s steps, or 0."""

    source_bits: int
    target_bits: int
    measure: int = 0
    measure_negative: int = 0
    choose: int = 0
    # This step's kernel depends on the tile too. So it is what makes one, and the first arguments.
    apply: tuple[Callable[..., Kernel], tuple[Hashable, ...]] | None = None


class Quantizer(NamedTuple):
    """Codes that share bytes need blocks whose width is even."""

    codes: Codes
    block: tuple[int, ...]
    rule: ScaleRule

    def run(self, source: Source, target: Buffer, divisor: float = 1) -> NDArray[np.float32]:
        """Fill `target`, row-major. Returns the scales and, if any, the zero points, stacked."""
        from xlarray.kernels.scaling import applying, choosing

        form, dimensions = source.format, source.view.dimensions
        counts = covering(Box.whole(dimensions), self.block).dimensions
        found = np.zeros((2 if self.codes.has_zero_points else 1, *counts), np.float32)
        factors = Factors(Buffer.borrow(found[:1]), Buffer.borrow(found[-1:]), divisor=divisor)
        choose = choosing.chooser(form, self.codes, self.rule)
        encode = _Pass(
            form.bits, self.codes.stored_bits, apply=(applying.encoder, (form, self.codes))
        )
        results = View.dense(self.codes.format, dimensions, row_major_order(len(dimensions)))

        def sweep(steps: _Pass) -> None:
            _sweep(source, results, target, self.block, steps, factors)

        if math.prod(_least_tile(dimensions, self.block)) * form.size <= LARGEST_TILE_BYTES:
            steps = self._measuring(encode, form, is_shared=False)
            sweep(steps._replace(choose=choose.address))
            return found
        # Blocks this large are shared among threads, and read twice.
        sweep(self._measuring(encode._replace(apply=None), form, is_shared=True))
        scales, count = factors.scales.address, math.prod(counts)
        choose.call(scales, count, thread_scratch.address, factors.parameters())
        sweep(encode)
        return found

    def _measuring(self, steps: _Pass, form: Format, is_shared: bool) -> _Pass:
        from xlarray.kernels.scaling.measuring import measurer

        narrow = self.block[-1] if self.block and self.block[-1] in _NARROW else 0
        if not self.codes.has_zero_points:
            return steps._replace(measure=measurer(form, 0, is_shared, narrow).address)
        positive, negative = (measurer(form, sign, is_shared, narrow).address for sign in (1, -1))
        return steps._replace(measure=positive, measure_negative=negative)


def largest_magnitude(source: Source) -> float:
    """Of a view that is not empty. It is NaN if any element is."""
    from xlarray.kernels.scaling.measuring import measurer

    form, dimensions, found = source.format, source.view.dimensions, np.zeros(1, np.uint32)
    steps, factors = _Pass(form.bits, 0, measurer(form, 0, True, 0).address), Buffer.borrow(found)
    nowhere = View.dense(form, dimensions, row_major_order(len(dimensions)))
    _sweep(source, nowhere, factors, dimensions, steps, Factors(factors))
    return float(convert_bits(found.astype(f"u{form.size}"), form, FLOAT32).view(np.float32)[0])


class Dequantizer(NamedTuple):
    codes: Codes
    block: tuple[int, ...]
    saturate: bool = False

    def tile(self, box: Box, codes: Buffer, factors: Factors, values: View, target: Buffer) -> None:
        """Write the values of a box of whole bytes, given the factors of the blocks it touches.

        With `groups`, a block is as wide as the array, and a row has the scales of all groups.
        """
        from xlarray.kernels.scaling.sweeping import sweeper

        phases = Box(tuple(map(int.__mod__, box.start, self.block)), box.dimensions)
        counts = covering(box, self.block).dimensions
        if is_grouped := factors.groups is not None:
            phases = phases._replace(start=(*phases.start[:-1], 0))
            counts = *counts[:-1], factors.scales.size // FLOAT32.size // math.prod(counts[:-1])
        tile = _tile(phases, self.block, values, counts, self._pass(values), not is_grouped)
        destination = target.address + values.offset * values.format.size
        scales, scratch = factors.scales.address, thread_scratch.address
        sweeper().call(tile, codes.address, destination, scales, scratch, factors.parameters())

    def run(self, codes: Source, factors: Factors, values: View, target: Buffer) -> None:
        _sweep(codes, values, target, self.block, self._pass(values), factors)

    def _pass(self, values: View) -> _Pass:
        from xlarray.kernels.scaling.applying import decoder

        decode = decoder, (self.codes, values.format, self.saturate)
        return _Pass(self.codes.stored_bits, 8 * values.format.size, apply=decode)


def _sweep(
    source: Source,
    results: View,
    target: Buffer,
    block: tuple[int, ...],
    steps: _Pass,
    factors: Factors,
) -> None:
    parameters = factors.parameters()
    record = Buffer((parameters, factors), parameters, 0)
    schedule = _sweeping(source.view, source.format, results, block, steps)
    schedule.run([source.buffer, target, factors.scales, record])


def _least_tile(dimensions: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """The smallest tile of whole blocks whose rows are worth a kernel's call."""
    if not block:
        return ()
    return *block[:-1], min(-(-_SHORTEST_ROW // block[-1]) * block[-1], dimensions[-1])


@functools.lru_cache(maxsize=64)
def _sweeping(
    view: View, form: Format, results: View, block: tuple[int, ...], steps: _Pass
) -> Schedule:
    """A pass over all tiles. Its buffers hold the view, the results, scales and parameters."""
    from xlarray.engine.execution.schedules import SCRATCH, Place, ScheduleWriter
    from xlarray.engine.scans import Reading, scan
    from xlarray.kernels.scaling.sweeping import sweeper

    writer, order, bits = ScheduleWriter(), row_major_order(len(block)), steps.target_bits
    counts = covering(Box.whole(view.dimensions), block).dimensions
    granule = _least_tile(view.dimensions, block) if steps.choose else None
    for family, (tiles,) in scan(
        writer, [Reading(view, form)], order, granule=granule, walls=block
    ):
        targets = Place.in_buffer(1, (results.offset + family.offsets(results.strides)) * bits // 8)
        scales = Place.in_buffer(2, family.offsets(row_major_strides(counts), block) * FLOAT32.size)
        tile = _tile(family.first, block, results, counts, steps, True)
        places = tiles, targets, scales, SCRATCH, Place.in_buffer(3)
        writer.call(family.numbers, sweeper().address, tile, *places)
    return writer.finish(view.count * (steps.source_bits + bits) // 8)


class _BlockedAxis(NamedTuple):
    size: int
    extent: int  # of a block
    phase: int  # how far into its block the tile starts
    target_stride: int
    scale_stride: int


@functools.lru_cache(maxsize=64)
def _tile(
    box: Box,
    block: tuple[int, ...],
    results: View,
    counts: tuple[int, ...],
    steps: _Pass,
    is_in_order: bool,
) -> Record:
    """The sweeper's record for a box. The scales are row-major, with the dimensions `counts`."""
    from xlarray.kernels.scaling.sweeping import Sweep

    phases = map(int.__mod__, box.start, block)
    axes = map(
        _BlockedAxis, box.dimensions, block, phases, results.strides, row_major_strides(counts)
    )
    *outer, last = _folded(list(axes)) if is_in_order else axes
    targets = scales = np.zeros(1, np.int64)
    for size, extent, phase, target_stride, scale_stride in outer:
        indices = np.arange(size)
        targets = np.add.outer(targets, indices * target_stride).ravel()
        scales = np.add.outer(scales, (indices + phase) // extent * scale_stride).ravel()
    rows = np.argsort(scales, kind="stable")  # so that each band's rows follow one another
    is_one_block = last.phase + last.size <= last.extent
    common = _GRAINS[0] if is_one_block else math.gcd(last.size, last.extent, last.phase)
    grain = next(grain for grain in _GRAINS if common % grain == 0) if is_in_order else 1
    apply = 0
    if steps.apply:
        make, arguments = steps.apply
        apply = make(*arguments, grain).address
    return Sweep(
        **steps._asdict() | {"apply": apply},
        rows=len(rows),
        source_rows=WordTable((rows * (last.size * steps.source_bits // 8)).tobytes()),
        target_rows=WordTable((targets[rows] * steps.target_bits // 8).tobytes()),
        scale_rows=WordTable((scales[rows] * FLOAT32.size).tobytes()),
        columns=last.size,
        width=last.extent,
        phase=last.phase,
    )


def _folded(axes: list[_BlockedAxis]) -> list[_BlockedAxis]:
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
    return [*axes, _BlockedAxis(size, extent, phase, 1, 1)]
