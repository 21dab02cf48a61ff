"""Kernels that move MXFP4's codes between gpt-oss's order and ggml's, without decoding them.

A group has 32 codes in 16 bytes. gpt-oss packs neighbours into a byte. ggml packs code i with code
i + 16, and puts the group's scale before them, so its *record* has 17 bytes.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.primitives.vectors import Builder, Value, Vector

_BYTES, _RECORD = 16, 17


def _repacked(packed: Vector, low: list[int], high: list[int]) -> Vector:
    """Pick the low and the high code of each byte, among all the low codes and then the high."""
    lows, highs = packed & 15, packed >> 4
    return lows.shuffle(low, highs) | (lows.shuffle(high, highs) << 4)


@kernel
def record_maker() -> Callable[..., int]:
    places = [code // 2 + _BYTES * (code % 2) for code in range(2 * _BYTES)]

    @primitive
    def make(builder: Builder, codes: Value, scale: Value, record: Value) -> None:
        Vector.load(builder, scale, 8, 1).store(record)
        packed = Vector.load(builder, codes, 8, _BYTES)
        _repacked(packed, places[:_BYTES], places[_BYTES:]).store(record, 1)

    def make_records(codes: int, scales: int, records: int, count: int) -> int:
        for group in range(count):
            make(codes + group * _BYTES, scales + group, records + group * _RECORD)
        return 0

    return make_records


@kernel
def code_taker() -> Callable[..., int]:
    places = list(range(2 * _BYTES))

    @primitive
    def take(builder: Builder, record: Value, codes: Value) -> None:
        packed = Vector.load(builder, record, 8, _BYTES, 1)
        _repacked(packed, places[::2], places[1::2]).store(codes)

    def take_codes(records: int, codes: int, count: int) -> int:
        for group in range(count):
            take(records + group * _RECORD, codes + group * _BYTES)
        return 0

    return take_codes
