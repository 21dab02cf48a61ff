"""Folders as people have them: which files are read, and what becomes of the others."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import assert_holds, contents, numbered, read_config, write
from support import assert_same
from torch_files import save_torch

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

W, HALF = numbered(4), numbered(4).astype(np.float16)
INDEX = "model.safetensors.index.json"


def make(files, folder="in"):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            path.write_text(json.dumps(content))
        else:
            (write if name.endswith(".safetensors") else save_torch)(path, content)


def index(**files):
    return {"weight_map": files}


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize(
    ("right", "wrong", "others"),
    [
        (
            "model.safetensors",
            "model-1-of-1.safetensors",
            {INDEX: index(w="model-1-of-1.safetensors")},
        ),
        ("model.safetensors", "pytorch_model.bin", {INDEX: index(w="gone.safetensors")}),
        ("a.safetensors", "pytorch_model.bin", {INDEX: index(w="a.safetensors")}),
        ("pytorch_model.bin", "model.fp16.safetensors", {"training_args.bin": {"w": W}}),
        ("unet.safetensors", "unet.fp16.safetensors", {}),
        (
            "unet.safetensors",
            "unet.bin",
            {"unet.safetensors.index.json": index(w="unet-1.safetensors")},
        ),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors", {}),
        ("adapter_model.bin", "value_head.safetensors", {"optimizer.pt": {"w": W}}),
        ("adapter_model.safetensors", "value_head.safetensors", {}),
        (
            "pytorch_model.bin",
            "model.fp16-1-of-1.safetensors",
            {"model.safetensors.index.fp16.json": index(w="model.fp16-1-of-1.safetensors")},
        ),
        ("weights.pt", "optimizer.pt", {"model.safetensors.index.fp16.json": index(w="gone")}),
        ("weights.safetensors", "other.pt", {".metadata": {"w": W}, "_METADATA": {"w": W}}),
        (
            "b.safetensors",
            "model.safetensors",
            {"config.json": {"transformers_weights": "b.safetensors"}},
        ),
    ],
)
def test_the_loader_s_choice_is_read(right, wrong, others):
    make({right: {"w": W}, wrong: {"w": -W}} | others)
    assert_same(xl.load("in")["w"], W)


def test_a_folder_of_bin_shards_becomes_safetensors():
    shards = {f"pytorch_model-0000{n}-of-00002.bin": {f"w{n}": W + n} for n in (1, 2)}
    listed = index(**{name: file for file, tensors in shards.items() for name in tensors})
    listed |= {"metadata": {"total_size": 1, "total_parameters": 16}, "note": "kept"}
    make(shards | {"pytorch_model.bin.index.json": listed, "config.json": {"dtype": "float32"}})
    checkpoint.convert("in", "out", element_type="f16")
    files = {f"w{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    assert sorted(os.listdir("out")) == ["config.json", *files.values(), INDEX]
    metadata = {"total_size": 32, "total_parameters": 16}
    assert json.loads(Path("out", INDEX).read_text()) == index(**files) | {
        "metadata": metadata,
        "note": "kept",
    }
    assert_holds(Path("out", files["w2"]), {"w2": HALF + 2})
    assert xl.load("out").metadata == {"format": "pt"}
    checkpoint.convert("in", "fewer", only="w1")
    assert json.loads(Path("fewer", INDEX).read_text())["metadata"] == {"total_size": 32}


def test_a_variant_on_its_own_keeps_its_names():
    files = {"model.fp16-00001-of-00001.safetensors": {"w": HALF}}
    make(files | {"model.safetensors.index.fp16.json": index(w=next(iter(files)))})
    checkpoint.convert("in", "out")
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    make({"model.fp16.safetensors": {"w": HALF}}, "one")
    checkpoint.convert("one", "cut", max_size="1GB")
    assert sorted(os.listdir("cut")) == sorted(os.listdir("in"))


@pytest.mark.parametrize(
    "command",
    [
        lambda: xl.load("in"),
        lambda: checkpoint.inspect("in"),
        lambda: checkpoint.convert("in", "out"),
        lambda: checkpoint.convert("in", "out.safetensors"),
        lambda: checkpoint.split("in", "out", ways=2, rules="w=0"),
    ],
)
@pytest.mark.parametrize(
    "forgotten",
    ["model-mtp.safetensors", "model-2-of-2.safetensors", "model.vision.safetensors", "ema.npy"],
)
def test_a_shard_that_the_index_forgot_is_named(command, forgotten):
    first = "model-1-of-2.safetensors"
    make({first: {"w": W}, forgotten: {"mtp": -W}, INDEX: index(w=first)})
    with pytest.warns(RuntimeWarning, match=forgotten):
        command()


def test_other_weights_come_along_however_like_the_model_s_they_are():
    model = {"a.weight": W, "b.weight": -W, "c.weight": 2 * W}
    others = {"best/model.safetensors": model | {"c.weight": W}, "best/config.json": {}}
    make({"model.safetensors": model, "config.json": {}} | others)
    with pytest.warns(RuntimeWarning, match="'best/model.safetensors' came along unchanged"):
        checkpoint.convert("in", "out")
    assert contents("out/best") == contents("in/best")
    assert contents("out").keys() == contents("in").keys()


def test_an_index_tells_the_weights_from_other_safetensors_beside_them():
    make({"model.safetensors": {"w": W}, "earlier.safetensors": {"w": -W}})
    with pytest.warns(RuntimeWarning, match="came along unchanged"):
        checkpoint.convert("in", "out")
    assert json.loads(Path("out", INDEX).read_text())["weight_map"] == {"w": "model.safetensors"}


def test_the_routes_of_a_sentence_transformer_are_components_in_one_file_each():
    make({"modules.json": [{"path": "0_Transformer"}, {"path": "1_Router"}]})
    make({"1_Router/router_config.json": {"types": {"query": "Dense"}}})
    make({f"{path}/model.safetensors": {"w": W} for path in ("0_Transformer", "1_Router/query")})
    checkpoint.convert("in", "out", element_type="f16", max_size="1GB")
    assert contents("out").keys() == contents("in").keys()
    assert_holds("out/1_Router/query/model.safetensors", {"w": HALF})


def test_a_modules_json_may_be_something_else():
    make({"model.safetensors": {"w": W}})
    Path("in/modules.json").write_text("{")
    assert list(xl.load("in")) == ["w"]


def test_the_modules_of_a_sentence_transformer_follow_its_type():
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense")]
    make(
        {"modules.json": modules, "1_Pooling/config.json": {}, "config.json": {"dtype": "float32"}}
    )
    make(
        {"model.safetensors": {"a.weight": W, "b": W}, "2_Dense/pytorch_model.bin": {"l.weight": W}}
    )
    steps = checkpoint.convert("in", "out", element_type="f16", only="a.*", rename={"*": "x.*"})
    assert (steps[-1].name, steps[-1].action) == ("2_Dense/l.weight", "cast to f16")
    assert_holds("out/model.safetensors", {"x.a.weight": HALF})
    assert_holds("out/2_Dense/model.safetensors", {"l.weight": HALF})
    assert os.listdir("out/2_Dense") == ["model.safetensors"]

    checkpoint.convert("in", "fp8", quantize="fp8")
    checkpoint.split("in", "ranks", ways=2, rules="b=0")
    checkpoint.merge("ranks", "merged")
    for folder in "fp8", "merged":
        assert_holds(f"{folder}/2_Dense/model.safetensors", {"l.weight": W})
    with pytest.warns(RuntimeWarning, match="skipped '2_Dense/'"):
        assert list(xl.load("in")) == ["a.weight", "b"]
    write("merged/2_Dense/model.safetensors", {"l.weight": -W})
    assert [found.name for found in checkpoint.diff("in", "merged")] == ["2_Dense/l.weight"]


@pytest.fixture
def pipeline(in_empty_folder):
    parts = {name: ["library", "Class"] for name in ("unet", "text_encoder", "scheduler")}
    make({"model_index.json": parts | {"_class_name": "Pipeline"}, "scheduler/config.json": {}})
    make({"unet/diffusion_pytorch_model.safetensors": {"w": W, "b": W}, "unet/config.json": {}})
    make(
        {
            "text_encoder/pytorch_model.bin": {"w": -W},
            "text_encoder/config.json": {"dtype": "float32"},
        }
    )


@pytest.mark.usefixtures("pipeline")
def test_a_pipeline_is_its_components():
    assert list(xl.load("in")) == ["text_encoder/w", "unet/b", "unet/w"]
    checkpoint.convert("in", "in/out", element_type="f16", exclude="*/b", transpose="unet/w")
    assert_holds("in/out/unet/diffusion_pytorch_model.safetensors", {"w": HALF.T})
    assert_holds("in/out/text_encoder/model.safetensors", {"w": -HALF})
    assert read_config("in/out/text_encoder") == {"dtype": "float16"}
    assert [found.name for found in checkpoint.diff("in", "in/out")] == list(xl.load("in"))

    names = contents("in/out").keys()
    checkpoint.convert("in", "in/out", overwrite=True)  # which does not copy itself along
    os.rename("in/out", "again")
    assert contents("again").keys() == names
    checkpoint.convert("again", "one.safetensors")
    assert checkpoint.diff("in", "one.safetensors") == []


@pytest.mark.usefixtures("pipeline")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        (lambda: checkpoint.convert("in", "out", quantize="fp8"), "such as 'text_encoder'"),
        (lambda: checkpoint.split("in", "out", ways=2), "such as 'text_encoder'"),
        (
            lambda: checkpoint.convert("in", "out", rename={"unet/*": "*"}),
            "must start with 'unet/'",
        ),
    ],
)
def test_what_a_pipeline_cannot_do(command, message):
    with pytest.raises(xl.Error, match=message):
        command()
    assert os.listdir() == ["in"]


def test_another_tool_s_torch_ranks_are_merged_by_rules():
    make({f"consolidated.0{rank}.pth": {"w": part} for rank, part in enumerate(np.split(W, 2))})
    with pytest.raises(xl.Error, match="`merge --axis` joins them"):
        xl.load("in")
    checkpoint.merge("in", "out", rules="w=0", ways=2)
    assert_holds("out/model.safetensors", {"w": W})
