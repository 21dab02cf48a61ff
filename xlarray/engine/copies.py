"""Copies between views, prepared once and run on any buffers."""

from __future__ import annotations

import functools
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine import budgets
from xlarray.engine.buffers import Buffer, allocate, allocate_zeros
from xlarray.engine.grids import block_grid
from xlarray.engine.planning.pieces import padding, pieces
from xlarray.engine.planning.plans import Packing, Traffic
from xlarray.engine.views import View
from xlarray.kernels.formats import Format, Kind
from xlarray.shape.shape import Shape

# Each piece is a pass over the whole array. With more than this, two passes are cheaper.
_MOST_PIECES = 12
_FEWEST_TO_UNPACK = 4096

_ZERO = allocate_zeros(16).read_only()
_BIT = Format(Kind.UNSIGNED, 1)


class Copy:
    """Copy `source` to `target`, which has the same dimensions, and convert each element.

    Two cases go through bounded scratch memory: tiles that do not nest, and a packed source whose
    order changes, since vectors can only unpack what is contiguous.

    With `streams`, a small copy bypasses the cache as a large one does: it is one of many.
    """

    def __init__(
        self, source: View, target: View, saturate: bool = False, streams: bool = False
    ) -> None:
        from xlarray.engine.execution.executor import executable

        self._source, self._target, self._saturate = source, target, saturate
        both_tiled = bool(source.tiling and target.tiling)
        found = list(islice(pieces(source, target), _MOST_PIECES + 1 if both_tiled else None))
        has_too_many_pieces = both_tiled and len(found) > _MOST_PIECES
        self.needs_scratch = has_too_many_pieces or unpacks_first(source, target)
        packing = Packing(source.packed_bits, target.packed_bits)
        traffic = Traffic.STREAMING if streams else Traffic.BY_SIZE
        options = source.format, target.format, saturate, packing, traffic
        self.steps = [
            (executable(piece.loops, *options), piece.source_offset, piece.target_offset)
            for piece in found
            if not self.needs_scratch
        ]
        if len(self.steps) == 1:  # shadow `run`, which saves a small copy one Python call
            ((step, *offsets),) = self.steps
            vars(self)["run"] = step.bound(*offsets)

    def run(self, source: Buffer, target: Buffer) -> None:
        """Run the copy.

        The views must lie within these buffers and not overlap. The target must be writable.
        """
        for step, source_offset, target_offset in self.steps:
            step.run(source, source_offset, target, target_offset)
        if self.needs_scratch:
            self._run_through_scratch(source, target)

    def _run_through_scratch(self, source: Buffer, target: Buffer) -> None:
        form, order = self._source.format, unpacking_order(self._source)
        grid = block_grid(
            self._source, self._target.minor_to_major, budgets.RETILING_BYTES // form.size
        )
        scratch = allocate(min(budgets.RETILING_BYTES, self._source.count * form.size))
        for box in map(grid.box, range(len(grid))):
            plain = View.dense(form, box.dimensions, order)
            Copy(self._source.sliced(box), plain).run(source, scratch)
            Copy(plain, self._target.sliced(box), self._saturate).run(scratch, target)

    def __str__(self) -> str:
        if self.needs_scratch:
            return "two copies, through scratch memory"
        return "\n".join(str(step.plan) for step, _, _ in self.steps)


prepared_copy = functools.lru_cache(maxsize=1024)(Copy)


def is_large(byte_size: int) -> bool:
    """Return whether copies into an array of this size should stream, even small ones."""
    from xlarray.engine.execution import executor

    return byte_size >= executor.PROCESSOR.streaming_bytes


def unpacks_first(source: View, target: View) -> bool:
    """Return whether a packed source is reordered, and so needs its own pass to unpack."""
    return (
        source.packed_bits > 0
        and source.count >= _FEWEST_TO_UNPACK
        and _moving_axes(source)[:1] not in ([], _moving_axes(target)[:1])
    )


def unpacking_order(view: View) -> tuple[int, ...]:
    moving = _moving_axes(view)
    return (*moving, *(axis for axis in view.minor_to_major if axis not in moving))


def _moving_axes(view: View) -> list[int]:
    """List the axes along which the address changes, fastest first."""
    axes = view.minor_to_major
    return [axis for axis in axes if view.dimensions[axis] > 1 and view.strides[axis]]


def convert_bits(values: NDArray[Any], source: Format, target: Format) -> NDArray[Any]:
    """Convert a contiguous vector. The result holds the target's bits as unsigned integers."""
    result = np.empty(values.shape, f"u{target.size}")
    copy = prepared_copy(View(source, values.shape, (1,)), View(target, values.shape, (1,)))
    copy.run(Buffer.borrow(values), Buffer.borrow(result))
    return result


class PaddingFill:
    """Write zeros wherever a shape stores no value."""

    def __init__(self, shape: Shape) -> None:
        whole = View.of(shape)
        end = whole.tiling[-1].stored_count if whole.tiling else whole.count
        if bits := whole.packed_bits:
            tail = View(_BIT, (8 * shape.byte_size - end * bits,), (1,), end * bits, (), 1)
        else:
            tail = View(whole.format, (shape.byte_size // whole.format.size - end,), (1,), end)
        self._copies = [
            Copy(View(view.format, view.dimensions, (0,) * len(view.dimensions)), view)
            for view in (*padding(whole), tail)
            if view.count
        ]

    def __bool__(self) -> bool:
        return bool(self._copies)

    def clear(self, target: Buffer) -> None:
        for copy in self._copies:
            copy.run(_ZERO, target)
