"""The evaluator's arrays are NumPy views, whose copies and conversions the engine makes.

An array holds logical values, in whatever order its memory happens to have, so a transpose or a
broadcast costs nothing. No array is written to once it is a value, except through `claim`.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View
from xlarray.kernels.formats import Kind
from xlarray.shape.element_types import PrimitiveType, format_of, primitive_type
from xlarray.shape.shape import Shape

Array: TypeAlias = NDArray[Any]
Axes: TypeAlias = tuple[int, ...]

_shape = functools.lru_cache(maxsize=1024)(Shape)
_type_for = functools.cache(primitive_type)


class _UnsharedBuffer(Buffer):
    """This memory is reached only through the one NumPy array that `_array_in` puts over it."""

    __slots__ = ()


def type_of(x: Array) -> PrimitiveType:
    return _type_for(x.dtype)


@functools.cache
def working_type(element_type: PrimitiveType) -> PrimitiveType:
    """Return the narrowest type that processors compute in that holds all of a type's values."""
    if element_type.is_floating and element_type.bits < 32:
        return PrimitiveType.F32
    if element_type.is_integer and element_type.bits < 8:
        return PrimitiveType.S8 if format_of(element_type).kind is Kind.SIGNED else PrimitiveType.U8
    return element_type


def empty(element_type: PrimitiveType, dimensions: Sequence[int]) -> Array:
    """Allocate a writable row-major array."""
    block = allocate(_shape(element_type, tuple(dimensions)).byte_size)
    return _array_in(
        _UnsharedBuffer(block, block.address, block.size), element_type.dtype, dimensions
    )


def _array_in(memory: _UnsharedBuffer, dtype: np.dtype[Any], dimensions: Sequence[int]) -> Array:
    return np.ndarray(dimensions, dtype, np.asarray(memory))


def claim(values: list[Any], position: int) -> Array:
    """Take an array out of a list, to write to it. It is copied unless nothing else can see it.

    Every view of a private buffer keeps the array over that buffer alive. So if that array dies
    with our reference, the memory is ours. This makes a loop that fills a buffer linear in time.
    """
    x, values[position] = values[position], None
    memory = getattr(x.base, "base", None)
    if not (
        isinstance(memory, _UnsharedBuffer) and x.flags.c_contiguous and x.nbytes == memory.size
    ):
        return copied(x)
    whole, dtype, dimensions = weakref.ref(x.base), x.dtype, x.shape
    del x
    again = _array_in(memory, dtype, dimensions)
    return again if whole() is None else copied(again)


def view_of(x: Array) -> View:
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return View(format_of(type_of(x)), x.shape, strides)


def assign(target: Array, source: Array) -> None:
    """Copy, convert and broadcast into other memory."""
    if source.shape != target.shape:
        source = np.broadcast_to(source, target.shape)
    if target.size:
        copy = prepared_copy(view_of(source), view_of(target))
        copy.run(Buffer.borrow(source), Buffer.borrow(target))


def copied(x: Array, element_type: PrimitiveType | None = None) -> Array:
    """Return a writable row-major copy."""
    result = empty(element_type or type_of(x), x.shape)
    assign(result, x)
    return result


def filled(value: Array, dimensions: Sequence[int]) -> Array:
    return copied(np.broadcast_to(value, dimensions))


def unrepeated(x: Array) -> Array:
    """Shrink a broadcast array to size 1 on the axes along which it repeats."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None if stride else 1) for stride in x.strides)]


def repeated(x: Array, dimensions: Axes) -> Array:
    return x if x.shape == dimensions else np.broadcast_to(x, dimensions)


def common_dimensions(arrays: Iterable[Array]) -> Axes:
    found = {x.shape for x in arrays}
    return found.pop() if len(found) == 1 else np.broadcast_shapes(*found)


def converted(x: Array, element_type: PrimitiveType) -> Array:
    """Convert values, rounding once. A complex number made real loses its imaginary part."""
    if x.dtype.kind == "c" and not element_type.is_complex:
        x = x.real
    if type_of(x) is element_type:
        return x
    return repeated(copied(unrepeated(x), element_type), x.shape)


def widened(x: Array) -> Array:
    return converted(x, working_type(type_of(x)))


def reshaped(x: Array, dimensions: Sequence[int]) -> Array:
    """Reshape an array, as a view if the strides allow one."""
    try:
        return x.reshape(dimensions, copy=False)
    except ValueError:
        return copied(x).reshape(dimensions)


def bits_of(x: Array) -> Array:
    """View the same memory as unsigned integers."""
    return x.view(f"u{x.itemsize}")


def windows_of(x: Array, sizes: Sequence[int], axes: Sequence[int]) -> Array:
    """View sliding windows: `axes` count their positions, and new last axes their elements."""
    # NumPy's stride tricks know only its own types.
    opaque = x.view(f"V{x.itemsize}")
    return sliding_window_view(opaque, tuple(sizes), tuple(axes)).view(x.dtype)


def part_of(x: Array, key: Iterable[Any]) -> Array:
    """Return `x[key]`, as an array even where NumPy would give a scalar."""
    whole_key: Any = (*key, ...)
    part: Array = x[whole_key]
    return part


def other_axes(rank: int, *groups: Sequence[int]) -> Axes:
    return tuple(axis for axis in range(rank) if not any(axis in group for group in groups))


def inverse(order: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
