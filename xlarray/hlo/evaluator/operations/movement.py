"""These opcodes move elements and compute nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    Axes,
    assign,
    claim,
    converted,
    copied,
    empty,
    filled,
    inverse,
    other_axes,
    part_of,
    type_of,
)
from xlarray.hlo.evaluator.machine.values import load, share
from xlarray.literal import reshaping
from xlarray.literal.stored import Stored, storable
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, layout_of


def bitcast(x: Array, source: Shape, target: Shape) -> Array:
    """Read the bytes that `source` stores, with its tiles and packing, as `target`."""
    if source.byte_size != target.byte_size:
        # Some back ends add tiles or packing after they have made their bitcasts.
        source, target = _tight(source), _tight(target)
    return _cleaned(load(Stored(storable(target), share(x, source).buffer)), source.element_type)


def _tight(shape: Shape) -> Shape:
    bits, order = shape.element_type.bits, layout_of(shape).minor_to_major
    return shape.replace(layout=Layout(order, element_size_in_bits=bits if bits < 8 else 0))


def reinterpreted(x: Array, element_type: PrimitiveType) -> Array:
    """Read each element's bytes as another type of the same size."""
    return _cleaned(x.view(element_type.dtype), type_of(x))


def _cleaned(x: Array, former: PrimitiveType) -> Array:
    """Copy a sub-byte array to clear its spare bits, which the former type may have set."""
    return copied(x) if type_of(x).bits < 8 and type_of(x) is not former else x


def bitcast_convert(x: Array, element_type: PrimitiveType) -> Array:
    if type_of(x).bits == element_type.bits:
        return reinterpreted(x, element_type)
    result: Array = load(reshaping.bitcast(share(x, Shape(type_of(x), x.shape)), element_type))
    return result


def broadcast(x: Array, dimensions: Axes, axes: Axes) -> Array:
    """Broadcast `x` so that its axis i becomes `axes[i]`."""
    new_axes = other_axes(len(dimensions), axes)
    return np.broadcast_to(np.expand_dims(x.transpose(inverse(axes)), new_axes), dimensions)


def iota(element_type: PrimitiveType, dimensions: Axes, axis: int) -> Array:
    if 0 in dimensions or not dimensions:
        return filled(converted(np.array(0), element_type), dimensions)
    return broadcast(converted(np.arange(dimensions[axis]), element_type), dimensions, (axis,))


def sliced(x: Array, key: Sequence[slice]) -> Array:
    """Slice as a view, or as a copy if a view would keep much more memory alive than it shows."""
    part = part_of(x, key)
    return part if 2 * part.size >= x.size or 0 in x.strides else copied(part)


def _clamped(dimensions: Axes, sizes: Axes, indices: Sequence[Array]) -> tuple[Any, ...]:
    # Old modules give one vector of indices instead of a scalar for each axis.
    starts = [int(start) for index in indices for start in index.flat]
    key = []
    for start, size, whole in zip(starts, sizes, dimensions, strict=True):
        start = max(0, min(start, whole - size))
        key.append(slice(start, start + size))
    return tuple(key)


def dynamic_slice(x: Array, indices: Sequence[Array], sizes: Axes) -> Array:
    return sliced(x, _clamped(x.shape, sizes, indices))


def dynamic_update_slice(operands: list[Any]) -> Array:
    target, (update, *indices) = claim(operands, 0), operands[1:]
    assign(part_of(target, _clamped(target.shape, update.shape, indices)), update)
    return target


def concatenate(parts: Sequence[Array], axis: int, dimensions: Axes) -> Array:
    result, start = empty(type_of(parts[0]), dimensions), 0
    for part in parts:
        limit = start + part.shape[axis]
        assign(result[(slice(None),) * axis + (slice(start, limit),)], part)
        start = limit
    return result


def pad(x: Array, value: Array, padding: Sequence[tuple[int, int, int]]) -> Array:
    """Add low, high and interior padding on each axis. A negative edge removes elements."""
    if not any(map(any, padding)):
        return x
    dimensions, source, target = [], [], []
    for size, (low, high, interior) in zip(x.shape, padding, strict=True):
        step = interior + 1
        padded = max(low + size + max(size - 1, 0) * interior + high, 0)
        # Element i lands at low + i * step.
        first = max(0, -(low // step))
        limit = max(first, min(size, -((low - padded) // step)))
        dimensions.append(padded)
        source.append(slice(first, limit))
        target.append(slice(low + first * step, low + limit * step, step))
    result = filled(value, dimensions)
    assign(result[tuple(target)], x[tuple(source)])
    return result
