"""safetensors files, against the format's own library."""

import gc
import json
import os
import stat

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.formats.files import lay_out
from xlarray.checkpoint.output.files import OutputFile
from xlarray.engine import budgets
from xlarray.engine.buffers import Buffer
from xlarray.engine.files import write_runs
from xlarray.shape.boxes import Box

from support import (
    assert_same,
    dtype_of,
    permutation,
    random_array,
    random_dimensions,
    stored_bytes,
)

STORED = (
    "pred s8 s16 s32 s64 u8 u16 u32 u64 f16 bf16 f32 f64 c64 "
    "f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz f8e8m0fnu"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def file_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, end=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def test_every_type_both_ways(rng, path):
    tensors = {name: random_array(rng, name, (3, 5)) for name in STORED.split()}
    tensors |= {"é \n": np.array(1.5), "": np.zeros((0, 2), np.int8)}
    theirs = safetensors.numpy.save(tensors, {"format": "pt"})
    path.write_bytes(theirs)
    loaded = xl.load(path)
    assert (list(loaded), loaded.metadata) == (sorted(tensors), {"format": "pt"})
    for name, x in tensors.items():
        assert_same(loaded[name], x)

    xl.save(path, loaded)
    assert dict(safetensors.deserialize(path.read_bytes())) == dict(safetensors.deserialize(theirs))
    assert xl.load(path).metadata == {"format": "pt"}
    assert all(np.asarray(literal).flags.aligned for literal in xl.load(path).values())


@pytest.mark.usefixtures("as_if_large")
def test_any_layout_is_saved_row_major_in_many_blocks(rng, path, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 2_000)
    arrays = {str(i): random_array(rng, "f32", random_dimensions(rng)) for i in range(30)}
    layouts = {
        n: xl.Layout(permutation(rng, x.ndim), tiles=[(3,)] * (int(n) % 2))
        for n, x in arrays.items()
    }
    xl.save(path, {name: xl.asliteral(x).relayout(layouts[name]) for name, x in arrays.items()})
    for name, x in safetensors.numpy.load_file(path).items():
        assert_same(x, arrays.pop(name))
    assert not arrays


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("name", "dtype"), [("f4e2m1fn", "F4"), ("f6e2m3fn", "F6_E2M3"), ("f6e3m2fn", "F6_E3M2")]
)
def test_packed_floats_whose_rows_start_anywhere_in_a_byte(rng, path, monkeypatch, name, dtype):
    monkeypatch.setattr(budgets, "BAND_BYTES", 602)
    for dimensions in (64, 32), (4, 3, 101), (77, 52), (4, 1), (0,):
        x = random_array(rng, name, dimensions)
        for order in "CF":
            xl.save(
                path, {"w": np.asarray(x, order=order), "after": np.uint8(255), "z": np.uint8(255)}
            )
            found = dict(safetensors.deserialize(path.read_bytes()))["w"]
            expected = stored_bytes(x, xl.load(path)["w"].shape.layout)
            assert found == {"dtype": dtype, "shape": list(dimensions), "data": expected}
            assert_same(xl.load(path)["w"], x)


def test_the_kernel_writes_every_run(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        assert write_runs(file.fileno(), np.array([4, 0]), np.uint8([[1, 2], [3, 4]])) == 2
    assert (tmp_path / "file").read_bytes() == bytes([3, 4, 0, 0, 1, 2])


def test_a_write_that_fails_among_many_runs_says_why(tmp_path):
    layout = lay_out("a.npy", {"x": xl.Shape.parse("u8[100,50]")}, None)
    (tmp_path / "a.npy").touch()
    block = Buffer.borrow(np.ones((100, 20), np.uint8))
    with open(tmp_path / "a.npy", "rb") as file, pytest.raises(xl.Error, match="Bad file desc"):
        OutputFile(file, "a.npy").write(layout.entries["x"], Box((0, 10), (100, 20)), block)


def test_converting_to_and_from_packed_floats(rng, path):
    x = random_array(rng, "f4e2m1fn", (130, 75))
    xl.save(path, {"w": x.astype(np.float32)})
    checkpoint.convert(path, path, element_type="f4e2m1fn")
    assert str(xl.load(path)["w"].shape) == "f4e2m1fn[130,75]{1,0:E(4)}"
    checkpoint.convert(path, path, element_type="f16", transpose="w")
    assert_same(xl.load(path)["w"], x.T.astype(np.float16))


def test_equal_content_gives_these_bytes(path):
    x = np.arange(4, dtype=np.uint8).reshape(2, 2)
    header = (
        b'{"__metadata__":{"p":"1","q":"2"},"z":{"dtype":"I16","shape":[],"data_offsets":[0,2]},'
        b'"a":{"dtype":"U8","shape":[2,2],"data_offsets":[2,6]}}    '
    )
    for tensors, metadata in [
        ({"a": x, "z": np.int16(7)}, {"p": "1", "q": "2"}),
        ({"z": np.array(7, ">i2"), "a": np.asfortranarray(x)}, {"q": "2", "p": "1"}),
    ]:
        xl.save(path, tensors, metadata)
        assert path.read_bytes() == file_bytes(header, b"\7\0\0\1\2\3")


def test_a_tensor_is_read_only_and_outlives_its_mapping_and_file(path):
    xl.save(path, {"w": np.arange(5000.0)})
    view = np.asarray(xl.load(path)["w"])
    xl.save(path, {})
    gc.collect()
    assert not view.flags.writeable
    assert_same(view, np.arange(5000.0))
    assert "w" not in xl.load(path)


DAMAGED = {
    "too few": b"",
    "cut short: it has 12 of 108": (100).to_bytes(8, "little") + b"{}  ",
    "cut short": file_bytes({"w": entry()}, bytes(3)),
    "follow the last": file_bytes({"w": entry()}, bytes(5)),
    "Git LFS": b"version 1\noid sha256:0\nsize 5\n",
    "start of a ZIP": b"PK\x03\x04\0\0\x08\x08",
    "limit": b"\xff" * 20,
    "not valid JSON": file_bytes(b"{\xff}"),
    "JSON": file_bytes(b"[" * 200_000),
    "JSON object": file_bytes([]),
    "more than once": file_bytes(b'{"w":1,"w":2}'),
    "text to text": file_bytes({"__metadata__": {"step": 1}}),
    "'w': safetensors has no dtype 'F33'": file_bytes({"w": entry(dtype="F33")}, bytes(4)),
    "takes 8 bytes": file_bytes({"w": entry(shape=[2])}, bytes(4)),
    "none negative": file_bytes({"w": entry(shape=[-1, -1])}, bytes(4)),
    "expected a dtype": file_bytes({"w": entry(shape=[True])}, bytes(4)),
    "2\\*\\*63": file_bytes({"w": entry(shape=[2**62, 2**62, 0], end=0)}),
    "overlaps": file_bytes({"v": entry(), "w": entry()}, bytes(4)),
    "gap": file_bytes({"w": entry(4, 8)}, bytes(8)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_refused_in_one_line(path, message):
    path.write_bytes(DAMAGED[message])
    with pytest.raises(xl.Error, match=f"^[^\n]*model.safetensors: [^\n]*{message}[^\n]*$"):
        xl.load(path)


def test_a_mutated_file_is_refused_or_read_as_safetensors_reads_it(rng, path):
    original = safetensors.numpy.save({"a": np.ones((2, 3), "f"), "b": np.arange(3)}, {"k": "v"})
    accepted = 0
    for _ in range(600):
        data = bytearray(original)
        data[rng.integers(len(data))] = rng.choice(list(b'0123456789-.e,:"[]{} \0\xff'))
        path.write_bytes(data)
        try:
            ours = {name: bytes(tensor.data) for name, tensor in xl.load(path).items()}
        except xl.Error:
            continue
        accepted += 1
        assert ours == {name: found["data"] for name, found in safetensors.deserialize(bytes(data))}
    assert 0 < accepted < 600


def test_paths_that_are_not_files(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors: No such file"):
        xl.load(path)
    os.mkfifo(path)
    for bad in path, tmp_path, tmp_path / "missing" / "file", "a\0b", None:
        with pytest.raises(xl.Error):
            xl.load(bad)
        with pytest.raises(xl.Error):
            xl.save(bad, {})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w": np.zeros(2, dtype_of("s4"))}, None, "'w': safetensors cannot hold s4"),
        ({"w": np.zeros(3, dtype_of("f4e2m1fn"))}, None, "needs whole bytes"),
        ({"w": xl.Literal("()")}, None, "'w': this needs an array"),
        ({"w": b"bytes"}, None, "'w': expected an array"),
        ({"__metadata__": 1}, None, "cannot be named"),
        ({"\ud800": 1}, None, "valid Unicode"),
        ({}, {"step": 1}, "text to text"),
        (1, None, "mapping"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(path, tensors, metadata, message):
    path.write_bytes(b"precious")
    with pytest.raises(xl.Error, match=message):
        xl.save(path, tensors, metadata)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"precious"]


def test_saving_follows_a_link_and_keeps_permissions(path, tmp_path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    xl.save(link, {"w": 1})
    assert link.is_symlink()
    assert (list(xl.load(path)), stat.S_IMODE(path.stat().st_mode)) == (["w"], 0o640)


def test_convert_casts_floats_only_and_transposes(rng, path):
    x = rng.standard_normal((700, 1900), np.float32) * 200
    xl.save(path, {"a.w": x, "b.w": x, "ids": np.arange(6).reshape(2, 3)}, {"k": "v"})
    reports = []
    checkpoint.convert(
        path,
        path,
        element_type="f8e4m3fn",
        saturate=True,
        transpose=["a.*", "a.w", "ids"],
        progress=lambda *report: reports.append(report),
    )
    result, expected = xl.load(path), x.clip(-448, 448).astype(dtype_of("f8e4m3fn"))
    assert_same(result["a.w"], expected.T)
    assert_same(result["b.w"], expected)
    assert_same(result["ids"], np.arange(6).reshape(2, 3).T)
    assert result.metadata == {"k": "v"}
    assert reports == sorted(reports)
    assert reports[-1] == (2 * x.size + 48,) * 2


def test_an_interrupted_conversion_in_place_loses_nothing(path):
    xl.save(path, {"w": np.ones((3000, 2000), np.float32)})
    before = path.read_bytes()

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.convert(path, path, element_type="bf16", progress=interrupt)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]
