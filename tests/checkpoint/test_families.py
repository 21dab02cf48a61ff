"""What is known of families, against the models that transformers builds and loads."""

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.schemes import PRESETS

from model_files import read, read_config, write_model
from tiny_models import (
    QUIET,
    config_of,
    loaded,
    logits,
    randomised,
    saved,
    torch,
    transformers,
    typical_error,
)

pytestmark = [pytest.mark.usefixtures("in_empty_folder"), *QUIET]


def quantized(folder):
    names = xl.load(folder)
    return {name.rpartition(".")[0] for name in names if ".weight_scale" in name}


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "mxfp4"])
@pytest.mark.slow
def test_transformers_decodes_a_preset_as_we_do(preset):
    original = saved("model", "qwen2", num_key_value_heads=4, tie_word_embeddings=True)
    checkpoint.convert("model", "small", quantize=preset)
    checkpoint.convert("small", "plain", dequantize=True)
    theirs = loaded("small")
    assert typical_error(logits(theirs), logits(original)) < 0.3
    for name, ours in loaded("plain").state_dict().items():
        torch.testing.assert_close(theirs.state_dict()[name], ours, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("family", "count"),
    [("gpt_neox", 8), ("biogpt", 12), ("mixtral", 32), ("deepseek_v3", 28), ("llama4_text", 38)],
)
@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.slow
def test_a_family_loads_whole(family, count, is_stacked):
    original = saved("model", family, **{"intermediate_size_mlp": 256} if "4" in family else {})
    original.save_pretrained("model", save_original_format=not is_stacked)
    checkpoint.convert("model", "small", quantize="w8a16")
    assert len(quantized("small")) == count
    assert typical_error(logits(loaded("small")), logits(original)) < 0.05


def test_what_is_kept_is_listed_by_its_loaded_name():
    vision = transformers.CLIPVisionConfig(
        hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    config = transformers.LlavaConfig(text_config=config_of("llama"), vision_config=vision)
    kind = transformers.LlavaForConditionalGeneration
    (original := randomised(kind(config), torch.bfloat16)).save_pretrained("model")
    checkpoint.convert("model", "small", quantize="w8a16", keep="*.1.mlp.down_proj.*")
    assert len(quantized("small")) == 13
    assert all("language_model" in name for name in quantized("small"))
    assert typical_error(logits(loaded("small", kind)), logits(original)) < 0.05


def test_experts_are_kept_all_or_none():
    original = saved("model", "mixtral")
    with pytest.raises(xl.Error, match="must spare all of them or none"):
        checkpoint.convert("model", "small", quantize="w8a16", keep="*.experts.1.*")
    checkpoint.convert("model", "small", quantize="fp8", block=(64, 64), keep="*.0.*.experts.*")
    assert typical_error(logits(loaded("small")), logits(original)) < 0.15


@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_modules_that_are_not_plain_are_refused(family):
    saved("model", family)
    with pytest.raises(xl.Error, match=r"nothing to quantise.* not (plain )?nn.Linear"):
        checkpoint.convert("model", "small", quantize="fp8")


def test_gpt_osss_experts():
    saved("model", "gpt_oss")
    with pytest.warns(RuntimeWarning, match="stacked experts.*--quantize mxfp4"):
        checkpoint.convert("model", "other", quantize="w8a16")
    checkpoint.convert("model", "small", quantize="mxfp4")
    checkpoint.convert("small", "plain", dequantize=True)
    theirs = loaded("small", quantization_config=transformers.Mxfp4Config(dequantize=True))
    torch.testing.assert_close(theirs.state_dict(), loaded("plain").state_dict(), rtol=0, atol=0)
    errors = checkpoint.diff("model", "small", summary=True).summary.errors
    assert [0.1 < error < 0.13 for error in errors.values() if error] == [True] * 4
    checkpoint.split("small", "ranks", ways=2, auto=True)
    assert checkpoint.diff("small", "ranks") == []


X = np.ones((128, 128), np.float32)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({}, "no config.json"),
        ({"model_type": "new"}, "'new' is not known"),
        ({"model_type": "opt"}, "do not fit"),
        ({"architectures": ["Mine"]}, "has no model_type"),
    ],
)
def test_names_decide_only_without_a_config_or_on_request(config, reason):
    others = ["visual.blocks.0.proj", "h.0.in_proj_a", "h.0.eh_proj", "h.0.mlp.gate", "wte"]
    write_model("model", {f"{name}.weight": X for name in ["h.0.mixer", *others]}, **config)
    if config:
        with pytest.raises(xl.Error, match=f"{reason}.*--by-names"):
            checkpoint.convert("model", "small", quantize="fp8")
        checkpoint.convert("model", "small", quantize="fp8", by_names=True)
    else:
        with pytest.warns(RuntimeWarning, match=f"{reason}.* by their names alone"):
            checkpoint.convert("model", "small", quantize="fp8")
    assert quantized("small") == {"h.0.mixer"}
    listed = read_config("small")["quantization_config"]["modules_to_not_convert"]
    assert listed == sorted([*others, "lm_head"])


def test_a_model_that_is_all_vision_has_no_tower():
    name = "vision_model.encoder.layers.0.mlp.fc1"
    write_model("model", {f"{name}.weight": X}, model_type="siglip_vision_model")
    checkpoint.convert("model", "small", quantize="fp8")
    assert quantized("small") == {name}


def test_a_module_that_the_family_lacks_stays_whole():
    names = [f"model.layers.0.mlp.{name}.weight" for name in ("down_proj", "novel")]
    write_model("model", dict.fromkeys(names, X), model_type="llama")
    with pytest.warns(RuntimeWarning, match="not quantised: .*novel"):
        checkpoint.convert("model", "small", quantize="fp8")
    assert read("small/model.safetensors")[names[1]].dtype == np.float32


@pytest.mark.parametrize("key", ["llm_config", "language_config"])
def test_heads_are_found_in_any_nested_config(key):
    tower = {"d_model": 96, "n_heads": 6, "n_kv_heads": 3}
    write_model("model", {"a.k_proj.weight": np.ones((48, 96))}, thinker_config={key: tower})
    checkpoint.split("model", "ranks", ways=2, rules="*=0")
    assert len(read("ranks/rank-00000-of-00002.safetensors")["a.k_proj.weight"]) == 32
