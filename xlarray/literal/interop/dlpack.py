"""DLPack for every element type.

NumPy speaks DLPack but not its narrow float types. So a capsule is relabelled as unsigned integers
on its way through NumPy, which goes on managing the memory. f4e2m1fn travels as torch has it: each
element of the tensor is a byte that holds two neighbours of a row.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, format_of

_BY_CODE = {
    (element_type._dlpack_code, 8 * format_of(element_type).size): element_type
    for element_type in ARRAY_TYPES
}
PAIRED = PrimitiveType.F4E2M1FN
_PAIR = 17, 4, 2  # its code, bits and lanes
_IS_COPIED = 2  # a flag
_VERSIONED = b"dltensor_versioned"
_UNUSED = b"dltensor", _VERSIONED  # a consumer renames the capsule, and frees its tensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """A DLTensor starts with these fields."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _VersionedTensor(ctypes.Structure):
    """A DLManagedTensorVersioned starts with these fields."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _versioned(capsule: Any) -> Any:
    if _capsule_name(capsule) != _VERSIONED:
        return None
    return _VersionedTensor.from_address(_capsule_pointer(capsule, _VERSIONED))


def _tensor_in(capsule: Any) -> Any:
    name = _capsule_name(capsule)
    offset = _VersionedTensor.tensor.offset if name == _VERSIONED else 0
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + offset)


def relabel(capsule: Any, element_type: PrimitiveType) -> None:
    """Give the tensor this type's code. Its width stays."""
    tensor = _tensor_in(capsule)
    bits = tensor.bits * tensor.lanes
    tensor.code, tensor.bits, tensor.lanes = (
        _PAIR if element_type is PAIRED else (element_type._dlpack_code, bits, 1)
    )


def mark_as_copy(capsule: Any) -> None:
    if versioned := _versioned(capsule):
        versioned.flags |= _IS_COPIED


class _Relabelled:
    """Wrap a producer, and relabel its floats as unsigned integers so that NumPy takes them."""

    element_type: PrimitiveType
    is_null: bool
    is_copy: bool

    def __init__(self, producer: Any) -> None:
        self._producer = producer

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        if _capsule_name(capsule) not in _UNUSED:
            raise BufferError("its capsule has been used already")
        tensor, versioned = _tensor_in(capsule), _versioned(capsule)
        self.is_null = not tensor.data
        self.is_copy = bool(versioned and versioned.flags & _IS_COPIED)
        element_type = None
        if (tensor.code, tensor.bits, tensor.lanes) == _PAIR:
            element_type = PAIRED
        elif tensor.lanes == 1:
            element_type = _BY_CODE.get((tensor.code, tensor.bits))
        if element_type is None:
            raise InvalidTypeError(
                f"XLA has no element type for DLPack's type {tensor.code} "
                f"with {tensor.bits} bits and {tensor.lanes} lanes"
            )
        self.element_type = element_type
        if element_type.is_floating:
            relabel(capsule, PrimitiveType.U8)
        return capsule


def from_dlpack(producer: Any) -> tuple[NDArray[Any], bool, bool]:
    """Return a NumPy view of what the producer exports, and two flags.

    The first says that the view holds bytes with two fp4 values each. The second says that the
    producer exported a copy.
    """
    relabelled, name = _Relabelled(producer), type(producer).__name__
    try:
        array = np.from_dlpack(relabelled)
    except Error:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidValueError(
            f"cannot read this {name}; it must be dense and in host memory ({error})"
        ) from error
    if relabelled.is_null and array.size:  # NumPy has given it fresh memory
        raise InvalidValueError(
            f"cannot read this {name}: its pointer is null; pass it while it has its memory"
        )
    is_paired = relabelled.element_type is PAIRED
    values = array if is_paired else array.view(relabelled.element_type.dtype)
    return values, is_paired, relabelled.is_copy
