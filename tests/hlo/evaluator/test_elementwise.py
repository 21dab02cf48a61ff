"""Elementwise opcodes at their edges, against XLA:CPU and exact arithmetic."""

import math
import operator
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlarray as xl
from xlarray.engine import budgets
from xlarray.hlo.evaluator.operations import blockwise

from support import assert_same, dtype_of, random_array

EDGES = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.3, 3, -7.25, 100, np.inf, -np.inf, np.nan]


def pairs(values, name):
    x = np.array(values).astype(dtype_of(name))
    return np.repeat(x, x.size), np.tile(x, x.size)


def each(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def limits(row):
    low = -(2 ** (row.bits - 1)) if row.is_signed else 0
    return low, low + 2**row.bits - 1


def integer_edges(name):
    row = xl.PrimitiveType(name)
    low, high = limits(row)
    values = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, row.bits - 1, row.bits, 65, high - 1, high}
    return np.array(sorted(v for v in values if low <= v <= high), f"{'ui'[row.is_signed]}8")


@pytest.mark.parametrize("name", ["s8", "u8", "s32", "u64"])
def test_integers_divide_by_zero_and_shift_too_far_as_in_xla(like_xla, name):
    def function(x, y):
        binary = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge"
        shifts = "shift_left shift_right_logical shift_right_arithmetic"
        unary = "neg sign bitwise_not population_count clz" + " abs" * name.startswith("s")
        return each(f"{binary} {shifts}", x, y), each(unary, x), lax.clamp(x, y, x[::-1])

    like_xla(function, *pairs(integer_edges(name), name))


def truncated(a, b):
    return math.trunc(Fraction(a, b))


@pytest.mark.parametrize("name", ["s4", "u4", "s32", "s64", "u64"])
def test_integers_wrap_as_exact_arithmetic_says(run, name):
    row = xl.PrimitiveType(name)
    bits, (low, _), size = row.bits, limits(row), 2**row.bits

    def signed(a):
        return (a + size // 2) % size - size // 2

    exact = {
        "add": operator.add,
        "multiply": operator.mul,
        "mulhi": lambda a, b: a * b >> bits,
        "divide": lambda a, b: truncated(a, b) if b else -1,
        "remainder": lambda a, b: a - b * truncated(a, b) if b else a,
        "power": lambda a, b: pow(a, b, size) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
        "shift-left": lambda a, b: a << min(b % size, bits),
        "shift-right-logical": lambda a, b: a % size >> min(b % size, bits),
        "shift-right-arithmetic": lambda a, b: signed(a) >> min(b % size, bits),
        "popcnt": lambda a: (a % size).bit_count(),
        "count-leading-zeros": lambda a: bits - (a % size).bit_length(),
        "not": lambda a: ~a,
    }
    x, y = pairs(integer_edges(name), name)
    for opcode, function in exact.items():
        operands = (x,) if opcode in ("popcnt", "count-leading-zeros", "not") else (x, y)
        result = run(f"r = {name}[{x.size}] {opcode}({','.join('ab'[: len(operands)])})", x, y)
        wanted = map(function, *(operand.tolist() for operand in operands))
        assert result.tolist() == [(value - low) % size + low for value in wanted], opcode


@pytest.mark.parametrize("name", ["f32", "bf16", "f8e4m3fn"])
def test_exact_float_operations_give_xlas_bits(like_xla, name):
    def function(x, y):
        unary = each("neg abs sign floor ceil is_finite sqrt", x)
        rounded = [lax.round(x, method) for method in lax.RoundingMethod]
        return each("add sub mul div rem max min eq ne lt le gt ge", x, y), unary, rounded

    like_xla(function, *pairs(EDGES, name))


@pytest.mark.parametrize(("name", "tolerance"), [("f32", 2e-6), ("f64", 1e-14)])
def test_functions_of_floats(like_xla, name, tolerance):
    def function(x, y):
        names = "exp expm1 log log1p logistic rsqrt cbrt sin cos tan tanh erf asin acos asinh atanh"
        return each(names, x), each("pow atan2", x, y)

    like_xla(function, *pairs(EDGES, name), tolerance=tolerance)


def test_complex_numbers(like_xla, rng):
    def function(x, y):
        unary = "neg abs sign real imag exp expm1 log log1p sqrt rsqrt sin cos tan tanh logistic"
        binary = each("add sub mul div pow atan2 max min eq ne", x, y)
        return each(unary, x), binary, lax.complex(x.imag, y.real)

    x, y = rng.standard_normal((2, 100)).astype("f").view(np.complex64)
    like_xla(function, x, y, tolerance=1e-4)


def test_erf_is_within_a_rounding_of_pythons(run, rng):
    x = np.append(rng.uniform(-7, 7, 2000), 10.0 ** -np.arange(300))
    np.testing.assert_allclose(run("r = f64[2300] erf(a)", x), [*map(math.erf, x)], rtol=1e-15)


def test_booleans(like_xla):
    def function(x, y):
        binary = each("bitwise_and bitwise_or bitwise_xor max min eq lt", x, y)
        return binary, ~x, jnp.where(x, y, ~y)

    like_xla(function, *pairs([0, 1], "pred"))


@pytest.mark.parametrize("name", ["f32", "bf16"])
def test_the_total_order_tells_zeros_and_nans_apart(run, name):
    x, y = pairs([-np.nan, -np.inf, -1, -0.0, 0, 1, np.inf, np.nan], name)
    first, second = pairs(range(8), "s32")
    for direction in "EQ", "NE", "LT", "LE", "GT", "GE":
        result = run(f"r = pred[64] compare(a, b), direction={direction}, type=TOTALORDER", x, y)
        assert_same(result, getattr(operator, direction.lower())(first, second))


def test_a_narrow_type_is_rounded_after_each_operation(run):
    large, one = (np.array(value, dtype_of("bf16")) for value in (256, 1))
    assert run("s = bf16[] add(a, b)\n r = bf16[] subtract(s, a)", large, one) == 0


def test_reduce_precision(like_xla, rng):
    x = np.append(rng.standard_normal(300) * 10.0 ** rng.integers(-9, 9, 300), EDGES).astype("f")
    widths = (5, 10), (8, 7), (4, 3), (2, 1), (8, 23), (11, 52)
    like_xla(lambda x: [lax.reduce_precision(x, *bits) for bits in widths], x)


def test_conversions_clamp_and_wrap(like_xla):
    def function(x, n):
        return x.astype("int8"), x.astype("uint32"), x.astype(bool), n.astype("int8"), n.astype("f")

    like_xla(function, np.array([*EDGES, 300, 1e10, -1e10], "f"), np.int32(integer_edges("s32")))


def test_a_complex_number_converts_to_its_real_part(run):
    assert_same(run("r = f32[2] convert(a)", np.complex64([1 + 2j, 2j])), np.float32([1, 0]))


def test_bitcast_convert_splits_and_joins_from_the_low_bits(like_xla, rng):
    def function(x):
        names = "int32", "uint8", "uint16"
        return [lax.bitcast_convert_type(x.T, n) for n in names], x.view("uint64")

    like_xla(function, random_array(rng, "u32", (3, 4)))


@pytest.mark.parametrize("name", ["f32", "bf16"])
def test_large_arrays_go_in_blocks_to_the_same_result(run, rng, monkeypatch, name):
    lines = f"""
        t = {name}[50,70] transpose(a), dimensions={{1,0}}
        row = {name}[50,70] broadcast(b), dimensions={{1}}
        q = {name}[50,70] divide(t, row)
        less = pred[50,70] compare(q, row), direction=LT
        r = {name}[50,70] select(less, q, t)
    """
    x, row = (rng.integers(-3, 4, size).astype(dtype_of(name)) for size in ((70, 50), 70))
    with np.errstate(all="ignore"):
        expected = np.where(x.T / row < row, x.T / row, x.T)
    monkeypatch.setattr(blockwise, "MOST_AT_ONCE", 100)
    monkeypatch.setattr(budgets, "ELEMENTWISE_BYTES", 1024)
    assert_same(run(lines, x, row), expected)
