"""Taking arrays as users hold them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.views import View, memory_order
from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import BYTE
from xlarray.literal.interop.exporting import to_numpy
from xlarray.literal.interop.foreign import check_members, needs_copy, take
from xlarray.literal.moves import Move, check_convertible, move
from xlarray.literal.numbers import array_from_numbers
from xlarray.literal.stored import Stored
from xlarray.literal.trees import clone
from xlarray.shape.element_types import PrimitiveType, format_of, primitive_type
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape


def adopt(x: Any, wanted: PrimitiveType | None = None, copy: bool | None = None) -> Stored:
    """What `asliteral` does; `x` may also be what a Literal holds."""
    if isinstance(x, list | tuple | range | int | float | complex | np.generic):
        if copy is False:
            raise InvalidValueError(f"a {type(x).__name__} has no memory to share, but copy=False")
        if isinstance(x, list | tuple):
            check_members(x)
        return adopt(array_from_numbers(x, wanted), wanted, copy=True)

    if not isinstance(x, Stored):
        x, why_copied = take(x, must_share=copy is False)
        if copy is False and why_copied:
            raise needs_copy(why_copied)
    if isinstance(x, Stored):
        if wanted in (None, x.shape.element_type):
            return clone(x) if copy else x
        if copy is False:
            raise needs_copy(f"its type is {x.shape.element_type}, not {wanted}")
        result = move(x, element_type=wanted)
    else:
        array = x
        actual = primitive_type(array.dtype)
        check_convertible(actual, wanted or actual)
        shape = Shape(
            wanted or actual, array.shape, Layout(memory_order(array.shape, array.strides))
        )
        obstacle = _obstacle(array, actual, shape)
        if not copy and not obstacle:
            borrowed = Stored(shape, Buffer.borrow(array.view()))
            return borrowed.read_only() if why_copied else borrowed
        if copy is False and obstacle:
            raise needs_copy(obstacle)
        result = _copied(array, actual, shape)
    return result if copy else result.read_only()


def _obstacle(array: NDArray[Any], actual: PrimitiveType, shape: Shape) -> str | None:
    assert shape.layout is not None
    if actual is not shape.element_type:
        return f"its type is {actual}, not {shape.element_type}"
    if not array.dtype.isnative:
        return "its bytes are in the other order"
    if not array.transpose(shape.layout.minor_to_major).flags.f_contiguous:
        return f"its strides {array.strides} leave gaps, repeat elements or run backwards"
    return None


def element_view(array: NDArray[Any]) -> View | None:
    """None for a foreign byte order, or strides that split elements."""
    form = format_of(primitive_type(array.dtype))
    if array.dtype.isnative and all(stride % form.size == 0 for stride in array.strides):
        return View(form, array.shape, tuple(stride // form.size for stride in array.strides))
    return None


def byte_view(array: NDArray[Any]) -> View:
    """Any array as bytes in native order, along two more axes: a complex part, and its byte."""
    width = format_of(primitive_type(array.dtype)).part.size
    dimensions = *array.shape, array.itemsize // width, width
    if array.dtype.isnative:
        return View(BYTE, dimensions, (*array.strides, width, 1))
    return View(BYTE, dimensions, (*array.strides, width, -1), width - 1)


def _copied(array: NDArray[Any], actual: PrimitiveType, shape: Shape) -> Stored:
    memory = Buffer.borrow(array)
    if view := element_view(array):
        return Move(view, shape).run(memory)
    plain = Shape(actual, shape.dimensions, shape.layout)
    result = Stored.uninitialised(plain)
    Copy(byte_view(array), byte_view(to_numpy(result, actual.dtype, False))).run(
        memory, result.buffer
    )
    return result if plain == shape else move(result, element_type=shape.element_type)
