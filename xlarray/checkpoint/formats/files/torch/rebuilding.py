"""Makes the tensor that each of torch's `_rebuild` functions would have made."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from xlarray.checkpoint.formats.files.torch import pickles, shards
from xlarray.checkpoint.formats.files.torch.pickles import Global, Object, Persistent
from xlarray.checkpoint.storage.files import File
from xlarray.checkpoint.storage.strided import strided_in
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.functions import Applied, byte_swapped
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, format_of

# The class of a storage names the type of its elements. Newer types have untyped storage.
_STORAGE_TYPES = {
    "BoolStorage": PrimitiveType.PRED,
    "CharStorage": PrimitiveType.S8,
    "ShortStorage": PrimitiveType.S16,
    "IntStorage": PrimitiveType.S32,
    "LongStorage": PrimitiveType.S64,
    "ByteStorage": PrimitiveType.U8,
    "HalfStorage": PrimitiveType.F16,
    "BFloat16Storage": PrimitiveType.BF16,
    "FloatStorage": PrimitiveType.F32,
    "DoubleStorage": PrimitiveType.F64,
    "ComplexFloatStorage": PrimitiveType.C64,
    "ComplexDoubleStorage": PrimitiveType.C128,
    "UntypedStorage": PrimitiveType.U8,
    "QInt8Storage": PrimitiveType.S8,
    "QUInt8Storage": PrimitiveType.U8,
    "QInt32Storage": PrimitiveType.S32,
    "QUInt4x2Storage": PrimitiveType.U8,
    "QUInt2x4Storage": PrimitiveType.U8,
}
# torch's names for types are NumPy's, but one of its fp4 elements is a pair.
_DTYPES = {
    element_type._numpy_name: element_type for element_type in ARRAY_TYPES if element_type.bits >= 8
} | {
    "bool": PrimitiveType.PRED,
    "float4_e2m1fn_x2": PrimitiveType.F4E2M1FN,
}
# Flags by which torch puts off an operation.
_PENDING = {"conj": np.conjugate, "neg": np.negative}
_MOST_WRAPPERS = 8


class Storages(NamedTuple):
    files: Mapping[str, File]  # by key
    is_big_endian: bool
    label: str  # of the torch file


class Storage(NamedTuple):
    """A pickle refers to a storage with this record."""

    key: str
    element_type: PrimitiveType
    byte_size: int


def storage_of(value: Any) -> Storage | None:
    match value.key if isinstance(value, Persistent) else None:
        case ("storage", Global(name=name), str(key), _, count, *view) if name in _STORAGE_TYPES:
            if any(part is not None for part in view):
                raise InvalidValueError("a storage is a view of another, as before torch 0.4")
            element_type = _STORAGE_TYPES[name]
            return Storage(key, element_type, pickles.size(count) * format_of(element_type).size)
    return None


def element_type_of(dtype: Any) -> PrimitiveType | None:
    return _DTYPES.get(dtype.name) if isinstance(dtype, Global) else None


def is_tensor(value: Any) -> bool:
    """Tell whether torch would rebuild a tensor of any kind from this value."""
    if not isinstance(value, Object) or not isinstance(value.maker, Global):
        return False
    return value.maker.module.startswith("torch") and value.kind.startswith("_rebuild")


class Rebuilder:
    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._known: dict[int, Node | None] = {}
        self._depth = 0
        self.attributes: list[Any] = []  # tensors' attributes, which may hold further tensors

    def tensor(self, value: Any) -> Node | None:
        """Rebuild a tensor, or return None unless it is one whose values are its elements."""
        if not is_tensor(value):
            return None
        if id(value) not in self._known:
            self._known[id(value)] = self._call(value.kind, value.arguments)
        return self._known[id(value)]

    def _call(self, function: str, arguments: tuple[Any, ...]) -> Node | None:
        if function not in _FUNCTIONS:
            return None
        count, rebuild = _FUNCTIONS[function]
        if len(arguments) < count or self._depth == _MOST_WRAPPERS:
            raise pickles.damaged(f"{function} has other arguments than torch gives it")
        self._depth += 1
        try:
            return rebuild(self, arguments)
        finally:
            self._depth -= 1

    def _typed(self, arguments: tuple[Any, ...]) -> Node | None:
        """Read the arguments storage, offset, sizes, strides, requires_grad, hooks and flags."""
        storage = storage_of(arguments[0])
        return storage and self._view(storage, storage.element_type, arguments[1:4], arguments[6:7])

    def _untyped(self, arguments: tuple[Any, ...]) -> Node | None:
        """Read the arguments of `_typed`, with the element type before the flags."""
        storage, element_type = storage_of(arguments[0]), element_type_of(arguments[6])
        if storage is None or element_type is None:
            return None
        return self._view(storage, element_type, arguments[1:4], arguments[7:8])

    def _parameter(self, arguments: tuple[Any, ...]) -> Node | None:
        self.attributes += arguments[3:4]
        return self.tensor(arguments[0])

    def _from_device(self, arguments: tuple[Any, ...]) -> Node | None:
        tensor = self.tensor(arguments[0])
        return tensor if tensor and tensor.element_type is element_type_of(arguments[1]) else None

    def _subclass(self, arguments: tuple[Any, ...]) -> Node | None:
        """Read the arguments of a subclass: a function, the class, its arguments and a state."""
        function, subclass, inner, state = arguments[:4]
        if not (isinstance(function, Global) and isinstance(subclass, Global)):
            return None
        if not isinstance(inner, tuple):
            return None
        if subclass.name not in shards.SUBCLASSES:
            self.attributes.append(state)
            return self._call(function.name, inner)
        # These wrap their shards, and are made from a class, a type and the sizes of the whole.
        if len(inner) < 3 or (element_type := element_type_of(inner[1])) is None:
            return None
        whole = shards.Whole(element_type, pickles.sizes(inner[2]), self._storages.label)
        return shards.SUBCLASSES[subclass.name](whole, state, self.tensor)

    def _view(
        self,
        storage: Storage,
        element_type: PrimitiveType,
        geometry: tuple[Any, ...],
        flags: tuple[Any, ...],
    ) -> Node | None:
        if (file := self._storages.files.get(storage.key)) is None:
            raise InvalidValueError(f"its storage {brief(storage.key)} is not in the file")
        offset = pickles.size(geometry[0])
        dimensions, strides = map(pickles.sizes, geometry[1:])
        if len(strides) != len(dimensions):
            raise pickles.damaged("a tensor has more or fewer strides than axes")
        view: View | None = View(format_of(element_type), dimensions, strides, offset)
        if view and element_type is PrimitiveType.F4E2M1FN:
            view = _unpaired(view)
        if view is None:
            return None
        tensor: Node = strided_in(file, element_type, view)
        if file.size != storage.byte_size:
            raise InvalidValueError(
                f"its storage has {file.size:,} bytes, and the pickle says {storage.byte_size:,}"
            )
        if self._storages.is_big_endian:
            tensor = byte_swapped(tensor)
        for flag, is_set in pickles.fields(flags).items():
            if flag not in _PENDING or not (element_type.is_floating or element_type.is_complex):
                return None
            if is_set:
                tensor = Applied(tensor, _PENDING[flag], element_type)
        return tensor


def _unpaired(pairs: View) -> View | None:
    """Turn a view of fp4 pairs into one of elements, if the pairs lie along the last axis."""
    if not pairs.dimensions or (pairs.strides[-1] != 1 and pairs.dimensions[-1] > 1):
        return None
    dimensions = *pairs.dimensions[:-1], 2 * pairs.dimensions[-1]
    strides = *(2 * stride for stride in pairs.strides[:-1]), 1
    return View(pairs.format, dimensions, strides, 2 * pairs.offset, packed_bits=4)


# Each function has the least number of arguments that it takes, and its reader.
_FUNCTIONS: dict[str, tuple[int, Callable[[Rebuilder, tuple[Any, ...]], Node | None]]] = {
    "_rebuild_tensor": (4, Rebuilder._typed),
    "_rebuild_tensor_v2": (4, Rebuilder._typed),
    "_rebuild_tensor_v3": (7, Rebuilder._untyped),
    "_rebuild_parameter": (1, Rebuilder._parameter),
    "_rebuild_parameter_with_state": (4, Rebuilder._parameter),
    "_rebuild_device_tensor_from_cpu_tensor": (2, Rebuilder._from_device),
    "_rebuild_from_type": (4, Rebuilder._subclass),
    "_rebuild_from_type_v2": (4, Rebuilder._subclass),
}
