"""Carry an order of axes across an instruction that need not move any bytes.

An order is a layout's minor_to_major. The *effective* order leaves out the axes of size 1: layouts
that agree in it put every element at the same offset.
"""

import functools
import math
import operator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

from xlarray.hlo.ir import Instruction
from xlarray.shape.algebra.axes import permute_axes
from xlarray.shape.algebra.bitcasts import align_layouts, reshape_is_bitcast
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, layout_of

Order: TypeAlias = tuple[int, ...]


def row_major_order(rank: int) -> Order:
    return tuple(reversed(range(rank)))


def order_of(array: Shape) -> Order:
    return array.layout.minor_to_major if array.layout else row_major_order(array.rank)


def order_text(order: Order) -> str:
    return f"{{{','.join(map(str, order))}}}"


def effective_order(sizes: tuple[int, ...], order: Order) -> Order:
    return tuple(axis for axis in order if sizes[axis] != 1) if 1 in sizes else order


def completed(effective: Order, like: Order) -> Order:
    """Add the axes of size 1 to an effective order, in the places where `like` has them."""
    if len(effective) == len(like):
        return effective
    remaining = iter(effective)
    return tuple(next(remaining) if axis in effective else axis for axis in like)


class Traversal(NamedTuple):
    """A traversal has an array's sizes, and the order in which an operation visits its axes,
    slowest first.
    """

    sizes: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def visited(self) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in self.axes)


class Rearrangement(NamedTuple):
    """A rearrangement is a copy, transpose, reshape or bitcast: both sides visit the same elements
    in turn.
    """

    source: Traversal
    target: Traversal

    @classmethod
    def of(cls, op: Instruction, source: Shape, target: Shape) -> "Rearrangement":
        source_axes, target_axes = tuple(range(source.rank)), tuple(range(target.rank))
        if op.opcode == "transpose":
            source_axes = op.integers("dimensions", ())
        elif op.opcode == "bitcast":
            source_axes, target_axes = order_of(source)[::-1], order_of(target)[::-1]
        return cls(
            Traversal(source.dimensions, source_axes), Traversal(target.dimensions, target_axes)
        )

    def reversed(self) -> "Rearrangement":
        return Rearrangement(self.target, self.source)

    def carry(self, order: Order) -> Order | None:
        """Return the effective order in which the target has the source's bytes, or None."""
        return _carry(self, effective_order(self.source.sizes, order))

    @property
    def keeps_axes(self) -> bool:
        """Tell whether it only renumbers axes, and neither splits nor merges any."""
        return self.source.visited == self.target.visited

    def follow(self, order: Order) -> Order | None:
        """Return the order that `carry` finds, completed with the axes of size 1."""
        if self.keeps_axes:
            return tuple(self.target.axes[self.source.axes.index(axis)] for axis in order)
        effective = self.carry(order)
        default = row_major_order(len(self.target.sizes))
        return None if effective is None else completed(effective, default)


@functools.lru_cache(maxsize=1 << 16)
def _carry(move: Rearrangement, effective: Order) -> Order | None:
    # Without its axes of size 1, and transposed to the order of the visit, each side is a plain
    # array, and the move is a reshape.
    old, new = (Traversal(side.sizes, effective_order(side.sizes, side.axes)) for side in move)
    order = tuple(map(old.axes.index, effective))
    if old.visited != new.visited:
        sizes = old.visited + new.visited
        if Shape.UNBOUNDED in sizes or math.prod(old.visited) != math.prod(new.visited):
            return None
        source = Shape(PrimitiveType.U8, old.visited, Layout(order))
        aligned = align_layouts(source, Shape(PrimitiveType.U8, new.visited))
        if aligned is None:
            return None
        order = order_of(aligned)
    return tuple(new.axes[place] for place in order)


def common_axes(
    move: Rearrangement, source: Order, target: Order
) -> tuple[tuple[int, ...], Order, Order] | None:
    """Express both sides' orders on one list of dimensions, preferably the source's."""
    if (carried := move.reversed().follow(target)) is not None:
        return move.source.sizes, source, carried
    if (carried := move.follow(source)) is not None:
        return move.target.sizes, carried, target
    # Only a reshape is left. Cut its elements wherever either side begins an axis.
    sides = [[1, *accumulate(side.sizes, operator.mul)] for side in move]
    cuts = sorted({*sides[0], *sides[1]})
    if cuts[0] < 1 or any(high % low for low, high in pairwise(cuts)):
        return None
    first, second = (
        tuple(
            part
            for axis in order
            for part in reversed(range(cuts.index(ends[axis]), cuts.index(ends[axis + 1])))
        )
        for ends, order in zip(sides, (source, target), strict=True)
    )
    return tuple(high // low for low, high in pairwise(cuts)), first, second


@functools.lru_cache(maxsize=4096)
def keeps_offsets(move: Rearrangement, old: Shape, new: Shape) -> bool:
    """Tell whether every element keeps its offset, whatever the memory space."""
    before, after = (replace(layout_of(array), memory_space=0) for array in (old, new))
    if 0 in old.dimensions:
        return True
    if before.element_size_in_bits != after.element_size_in_bits:
        return False
    if not ((before.tiles or after.tiles) and old.is_static and new.is_static):
        is_aligned = move.carry(order_of(old)) == effective_order(new.dimensions, order_of(new))
        return is_aligned and before.tiles == after.tiles
    source = permute_axes(old.replace(layout=before), move.source.axes)
    return reshape_is_bitcast(source, new.replace(element_type=old.element_type, layout=after))
