"""A plain cast says what it ruins."""

from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint import jobs

from model_files import read, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def below(number):
    return np.nextafter(np.float32(number), np.float32(0))


@pytest.mark.parametrize(
    ("name", "fitting", "overflowing", "outcome"),
    [
        ("f16", [below(65520)], [65520, -1e30], "became infinite; --saturate makes them ±65504"),
        ("f8e4m3fn", [464], [465, -465], "became NaN; --saturate makes them ±448; --quantize fp8"),
        ("f8e4m3fnuz", [below(248), -0.0], [248], "became NaN"),
        ("f4e2m1fn", [6, below(7)], [7, -7], "became ±6; a wider --type"),
        ("s8", [below(128), below(-129)], [128, -129], "were clamped"),
        ("u8", [below(256), below(-1)], [256, -1], "were clamped"),
        ("s64", [below(2**63), -(2**63)], [2**63, -(2**64)], "were clamped"),
    ],
)
def test_overflows_are_counted_exactly(monkeypatch, name, fitting, overflowing, outcome):
    monkeypatch.setattr(jobs, "BLOCK_BYTES", 256)
    harmless = [*fitting, np.nan, np.inf, -np.inf, 1]
    write("in", {"w": np.float32((harmless + overflowing) * 100), "v": np.float32(harmless * 2)})
    message = f"'w': {100 * len(overflowing)} finite values overflowed {name} and {outcome}"
    with pytest.warns(RuntimeWarning, match=message) as caught:
        checkpoint.convert("in", "out", element_type=name)
    assert len(caught) == 1


def test_a_tensor_that_vanishes_is_named(monkeypatch):
    monkeypatch.setattr(jobs, "BLOCK_BYTES", 256)
    tiny = np.float32([0] * 999 + [-1e-10])
    write("in", {"tiny": tiny, "zeros": tiny * 0, "mixed": np.append(tiny, np.float32(1))})
    for name in "f16", "s8":
        with pytest.warns(
            RuntimeWarning, match=f"'tiny': every value is too small for {name}"
        ) as w:
            checkpoint.convert("in", "out", element_type=name)
        assert len(w) == 1


def test_the_only_copy_is_not_ruined_unless_asked():
    write("in", {"w": np.float32([1, 1e6])})
    before = Path("in").read_bytes()
    Path("link").symlink_to("in")
    with pytest.raises(xl.Error, match=r"1 finite value overflowed f16.*Nothing was written"):
        checkpoint.convert("in", "link", element_type="f16")
    assert Path("in").read_bytes() == before
    checkpoint.convert("in", "in", element_type="f16", saturate=True)
    assert read("in")["w"].tolist() == [1, 65504]
