"""Where another library's array has its elements, cached by type, dimensions and strides."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from xlarray.engine.views import View, memory_order
from xlarray.literal.stored import Form, Placement, form_of
from xlarray.shape.element_types import PrimitiveType, format_of, primitive_type
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape


class Strided(Placement):
    """A strided array has any strides, and lies in a buffer that is just the bytes that it
    spans.
    """

    form: Form | None  # if it is dense in some order of its axes

    def __init__(
        self, element_type: PrimitiveType, dimensions: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        view = View(format_of(element_type), dimensions, strides)
        span = view.byte_span
        self.element_type, self.first, self.size = element_type, -span.start, len(span)
        self.view = view._replace(offset=self.first // view.format.size)
        order, self.form = memory_order(dimensions, strides), None
        if not span or view.is_dense(order):
            self.form = form_of(Shape(element_type, dimensions, Layout(order)), dimensions)


@functools.lru_cache(maxsize=1024)
def numpy_placement(
    dtype: np.dtype[Any], dimensions: tuple[int, ...], strides: tuple[int, ...]
) -> Strided | None:
    """Return the placement, or None for swapped bytes or strides that split elements."""
    element_type, size = primitive_type(dtype), dtype.itemsize
    splits = any(n > 1 and stride % size for n, stride in zip(dimensions, strides, strict=True))
    if not dtype.isnative or (splits and 0 not in dimensions):
        return None
    return Strided(element_type, dimensions, tuple([stride // size for stride in strides]))
