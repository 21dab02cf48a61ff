"""Reshape, bitcast and concatenate: operations that are more than one view of one source."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from xlarray.engine.copies import PaddingFill, is_large
from xlarray.engine.joins import Join, Link
from xlarray.engine.views import View
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.moves import Move, Out, check_convertible, move, result_shape
from xlarray.literal.selections import IndexSelection, static
from xlarray.literal.stored import Stored, live_view, read_dense
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.layout import Layout, LayoutLike, row_major
from xlarray.shape.shape import Shape


def reshape(source: Stored, dimensions: tuple[int, ...]) -> Stored:
    selection = IndexSelection.of(source.shape, source.sizes)
    if -1 in dimensions:
        dimensions = _inferred(dimensions, selection.view.count)
    shape = Shape(source.shape.element_type, dimensions)
    if shape.element_count != selection.view.count:
        raise InvalidValueError(
            f"cannot reshape the {selection.view.count:,} elements of {brief(source.sizes)} "
            f"to the {shape.element_count:,} of {brief(dimensions)}"
        )
    result = Stored(shape, read_dense(selection.view, source.buffer))
    return _with_bounds(result, _reshaped_bounds(selection, dimensions))


def _inferred(dimensions: tuple[int, ...], count: int) -> tuple[int, ...]:
    """The dimensions, with their -1 replaced by the size that makes `count` elements."""
    if sum(size < 0 for size in dimensions) > 1:
        raise InvalidValueError(
            f"one dimension may be -1, and no other negative; got {brief(dimensions)}"
        )
    others = math.prod(size for size in dimensions if size != -1)
    if others == 0:
        raise InvalidValueError(f"-1 could be any size beside a 0; got {brief(dimensions)}")
    if count % others:
        raise InvalidValueError(
            f"cannot reshape {count:,} elements to {brief(dimensions)}: "
            f"they are not a multiple of {brief(others)}"
        )
    return tuple(count // others if size == -1 else size for size in dimensions)


def _reshaped_bounds(source: IndexSelection, dimensions: tuple[int, ...]) -> dict[int, int]:
    """A dynamic axis passes its room to grow to the result's axis in which it starts."""
    bounds: dict[int, int] = {}
    starts = [math.prod(dimensions[:axis]) for axis in range(len(dimensions))]
    for axis in source.dynamic_axes:
        size, bound = source.view.dimensions[axis], source.capacity[axis]
        start = math.prod(source.view.dimensions[:axis])
        places = list(enumerate(zip(starts, dimensions, strict=True)))
        same = [i for i, place in places if place == (start, size) and i not in bounds]
        around = [i for i, (low, length) in places if low <= start < low * length]
        if same:
            bounds[same[0]] = bound
        elif size and dimensions:
            place = around[0] if around else len(dimensions) - 1
            bounds[place] = -(-bounds.get(place, dimensions[place]) * bound // size)
    return bounds


def _with_bounds(source: Stored, bounds: dict[int, int]) -> Stored:
    if not bounds:
        return source
    capacity = [bounds.get(axis, size) for axis, size in enumerate(source.sizes)]
    shape = Shape(source.shape.element_type, capacity, dynamic_axes=bounds)
    return Move(source.view, shape).run(source.buffer)


def bitcast(source: Stored, target: PrimitiveType) -> Stored:
    selection, element_type = (
        IndexSelection.of(source.shape, source.sizes),
        source.shape.element_type,
    )
    if PrimitiveType.PRED in (element_type, target) and element_type is not target:
        raise InvalidTypeError(
            f"cannot bitcast {element_type} to {target}: pred has no defined bits"
        )
    if element_type.bits == target.bits:
        order, axes = Layout(selection.kept_order), selection.dynamic_axes
        shape = Shape(target, selection.capacity, order, dynamic_axes=axes)
        return Move(selection.view._replace(format=format_of(target)), shape).run(source.buffer)

    ratio, uneven = divmod(max(element_type.bits, target.bits), min(element_type.bits, target.bits))
    if uneven:
        raise InvalidTypeError(
            f"cannot bitcast {element_type} to {target}: neither width divides the other"
        )
    if target.bits < element_type.bits:
        sizes = (*source.sizes, ratio)
    elif source.sizes[-1:] == (ratio,):
        sizes = source.sizes[:-1]
    else:
        raise InvalidValueError(
            f"a bitcast from {element_type} to {target} needs a last dimension of {ratio}; "
            f"got {brief(source.sizes)}"
        )
    # Row-major and packed, both arrays are the same bits.
    bits = move(source, static, layout=_tight(element_type, len(source.sizes))).buffer
    result = Stored(Shape(target, sizes, _tight(target, len(sizes))), bits)
    if target.bits < 8:
        result = move(result)
    kept = (axis for axis in selection.dynamic_axes if axis < len(sizes))
    return _with_bounds(result, {axis: selection.capacity[axis] for axis in kept})


def _tight(element_type: PrimitiveType, rank: int) -> Layout:
    return replace(
        row_major(rank), element_size_in_bits=element_type.bits if element_type.bits < 8 else 0
    )


def concatenate(
    parts: Sequence[Stored],
    axis: int,
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
    out: Stored | None,
) -> Stored:
    wanted = None if out is None else (out.shape, out.sizes)
    forms = tuple((part.shape, part.sizes) for part in parts)
    shape, sizes, join, padding = _prepare_join(forms, axis, element_type, saturate, layout, wanted)
    if out is not None and not any(out.buffer.overlaps(part.buffer) for part in parts):
        result = out
    elif sizes == shape.dimensions:
        result = Stored.uninitialised(shape)
    else:
        result = Stored.zeros(shape, sizes)
    join.run([part.buffer for part in parts], [result.buffer])
    padding.clear(result.buffer)
    return result if out is None or result is out else move(result, out=out)


@functools.lru_cache(maxsize=128)
def _prepare_join(
    parts: tuple[tuple[Shape, tuple[int, ...]], ...],
    axis: int,
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
    out: Out | None,
) -> tuple[Shape, tuple[int, ...], Join, PaddingFill]:
    """From the parts' shapes and live sizes: those of the result, and the copies that fill it."""
    selections = [IndexSelection.of(*part) for part in parts]
    joined, first = _joined(selections, axis), parts[0][0]
    for index, (part, _) in enumerate(parts):
        if element_type is None and part.element_type is not first.element_type:
            raise InvalidTypeError(
                f"part 0 is {first.element_type} and part {index} is "
                f"{part.element_type}; give an element_type to convert them"
            )
        check_convertible(part.element_type, element_type or part.element_type)
    shape, sizes = result_shape(first, joined, element_type, layout, out), joined.view.dimensions

    target, start, links = live_view(shape, sizes), [0] * len(sizes), []
    for index, (view, *_) in enumerate(selections):
        links.append(Link(index, view, 0, target.sliced(Box(tuple(start), view.dimensions))))
        start[axis] += view.dimensions[axis]
    return shape, sizes, Join(links, saturate, is_large(shape.byte_size)), PaddingFill(shape)


def _joined(parts: list[IndexSelection], axis: int) -> IndexSelection:
    """The dimensions and bounds of a concatenation. Its view has no strides."""
    if not parts:
        raise InvalidValueError("there must be at least one part to concatenate")
    first = parts[0].view.dimensions
    if axis >= len(first):
        raise InvalidValueError(f"there is no axis {axis} in dimensions {first}")
    for index, part in enumerate(parts):
        sizes = part.view.dimensions
        if len(sizes) != len(first) or any(sizes[a] != n for a, n in enumerate(first) if a != axis):
            raise InvalidValueError(
                f"parts may differ only along axis {axis}, "
                f"but part 0 has dimensions {first} and part {index} has {sizes}"
            )

    def combine(each: list[tuple[int, ...]]) -> tuple[int, ...]:
        columns = enumerate(zip(*each, strict=True))
        return tuple(sum(column) if a == axis else max(column) for a, column in columns)

    dynamic = {a for part in parts for a in part.dynamic_axes}
    capacity = combine([part.capacity for part in parts])
    bounds = tuple(bound if a in dynamic else None for a, bound in enumerate(capacity))
    view = View(parts[0].view.format, combine([part.view.dimensions for part in parts]), ())
    return IndexSelection(view, bounds, parts[0].kept_order, False)
