"""Reads and lays out safetensors files.

A file is an 8-byte little-endian length, that many bytes of JSON, and the tensors' row-major bytes.
The JSON gives each tensor's type, dimensions and byte range; the ranges cover the rest of the file
exactly.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xlarray.checkpoint.formats.files.base import Contents, Entry, FileFormat, FileLayout
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, File, check_size, cut_short
from xlarray.checkpoint.storage.json_files import json_object
from xlarray.checkpoint.storage.strided import dense_in
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.naming import naming_tensor
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, format_of
from xlarray.shape.layout import row_major
from xlarray.shape.shape import Shape

SUFFIX = ".safetensors"
_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_BY_NAME = {
    element_type._safetensors_name: element_type
    for element_type in ARRAY_TYPES
    if element_type._safetensors_name
}


@functools.lru_cache(maxsize=1024)  # a model has many tensors of few shapes
def stored_shape(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> Shape:
    """Return the shape of a tensor as the format stores it."""
    if not element_type._safetensors_name:
        names = " ".join(map(str, _BY_NAME.values()))
        raise InvalidTypeError(f"safetensors cannot hold {element_type}; it has {names}")
    if element_type.bits >= 8 or not element_type.is_floating:
        return Shape(element_type, dimensions)
    layout = replace(row_major(len(dimensions)), element_size_in_bits=element_type.bits)
    shape = Shape(element_type, dimensions, layout)
    if shape.element_count * element_type.bits % 8:
        raise InvalidValueError(
            f"safetensors packs {element_type} and needs whole bytes, "
            f"which the {shape.element_count:,} elements of {shape.without_layout()} do not fill"
        )
    return shape


def _recognises(start: bytes) -> bool:
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    return length <= MAX_HEADER_BYTES and start[_LENGTH_BYTES:].lstrip().startswith(b"{")


def _read(file: File) -> Contents:
    file_size, length = file.size, int.from_bytes(file.read_bytes(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + length
    if file_size < _LENGTH_BYTES:
        raise InvalidValueError(f"{file_size} bytes are too few for a safetensors file")
    if length > MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"this is not a safetensors file: its header would take {length:,} bytes, "
            f"and the limit is {MAX_HEADER_BYTES:,}"
        )
    if data_start > file_size:
        raise cut_short(data_start, file_size)

    fields = json_object(file.read_bytes(_LENGTH_BYTES, data_start), "the header")
    metadata = checked_metadata(fields.pop(_METADATA, None))

    entries = {}
    for name in sorted(fields):
        with naming_tensor(name):
            entries[name] = _read_entry(fields[name], data_start)
    _check_coverage(entries, data_start, file_size)
    tensors = {name: dense_in(file, shape, offset) for name, (shape, offset) in entries.items()}
    return Contents(tensors, metadata)


def _read_entry(fields: Any, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(name), "shape": list(dimensions), "data_offsets": [start, end]} if all(
            type(number) is int and number >= 0 for number in (*dimensions, start, end)
        ):
            if name not in _BY_NAME:
                raise InvalidValueError(f"safetensors has no dtype {brief(name)}")
            shape = stored_shape(_BY_NAME[name], tuple(dimensions))
            if end - start != shape.byte_size:
                raise InvalidValueError(
                    f"{shape.without_layout()} takes {shape.byte_size:,} bytes, "
                    f"but its data_offsets are {brief([start, end])}"
                )
            return Entry(shape, data_start + start)
    raise InvalidValueError(
        f"expected a dtype, a shape and two data_offsets, none negative; got {brief(fields)}"
    )


def _check_coverage(entries: dict[str, Entry], data_start: int, file_size: int) -> None:
    end = data_start
    ranges = ((entry.offset, entry.shape.byte_size, name) for name, entry in entries.items())
    for offset, size, name in sorted(ranges):
        if offset != end:
            fault = "overlaps the one before" if offset < end else "follows a gap"
            raise InvalidValueError(f"tensor {brief(name)} {fault}")
        end += size
    if end > file_size:
        raise cut_short(end, file_size)
    if end < file_size:
        raise InvalidValueError(f"{file_size - end:,} bytes follow the last tensor")


def checked_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise InvalidTypeError(f"metadata must map text to text; got {brief(metadata)}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidTypeError(f"metadata must map text to text; got {brief({key: value})}")
    return dict(sorted(metadata.items()))


def _lay_out(shapes: Mapping[str, Shape], metadata: object) -> FileLayout:
    """Put wider types first and pad the header, so that every tensor is aligned."""
    stored = {}
    for name, shape in shapes.items():
        if not isinstance(name, str) or name == _METADATA:
            raise InvalidValueError(f"a tensor cannot be named {brief(name)}")
        with naming_tensor(name):
            stored[name] = stored_shape(shape.element_type, shape.dimensions)
    fields: dict[str, Any] = {_METADATA: kept} if (kept := checked_metadata(metadata)) else {}
    starts, end = {}, 0
    for name in sorted(shapes, key=lambda name: (-format_of(shapes[name].element_type).size, name)):
        shape = stored[name]
        starts[name], end = end, end + shape.byte_size
        fields[name] = {
            "dtype": shape.element_type._safetensors_name,
            "shape": shape.dimensions,
            "data_offsets": (starts[name], end),
        }
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        fault = brief(error.object[max(error.start - 20, 0) : error.end])
        raise InvalidValueError(f"names and metadata must be valid Unicode; got {fault}") from None
    text += b" " * (-len(text) % 8)
    check_size(len(text), MAX_HEADER_BYTES, "the header")
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    entries = {name: Entry(stored[name], len(header) + start) for name, start in starts.items()}
    return FileLayout(header, entries)


SAFETENSORS = FileFormat((SUFFIX,), _recognises, _read, _lay_out)
