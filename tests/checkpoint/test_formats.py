""".npy and .npz against NumPy, LiteralProto files, and what is never read."""

import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from support import assert_same, dtype_of, mutations, random_array

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def npy_bytes(x):
    np.save(file := io.BytesIO(), x)
    return file.getvalue()


@pytest.mark.parametrize("name", ["pred", "u8", "f16", "f32", "s64", "c128"])
def test_npy_both_ways(rng, name):
    for dimensions in (), (0, 3), (3, 4, 5):
        x = random_array(rng, name, dimensions)
        for stored in x, x.copy("F"), x.astype(x.dtype.newbyteorder()):
            np.save("theirs.npy", stored)
            assert_same(xl.load("theirs.npy")["theirs"], x)
            xl.save("ours.npy", stored)
            assert Path("ours.npy").read_bytes() == npy_bytes(x)


def test_a_proto_file_holds_any_literal():
    literal = xl.Literal.parse("(s4[2], bf16[1]) ({1, -2}, {0.5})")
    xl.save("x.pb", literal)
    assert Path("x.pb").read_bytes() == literal.to_proto()
    assert dict(xl.load("x.pb")) == {"x": literal}
    assert [tensor.name for tensor in checkpoint.inspect("x.pb").tensors] == ["x.0", "x.1"]


def test_convert_goes_between_formats(rng):
    np.save("a.npy", x := rng.standard_normal((5, 7), np.float32))
    checkpoint.convert("a.npy", "b.pb", transpose="a")
    checkpoint.convert("b.pb", "c.safetensors")
    checkpoint.convert("c.safetensors", "d.npy", element_type="f16")
    assert_same(np.load("d.npy"), x.T.astype(np.float16))
    assert checkpoint.diff("b.pb", "d.npy", rtol=1e-3, atol=1e-7, ignore_types=True) == []


class Marker:
    """Leaves a folder behind if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr("archive/data.pkl", pickle.dumps(Marker()))
    return file.getvalue()


POINTER = b"version 1\r\noid sha256:0\r\nsize 5\r\n"
UNREAD = {
    "a.pt": (archive(), "holds no tensor"),
    "b.bin": (pickle.dumps(Marker(), 2), "a pickle, but not one that torch.save wrote"),
    "c.pth": (pickle.dumps(Marker(), 0), "neither safetensors nor"),
    "d.safetensors": (pickle.dumps(Marker()), "a pickle"),
    "e.npy": (npy_bytes(np.array([Marker()])), "never unpickles"),
    "f.npz": (archive()[:-30], "may be cut short"),
    "g.safetensors": (b"\n<!DOCTYPE html>", "a web page"),
    "h.safetensors": (b"GGUF\3\0\0\0\0", "it has 9 of 24 bytes"),
    "i.npy": (POINTER, "Git LFS pointer"),
    "j.bin": (b"\xef\xbb\xbf" + POINTER, "Git LFS pointer"),
    "k.npy": (npy_bytes(np.ones(3))[:-1], "cut short"),
    "l.npy": (npy_bytes(np.ones(3)) * 2, "follow the array"),
    "m.npy": (npy_bytes(np.ones(3, dtype_of("bf16"))), "their type is lost"),
    "n.npy": (npy_bytes(np.array(["text"])), "U4"),
    "o.npy": (b"", "not a valid .npy file"),
    "p.pb": (b"\xff" * 9, "LiteralProto"),
    "q.safetensors.index.json": (b'{"weight_map": {}}', "give the model's folder"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_cannot_be_read_is_named(name):
    data, message = UNREAD[name]
    Path(name).write_bytes(data)
    with pytest.raises(xl.Error, match=f"^{name}: .*{message}"):
        xl.load(name)
    assert os.listdir() == [name]


def test_a_file_is_known_by_its_content():
    x = np.arange(3.0)
    xl.save("a.safetensors", {"x": x})
    np.savez("a.npz", x=x)
    np.save("x.npy", x)
    for name in "a.safetensors", "a.npz", "x.npy":
        for other in "x", "x.bin", "x.safetensors", "x.npy":
            Path("in").mkdir(exist_ok=True)
            Path("in", other).write_bytes(Path(name).read_bytes())
            assert_same(xl.load(Path("in", other))["x"], x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(rng, monkeypatch, save):
    monkeypatch.setattr(budgets, "BAND_BYTES", 1_000)
    x = random_array(rng, "f32", (30, 50))
    arrays = {"a/b": x, "turned": x.T, "none": x[:0], "one": np.array(True)}
    arrays["complex"] = random_array(rng, "c64", (40, 3))
    swapped = {f"big {name}": x.astype(x.dtype.newbyteorder()) for name, x in arrays.items()}
    save("in.npz", **arrays, **swapped)
    checkpoint.split("in.npz", "ranks", ways=2, rules="*turned=1")
    for source in "in.npz", "ranks":
        found = xl.load(source)
        assert len(found) == 2 * len(arrays)
        for name, literal in found.items():
            assert_same(literal, arrays[name.removeprefix("big ")])


def test_what_an_npz_holds_besides_numbers_is_named():
    np.savez("in.npz", w=np.ones(2), text=np.array(["a"]), code=np.array([Marker()]))
    with pytest.raises(xl.Error, match="'code', 'text' cannot be read"):
        checkpoint.convert("in.npz", "out.safetensors")
    assert np.array_equal(xl.load("in.npz")["w"], np.ones(2))
    assert os.listdir() == ["in.npz"]


def test_a_compressed_member_is_checked(rng):
    np.savez_compressed("in.npz", w=rng.integers(0, 256, 5000, np.uint8))
    data = bytearray(Path("in.npz").read_bytes())
    directory = data.rindex(b"PK\1\2")
    Path("in.npz").write_bytes(data[:3000] + bytes([data[3000] ^ 1]) + data[3001:])
    with pytest.raises(xl.Error, match=r"in\.npz: 'w\.npy' is damaged"):
        checkpoint.convert("in.npz", "out")
    data[directory + 24 : directory + 28] = (2**31).to_bytes(4, "little")
    Path("in.npz").write_bytes(data)
    with pytest.raises(xl.Error, match="would take 2,147,483,648 bytes, and the limit is"):
        xl.load("in.npz")
    assert os.listdir() == ["in.npz"]


@pytest.mark.filterwarnings("ignore")  # NumPy's parser warns of old spellings
def test_a_mutated_npy_file_is_refused_or_read_as_numpy_reads_it(rng):
    accepted = 0
    for data in mutations(rng, npy_bytes(np.ones((2, 3), "f")), b"0123-,:'(){}<>fiuOVL \0", 600):
        Path("x.npy").write_bytes(data)
        try:
            ours = np.asarray(xl.load("x.npy")["x"])
        except xl.Error:
            continue
        accepted += 1
        np.testing.assert_array_equal(ours, np.load("x.npy"))
    assert 0 < accepted < 600


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("x.npy", [np.ones(2, dtype_of("bf16"))], "no name for bf16"),
        ("x.npy", [{"a": 1, "b": 2}], "holds one tensor; got 2"),
        ("x.pb", [1, {"k": "v"}], "no place for metadata"),
        ("x.pt", [{"a": 1}], "writes no pickles"),
    ],
)
def test_what_cannot_be_written(name, arguments, message):
    with pytest.raises(xl.Error, match=message):
        xl.save(name, *arguments)
    assert os.listdir() == []
