"""Which reshapes and transposes move no bytes.

Number the source's elements n = 0, 1, ... in row-major order. An element's offset before the
operation, and its offset after, are both functions of n, and the operation is a bitcast when they
are the same function. Both are worked out as formulas in n, at a cost that depends on ranks and
tiles but not on sizes. Equal formulas prove it. Without tiles, unequal formulas disprove it; with
tiles one function can have two formulas, so a small array is then checked element by element.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, SupportsIndex

from xlarray.errors import InvalidValueError
from xlarray.shape.algebra.axes import delete_axes, permute_axes
from xlarray.shape.algebra.formulas import Formula
from xlarray.shape.algebra.reshapes import reshape_operands
from xlarray.shape.arguments import brief, integers
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, ShapeLike, as_array_shape, layout_of, stored_bits
from xlarray.shape.storage.offsets import locate, unravel
from xlarray.shape.storage.tiling import row_major_strides, stored_count

_MOST_CHECKED_ONE_BY_ONE = 4096


def reshape_is_bitcast(source: ShapeLike, target: ShapeLike) -> bool:
    """Tell whether the source's buffer, as it is, is the buffer of its reshape to `target`.

    True is always right: type, stored width, size and memory space agree, and every element
    keeps its offset. False is right too, but for two cases where it means "not proved": tiled
    arrays of more than 4096 elements, and dynamic shapes whose dimensions change.

    >>> xl.algebra.reshape_is_bitcast("f32[2,3]{0,1}", "f32[6]")
    False
    """
    old, new = reshape_operands(source, target)
    for array in old, new:
        if array.layout is None:
            raise InvalidValueError(f"whether bytes move depends on the layout; {array} has none")
    same_axes = (old.dimensions, old.dynamic_axes) == (new.dimensions, new.dynamic_axes)
    if not (same_axes or (old.is_static and new.is_static)):
        return False
    return _storage(old) == _storage(new) and _keeps_offsets(old, new)


def transpose_is_bitcast(
    source: ShapeLike, target: ShapeLike, axes: Iterable[SupportsIndex]
) -> bool:
    """Answer as `reshape_is_bitcast` does, for the transpose whose axis i is `axes[i]`.

    >>> xl.algebra.transpose_is_bitcast("f32[2,3]{1,0}", "f32[3,2]{0,1}", (1, 0))
    True
    """
    old, new, order = as_array_shape(source), as_array_shape(target), integers(axes, "axes")
    permuted = permute_axes(old, order)
    if (permuted.dimensions, permuted.dynamic_axes) != (new.dimensions, new.dynamic_axes):
        raise InvalidValueError(f"transposing {old} by {brief(order)} does not give {new}")
    return reshape_is_bitcast(permuted, new)


def align_layouts(source: ShapeLike, target: ShapeLike) -> Shape | None:
    """Give `target` a layout that makes the reshape from `source` a bitcast, or return None.

    For an untiled, static source, None means that no order of the axes will do. For a tiled one,
    the source's own tiles and no tiles are tried, and other tiles are not.

    >>> print(xl.algebra.align_layouts("f32[2,6]{0,1}", "f32[2,2,3]"))
    f32[2,2,3]{0,2,1}
    """
    old, new = reshape_operands(source, target)
    if old.element_type is not new.element_type:
        return None
    old = old if old.layout else old.replace(layout="C")
    for layout in _likely_layouts(old, new):
        # Sizes are compared first, since a layout that pads more might not even be valid.
        if stored_count(new.dimensions, layout) == stored_count(old.dimensions, layout_of(old)):
            aligned = new.replace(layout=layout)
            if reshape_is_bitcast(old, aligned):
                return aligned
    return None


def find_transpose_021(source: ShapeLike, target: ShapeLike) -> tuple[int, int, int] | None:
    """Return sizes (a, c, b) if the relayout to `target` turns memory [a, b, c] into [a, c, b].

    None if it does anything else or nothing, if the dimensions differ, or if either is tiled.

    >>> xl.algebra.find_transpose_021("f32[2,3,4]{2,1,0}", "f32[2,3,4]{1,2,0}")
    (2, 4, 3)
    """
    old, new = as_array_shape(source), as_array_shape(target)
    if old._bounds() != new._bounds() or layout_of(old).tiles or layout_of(new).tiles:
        return None
    ones = [axis for axis, size in enumerate(old.dimensions) if size == 1]
    old, new = delete_axes(old, ones), delete_axes(new, ones)
    before, after = (layout_of(array).minor_to_major[::-1] for array in (old, new))
    if before == after:
        return None
    first = next(place for place, axis in enumerate(before) if axis != after[place])
    second = before.index(after[first])
    parts = before[:first], before[second:], before[first:second]
    if sum(parts, ()) != after:
        return None
    a, c, b = (math.prod(old.dimensions[axis] for axis in part) for part in parts)
    return a, c, b


def _storage(array: Shape) -> tuple[object, ...]:
    layout = layout_of(array)
    width = stored_bits(array.element_type, layout)
    prefix = layout.dynamic_shape_metadata_prefix_bytes
    return array.element_type, width, array.byte_size, layout.memory_space, prefix


def _offset(array: Shape, n: Any) -> Any:
    return locate(array, unravel(n, array.dimensions))


def formulas_agree(old: Shape, new: Shape) -> bool:
    """Try to prove that each element keeps its offset. With tiles, False proves nothing."""
    n = Formula.position(old.element_count)
    return bool(_offset(old, n) == _offset(new, n))


def _keeps_offsets(old: Shape, new: Shape) -> bool:
    count = old.element_count
    if count <= 1 or formulas_agree(old, new):
        return True
    is_tiled = bool(layout_of(old).tiles or layout_of(new).tiles)
    if not is_tiled or count > _MOST_CHECKED_ONE_BY_ONE:
        return False
    return all(_offset(old, position) == _offset(new, position) for position in range(count))


def _likely_layouts(old: Shape, new: Shape) -> Iterator[Layout]:
    layout = layout_of(old)
    if old.dimensions == new.dimensions:
        yield layout
    ones = [axis for axis in reversed(range(new.rank)) if new.dimensions[axis] == 1]
    others = [axis for axis in reversed(range(new.rank)) if axis not in ones]
    steps = row_major_strides(new.dimensions)

    def by_stride(array: Shape) -> list[int]:
        """Order the new axes by how far one step along each moves in the source."""
        if not array.element_count:
            return others[:]
        return sorted(others, key=lambda axis: _offset(array, steps[axis]))

    order = by_stride(old.replace(layout="K"))
    yield replace(layout, minor_to_major=(*order, *ones))
    if layout.tiles:
        # Tiles pad an axis of size 1 too, so it matters that one is where the source has one.
        spare = ones[:]
        for place, axis in enumerate(layout.minor_to_major):
            if old.dimensions[axis] == 1 and spare:
                order.insert(place, spare.pop(0))
        yield replace(layout, minor_to_major=(*order, *spare))
        yield replace(layout, minor_to_major=(*by_stride(old), *ones), tiles=())
