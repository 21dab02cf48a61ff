import math

import numpy as np
import pytest

import xlarray as xl

from support import TYPES


@pytest.mark.parametrize("row", TYPES, ids=str)
@pytest.mark.slow
def test_one_other_element_is_found_wherever_it_is(rng, row):
    for size in 2, 63, 64, 200:
        a = xl.asliteral(np.ones(size, np.uint8), element_type=row)
        value = -1 if str(row) == "s1" else 1
        assert (a.is_all(value), a.is_all_first(), a.is_zero()) == (True, True, False)
        for position in 0, size - 1, int(rng.integers(size)):
            changed = xl.asliteral(a, copy=True)
            changed[position] = 0.0
            assert (changed.is_all(value), changed.is_all_first()) == (False, False)


@pytest.mark.parametrize("layout", ["C", "{0,1:T(8,128)}", "{1,0:E(4)}"])
def test_large_arrays_in_any_layout(layout):
    a = xl.asliteral(np.int8(3), element_type="s4").broadcast((3001, 2003), (), layout=layout)
    assert a.is_all(3)
    a[3000, 2002] = 2
    assert not a.is_all(3)


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("f32[] 0.1", 0.1, True),
        ("bf16[] 256", 257, False),
        ("f32[] -0", 0, False),
        ("f32[] 0", 1e-60, False),
        ("f32[] nan", math.nan, True),
        ("f32[] inf", math.inf, True),
        ("f32[] inf", 1e60, False),
        ("f64[] inf", 10**400, False),
        ("f8e4m3fn[] nan", math.inf, False),
        ("f4e2m1fn[] 6", math.inf, False),
        ("f4e2m1fn[] -0", math.nan, False),
        ("u8[] 255", -1, False),
        ("s8[] 2", 2.5, False),
        ("s8[] 2", np.float32(2), True),
        ("pred[] true", 2, False),
        ("c64[] (1, 2)", 1 + 2j, True),
        ("f32[] 1", 1 + 2j, False),
        ("s8[0] {}", 1000, True),
        ("(s8[] 1, (f16[1] {1}, token))", 1, True),
        ("(s8[] 1, f16[] 2)", 1, False),
    ],
)
def test_is_all(text, value, expected):
    assert xl.Literal.parse(text).is_all(value) is expected


def test_is_zero_and_is_all_first():
    parse = xl.Literal.parse
    assert parse("(f16[2] {0, -0}, c64[] (-0, 0))").is_zero()
    assert not any(parse(t).is_zero() for t in ("s8[] -128", "f8e5m2fnuz[] nan", "c64[] (0, 1)"))
    assert not xl.Literal("f8e8m0fnu[]").is_zero()
    assert [parse("f32[2] {-0, 1}").is_zero(i) for i in range(2)] == [True, False]
    assert parse("(s8[2] {1, 1}, f32[2] {nan, nan})").is_all_first() is True
    assert parse("s8[0] {}").is_all_first() is False


@pytest.mark.parametrize(
    ("text", "is_iota", "stride"),
    [
        ("s32[3] {0, 1, 2}", True, 1),
        ("f16[3] {0, 1, 2}", True, None),
        ("c64[2] {(0, 0), (1, 0)}", True, None),
        ("s8[1] {0}", True, None),
        ("s8[3] {0, -5, -10}", False, -5),
        ("s8[3] {1, 2, 3}", False, None),
        ("s8[3] {0, 0, 0}", False, None),
        ("s8[3] {0, 100, -56}", False, None),
        ("u64[2] {0, 18446744073709551615}", False, 2**64 - 1),
        ("u2[5] {0, 1, 2, 3, 0}", False, None),
        ("pred[2] {0, 1}", False, None),
        ("s8[1,2] {{0, 1}}", False, None),
        ("()", False, None),
    ],
)
def test_iota(text, is_iota, stride):
    literal = xl.Literal.parse(text)
    assert (literal.is_iota(), literal.iota_stride()) == (is_iota, stride)


def test_a_long_iota():
    x = np.arange(3_000_000, dtype=np.int32)
    assert (xl.asliteral(x).is_iota(), xl.asliteral(x * -7).iota_stride()) == (True, -7)
    x[-1] = 0
    assert not xl.asliteral(x).is_iota()
