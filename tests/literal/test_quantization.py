"""quantize and dequantize, against their formulas in NumPy and ml_dtypes."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import budgets
from xlarray.graph.codecs import scaling

from support import (
    assert_same,
    dtype_of,
    guarded,
    permutation,
    random_array,
    random_dimensions,
    random_layout,
)

CODES = ["f8e4m3fn", "f8e5m2", "f8e4m3fnuz", "f6e3m2fn", "f4e2m1fn", "s8", "s4"]


def limits(code):
    info = (ml_dtypes.iinfo if code[0] == "s" else ml_dtypes.finfo)(dtype_of(code))
    return np.float32(info.min), np.float32(info.max)


def spread(scales, block, dimensions):
    places = (np.arange(size) // extent for size, extent in zip(dimensions, block, strict=True))
    return scales.astype(np.float32)[np.ix_(*places)]


def power_of_two(peak, top, rounding):
    """By exact arithmetic."""
    if peak == 0:
        return 2.0**-127
    exponent = math.frexp(peak)[1] - math.frexp(top)[1]
    if rounding == "nearest":  # top is 1.5 or 1.75 times a power of two, with 1 or 2 bits
        exponent += math.frexp(peak)[0] >= {6: 0.875, 28: 0.9375}[top]
    if rounding == "ceil":
        exponent += Fraction(float(peak)) > Fraction(float(top)) * Fraction(2) ** exponent
    return 2.0 ** max(exponent, -127)


def reference(x, code, block, rounding=None):
    x, (low, top) = x.astype(np.float32), limits(code)
    peaks = np.abs(x)
    for axis, extent in enumerate(block):
        peaks = np.maximum.reduceat(peaks, np.arange(0, x.shape[axis], extent), axis)
    if rounding:
        scales = np.vectorize(power_of_two, [np.float32])(peaks, top, rounding)
    else:
        scales = np.where(peaks / top == 0, np.float32(1), peaks / top)
    ratios = np.clip(x / spread(scales, block, x.shape), low, top)
    codes = np.asarray(np.rint(ratios) if code[0] == "s" else ratios).astype(dtype_of(code))
    return codes, scales.astype(dtype_of("f8e8m0fnu" if rounding else "f32"))


def check(x, code, block, rounding=None, given=None, wanted="bf16"):
    options = {"scale_type": "f8e8m0fnu", "scale_rounding": rounding} if rounding else {}
    values, scales = xl.quantize(x if given is None else given, code, block=block, **options)
    expected = reference(x, code, block, rounding)
    assert_same(scales, expected[1])
    assert_same(values, expected[0])
    with np.errstate(over="ignore"):
        products = expected[0].astype(np.float32) * spread(expected[1], block, x.shape)
        products = np.asarray(products).astype(dtype_of(wanted))
    assert_same(xl.dequantize(values, scales, block=block, element_type=wanted), products)


def weights(rng, dimensions, name="f32"):
    sizes = np.exp2(rng.integers(-6, 6, dimensions))
    return np.asarray(rng.standard_normal(dimensions) * sizes).astype(dtype_of(name))


def test_a_tie_that_a_reciprocal_would_miss():
    values, scales = xl.quantize(np.float32([[21 / 16, 81 / 1024]]), "f8e4m3fn", block=(None,))
    assert np.asarray(values).astype(float).tolist() == [[448, 28]]
    assert_same(scales, np.float32([[21 / 16 / 448]]))


@pytest.mark.parametrize("code", CODES)
def test_ties_and_their_neighbours(rng, code):
    steps = np.arange(128, dtype=np.uint8)[: 1 << xl.PrimitiveType(code).bits - 1]
    steps = steps.view(dtype_of(code)).astype(np.float32)
    steps = steps[np.isfinite(steps)]
    ties = (steps[1:] + steps[:-1]) / 2
    row = np.concatenate([ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), steps[-1:]])
    factors = np.append(rng.uniform(0.1, 10, 60), [1, 2.0**-30]).astype(np.float32)
    check(row * factors[:, None], code, (1, len(row)))


@pytest.mark.parametrize("code", CODES)
def test_every_size_of_scale_down_to_subnormal_and_zero(rng, code):
    fields = np.arange(254, dtype=np.uint32).repeat(8)[:, None] << 23
    bits = fields | rng.integers(0, 1 << 23, (len(fields), 3), np.uint32) & rng.choice(
        np.uint32([0x7FFFFF, 0x700000, 0x600001, 0xFFF, 0]), (len(fields), 1)
    )
    x = bits.view(np.float32) * rng.choice(np.float32([1, -1, 0.25]), bits.shape)
    for rounding in [None] if code[0] == "s" else [None, "floor", "ceil"]:
        check(x, code, (1, 3), rounding)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("tile_bytes", [budgets.BLOCK_BYTES, 300])
@pytest.mark.slow
def test_any_block_of_any_array_in_any_layout(rng, monkeypatch, tile_bytes):
    monkeypatch.setattr(budgets, "BLOCK_BYTES", tile_bytes)
    monkeypatch.setattr(scaling, "LARGEST_TILE_BYTES", 4 * tile_bytes)
    for _ in range(40):
        x = weights(rng, random_dimensions(rng), rng.choice(["bf16", "f32"]))
        block = tuple(int(rng.choice([1, 1, 2, 3, 32, size, size + 5])) for size in x.shape)
        given = xl.asliteral(x)
        if x.dtype == np.float32 and rng.random() < 0.3:
            given = given.relayout(xl.Layout(permutation(rng, x.ndim)))
        check(x, rng.choice(["f8e4m3fn", "s8"]), block, given=given)


@pytest.mark.parametrize("block", [(1, 32), (128, 128), (2, 4097), (1, 9001), (3, 1), (2, 100)])
def test_rows_longer_than_a_strip(rng, block):
    check(weights(rng, (5, 9001), "bf16"), "f8e4m3fn", block)


@pytest.mark.parametrize(
    ("source", "wanted"), [("f16", "f16"), ("f64", "f64"), ("f8e5m2", "f32"), ("bf16", "f8e5m2")]
)
def test_other_types_of_values(rng, source, wanted):
    x = weights(rng, (70, 90), source)
    check(x, "f8e4m3fn", (32, 32), wanted=wanted)
    check(x, "f8e4m3fn", (1, 32), "floor", wanted=wanted)


def test_the_default_power_of_two_clips_and_ceil_does_not():
    x = np.float32([7.0, 1.0])
    for options, expected in ({}, [6, 1]), ({"scale_rounding": "ceil"}, [8, 1]):
        quantized = xl.quantize(x, "f4e2m1fn", scale_type="f8e8m0fnu", **options)
        assert np.asarray(xl.dequantize(*quantized)).tolist() == expected


@pytest.mark.parametrize("code", ["f4e2m1fn", "f6e3m2fn"])
def test_the_nearest_power_of_two_rounds_the_peak_as_a_code(rng, code):
    check(weights(rng, (40, 1024), "bf16"), code, (1, 32), "nearest")


@pytest.mark.parametrize("source", ["bf16", "f16", "f32"])
@pytest.mark.parametrize("width", [16, 32, 48, 128])
@pytest.mark.slow
def test_narrow_groups_in_long_rows(rng, source, width):
    check(weights(rng, (3, 5000 // width * width), source), "s4", (1, width))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(("code", "scale_type"), [("s4", "bf16"), ("s8", "f16"), ("s2", "f32")])
@pytest.mark.parametrize("block", [(1, 32), (1, 128), (3, 5), (700, 900)])
@pytest.mark.slow
def test_zero_points_span_each_blocks_range(rng, code, scale_type, block):
    x = weights(rng, (700, 900), "bf16")
    x[:9], x[9:18], x[18:27] = np.abs(x[:9]), -np.abs(x[9:18]), 0
    (least, top), wide = limits(code), x.astype(np.float32)
    high, low = np.maximum(wide, 0), np.maximum(-wide, 0)
    for axis, extent in enumerate(block):
        starts = np.arange(0, x.shape[axis], extent)
        high, low = (np.maximum.reduceat(side, starts, axis) for side in (high, low))
    scales = np.where(high + low, (high + low) / (top - least), 1).astype(dtype_of(scale_type))
    zeros = np.minimum(np.rint(low / scales.astype(np.float32)) + least, top)
    steps, offsets = spread(scales, block, x.shape), spread(zeros, block, x.shape)
    codes = np.clip(np.rint(wide / steps) + offsets, least, top)

    found = xl.quantize(x, code, block=block, scale_type=scale_type, zero_points=True)
    assert_same(found[1], scales)
    assert_same(found[2], zeros.astype(dtype_of(code)))
    assert_same(found[0], codes.astype(dtype_of(code)))
    values = xl.dequantize(found[0], found[1], block=block, zero_points=found[2])
    np.testing.assert_array_equal(values, (codes - offsets) * steps)


def test_unsigned_codes_with_a_zero_point():
    values = xl.dequantize(np.uint8([0, 130, 255]), 0.5, zero_points=np.uint8(128))
    assert np.asarray(values).tolist() == [-64, 1, 63.5]


def test_the_full_range_reaches_the_least_integer():
    codes, scale = xl.quantize(np.float32([-15, 15, 4]), "s4", full_range=True)
    assert (np.asarray(codes).astype(int).tolist(), scale.as_float()) == ([-8, 7, 2], 2)


def test_narrow_scales_under_a_global_one(rng):
    x, fp8, factor = weights(rng, (9, 320)), dtype_of("f8e4m3fn"), np.float32(7.3)
    x[0, :16] *= 1e-9  # whose scale would be zero
    exact = np.abs(x).reshape(9, -1, 16).max(2) / np.float32(6) * factor
    scales = np.maximum(exact, 2**-9).astype(fp8)
    steps = spread(scales, (1, 16), x.shape) / factor
    options = {"block": (16,), "global_scale": factor}
    found = xl.quantize(x, "f4e2m1fn", scale_type="f8e4m3fn", **options)
    assert_same(found[1], scales)
    assert_same(found[0], (x / steps).clip(-6, 6).astype(dtype_of("f4e2m1fn")))
    assert_same(xl.dequantize(*found, **options), np.asarray(found[0]).astype(np.float32) * steps)


@pytest.mark.parametrize("scale_type", ["f16", "f8e4m3fn"])
def test_a_scale_that_overflows_is_refused(scale_type):
    x = np.float32([[np.nan, 1, 127, 1], [1, 1, 1e8, 1]])
    with pytest.raises(xl.Error, match=r'block at \[1, 2\] is too large .* scale_type="f32"'):
        xl.quantize(x, "s8", block=(2,), scale_type=scale_type)


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("s8", {}),
        ("s4", {"zero_points": True}),
        ("s4", {"full_range": True}),
        ("f4e2m1fn", {"scale_type": "bf16"}),
        ("f4e2m1fn", {"scale_type": "f8e8m0fnu", "scale_rounding": "ceil"}),
        ("f8e4m3fn", {"scale_type": "f8e8m0fnu", "scale_rounding": "nearest"}),
    ],
)
def test_values_near_the_largest_float_come_back_or_are_refused(code, options):
    def round_trip(peak):
        codes, scales, *zeros = xl.quantize(np.float64([-peak, peak]), code, **options)
        return np.asarray(xl.dequantize(codes, scales, zero_points=zeros[0] if zeros else None))

    np.testing.assert_allclose(round_trip(1e38), [-1e38, 1e38], rtol=0.2)
    for peak in float(np.finfo(np.float32).max), 1e39:
        with pytest.raises(xl.Error, match="too large"):
            round_trip(peak)


def test_ways_to_give_a_block(rng):
    x = weights(rng, (3, 5, 7))
    for given, meant in [((4,), (1, 1, 4)), ((None,), (1, 1, 7)), ([None, 1], (1, 5, 1))]:
        assert xl.quantize(x, "s8", block=given) == xl.quantize(x, "s8", block=meant)
    values, scale = xl.quantize(x, "s8")
    assert_same(scale, np.abs(x).max() / np.float32(127))
    assert_same(xl.dequantize(values, scale), np.asarray(values) * np.asarray(scale))


@pytest.mark.parametrize(("code", "scale_type"), [("s8", "f32"), ("f4e2m1fn", "f8e8m0fnu")])
def test_nan_or_infinity_makes_its_block_nan_and_no_other(code, scale_type):
    x = np.float32([[1, np.nan], [-np.inf, 2], [0, 0], [0, 3]])
    values, scales = xl.quantize(x, code, block=(2,), scale_type=scale_type)
    assert not any(values.data[:4])
    assert np.isnan(np.asarray(scales).astype(np.float32)).ravel().tolist() == [1, 1, 0, 0]
    expected = np.float32([[np.nan] * 2, [np.nan] * 2, [0, 0], [0, 3]])
    assert_same(xl.dequantize(values, scales, block=(2,)), expected)


@pytest.mark.parametrize("code", CODES)
def test_every_code_dequantises_from_any_layout(rng, code):
    codes = random_array(rng, code, (40, 100))
    scales = np.abs(weights(rng, (5, 7), "bf16"))
    bits = xl.PrimitiveType(code).bits
    with np.errstate(invalid="ignore"):
        products = codes.astype(np.float32) * spread(scales, (8, 16), codes.shape)
    for layout in "C", f"{{1,0:E({bits})}}", random_layout(rng, 2):
        given = xl.asliteral(codes).relayout(layout)
        result = xl.dequantize(given, np.asfortranarray(scales), block=(8, 16), element_type="bf16")
        np.testing.assert_array_equal(
            np.asarray(result).astype(np.float32), products.astype(scales.dtype).astype(np.float32)
        )


def test_nothing_is_read_beyond_the_arrays(rng):
    for columns, at_end in itertools.product([1, 7, 31, 33, 70], [False, True]):
        x = guarded(3 * columns * 4, at_end).view(np.float32).reshape(3, columns)
        x[...] = weights(rng, x.shape)
        check(x, "s8", (2, 5))
        expected = reference(x, "s8", (2, 5))
        given = [
            guarded(part.nbytes, at_end).view(part.dtype).reshape(part.shape) for part in expected
        ]
        for memory, part in zip(given, expected, strict=True):
            memory[...] = part
        assert xl.dequantize(*given, block=(2, 5)) == xl.dequantize(*expected, block=(2, 5))


def test_empty_and_dynamic_arrays():
    values, scales = xl.quantize(np.zeros((0, 5), np.float32), "s8", block=(2, 2))
    assert (values.dimensions, scales.dimensions) == ((0, 5), (0, 3))
    assert xl.dequantize(values, scales, block=(2, 2)).dimensions == (0, 5)
    assert xl.quantize(np.zeros(0, np.float32), "s8")[1].as_float() == 1

    dynamic = xl.asliteral(np.float32([1, 127, 1000])).to_bounded_dynamic("f32[<=3]")
    dynamic.set_dynamic_size(0, 2)
    assert_same(xl.quantize(dynamic, "s8")[0], np.int8([1, 127]))


def test_flushing_subnormals_elsewhere_changes_nothing():
    torch = pytest.importorskip("torch")
    x = np.float32([1e-38, -3e-39])
    expected = reference(x, "s8", (2,))
    torch.set_flush_denormal(True)
    try:
        values, scales = xl.quantize(x, "s8", block=(2,))
    finally:
        torch.set_flush_denormal(False)
    assert_same(values, expected[0])
    assert_same(scales, expected[1])


X, CODE = np.ones((4, 6), np.float32), np.ones((4, 6), np.int8)
REFUSED = {
    "must have a floating type; got s8": lambda: xl.quantize(CODE, "s8"),
    "needs an array, not a tuple": lambda: xl.quantize(xl.Literal("()"), "s8"),
    "codes cannot be u8": lambda: xl.quantize(X, "u8"),
    "codes cannot be f32": lambda: xl.dequantize(X, 1.0),
    "3 extents, but the rank is 2": lambda: xl.quantize(X, "s8", block=(1, 1, 1)),
    "are positive": lambda: xl.quantize(X, "s8", block=(0, 1)),
    "sequence of integers": lambda: xl.quantize(X, "s8", block=32),
    "f8e8m0fnu; got f64": lambda: xl.quantize(X, "s8", scale_type="f64"),
    "need integer codes": lambda: xl.quantize(X, "f8e5m2", zero_points=True),
    "one positive number": lambda: xl.quantize(X, "s8", global_scale=0),
    "take no global scale": lambda: xl.quantize(
        X, "f8e5m2", scale_type="f8e8m0fnu", global_scale=2
    ),
    "there is one zero point": lambda: xl.dequantize(CODE, 1.0, zero_points=CODE),
    "need floating codes": lambda: xl.quantize(X, "s8", scale_type="f8e8m0fnu"),
    "is for f8e8m0fnu": lambda: xl.quantize(X, "s8", scale_rounding="ceil"),
    '"nearest" or "ceil"': lambda: xl.quantize(
        X, "f8e5m2", scale_type="f8e8m0fnu", scale_rounding="up"
    ),
    r"dimensions \(2, 2\); got \(4, 6\)": lambda: xl.dequantize(CODE, X, block=(2, 3)),
    "there is one scale": lambda: xl.dequantize(CODE, X),
    "need a floating type": lambda: xl.dequantize(CODE, 1.0, element_type="s32"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(xl.Error, match=message):
        REFUSED[message]()
