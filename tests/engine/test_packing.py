"""Packed and widened elements against NumPy's packbits."""

from dataclasses import replace

import numpy as np
import pytest

import xlarray as xl

from support import (
    assert_same,
    guarded,
    permutation,
    random_array,
    random_dimensions,
    random_layout,
    stored_bytes,
)

STORAGE = [("pred", 1), ("s2", 2), ("s2", 3), ("u1", 4), ("s4", 4), ("f6e2m3fn", 6), ("pred", 32)]


def packed_layout(rng, rank, bits):
    layout = random_layout(rng, rank) if rng.random() < 0.3 else xl.Layout(permutation(rng, rank))
    return replace(layout, element_size_in_bits=bits)


def on_guarded_memory(rng, shape):
    memory = guarded(shape.byte_size, at_end=rng.random() < 0.7)
    memory[:] = rng.integers(0, 256, len(memory))
    return xl.Literal.from_buffer(memory, shape)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(("name", "bits"), STORAGE)
@pytest.mark.slow
def test_every_operation_reads_and_writes_packed_values(rng, name, bits):
    for _ in range(25):
        x = random_array(rng, name, random_dimensions(rng, 12_000, 3))
        first, second = (packed_layout(rng, x.ndim, bits) for _ in range(2))
        a = xl.asliteral(x).relayout(
            first, out=on_guarded_memory(rng, xl.Shape(name, x.shape, first))
        )
        assert bytes(a.data) == stored_bytes(x, first), a.shape
        assert_same(a, x)
        assert_same(a.convert("f32"), x.astype(np.float32))
        assert a == xl.asliteral(x)
        assert a.hash() == xl.asliteral(x).hash()

        axes = permutation(rng, x.ndim)
        assert bytes(a.transpose(axes, layout=second).data) == stored_bytes(
            x.transpose(axes), second
        )
        start = [int(rng.integers(0, size)) // 2 for size in x.shape]
        steps = rng.choice([1, 1, 1, 2, 3], x.ndim).tolist()
        box = (*map(slice, start, x.shape, steps), ...)
        assert bytes(a.slice(start, x.shape, steps, layout=second).data) == stored_bytes(
            x[box], second
        )
        assert_same(a.broadcast((*x.shape, 3), range(x.ndim)), np.stack([x] * 3, -1))

        x[box] = patch = random_array(rng, name, x[box].shape)
        a[box] = patch
        assert bytes(a.data) == stored_bytes(x, first)


@pytest.mark.parametrize(("name", "bits"), [("u1", 1), ("u4", 4), ("f6e3m2fn", 6), ("u4", 7)])
def test_threads_that_share_bytes_lose_no_bits(rng, name, bits):
    x = random_array(rng, name, (2051, 3001))
    layout = xl.Layout((0, 1), element_size_in_bits=bits)
    a = xl.asliteral(x).relayout(layout)
    assert bytes(a.data) == stored_bytes(x, layout)
    assert_same(a.relayout("C"), x)


def test_spare_bits_never_leak_into_a_neighbour():
    dirty = bytes([0xF1, 0xF2, 0x02])
    assert bytes(xl.Literal.from_buffer(dirty, "u4[3]").relayout("{0:E(4)}").data) == b"\x21\x02"
    assert bytes(xl.Literal.from_buffer(dirty, "pred[3]").relayout("{0:E(1)}").data) == b"\x07"
    padded = [xl.Literal.from_buffer(data, "u2[1]{0:E(4)}") for data in (b"\x01", b"\xfd")]
    assert padded[0] == padded[1]


def test_a_width_that_cannot_be_stored_is_refused():
    with pytest.raises(xl.Error, match="multiple of its size"):
        xl.Literal("u8[4]{0:E(12)}")
