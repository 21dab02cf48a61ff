"""Lays out a GGUF file, with its tensors in the order in which they are given."""

import struct
from collections.abc import Mapping

from gguf import GGUF_VERSION, GGMLQuantizationType, GGUFValueType, Keys

from xlarray.checkpoint.formats.files.base import Entry, FileLayout
from xlarray.checkpoint.formats.files.gguf.reading import MAGIC, MOST_AXES, PLAIN_TYPES, alignment
from xlarray.checkpoint.properties import Property, string_bytes
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, check_size
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.naming import naming_tensor
from xlarray.shape.block_types import BlockShape
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_NUMBERS = {row: number for number, row in PLAIN_TYPES.items()}
_MOST_NAME_BYTES = 63
_OFFSET = struct.Struct("<Q")


def lay_out(shapes: Mapping[str, Shape | BlockShape], metadata: object) -> FileLayout:
    properties = metadata if isinstance(metadata, Mapping) else {}
    if not properties or not all(isinstance(value, Property) for value in properties.values()):
        raise InvalidValueError(
            "a GGUF file describes a whole model, so only `convert` writes one; it also joins parts"
        )
    step = alignment(properties)
    parts = [struct.pack("<4sIQQ", MAGIC, GGUF_VERSION, len(shapes), len(properties))]
    for key, value in properties.items():
        kind = struct.pack("<I", value.kind)
        if value.length is not None:
            kind = struct.pack("<IIQ", GGUFValueType.ARRAY, value.kind, value.length)
        parts += string_bytes(key), kind, value.data

    stored, end = {}, 0
    for name, shape in shapes.items():
        with naming_tensor(name):
            parts += _listing(name, shape), _OFFSET.pack(end)
        stored[name] = Entry(_stored_shape(shape), end)
        end += shape.byte_size + -shape.byte_size % step
    header = b"".join(parts)
    check_size(len(header), MAX_HEADER_BYTES, "the header")
    header += bytes(-len(header) % step)
    entries = {name: Entry(shape, len(header) + at) for name, (shape, at) in stored.items()}
    return FileLayout(
        header, entries, padding=end - sum(shape.byte_size for shape in shapes.values())
    )


def divide(
    shapes: Mapping[str, Shape | BlockShape], properties: Mapping[str, Property], max_size: int
) -> list[tuple[list[str], dict[str, Property]]]:
    """Return each part's tensors and properties. An oversized tensor gets a part of its own."""

    def own_properties(number: int, count: int) -> dict[str, Property]:
        shared = {key: one for key, one in properties.items() if key == Keys.General.ALIGNMENT}
        return (shared if number else dict(properties)) | {
            Keys.Split.LLM_KV_SPLIT_NO: Property.typed(GGUFValueType.UINT16, number),
            Keys.Split.LLM_KV_SPLIT_COUNT: Property.typed(GGUFValueType.UINT16, count),
            Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT: Property.typed(GGUFValueType.INT32, len(shapes)),
        }

    def room_in(number: int) -> tuple[int, int]:
        own = own_properties(number, 0)
        return max_size - len(lay_out({}, own).header) - alignment(own), alignment(own)

    parts: list[list[str]] = [[]]
    room, step = room_in(0)
    for name, shape in shapes.items():
        size = len(_listing(name, shape)) + _OFFSET.size + shape.byte_size
        if size + step > room and (parts[-1] or len(parts) == 1):
            room, step = room_in(len(parts))
            parts.append([])
        parts[-1].append(name)
        room -= size + -shape.byte_size % step
    return [(names, own_properties(number, len(parts))) for number, names in enumerate(parts)]


def _listing(name: str, shape: Shape | BlockShape) -> bytes:
    encoded, rank = string_bytes(name), len(shape.dimensions)
    if len(name.encode()) > _MOST_NAME_BYTES:
        raise InvalidValueError(f"llama.cpp takes names of up to {_MOST_NAME_BYTES} bytes")
    if isinstance(shape, BlockShape):
        number = GGMLQuantizationType[shape.element_type.name.upper()]
    elif shape.element_type in _NUMBERS and rank <= MOST_AXES:
        number = _NUMBERS[shape.element_type]
    else:
        raise InvalidTypeError(f"GGUF cannot hold {shape}")
    return encoded + struct.pack(f"<I{rank}QI", rank, *shape.dimensions[::-1], number)


def _stored_shape(shape: Shape | BlockShape) -> Shape:
    if isinstance(shape, BlockShape):
        return Shape(PrimitiveType.U8, shape.element_type.stored_dimensions(shape.dimensions))
    return Shape(shape.element_type, shape.dimensions)
