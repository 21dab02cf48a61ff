from dataclasses import replace

import numpy as np
import pytest

import xlarray as xl

from support import assert_same, dtype_of, random_array, random_dimensions, random_layout


def test_reshape_is_logical(rng):
    for _ in range(50):
        x = random_array(rng, "u16", random_dimensions(rng, 500))
        sizes = rng.permutation([*x.shape, 1])
        assert_same(
            xl.asliteral(x).relayout(random_layout(rng, x.ndim)).reshape(sizes), x.reshape(sizes)
        )


@pytest.mark.parametrize(
    "pair", ["u32 u8", "f64 bf16", "c128 f32", "u8 s4", "u16 u1", "f4e2m1fn s2"]
)
def test_bitcast_between_widths_puts_low_bits_first(rng, pair):
    wide, narrow = map(xl.PrimitiveType, pair.split())
    x = random_array(rng, wide, (5, 7))
    a = xl.asliteral(x).relayout("{0,1:T(2,2)}")
    bits = np.unpackbits(x.view(np.uint8).reshape(35, -1), 1, wide.bits, "little")
    expected = np.packbits(bits.reshape(-1, narrow.bits), 1, "little").view(narrow.dtype)
    assert_same(a.bitcast_convert(narrow), expected.reshape(5, 7, -1))
    assert a.bitcast_convert(narrow).relayout("F").bitcast_convert(wide) == a


def test_bitcast_to_the_same_width_keeps_order_and_payloads(rng):
    x = np.asfortranarray(random_array(rng, "f16", (40, 50)))
    result = xl.asliteral(x).bitcast_convert("bf16")
    assert str(result.shape) == "bf16[40,50]{0,1}"
    assert_same(result, x.view(dtype_of("bf16")))


@pytest.mark.parametrize(("name", "bits"), [("f32", 0), ("u4", 4)])
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_concatenate_between_any_layouts(rng, name, bits):
    for _ in range(40):
        sizes, axis = rng.integers(1, 12, 3), int(rng.integers(3))
        arrays = []
        for _ in range(rng.integers(1, 4)):
            sizes[axis] = rng.integers(0, 9)
            arrays.append(random_array(rng, name, sizes))
        layouts = [replace(random_layout(rng, 3), element_size_in_bits=bits) for _ in range(4)]
        parts = map(xl.Literal.relayout, map(xl.asliteral, arrays), layouts)
        expected = xl.asliteral(np.concatenate(arrays, axis)).relayout(layouts[-1])
        assert bytes(xl.concatenate(parts, axis, layout=layouts[-1]).data) == bytes(expected.data)


def test_concatenate_converts_and_may_overlap_out():
    x = np.arange(4, dtype=np.float32)
    out = xl.asliteral(x)
    assert xl.concatenate([x[2:], [7], x[:1]], 0, element_type="f32", out=out) is out
    assert x.tolist() == [2, 3, 7, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.reshape((4, 2)), "6 elements"),
        (lambda a: a.reshape((-2,)), "negative"),
        (lambda a: a.bitcast_convert("u32"), "last dimension of 4"),
        (lambda a: a.bitcast_convert("f6e2m3fn"), "neither width divides"),
        (lambda a: a.bitcast_convert("pred"), "pred has no defined bits"),
        (lambda a: a.bitcast_convert("tuple"), "array can hold"),
        (lambda a: xl.concatenate([], 0), "at least one"),
        (lambda a: xl.concatenate([a], 2), "no axis 2"),
        (lambda a: xl.concatenate([a, a[:1]], 1), "part 1 has"),
        (lambda a: xl.concatenate([a, a.convert("s8")], 0), "give an element_type"),
        (lambda a: xl.concatenate([a, a], 0, out=a), "but out is"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(xl.Error, match=message):
        call(xl.Literal("u8[2,3]"))
