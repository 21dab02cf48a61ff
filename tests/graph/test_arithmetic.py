import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
from graph.chains import BINARY, SPECIALS, assert_same_but_for_nans, cast

import xlarray as xl

from support import REAL, assert_same, guarded, random_array

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
WIDE = ["f4", pytest.param("f8", marks=pytest.mark.slow)]


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("operation", BINARY)
def test_every_pair_of_special_values(operation, dtype):
    column = np.array(SPECIALS, dtype)[:, None]
    x = xl.lazy(column)
    assert_same_but_for_nans(operation(x, column.T), operation(column, column.T))
    # The formula goes on from its second operand here.
    assert_same_but_for_nans(operation(column.T, -x), operation(column.T, -column))
    assert_same_but_for_nans(operation(abs(x), 1e-40), operation(abs(column), 1e-40))


def test_each_operation_rounds(rng):
    a, b, c = rng.normal(size=(3, 1000)).astype(np.float32)
    assert_same(xl.lazy(a) * b + c, a * b + c)
    assert_same(xl.lazy(a) / 3 + 0.1, a / 3 + 0.1)
    rounded = a.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_same(xl.lazy(a).convert("bf16").convert("f32"), rounded)
    assert_same(xl.lazy(a).convert("bf16") - a, rounded - a)


@pytest.mark.slow
def test_f32_steps_round_before_an_f64_operand_widens_them(rng):
    a, b = rng.normal(size=300).astype(np.float32), rng.normal(size=300)
    assert_same(xl.lazy(a) / 3 + b, a / 3 + b)
    assert_same(xl.lazy(b).convert("f32") * b, b.astype(np.float32) * b)
    assert_same(xl.lazy(a) * np.float64(0.1), a * np.float64(0.1))


@pytest.mark.parametrize("dtype", WIDE)
def test_clip_between_numbers_keeps_the_sign_of_a_zero(dtype):
    x = np.array(SPECIALS, dtype)
    for low, high in itertools.product([0.0, -0.0, -1, 2, math.nan, math.inf], repeat=2):
        expected = np.where(x < low, low, x)
        expected = np.where(expected > high, high, expected)
        expected[:] = math.nan if math.isnan(low) or math.isnan(high) else expected
        assert_same_but_for_nans(xl.lazy(x).clip(low, high), expected)


def test_any_other_clip_gives_the_limit_in_a_tie():
    x = np.float32([-0.0, 0.0, -2, 3, math.nan])
    assert_same_but_for_nans(xl.lazy(x).clip(0), np.float32([0, 0, 0, 3, math.nan]))
    assert_same_but_for_nans(xl.lazy(x).clip(high=-0.0), -np.float32([0, 0, 2, 0, math.nan]))
    low, high = np.float32([0, -0.0, math.nan, 0, 0]), np.float32([1, 1, 1, 1, 1])
    assert_same_but_for_nans(xl.lazy(x).clip(low, high), np.float32([0, -0.0, math.nan, 1, x[4]]))


@pytest.mark.parametrize("at_end", [False, True])
def test_runs_of_any_length_and_alignment_in_place(rng, either_size, at_end):
    for length in [1, 2, 31, 63, 64, 65, 127, 128, 129, 255, 257, 2047, 2200, 5000]:
        for skew in 0, 1, 20:
            memory = guarded(4 * length + skew, at_end)
            x = memory[: 4 * length].view("f4") if at_end else memory[skew:].view("f4")
            x[:] = before = rng.normal(size=length).astype(np.float32)
            xl.copyto(x, xl.lazy(x) * x + 1)
            assert_same(x, before * before + 1)


@pytest.mark.parametrize("length", [256, 300, 511, 513, 2049, 9001])
def test_runs_that_follow_one_another_share_the_queue(rng, either_size, length):
    x, scales = (rng.normal(size=size).astype(np.float32) for size in [(37, length), (37, 1)])
    expected = x * scales
    for dtype in map(np.dtype, ["f2", "c16"]):
        target = guarded(x.size * dtype.itemsize, True).view(dtype).reshape(x.shape)
        xl.copyto(target, xl.lazy(x) * scales)
        assert_same(target, expected.astype(dtype))
    xl.copyto(x, xl.lazy(x) * scales)
    assert_same(x, expected)


@pytest.mark.slow
@pytest.mark.parametrize("row", REAL, ids=str)
def test_every_type_as_an_operand_and_as_a_target(rng, row):
    f32 = xl.PrimitiveType.F32
    if row.is_floating or row.bits <= 16:
        x = random_array(rng, row, (1000,))
        wide = x if row is xl.PrimitiveType.F64 else cast(x, f32)
        assert_same_but_for_nans(xl.lazy(x) * 3, wide * 3)
    numbers = (rng.normal(size=1000) * 10.0 ** rng.integers(-42, 38, 1000)).astype(np.float32)
    numbers[:4] = 0, -0.0, math.inf, -math.inf
    for saturate in False, True:
        xl.copyto(target := np.empty(1000, row.dtype), xl.lazy(numbers) * 2, saturate)
        assert_same_but_for_nans(target, cast(numbers * 2, row, saturate))


def test_numpys_operators_stay_lazy_and_its_functions_compute():
    a = np.float32([1, 2, 4])
    for operation in BINARY:
        for left in a, np.float32(3), xl.asliteral(a):
            result = operation(left, xl.lazy(a))
            assert isinstance(result, xl.Lazy)
            assert_same(result, operation(np.asarray(left), a))
    assert_same(np.sqrt(xl.lazy(a)), np.sqrt(a))
    assert 4 in xl.lazy(a)
    assert 3 not in xl.lazy(a)


@pytest.mark.parametrize("operation", [operator.floordiv, operator.matmul, operator.lt, pow])
def test_other_operators_name_the_way(operation):
    x = xl.lazy(np.float32([1, 2]))
    for left, right in (x, x), (x, 2), (x.compute(), x), (x, x.compute()):
        with pytest.raises(xl.Error, match=r"compute with np\.asarray"):
            operation(left, right)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.int32([1, 2]), "cannot hold every s32"),
        (1j, "cannot hold every c128"),
        (10**400, "no float holds"),
        (np.float32([1, 2, 3]), "cannot broadcast"),
        (None, "expected an array or numbers"),
    ],
    ids=["s32", "complex", "huge", "dimensions", "none"],
)
def test_an_operand_that_does_not_fit_is_refused(other, message):
    with pytest.raises(xl.Error, match=message):
        xl.lazy(np.float32([1, 2])) + other
