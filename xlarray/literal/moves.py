"""The operations that move data, as checked and cached recipes.

They differ only in what they select from their source. The result's type and layout, `out=` and
the one copy are the same for all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xlarray.engine.buffers import Buffer, allocate_zeros, allocator
from xlarray.engine.copies import Copy, PaddingFill
from xlarray.engine.views import View
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.selections import IndexSelection, whole
from xlarray.literal.stored import Stored, check_array, live_view, storable
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout, LayoutLike, as_layout, row_major
from xlarray.shape.shape import Shape

Out = tuple[Shape, tuple[int, ...]]  # an `out=` argument's shape and live sizes


class Move:
    """Copies a view into the live part of an array, and clears that array's padding."""

    __slots__ = ("_allocate", "_copy", "_padding", "shape", "sizes")

    def __init__(self, source: View, shape: Shape, saturate: bool = False) -> None:
        self.shape, self.sizes, size = shape, source.dimensions, storable(shape).byte_size
        is_full = self.sizes == shape.dimensions
        self._allocate = allocator(size) if is_full else functools.partial(allocate_zeros, size)
        self._copy = Copy(source, live_view(shape, self.sizes), saturate).run
        self._padding = PaddingFill(shape) or None

    def run(self, source: Buffer, target: Buffer | None = None) -> Stored:
        if target is None:
            target = self._allocate()
        elif target.overlaps(source):
            finished = self.run(source)
            return Move(finished.view, self.shape).run(finished.buffer, target)
        self._copy(source, target)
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
    return recipe.run(source.buffer, None if out is None else out.buffer)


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
    return Move(
        selection.view, result_shape(source, selection, element_type, layout, out), saturate
    )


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
    fits = (shape.element_type, sizes) == (element_type, selection.view.dimensions)
    if not fits or (layout is not None and shape.layout != chosen):
        wanted = Shape(element_type, selection.view.dimensions, None if layout is None else chosen)
        live = f" with live sizes {sizes}" if shape.dynamic_axes else ""
        raise InvalidValueError(f"the result is {wanted}, but out is {shape}{live}")
    return shape


def check_convertible(source: PrimitiveType, target: PrimitiveType) -> None:
    if not target.is_array:
        raise InvalidTypeError(f"{target} is not a type that an array can hold")
    if source.is_complex and not target.is_complex:
        raise InvalidTypeError(f"converting {source} to {target} would drop the imaginary part")
