"""diff and inspect."""

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from model_files import numbered, write
from support import dtype_of, random_array

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def diff(a, b, **options):
    write("a", a if isinstance(a, dict) else {"w": a})
    write("b", b if isinstance(b, dict) else {"w": b}, {"metadata": "does not count"})
    return checkpoint.diff("a", "b", **options)


def test_missing_reshaped_and_retyped():
    x = numbered(3)
    a = {"same": x, "gone": x, "shape": x, "type": x, "none": x[:0]}
    b = {"same": x, "new": x, "shape": x.T, "type": x.astype(np.float16), "none": x[:0]}
    assert [(d.name, str(d.first), str(d.second), d.changed) for d in diff(a, b)] == [
        ("gone", "f32[3,2]", "None", 0),
        ("new", "None", "f32[3,2]", 0),
        ("shape", "f32[3,2]", "f32[2,3]", 0),
        ("type", "f32[3,2]", "f16[3,2]", 0),
    ]
    assert diff(a, b, ignore_types=True, only=["s*", "type"], exclude="shape") == []


@pytest.mark.usefixtures("as_if_large")
def test_the_largest_error_and_its_first_place(rng, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 1_000)
    monkeypatch.setattr(budgets, "MEASURED_ELEMENTS", 50)
    a = rng.integers(-50, 50, (9, 20, 13)).astype(np.float32)
    b = a + np.float32(rng.integers(-4, 5, a.shape) * (rng.random(a.shape) < 0.05))
    errors = np.abs(a - b)
    index = np.unravel_index(errors.argmax(), a.shape)
    (found,) = diff(a, b)
    assert (found.changed, found.largest_error) == (np.count_nonzero(errors), errors.max())
    assert (found.index, found.values) == (index, (a[index], b[index]))
    checkpoint.split("b", "ranks", ways=3, rules="w=1")
    assert checkpoint.diff("a", "ranks") == [found]
    (found,) = diff(a, b, atol=1, rtol=1 / 16)
    assert found.changed == np.count_nonzero(~np.isclose(a, b, atol=1, rtol=1 / 16))


@pytest.mark.parametrize(
    ("a", "b", "exactly", "loosely"),
    [
        (np.float32(np.nan), np.float32(np.nan), None, None),
        (np.float32(np.nan), -np.float32(np.nan), 0, None),
        (np.float32(0), np.float32(-0.0), 0, None),
        (np.float32(1), np.float32(np.nan), np.inf, np.inf),
        (np.float32(1), np.float32(np.inf), np.inf, np.inf),
        (np.float32(np.inf), np.float32(np.inf), None, None),
        (np.int64(2**62), np.int64(2**62 + 1), 1, None),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2**64 - 1, 2**64 - 1),
        (np.complex64(3), np.complex64(-4j), 5, 5),
        (np.True_, np.False_, 1, 1),
    ],
)
def test_special_values(a, b, exactly, loosely):
    for options, error in ({}, exactly), ({"rtol": 0.5}, loosely):
        errors = [found.largest_error for found in diff(a, b, **options)]
        assert errors == ([] if error is None else [error])


@pytest.mark.parametrize("tolerance", [-1, np.nan, np.inf, "1"])
def test_a_tolerance_is_a_finite_number(tolerance):
    with pytest.raises(xl.Error, match="atol must be"):
        diff({}, {}, atol=tolerance)


def test_inspect_gives_the_hashes_of_literals_however_they_are_cut(rng):
    tensors = {
        "large": random_array(rng, "bf16", (700, 2001)),
        "none": np.zeros((0, 2), np.float32),
        "packed": random_array(rng, "f4e2m1fn", (4, 6)),
        "scalar": np.int64(7),
    }
    xl.save("in", tensors, {"k": "v"})
    checkpoint.split("in", "ranks", ways=3, rules="*a??e*=1")
    hashes = [xl.asliteral(x).hash() for x in tensors.values()]
    for source, ways in ("in", None), ("ranks", 3):
        listing = checkpoint.inspect(source, hashes=True)
        assert [tensor.hash for tensor in listing.tensors] == hashes
        assert [tensor.byte_size for tensor in listing.tensors] == [2_801_400, 0, 12, 8]
        assert (listing.metadata, listing.ways, len(listing.files)) == ({"k": "v"}, ways, ways or 1)
    (listed,) = checkpoint.inspect("ranks", only="large").tensors
    assert (str(listed.shape), listed.hash) == ("bf16[700,2001]", None)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("types", [("bf16", "bf16"), ("f32", "f16"), ("f64", "f8e4m3fn")])
def test_a_summary_has_the_figures_that_numpy_gives(rng, types):
    sizes = {"long": 100_003, "short": 5, "same": 9}
    first = {name: rng.standard_normal(n).astype(dtype_of(types[0])) for name, n in sizes.items()}
    second = {name: (x * np.float32(1.03)).astype(dtype_of(types[1])) for name, x in first.items()}
    first["same"] = second["same"]
    first["long"][70_000] = second["long"][70_000] = np.nan
    xl.save("a", first | {"step": np.int64(1)}), xl.save("b", second | {"step": np.int64(2)})
    found = checkpoint.diff("a", "b", summary=True, atol=0.01)

    pairs = {n: [np.nan_to_num(side[n].astype(float)) for side in (first, second)] for n in sizes}
    errors = {name: np.linalg.norm(a - b) / np.linalg.norm(a) for name, (a, b) in pairs.items()}
    a, b = np.concatenate(list(pairs.values()), 1)
    assert found.summary.errors == pytest.approx(errors, rel=1e-12)
    assert list(found.summary.errors) == sorted(errors, key=errors.get, reverse=True)
    assert found.summary.relative_error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a))
    assert found.summary.second == (sum(x.nbytes for x in second.values()) + 8, a.size + 1)
    gaps = np.abs(np.subtract(*pairs["long"]))
    assert (found[0].changed, found[0].index) == ((gaps > 0.01).sum(), (gaps.argmax(),))
