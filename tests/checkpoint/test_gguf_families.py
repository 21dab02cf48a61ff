"""Each family as a GGUF, and back. A slow test has llama.cpp and transformers confirm digests."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.llama_cpp.translation import ToGguf
from xlarray.engine import budgets

import llama_cpp
from gguf_models import (
    CONFIGS,
    PROSE,
    config_of,
    digest_of,
    variants,
    weights_of,
    write_family,
    write_json,
    write_pooling,
)

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

DIGESTS = {
    "llama": "60fb8c19533dadc1",
    "llama 3": "2430f26ad509dcac",
    "mistral": "5a0dfd0ce634983b",
    "ministral3": "e698adb5010fc928",
    "qwen2": "d0b7d9d37a8fa3a2",
    "qwen3": "3820a641d77c5725",
    "qwen3_moe": "cd555d06d17dc2c2",
    "qwen3_vl_text": "920c5698d48f4c18",
    "qwen3_5_text": "99db710427c10808",
    "qwen3_5_moe_text": "07cfdbfcbb4689d9",
    "gemma3_text": "720908b031dc2ccb",
    "gemma4_text": "11d50060b6c48132",
    "gemma4_text with experts": "4aab6783a1ac96dc",
    "gpt_oss": "7d59455c7fea5e4c",
    "deepseek_v3": "56f5f2f2e1d82b4c",
    "deepseek_v3 lite": "b662e9833045a528",
    "glm4_moe": "2ea831e37f4a13ae",
    "phi3": "46841969ba2a28f7",
    "granite": "acc9bd086e3f4be1",
    "granitemoehybrid": "0eaa56474189a9c2",
    "bert": "0643d95955fba235",
}


def as_gguf(source="model", target="model.gguf", **options):
    checkpoint.convert(source, target, overwrite=True, **options)
    return target


def write_and_convert(name, **options):
    write_family(name)
    if name == "bert":
        write_pooling("model", pooling_mode="mean")
    return as_gguf(**options)


def own_digest(path):
    return digest_of(path, llama_cpp.read(path)[0]["general.architecture"])


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.slow
@llama_cpp.needed
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CONFIGS)
def test_llama_cpp_and_transformers_compute_the_same_both_ways(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    task = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
    checkpoint.convert(write_and_convert(name, element_type="f32"), "back/")
    if name == "bert":
        text = "Sail, ferry crates!"
        words = "-p", text, "--embd-output-format", "array", "--embd-normalize", -1
    else:
        text = PROSE
        words = "-p", text, "--no-escape", "-c", 256, "--save-logits", "--logits-output-dir", "."
    printed = llama_cpp.run("embedding" if name == "bert" else "debug", "-m", "model.gguf", *words)
    found = (
        np.array(json.loads(printed)[0])
        if name == "bert"
        else np.fromfile("llamacpp-model.bin", np.float32)
    )
    if name == "qwen3_vl_text":  # transformers has no class for it with a head
        Path("model/config.json").write_text(json.dumps(config_of(name) | {"model_type": "qwen3"}))

    results = []
    for folder in "model", "back":
        model, report = task.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not [key for keys in report.values() for key in keys if "pooler" not in key]
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
        with torch.no_grad():
            output = model(tokens.input_ids)[0][0].numpy()
        results.append(output.mean(0) if name == "bert" else output[-1])
    assert relative_error(found, results[0]) < 0.005
    assert relative_error(results[1], results[0]) < 1e-4
    assert own_digest("model.gguf") == DIGESTS[name]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_gguf_is_the_confirmed_one_also_after_a_round_trip(name):
    assert own_digest(write_and_convert(name, element_type="f32")) == DIGESTS[name]
    assert checkpoint.diff("model", as_gguf(target="bf16.gguf")) == []
    checkpoint.convert("bf16.gguf", "back/")
    assert checkpoint.diff("back", "bf16.gguf") == []
    if name != "qwen3_vl_text":  # which comes back as a Qwen 3
        assert own_digest(as_gguf("back", element_type="f32")) == DIGESTS[name]
    if name != "granitemoehybrid":  # which comes back as a Granite
        assert (
            checkpoint.diff("model", "back", exclude=["pooler.*"] * (name == "bert"), summary=True)
            == []
        )


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "deepseek_v3", "gpt_oss"])
def test_small_bands_and_one_pass_give_the_file_of_two_steps(name, monkeypatch):
    as_gguf(write_and_convert(name, element_type="f32"), "two.gguf", quantize="q8_0")
    checkpoint.convert("two.gguf", "expected/")
    monkeypatch.setattr(budgets, "BAND_BYTES", 20_000)
    assert Path(as_gguf(quantize="q8_0")).read_bytes() == Path("two.gguf").read_bytes()
    checkpoint.convert("model.gguf", "back/")
    assert checkpoint.diff("back", "expected") == []
    summary = checkpoint.diff("model", "back", summary=True).summary
    assert 0.002 < max(summary.errors.values()) < 0.012


WITH_TOWERS = {
    "qwen3_5": ("qwen3_5_text", "model.language_model.", "model.visual.merger.norm.weight"),
    "gemma3": (
        "gemma3_text",
        "language_model.model.",
        "vision_tower.vision_model.post_layernorm.weight",
    ),
    "gemma4": (
        "gemma4_text",
        "model.language_model.",
        "model.embed_audio.embedding_projection.weight",
    ),
    "mistral3": ("ministral3", "language_model.model.", "multi_modal_projector.norm.weight"),
}


@pytest.mark.parametrize("whole", WITH_TOWERS)
def test_of_a_model_with_a_tower_the_language_model_is_taken(whole):
    name, prefix, tower = WITH_TOWERS[whole]
    weights = {re.sub(r"^model\.", prefix, key): one for key, one in weights_of(name).items()}
    config = {
        "model_type": whole,
        "text_config": config_of(name),
        "architectures": ["AForConditionalGeneration"],
    }
    write_family(name, config=config, weights=weights | {tower: np.ones(3, np.float32)})
    with pytest.warns(RuntimeWarning, match="tower .* is left out"):
        plan = checkpoint.convert("model", "model.gguf", element_type="f32")
    assert own_digest("model.gguf") == DIGESTS[name]
    assert [step.name for step in plan if step.action == "leave out"] == [tower]


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("qwen3_5_text", ["mtp.fc.weight", "mtp.layers.0.input_layernorm.weight"]),
        ("glm4_moe", ["model.layers.2.eh_proj.weight", "model.layers.2.input_layernorm.weight"]),
    ],
)
def test_layers_that_predict_further_tokens_are_left_out(name, extra):
    write_family(name, weights=weights_of(name) | dict.fromkeys(extra, np.ones(128, np.float32)))
    with pytest.warns(RuntimeWarning, match="predict further tokens"):
        assert own_digest(as_gguf(element_type="f32")) == DIGESTS[name]


def test_gemma_4_may_have_newer_keys_and_keys_that_nothing_reads():
    name, unread = (
        "gemma4_text",
        {"model.layers.3.self_attn.k_norm.weight": np.ones(64, np.float32)},
    )
    config = config_of(name) | {"per_layer_config": {key: {"head_dim": 64} for key in ("01", "03")}}
    del config["global_head_dim"]
    write_family(name, config=config, weights=weights_of(name) | unread)
    assert own_digest(as_gguf(element_type="f32")) == DIGESTS[name]


@pytest.mark.usefixtures("either_size")
def test_gpt_oss_keeps_its_bits_in_both_directions(rng):
    weights, values = weights_of("gpt_oss"), {}
    for key in [key for key in weights if key.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(key).shape
        codes = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(118, 122, codes.shape[:-1], np.uint8)
        weights |= {f"{key}_blocks": codes, f"{key}_scales": scales}
        table = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * np.float32([[1], [-1]])
        pairs = table.ravel()[np.stack([codes & 15, codes >> 4], -1)]
        values[key] = np.ldexp(pairs, scales[..., None, None] - np.int32(127)).reshape(
            experts, outputs, -1
        )
    config = config_of("gpt_oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    write_family("gpt_oss", config=config, weights=weights)

    for options in {"quantize": "q8_0"}, {}:
        tensors = llama_cpp.read(as_gguf(**options))[1]
        both, down = (
            values[f"model.layers.1.mlp.experts.{name}_proj"] for name in ("gate_up", "down")
        )
        for name, expected in {"gate": both[:, ::2], "up": both[:, 1::2], "down": down}.items():
            found = tensors[f"blk.1.ffn_{name}_exps.weight"]
            assert found.tensor_type.name == "MXFP4"
            assert np.array_equal(gguf.dequantize(found.data, found.tensor_type), expected)
    assert checkpoint.diff("model", "model.gguf") == []
    checkpoint.convert("model.gguf", "back/")
    assert checkpoint.diff("model", "back") == []
    assert (
        json.loads(Path("back/config.json").read_text())["quantization_config"]["quant_method"]
        == "mxfp4"
    )
    checkpoint.convert("model.gguf", "plain/", dequantize=True)
    assert np.array_equal(
        np.asarray(xl.load("plain")["model.layers.1.mlp.experts.down_proj"]), down.swapaxes(1, 2)
    )


def test_uneven_sections_of_a_rope_become_even_ones():
    rope = {"rope_scaling": {"mrope_section": [8, 4, 4]}}
    write_family("qwen3_vl_text", config=config_of("qwen3_vl_text") | rope)
    with pytest.warns(RuntimeWarning, match="the same for text"):
        checkpoint.convert("model", "model.gguf")
    assert llama_cpp.read("model.gguf")[0]["qwen3vl.rope.dimension_sections"] == [6, 5, 5, 0]


def test_gpt_oss_as_it_is_published_is_warned_of():
    config = config_of("gpt_oss")
    write_family(
        "gpt_oss", config=config | {"rope_scaling": config["rope_scaling"] | {"truncate": False}}
    )
    with pytest.warns(RuntimeWarning, match="rounds the ends of YaRN's ramp"):
        checkpoint.convert(as_gguf(), "back/")
    assert json.loads(Path("back/config.json").read_text())["rope_parameters"]["truncate"] is False


@pytest.mark.parametrize(("mix", "safe"), [("f16", "bf16"), ("q4_1", "q5_0"), ("q5_1", "q8_0")])
def test_granite_4_gets_no_type_in_which_its_inputs_overflow(mix, safe):
    with pytest.warns(RuntimeWarning, match=f"ffn_down.weight becomes {safe}"):
        types = llama_cpp.types_in(write_and_convert("granitemoehybrid", quantize=mix, pure=True))
    assert (types["blk.1.ffn_down.weight"], types["blk.1.ffn_up.weight"]) == (safe, mix)


def test_globs_take_either_sides_names():
    types = {"blk.0.ffn_up.weight": "q4_0", "*.1.*input_linear*": "q5_0"}
    write_and_convert("granitemoehybrid", quantize="q8_0", tensor_types=types, keep="*attn_v*")
    found = llama_cpp.types_in("model.gguf")
    names = "0.ffn_gate", "0.ffn_up", "1.ffn_gate", "1.ffn_up", "1.attn_v"
    assert [found[f"blk.{name}.weight"] for name in names] == [
        "q8_0",
        "q4_0",
        "q5_0",
        "q5_0",
        "bf16",
    ]
    for glob in "*.0.*input_linear*", "blk.0.ffn_[gu]*":
        summary = checkpoint.diff("model.gguf", "model", only=glob, summary=True).summary
        assert list(summary.errors) == ["blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"]
        assert summary.second.bits_per_weight == 16
    for glob in "blk.1.attn_q.weight", "*.1.*q_proj*":
        checkpoint.convert("model.gguf", "part/", only=glob, overwrite=True)
        assert list(xl.load("part")) == ["model.layers.1.self_attn.q_proj.weight"]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("qwen3_5_text", "linear_attn.out_proj"),
        ("deepseek_v3", "self_attn.kv_b_proj"),
        ("phi3", "self_attn.qkv_proj"),
    ],
)
def test_an_adapter_merges_into_the_gguf_as_into_its_folder(name, module):
    rows, columns = weights_of(name)[f"model.layers.0.{module}.weight"].shape
    stem = f"base_model.model.model.layers.0.{module}.lora_"
    write_json("adapter", adapter_config={"peft_type": "LORA", "r": 2})
    factors = {
        f"{stem}A.weight": llama_cpp.noise(1, 2, columns),
        f"{stem}B.weight": llama_cpp.noise(2, rows, 2),
    }
    xl.save("adapter/adapter_model.safetensors", factors)
    base = write_and_convert(name, element_type="f32")
    expected = as_gguf(target="expected.gguf", lora="adapter", element_type="f32")
    assert checkpoint.diff(base, expected) != []
    assert checkpoint.diff(as_gguf(base, "merged.gguf", lora="adapter"), expected) == []
    checkpoint.convert(base, "merged/", lora="adapter")
    assert checkpoint.diff("merged", expected) == []


def test_a_decoder_that_embeds_needs_no_head_and_keeps_its_pooling():
    weights = {
        key.removeprefix("model."): one
        for key, one in weights_of("qwen3").items()
        if key != "lm_head.weight"
    }
    write_family(
        "qwen3", config=config_of("qwen3") | {"architectures": ["Qwen3Model"]}, weights=weights
    )
    with pytest.raises(xl.Error, match="architectures"):
        as_gguf()
    write_pooling("model", "Normalize", pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False)
    checkpoint.convert(as_gguf(), "back/")
    for source in "model", "back":
        assert llama_cpp.read(as_gguf(source))[0]["qwen3.pooling_type"] == gguf.PoolingType.LAST
    for modules, settings in (
        (["Dense"], {}),
        ([], {"pooling_mode_cls_token": True}),
        ([], {"include_prompt": False}),
    ):
        write_pooling("model", *modules, **settings)
        with pytest.raises(xl.Error, match=r"llama.cpp (only pools|takes all)"):
            as_gguf()


YARN = {"type": "yarn", "factor": 2.0}
REFUSALS = [
    ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention", "full_attention"]}),
    ("qwen3_5_text", {"linear_value_head_dim": 64}),
    ("qwen3_vl_text", {"rope_scaling": {"mrope_section": [1, 1, 1]}}),
    ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 1}),
    ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 99}),
    ("gemma3_text", {"query_pre_attn_scalar": 256}),
    ("gemma3_text", {"attn_logit_softcapping": 50.0}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("gemma4_text", {"num_kv_shared_layers": 1}),
    ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 64}}}),
    ("gemma4_text", {"use_bidirectional_attention": "all"}),
    ("gpt_oss", {"swiglu_limit": 10.0}),
    ("deepseek_v3", {"rope_interleave": False}),
    ("deepseek_v3", {"rope_scaling": YARN}),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    ("deepseek_v3", {"auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}}),
    ("glm4_moe", {"n_group": 3}),
    ("ministral3", {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}}),
    ("phi3", {"sliding_window": 100}),
    ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
    ("granitemoehybrid", {"position_embedding_type": "nope"}),
    ("granitemoehybrid", {"num_local_experts": 4}),
    ("llama", {"partial_rotary_factor": 0.5}),
    ("bert", {"hidden_act": "relu"}),
    ("bert", {"architectures": ["BertForSequenceClassification"]}),
]


@pytest.mark.parametrize(("name", "changes"), REFUSALS)
def test_a_setting_that_llama_cpp_would_run_differently_is_refused(name, changes):
    write_family(name, config=config_of(name) | changes)
    cause = next(iter(changes)).replace("rope_scaling", "rope_parameters")
    with pytest.raises(xl.Error, match=f"{cause}.*convert_hf_to_gguf"):
        as_gguf()


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe_text", "gemma4_text", "deepseek_v3", "phi3", "ministral3"]
)
def test_any_value_in_the_config_is_translated_or_refused(name):
    config, refused = config_of(name), 0
    for variant in variants(config):
        try:
            ToGguf(variant if isinstance(variant, dict) else {}, embeds=False)
        except xl.Error:
            refused += 1
    assert refused > 100
