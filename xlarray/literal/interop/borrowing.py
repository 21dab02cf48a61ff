"""`Literal.from_buffer`, which shares bytes that are already in a shape's layout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.stored import Stored, storable
from xlarray.shape.arguments import brief
from xlarray.shape.shape import Shape


def borrow(buffer: Any, shape: Shape) -> Stored:
    """Wrap one buffer as an array, or a list of buffers as the arrays of a tuple."""
    if shape.is_array:
        return _borrow(iter([buffer]), shape)
    needed = _count_arrays(shape)
    if not isinstance(buffer, list | tuple) or len(buffer) != needed:
        raise InvalidValueError(f"{shape} needs a list of {needed} buffers, one for each array")
    return _borrow(iter(buffer), shape)


def _count_arrays(shape: Shape) -> int:
    return 1 if shape.is_array else sum(map(_count_arrays, shape.elements))


def _borrow(buffers: Iterator[Any], shape: Shape) -> Stored:
    if shape.is_tuple:
        return Stored.of_members([_borrow(buffers, member) for member in shape.elements])
    shape = storable(shape)
    if not shape.is_array:
        return Stored(shape)
    memory = Buffer.borrow(bytes_of(next(buffers)))
    if memory.size != shape.byte_size:
        raise InvalidValueError(
            f"{shape} takes {shape.byte_size:,} bytes, but the buffer has {memory.size:,}"
        )
    return Stored(shape, memory)


def bytes_of(buffer: Any) -> NDArray[np.uint8]:
    if isinstance(buffer, np.ndarray):
        # Arrays of the narrow types do not support the buffer protocol.
        if buffer.dtype.hasobject:
            raise InvalidTypeError("an array of Python objects has no bytes to borrow")
        if buffer.flags.c_contiguous:
            return np.asarray(buffer).reshape(-1).view(np.uint8)
    else:
        try:
            view = memoryview(buffer)
        except (TypeError, ValueError):
            raise InvalidTypeError(f"expected a buffer of bytes; got {brief(buffer)}") from None
        if "O" in view.format:
            raise InvalidTypeError("an array of Python objects has no bytes to borrow")
        if view.c_contiguous:
            return np.frombuffer(view, np.uint8)
    raise InvalidValueError("the buffer must be C-contiguous; asliteral takes other arrays")
