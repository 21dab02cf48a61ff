"""Handing an array to NumPy, or to any consumer of DLPack."""

import inspect
import traceback
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.views import View
from xlarray.errors import ExchangeError, InvalidValueError
from xlarray.graph.nodes import strided_array
from xlarray.literal.interop.dlpack import PAIRED, mark_as_copy, relabel
from xlarray.literal.moves import filled, move
from xlarray.literal.selections import static
from xlarray.literal.stored import Stored
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape

HOST = 1, 0  # DLPack's CPU device


def to_numpy(source: Stored, dtype: np.dtype[Any], copy: bool | None) -> NDArray[Any]:
    view = source.view
    if not view.is_plain and copy is False:
        raise InvalidValueError(f"NumPy cannot view {source.shape} without a copy")
    if copy or not view.is_plain:
        source = move(source, static) if copy else move(source, static).read_only()
        view = source.view
    return strided_array(view, source.buffer, dtype)


def packed_in_pairs(dimensions: tuple[int, ...]) -> Shape:
    order = tuple(reversed(range(len(dimensions))))
    return Shape(PAIRED, dimensions, Layout(order, element_size_in_bits=PAIRED.bits))


def to_dlpack(source: Stored, copy: bool | None, **options: Any) -> Any:
    element_type, is_copy = source.shape.element_type, False
    if element_type is PAIRED:
        bytes_, is_copy = _pairs_as_bytes(source, copy)
        source, copy = bytes_, False if is_copy else copy
    elif element_type._dlpack_code is None:
        raise ExchangeError(
            f"DLPack consumers have no unpacked {element_type}; convert or bitcast it first"
        )
    view = source.view
    is_safe = source.buffer.writable and source.buffer.address % view.format.part.size == 0
    if copy is None:
        copy = not (is_safe and view.is_dense(view.minor_to_major))
    elif not copy and not view.is_plain:
        raise ExchangeError(f"DLPack cannot describe {source.shape} without a copy")
    elif not copy and _may_be_protected(source.buffer) and _is_called_by_torch():
        raise ExchangeError(
            f"this {source.shape} lies in read-only memory, such as a file's. torch ignores that, "
            f"and a write would end the process; leave out copy=False"
        )
    carrier = np.dtype(f"u{view.format.size}") if element_type.is_floating else element_type.dtype
    try:
        capsule = to_numpy(source, carrier, copy).__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ExchangeError(f"cannot export {source.shape}: {error}") from None
    relabel(capsule, element_type)
    if copy or is_copy:
        mark_as_copy(capsule)
    return capsule


def _pairs_as_bytes(source: Stored, copy: bool | None) -> tuple[Stored, bool]:
    """Also whether they had to be packed."""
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
    """Unless it is a read-only view of something that can be written."""
    while isinstance(memory, Buffer | np.ndarray):
        if memory.writable if isinstance(memory, Buffer) else memory.flags.writeable:
            return False
        memory = memory.owner if isinstance(memory, Buffer) else memory.base
    return True


def _is_called_by_torch() -> bool:
    """DLPack does not say who asks, and NumPy and JAX do respect its read-only flag."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next((name for name in modules if not name.startswith("xlarray.")), "")
    return bool(caller.partition(".")[0] == "torch")
