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
    options = {"only": "state.*", "rename": {"state.*": "*"}, "config": "base"}
    checkpoint.convert("step.safetensors", "out", **options)
    assert sorted(contents("out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert read_config("out") == {"model_type": "llama"}
    checkpoint.convert("step.safetensors", "small", quantize="fp8_dynamic", **options)
    assert list(xl.load("small")) == [NAME, f"{NAME}_scale"]


def test_names_that_do_not_fit_get_a_warning():
    with pytest.warns(RuntimeWarning, match="do not fit .*'state.model.* is 'model.layers.0'"):
        checkpoint.convert("step.safetensors", "out", config="base/config.json")
    with pytest.warns(RuntimeWarning, match="do not fit the family 'llama'"):
        checkpoint.convert("step.safetensors", "other", config="base", rename={"state.*": "w"})


def test_the_folder_must_have_a_config():
    with pytest.raises(xl.Error, match=r"a folder that has a config.json"):
        checkpoint.convert("step.safetensors", "out", config=".")


@pytest.mark.filterwarnings("ignore:the config ties")
@pytest.mark.parametrize("is_tied", [True, False])
def test_it_does_not_tie_a_head_that_has_values_of_its_own(is_tied):
    write_model("tied", {NAME: X}, model_type="llama", tie_word_embeddings=True)
    head = X if is_tied else 2 * X
    write("own.safetensors", {NAME: X, "model.embed_tokens.weight": X, "lm_head.weight": head})
    checkpoint.convert("own.safetensors", "out/", config="tied")
    assert read_config("out")["tie_word_embeddings"] is is_tied
