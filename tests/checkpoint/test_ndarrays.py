"""NumPy's arrays in a torch file, as Python's own pickler writes them."""

import array
import os
import pickle
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.arrays import read_numbers
from xlarray.checkpoint.formats import open_origin

from model_files import assert_holds
from support import assert_same, dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder")

X = np.arange(24.0).reshape(2, 3, 4)
ARRAYS = {
    "rows": X,
    "columns": np.asfortranarray(X),
    "permuted": X.transpose(1, 0, 2),
    "stepped": X[::-1, ::2],
    "big-endian": X.astype(">i4"),
    "flags": X > 3,
    "bf16": X.astype(dtype_of("bf16")),
    "complex": (X + 1j).astype("c8"),
    "empty": X[:0],
    "scalar": np.array(3),
}


class Module:
    """It has the attributes by which a torch module is known."""

    def __init__(self, **attributes):
        vars(self).update({"_parameters": {}, "_buffers": {}, "_modules": {}} | attributes)

    def __reduce__(self):
        return SimpleNamespace, (), vars(self)


def save(path, root, protocol=2, edit=lambda data: data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", edit(pickle.dumps(root, protocol)))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_read(protocol):
    save("in.pt", {"state": ARRAYS, "loss": np.float32(1)}, protocol)
    found = xl.load("in.pt")
    assert list(found) == sorted(f"state.{name}" for name in ARRAYS)
    for name, x in ARRAYS.items():
        assert_same(found[f"state.{name}"], x.astype(x.dtype.newbyteorder("=")))


def test_a_worker_that_is_sent_one_gets_its_values_and_no_address():
    save("in.pt", {"x": X})
    sent = pickle.dumps(open_origin("in.pt").tensors["x"])
    assert b"Buffer" not in sent
    assert_same(read_numbers(pickle.loads(sent)), X)


def test_an_array_whose_bytes_are_too_few_is_refused():
    dimensions = pickle.dumps((77, 1), 2)[2:-3]
    grown = pickle.dumps((78, 1), 2)[2:-3]
    save("in.pt", {"x": np.ones((77, 1))}, edit=lambda data: data.replace(dimensions, grown))
    with pytest.raises(xl.Error, match=r"f64\[78,1\] has 616 bytes"):
        xl.load("in.pt")


def test_a_module_s_transient_buffers_are_no_loss():
    buffers = {"kept": X, "cache": (cache := X + 1)}
    save("in.pt", Module(_buffers=buffers, _non_persistent_buffers_set={"cache"}, original=cache))
    checkpoint.convert("in.pt", "out.safetensors")
    assert_holds("out.safetensors", {"kept": X})


def test_diff_sees_them():
    save("a.pt", {"mean": np.ones(4)})
    save("b.pt", {"mean": np.zeros(4)})
    assert [found.changed for found in checkpoint.diff("a.pt", "b.pt")] == [4]


@pytest.mark.parametrize(
    "other",
    [
        np.array(["a"]),
        np.array([X, None], object),
        SimpleNamespace(x=X + 1),
        {(1,): X + 1},
        array.array("f", [1]),
        Module(table=X + 1),
        {Module(table=X + 1): 1},
    ],
)
def test_no_call_passes_over_an_array_that_it_cannot_read(other):
    save("in.pt", {"w": X, "other": other})
    device = xl.Client().devices[0]
    for call in (
        lambda: checkpoint.convert("in.pt", "out.safetensors"),
        lambda: checkpoint.split("in.pt", "out", ways=1),
        lambda: checkpoint.diff("in.pt", "in.pt"),
        lambda: checkpoint.inspect("in.pt", hashes=True),
        lambda: checkpoint.load_sharded("in.pt", device),
        lambda: xl.save("out.safetensors", xl.load("in.pt")),
    ):
        with pytest.raises(xl.Error, match=r"'other\S*' cannot be read"):
            call()
    assert os.listdir() == ["in.pt"]
    with pytest.warns(RuntimeWarning, match="it also has 'other"):
        checkpoint.inspect("in.pt")
    assert checkpoint.diff("in.pt", "in.pt", exclude="other*") == []
    for options in {"exclude": "other*"}, {"only": "w"}:
        checkpoint.convert("in.pt", "out.safetensors", overwrite=True, **options)
        assert_holds("out.safetensors", {"w": X})
