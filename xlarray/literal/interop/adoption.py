"""Taking arrays as users hold them."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.views import View, memory_order
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.kernels.formats import BYTE
from xlarray.literal.interop.dlpack import from_dlpack
from xlarray.literal.interop.exporting import packed_in_pairs, to_numpy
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
        return adopt(array_from_numbers(x, wanted), wanted, copy=True)

    if not isinstance(x, Stored):
        x, is_shared = _taken(x)
        if copy is False and isinstance(x, Stored) and not is_shared:
            raise _needs_copy("its pairs of fp4 are not in row-major order")
    if isinstance(x, Stored):
        if wanted in (None, x.shape.element_type):
            return clone(x) if copy else x
        if copy is False:
            raise _needs_copy(f"its type is {x.shape.element_type}, not {wanted}")
        result = move(x, element_type=wanted)
    else:
        array = x
        actual = primitive_type(array.dtype)
        check_convertible(actual, wanted or actual)
        shape = Shape(
            wanted or actual, array.shape, Layout(memory_order(array.shape, array.strides))
        )
        obstacle = _obstacle(array, actual, shape) if is_shared else "it is computed lazily"
        if not copy and not obstacle:
            return Stored(shape, Buffer.borrow(array.view()))
        if copy is False:
            raise _needs_copy(obstacle)
        result = _copied(array, actual, shape)
    return result if copy else result.read_only()


def _needs_copy(reason: str | None) -> InvalidValueError:
    return InvalidValueError(f"copy=False, but this array cannot be shared: {reason}")


def _taken(x: Any) -> tuple[NDArray[Any] | Stored, bool]:
    """The array, and whether it is a view of `x`. Packed elements, which NumPy lacks, stay so."""
    masked, torch = sys.modules.get("numpy.ma"), sys.modules.get("torch")
    if masked and masked.is_masked(x):
        raise InvalidValueError("a masked array would lose its mask; pass x.filled(value)")
    if isinstance(x, np.ndarray):
        return np.asarray(x), True
    if torch and isinstance(x, torch.Tensor):
        # torch marks conjugation and negation with a flag, which DLPack cannot carry.
        is_lazy = x.is_conj() or x.is_neg()
        taken, is_shared = _from_dlpack(x.detach().resolve_conj().resolve_neg())
        return taken, is_shared and not is_lazy
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        return _from_dlpack(x)
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"cannot read this {type(x).__name__}: {error}") from error
    if array.dtype.kind in "OSU":
        raise InvalidTypeError(f"expected an array or numbers; got a {type(x).__name__}")
    return array, True


def _from_dlpack(producer: Any) -> tuple[NDArray[Any] | Stored, bool]:
    array, is_paired = from_dlpack(producer)
    if not is_paired:
        return array, True
    dense = np.ascontiguousarray(array)
    shape = packed_in_pairs((*dense.shape[:-1], 2 * dense.shape[-1]))
    stored = Stored(shape, Buffer.borrow(dense))
    return (stored, True) if array.flags.c_contiguous else (stored.read_only(), False)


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
