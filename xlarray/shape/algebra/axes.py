"""Shapes made from others by reordering, adding and removing axes.

Dynamic axes stay dynamic, the remaining axes keep their order in memory, and a layout keeps its
options: tiles go on covering whichever axes are the fastest.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import SupportsIndex

from xlarray.errors import OutOfBoundsError
from xlarray.shape.algebra.trees import map_subshapes
from xlarray.shape.arguments import (
    brief,
    check_callable,
    check_permutation,
    integer,
    integers,
)
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, ShapeLike, as_array_shape, layout_of


def permute_axes(shape: ShapeLike, axes: Iterable[SupportsIndex]) -> Shape:
    """Return the transpose that moves no bytes: the result's axis i is `axes[i]`.

    >>> print(xl.algebra.permute_axes("f32[2,3]{1,0}", (1, 0)))
    f32[3,2]{0,1}
    """
    array, order = as_array_shape(shape), integers(axes, "axes")
    check_permutation(order, array.rank, "axes")
    return _selected(array, order)


def physical_shape(shape: ShapeLike) -> Shape:
    """Describe the same bytes as a row-major array, with the axes in their order in memory.

    >>> print(xl.algebra.physical_shape("f32[2,3]{0,1}"))
    f32[3,2]{1,0}
    """
    array = as_array_shape(shape)
    return _selected(array, layout_of(array).minor_to_major[::-1])


def delete_axes(shape: ShapeLike, axes: Iterable[SupportsIndex]) -> Shape:
    """Remove these axes from a shape. Negative ones count from the end.

    >>> print(xl.algebra.delete_axes("f32[2,3,4]", [1]))
    f32[2,4]{1,0}
    """
    array = as_array_shape(shape)
    deleted = {_resolved(axis, array) for axis in integers(axes, "axes")}
    return filter_axes(array, lambda axis: axis not in deleted)


def filter_axes(shape: ShapeLike, keep: Callable[[int], object]) -> Shape:
    """Keep only the axes for which `keep(axis)` is true.

    >>> print(xl.algebra.filter_axes("f32[2,3,4]", lambda axis: axis > 0))
    f32[3,4]{1,0}
    """
    array = as_array_shape(shape)
    check_callable(keep, "keep")
    return _selected(array, [axis for axis in range(array.rank) if keep(axis)])


def append_axis(shape: ShapeLike, size: SupportsIndex, *, minor: bool = False) -> Shape:
    """Add a last axis, which is the slowest in memory or, if `minor`, the fastest.

    >>> print(xl.algebra.append_axis("f32[2,3]", 4))
    f32[2,3,4]{1,0,2}
    """
    array = as_array_shape(shape)
    dimensions, layout = (*array.dimensions, integer(size, "size", 0)), array.layout
    if layout:
        old, new = layout.minor_to_major, (array.rank,)
        layout = replace(layout, minor_to_major=new + old if minor else old + new)
    return Shape(array.element_type, dimensions, layout, dynamic_axes=array.dynamic_axes)


def move_axis_to_major(shape: ShapeLike, axis: SupportsIndex) -> Shape:
    """Make `axis` the slowest in memory. In a tuple, do so for every array.

    >>> print(xl.algebra.move_axis_to_major("f32[2,3,4]", 2))
    f32[2,3,4]{1,0,2}
    """
    (number,) = integers([axis], "axis")

    def moved(array: Shape) -> Layout:
        layout, slowest = layout_of(array), _resolved(number, array)
        order = sorted(layout.minor_to_major, key=lambda other: other == slowest)
        return replace(layout, minor_to_major=tuple(order))

    return map_subshapes(shape, lambda _, s: s.replace(layout=moved(s)) if s.is_array else s)


def _resolved(axis: int, array: Shape) -> int:
    if not -array.rank <= axis < array.rank:
        raise OutOfBoundsError(f"{array} has rank {array.rank}, so it has no axis {brief(axis)}")
    return axis % array.rank


def _selected(array: Shape, axes: Sequence[int]) -> Shape:
    renumbered, layout = {old: new for new, old in enumerate(axes)}, array.layout

    def surviving(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(renumbered[axis] for axis in numbers if axis in renumbered)

    if layout:
        layout = replace(layout, minor_to_major=surviving(layout.minor_to_major))
    dimensions = [array.dimensions[axis] for axis in axes]
    return Shape(array.element_type, dimensions, layout, dynamic_axes=surviving(array.dynamic_axes))
