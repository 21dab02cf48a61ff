"""Protobuf's length-delimited fields, so that large values need not pass through the library.

It would copy them twice. Such a field is a varint of its number and wire type, a varint of its
length, and its payload.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View
from xlarray.kernels.formats import BYTE
from xlarray.literal.formats.varints import Encoded

Piece: TypeAlias = bytes | memoryview | Encoded

_THREADED_BYTES = 1 << 20
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_DELIMITED = 2
_MOST_VARINT_BYTES = 5  # of a tag or a length


class Field(NamedTuple):
    number: int
    payload: memoryview


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append((value & 0x7F) | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def delimited(number: int, payload: Sequence[Piece]) -> list[Piece]:
    """Return a length-delimited field as pieces to be joined."""
    length = sum(map(len, payload))
    return [varint((number << 3) | _DELIMITED) + varint(length), *payload]


def join(pieces: Sequence[Piece]) -> bytes:
    """Write each piece straight into the result, and a large one on all threads."""
    result: bytes = _new_bytes(None, sum(map(len, pieces)))  # CPython lets us fill new bytes
    whole, offset = Buffer.borrow(np.frombuffer(result, np.uint8)), 0
    writable = np.asarray(Buffer(whole, whole.address, whole.size)).data
    for piece in pieces:
        size = len(piece)
        if isinstance(piece, Encoded):
            piece.write(whole.part(offset, size))
        elif size < _THREADED_BYTES:
            writable[offset : offset + size] = piece
        else:
            view, source = View(BYTE, (size,), (1,)), np.frombuffer(piece, np.uint8)
            prepared_copy(view, view).run(Buffer.borrow(source), whole.part(offset, size))
        offset += size
    return result


def split(message: memoryview, most: int) -> list[Field] | None:
    """Split a message into at most `most` whole, length-delimited fields, or else return None."""
    fields: list[Field] = []
    while message:
        tag, message = _take_varint(message)
        length, message = _take_varint(message)
        if tag is None or length is None or length > len(message):
            return None
        if (tag & 7) != _DELIMITED or len(fields) == most:
            return None
        fields.append(Field(tag >> 3, message[:length]))
        message = message[length:]
    return fields


def _take_varint(data: memoryview) -> tuple[int | None, memoryview]:
    value = 0
    for index, byte in enumerate(data[:_MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, data[index + 1 :]
    return None, data
