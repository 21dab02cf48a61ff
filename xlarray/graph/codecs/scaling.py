"""Quantise to codes in which each block has a scale. Decoding uses the same sweep.

The kernels see one *tile* at a time: a box of the array, dense and row-major, with the scales of
the blocks that it touches. Scales and zero points are f32 here, whatever type they are stored in.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, thread_scratch
from xlarray.engine.copies import convert_bits
from xlarray.graph.nodes import Node
from xlarray.graph.plans import Structure, planned, structure_of
from xlarray.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, Format, float_bits
from xlarray.kernels.primitives.records import Record, WordTable
from xlarray.kernels.scaling.codecs import Codes, ScaleRule, ScalingParameters
from xlarray.shape.boxes import Box
from xlarray.shape.storage.tiling import row_major_strides

if TYPE_CHECKING:
    from xlarray.engine.execution.schedules import Place, Schedule
    from xlarray.graph.lowering.blocks import Blocks
    from xlarray.graph.lowering.steps import Lowering
    from xlarray.kernels.compiler.loader import Kernel

LARGEST_TILE_BYTES = 2 << 20
_SHORTEST_ROW = 512  # elements
_GRAINS = 32, 16, 1  # where so many columns always share a scale, the kernels load it once
_NARROW = 16, 32  # the widths of block that are measured by kernels of their own


def working_format(form: Format) -> Format:
    """Return the format that kernels read: bf16 and f16 as they are, and any other as f32."""
    return form if form in (BFLOAT16, FLOAT16) else FLOAT32


class Factors(NamedTuple):
    """Factors turn codes into values. Scales and zero points are dense, with one for each block."""

    scales: Buffer
    zero_points: Buffer | None = None
    # These two apply to every scale of the array.
    multiplier: float = 1
    divisor: float = 1
    levels: NDArray[np.float32] | None = None  # what each of 16 codes stands for
    groups: NDArray[np.int64] | None = None  # each column's group, if groups are not contiguous

    def parameters(self) -> Buffer:
        """Build the kernels' record of these factors, which keeps all their memory alive."""
        levels = (
            b"" if self.levels is None else self.levels.view(np.uint8).reshape(16, 4).T.tobytes()
        )
        record = ScalingParameters(
            zero_points=(self.zero_points or self.scales).address - self.scales.address,
            multiplier=float_bits(self.multiplier),
            divisor=float_bits(self.divisor),
            levels=WordTable(levels) if levels else 0,
            groups=0 if self.groups is None else WordTable(self.groups.tobytes()),
        )
        return Buffer((record, self), record, 0)


class Pass(NamedTuple):
    """Each tile goes through these steps of `kernels.scaling`, given as addresses, or 0 to skip."""

    source_bits: int
    target_bits: int
    measure: int = 0
    measure_negative: int = 0
    choose: int = 0
    # This kernel depends on the tile too, so the field holds its factory and leading arguments.
    apply: tuple[Callable[..., Kernel], tuple[Hashable, ...]] | None = None


class Quantizer(NamedTuple):
    """Quantise an array block by block.

    If two codes share a byte, blocks must have an even width.
    """

    codes: Codes
    block: tuple[int, ...]
    rule: ScaleRule

    def run(self, node: Node, target: Buffer, divisor: float = 1) -> NDArray[np.float32]:
        """Fill a row-major target from a ready node.

        Return the scales and any zero points, stacked along a new first axis.
        """
        from xlarray.graph.lowering.scratch import OutOfScratchError
        from xlarray.kernels.scaling import applying, choosing

        form = working_format(node.format)
        counts = Box.whole(node.dimensions).covering(self.block).dimensions
        found = np.zeros((2 if self.codes.has_zero_points else 1, *counts), np.float32)
        factors = Factors(Buffer.borrow(found[:1]), Buffer.borrow(found[-1:]), divisor=divisor)
        choose = choosing.chooser(form, self.codes, self.rule)
        encode = Pass(
            form.bits, self.codes.stored_bits, apply=(applying.encoder, (form, self.codes))
        )

        if math.prod(_least_tile(node.dimensions, self.block)) * form.size <= LARGEST_TILE_BYTES:
            steps = self._measuring(encode, form, is_shared=False)._replace(choose=choose.address)
            with contextlib.suppress(OutOfScratchError):
                _sweep(node, target, self.block, steps, factors)
                return found
        # Blocks this large are shared among threads, and read twice.
        measure = self._measuring(encode._replace(apply=None), form, is_shared=True)
        _sweep(node, target, self.block, measure, factors)
        scales, parameters = factors.scales.address, factors.parameters()
        choose.call(scales, math.prod(counts), thread_scratch.address, parameters.address)
        _sweep(node, target, self.block, encode, factors)
        return found

    def _measuring(self, steps: Pass, form: Format, is_shared: bool) -> Pass:
        from xlarray.kernels.scaling.measuring import measurer

        narrow = self.block[-1] if self.block and self.block[-1] in _NARROW else 0
        if not self.codes.has_zero_points:
            return steps._replace(measure=measurer(form, 0, is_shared, narrow).address)
        positive, negative = (measurer(form, sign, is_shared, narrow).address for sign in (1, -1))
        return steps._replace(measure=positive, measure_negative=negative)


def largest_magnitude(node: Node) -> float:
    """Measure a ready node that is not empty. The result is NaN if any element is."""
    from xlarray.kernels.scaling.measuring import measurer

    form, found = working_format(node.format), np.zeros(1, np.uint32)
    steps, peak = Pass(form.bits, 0, measurer(form, 0, True, 0).address), Buffer.borrow(found)
    _sweep(node, peak, node.dimensions, steps, Factors(peak))
    return float(convert_bits(found.astype(f"u{form.size}"), form, FLOAT32).view(np.float32)[0])


def _sweep(
    node: Node, target: Buffer, block: tuple[int, ...], steps: Pass, factors: Factors
) -> None:
    structure, buffers = structure_of([node])
    _sweeping(structure, block, steps).run(buffers, [target, factors.scales, factors.parameters()])


def _least_tile(dimensions: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """Return the smallest tile of whole blocks whose rows are worth a kernel call."""
    if not block:
        return ()
    return *block[:-1], min(-(-_SHORTEST_ROW // block[-1]) * block[-1], dimensions[-1])


@planned
def _sweeping(structure: Structure, block: tuple[int, ...], steps: Pass) -> Schedule:
    """Plan a pass over all tiles. Its extra buffers hold codes, scales and parameters."""
    from xlarray.engine.execution.schedules import Place
    from xlarray.graph.lowering.steps import Region, lower

    (node,) = structure.nodes()
    sizes, form = node.dimensions, working_format(node.format)
    strides, counts = row_major_strides(sizes), Box.whole(sizes).covering(block).dimensions
    sweep = Sweeping(steps, block, counts, Place.extra(1), Place.extra(2))

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        targets = Place.extra(0, blocks.offsets(strides) * steps.target_bits // 8)
        sweep.add(lowering, blocks, lowering.dense(node, blocks, form).place, targets, strides)

    if steps.choose:
        granule = _least_tile(sizes, block)
    else:
        granule = (*[1] * (len(sizes) - 1), 2) if sizes else ()  # two codes may share a byte
    moved = node.size * (steps.source_bits + steps.target_bits) // 8
    return lower([Region([node], emit, granule)], moved)


class Sweeping(NamedTuple):
    """Add the schedule's steps for tiles. The scales are row-major, with dimensions `counts`."""

    steps: Pass
    block: tuple[int, ...]
    counts: tuple[int, ...]
    scales: Place
    parameters: Place
    is_in_order: bool = True  # or else each row has the scales of all groups

    def add(
        self,
        lowering: Lowering,
        tiles: Blocks,
        sources: Place,
        targets: Place,
        strides: tuple[int, ...],
    ) -> None:
        """Add the steps for these tiles.

        Their starts count from the start of the first block, and `strides` are the target's.
        """
        from xlarray.engine.execution.schedules import SCRATCH
        from xlarray.graph.lowering.blocks import alike
        from xlarray.kernels.scaling.sweeping import sweeper

        extents = np.array(self.block, np.int64)
        firsts, phases = np.divmod(tiles.starts, extents)
        if self.is_in_order:  # then it does not matter where a tile lies within one block
            phases[phases + np.array(tiles.dimensions, np.int64) <= extents] = 0
        offsets = tiles._replace(starts=firsts).offsets(row_major_strides(self.counts))
        places = sources, targets, self.scales.moved_by(offsets * FLOAT32.size)
        for rows, phase in alike(phases):
            box = Box(tuple(phase), tiles.dimensions)
            tile = _tile(box, self.block, strides, self.counts, self.steps, self.is_in_order)
            own = (place._replace(offset=np.asarray(place.offset)[rows]) for place in places)
            lowering.call(
                tiles.numbers[rows], sweeper().address, tile, *own, SCRATCH, self.parameters
            )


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
    strides: tuple[int, ...],
    counts: tuple[int, ...],
    steps: Pass,
    is_in_order: bool,
) -> Record:
    """Make the sweeper's record for a box that starts in the first block."""
    from xlarray.kernels.scaling.sweeping import Sweep

    axes = map(_BlockedAxis, box.dimensions, block, box.start, strides, row_major_strides(counts))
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
