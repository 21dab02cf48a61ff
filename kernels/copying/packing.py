"""The gatherer and the store for elements of fewer than 8 bits, packed from the low bits up.

On the packed side, addresses, offsets and steps count bits. In scratch memory an element is a byte.

Vectors pack by joining neighbours: two bytes become one 16-bit lane with both fields at its low
end, two of those a 32-bit lane, and so on until the fields fill whole bytes, which a shuffle
collects. Unpacking is the reverse. Elements before the first whole byte and after the last go one
at a time. Their bytes may be shared with another thread's row, so those writes are atomic.
"""

import math
from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.gather import Gathering
from xlarray.kernels.copying.store import Storing
from xlarray.kernels.primitives.memory import emit_prefetch, read
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, pointer

_BYTE = ir.IntType(8)
_MANY, _FEW = 64, 8  # elements in a wide vector, and in one that suits every width
_PREFETCH_BYTES = 1024


def _group(bits: int) -> int:
    """Return the fewest elements that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def _packer(bits: int, count: int) -> Callable[..., int]:
    def emit(builder: Builder, origin: Value, bit_address: Value) -> None:
        lanes, field = Vector.load(builder, origin, 8, count) & ((1 << bits) - 1), bits
        while field % 8:
            half, lanes = lanes.bits, lanes.regroup(2 * lanes.bits)
            lanes = (lanes & ((1 << field) - 1)) | ((lanes >> half) << field)
            field *= 2
        picks = (byte for byte in range(count) if byte % _group(bits) < field // 8)
        address = builder.lshr(bit_address, INT64(3))
        emit_prefetch(builder, address, _PREFETCH_BYTES)
        lanes.regroup(8).shuffle(picks).store(address)

    return primitive(emit)


def _unpacker(bits: int, count: int) -> Callable[..., int]:
    group = _group(bits)
    used = group * bits // 8

    def emit(builder: Builder, bit_address: Value, destination: Value) -> None:
        address = builder.lshr(bit_address, INT64(3))
        emit_prefetch(builder, address, _PREFETCH_BYTES)
        packed = Vector.load(builder, address, 8, count * bits // 8)
        places = (divmod(byte, group) for byte in range(count))
        picks = (index * used + byte if byte < used else packed.lanes for index, byte in places)
        lanes, field = packed.shuffle(picks, packed.constant(0)).regroup(8 * group), group * bits
        while field > bits:
            field, half = field // 2, lanes.bits // 2
            lanes = ((lanes & ((1 << field) - 1)) | ((lanes >> field) << half)).regroup(half)
        lanes.store(destination)

    return primitive(emit)


def _field(builder: Builder, bit_address: Value, bits: int) -> tuple[list[Value], Value]:
    """Return pointers to the bytes of an element's first and last bit, and its bit offset."""
    ends = [0] if 8 % bits == 0 else [0, bits - 1]
    addresses = (builder.lshr(builder.add(bit_address, INT64(end)), INT64(3)) for end in ends)
    places = [pointer(builder, address, _BYTE) for address in addresses]
    return places, builder.and_(bit_address, INT64(7))


@kernel
def unpacked(bits: int) -> Callable[..., int]:
    """Build a gatherer (see `gather`) whose unit is `size` elements, `step` bits apart."""
    unpack_many, unpack_few = _unpacker(bits, _MANY), _unpacker(bits, _FEW)

    @primitive
    def unpack_one(builder: Builder, bit_address: Value, destination: Value) -> None:
        places, shift = _field(builder, bit_address, bits)
        word = INT64(0)
        for index, place in enumerate(places):
            byte = builder.zext(builder.load(place), INT64)
            word = builder.or_(word, builder.shl(byte, INT64(8 * index)))
        value = builder.and_(builder.lshr(word, shift), INT64((1 << bits) - 1))
        builder.store(builder.trunc(value, _BYTE), pointer(builder, destination, _BYTE))

    def gather(job: Gathering) -> int:
        size, step = job.size, job.step
        for column in range(job.columns):
            for row in range(job.rows):
                origin = job.source + read(job.column_offsets, column) + row * job.row_stride
                destination = job.target + read(job.row_offsets, row) + column * size
                done = 0
                while done < size:
                    if step == bits and ((origin + done * bits) & 7) == 0:
                        while done + _MANY <= size:
                            unpack_many(origin + done * bits, destination + done)
                            done += _MANY
                        while done + _FEW <= size:
                            unpack_few(origin + done * bits, destination + done)
                            done += _FEW
                    if done < size:
                        unpack_one(origin + done * step, destination + done)
                        done += 1
        return 0

    return gather


@kernel
def packed(bits: int) -> Callable[..., int]:
    """Build a store (see `store`) whose rows are `size` elements, `step` bits apart."""
    pack_many, pack_few = _packer(bits, _MANY), _packer(bits, _FEW)

    @primitive
    def pack_one(builder: Builder, origin: Value, bit_address: Value) -> None:
        places, shift = _field(builder, bit_address, bits)
        mask = builder.shl(INT64((1 << bits) - 1), shift)
        value = builder.zext(builder.load(pointer(builder, origin, _BYTE)), INT64)
        value = builder.and_(builder.shl(value, shift), mask)
        for index, place in enumerate(places):
            for operation, word in ("and", builder.not_(mask)), ("or", value):
                byte = builder.trunc(builder.lshr(word, INT64(8 * index)), _BYTE)
                builder.atomic_rmw(operation, place, byte, "monotonic")

    def store(job: Storing) -> int:
        rows, size, step, pitch = job.rows, job.size, job.step, job.pitch
        staged, target, row_offsets = job.staged, job.target, job.row_offsets
        row = 0
        while row < rows:
            origin, destination = staged + row * pitch, target + read(row_offsets, row)
            count, done = size, 0
            row += 1
            while pitch == size and row < rows:
                if target + read(row_offsets, row) != destination + count * step:
                    break
                count += size
                row += 1
            while done < count:
                if step == bits and ((destination + done * bits) & 7) == 0:
                    while done + _MANY <= count:
                        pack_many(origin + done, destination + done * bits)
                        done += _MANY
                    while done + _FEW <= count:
                        pack_few(origin + done, destination + done * bits)
                        done += _FEW
                if done < count:
                    pack_one(origin + done, destination + done * step)
                    done += 1
        return 0

    return store
