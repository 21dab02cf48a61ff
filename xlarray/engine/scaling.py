"""Quantising and dequantising: arrays of codes in which each block has a scale.

The kernels see one *tile* at a time: a box of the array, dense and row-major, with the scales of
the blocks that it touches. Scales are f32 here, whatever type they are stored in.
"""

from __future__ import annotations

import math
import threading
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import (
    CACHED_BYTES,
    Source,
    for_each_block,
    read_box,
    row_major_order,
    run_starts,
)
from xlarray.engine.buffers import Buffer, thread_scratch
from xlarray.engine.views import View
from xlarray.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from xlarray.shape.boxes import Box
from xlarray.shape.tiling import row_major_strides

Scales: TypeAlias = NDArray[np.float32]


def working_format(form: Format) -> Format:
    """What values are read as. Three formats have kernels; the others are converted to f32."""
    return form if form in (BFLOAT16, FLOAT16) else FLOAT32


def covering(box: Box, block: tuple[int, ...]) -> Box:
    """The blocks that a box touches, as a box of the scales."""
    start = tuple(low // extent for low, extent in zip(box.start, block, strict=True))
    limit = tuple(-(-high // extent) for high, extent in zip(box.limit, block, strict=True))
    return Box.between(start, limit)


class Quantizer:
    """`rounding` is "floor" or "ceil" for scales that are powers of two, and otherwise None."""

    def __init__(
        self, source: Format, code: Format, block: tuple[int, ...], rounding: str | None
    ) -> None:
        from xlarray.kernels import scaling

        self._source, self._block = source, block
        self._measure = scaling.measurer(source).address
        self._choose = scaling.chooser(source, code, rounding)
        self._encode = scaling.encoder(source, code).address

    def _tile(self, box: Box, values: Buffer, codes: View, target: Buffer) -> Scales:
        """Write the codes of a tile that holds whole blocks, and return their scales."""
        scales = np.zeros(covering(box, self._block).dimensions, np.float32)
        tile = _Tile.of(box, self._block, self._source, values, codes, target)
        if tile.has_whole_bands:
            tile.sweep(scales, self._measure, self._choose.address, self._encode)
        else:
            tile.sweep(scales, measure=self._measure)
            self._choose_scales(scales)
            tile.sweep(scales, apply=self._encode)
        return scales

    def run(self, source: Source, codes: View, target: Buffer, scales: Scales) -> None:
        """Fill `target`, and `scales`, which start as zeros."""
        order, lock = row_major_order(len(self._block)), threading.Lock()

        def place(box: Box) -> tuple[Any, ...]:
            return *covering(box, self._block).slices, ...

        def tile(box: Box, values: Buffer) -> _Tile:
            return _Tile.of(box, self._block, self._source, values, codes.sliced(box), target)

        def at_once(box: Box, values: Buffer) -> None:
            scales[place(box)] = self._tile(box, values, codes.sliced(box), target)

        def measure(box: Box, values: Buffer) -> None:
            known = scales[place(box)].view(np.uint32)
            found = np.zeros(known.shape, np.uint32)
            tile(box, values).sweep(found, measure=self._measure)
            with lock:
                np.maximum(known, found, out=known)

        def encode(box: Box, values: Buffer) -> None:
            tile(box, values).sweep(scales[place(box)].copy(), apply=self._encode)

        if _least_tile(codes.dimensions, self._block) * self._source.size <= CACHED_BYTES:
            for_each_block([source], order, at_once, granule=self._block)
        else:
            # Blocks this large are shared among threads, and read twice.
            for_each_block([source], order, measure)
            self._choose_scales(scales)
            for_each_block([source], order, encode)

    def _choose_scales(self, scales: Scales) -> None:
        self._choose.call(scales.ctypes.data, scales.size, thread_scratch.address)


def _least_tile(dimensions: tuple[int, ...], block: tuple[int, ...]) -> int:
    """The elements of the smallest tile of whole blocks whose rows are worth a kernel's call."""
    if not block:
        return 1
    return math.prod(block[:-1]) * max(block[-1], min(dimensions[-1], 512))


class Dequantizer(NamedTuple):
    """Multiplies codes by the scales of their blocks."""

    code: Format
    block: tuple[int, ...]
    saturate: bool = False

    def tile(self, box: Box, codes: Buffer, scales: Buffer, values: View, target: Buffer) -> None:
        """Write the values of any box, given the scales of the blocks that it touches."""
        from xlarray.kernels.scaling import decoder

        decode = decoder(self.code, values.format, self.saturate).address
        tile = _Tile.of(box, self.block, self.code, codes, values, target)
        tile.sweep(np.asarray(scales), apply=decode)

    def run(self, codes: Source, scales: Source, values: View, target: Buffer) -> None:
        def decode(box: Box, block: Buffer) -> None:
            own_scales = read_box(scales, covering(box, self.block))
            self.tile(box, block, own_scales, values.sliced(box), target)

        for_each_block([codes], row_major_order(len(self.block)), decode)


class _Tile(NamedTuple):
    """Rows of one length, each with the address of its results and the offset of its scales."""

    source: Buffer
    target: Buffer
    target_rows: NDArray[np.int64]
    scale_rows: NDArray[np.int64]
    columns: int
    width: int  # of a block
    phase: int  # how far into its block the first column is
    source_size: int
    target_size: int

    @classmethod
    def of(
        cls,
        box: Box,
        block: tuple[int, ...],
        form: Format,
        source: Buffer,
        results: View,
        target: Buffer,
    ) -> _Tile:
        phases = tuple(map(int.__mod__, box.start, block))
        *outer, (columns, width, phase, _) = _folded(
            list(zip(box.dimensions, block, phases, results.strides, strict=True))
        )
        counts = [-(-(start + size) // extent) for size, extent, start, _ in outer]
        steps = row_major_strides((*counts, -(-(phase + columns) // width)))
        scale_rows = np.zeros(1, np.int64)
        for (size, extent, start, _), step in zip(outer, steps, strict=False):
            offsets = np.arange(start, start + size) // extent * (step * FLOAT32.size)
            scale_rows = np.add.outer(scale_rows, offsets).ravel()

        size = results.format.size
        rows = Box.whole(tuple(axis[0] for axis in outer))
        target_rows = run_starts(rows, tuple(axis[3] * size for axis in outer), len(outer))
        target_rows += target.address + results.offset * size
        return cls(source, target, target_rows, scale_rows, columns, width, phase, form.size, size)

    @property
    def has_whole_bands(self) -> bool:
        """Whether all rows that share scales follow one another."""
        return bool((self.scale_rows[:-1] <= self.scale_rows[1:]).all())

    def sweep(
        self, scales: NDArray[Any], measure: int = 0, choose: int = 0, apply: int = 0
    ) -> None:
        from xlarray.kernels.scaling import sweeper

        sweeper().call(
            measure,
            choose,
            apply,
            self.source.address,
            self.source_size,
            self.target_rows.ctypes.data,
            self.target_size,
            scales.ctypes.data,
            self.scale_rows.ctypes.data,
            len(self.scale_rows),
            self.columns,
            self.width,
            self.phase,
            thread_scratch.address,
        )


def _folded(axes: list[tuple[int, int, int, int]]) -> list[tuple[int, int, int, int]]:
    """Join the last axes where blocks allow it, so that short rows become one long row.

    An axis is its size, a block's extent, the phase and the target's stride.
    """
    size, extent, phase, _ = axes.pop() if axes else (1, 1, 0, 1)
    while axes and axes[-1][3] == size:
        rows, height, start, _ = axes[-1]
        if phase + size <= extent:
            extent, phase = height * size, start * size
        elif height > 1 or phase or size % extent:
            break
        size *= rows
        axes.pop()
    return [*axes, (size, extent, phase, 1)]
