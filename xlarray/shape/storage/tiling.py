"""What tiles do to an array's storage.

Storage starts as a row-major array whose axes are the layout's, slowest first. Each tile pads the
last axes to whole tiles, splits each into (which tile, where in it) and moves the second halves
to the end. The result is again a row-major array, which the next tile works on.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from xlarray.shape.layout import Layout

Axis = TypeVar("Axis")


class TileStep(NamedTuple):
    """A step applies one tile to a row-major array of dimensions (leading, *sizes)."""

    leading: int
    sizes: tuple[int, ...]
    tile: tuple[int, ...]

    @property
    def tile_counts(self) -> tuple[int, ...]:
        return tuple(-(-size // side) for size, side in zip(self.sizes, self.tile, strict=True))

    @property
    def stored_count(self) -> int:
        return self.leading * math.prod(self.tile_counts) * math.prod(self.tile)


def tile_steps(dimensions: tuple[int, ...], layout: Layout) -> tuple[TileStep, ...]:
    physical = [dimensions[axis] for axis in reversed(layout.minor_to_major)]
    steps = []
    for tile in layout.tiles:
        physical = [1] * (len(tile) - len(physical)) + physical
        leading, sizes, merged = physical[: -len(tile)], [], 1
        for size, side in zip(physical[-len(tile) :], tile, strict=True):
            merged *= size
            if side != Layout.COMBINED:
                sizes.append(merged)
                merged = 1
        sides = tuple(side for side in tile if side != Layout.COMBINED)
        steps.append(TileStep(math.prod(leading), tuple(sizes), sides))
        physical = [*leading, *steps[-1].tile_counts, *sides]
    return tuple(steps)


def stored_axes(
    axes: Sequence[Axis],
    layout: Layout,
    unit: Axis,
    merge: Callable[[Axis, Axis], Axis],
    split: Callable[[Axis, int], tuple[Axis, Axis]],
) -> list[Axis]:
    """Carry a fact about each axis through the tiles, to the axes of storage, slowest first.

    `unit` stands for an axis that a tile has and the array lacks, `merge` joins an axis to the
    next faster one, and `split` gives (which tile, where in it) for a tile's side.
    """
    physical = [axes[axis] for axis in reversed(layout.minor_to_major)]
    for tile in layout.tiles:
        physical = [unit] * (len(tile) - len(physical)) + physical
        halves, merged = [], unit
        for axis, side in zip(physical[-len(tile) :], tile, strict=True):
            merged = merge(merged, axis)
            if side != Layout.COMBINED:
                halves.append(split(merged, side))
                merged = unit
        physical[-len(tile) :] = [outer for outer, _ in halves] + [inner for _, inner in halves]
    return physical


def stored_count(dimensions: tuple[int, ...], layout: Layout) -> int:
    """Count the stored elements, padding included."""
    steps = tile_steps(dimensions, layout)
    count = steps[-1].stored_count if steps else math.prod(dimensions)
    tail_padding = -count % layout.tail_padding_alignment_in_elements
    return count + tail_padding


def dense_strides(dimensions: tuple[int, ...], minor_to_major: tuple[int, ...]) -> tuple[int, ...]:
    """Return each axis's stride in elements, before any tiling."""
    strides, stride = [0] * len(dimensions), 1
    for axis in minor_to_major:
        strides[axis] = stride
        stride *= dimensions[axis]
    return tuple(strides)


def row_major_strides(dimensions: tuple[int, ...]) -> tuple[int, ...]:
    return dense_strides(dimensions, tuple(reversed(range(len(dimensions)))))
