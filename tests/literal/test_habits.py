"""NumPy's habits either work on a Literal and an Array, or fail with advice that does."""

import math
import operator

import numpy as np
import pytest

import xlarray as xl

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
CALLS = {"astype": "astype('i4')", "to": "astype('i4')", "view": "view('i4')", "numpy": "copy()"}
MAKERS = {
    xl.Literal: xl.asliteral,
    xl.Array: lambda values: xl.device_put(values, xl.Client().devices[0]),
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in MAKERS for name in kind._advice]
)
def test_the_advice_gives_what_numpy_would(kind, name):
    values = VALUES[:1, 1:2].copy() if name == "item" else VALUES
    x = MAKERS[kind](values)
    assert not hasattr(x, name)
    assert name not in dir(x)
    with pytest.raises(AttributeError) as caught:
        getattr(x, name)
    assert isinstance(caught.value, xl.Error)
    advice = str(caught.value).partition(", use ")[2]
    ours = eval(advice, {"x": x, "np": np, "xl": xl, "math": math, "element_type": "s32"})
    theirs = eval(f"values.{CALLS.get(name, name)}")
    assert np.array_equal(ours, theirs() if callable(theirs) else theirs)


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.pow, operator.lt])
@pytest.mark.parametrize("kind", MAKERS)
def test_arithmetic_points_to_numpy_unless_numpy_takes_part(kind, function):
    x = MAKERS[kind](VALUES)
    for pair in (x, x), (x, 2), (2.0, x):
        with pytest.raises(TypeError, match=r"np\.asarray"):
            function(*pair)
    for other in VALUES, np.float64(2):
        assert np.array_equal(function(x, other), function(VALUES, other))
        assert np.array_equal(function(other, x), function(other, VALUES))


def test_unary_arithmetic_points_to_numpy():
    for function in operator.neg, abs:
        with pytest.raises(TypeError, match=r"np\.asarray"):
            function(xl.asliteral(VALUES))


@pytest.mark.parametrize("function", [np.sum, np.mean, np.ndim, np.size, np.squeeze, np.argmax])
@pytest.mark.parametrize("kind", MAKERS)
def test_numpy_functions_still_take_ours(kind, function):
    assert np.array_equal(function(MAKERS[kind](VALUES)), function(VALUES))


def test_real_attributes_keep_the_fast_path():
    assert not hasattr(xl.Literal, "__getattr__")
    assert not hasattr(xl.Literal("f32[]"), "__dict__")


@pytest.mark.parametrize("name", ["pred", "s4", "bf16", "f32", "c64"])
def test_dtype_is_that_of_the_numpy_view(name):
    x = xl.Literal(f"{name}[2]")
    with xl.Client() as client:
        assert x.dtype == xl.device_put(x, client.devices[0]).dtype == np.asarray(x).dtype


def test_a_tuple_has_no_dtype():
    with pytest.raises(xl.Error, match="tuple"):
        _ = xl.Literal("(f32[2])").dtype


@pytest.mark.parametrize("dimensions", [(-1,), (-1, 2), (1, -1, 3), (6, -1)])
def test_reshape_infers_one_dimension(dimensions):
    assert np.array_equal(xl.asliteral(VALUES).reshape(dimensions), VALUES.reshape(dimensions))


def test_reshape_infers_from_the_live_size():
    x = xl.Literal("f32[<=4,3]")
    x.set_dynamic_size(0, 2)
    assert x.reshape([-1]).shape == x.reshape([6]).shape
    assert xl.Literal("f32[0,3]").reshape([-1, 5]).dimensions == (0, 5)


@pytest.mark.parametrize("dimensions", [(-1, -1), (-1, -2), (-1, 4), (-1, 0), (-2, 3)])
def test_reshape_refuses_what_it_cannot_infer(dimensions):
    with pytest.raises(xl.Error, match=r"-[12]"):
        xl.asliteral(VALUES).reshape(dimensions)


@pytest.mark.parametrize("on_device", [False, True])
def test_truth_is_numpys(on_device):
    def ours(x):
        return xl.device_put(x, xl.Client().devices[0]) if on_device else xl.asliteral(x)

    for x in False, True, -0.0, np.nan, [[0]], [3], 1j, xl.Literal("s4[1]{0:E(4)}"):
        assert bool(ours(x)) is bool(np.asarray(x))
    one_live = xl.asliteral([0.0]).to_bounded_dynamic("f64[<=3]")
    assert bool(ours(one_live)) is False
    for x in [], [1, 1], xl.Literal("token[]"):
        with pytest.raises(xl.Error, match="of one element"):
            bool(ours(x))
