"""From a model folder to a GGUF. llama.cpp's logits are compared with those of a NumPy model."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

import llama_cpp
from gguf_models import BYTES, variants
from llama_cpp import noise, read
from support import assert_same, dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

WIDTH, HEAD, INNER, EXPERTS, TOKENS = 64, 32, 96, 4, 264
CONFIG = {
    "model_type": "llama", "hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": HEAD, "intermediate_size": INNER, "num_hidden_layers": 1, "vocab_size": TOKENS,
    "max_position_embeddings": 256, "rope_theta": 500.0, "rms_norm_eps": 1e-5,
}  # fmt: skip
MOE = {
    "model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2,
    "moe_intermediate_size": INNER, "norm_topk_prob": True,
}  # fmt: skip
LLAMA_3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
TOKENIZER = {
    "added_tokens": [
        {"id": 257, "content": "<s>", "special": True},
        {"id": 258, "content": "<|end|>", "special": False},
        {"id": 259, "content": "<think>", "special": False},
    ],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "model": {
        "type": "BPE",
        "vocab": {t: n for n, t in enumerate([*BYTES, "ab"])},
        "merges": [["a", "b"]],
    },
}
LAYER = "model.layers.0."


def weights_for(config):
    shapes = {f"self_attn.{k}_proj.weight": (HEAD if k in "kv" else WIDTH, WIDTH) for k in "qkvo"}
    shapes |= {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    mlps = ["mlp"]
    if config["model_type"] == "qwen3_moe":
        mlps, shapes["mlp.gate.weight"] = (
            [f"mlp.experts.{n}" for n in range(EXPERTS)],
            (EXPERTS, WIDTH),
        )
    for mlp in mlps:
        shapes |= {f"{mlp}.{name}_proj.weight": (INNER, WIDTH) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj.weight"] = WIDTH, INNER
    if config["model_type"].startswith("qwen3"):
        shapes |= {f"self_attn.{k}_norm.weight": (HEAD,) for k in "qk"}
    biased = (
        "qkv" if config["model_type"] == "qwen2" else "qkvo" * bool(config.get("attention_bias"))
    )
    shapes |= {f"self_attn.{k}_proj.bias": shapes[f"self_attn.{k}_proj.weight"][:1] for k in biased}
    shapes = {LAYER + name: shape for name, shape in shapes.items()} | {
        "model.norm.weight": (WIDTH,)
    }
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (TOKENS, WIDTH))
    return {
        name: (noise(seed, *shape) * 8 + ("norm" in name)).astype(dtype_of("bf16"))
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write_folder(config=None, tokenizer=None, options=None, change=lambda weights: None):
    config = CONFIG | (config or {})
    files = {"config": config, "tokenizer": TOKENIZER | (tokenizer or {})}
    files["tokenizer_config"] = {"eos_token": "<|end|>"} | (options or {})
    os.makedirs("model", exist_ok=True)
    for name, fields in files.items():
        Path(f"model/{name}.json").write_text(json.dumps(fields))
    change(weights := weights_for(config))
    xl.save("model/model.safetensors", weights)
    return config, weights


def converted(source="model", **options):
    checkpoint.convert(source, "out.gguf", overwrite=True, **options)
    return read("out.gguf")


def logits(config, weights, tokens):
    """Of the last token, as transformers computes them."""
    w = {name.removeprefix(LAYER): value.astype(np.float64) for name, value in weights.items()}

    def norm(x, name):
        scale = w.get(f"{name}.weight")
        return x if scale is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def softmax(x):
        return np.exp(x - x.max()) / np.exp(x - x.max()).sum()

    def mlp(x, name):
        gate = linear(x, f"{name}.gate_proj")
        return linear(
            gate / (1 + np.exp(-gate)) * linear(x, f"{name}.up_proj"), f"{name}.down_proj"
        )

    rates, rope = 500.0 ** (-np.arange(0, HEAD, 2) / HEAD), config.get("rope_scaling", {})
    kept = np.clip((32 * rates / (2 * np.pi) - 1) / 3, 0, 1) if rope == LLAMA_3 else 0
    angles = np.outer(range(len(tokens)), rates * (kept + (1 - kept) / rope.get("factor", 1)))

    def rotated(x, name):
        x = norm(x.reshape(len(tokens), -1, HEAD), name).swapaxes(0, 1)
        return (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)

    x = w["model.embed_tokens.weight"][tokens]
    q, k, v = (linear(norm(x, "input_layernorm"), f"self_attn.{name}_proj") for name in "qkv")
    scores = (
        rotated(q, "self_attn.q_norm")[:, -1] @ rotated(k, "self_attn.k_norm")[0].conj().T
    ).real
    x = x[-1] + linear(
        np.concatenate([softmax(row / HEAD**0.5) @ v for row in scores]), "self_attn.o_proj"
    )
    h = norm(x, "post_attention_layernorm")
    if "mlp.gate.weight" not in w:
        return linear(norm(x + mlp(h, "mlp"), "model.norm"), "lm_head")
    best = np.argsort(votes := linear(h, "mlp.gate"))[-2:]
    x += softmax(votes[best]) @ [mlp(h, f"mlp.experts.{expert}") for expert in best]
    return linear(norm(x, "model.norm"), "lm_head")


@llama_cpp.needed
@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True},
        {"rope_scaling": LLAMA_3},
        {"model_type": "mistral", "rope_scaling": {"type": "linear", "factor": 4}},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
        MOE,
    ],
    ids=["llama", "llama 3", "mistral", "qwen2", "qwen3", "qwen3_moe"],
)
def test_llama_cpp_computes_the_same_logits(changes):
    config, weights = write_folder(changes)
    converted(element_type="f32")
    words = "-p", "a tab, and é<think> on", "-c", 256, "--save-logits", "--logits-output-dir", "."
    llama_cpp.run("debug", "-m", "out.gguf", *words)
    tokens = np.fromfile("llamacpp-out-tokens.bin", np.int32)
    assert tokens.tolist() == [*b"a t", 256, *", and é".encode(), 259, *b" on"]
    expected = logits(config, weights, tokens)
    error = np.fromfile("llamacpp-out.bin", np.float32) - expected
    assert np.linalg.norm(error) < 0.005 * np.linalg.norm(expected)


def test_rows_are_reordered_and_only_matrices_keep_their_type():
    _, weights = write_folder({"attention_bias": True})
    fields, tensors = converted()
    assert (fields["llama.attention.head_count_kv"], fields["general.file_type"]) == (1, 32)
    types = [tensors[f"blk.0.{name}"].tensor_type.name for name in ("attn_q.weight", "attn_q.bias")]
    assert types == ["BF16", "F32"]
    for name in "q_proj.weight", "k_proj.weight", "q_proj.bias":
        x = weights[f"{LAYER}self_attn.{name}"]
        expected = x.reshape(-1, 2, HEAD // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        found = np.asarray(xl.load("out.gguf")[f"blk.0.attn_{name.replace('_proj', '')}"])
        assert_same(found.astype(x.dtype), expected)


def stack(weights):
    def taken(name):
        return np.stack(
            [weights.pop(f"{LAYER}mlp.experts.{n}.{name}_proj.weight") for n in range(EXPERTS)]
        )

    weights[f"{LAYER}mlp.experts.gate_up_proj"] = np.concatenate([taken("gate"), taken("up")], 1)
    weights[f"{LAYER}mlp.experts.down_proj"] = taken("down")


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("changes", [{}, MOE], ids=["llama", "experts"])
def test_one_pass_from_any_source_gives_the_file_of_two_steps(changes, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 6_000)
    write_folder(changes)
    converted(element_type="f32")
    checkpoint.convert("out.gguf", "expected.gguf", quantize="q5_0", pure=True)
    checkpoint.split("model", "ranks", ways=3, rules={"*mlp*proj*": 1})
    write_folder(changes, change=stack if changes else lambda weights: None)
    for source in "model", "ranks", "model/model.safetensors":
        converted(source, quantize="q5_0", pure=True, metadata={"general.name": "Model"})
        assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


def test_fp8_needs_dequantize_and_is_rounded_once():
    write_folder()
    checkpoint.convert("model", "fp8", quantize="fp8", block=(32, 32))
    with pytest.raises(xl.Error, match="add --dequantize"):
        converted("fp8", quantize="q8_0")
    os.mkdir("exact")
    checkpoint.convert("fp8", "exact/fp8", dequantize=True, element_type="f32")
    checkpoint.convert("exact/fp8", "expected.gguf", quantize="q8_0")
    converted("fp8", quantize="q8_0", dequantize=True, block=(32, 32))
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


def test_biases_of_zeros_and_a_stale_section_are_left_behind():
    write_folder()
    converted(quantize="q8_0")
    expected = Path("out.gguf").read_bytes()
    stale, name = {"quantization_config": {"quant_method": "gptq"}}, f"{LAYER}mlp.up_proj.bias"
    write_folder(stale, change=lambda weights: weights.update({name: np.zeros(INNER, np.float16)}))
    converted(quantize="q8_0")
    assert Path("out.gguf").read_bytes() == expected
    write_folder(change=lambda weights: weights.update({name: np.ones(INNER, np.float16)}))
    with pytest.raises(xl.Error, match=r"no place .*up_proj.bias"):
        converted(quantize="q8_0")


def test_an_adapter_is_merged_before_the_gguf_or_into_it(rng):
    write_folder()
    weights, factors = xl.load("model"), {}
    for module in "self_attn.k_proj", "mlp.up_proj":
        rows, columns = weights[f"model.layers.0.{module}.weight"].dimensions
        for part, shape in ("A", (2, columns)), ("B", (rows, 2)):
            name = f"base_model.model.model.layers.0.{module}.lora_{part}.weight"
            factors[name] = rng.standard_normal(shape, np.float32)
    Path("adapter").mkdir()
    xl.save("adapter/adapter_model.safetensors", factors)
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    checkpoint.convert("model", "merged", lora="adapter", element_type="f32")
    checkpoint.convert("model", "base.gguf", element_type="f32")
    checkpoint.convert("merged", "steps.gguf", quantize="q8_0")
    for source in "model", "base.gguf":
        checkpoint.convert(source, "one.gguf", lora="adapter", quantize="q8_0", overwrite=True)
        assert checkpoint.diff("one.gguf", "steps.gguf") == []
    with pytest.raises(xl.Error, match="add --dequantize"):
        checkpoint.convert("steps.gguf", "twice.gguf", lora="adapter")
    checkpoint.convert("steps.gguf", "twice.gguf", lora={"adapter": -1}, dequantize=True)
    assert checkpoint.diff("base.gguf", "twice.gguf", atol=0.2, dequantize=True) == []


def test_a_tied_head_is_left_out_and_globs_match_the_sources_names():
    write_folder(
        {"tie_word_embeddings": True}, change=lambda weights: weights.pop("lm_head.weight")
    )
    plan = checkpoint.convert(
        "model", "out.gguf", quantize="q8_0", tensor_types={"*v_proj*": "q4_0"}
    )
    assert "output.weight" not in read("out.gguf")[1]
    actions = {step.name: step.action for step in plan}
    assert (
        actions[f"{LAYER}self_attn.v_proj.weight"]
        == "write as blk.0.attn_v.weight, quantise to q4_0"
    )


def test_the_tokenizer():
    template = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    chats = [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]
    more = {"260": {"content": "<pad>", "special": True}}
    write_folder(
        tokenizer={"post_processor": {"type": "TemplateProcessing", "single": template}},
        options={
            "chat_template": chats,
            "added_tokens_decoder": more,
            "pad_token": {"content": "<pad>"},
        },
    )
    fields = {
        key.removeprefix("tokenizer.").removeprefix("ggml."): value
        for key, value in converted()[0].items()
    }
    assert fields["tokens"][256:262] == ["ab", "<s>", "<|end|>", "<think>", "<pad>", "[PAD261]"]
    assert (fields["token_type"][256:262], fields["merges"]) == ([1, 3, 3, 4, 3, 5], ["a b"])
    assert [fields[f"{role}_token_id"] for role in ("bos", "eos", "padding")] == [257, 258, 260]
    assert (fields["pre"], fields["add_bos_token"], fields["add_eos_token"]) == (
        "gpt-2",
        True,
        False,
    )
    assert (fields["chat_template"], fields["chat_template.tool_use"]) == ("a", "b")
    Path("model/chat_template.jinja").write_bytes(b"\xef\xbb\xbfc\r\nd")
    assert converted()[0]["tokenizer.chat_template"] == "c\nd"


def test_the_tokenizer_decides_on_bos_and_other_files_fill_in():
    write_folder({"eos_token_id": 5}, options={"add_bos_token": True, "bos_token": "<s>"})
    Path("model/special_tokens_map.json").write_text(json.dumps({"unk_token": "<think>"}))
    Path("model/generation_config.json").write_text(json.dumps({"temperature": 1, "top_k": 20}))
    with pytest.warns(RuntimeWarning, match="disagree on add_bos_token"):
        fields = converted()[0]
    keys = "add_bos_token", "bos_token_id", "eos_token_id", "unknown_token_id"
    assert [fields[f"tokenizer.ggml.{key}"] for key in keys] == [False, 257, 258, 259]
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (1.0, 20)


@pytest.mark.parametrize("name", ["f64", "f8e4m3fn"])
def test_a_type_that_llama_cpp_cannot_run_needs_another(name):
    def cast(weights):
        weights["lm_head.weight"] = weights["lm_head.weight"].astype(dtype_of(name))

    write_folder(change=cast)
    with pytest.raises(xl.Error, match=f"'lm_head.weight' is {name}, .*--type f32"):
        converted()
    assert converted(element_type="f32")[1]["output.weight"].tensor_type.name == "F32"


def test_a_tied_model_may_have_only_its_head():
    def drop(weights):
        del weights["model.embed_tokens.weight"]

    _, weights = write_folder({"tie_word_embeddings": True}, change=drop)
    assert "output.weight" not in converted()[1]
    assert_same(xl.load("out.gguf")["token_embd.weight"], weights["lm_head.weight"])


ADVICE = ".*convert_hf_to_gguf.py"
REFUSALS = {
    f"model_type is 'gemma'{ADVICE}": {"config": {"model_type": "gemma"}},
    f"hidden_act is 'gelu'{ADVICE}": {"config": {"hidden_act": "gelu"}},
    "norm_topk_prob is False": {"config": MOE | {"norm_topk_prob": False}},
    "sliding_window is 16": {"config": {"model_type": "mistral", "sliding_window": 16}},
    "sliding_window is 9": {
        "config": {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": True}
    },
    "rope_type is 'dynamic'": {"config": {"rope_scaling": {"type": "dynamic", "factor": 2}}},
    "beta_fast is 8": {"config": {"rope_parameters": {"rope_type": "yarn", "beta_fast": 8}}},
    "architectures": {"config": {"architectures": ["LlamaForSequenceClassification"]}},
    "attention_bias is True": {"config": {"model_type": "qwen3", "attention_bias": True}},
    "num_hidden_layers .* got '1'": {"config": {"num_hidden_layers": "1"}},
    "missing tensor 'model.layers.1": {"config": {"num_hidden_layers": 2}},
    "missing tensor 'lm_head.weight'": {"change": lambda weights: weights.pop("lm_head.weight")},
    r"needs \[64,64\]": {"config": {"num_key_value_heads": 2}},
    f"tokenizers of byte-level BPE.*{ADVICE}": {
        "tokenizer": {"model": TOKENIZER["model"] | {"dropout": 0.1}}
    },
    "none of the rules": {"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}},
    "changes text": {"tokenizer": {"normalizer": {"type": "Lowercase"}}},
    "post-processor": {"tokenizer": {"post_processor": {"type": "RobertaProcessing"}}},
    "has the id 264": {
        "tokenizer": {"model": TOKENIZER["model"] | {"vocab": {"x": TOKENS}}, "added_tokens": []}
    },
    "match the token 'xy'": {
        "tokenizer": {"added_tokens": [{"id": 257, "content": "xy", "rstrip": True}]}
    },
    "names an eos token": {"options": {"eos_token": None}},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_llama_cpp_would_run_differently_is_refused(cause):
    write_folder(**REFUSALS[cause])
    with pytest.raises(xl.Error, match=cause):
        converted()
    assert os.listdir() == ["model"]


@pytest.mark.parametrize("name", ["config", "tokenizer", "tokenizer_config"])
def test_any_value_in_the_json_gives_a_result_or_a_refusal(name):
    options = {
        "chat_template": [{"name": "a", "template": "b"}],
        "added_tokens_decoder": {"260": {"content": "x1"}},
    }
    write_folder({"rope_scaling": LLAMA_3, "bos_token_id": [1]}, options=options)
    path, refused = Path(f"model/{name}.json"), 0
    for variant in variants(json.loads(path.read_text())):
        path.unlink()
        path.write_text(json.dumps(variant))
        try:
            checkpoint.convert("model", "out.gguf", dry_run=True)
        except xl.Error:
            refused += 1
    assert refused > 20


CARD = """\
---
license: apache-2.0
base_model:
- owner/Base-7B
- /home/me/run
license_name: null
tags: [chat, 2024]
widget: {text: anything}
---
license: not this one
"""


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_folder_and_its_card_tell_people_what_the_model_is(start, newline):
    write_folder()
    os.rename("model", "Tiny-1M-Instruct")
    Path("Tiny-1M-Instruct/README.md").write_text(start + CARD, "utf-8", newline=newline)
    fields, _ = converted("Tiny-1M-Instruct")
    assert {key.removeprefix("general."): value for key, value in fields.items()}.items() >= {
        ("name", "Tiny 1M Instruct"),
        ("license", "apache-2.0"),
        ("base_model.count", 1),
        ("base_model.0.repo_url", "https://huggingface.co/owner/Base-7B"),
    }
    assert fields["general.tags"] == ["chat", "2024"]
    assert "general.license.name" not in fields


def test_a_size_label_counts_the_weights_and_a_damaged_card_is_warned_of():
    _, weights = write_folder()
    Path("model/README.md").write_text("---\nlicense: [\n---\n")
    with pytest.warns(RuntimeWarning, match="front matter cannot be read"):
        fields, _ = converted()
    assert "general.license" not in fields
    assert fields["general.size_label"] == f"{sum(w.size for w in weights.values()) / 1e3:.0f}K"
