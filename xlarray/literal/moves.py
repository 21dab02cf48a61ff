"""A Literal's operations that move data. Each is a lazy array of one step, computed at once.

They differ only in what they select from their source. The checks and the plan are cached together
by the arguments, since for a small array they would take many times as long as the copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xlarray.engine.buffers import Buffer, allocate, allocate_zeros
from xlarray.engine.copies import Copy, PaddingFill, is_large, prepared_copy
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Placeholder, number_of, structure_of
from xlarray.graph.sinks.memory import store
from xlarray.graph.sinks.targets import assign
from xlarray.graph.storing import plan_storing
from xlarray.literal.selections import IndexSelection, whole
from xlarray.literal.stored import Form, Stored, check_array, form_of, storable
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout, LayoutLike, as_layout, row_major
from xlarray.shape.shape import Shape

padding_of = functools.lru_cache(maxsize=256)(PaddingFill)


def filled(shape: Shape, node: Node, saturate: bool = False, out: Stored | None = None) -> Stored:
    """Compute a node into the live part of a new array or of `out`, and clear its padding."""
    if out is not None:
        assign(out.node, node, saturate)
    else:
        if node.dimensions == shape.dimensions:
            out = Stored.uninitialised(storable(shape))
        else:
            out = Stored.zeros(shape, node.dimensions)
        store(node, out.node, saturate)
    padding_of(out.shape).clear(out.buffer)
    return out


class Move:
    """A move is a reusable plan of what `filled` does, for a ready node whose buffers are
    placeholders.
    """

    __slots__ = ("_allocate", "_form", "_padding", "_parts", "_store", "copy")

    def __init__(self, node: Node, shape: Shape, saturate: bool = False) -> None:
        self._form, size = form_of(shape, node.dimensions), storable(shape).byte_size
        is_full = node.dimensions == shape.dimensions
        self._allocate = allocate if is_full else allocate_zeros
        self._padding = padding_of(shape) or None
        self._store: Callable[[Sequence[Buffer]], object] = lambda buffers: None
        # Each buffer of the plan is a source's number and a byte offset. None means the sources.
        self._parts: list[tuple[int, int]] | None = None
        self.copy: Copy | None = None  # set if one copy does the whole move
        if not node.size:
            return
        target = Source(shape.element_type, self._form.view, Placeholder(0))
        if isinstance(node, Source) and number_of(node) == 0 and is_full and not self._padding:
            self.copy = prepared_copy(node.view, target.view, saturate)
            return
        structure, (_, *buffers) = structure_of((target, node))
        self._store = plan_storing(structure, saturate, is_large(size), False).run
        parts = [(Placeholder.under(buffer).number, buffer.address) for buffer in buffers]
        self._parts = None if parts == [(n, 0) for n in range(len(parts))] else parts

    def run(self, sources: Sequence[Buffer], target: Buffer | None = None) -> Stored:
        form = self._form
        if target is None:
            target = self._allocate(form.size)
        elif any(map(target.overlaps, sources)):
            return filled(form.shape, self.run(sources).node, out=Stored.of(form, target))
        if self.copy is not None:
            self.copy.run(sources[0], target)
            return Stored.of(form, target)
        if self._parts is not None:
            sources = [sources[number].part(offset, 0) for number, offset in self._parts]
        self._store((target, *sources))
        if self._padding is not None:
            self._padding.clear(target)
        return Stored.of(form, target)


def move(
    source: Stored,
    select: Callable[..., IndexSelection] = whole,
    arguments: tuple[Any, ...] = (),
    element_type: PrimitiveType | None = None,
    layout: LayoutLike | None = None,
) -> Stored:
    recipe = prepare(source.form, select, arguments, element_type, False, layout, None)
    return recipe.run((source.buffer,))


@functools.lru_cache(maxsize=1024)
def prepare(
    source: Form,
    select: Callable[..., IndexSelection],
    arguments: tuple[Any, ...],
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
    out: Form | None,
) -> Move:
    selection = select(IndexSelection.of(source.shape, source.sizes), *arguments)
    shape = result_shape(source.shape, selection, element_type, layout, out)
    return Move(selection.node, shape, saturate)


def result_shape(
    source: Shape,
    selection: IndexSelection,
    element_type: PrimitiveType | None,
    layout: LayoutLike | None,
    out: Form | None,
) -> Shape:
    assert source.layout is not None
    element_type, order = element_type or source.element_type, selection.kept_order
    check_convertible(source.element_type, element_type)
    if layout is not None:
        kept = replace(source.layout, minor_to_major=order)
        if element_type is not source.element_type:
            kept = replace(kept, element_size_in_bits=0)
        chosen = as_layout(layout, len(order), kept)
    else:
        chosen = Layout(order) if selection.keeps_order_by_default else row_major(len(order))
    result = Shape(element_type, selection.capacity, chosen, dynamic_axes=selection.dynamic_axes)
    if out is None:
        return storable(result)

    shape, sizes = out.shape, out.sizes
    check_array(shape)
    fits = (shape.element_type, sizes) == (element_type, selection.node.dimensions)
    if not fits or (layout is not None and shape.layout != chosen):
        wanted = Shape(element_type, selection.node.dimensions, None if layout is None else chosen)
        live = f" with live sizes {sizes}" if shape.dynamic_axes else ""
        raise InvalidValueError(f"the result is {wanted}, but out is {shape}{live}")
    return shape


def check_convertible(source: PrimitiveType, target: PrimitiveType) -> None:
    if not target.is_array:
        raise InvalidTypeError(f"{target} is not a type that an array can hold")
    if source.is_complex and not target.is_complex:
        raise InvalidTypeError(f"converting {source} to {target} would drop the imaginary part")
