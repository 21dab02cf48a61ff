"""Protobuf's length-delimited fields, so that large values need not pass through the library.

It would copy them twice. Such a field is a varint of its number and wire type, a varint of its
length, and its payload.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Piece: TypeAlias = bytes | memoryview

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
    """A field, as pieces to be joined."""
    length = sum(map(len, payload))
    return [varint((number << 3) | _DELIMITED) + varint(length), *payload]


def split(message: memoryview, most: int) -> list[Field] | None:
    """The fields, if they are all whole and length-delimited and there are at most so many."""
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
