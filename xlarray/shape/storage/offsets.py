"""From an element's index to its place in storage, and back.

Offsets count stored elements, padding included. Dynamic axes are taken at their bounds.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from xlarray.errors import InvalidValueError, OutOfBoundsError
from xlarray.shape.arguments import MAX_SIZE, brief, integers
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, ShapeLike, as_array_shape, layout_of, stored_bits
from xlarray.shape.storage.tiling import (
    dense_strides,
    row_major_strides,
    stored_axes,
    stored_count,
    tile_steps,
)

Numbers = Iterable[SupportsIndex]


def offset_of(shape: ShapeLike, index: Numbers) -> int:
    """Count the stored elements that come before the one at `index`.

    >>> xl.algebra.offset_of("f32[2,3]{0,1}", (0, 2))
    4
    """
    array = as_array_shape(shape)
    place = _for_each_axis(index, "index", array)
    if not all(0 <= at < size for at, size in zip(place, array._bounds(), strict=True)):
        raise OutOfBoundsError(f"index {brief(place)} is outside {array}")
    return int(locate(array, place))


def index_at(shape: ShapeLike, offset: SupportsIndex) -> tuple[int, ...] | None:
    """Return the index of the element that `offset` stored elements precede; None for padding.

    >>> xl.algebra.index_at("f32[2,3]{0,1}", 1)
    (1, 0)
    """
    array, (position,) = as_array_shape(shape), integers([offset], "offset")
    dimensions, layout = array._bounds(), layout_of(array)
    count = stored_count(dimensions, layout)
    if not 0 <= position < count:
        raise OutOfBoundsError(f"{array} stores {count} elements; got offset {brief(position)}")
    for step in reversed(tile_steps(dimensions, layout)):
        if position >= step.stored_count:
            return None
        position, *halves = unravel(position, (step.leading, *step.tile_counts, *step.tile))
        for axis, (size, side) in enumerate(zip(step.sizes, step.tile, strict=True)):
            at = halves[axis] * side + halves[axis + len(step.tile)]
            if at >= size:
                return None
            position = position * size + at
    if position >= array.element_count:
        return None
    strides = dense_strides(dimensions, layout.minor_to_major)
    return tuple(
        position // stride % size for stride, size in zip(strides, dimensions, strict=True)
    )


def byte_strides(shape: ShapeLike) -> tuple[int, ...]:
    """Return each axis's stride in bytes. Tiled and packed layouts have none, and are refused.

    >>> xl.algebra.byte_strides("f32[2,3]{0,1}")
    (4, 8)
    """
    array = as_array_shape(shape)
    layout = layout_of(array)
    size, spare_bits = divmod(stored_bits(array.element_type, layout), 8)
    if layout.tiles or spare_bits:
        raise InvalidValueError(f"{array} is tiled or packed, so it has no strides in bytes")
    return tuple(size * stride for stride in dense_strides(array._bounds(), layout.minor_to_major))


def data_byte_size(shape: ShapeLike) -> int:
    """Count the bytes to the end of the last stored value: `byte_size` less trailing padding.

    >>> xl.algebra.data_byte_size("f32[5]{0:T(4)}"), xl.Shape.parse("f32[5]{0:T(4)}").byte_size
    (20, 32)
    """
    array = as_array_shape(shape)
    layout = layout_of(array)
    if any(Layout.COMBINED in tile for tile in layout.tiles[1:]):
        raise InvalidValueError(f"data_byte_size takes '*' in the first tile only; got {array}")
    if not array.element_count:
        return 0
    # With repeated tiles the last index need not be stored last. But along each axis of storage
    # the values come before the padding, so bisection finds the end, slowest axis first.
    sizes = tuple(size for _, size in _stored_index(array, (0,) * array.rank))
    last = 0
    for size, stride in zip(sizes, row_major_strides(sizes), strict=True):
        for bit in reversed(range((size - 1).bit_length())):
            further = ((last // stride % size) | (1 << bit)) < size
            if further and index_at(array, last + (stride << bit)) is not None:
                last += stride << bit
    return ((last + 1) * stored_bits(array.element_type, layout) + 7) // 8


def indices(
    shape: ShapeLike,
    start: Numbers | None = None,
    limit: Numbers | None = None,
    strides: Numbers | None = None,
) -> Iterator[tuple[int, ...]]:
    """Iterate over the indices of a box, with the layout's most minor axis varying fastest.

    Args:
        shape: an array's.
        start: the first index; zeros by default.
        limit: the end along each axis, which is excluded; the dimensions by default.
        strides: a positive step for each axis; 1 by default.

    >>> list(xl.algebra.indices("f32[2,2]{0,1}"))
    [(0, 0), (1, 0), (0, 1), (1, 1)]
    """
    array = as_array_shape(shape)
    bounds = array._bounds()
    starts = (0,) * array.rank if start is None else _for_each_axis(start, "start", array)
    limits = bounds if limit is None else _for_each_axis(limit, "limit", array)
    steps = (1,) * array.rank if strides is None else _for_each_axis(strides, "strides", array)
    if not all(0 < step <= MAX_SIZE for step in steps):
        raise InvalidValueError(f"strides must be from 1 to 2**63 - 1; got {brief(steps)}")
    if not all(0 <= a <= b <= size for a, b, size in zip(starts, limits, bounds, strict=True)):
        raise OutOfBoundsError(
            f"0 <= start <= limit <= size must hold on each axis of {array}; "
            f"got start {brief(starts)} and limit {brief(limits)}"
        )
    # Not itertools.product, which would first make a list of each axis's positions.
    ranges = list(map(range, starts, limits, steps))
    counts = tuple(map(len, ranges))
    periods = dense_strides(counts, layout_of(array).minor_to_major)
    axes = list(zip(ranges, periods, counts, strict=True))
    return (
        tuple([positions[number // period % count] for positions, period, count in axes])
        for number in range(math.prod(counts))
    )


def locate(array: Shape, index: Sequence[Any]) -> Any:
    """Return the offset of an index that is in bounds. Its entries are integers or `Formula`s."""
    offset = 0
    for at, size in _stored_index(array, index):
        offset = offset * size + at
    return offset


def unravel(position: Any, dimensions: Sequence[int]) -> list[Any]:
    """Return the index of a row-major position, which is an integer or a `Formula`."""
    index = []
    for size in reversed(dimensions):
        position, at = divmod(position, size)
        index.append(at)
    return index[::-1]


def _stored_index(array: Shape, index: Sequence[Any]) -> list[tuple[Any, int]]:
    """Map an index to a (position, size) pair for each axis of storage."""

    def merge(slow: tuple[Any, int], fast: tuple[Any, int]) -> tuple[Any, int]:
        return slow[0] * fast[1] + fast[0], slow[1] * fast[1]

    def split(axis: tuple[Any, int], side: int) -> tuple[tuple[Any, int], tuple[Any, int]]:
        outer, inner = divmod(axis[0], side)
        return (outer, -(-axis[1] // side)), (inner, side)

    axes = list(zip(index, array.dimensions, strict=True))
    return stored_axes(axes, layout_of(array), (0, 1), merge, split)


def _for_each_axis(values: Numbers, name: str, array: Shape) -> tuple[int, ...]:
    numbers = integers(values, name)
    if len(numbers) != array.rank:
        raise InvalidValueError(
            f"{name} needs an entry for each axis of {array}; got {brief(numbers)}"
        )
    return numbers
