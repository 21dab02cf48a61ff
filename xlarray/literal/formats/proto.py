"""LiteralProto. Importing this module loads protobuf.

A message holds each array up to its bounds, in the order of its layout's axes, but neither tiled
nor packed. Tiles stay in the shape as a label. `E(n)` is left out, since XLA refuses to load it.

Values are copied once. A message is written as pieces, which are joined. Before a large one is
parsed, its values are lifted out.
"""

import collections
import itertools
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from xlarray.engine.buffers import Buffer, allocate, allocate_zeros
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.literal.formats import varints, wire
from xlarray.literal.stored import Stored, read_dense, storable
from xlarray.literal.trees import clone
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, format_of
from xlarray.shape.proto import messages
from xlarray.shape.proto.descriptors import (
    LITERAL_MEMBERS,
    LITERAL_SHAPE,
    LITERAL_SIZES,
    number_type,
)
from xlarray.shape.shape import Shape, shape_from_message
from xlarray.shape.text.values import check_sizes

# Padding, and arrays without values, take memory that the message does not. Allow this much.
_FREE_BYTES, _BYTES_PER_BYTE = 2**31, 1024
_FRAMING_BYTES = 24  # an upper bound on the tags and lengths around one member
_MOST_DYNAMIC = 2**31 - 1
# Lifting takes Python's time for each field, so protobuf reads the messages with smaller ones.
_LIFTED_FIELD_BYTES = 4096
_LIFTED_DEPTH = 8
_LIFTED_FIELDS = {element_type._proto_field: element_type for element_type in ARRAY_TYPES}

_Path: TypeAlias = tuple[int, ...]  # of a member of nested tuples
_Lifted: TypeAlias = dict[tuple[_Path, PrimitiveType], memoryview]


def to_proto(root: Stored) -> bytes:
    least = sum(_least_bytes(leaf.shape) for leaf in root.leaves())
    messages.check_size(_framing(root.shape) + least)
    pieces = _pieces(root)
    messages.check_size(sum(map(len, pieces)))
    try:
        return wire.join(pieces)
    except varints.ChangedError:
        return to_proto(clone(root))


def _framing(shape: Shape) -> int:
    own = _FRAMING_BYTES + len(shape.to_proto()) + 5 * shape.rank
    return own + sum(map(_framing, shape.elements))


def _is_varint(element_type: PrimitiveType) -> bool:
    return element_type.is_integer and number_type(element_type) is not None


def _least_bytes(shape: Shape) -> int:
    size = 1 if _is_varint(shape.element_type) else format_of(shape.element_type).size
    return shape.element_count * size


def _in_order(leaf: Stored) -> Buffer:
    assert leaf.shape.layout is not None
    view, order = View.of(leaf.shape), leaf.shape.layout.minor_to_major
    if view.is_plain and not view.format.has_spare_bits:
        return leaf.buffer.part(0, view.count * view.format.size)
    return read_dense(view, leaf.buffer, order)


def _values(leaf: Stored) -> wire.Piece:
    values, element_type = _in_order(leaf), leaf.shape.element_type
    if _is_varint(element_type):
        return varints.Encoded(values, format_of(element_type))
    return np.asarray(values).data


def _unpacked(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.from_elements(map(_unpacked, shape.elements))
    layout = shape.layout and replace(shape.layout, element_size_in_bits=0)
    return Shape(shape.element_type, shape.dimensions, layout, dynamic_axes=shape.dynamic_axes)


def _pieces(stored: Stored) -> list[wire.Piece]:
    """Serialize the fields in the order of their numbers, as XLA does."""
    shape = stored.shape
    fields: list[tuple[int, list[wire.Piece]]] = [(LITERAL_SHAPE, [_unpacked(shape).to_proto()])]
    fields += [(LITERAL_MEMBERS, _pieces(member)) for member in stored.members]
    if shape.is_array and shape.element_count:
        fields.append((shape.element_type._proto_field, [_values(stored)]))
    if shape.dynamic_axes:
        if max(stored.sizes) > _MOST_DYNAMIC:
            raise InvalidValueError(f"a proto holds live sizes up to 2**31 - 1; got {stored.sizes}")
        fields.append((LITERAL_SIZES, list(map(wire.varint, stored.sizes))))
    fields.sort(key=lambda field: field[0])
    return [piece for field in fields for piece in wire.delimited(*field)]


def from_proto(data: Any, allow_empty: bool) -> Stored:
    whole = messages.as_bytes("LiteralProto", data)
    lifted: _Lifted = {}
    pieces = _lift(whole, (), lifted)
    message = messages.parse("LiteralProto", wire.join(pieces) if lifted else whole)
    if not message.HasField("shape"):
        raise InvalidValueError("this LiteralProto has no shape")
    shape = shape_from_message(message.shape)
    _check(message, shape, (), lifted, allow_empty)
    if shape.byte_size > _FREE_BYTES + _BYTES_PER_BYTE * len(whole):
        raise InvalidValueError(
            f"a message of {len(whole):,} bytes declares a literal of {shape.byte_size:,} bytes"
        )
    return _read(message, shape, (), lifted)


def _lift(message: memoryview, path: _Path, lifted: _Lifted) -> list[wire.Piece]:
    """Move the values into `lifted`, and return the rest. Anything unusual is left to protobuf."""
    fields = wire.split(message, len(message) // _LIFTED_FIELD_BYTES)
    if fields is None or len(path) > _LIFTED_DEPTH:
        return [message]
    counts, members = collections.Counter(field.number for field in fields), itertools.count()
    kept: list[wire.Piece] = []
    for number, payload in fields:
        element_type = _LIFTED_FIELDS.get(number)
        if number == LITERAL_MEMBERS:
            kept += wire.delimited(number, _lift(payload, (*path, next(members)), lifted))
        elif element_type and counts[number] == 1 and (values := _as_stored(payload, element_type)):
            lifted[path, element_type] = values
        else:
            kept += wire.delimited(number, [payload])
    return kept


def _as_stored(payload: memoryview, element_type: PrimitiveType) -> memoryview | None:
    """Give a field's values as they lie in memory, or None if it is unusual."""
    if _is_varint(element_type):
        return varints.decode(payload, format_of(element_type))
    if element_type is PrimitiveType.PRED and np.frombuffer(payload, np.uint8).max(initial=0) > 127:
        return None  # a varint of several bytes
    return None if len(payload) % _entry_size(element_type) else payload


def _entry_size(element_type: PrimitiveType) -> int:
    return format_of(element_type).part.size if number_type(element_type) else 1


def _entries(message: Any, element_type: PrimitiveType, path: _Path, lifted: _Lifted) -> int:
    if (path, element_type) in lifted:
        return len(lifted[path, element_type]) // _entry_size(element_type)
    return len(getattr(message, f"{element_type}s"))


def _check(message: Any, shape: Shape, path: _Path, lifted: _Lifted, allow_empty: bool) -> None:
    if len(message.tuple_literals) != len(shape.elements):
        raise InvalidValueError(
            f"the shape has {len(shape.elements)} members, "
            f"but the message has {len(message.tuple_literals)}"
        )
    for index, member_shape in enumerate(shape.elements):
        member = message.tuple_literals[index]
        if member.HasField("shape") and (own := shape_from_message(member.shape)) != member_shape:
            raise InvalidValueError(f"a member is {own}, but its tuple says {member_shape}")
        _check(member, member_shape, (*path, index), lifted, allow_empty)
    if storable(shape) != shape:
        raise InvalidValueError(f"a LiteralProto needs a layout; got {shape}")
    if not shape.is_array:
        return

    element_type, name = shape.element_type, f"{shape.element_type}s"
    check_sizes(shape, tuple(message.dynamic_sizes) or shape.dimensions)
    for other in ARRAY_TYPES:
        if other is not element_type and _entries(message, other, path, lifted):
            raise InvalidValueError(f"the shape is {shape}, but the message has {other} values")
    found = _entries(message, element_type, path, lifted)
    needed = shape.element_count * format_of(element_type).size // _entry_size(element_type)
    if needed and not found and not allow_empty:
        raise InvalidValueError(f"the message has no values for {shape}; allow_empty reads zeros")
    if found not in (0, needed):
        raise InvalidValueError(f"{shape} needs {needed:,} entries in {name}; got {found:,}")


def _read(message: Any, shape: Shape, path: _Path, lifted: _Lifted) -> Stored:
    if shape.is_tuple:
        return Stored.of_members(
            _read(message.tuple_literals[index], member_shape, (*path, index), lifted)
            for index, member_shape in enumerate(shape.elements)
        )
    if shape.layout is None:
        return Stored(shape)
    element_type, sizes = shape.element_type, tuple(message.dynamic_sizes) or shape.dimensions
    if not _entries(message, element_type, path, lifted):
        return Stored.zeros(shape, sizes)
    if (path, element_type) in lifted:
        values = np.frombuffer(lifted[path, element_type], np.uint8)
    elif number_type(element_type):
        values = np.asarray(
            getattr(message, f"{element_type}s"), np.empty(0, element_type.dtype).real.dtype
        )
    else:
        values = np.frombuffer(getattr(message, f"{element_type}s"), np.uint8)
    source = View.dense(format_of(element_type), shape.dimensions, shape.layout.minor_to_major)
    is_padded = shape.byte_size != values.nbytes or shape.layout.element_size_in_bits
    is_decoded = (path, element_type) in lifted and _is_varint(element_type)
    if is_decoded and not is_padded and View.of(shape).is_plain:
        return Stored(shape, Buffer.borrow(values), sizes)
    buffer = (allocate_zeros if is_padded else allocate)(shape.byte_size)
    prepared_copy(source, View.of(shape)).run(Buffer.borrow(values), buffer)
    return Stored(shape, buffer, sizes)
