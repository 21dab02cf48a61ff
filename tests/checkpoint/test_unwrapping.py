"""What trainers save becomes a model: its names, its rows and an adapter inside it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from plain_models import separated, write_random

import xlarray as xl
from xlarray import checkpoint

from gguf_models import write_family, write_json
from model_files import contents, read, read_config, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")
NATIVE = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn\.(\w)_proj": r"attention.w\1",
    "self_attn": "attention",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "block_sparse_moe": "feed_forward",
}
QUERY = "model.layers.1.self_attn.q_proj"


def make_base(family="llama", **config):
    return write_random("base", family, **config)


def assert_is_the_base(result):
    assert checkpoint.diff("base", result) == []
    assert sorted(contents(result)) == sorted(contents("base"))


@pytest.mark.parametrize(
    ("start", "layer"),
    [
        ("_orig_mod.", ""),
        ("module._orig_mod.", "._checkpoint_wrapped_module"),
        ("_forward_module.module.module.", "._fsdp_wrapped_module._orig_mod"),
        ("base_model.model.", ""),
    ],
)
def test_the_marks_of_wrappers_are_dropped(start, layer):
    marked = {start + re.sub(r"(\.[0-9])", rf"\1{layer}", n): x for n, x in make_base().items()}
    write("last.safetensors", marked | {"optimizer.state.0.exp_avg": np.ones((2, 2))})
    checkpoint.convert("last.safetensors", "supplied", config="base")
    assert_is_the_base("supplied")

    write("base/model.safetensors", marked)
    checkpoint.convert("base", "cast", element_type="f32")
    assert checkpoint.diff("cast", "supplied") == []
    checkpoint.convert("base", "copy")
    checkpoint.convert("base/model.safetensors", "file.safetensors", element_type="f32")
    assert list(xl.load("copy")) == list(xl.load("file.safetensors")) == list(xl.load("base"))


def test_marks_are_dropped_after_the_users_renaming_but_not_if_that_adds_them():
    write("last.safetensors", {f"state.module.{name}": x for name, x in make_base().items()})
    checkpoint.convert("last.safetensors", "model", config="base", rename={"state.*": "*"})
    assert_is_the_base("model")
    checkpoint.convert("base", "marked", rename={"*": "module._orig_mod.*"})
    assert all(name.startswith("module._orig_mod.") for name in xl.load("marked"))


def natively(tensors, pairs_neighbours):
    found = {}
    for name, x in tensors.items():
        if pairs_neighbours and re.search("[qk]_proj", name):
            x = x.reshape(-1, 2, 16, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        for pattern, native in NATIVE.items():
            name = re.sub(pattern, native, name)
        found[name] = x
    return found


@pytest.mark.parametrize(
    ("family", "config", "pairs_neighbours"),
    [("llama", {"attention_bias": True}, True), ("mixtral", {}, True), ("qwen3", {}, False)],
)
def test_native_names_and_rows_are_translated(family, config, pairs_neighbours):
    tensors = make_base(family, **config)
    write("base/model.safetensors", tensors := separated(tensors, family))
    tensors = natively(tensors, pairs_neighbours)
    write("step/consolidated.safetensors", tensors | {"rope.freqs": np.ones(16)})
    checkpoint.convert("step", "model", config="base")
    assert_is_the_base("model")


def test_native_rows_reach_a_gguf_through_the_users_renaming():
    tensors = write_family("llama", "base")
    rotated = {name: x for name, x in tensors.items() if "k_proj" in name}
    others = {name: x for name, x in tensors.items() if name not in rotated}
    write("base/last.safetensors", others | natively(rotated, pairs_neighbours=True))
    rename = {"*.attention.wk.*": "model.*.self_attn.k_proj.*"}
    checkpoint.convert("base/last.safetensors", "last.gguf", rename=rename)
    checkpoint.convert("base/model.safetensors", "base.gguf")
    assert Path("last.gguf").read_bytes() == Path("base.gguf").read_bytes()


def native_logits(tensors, tokens):
    """Run a Llama of one layer as its own code does, which turns neighbouring rows together."""
    w = {name.split(".")[-2]: x.astype(np.float64) for name, x in tensors.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * 1e4 ** (-np.arange(16) / 16))

    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    x = w["tok_embeddings"][tokens]
    q, k, v = ((normed(x, "attention_norm") @ w[f"w{n}"].T).reshape(len(x), -1, 32) for n in "qkv")
    q, k = ((own.view(complex) * turns).view(float) for own in (q, k))
    scores = np.tril(np.exp(np.einsum("shd,thd->hst", q, k.repeat(2, 1)) / 32**0.5))
    mixed = np.einsum("hst,thd->shd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 1))
    x = x + mixed.reshape(x.shape) @ w["wo"].T
    gate, up = (normed(x, "ffn_norm") @ w[name].T for name in ("w1", "w3"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ w["w2"].T
    return normed(x, "norm") @ w["output"].T


@pytest.mark.slow
def test_transformers_computes_what_the_native_model_does(peer):
    tensors = natively(make_base(num_hidden_layers=1), pairs_neighbours=True)
    expected = native_logits(tensors, np.arange(3, 23))
    np.testing.assert_allclose(peer.logits(peer.loaded("base")), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "config"), [("cohere", {}), ("llama", {"partial_rotary_factor": 0.5})]
)
def test_native_rows_of_an_unknown_order_are_refused(family, config):
    write("last.safetensors", {n.replace("q_proj", "wq"): x for n, x in make_base(family).items()})
    Path("base/config.json").write_text(json.dumps(read_config("base") | config))
    rename = {"*.wq.*": "*.q_proj.*"}
    with pytest.raises(xl.Error, match="which of its rows are rotated together"):
        checkpoint.convert("last.safetensors", "model", config="base", rename=rename)
    checkpoint.convert("last.safetensors", "renamed.safetensors", rename=rename)
    checkpoint.convert("renamed.safetensors", "model", config="base")
    assert_is_the_base("model")


def write_adapter(folder, rng, alpha):
    """Write an adapter of rank 2, and return its factors and the update that it makes."""
    a, b = rng.random((2, 128), np.float32), rng.random((128, 2), np.float32)
    factors = {f"base_model.model.{QUERY}.lora_{n}.weight": x for n, x in [("A", a), ("B", b)]}
    write(f"{folder}/adapter_model.safetensors", factors)
    write_json(folder, adapter_config={"peft_type": "LORA", "r": 2, "lora_alpha": alpha})
    return factors, alpha / 2 * b @ a


def write_peft_state(tensors, factors):
    state = {
        f"base_model.model.{n}".replace(QUERY, f"{QUERY}.base_layer"): x for n, x in tensors.items()
    }
    state |= {name.replace(".weight", ".default.weight"): x for name, x in factors.items()}
    write("step/last.safetensors", state)


@pytest.mark.parametrize("given", [[], ["inside"], ["other", "inside"], ["other"]])
def test_an_adapter_inside_is_merged_once_whether_or_not_it_is_given(rng, given):
    tensors = make_base()
    (factors, update), (_, other) = write_adapter("inside", rng, 6), write_adapter("other", rng, 1)
    write_peft_state(tensors, factors)
    if "inside" not in given:
        with pytest.raises(
            xl.Error, match=r"adapter inside, .* only its adapter_config.json tells"
        ):
            checkpoint.convert("step/last.safetensors", "model", config="base", lora=given)
        Path("inside/adapter_config.json").rename("step/adapter_config.json")
    checkpoint.convert("step/last.safetensors", "model", config="base", lora=given)
    found, name = read("model/model.safetensors"), f"{QUERY}.weight"
    expected = tensors[name] + update + (other if "other" in given else 0)
    np.testing.assert_allclose(found[name], expected, atol=1e-5)
    assert [one.name for one in checkpoint.diff("base", "model")] == [name]


def test_an_adapter_inside_can_be_left_out_and_must_be_plain_lora(rng):
    tensors, (factors, _) = make_base(), write_adapter("inside", rng, 6)
    write_peft_state(tensors, factors)
    checkpoint.convert("step/last.safetensors", "model", config="base", exclude="*.lora_*")
    assert_is_the_base("model")
    write_peft_state(tensors, {f"base_model.model.{QUERY}.ia3_l.default": np.ones((128, 1))})
    with pytest.raises(xl.Error, match="not plain LoRA"):
        checkpoint.convert("step/last.safetensors", "other", config="base")
