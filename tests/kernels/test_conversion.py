"""Conversions against ml_dtypes, which rounds once since 0.7, and against Python's integers."""

import ctypes
import math
import platform

import ml_dtypes
import numpy as np
import pytest

import xlarray as xl

from support import FLOATS, REAL, assert_same, dtype_of, random_array

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def every_value(row):
    return np.arange(1 << row.bits, dtype=f"u{row.dtype.itemsize}").view(row.dtype)


def hard_values(rng, row):
    """For a wide type: where some target rounds or clamps, one step to each side, and noise."""
    if row.is_floating:
        points = [0.0, math.inf, math.nan, *(2.0**k for k in range(-160, 130))]
        for target in FLOATS[:-1]:
            codes = every_value(target) if target.bits <= 8 else random_array(rng, target, 500)
            largest = np.array([ml_dtypes.finfo(target.dtype).max], target.dtype)
            ends = np.arange(4, dtype=unsigned(codes).dtype).view(target.dtype)
            codes = np.concatenate([codes, ends, largest])
            values = codes.astype(np.float64)
            for step in 1, -1:
                neighbours = unsigned(codes) + np.array(step).astype(unsigned(codes).dtype)
                gaps = np.abs(neighbours.view(target.dtype).astype(np.float64) - values)
                points += (values + gaps / 2).tolist()
        centres = unsigned(np.array([*points, *np.negative(points)]).astype(row.dtype))
    else:
        ties = [
            (m << k >> d)
            for k in range(row.bits)
            for d in range(1, 54)
            for m in (2**d + 1, 2**d + 3)
        ]
        ties += [1 << k for k in range(row.bits)]
        patterns = {sign * tie % 2**row.bits for tie in ties for sign in (0, 1, -1)}
        centres = np.array(sorted(patterns), f"u{row.dtype.itemsize}")
    near = np.concatenate([centres - 1, centres, centres + 1]).view(row.dtype)
    return np.concatenate([near, random_array(rng, row, 2000)])


def exact_numbers(values, row):
    """Python's integers or floats, which hold every value."""
    wide = np.float64 if row.is_floating else np.uint64 if str(row)[0] == "u" else np.int64
    return values.astype(wide)


def expected_integers(numbers, source, target):
    limits = ml_dtypes.iinfo(target.dtype)
    if source.is_floating:
        low, high = int(limits.min), int(limits.max)
        whole = [
            0 if x != x else low if x < low else high if x > high else int(x)
            for x in numbers.tolist()
        ]
    else:
        whole = numbers.tolist()
    return np.array([x % (1 << target.bits) for x in whole], f"u{target.dtype.itemsize}")


def expected_floats(numbers, target, saturate):
    result = numbers.astype(target.dtype)
    if saturate:
        limits = ml_dtypes.finfo(target.dtype)
        result[numbers.astype(np.float64) > float(limits.max)] = limits.max
        if float(limits.min) < 0:
            result[numbers.astype(np.float64) < float(limits.min)] = limits.min
    # ml_dtypes and NumPy keep parts of a NaN's payload, which we drop.
    is_nan = numbers != numbers
    result[is_nan] = np.copysign(np.nan, numbers[is_nan]).astype(target.dtype)
    return unsigned(result)


@pytest.mark.parametrize("source", REAL, ids=str)
@pytest.mark.slow
def test_every_pair_rounds_once(rng, source):
    values = every_value(source) if source.bits <= 16 else hard_values(rng, source)
    numbers, literal = exact_numbers(values, source), xl.asliteral(values)
    for target in REAL:
        for saturate in (False, True) if target.is_floating else (False,):
            if target is source and not saturate:
                expected = unsigned(values)
            elif target.is_floating:
                expected = expected_floats(numbers, target, saturate)
            elif target.is_integer:
                expected = expected_integers(numbers, source, target)
            else:
                expected = numbers != 0
            actual = unsigned(np.asarray(literal.convert(target, saturate=saturate)))
            wrong = actual != expected
            assert not wrong.any(), f"to {target}, {saturate=}: {numbers[wrong][:4]}"


@pytest.mark.parametrize(
    ("source", "value", "target", "expected"),
    [
        ("f64", 1 + 2**-8 + 2**-40, "bf16", 1.0078125),
        ("s32", 16842753, "bf16", 16908288),
        ("s64", 2**62 + 2**54 + 1, "bf16", 2**62 + 2**55),
        ("u64", 2**63 + 2**39 + 1, "f32", 2**63 + 2**40),
        ("f64", 1e-50, "f8e8m0fnu", 2**-127),
        ("f32", 7e-39, "f8e8m0fnu", 2**-127),
        ("f32", 3, "f8e8m0fnu", 4),
        ("f32", 300, "s8", 127),
        ("f32", math.nan, "s32", 0),
        ("f32", 1e-45, "pred", 1),
        ("f32", math.inf, "f4e2m1fn", 6),
    ],
)
def test_cases_that_other_libraries_get_wrong(source, value, target, expected):
    result = xl.asliteral(np.array(value, dtype_of(source))).convert(target)
    assert float(np.asarray(result).astype(np.float64)) == expected


def test_one_nan_among_numbers_leaves_its_neighbours_alone(rng):
    for position in range(70):
        x = rng.standard_normal(70, np.float32)
        expected = x.astype(ml_dtypes.bfloat16)
        unsigned(x)[position], unsigned(expected)[position] = 0xFF800001, 0xFFC0
        assert_same(xl.asliteral(x).convert("bf16"), expected)


@pytest.mark.parametrize("target", ["c64", "c128"])
@pytest.mark.parametrize("source", ["pred", "s4", "s64", "f8e4m3fn", "f16", "f64", "c64", "c128"])
def test_complex_targets(rng, source, target):
    x = rng.standard_normal(200).view(complex) * 5
    x = (x if source[0] == "c" else x.real).astype(dtype_of(source))
    assert_same(xl.asliteral(x).convert(target), x.astype(np.complex128).astype(dtype_of(target)))


def test_complex_parts_saturate_separately():
    result = xl.asliteral([1e300 + 1j, 2 - 1e300j]).convert("c64", saturate=True)
    largest = float(np.finfo(np.float32).max)
    assert np.asarray(result).tolist() == [complex(largest, 1), complex(2, -largest)]


@pytest.mark.parametrize("name", ["s1", "s4", "u2", "f4e2m1fn", "f6e3m2fn"])
def test_spare_bits_are_ignored_and_written_as_zeros(name):
    row, dirty = xl.PrimitiveType(name), np.arange(256, dtype=np.uint8)
    clean = dirty % (1 << row.bits)
    literal = xl.asliteral(dirty.view(row.dtype))
    assert bytes(literal.convert(row).data) == clean.tobytes()
    assert_same(literal.convert("f32"), clean.view(row.dtype).astype(np.float32))


def test_any_nonzero_byte_is_true():
    literal = xl.Literal.from_buffer(bytes([0, 1, 2, 255]), "pred[4]")
    assert bytes(literal.convert("pred").data) == bytes(literal.convert("u8").data) == b"\0\1\1\1"


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="uses its fenv_t"
)
def test_the_callers_floating_point_mode_is_ignored_and_kept():
    values = np.array([1e-40, 1 + 2**-30])
    expected, literal = values.astype(np.float32), xl.asliteral(values)
    literal.convert("f32")
    library, usual, changed = ctypes.CDLL("libm.so.6"), *[(ctypes.c_uint32 * 8)() for _ in range(2)]
    library.fegetenv(usual)
    changed[:] = [*usual[:7], usual[7] | 0xC040]  # flush to zero, and round up
    library.fesetenv(changed)
    try:
        ours, numpys = literal.convert("f32"), values.astype(np.float32)
    finally:
        library.fesetenv(usual)
    assert_same(ours, expected)
    assert (unsigned(numpys) != unsigned(expected)).all()
