"""Protobuf's varints in bulk: seven bits a byte, low first, with the top bit set if more follow."""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, pointer

MOST_BYTES = 10
SLACK_BYTES = 16  # the encoder may write this far past its last byte


def _length(builder: Builder, value: Value) -> Value:
    zeros = builder.ctlz(builder.or_(value, INT64(1)), ir.IntType(1)(1))
    return builder.udiv(builder.sub(INT64(70), zeros), INT64(7))


@kernel
def varint_encoder(size: int, signed: bool) -> Callable[..., int]:
    """For integers of `size` bytes. Negative ones take ten bytes, as 64-bit numbers."""

    def load(builder: Builder, address: Value) -> Value:
        return Vector.load(builder, address, 8 * size, 1).resize(64, signed=signed).lane(0)

    @primitive
    def measure(builder: Builder, origin: Value) -> Value:
        return _length(builder, load(builder, origin))

    @primitive
    def put(builder: Builder, origin: Value, destination: Value) -> Value:
        # Lengths are unpredictable, so all ten bytes are written and the next number overwrites.
        value = Vector(builder, builder.bitcast(load(builder, origin), ir.VectorType(INT64, 1)))
        low = (value & ((1 << 28) - 1)) | (((value >> 28) & ((1 << 28) - 1)) << 32)
        low = (low & 0x00003FFF00003FFF) | ((low & 0x0FFFC0000FFFC000) << 2)
        low = (low & 0x007F007F007F007F) | ((low & 0x3F803F803F803F80) << 1)
        (low | 0x8080808080808080).store(destination)
        ((value >> 56) | 0x180).resize(16).store(destination, 8)
        length = _length(builder, value.lane(0))
        last = builder.sub(length, INT64(1))
        top = builder.lshr(value.lane(0), builder.mul(last, INT64(7)))
        byte = ir.IntType(8)
        builder.store(
            builder.trunc(top, byte), pointer(builder, builder.add(destination, last), byte)
        )
        return length

    def encode(source: int, count: int, target: int) -> int:
        """Returns the length. A target of 0 only measures it."""
        length = 0
        for index in range(count):
            origin = source + index * size
            length += put(origin, target + length) if target else measure(origin)
        return length

    return encode
