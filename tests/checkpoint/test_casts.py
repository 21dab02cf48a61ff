"""A cast that would spoil a tensor is refused, and no other is."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from model_files import read, write, write_model
from support import dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 512)


def below(number):
    return np.nextafter(np.float32(number), np.float32(0))


def refusal(values, name, **options):
    """Give the message, or None if the cast is made."""
    write("in", {"w": values})
    try:
        checkpoint.convert("in", "out", element_type=name, **options)
    except xl.Error as error:
        message = str(error)
    else:
        return os.remove("out")
    assert os.listdir() == ["in"]
    return message


@pytest.mark.parametrize(
    ("name", "fitting", "overflowing"),
    [
        ("bf16", [3.38e38, np.nan, np.inf], [3.4e38]),
        ("f16", [below(65520), np.nan, -np.inf], [65520, -1e30]),
        ("f8e4m3fn", [464, np.nan], [465, -465, -np.inf]),
        ("f8e4m3fnuz", [below(248), -0.0, np.nan], [248, np.inf]),
        ("f4e2m1fn", [6, below(7)], [7, -7, np.inf]),
        ("s8", [below(128), below(-129)], [128, -129, -np.inf]),
        ("u8", [below(256), below(-1)], [256, -1]),
        ("s64", [below(2**63), -(2**63)], [2**63, -(2**64)]),
    ],
)
def test_overflows_are_counted_exactly(name, fitting, overflowing):
    assert refusal(np.float32([*fitting, 1] * 100), name) is None
    values = np.float32([*fitting, 1, *overflowing] * 100)
    expected = f"in: tensor 'w': {100 * len(overflowing)} values would overflow {name}; --saturate"
    assert refusal(values, name).startswith(expected)
    assert refusal(values, name, saturate=True) is None
    assert refusal(values, name, keep="w") is None


@pytest.mark.parametrize("name", ["s8", "f4e2m1fn", "pred"])
def test_a_nan_does_not_become_a_number(name):
    assert "cannot hold its 1 NaN" in refusal(np.float32([1, np.nan]), name, saturate=True)


@pytest.mark.parametrize(("name", "scale"), [("s8", 0.1), ("f16", 1e-9), ("f8e4m3fn", 1e-4)])
@pytest.mark.parametrize("saturate", [False, True])
def test_one_survivor_does_not_excuse_a_tensor(rng, name, scale, saturate):
    values = np.float32([100, *rng.normal(0, scale, 999)])
    message = refusal(values, name, saturate=saturate)
    assert "999 of its 1,000 nonzero values would become zero" in message


def test_zeros_are_no_loss():
    assert refusal(np.zeros(1000, np.float32), "f16") is None
    assert refusal(np.float32([0] * 999 + [1]), "f8e4m3fn") is None
    assert "1 of its 1 nonzero" in refusal(np.float32([0] * 999 + [-1e-10]), "f16")


def test_what_f32_cannot_measure_is_judged_too():
    assert "would become zero" in refusal(np.full(9, 1e-60), "c64")
    assert refusal(np.full(9, 1e-30), "c64") is None


@pytest.mark.parametrize("name", ["f16", "f8e4m3fn", "f8e5m2", "f8e5m2fnuz", "s8", "s32"])
def test_the_verdict_is_that_of_the_whole_tensor_s_errors(rng, name):
    """The values lie near the type's least step, and differ from block to block."""
    dtype, verdicts = dtype_of(name), set()
    step = 1 if dtype.kind == "i" else least(dtype)
    for trial in range(42):
        scales = np.repeat(2 ** (rng.uniform(-3, 0, 4) + trial % 7), rng.integers(1, 100, 4))
        values = np.float32(rng.normal(0, scales) * step * (rng.random(len(scales)) > 0.2))
        values = values.clip(-100 * step, 100 * step)
        cast = values.astype(dtype).astype(np.float64)
        error = np.linalg.norm(cast - values) / np.linalg.norm(values.astype(np.float64))
        if 2 * np.count_nonzero(cast) < np.count_nonzero(values):
            expected = "would become zero"
        else:
            expected = f"would be off by {error:.0%}" if error > 0.15 else None
        message = refusal(values, name)
        assert message is None if expected is None else expected in message
        verdicts.add(expected is None)
    assert verdicts == {False, True}


def least(dtype):
    return float(np.ones((), f"u{dtype.itemsize}").view(dtype))


def test_the_only_copy_is_not_ruined_unless_asked():
    write("in", {"w": np.float32([1, 1e6])})
    before = Path("in").read_bytes()
    Path("link").symlink_to("in")
    with pytest.raises(xl.Error, match="1 value would overflow f16"):
        checkpoint.convert("in", "link", element_type="f16")
    assert Path("in").read_bytes() == before
    checkpoint.convert("in", "in", element_type="f16", saturate=True)
    assert read("in")["w"].tolist() == [1, 65504]


LINEAR, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("options", [{}, {"element_type": "bf16"}, {"keep": NORM}])
def test_a_quantised_model_has_no_nan_in_what_is_copied(value, options):
    norm = np.float32([1] * 99 + [value])
    write_model("in", {LINEAR: np.ones((4, 4), np.float32), NORM: norm}, model_type="llama")
    with pytest.raises(xl.Error, match=re.escape(f"'{NORM}': it holds {value} at [99]")):
        checkpoint.convert("in", "out", quantize="fp8_dynamic", **options)
    assert os.listdir() == ["in"]


def test_a_mask_may_be_infinite_and_an_overflow_is_not_called_damage():
    tensors = {LINEAR: np.ones((4, 4), np.float32), NORM: np.float32([1e6])}
    write_model("in", tensors | {"mask": np.float32([-np.inf])}, model_type="llama")
    with pytest.raises(xl.Error, match="would overflow f16"):
        checkpoint.convert("in", "out", quantize="fp8_dynamic", element_type="f16")
    checkpoint.convert("in", "out", quantize="fp8_dynamic", element_type="f16", keep=NORM)
    found = read("out/model.safetensors")
    assert (found["mask"].tolist(), found[NORM].tolist()) == ([-np.inf], [1e6])
