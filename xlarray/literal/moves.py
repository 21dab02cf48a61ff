"""A Literal's operations that move data. Each is a lazy array of one step, computed at once.

They differ only in what they select from their source. The checks and the plan are cached together
by the arguments, since for a small array they would take many times as long as the copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xlarray.engine.buffers import Buffer, allocate_zeros, allocator
from xlarray.engine.copies import PaddingFill, is_large
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Placeholder, structure_of
from xlarray.graph.sinks.memory import store
from xlarray.graph.sinks.targets import assign
from xlarray.graph.storing import plan_storing
from xlarray.literal.selections import IndexSelection, whole
from xlarray.literal.stored import Stored, check_array, live_view, storable
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout, LayoutLike, as_layout, row_major
from xlarray.shape.shape import Shape

Out = tuple[Shape, tuple[int, ...]]  # an `out=` argument's shape and live sizes


padding_of = functools.lru_cache(maxsize=256)(PaddingFill)


def filled(shape: Shape, node: Node, saturate: bool = False, out: Stored | None = None) -> Stored:
    """Compute a node into the live part of a new array or of `out`, and clear its padding."""
    if out is not None:
        assign(out.node, node, saturate)
    else:
        is_full = node.dimensions == shape.dimensions
        out = (
            Stored.uninitialised(storable(shape))
            if is_full
            else Stored.zeros(shape, node.dimensions)
        )
        store(node, out.node, saturate)
    padding_of(out.shape).clear(out.buffer)
    return out


class Move:
    """It does what `filled` does, for a ready node whose buffers are placeholders."""

    __slots__ = ("_allocate", "_padding", "_parts", "_store", "shape", "sizes")

    def __init__(self, node: Node, shape: Shape, saturate: bool = False) -> None:
        self.shape, self.sizes, size = shape, node.dimensions, storable(shape).byte_size
        is_full = self.sizes == shape.dimensions
        self._allocate = allocator(size) if is_full else functools.partial(allocate_zeros, size)
        self._padding = padding_of(shape) or None
        self._store: Callable[[Sequence[Buffer]], object] = len  # which does nothing
        # Each buffer of the plan is some bytes into a source's, unless they are just the same.
        self._parts: list[tuple[int, int]] | None = None
        if node.size:
            target = Source(shape.element_type, live_view(shape, self.sizes), Placeholder(0))
            structure, (_, *buffers) = structure_of((target, node))
            self._store = plan_storing(structure, saturate, is_large(size), False).run
            parts = [(Placeholder.under(buffer).number, buffer.address) for buffer in buffers]
            self._parts = None if parts == [(n, 0) for n in range(len(parts))] else parts

    def run(self, sources: Sequence[Buffer], target: Buffer | None = None) -> Stored:
        if target is None:
            target = self._allocate()
        elif any(map(target.overlaps, sources)):
            return filled(
                self.shape, self.run(sources).node, out=Stored(self.shape, target, self.sizes)
            )
        if self._parts is not None:
            sources = [sources[number].part(offset, 0) for number, offset in self._parts]
        self._store((target, *sources))
        if self._padding is not None:
            self._padding.clear(target)
        return Stored(self.shape, target, self.sizes)


def move(
    source: Stored,
    select: Callable[..., IndexSelection] = whole,
    arguments: tuple[Any, ...] = (),
    element_type: PrimitiveType | None = None,
    saturate: bool = False,
    layout: LayoutLike | None = None,
    out: Stored | None = None,
) -> Stored:
    wanted = None if out is None else (out.shape, out.sizes)
    recipe = prepare(
        source.shape, source.sizes, select, arguments, element_type, saturate, layout, wanted
    )
    return recipe.run((source.buffer,), None if out is None else out.buffer)


@functools.lru_cache(maxsize=1024)
def prepare(
    source: Shape,
    sizes: tuple[int, ...],
    select: Callable[..., IndexSelection],
    arguments: tuple[Any, ...],
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
    out: Out | None,
) -> Move:
    selection = select(IndexSelection.of(source, sizes), *arguments)
    shape = result_shape(source, selection, element_type, layout, out)
    return Move(selection.node, shape, saturate)


def result_shape(
    source: Shape,
    selection: IndexSelection,
    element_type: PrimitiveType | None,
    layout: LayoutLike | None,
    out: Out | None,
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

    shape, sizes = out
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
