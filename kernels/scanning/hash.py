"""The kernel behind `Literal.hash`; docs/specifications/hash.md has the definition.

A leaf has at most 1024 bytes, which XXH3 takes as a single block: 64-byte stripes are mixed into
eight accumulators, and those are folded into one word. XXH64 of that word, seeded with the leaf's
position, makes a term. Terms are added, so leaves can be hashed in any order and anywhere.

The constants and steps are those of the xxHash specification, version 0.2.0, by Yann Collet.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.primitives.loops import offsets
from xlarray.kernels.primitives.memory import emit_prefetch, move, quotient, smaller, write
from xlarray.kernels.primitives.vectors import (
    INT32,
    INT64,
    Builder,
    Value,
    Vector,
    constant_table,
    counting,
    variable,
)
from xlarray.kernels.program import AHEAD_BYTES, Program

SHORTEST_LEAF = 256  # shorter ones are padded with zeros
_STRIPE = 64

_PRIME32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIME64 = (
    0x9E3779B185EBCA87,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x27D4EB2F165667C5,
)
_INT128 = ir.IntType(128)
_AVALANCHE = 0x165667919E3779F9
_START = _PRIME32[2], *_PRIME64[:4], _PRIME32[1], _PRIME64[4], _PRIME32[0]
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_LAST_STRIPE_SECRET, _FOLD_SECRET = 121, 11


def _secret_words(offset: int) -> list[int]:
    starts = range(offset, offset + _STRIPE, 8)
    return [int.from_bytes(_SECRET[start : start + 8], "little") for start in starts]


def _product(stripe: Vector, secret: Vector) -> Vector:
    keyed = stripe ^ secret
    return (keyed & 0xFFFFFFFF) * (keyed >> 32)


def _accumulate(builder: Builder, leaf: Value, size: Value) -> Vector:
    secret = constant_table(builder, ir.IntType(8), _SECRET)
    zeros = Vector.repeat(builder, INT64(0), 64, 8)
    products, sums = variable(builder, zeros.constant(_START).value), variable(builder, zeros.value)

    def add_stripe(offset: Value, secret_offset: Value) -> None:
        # Prefetch into L2. Into L1, as copies do, a hash takes 40% longer on Zen 4.
        emit_prefetch(builder, builder.add(leaf, offset), AHEAD_BYTES, level=2)
        stripe = Vector.load(builder, builder.add(leaf, offset), 64, 8)
        key = Vector.load(builder, builder.add(secret, secret_offset), 64, 8)
        builder.store(builder.add(builder.load(products), _product(stripe, key).value), products)
        builder.store(builder.add(builder.load(sums), stripe.value), sums)

    # Any order gives these sums, but the processor's prefetcher follows only the ascending one.
    with counting(builder, builder.udiv(builder.sub(size, INT64(1)), INT64(_STRIPE))) as index:
        add_stripe(builder.mul(index, INT64(_STRIPE)), builder.mul(index, INT64(8)))
    add_stripe(builder.sub(size, INT64(_STRIPE)), INT64(_LAST_STRIPE_SECRET))

    # XXH3 adds each word to its neighbour's accumulator. Swapping the sums once is the same.
    swapped = Vector(builder, builder.load(sums)).shuffle(lane ^ 1 for lane in range(8))
    return Vector(builder, builder.load(products)) + swapped


def _fold(builder: Builder, accumulators: Vector, size: Value) -> Vector:
    keyed = accumulators ^ accumulators.constant(_secret_words(_FOLD_SECRET))
    result = _single(builder, size) * _PRIME64[0]
    for lane in range(0, 8, 2):
        # In scalars, since LLVM 20 aborts on a vector of 128-bit integers.
        words = (builder.extract_element(keyed.value, INT32(at)) for at in (lane, lane + 1))
        product = builder.mul(*(builder.zext(word, _INT128) for word in words))
        folded = builder.xor(product, builder.lshr(product, _INT128(64)))
        result += _single(builder, builder.trunc(folded, size.type))
    result = (result ^ (result >> 37)) * _AVALANCHE
    return result ^ (result >> 32)


def _xxh64(word: Vector, seed: Vector) -> Vector:
    def rotate(value: Vector, places: int) -> Vector:
        return (value << places) | (value >> (64 - places))

    state = (seed + (_PRIME64[4] + 8)) ^ (rotate(word * _PRIME64[1], 31) * _PRIME64[0])
    state = rotate(state, 27) * _PRIME64[0] + _PRIME64[3]
    state = (state ^ (state >> 33)) * _PRIME64[1]
    state = (state ^ (state >> 29)) * _PRIME64[2]
    return state ^ (state >> 32)


def _single(builder: Builder, value: Value) -> Vector:
    return Vector(builder, builder.bitcast(value, ir.VectorType(INT64, 1)))


@primitive
def _add_term(builder: Builder, total: Value, leaf: Value, size: Value, seed: Value) -> Value:
    digest = _fold(builder, _accumulate(builder, leaf, size), size)
    return (_single(builder, total) + _xxh64(digest, _single(builder, seed))).lane(0)


class Leaves(Program):
    """Rows are cut into leaves. Each leaf is a block."""

    rows: int  # a list of loops, whose target strides give a row's position in the whole array
    row_bytes: int
    leaf_bytes: int
    leaves_in_row: int


@kernel
def leaf_hasher() -> Callable[..., int]:
    def work(program: Leaves, source: int, start: int, scratch: int, first: int, last: int) -> int:
        """Return the sum of the leaves' terms. `start` is the position of the first row."""
        row_bytes, leaf_bytes = program.row_bytes, program.leaf_bytes
        row = quotient(first, program.leaves_in_row)
        done, total = (first - row * program.leaves_in_row) * leaf_bytes, 0
        while first < last:
            origin, position = offsets(program.rows, row)
            while done < row_bytes and first < last:
                leaf, size = source + origin + done, smaller(leaf_bytes, row_bytes - done)
                if size < SHORTEST_LEAF:
                    for index in range(SHORTEST_LEAF // 8):
                        write(scratch, index, 0)
                    move(leaf, scratch, size)
                    leaf, size = scratch, SHORTEST_LEAF
                total = _add_term(total, leaf, size, start + position + done)
                done, first = done + leaf_bytes, first + 1
            row, done = row + 1, 0
        return total

    return work
