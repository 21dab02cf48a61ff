"""Reshape, bitcast and concatenate: operations that are more than one view of one source."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Placeholder
from xlarray.graph.rewrites import concatenated, converted, reshaped
from xlarray.literal.moves import Move, check_convertible, filled, move, result_shape
from xlarray.literal.selections import IndexSelection, static
from xlarray.literal.stored import Form, Stored, read_dense
from xlarray.shape.arguments import brief, from_start
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.layout import Layout, LayoutLike, row_major
from xlarray.shape.shape import Shape


def reshape(source: Stored, dimensions: tuple[int, ...]) -> Stored:
    shape = _reshaped_shape(source.form, dimensions)
    if not shape.dynamic_axes:
        return Stored(shape, read_dense(source.view, source.buffer))
    return filled(shape, reshaped(source.node, new_dimensions(source.node, dimensions)))


@functools.lru_cache(maxsize=256)
def _reshaped_shape(form: Form, dimensions: tuple[int, ...]) -> Shape:
    selection = IndexSelection.of(form.shape, form.sizes)
    dimensions = new_dimensions(selection.node, dimensions)
    return _bounded(form.element_type, dimensions, _reshaped_bounds(selection, dimensions))


def new_dimensions(node: Node, dimensions: tuple[int, ...]) -> tuple[int, ...]:
    """Check the dimensions that a node is reshaped to, and replace their -1."""
    if -1 in dimensions:
        dimensions = _inferred(dimensions, node.size)
    if (count := Shape(node.element_type, dimensions).element_count) != node.size:
        raise InvalidValueError(
            f"cannot reshape the {node.size:,} elements of {brief(node.dimensions)} "
            f"to the {count:,} of {brief(dimensions)}"
        )
    return dimensions


def _inferred(dimensions: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Replace the -1 among the dimensions by the size that makes `count` elements."""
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
    """Map the result's dynamic axes to their bounds.

    A dynamic axis of the source passes its room to grow to the result's axis in which it starts.
    """
    bounds: dict[int, int] = {}
    starts = [math.prod(dimensions[:axis]) for axis in range(len(dimensions))]
    for axis in source.dynamic_axes:
        size, bound = source.node.dimensions[axis], source.capacity[axis]
        start = math.prod(source.node.dimensions[:axis])
        places = list(enumerate(zip(starts, dimensions, strict=True)))
        same = [i for i, place in places if place == (start, size) and i not in bounds]
        around = [i for i, (low, length) in places if low <= start < low * length]
        if same:
            bounds[same[0]] = bound
        elif size and dimensions:
            place = around[0] if around else len(dimensions) - 1
            bounds[place] = -(-bounds.get(place, dimensions[place]) * bound // size)
    return bounds


def _bounded(element_type: PrimitiveType, sizes: tuple[int, ...], bounds: dict[int, int]) -> Shape:
    capacity = [bounds.get(axis, size) for axis, size in enumerate(sizes)]
    return Shape(element_type, capacity, dynamic_axes=bounds)


def bitcast(source: Stored, target: PrimitiveType) -> Stored:
    selection = IndexSelection.of(source.shape, source.sizes)
    element_type = source.shape.element_type
    if PrimitiveType.PRED in (element_type, target) and element_type is not target:
        raise InvalidTypeError(
            f"cannot bitcast {element_type} to {target}: pred has no defined bits"
        )
    if element_type.bits == target.bits:
        order, axes = Layout(selection.kept_order), selection.dynamic_axes
        shape = Shape(target, selection.capacity, order, dynamic_axes=axes)
        view = source.view._replace(format=format_of(target))
        return filled(shape, Source(target, view, source.buffer))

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
    bounds = {axis: selection.capacity[axis] for axis in kept}
    return filled(_bounded(target, sizes, bounds), result.node) if bounds else result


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
    forms = tuple([part.form for part in parts])
    wanted = None if out is None else out.form
    recipe = _prepare_join(forms, axis, element_type, saturate, layout, wanted)
    return recipe.run([part.buffer for part in parts], None if out is None else out.buffer)


@functools.lru_cache(maxsize=128)
def _prepare_join(
    parts: tuple[Form, ...],
    axis: int,
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
    out: Form | None,
) -> Move:
    selections = [
        IndexSelection.of(part.shape, part.sizes, Placeholder(n)) for n, part in enumerate(parts)
    ]
    whole = joined(selections, axis, element_type, saturate)
    return Move(whole.node, result_shape(parts[0].shape, whole, element_type, layout, out))


def joined(
    parts: Sequence[IndexSelection], axis: int, element_type: PrimitiveType | None, saturate: bool
) -> IndexSelection:
    if not parts:
        raise InvalidValueError("there must be at least one part to concatenate")
    first, kind = parts[0].node.dimensions, parts[0].node.element_type
    if not -len(first) <= axis < len(first):
        raise InvalidValueError(f"there is no axis {axis} in dimensions {first}")
    (axis,) = from_start((axis,), len(first))
    for index, (node, *_) in enumerate(parts):
        sizes = node.dimensions
        if len(sizes) != len(first) or any(sizes[a] != n for a, n in enumerate(first) if a != axis):
            raise InvalidValueError(
                f"parts may differ only along axis {axis}, "
                f"but part 0 has dimensions {first} and part {index} has {sizes}"
            )
        if element_type is None and node.element_type is not kind:
            raise InvalidTypeError(
                f"part 0 is {kind} and part {index} is {node.element_type}; "
                f"give an element_type to convert them"
            )
        check_convertible(node.element_type, element_type or kind)

    dynamic = {a for part in parts for a in part.dynamic_axes}
    columns = enumerate(zip(*(part.capacity for part in parts), strict=True))
    capacity = [sum(column) if a == axis else max(column) for a, column in columns]
    bounds = tuple(bound if a in dynamic else None for a, bound in enumerate(capacity))
    nodes = [converted(part.node, element_type or kind, saturate) for part in parts]
    return IndexSelection(concatenated(nodes, axis), bounds, parts[0].kept_order, False)
