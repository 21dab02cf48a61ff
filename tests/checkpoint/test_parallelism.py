"""Automatic splits. What a rank adds to a block's result must not depend on what it lacks."""

import json
import re
import shutil

import numpy as np
import pytest
from plain_models import separated, write_random

import xlarray as xl
from xlarray import checkpoint

from gguf_models import config_of, write_family
from model_files import assert_holds, contents, read, read_ranks, write, write_ranks

pytestmark = pytest.mark.usefixtures("in_empty_folder")
LAST = "o_proj", "out_proj", "c_proj", "attention.dense", "down_proj", "w2", "fc2", "4h_to_h"


# By the end of a name: the axis that is cut, then the size and number of heads of each segment if
# the ranks do not simply get equal shares. Every rank gets all of any other tensor.
QUERIES, KEYS = (128, 4), (64, 2)
USUAL = {
    r"(embed_tokens|wte|embed_in|lm_head|q_proj|gate_proj|\.up_proj|w1|w3)\.\w+": [0],
    r"\.[kv]_proj\.\w+": [0, KEYS],
    r"(o_proj|down_proj|w2)\.weight": [1],
}
STACKED = {"gate_up_proj": [1, (256, 256), (256, 256)], "down_proj": [2]}
CUTS = {
    "qwen2": {},
    "qwen3": {},
    "mixtral": {},
    "granitemoe": STACKED,
    "phi3": {
        "qkv_proj.weight": [0, QUERIES, KEYS, KEYS],
        "gate_up_proj.weight": [0, (256, 256), (256, 256)],
    },
    "gpt2": {
        r"c_attn\.\w+": [-1, QUERIES, QUERIES, QUERIES],
        r"c_fc\.\w+": [-1],
        "c_proj.weight": [0],
    },
    "gpt_bigcode": {
        r"c_attn\.\w+": [0, QUERIES, (32, 1), (32, 1)],
        r"c_fc\.\w+": [0],
        "c_proj.weight": [1],
    },
    "gpt_neox": {r"(query_key_value|h_to_4h)\.\w+": [0], "(dense|4h_to_h).weight": [1]},
    "gpt_oss": {"gate_up_proj(_bias)?": [-1], "down_proj": [1], "sinks": [0]},
    "deepseek_v3": STACKED | {"gate_up_proj": [1, (64, 64), (64, 64)], "_b_proj.weight": [0]},
}


def shares(x, ways, axis, *segments):
    """Give each rank's share. Neighbours share a head if there are fewer heads than ranks."""
    held, start = [[] for _ in range(ways)], 0
    for size, heads in segments or [(x.shape[axis], ways)]:
        parts = np.split(np.arange(start, start + size), min(heads, ways))
        for rank, indices in enumerate(held):
            indices.extend(parts[rank * len(parts) // ways])
        start += size
    return [x.take(indices, axis) for indices in held]


def assert_cut(tensors, ways, cuts):
    ranks = read_ranks("ranks")
    for name, x in tensors.items():
        cut = next((cut for end, cut in cuts.items() if re.search(f"{end}$", name)), None)
        for rank, expected in zip(ranks, shares(x, ways, *cut) if cut else [x] * ways, strict=True):
            assert np.array_equal(rank[name], expected), name


@pytest.mark.parametrize(
    ("family", "ways"), [("qwen2", 2), ("phi3", 2), *((one, 4) for one in CUTS)]
)
def test_a_rank_holds_whole_heads_and_the_same_share_of_each_matrix(family, ways):
    tensors = write_random("model", family, num_hidden_layers=2 if family == "deepseek_v3" else 1)
    if family == "mixtral":
        write("model/model.safetensors", tensors := separated(tensors, family))
    checkpoint.split("model", "ranks", ways=ways, auto=True)
    assert_cut(tensors, ways, CUTS[family] | USUAL)
    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, config="model")
    assert_holds("merged/model.safetensors", tensors)


@pytest.mark.filterwarnings("ignore:every rank has all of")
@pytest.mark.parametrize("by_layer", [False, True])
def test_each_kind_of_layer_has_heads_of_its_own(by_layer):
    config = config_of(family := "gemma4_text with experts")
    if by_layer:
        own = {
            "head_dim": config.pop("global_head_dim"),
            "num_key_value_heads": config.pop("num_global_key_value_heads"),
        }
        config["per_layer_config"] = {1: own, 3: own}
    tensors = write_family(family, config=config)
    checkpoint.split("model", "ranks", ways=2, auto=True)
    attention = {name: x for name, x in tensors.items() if "self_attn" in name}
    assert_cut(attention, 2, {"[13].self_attn.k_proj.weight": [0, (64, 1)]} | USUAL)
    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, config="model")
    assert_holds("merged/model.safetensors", tensors)


def held_by_last_rank(ways):
    record = xl.load(f"ranks/rank-{ways - 1:05}-of-{ways:05}.safetensors").metadata["xlarray.split"]
    for name, cut in json.loads(record)["tensors"].items():
        held = np.zeros(cut["dimensions"], bool)
        for start, sizes, _ in cut["pieces"]:
            held[tuple(map(slice, start, np.add(start, sizes)))] = True
        yield name, held


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize(
    "family",
    [
        "qwen2",
        "qwen3",
        "phi3",
        "gpt2",
        "gpt_bigcode",
        "gpt_neox",
        "opt",
        "mixtral",
        "deepseek_v3",
        "gpt_oss",
        "granitemoe",
    ],
)
@pytest.mark.slow
def test_a_rank_needs_nothing_of_the_others(peer, rng, family, ways):
    peer.saved("model", family, peer.torch.float32)
    checkpoint.split("model", "ranks", ways=ways, auto=True)
    whole, cuts = read("model/model.safetensors"), dict(held_by_last_rank(ways))
    assert sum(x.size for name, x in whole.items() if name in cuts) > 0.8 * sum(
        map(np.size, whole.values())
    )

    shutil.copytree("model", "rank")
    results = []
    for noise in 0, 1:
        tensors = dict(whole)
        for name, held in cuts.items():
            if any(word.isdigit() for word in name.split(".")):
                is_last = name.removesuffix(".weight").endswith((*LAST, "output_linear"))
                others = 0 if is_last else whole[name] + noise * rng.random(held.shape, np.float32)
                tensors[name] = np.where(held, whole[name], others)
        write("rank/model.safetensors", tensors, {"format": "pt"})
        results.append(peer.logits(peer.loaded("rank")))
    peer.torch.testing.assert_close(*results)

    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, config="model")
    assert checkpoint.diff("model", "merged") == []


def test_the_printed_rules_give_the_same_split():
    write_random("model", "phi3")
    plan = checkpoint.split("model", "ranks", ways=4, auto=True)
    options = "segments=128+64+64,granule=32+32+32,replicate=1+2"
    assert f"model.layers.*.self_attn.qkv_proj.weight=0,{options}" in map(str, plan.rules)
    checkpoint.split("model", "again", ways=4, rules=plan.rules)
    assert contents("again") == contents("ranks")


def test_groups_stay_whole_and_an_axis_goes_first():
    write_random("model", "llama", intermediate_size=192)
    checkpoint.convert("model", "small", quantize="w4a16", block=(1, 64))
    checkpoint.split("small", "ranks", ways=2, auto=True, rules="lm_head.*=1")
    first, mlp = read_ranks("ranks")[0], "model.layers.0.mlp"
    assert first[f"{mlp}.up_proj.weight_shape"].tolist() == [128, 128]
    assert first[f"{mlp}.down_proj.weight_shape"].tolist() == [128, 128]
    assert first["lm_head.weight"].shape == (96, 64)
    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, rules="lm_head.*=1", config="small")
    assert checkpoint.diff("small", "merged") == []


def test_merging_notices_what_the_other_tool_left_whole():
    write_random("model", "llama")
    checkpoint.split("model", "ranks", ways=2, rules={"*.[qkv]_proj.*": 0, "*.o_proj.*": 1})
    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, config="model")
    assert checkpoint.diff("model", "merged") == []


@pytest.mark.parametrize(("family", "block"), [("olmo2", "self_attn"), ("codegen", "attn")])
def test_a_block_that_is_not_understood_is_not_cut(family, block):
    write_random("model", family)
    with pytest.warns(RuntimeWarning, match=rf"every rank has all of '[\w.]*\*\.{block}', since"):
        checkpoint.split("model", "ranks", ways=2, auto=True)
    assert not [name for name, _ in held_by_last_rank(2) if f".{block}." in name]


def test_nothing_is_guessed():
    write_random("model", "llama")
    write("lone/file", read("model/model.safetensors"))
    with pytest.raises(xl.Error, match=r"--auto cannot tell.*--config"):
        checkpoint.split("lone/file", "ranks", ways=2, auto=True)
    with pytest.warns(RuntimeWarning, match="no tensor has a rule"):
        checkpoint.split("lone/file", "whole", ways=2)
    checkpoint.split("lone/file", "ranks", ways=2, auto=True, config="model")
    assert "config.json" in contents("ranks")
