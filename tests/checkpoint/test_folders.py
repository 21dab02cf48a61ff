"""Model folders in and out, and choosing and renaming tensors."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import assert_holds, contents, numbered, read, read_config, write, write_model
from support import assert_same

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

INDEX, OUT = "model.safetensors.index.json", "out.safetensors"
TENSORS = {f"model.layers.{layer}.w": numbered(10) + layer for layer in (1, 2, 10)}
TENSORS["head"] = numbered(40)


@pytest.fixture(autouse=True)
def model(in_empty_folder):
    write_model("model", TENSORS, torch_dtype="float32", text_config={"dtype": "float32"})


def test_output_is_cut_by_size_and_stays_cut():
    checkpoint.convert("model", "cut", max_size="0.16kB")
    index = json.loads(Path("cut", INDEX).read_text())
    numbers = {"head": 1, "model.layers.1.w": 2, "model.layers.2.w": 2, "model.layers.10.w": 3}
    files = {name: f"model-0000{number}-of-00003.safetensors" for name, number in numbers.items()}
    assert index == {"metadata": {"total_size": 560}, "weight_map": files}
    for name, file in files.items():
        assert_same(read(Path("cut", file))[name], TENSORS[name])
    assert xl.load("cut").metadata == {"format": "pt"}

    checkpoint.convert("cut", "again")
    assert contents("again") == contents("cut")
    checkpoint.convert("cut", OUT)
    assert_holds(OUT, TENSORS)


def test_weights_keep_the_name_that_their_library_looks_for():
    os.rename("model/model.safetensors", "model/unet.fp16.safetensors")
    checkpoint.convert("model", "whole")
    checkpoint.convert("model", "cut", max_size="1MiB")
    checkpoint.convert("cut", "again")
    assert contents("whole").keys() == contents("model").keys()
    names = "unet.fp16-00001-of-00001.safetensors", "unet.fp16.safetensors.index.json"
    assert sorted(contents("again")) == ["config.json", *names]


@pytest.mark.filterwarnings("ignore:.*peft reads an adapter only from one file")
@pytest.mark.parametrize("max_size", [None, 200])
def test_an_adapter_keeps_its_name_through_splits(max_size):
    os.rename("model/model.safetensors", "model/adapter_model.safetensors")
    Path("model/adapter_model.bin").write_text("stale")
    with pytest.warns(RuntimeWarning, match="left out 'adapter_model.bin'"):
        checkpoint.convert("model", "source", max_size=max_size)
    checkpoint.split("source", "two", ways=2, rules="head=0")
    checkpoint.split("two", "four", ways=4)
    checkpoint.merge("four", "merged")
    checkpoint.convert("four", "converted", max_size=max_size)
    assert sorted(contents("merged")) == ["adapter_model.safetensors", "config.json"]
    assert sorted(contents("source")) == sorted(contents("merged"))
    assert contents("converted") == contents("source")


@pytest.mark.filterwarnings("ignore:.*(came along|skipped)")
def test_an_adapter_beside_its_model_comes_along():
    for name in "adapter_model.safetensors", "adapter_model.bin":
        write(Path("model", name), {"lora": numbered(1)})
    checkpoint.split("model", "ranks", ways=2, rules="head=0")
    checkpoint.merge("ranks", "out")
    assert contents("out").keys() == {*contents("model"), INDEX}


@pytest.mark.filterwarnings("ignore:.*(came along|skipped)")
def test_merged_weights_can_be_told_from_other_tensors():
    os.rename("model/model.safetensors", "model/unet.safetensors")
    checkpoint.convert("model", "cut", max_size=200)
    write("cut/extra.safetensors", {"extra": numbered(1)})
    checkpoint.split("cut", "ranks", ways=2, rules="head=0")
    checkpoint.merge("ranks", "out")
    assert checkpoint.diff("model", "out") == []


@pytest.mark.parametrize("stem", ["../out", "..\\out", "a/b", "C:out", "a\0b", "", ".", ".a", 1])
def test_a_record_cannot_name_another_place(stem):
    record = {"version": 1, "rank": 0, "ways": 1, "source": "", "stem": stem, "tensors": {}}
    write("ranks/rank.safetensors", TENSORS, {"xlarray.split": json.dumps(record)})
    with pytest.raises(xl.Error, match="only a visible file in its own folder"):
        checkpoint.merge("ranks", "merged")
    assert sorted(os.listdir()) == ["model", "ranks"]


@pytest.mark.skipif(os.name == "nt", reason="no file has such a name there")
def test_a_name_that_readers_would_refuse_is_not_recorded():
    os.rename("model/model.safetensors", "model/a:b.safetensors")
    checkpoint.split("model", "ranks", ways=2, rules="head=0")
    checkpoint.merge("ranks", "out")
    assert_holds("out/model.safetensors", TENSORS)


def test_other_files_come_along_but_stale_weights_do_not():
    wanted = ["vocab.txt", ".gitattributes", "2_Dense/model.safetensors", "model_head.safetensors"]
    stale = """pytorch_model.bin onnx/model.onnx_data .git/HEAD .env model.fp16.safetensors
        model.safetensors.index.fp16.json model-00001-of-00002.safetensors"""
    for name in wanted + stale.split():
        write(Path("model", name), {name: numbered(1)})
    for name in "config.json", "model.safetensors":  # as in Hugging Face's cache
        Path("model", name).rename(name)
        Path("model", name).symlink_to(f"../{name}")
    with pytest.warns(RuntimeWarning) as caught:
        checkpoint.split("model", "ranks", ways=2, rules="head=0")
    left_out, copied = (re.findall(r"'([^' ]+)'", str(warning.message)) for warning in caught)
    assert sorted(left_out) == sorted(n for n in stale.split() if n[0] != "." and "index" not in n)
    assert copied == wanted[2:]
    with pytest.warns(RuntimeWarning, match="came along unchanged"):
        checkpoint.merge("ranks", "out")
    found, original = contents("out"), contents("model")
    assert found == {name: original[name] for name in [*wanted, "config.json"]} | {
        name: found[name] for name in ("model.safetensors", INDEX)
    }
    assert not Path("out/config.json").is_symlink()
    assert_holds("out/model.safetensors", TENSORS)


def test_the_config_names_the_new_type():
    checkpoint.convert("model", "out", element_type="f16")
    assert read_config("out") == {"torch_dtype": "float16", "text_config": {"dtype": "float16"}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding):
    checkpoint.convert("model", "cut", max_size=200)
    for path in Path("cut").glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    checkpoint.convert("cut", "out", element_type="f16")
    assert (list(xl.load("out")), read_config("out")["torch_dtype"]) == (sorted(TENSORS), "float16")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"head": "../out.safetensors"}, "none outside it"),
        ({"head": "/out.safetensors"}, "none outside it"),
        ({"head": "..\\out.safetensors"}, "none outside it"),
        ({"head": "C:out.safetensors"}, "none outside it"),
        ({"head": ".."}, "none outside it"),
        ({"head": "a\0b"}, "none outside it"),
        ({"head": "gone.safetensors"}, "gone.safetensors: No such file"),
        ({"tail": "part.safetensors"}, "'tail' should be in part.safetensors"),
        ({"head": 1}, "must map tensors to files"),
        (None, "must map tensors to files"),
    ],
)
def test_an_index_that_is_wrong(files, message):
    write(OUT, TENSORS)
    os.rename("model/model.safetensors", "model/part.safetensors")
    Path("model", INDEX).write_text(json.dumps({"weight_map": files}))
    with pytest.raises(xl.Error, match=message):
        xl.load("model")


def test_what_an_index_forgot_is_kept():
    os.rename("model/model.safetensors", "model/part.safetensors")
    Path("model", INDEX).write_text(json.dumps({"weight_map": {"head": "part.safetensors"}}))
    assert list(xl.load("model")) == sorted(TENSORS)


WRITERS = {
    "convert": lambda target, **options: checkpoint.convert("model", target, **options),
    "merge": lambda target, **options: checkpoint.merge("model", target, **options),
    "split": lambda target, **options: checkpoint.split("model", target, ways=1, **options),
}


@pytest.mark.parametrize("write_to", WRITERS.values(), ids=WRITERS)
def test_a_folder_appears_whole_or_not_at_all(write_to):
    def interrupt(done, total):
        assert not Path("out").exists()
        if done == total:
            raise KeyboardInterrupt

    before = contents("model")
    with pytest.raises(KeyboardInterrupt):
        write_to("out", progress=interrupt)
    for target, message in ("model", "holds what is read"), ("a/b", "No such file"):
        with pytest.raises(xl.Error, match=message):
            write_to(target)
    assert (os.listdir(), contents("model")) == (["model"], before)
    os.mkdir("out")
    write_to("out")
    assert checkpoint.diff("model", "out") == []


@pytest.mark.parametrize("write_to", WRITERS.values(), ids=WRITERS)
def test_choosing_and_renaming(write_to):
    options = {"only": "model.*", "exclude": "*.2.*", "rename": {"model.layers.*.*": "h.*/*"}}
    steps = write_to("out", dry_run=True, **options)
    assert os.listdir() == ["model"]
    actions = [step.action.rpartition(", ")[2] for step in steps]
    assert actions == ["leave out", "rename to h.1/w", "rename to h.10/w", "leave out"]
    assert write_to("out", **options) == steps
    (path,) = Path("out").glob("*.safetensors")
    assert_holds(path, {f"h.{n}/w": TENSORS[f"model.layers.{n}.w"] for n in (1, 10)})


@pytest.mark.parametrize(
    ("rename", "name"),
    [
        ({"*": "x.*"}, "x.a.b*.c"),
        ({"*.*": "*-*"}, "a-b*.c"),
        ({"?.b[*].*": "*"}, "c"),
        ({"*.c": "first", "a*": "second"}, "first"),
        ({"a*": r"\1*"}, r"\1.b*.c"),
    ],
)
def test_stars_carry_over(rename, name):
    write("in", {"a.b*.c": np.int8(1)})
    checkpoint.convert("in", "out", rename=rename)
    assert list(read("out")) == [name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "layers.*"}, "must match a whole name, such as 'head'"),
        ({"exclude": "*"}, "every tensor is left out"),
        ({"only": [1]}, "a glob must be text"),
        ({"rename": {"*.w": "head"}}, "would both give a tensor 'head'"),
        ({"rename": {"head": "*"}}, "more stars"),
        ({"rename": {"head": "__metadata__"}, "dry_run": True}, "cannot be named"),
        ({"max_size": "big"}, "a size looks like"),
        ({"max_size": 0}, "largest size"),
        ({"max_size": "1GB"}, "needs the name of a folder"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(xl.Error, match=message):
        checkpoint.convert("model", OUT, **options)
    assert os.listdir() == ["model"]


@pytest.mark.parametrize("name", ["out.npz", "out.pt"])
def test_the_name_of_another_format_does_not_become_a_folder(name):
    with pytest.raises(xl.Error, match=r"it writes \.safetensors, \.npy, \.pb and \.gguf"):
        checkpoint.convert("model", name)
    assert os.listdir() == ["model"]
