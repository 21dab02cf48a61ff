"""Reads NumPy's .npy files and .npz archives, and writes .npy. NumPy parses the headers."""

import io
import math
import tokenize
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from xlarray.checkpoint.formats.files import zips
from xlarray.checkpoint.formats.files.base import UNNAMED, Contents, Entry, FileFormat, FileLayout
from xlarray.checkpoint.storage.files import Cursor, File, cut_short
from xlarray.checkpoint.storage.strided import dense_in
from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.graph.bands import map_files
from xlarray.graph.codecs.functions import byte_swapped
from xlarray.graph.nodes import Node
from xlarray.naming import naming
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import ARRAY_TYPES, primitive_type
from xlarray.shape.layout import Layout, row_major
from xlarray.shape.shape import Shape

_SUFFIX = ".npy"
_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,  # only its names of fields are encoded differently
}
_NAMED = [
    element_type for element_type in ARRAY_TYPES if hasattr(np, str(element_type._numpy_name))
]


class _NpyHeader(NamedTuple):
    dimensions: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype[Any]
    size: int


def _read_header(file: File) -> _NpyHeader:
    cursor = Cursor(file)
    try:
        if (version := npy.read_magic(cursor)) not in _READERS:
            raise ValueError(f"its version, {version}, is unknown")
        return _NpyHeader(*_READERS[version](cursor), cursor.tell())
    except Error:
        raise
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InvalidValueError(f"this is not a valid .npy file: {reason}") from None


def _array(file: File, header: _NpyHeader) -> Node:
    dimensions, is_column_major, dtype, start = header
    if dtype.hasobject:
        raise InvalidValueError("this file holds pickled objects, and xlarray never unpickles them")
    if dtype.type is np.void and not dtype.names:
        raise InvalidTypeError(
            f"this file calls its elements {dtype.str}, as NumPy does with bf16 and other narrow "
            f"types, so their type is lost; read it with np.load(path).view(dtype)"
        )
    if any(type(size) is not int or size < 0 for size in dimensions):
        raise InvalidValueError(f"this is not a valid .npy file: its shape is {dimensions}")
    rank = len(dimensions)
    layout = Layout(tuple(range(rank))) if is_column_major else row_major(rank)
    shape = Shape(primitive_type(dtype), dimensions, layout)
    if (end := start + shape.byte_size) > file.size:
        raise cut_short(end, file.size)
    if end < file.size:
        raise InvalidValueError(f"{file.size - end:,} bytes follow the array")
    if math.prod(filter(None, dimensions)) * dtype.itemsize > np.iinfo(np.intp).max:
        raise InvalidValueError(f"NumPy cannot hold {shape.without_layout()}")
    tensor = dense_in(file, shape, start)
    return tensor if dtype.isnative else byte_swapped(tensor)


def _read_npy(file: File) -> Contents:
    return Contents({UNNAMED: _array(file, _read_header(file))}, is_one_value=True)


def _lay_out_npy(shapes: Mapping[str, Shape], metadata: object) -> FileLayout:
    ((name, shape),) = shapes.items()
    if shape.element_type not in _NAMED:
        raise InvalidTypeError(
            f".npy has no name for {shape.element_type}; it has {' '.join(map(str, _NAMED))}. "
            f"Use .safetensors or .pb"
        )
    descriptor, header = shape.element_type.dtype.str, io.BytesIO()
    fields = {"descr": descriptor, "fortran_order": False, "shape": shape.dimensions}
    npy.write_array_header_1_0(header, fields)
    entry = Entry(Shape(shape.element_type, shape.dimensions), header.tell())
    return FileLayout(header.getvalue(), {name: entry})


def _read_npz(file: File) -> Contents:
    members = zips.read_members(file)

    def read(name: str) -> Node | None:
        if not name.endswith(_SUFFIX):
            return None
        with naming(brief(name)):
            header = _read_header(members[name])
            is_numbers = header.dtype.kind in "biufcV" and not header.dtype.names
            return _array(members[name], header) if is_numbers else None

    found = dict(zip(members, map_files(read, list(members), file.is_remote), strict=True))
    tensors = {name.removesuffix(_SUFFIX): tensor for name, tensor in found.items() if tensor}
    others = (name.removesuffix(_SUFFIX) for name, tensor in found.items() if not tensor)
    return Contents(tensors, unread=dict.fromkeys(others, "it is not an array of numbers"))


def _is_npy(start: bytes) -> bool:
    return start.startswith(npy.MAGIC_PREFIX)


def _is_npz(start: bytes) -> bool:
    return zips.first_name(start).endswith(_SUFFIX.encode())


NPY = FileFormat((_SUFFIX,), _is_npy, _read_npy, _lay_out_npy, holds_one_value=True)
NPZ = FileFormat((".npz",), _is_npz, _read_npz)
