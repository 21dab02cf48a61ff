"""Automatic splits. What a rank adds to a block's result must not depend on what it lacks."""

import json
import shutil

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import contents, read, read_ranks, write, write_ranks
from tiny_models import QUIET, loaded, logits, saved, torch

pytestmark = [pytest.mark.usefixtures("in_empty_folder"), *QUIET]
DENSE = "qwen2", "phi3", "gpt2", "gpt_bigcode", "gpt_neox", "opt"
LAST = "o_proj", "out_proj", "c_proj", "attention.dense", "down_proj", "w2", "fc2", "4h_to_h"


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
def test_a_rank_needs_nothing_of_the_others(rng, family, ways):
    saved("model", family, torch.float32)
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
        results.append(logits(loaded("rank")))
    torch.testing.assert_close(*results)

    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, config="model")
    assert checkpoint.diff("model", "merged") == []


def test_the_printed_rules_give_the_same_split():
    saved("model", "phi3")
    plan = checkpoint.split("model", "ranks", ways=4, auto=True)
    options = "segments=128+64+64,granule=32+32+32,replicate=1+2"
    assert f"model.layers.*.self_attn.qkv_proj.weight=0,{options}" in map(str, plan.rules)
    checkpoint.split("model", "again", ways=4, rules=plan.rules)
    assert contents("again") == contents("ranks")


def test_groups_stay_whole_and_an_axis_goes_first():
    saved("model", "llama", intermediate_size=192)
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
    saved("model", "llama")
    checkpoint.split("model", "ranks", ways=2, rules={"*.[qkv]_proj.*": 0, "*.o_proj.*": 1})
    write_ranks("theirs", read_ranks("ranks"))
    checkpoint.merge("theirs", "merged", auto=True, config="model")
    assert checkpoint.diff("model", "merged") == []


@pytest.mark.parametrize(("family", "block"), [("olmo2", "self_attn"), ("codegen", "attn")])
def test_a_block_that_is_not_understood_is_not_cut(family, block):
    saved("model", family)
    with pytest.warns(RuntimeWarning, match=rf"every rank has all of '[\w.]*\*\.{block}', since"):
        checkpoint.split("model", "ranks", ways=2, auto=True)
    assert not [name for name, _ in held_by_last_rank(2) if f".{block}." in name]


def test_nothing_is_guessed():
    saved("model", "llama")
    write("lone/file", read("model/model.safetensors"))
    with pytest.raises(xl.Error, match=r"--auto cannot tell.*--config"):
        checkpoint.split("lone/file", "ranks", ways=2, auto=True)
    with pytest.warns(RuntimeWarning, match="no tensor has a rule"):
        checkpoint.split("lone/file", "whole", ways=2)
    checkpoint.split("lone/file", "ranks", ways=2, auto=True, config="model")
    assert "config.json" in contents("ranks")
