"""Reads NumPy's arrays from a pickle. Unlike a tensor's, their bytes lie in the pickle itself."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np

from xlarray.checkpoint.formats.files.torch import pickles
from xlarray.checkpoint.formats.files.torch.pickles import Global, Object
from xlarray.checkpoint.storage.files import File, HeldFile
from xlarray.checkpoint.storage.strided import strided_in
from xlarray.engine.views import View
from xlarray.graph.codecs.functions import byte_swapped
from xlarray.graph.nodes import Node, plain_shape
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, format_of

# The functions that rebuild an array: NumPy's, JAX's, and those of Python's `array` module.
_MAKERS = (
    "_reconstruct",
    "_frombuffer",
    "_mareconstruct",
    "_reconstruct_array",
    "array",
    "_array_reconstructor",
)
_PLAIN_CLASSES = "ndarray", "memmap", "matrix"
_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_BY_NAME = {element_type._numpy_name: element_type for element_type in ARRAY_TYPES}


class _Pickled(NamedTuple):
    dimensions: Any  # as they lie in memory if `axes` is given
    dtype: Any
    data: Any
    is_column_major: bool
    axes: Any = None  # those of the array among `dimensions`


def is_ndarray(value: Any) -> bool:
    return isinstance(value, Object) and value.kind in _MAKERS


class NdarrayReader:
    """The reader makes tensors of pickled arrays. Bytes that several arrays share are
    decoded once.
    """

    def __init__(self, label: str) -> None:
        self._label, self._files = label, dict[int, File]()

    def tensor(self, value: Object) -> Node | None:
        """Return the array as a tensor, or None unless it is plain and of a type that XLA has."""
        if (found := _parts(value)) is None or (typed := _element_type(found.dtype)) is None:
            return None
        element_type, is_big_endian = typed
        dimensions, form = pickles.sizes(found.dimensions), format_of(element_type)
        shape, file = plain_shape(element_type, dimensions), self._file(found.data)
        if file.size != math.prod(dimensions) * form.size:
            raise pickles.damaged(f"an array of {shape} has {file.size:,} bytes")
        axes = tuple(range(len(dimensions)))
        view = View.dense(form, dimensions, axes if found.is_column_major else axes[::-1])
        if found.axes is not None:
            if sorted(order := pickles.sizes(found.axes)) != list(axes):
                raise pickles.damaged("an array's order does not name each of its axes")
            view = view.transposed(order)
        tensor = strided_in(file, element_type, view)
        return byte_swapped(tensor) if is_big_endian else tensor

    def _file(self, data: Any) -> File:
        """Wrap an array's bytes as a file. Before protocol 3, they are stored as Latin-1 text."""
        if isinstance(data, Object) and data.kind in ("encode", "bytes"):
            data = data.arguments[0] if data.arguments else b""
        if id(data) not in self._files:
            try:
                held = data if isinstance(data, bytes | bytearray) else str.encode(data, "latin-1")
            except (TypeError, UnicodeEncodeError):
                raise pickles.damaged("an array's values are not bytes") from None
            self._files[id(data)] = HeldFile(held, self._label)
        return self._files[id(data)]


def _parts(value: Object) -> _Pickled | None:
    arguments, state = value.arguments, value.state
    if value.kind == "_reconstruct_array" and len(arguments) >= 3:  # it wraps NumPy's call
        arguments, state = arguments[1:3]
    match value.kind, arguments, state:
        case "_frombuffer", (data, dtype, dimensions, order, *axes), _:
            return _Pickled(dimensions, dtype, data, order == "F", *axes[:1])
        case _, (Global(name=name), *_), (_, dimensions, dtype, order, data):
            if name in _PLAIN_CLASSES:
                return _Pickled(dimensions, dtype, data, bool(order))
    return None


def _element_type(dtype: Any) -> tuple[PrimitiveType, bool] | None:
    """Return the type, and whether it is big-endian."""
    match dtype:
        case Object(arguments=(str(code), *_), state=(_, order, *_)) if _CODE.fullmatch(code):
            return _BY_NAME[np.dtype(code).name], order == ">"
        case Object(arguments=(Global(name=name), *_), state=(_, order, *_)) if name in _BY_NAME:
            return _BY_NAME[name], order == ">"
    return None
