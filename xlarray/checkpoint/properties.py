"""GGUF's typed metadata. A *property* keeps its stored bytes, so that copying one is exact."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFValueType

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

NUMBERS: dict[GGUFValueType, np.dtype[Any]] = {
    GGUFValueType.UINT8: np.dtype("u1"),
    GGUFValueType.INT8: np.dtype("i1"),
    GGUFValueType.UINT16: np.dtype("<u2"),
    GGUFValueType.INT16: np.dtype("<i2"),
    GGUFValueType.UINT32: np.dtype("<u4"),
    GGUFValueType.INT32: np.dtype("<i4"),
    GGUFValueType.UINT64: np.dtype("<u8"),
    GGUFValueType.INT64: np.dtype("<i8"),
    GGUFValueType.FLOAT32: np.dtype("<f4"),
    GGUFValueType.FLOAT64: np.dtype("<f8"),
    GGUFValueType.BOOL: np.dtype("?"),
}
LENGTH = struct.Struct("<Q")  # of a string
_SHOWN_ITEMS = 128
_PYTHON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


class Property(NamedTuple):
    kind: GGUFValueType  # of the value or, for an array, of its items
    length: int | None  # of an array
    data: bytes

    @classmethod
    def of(cls, value: Any) -> Property:
        """Encode text, a flag, a number or a list of those, in llama.cpp's usual type for it."""
        items = value if isinstance(value, list) else [value]
        kinds = set(map(type, items))
        if kinds <= {str}:
            return cls.typed(GGUFValueType.STRING, value)
        if kinds == {bool}:
            return cls.typed(GGUFValueType.BOOL, value)
        if kinds == {int}:
            is_count = isinstance(value, int) and value >= 0
            return cls.typed(GGUFValueType.UINT32 if is_count else GGUFValueType.INT32, value)
        return cls.typed(GGUFValueType.FLOAT32, value)

    @classmethod
    def typed(cls, kind: GGUFValueType, value: Any) -> Property:
        """Encode a value or a list of values in this type, and refuse any that it cannot hold."""
        items, length = (value, len(value)) if isinstance(value, list) else ([value], None)
        allowed = _PYTHON_TYPES[NUMBERS[kind].kind] if kind in NUMBERS else {str}
        try:
            if set(map(type, items)) <= allowed:
                if kind not in NUMBERS:
                    return cls(kind, length, _strings(items))
                with np.errstate(over="raise"):
                    return cls(kind, length, np.array(items, NUMBERS[kind]).tobytes())
        except ArithmeticError:
            pass
        raise InvalidValueError(f"{kind.name.lower()} cannot hold {brief(value)}")

    def items(self) -> Iterator[Any]:
        """Yield the items of an array, or else the one value."""
        if self.kind in NUMBERS:
            yield from np.frombuffer(self.data, NUMBERS[self.kind])
            return
        end = 0
        while end < len(self.data):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(self.data, end)[0]
            yield self.data[start:end].decode(errors="replace")

    @property
    def integer(self) -> int | None:
        """Return the integer value, or the first item of a per-layer array, or else None."""
        if self.kind not in NUMBERS or NUMBERS[self.kind].kind not in "iu" or not self.data:
            return None
        return int(np.frombuffer(self.data, NUMBERS[self.kind], 1)[0])

    def __str__(self) -> str:
        if self.length is not None and self.length > _SHOWN_ITEMS:
            return f"[{self.length:,} x {self.kind.name.lower()}]"
        if self.length is None and self.kind is GGUFValueType.STRING:
            return str(next(self.items()))
        shown = ", ".join(map(_as_json, self.items()))
        return shown if self.length is None else f"[{shown}]"


def _as_json(item: Any) -> str:
    return json.dumps(item, ensure_ascii=False) if isinstance(item, str) else str(item).lower()


def _strings(texts: Sequence[str]) -> bytes:
    """Put each text's length before it. A vocabulary has too many to pack them one by one."""
    try:
        joined = np.frombuffer(
            bytearray(("\0" * LENGTH.size).join(["", *texts]).encode()), np.uint8
        )
    except UnicodeEncodeError:
        return b"".join(map(string_bytes, texts))  # which names the text
    lengths = np.fromiter(map(len, map(str.encode, texts)), "<i8", len(texts))
    starts = np.cumsum(lengths + LENGTH.size) - lengths - LENGTH.size
    for at, byte in enumerate(lengths.view(np.uint8).reshape(-1, LENGTH.size).T):
        joined[starts + at] = byte
    return joined.tobytes()


def string_bytes(text: str) -> bytes:
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        raise InvalidValueError(f"GGUF holds valid Unicode; got {brief(text)}") from None
    return LENGTH.pack(len(encoded)) + encoded
