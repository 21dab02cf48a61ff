"""Handing an array to NumPy, or to any consumer of DLPack."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.views import View
from xlarray.errors import ExchangeError, InvalidValueError
from xlarray.literal.interop.dlpack import PAIRED, mark_as_copy, relabel
from xlarray.literal.moves import filled, move
from xlarray.literal.selections import static
from xlarray.literal.stored import Form, Stored
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape

HOST = 1, 0  # DLPack's CPU device


def to_numpy(source: Stored, dtype: np.dtype[Any] | None, copy: bool | None) -> NDArray[Any]:
    """Return the values as an ndarray, with their bits read as `dtype` if that is given."""
    form = source.form
    if (strides := form.byte_strides) is not None and not copy:
        return source.buffer.as_array(form.sizes, form.dtype if dtype is None else dtype, strides)
    if copy is False:
        raise InvalidValueError(f"NumPy cannot view {source.shape} without a copy")
    plain = move(source, static)
    return to_numpy(plain if copy else plain.read_only(), dtype, None)


def packed_in_pairs(dimensions: tuple[int, ...]) -> Shape:
    order = tuple(reversed(range(len(dimensions))))
    return Shape(PAIRED, dimensions, Layout(order, element_size_in_bits=PAIRED.bits))


def to_dlpack(source: Stored, copy: bool | None, **options: Any) -> Any:
    element_type, is_copy = source.shape.element_type, False
    if element_type is PAIRED:
        source, is_copy = _pairs_as_bytes(source, copy)
        if is_copy:
            copy = False  # one copy is enough
    elif element_type._dlpack_code is None:
        raise ExchangeError(
            f"DLPack consumers have no unpacked {element_type}; convert or bitcast it first"
        )
    carrier, alignment, is_dense = _exported(source.form)
    if copy is None:
        copy = not (is_dense and source.buffer.writable and source.buffer.address % alignment == 0)
    elif not copy and not source.view.is_plain:
        raise ExchangeError(f"DLPack cannot describe {source.shape} without a copy")
    elif not copy and _may_be_protected(source.buffer):
        raise ExchangeError(
            f"this {source.shape} lies in read-only memory, such as a file's. torch would ignore "
            f"that, and a write would end the process; leave out copy=False, or use np.asarray"
        )
    try:
        capsule = to_numpy(source, carrier, copy).__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ExchangeError(f"cannot export {source.shape}: {error}") from None
    if element_type is PAIRED or carrier is not source.form.dtype:
        relabel(capsule, element_type)
    if copy or is_copy:
        mark_as_copy(capsule)
    return capsule


@functools.lru_cache(maxsize=1024)
def _exported(form: Form) -> tuple[np.dtype[Any], int, bool]:
    """Return the dtype that carries the values, their alignment, and whether they are dense."""
    view = form.view
    is_numpys = form.dtype.type.__module__ == "numpy"
    carrier = form.dtype if is_numpys else np.dtype(f"u{view.format.size}")
    return carrier, view.format.part.size, view.is_dense(view.minor_to_major)


def _pairs_as_bytes(source: Stored, copy: bool | None) -> tuple[Stored, bool]:
    """Give the pairs as bytes, and tell whether they had to be packed for that."""
    *rows, columns = source.sizes or (1,)
    if columns % 2:
        raise ExchangeError(
            f"DLPack has {PAIRED} in pairs, so rows must be even; got {source.shape}"
        )
    wanted = packed_in_pairs(source.sizes)
    if is_copy := source.view != View.of(wanted):
        if copy is False:
            raise ExchangeError(f"DLPack cannot describe {source.shape} without a copy")
        source = filled(wanted, source.node)
    return Stored(Shape(PrimitiveType.U8, (*rows, columns // 2)), source.buffer), is_copy


def _may_be_protected(memory: object) -> bool:
    """Tell whether a write may fault. It cannot in a read-only view of writable memory."""
    while isinstance(memory, Buffer | np.ndarray):
        if memory.writable if isinstance(memory, Buffer) else memory.flags.writeable:
            return False
        if isinstance(memory, Buffer) and isinstance(memory.owner, bytearray | ctypes.Array):
            return False  # one of our small results
        memory = memory.owner if isinstance(memory, Buffer) else memory.base
    return True
