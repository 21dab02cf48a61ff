"""From a GGUF to a model's folder, also where another converter has made the GGUF."""

import json
import os
import stat
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.formats import open_origin
from xlarray.checkpoint.properties import Property
from xlarray.checkpoint.steps.translating import as_model

import llama_cpp
from gguf_models import CONFIGS, TOKENS, config_of, write_family, write_json

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")


def made(name, config=None, **options):
    write_family(name, config=config)
    checkpoint.convert("model", "model.gguf", **options)
    fields, tensors = llama_cpp.read("model.gguf")
    return fields, {key: np.array(one.data) for key, one in tensors.items()}


def write_other(fields, tensors):
    """Write a GGUF through the gguf package, without the keys whose value is None."""

    def prepare(writer):
        for key, value in fields.items():
            if value is not None and key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return llama_cpp.write("other.gguf", tensors, fields["general.architecture"], prepare)


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def test_blocks_are_decoded_and_the_plan_says_so():
    made("llama", quantize="q8_0")
    actions = {step.name: step.action for step in checkpoint.convert("model.gguf", "back/")}
    name = "model.layers.0.mlp.up_proj.weight"
    assert actions["blk.0.ffn_up.weight"] == f"dequantise, write as {name}, cast to bf16"
    assert config_in("back")["dtype"] == "bfloat16"
    checkpoint.convert(
        "model.gguf", "exact/", element_type="f32", dequantize=True, max_size="300kB"
    )
    stored = llama_cpp.read("model.gguf")[1]["blk.0.ffn_up.weight"]
    assert np.array_equal(xl.load("exact")[name], gguf.dequantize(stored.data, stored.tensor_type))
    checkpoint.convert("model.gguf", "fp8/", quantize="fp8_dynamic")
    assert checkpoint.diff("fp8", "model.gguf", summary=True).summary.relative_error < 0.04


def test_a_norm_that_the_models_type_cannot_hold_stays_in_f32():
    fields, tensors = made("llama", element_type="f16")
    tensors["output_norm.weight"] += np.float32(1e-5)
    checkpoint.convert(write_other(fields, tensors), "back/")
    types = {name: str(one.dtype) for name, one in xl.open("back").items()}
    assert (types["model.norm.weight"], types["model.layers.0.input_layernorm.weight"]) == (
        "float32",
        "float16",
    )


def test_files_beside_the_gguf_do_not_count_and_a_private_one_stays_private():
    made("qwen3_moe", metadata={"tokenizer.chat_template": "a\nb"})
    checkpoint.convert("model.gguf", "expected/")
    write_json(
        ".", config={"model_type": "gpt2"}, tokenizer_config={}, generation_config={"top_k": 1}
    )
    os.chmod("model.gguf", 0o600)
    checkpoint.convert("model.gguf", "back/")
    for path in Path("back").iterdir():
        assert path.read_bytes() == Path("expected", path.name).read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert Path("back/chat_template.jinja").read_text() == "a\nb"
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in xl.open("back")


@pytest.mark.parametrize(("width", "factor"), [(64, 32.0), (128, 8.0)])
def test_llama_3s_own_parameters_come_back_from_its_table(width, factor):
    rope = CONFIGS["llama 3"]["rope_scaling"] | {
        "factor": factor,
        "original_max_position_embeddings": 8192,
    }
    sizes = {
        "head_dim": width,
        "num_attention_heads": 128 // width,
        "num_key_value_heads": 64 // width or 1,
    }
    config = config_of("llama 3") | sizes | {"rope_scaling": rope, "rope_theta": 500_000.0}
    weights = write_family("llama 3")
    for key in [key for key in weights if key.endswith(("k_proj.weight", "v_proj.weight"))]:
        weights[key] = np.resize(weights[key], (width * sizes["num_key_value_heads"], 128))
    write_family("llama 3", config=config, weights=weights)
    checkpoint.convert("model", "model.gguf")
    checkpoint.convert("model.gguf", "back/")
    assert config_in("back")["rope_scaling"] == rope | {"rope_theta": 500_000.0}


def test_other_converters_forms_give_the_same_model():
    fields, tensors = made("glm4_moe", element_type="f32")
    checkpoint.convert("model.gguf", "expected/")
    fields |= {
        "glm4moe.block_count": 3,
        "glm4moe.nextn_predict_layers": 1,
        "glm4moe.vocab_size": None,
    }
    fields |= {"glm4moe.attention.head_count_kv": [2, 2, 2], "glm4moe.attention.value_length": None}
    tensors["blk.2.nextn.enorm.weight"] = np.ones(128, np.float32)
    with pytest.warns(RuntimeWarning, match="predict further tokens"):
        checkpoint.convert(write_other(fields, tensors), "back/")
    assert checkpoint.diff("back", "expected") == []
    assert config_in("back") == config_in("expected")


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gemma4_text with experts"])
def test_gate_and_up_may_be_one_tensor_or_two(name):
    fields, tensors = made(name, element_type="f32")
    checkpoint.convert("model.gguf", "expected/")
    for layer in range(config_of(name)["num_hidden_layers"]):
        whole, *parts = (f"blk.{layer}.ffn_{one}_exps.weight" for one in ("gate_up", "gate", "up"))
        if whole in tensors:
            tensors.update(
                zip(
                    parts,
                    map(np.ascontiguousarray, np.split(tensors.pop(whole), 2, 1)),
                    strict=True,
                )
            )
        else:
            tensors[whole] = np.concatenate([tensors.pop(part) for part in parts], 1)
    checkpoint.convert(write_other(fields, tensors), "back/")
    assert checkpoint.diff("back", "expected") == checkpoint.diff("back", "other.gguf") == []


REFUSALS = {
    "architectures .* got 'rwkv6'": ({"general.architecture": "rwkv6"}, {}),
    "no place for 'blk.0.ffn_gate_inp.weight'": (
        {},
        {"blk.0.ffn_gate_inp.weight": np.ones((2, 128), np.float32)},
    ),
    "needs 'blk.2.attn_k.bias'": ({"llama.block_count": 3}, {}),
    r"'blk.0.attn_k.weight' is f32\[64,128\], .* need floats of \[32, 128\]": (
        {"llama.attention.head_count_kv": 1},
        {},
    ),
    "llama.rope.dimension_count is 16": ({"llama.rope.dimension_count": 16}, {}),
    "rope_freqs.weight is": ({}, {"rope_freqs.weight": np.arange(16, 0, -1, dtype=np.float32)}),
    "attention_factor": ({"llama.rope.scaling.attn_factor": 2.0}, {}),
    "no such setting": ({"llama.attention.temperature_scale": 0.1}, {}),
    "is_causal": ({"llama.attention.causal": False}, {}),
    "cuts words by 'default'": ({"tokenizer.ggml.pre": None}, {}),
    "kind 'rwkv'": ({"tokenizer.ggml.model": "rwkv"}, {}),
    f"a list of {TOKENS} str values": ({"tokenizer.ggml.tokens": ["a"]}, {}),
    "no pooling of the type 4": ({"llama.pooling_type": 4}, {}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_transformers_would_run_differently_is_refused(cause):
    fields, tensors = made("llama", element_type="f32")
    other = write_other(fields | REFUSALS[cause][0], tensors | REFUSALS[cause][1])
    with pytest.raises(xl.Error, match=cause):
        checkpoint.convert(other, "back/")
    assert not Path("back").exists()
    checkpoint.convert(other, "raw.safetensors")
    checkpoint.convert(other, "raw/", by_names=True)
    assert checkpoint.diff("raw", other) == checkpoint.diff("raw.safetensors", other) == []


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("deepseek_v3", {"deepseek2.expert_gating_func": None}, "softmax"),
        ("deepseek_v3", {"deepseek2.attention.key_length_mla": None}, "older form"),
        ("gpt_oss", {"gpt-oss.rope.freq_base_swa": 50.0}, "freq_base_swa"),
        ("qwen3_vl_text", {"qwen3vl.rope.dimension_sections": [8, 4, 4, 0]}, "unrotated"),
    ],
)
def test_a_key_that_only_llama_cpp_would_obey_is_refused(name, changes, cause):
    fields, tensors = made(name, element_type="f32")
    with pytest.raises(xl.Error, match=cause):
        checkpoint.convert(write_other(fields | changes, tensors), "back/")


@pytest.mark.parametrize(
    ("name", "key"), [("llama 3", "rope_freqs.weight"), ("qwen3_5_text", "blk.0.ssm_a")]
)
def test_diff_allows_for_the_rounding_of_what_a_converter_computes(name, key):
    fields, tensors = made(name, element_type="f32")
    checkpoint.convert("model", "wide/", element_type="f32")
    for factor, expected in (1 + 2**-23, []), (1.001, [key]):
        other = write_other(fields, tensors | {key: tensors[key] * np.float32(factor)})
        assert [each.name for each in checkpoint.diff("wide", other)] == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", ["llama 3", "gemma4_text", "deepseek_v3", "qwen3_5_text", "phi3", "bert"]
)
def test_any_value_of_a_property_is_translated_or_refused(name):
    made(name, element_type="f32")
    origin, refused = open_origin("model.gguf"), 0
    for key in origin.properties:
        for value in 0, 3, 2**31, 1.5, "text", [], [2, 1], True:
            properties = {**origin.properties, key: Property.of(value)}
            try:
                as_model(replace(origin, properties=properties), keeps_mxfp4=True)
            except xl.Error:
                refused += 1
    assert refused > 50
