"""A view maps each index of an array to a stored element. It holds no memory."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from xlarray.kernels.formats import Format
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of
from xlarray.shape.shape import Shape
from xlarray.shape.storage.tiling import TileStep, dense_strides, tile_steps


class View(NamedTuple):
    """Index i is element `offset + i . strides` of the storage as it would be without tiles.

    Offsets and strides count elements, so they also describe elements smaller than a byte.
    """

    format: Format
    dimensions: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    tiling: tuple[TileStep, ...] = ()
    packed_bits: int = 0  # of a stored element, if that is less than a byte

    @classmethod
    def of(cls, shape: Shape) -> View:
        assert shape.layout is not None
        view = cls.dense(
            format_of(shape.element_type), shape.dimensions, shape.layout.minor_to_major
        )
        tiling, bits = tile_steps(shape.dimensions, shape.layout), shape.layout.element_size_in_bits
        if (slots := bits // (8 * view.format.size)) > 1:
            # An element in a wider slot is an element alone in a tile.
            count = tiling[-1].stored_count if tiling else view.count
            tiling += (TileStep(count, (1,), (slots,)),)
        return view._replace(tiling=tiling, packed_bits=bits if bits < 8 else 0)

    @classmethod
    def dense(
        cls, form: Format, dimensions: tuple[int, ...], minor_to_major: tuple[int, ...]
    ) -> View:
        return cls(form, dimensions, dense_strides(dimensions, minor_to_major))

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.dimensions)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        """Order the axes by the size of their strides. Ties are in row-major order."""
        axes = reversed(range(len(self.strides)))
        return tuple(sorted(axes, key=lambda axis: abs(self.strides[axis])))

    @property
    def is_plain(self) -> bool:
        """Return whether strides alone give each element's address, as NumPy needs."""
        return not (self.tiling or self.packed_bits)

    @property
    def stored_bits(self) -> int:
        return self.packed_bits or 8 * self.format.size

    @property
    def byte_span(self) -> range:
        """Return the byte range of an untiled view, from a byte on which an element starts."""
        first = last = self.offset
        for size, stride in zip(self.dimensions, self.strides, strict=True):
            if not size:
                return range(0)
            if stride < 0:
                first += (size - 1) * stride
            else:
                last += (size - 1) * stride
        if self.packed_bits:
            first -= first % 8
        return range(first * self.stored_bits // 8, -(-(last + 1) * self.stored_bits // 8))

    def is_block(self, minor_to_major: tuple[int, ...] | None = None) -> bool:
        """Return whether the view is dense, by default row-major, and has no spare bits."""
        order = minor_to_major or row_major_order(len(self.dimensions))
        return self.is_dense(order) and not self.format.has_spare_bits

    def is_dense(self, minor_to_major: tuple[int, ...]) -> bool:
        """Return whether the elements follow one another in memory, in this order of axes."""
        wanted = 1
        for axis in minor_to_major:
            if self.strides[axis] != wanted and self.dimensions[axis] != 1:
                return False
            wanted *= self.dimensions[axis]
        return self.is_plain

    def transposed(self, axes: tuple[int, ...]) -> View:
        return self._replace(
            dimensions=tuple(self.dimensions[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def sliced(self, box: Box, steps: tuple[int, ...] | None = None) -> View:
        """Take `box.dimensions` elements from `box.start` on, `steps` apart."""
        offset = self.offset + sum(map(operator.mul, box.start, self.strides))
        strides = tuple(map(operator.mul, steps, self.strides)) if steps else self.strides
        return View(self.format, box.dimensions, strides, offset, self.tiling, self.packed_bits)

    def broadcast(self, dimensions: tuple[int, ...], axes: tuple[int, ...]) -> View:
        """Axis i becomes `axes[i]`. New axes, and those of size 1, repeat."""
        strides = [0] * len(dimensions)
        for axis, size, stride in zip(axes, self.dimensions, self.strides, strict=True):
            strides[axis] = 0 if size == 1 else stride
        return self._replace(dimensions=dimensions, strides=tuple(strides))


def row_major_order(rank: int) -> tuple[int, ...]:
    return tuple(reversed(range(rank)))


def memory_order(dimensions: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Order the axes from fastest to slowest. Those that never move keep their row-major place."""
    axes = tuple(reversed(range(len(dimensions))))
    if 0 in dimensions:
        return axes
    moving = [axis for axis in axes if dimensions[axis] > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: abs(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in axes)
