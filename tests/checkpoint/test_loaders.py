"""Quantised folders and their loaders. Of those, only transformers is run."""

import os
import re

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.models.loaders import LOADERS
from xlarray.checkpoint.schemes import PRESETS

from model_files import read, read_config, write_model
from support import assert_same
from tiny_models import QUIET, loaded, logits, randomised, saved, torch, transformers, typical_error

pytestmark = [pytest.mark.usefixtures("in_empty_folder"), *QUIET]

LAYER = "model.layers.0."
QKV = [f"self_attn.{name}_proj" for name in "qkv"]


def write_layer(family, modules, start=LAYER, **config):
    """`modules` has names, or maps them to dimensions."""
    sizes = modules if isinstance(modules, dict) else dict.fromkeys(modules, (128, 128))
    rng = np.random.default_rng(0)
    tensors = {
        start + name + ".weight" * (len(size) == 2): rng.standard_normal(size, np.float32)
        for name, size in sizes.items()
    }
    write_model("model", tensors, model_type=family, **config)
    return tensors


def quantized(folder):
    names = (name for name in xl.load(folder) if ".weight_scale" in name)
    return {name.rpartition(".")[0].partition("layers.0.")[2] for name in names}


def spared(folder):
    section = read_config(folder)["quantization_config"]
    return section.get("ignore") or section["modules_to_not_convert"]


def advice(reason, **options):
    """Give the ways on that a refusal names, each of which is tried."""
    with pytest.raises(xl.Error, match=reason) as refusal:
        checkpoint.convert("model", "refused", **options)
    assert not os.path.exists("refused")
    ways = str(refusal.value).partition("what works: ")[2].split(", or ")
    for way in ways:
        given = dict(re.findall(r"--(\w+) (\S+)", way))
        if "block" in given:
            given["block"] = tuple(map(int, given["block"].split("x")))
        if "for" in given:
            given["loader"] = given.pop("for")
        checkpoint.convert("model", "advised", dry_run=True, **options | given)
    return ways


def test_the_table_names_only_presets():
    for loader in LOADERS.values():
        rows = [row.schemes or () for row in (*loader.refusals, *loader.plain)]
        rows += loader.without_experts, loader.without_plain_experts, loader.without_partial_rows
        assert set().union(*rows, loader.blocks) <= PRESETS.keys()


@pytest.mark.parametrize("keep", [(), "*.experts.*"], ids=["quantised", "kept"])
@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "mxfp4"])
@pytest.mark.slow
def test_experts_are_refused_just_where_transformers_fails(preset, keep):
    saved("model", "qwen3_moe", num_key_value_heads=4)
    checkpoint.convert("model", "small", quantize=preset, keep=keep, loader="vllm")
    checkpoint.convert("small", "plain", dequantize=True)
    try:
        is_right = typical_error(logits(loaded("small")), logits(loaded("plain"))) < 0.15
    except RuntimeError:
        is_right = False
    if is_right:
        checkpoint.convert("model", "same", quantize=preset, keep=keep, loader="transformers")
        assert checkpoint.diff("small", "same") == []
    else:
        assert "--for vllm" in advice("transformers .* experts", quantize=preset, keep=keep)


@pytest.mark.parametrize("family", ["gpt_bigcode", "olmo_hybrid"])
@pytest.mark.slow
def test_a_family_that_transformers_cannot_load_packed(family):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32} if "olmo" in family else {}
    original = saved("model", family, **sizes)
    assert "--quantize fp8_dynamic" in advice(f"cannot load .*{family}", quantize="w8a16")
    checkpoint.convert("model", "packed", quantize="w8a16", loader="vllm")
    with pytest.raises((AttributeError, RuntimeError)):
        loaded("packed")
    checkpoint.convert("model", "small", quantize="fp8_dynamic")
    assert typical_error(logits(loaded("small")), logits(original)) < 0.2


@pytest.mark.parametrize(
    ("preset", "modules", "loaders"),
    [
        ("fp8", {"self_attn.o_proj": (128, 192)}, []),
        ("fp8_block", {"self_attn.o_proj": (128, 192)}, []),
        ("fp8", {"self_attn.o_proj": (192, 128)}, ["vllm", "sglang"]),
        ("fp8", dict.fromkeys(QKV, (64, 128)), ["transformers"]),
        ("fp8_block", dict.fromkeys(QKV, (192, 128)), ["transformers"]),
        ("fp8", {"mlp.gate_up_proj": (384, 128)}, ["transformers"]),
        (
            "fp8",
            {"self_attn.qkv_proj": (256, 128), "self_attn.o_proj": (128, 128)},
            ["transformers"],
        ),
        ("fp8", {"mlp.experts.0.down_proj": (64, 128)}, []),
        (
            "fp8",
            {"self_attn.q_a_proj": (128, 128), "self_attn.kv_a_proj_with_mqa": (192, 128)},
            ["vllm", "sglang"],
        ),
    ],
)
def test_partial_blocks(preset, modules, loaders):
    write_layer("deepseek_v3", modules)
    ways = advice("partial blocks of 128x128", quantize=preset)
    assert ways == ["--block 64x64", *(f"--for {name}" for name in loaders)]


def test_blocks_that_servers_lack():
    write_layer("llama", {"mlp.down_proj": (16, 48)})
    assert advice("rows of 48", quantize="w4a16")[0] == "--block 1x16 --for transformers"
    ways = advice("vLLM takes w4a16 only in blocks of 1x128", quantize="w4a16", block=(1, 16))
    assert ways[0] == "--for transformers"


def test_sglang_has_no_int8_experts():
    write_layer("qwen3_moe", ["mlp.experts.0.down_proj"])
    assert "--for vllm" in advice("SGLang .* experts in w8a8", quantize="w8a8", loader="sglang")


def test_keep_must_not_part_what_a_server_fuses():
    write_layer("llama", [*QKV, "mlp.down_proj"])
    ways = advice("fuses .*k_proj.*q_proj.*v_proj", quantize="nvfp4a16", keep="*.k_proj.*")
    assert ways == ["--for transformers"]
    checkpoint.convert("model", "small", quantize="nvfp4a16", keep="*.self_attn.*")
    assert f"{LAYER}self_attn.qkv_proj" in spared("small")


def test_keep_must_not_part_stacked_experts():
    stacks = {"mlp.experts.gate_up_proj": (2, 256, 128), "mlp.experts.down_proj": (2, 128, 128)}
    for family, preset in ("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4"):
        write_layer(family, stacks)
        with pytest.raises(xl.Error, match="must spare all of them or none"):
            checkpoint.convert("model", "small", quantize=preset, keep="*.down_proj")


@pytest.mark.parametrize(
    ("family", "plain", "narrow"),
    [
        ("kimi_linear", [*QKV, "self_attn.f_a_proj"], "self_attn.b_proj"),
        ("glm5_next_text", [*QKV, "self_attn.g_a_proj"], "self_attn.b_proj"),
        ("deepseek_v32", ["self_attn.indexer.wk"], "self_attn.indexer.weights_proj"),
        ("deepseek_v4", ["attn.compressor.wkv", "attn.compressor.wgate"], "ffn.gate"),
    ],
)
def test_what_vllm_needs_unquantised_stays_so(family, plain, narrow):
    write_layer(family, [*plain, narrow, "mlp.down_proj"])
    with pytest.warns(RuntimeWarning, match="vLLM needs unquantised"):
        checkpoint.convert("model", "small", quantize="fp8_dynamic")
    assert quantized("small") == {"mlp.down_proj"}
    assert {LAYER + name for name in plain} <= set(spared("small"))
    checkpoint.convert("model", "smaller", quantize="fp8_dynamic", loader="transformers")
    assert quantized("smaller") == {*plain, "mlp.down_proj"}


def test_all_that_is_fused_shares_a_global_scale():
    fused = [*QKV, "self_attn.gate_proj"]
    tensors = write_layer("beam", fused)
    tensors[f"{LAYER}{fused[-1]}.weight"] *= 4
    write_model("model", tensors, model_type="beam")
    checkpoint.convert("model", "small", quantize="nvfp4a16")
    found = read("small/model.safetensors")
    assert len({found[f"{LAYER}{name}.weight_global_scale"].item() for name in fused}) == 1


GEMMA = {"experts.gate_up_proj": (2, 256, 128), "experts.down_proj": (2, 128, 128)}


@pytest.mark.parametrize("preset", ["fp8", "w8a16"])
def test_experts_that_stay_whole_are_listed_for_each_server(preset):
    write_layer("gemma4", GEMMA | {"mlp.down_proj": (128, 128)}, "model.language_model.layers.0.")
    with pytest.warns(RuntimeWarning, match="stacked experts.*--for vllm or --for sglang"):
        checkpoint.convert("model", "small", quantize=preset)
    entries = spared("small")
    assert "model.language_model.layers.0.experts.0.up_proj" in entries  # which vLLM renames

    def is_spared(name):
        return any(
            re.match(one[3:], name) if one.startswith("re:") else f".{one}." in f".{name}."
            for one in entries
        )

    assert is_spared("language_model.model.layers.0.experts.0.gate_proj")
    assert is_spared("language_model.layers.0.moe.experts.0.gate_proj")
    assert not is_spared("language_model.layers.0.mlp.down_proj")


def test_a_short_name_does_not_spare_another_list_of_layers():
    tensors = write_layer("qwen3_5", ["mlp.down_proj"], "model.language_model.layers.0.")
    tensors["mtp.layers.0.mlp.down_proj.weight"] = np.ones((128, 128), np.float32)
    write_model("model", tensors, model_type="qwen3_5")
    checkpoint.convert("model", "small", quantize="fp8", keep="model.*")
    assert "layers.0.mlp.down_proj" not in spared("small")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_are_separated_whichever_way_they_lie(is_transposed):
    stacks = {"mlp.experts.gate_up_proj": (2, 256, 256), "mlp.experts.down_proj": (2, 256, 128)}
    tensors = write_layer("qwen3_vl_moe", stacks, start := "model.language_model.layers.0.")
    stored = {name: x.swapaxes(1, 2) if is_transposed else x for name, x in tensors.items()}
    write_model("model", stored, model_type="qwen3_vl_moe")
    checkpoint.convert("model", "small", quantize="fp8_dynamic", loader="vllm")
    both, down = tensors.values()
    for part, x in {"gate": both[1, :128], "up": both[1, 128:], "down": down[1]}.items():
        found = read("small/model.safetensors")[f"{start}mlp.experts.1.{part}_proj.weight"]
        assert_same(found, np.asarray(xl.quantize(x, "f8e4m3fn", block=(None,))[0]))


def gemma4(folder):
    text = transformers.AutoConfig.for_model(
        "gemma4_text", vocab_size=96, vocab_size_per_layer_input=96, hidden_size_per_layer_input=0,
        hidden_size=128, intermediate_size=128, moe_intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, head_dim=64, global_head_dim=64,
        enable_moe_block=True, num_experts=4, top_k_experts=2,
    )  # fmt: skip
    torch.manual_seed(0)
    model = randomised(transformers.AutoModelForCausalLM.from_config(text), torch.bfloat16)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gemma4", "granitemoe", "llama4_text"])
@pytest.mark.slow
def test_experts_that_only_a_server_takes_separate_are_stacked_again(family):
    sizes = {"intermediate_size_mlp": 256} if family == "llama4_text" else {}
    original = gemma4("model") if family == "gemma4" else saved("model", family, **sizes)
    checkpoint.convert("model", "small", quantize="w8a16", loader="vllm")
    assert sum(".experts.3.up_proj.weight_packed" in name for name in xl.load("small")) == 2
    assert 0 < checkpoint.diff("model", "small", summary=True).summary.relative_error < 0.01
    checkpoint.convert("small", "plain", dequantize=True)
    assert typical_error(logits(loaded("plain")), logits(original)) < 0.05
    checkpoint.convert("small", "one", dequantize=True, only="*.experts.3.*")
    assert all(".experts.3." in name for name in xl.load("one"))


def test_a_component_of_diffusers():
    x = np.ones((128, 128), np.float32)
    write_model("unet", {"blocks.0.to_q.weight": x}, _class_name="A", _diffusers_version="0.42.1")
    for source, by_names in ("unet", False), ("unet", True), ("unet/model.safetensors", False):
        with pytest.raises(xl.Error, match="diffusers, which loads none"):
            checkpoint.convert(source, "small", quantize="fp8", by_names=by_names)
    checkpoint.convert("unet/model.safetensors", "a.safetensors", quantize="fp8", by_names=True)


def test_without_a_config_only_a_named_loader_refuses():
    xl.save("a.safetensors", {"up.weight": np.ones((192, 192), np.float32)})
    with pytest.warns(RuntimeWarning, match="partial blocks"):
        checkpoint.convert("a.safetensors", "b.safetensors", quantize="fp8")
    with pytest.raises(xl.Error, match="partial blocks"):
        checkpoint.convert("a.safetensors", "c.safetensors", quantize="fp8", loader="vllm")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out", {"quantize": "fp8", "loader": "tgi"}, "one of transformers vllm sglang"),
        ("out", {"quantize": "fp8", "loader": 3}, "one of transformers vllm sglang"),
        ("out", {"loader": "vllm"}, "only for quantising"),
        ("out.gguf", {"quantize": "q8_0", "loader": "vllm"}, "takes no --for"),
    ],
)
def test_a_loader_is_checked(target, options, message):
    write_layer("llama", QKV)
    with pytest.raises(xl.Error, match=message):
        checkpoint.convert("model", target, **options)
