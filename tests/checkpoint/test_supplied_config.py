"""A config and a tokenizer from another folder."""

from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import contents, read_config, write, write_model

pytestmark = pytest.mark.usefixtures("in_empty_folder")
NAME, X = "model.layers.0.mlp.up_proj.weight", np.ones((8, 8), np.float32)


@pytest.fixture(autouse=True)
def base(in_empty_folder):
    write_model("base", {NAME: X}, model_type="llama", quantization_config={"quant_method": "gptq"})
    for name in "tokenizer.json", "quantize_config.json", "pytorch_model.bin.index.json":
        Path("base", name).write_text("{}")
    write("step.safetensors", {f"state.{NAME}": X, "optimizer.step": np.int64(3)})


def test_it_brings_its_files_but_nothing_about_its_own_weights():
    options = {
        "only": "state.*",
        "rename": {"state.*": "*"},
        "config": "base/config.json",
        "by_names": True,
    }
    checkpoint.convert("step.safetensors", "out", **options)
    assert sorted(contents("out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert read_config("out") == {"model_type": "llama"}
    checkpoint.convert("step.safetensors", "small", quantize="fp8_dynamic", **options)
    assert list(xl.load("small")) == [NAME, f"{NAME}_scale"]


def test_the_folder_must_have_a_config():
    with pytest.raises(xl.Error, match=r"a folder that has a config.json"):
        checkpoint.convert("step.safetensors", "out", config=".")
