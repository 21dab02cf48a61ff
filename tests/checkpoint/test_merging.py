"""merge of shards that another tool made, with rules given by hand."""

import json
import os
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import assert_holds, numbered, write_model, write_ranks

pytestmark = pytest.mark.usefixtures("in_empty_folder")

W, OUT = numbered(12), "out.safetensors"


def merge(**options):
    return checkpoint.merge("in", OUT, ways=len(list(Path("in").glob("part*"))), **options)


def test_a_fused_weight_goes_back_in_order():
    held = [0, 1, 2, 3, 8, 10], [4, 5, 6, 7, 9, 11]
    write_ranks("in", [{"qkv.weight": W[rows], "norm": W} for rows in held])
    steps = merge(rules="qkv.weight=0,segments=8+2+2")
    assert_holds(OUT, {"qkv.weight": W, "norm": W})
    assert [step.action for step in steps] == ["take one of 2 equal replicas", "join 2 shards"]
    with pytest.raises(xl.Error, match=r"named like a fused weight.*qkv.weight=0,segments=12 if"):
        merge(rules="qkv.weight=0", overwrite=True)
    merge(rules="qkv.weight=0,segments=12", overwrite=True)
    assert_holds(OUT, {"qkv.weight": W[np.concatenate(held)], "norm": W})


def test_uneven_shards_join_in_the_order_of_their_numbers():
    x = numbered(30).T
    write_ranks("in", [{"w": part} for part in np.array_split(x, 12, 1)])
    merge(rules={"w": -1})
    assert_holds(OUT, {"w": x})


def test_replicated_heads_are_taken_once():
    write_ranks("in", [{"k": W[rank // 2 * 6 :][:6]} for rank in range(4)])
    merge(rules="k=0,segments=12,granule=6,replicate")
    assert_holds(OUT, {"k": W})
    with pytest.raises(xl.Error, match="replicas hide its whole size"):
        merge(rules="k=0,granule=6,replicate")


HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 3}
ONE_EACH, ALL_EACH = [[0, 1, 2]] * 2 + [[3, 4, 5]] * 2, [list(range(6))] * 4


def write_shared(tensors, held, config=HEADS):
    write_ranks("in", [{name: x[rows] for name, x in tensors.items()} for rows in held])
    Path("in/config.json").write_text(json.dumps(config))


def advised_rules(rules):
    with pytest.raises(xl.Error, match=r"KV heads in config\.json") as refusal:
        merge(rules=rules)
    assert os.listdir() == ["in"]
    return re.findall(r"--axis '(.*?)'", str(refusal.value))


@pytest.mark.parametrize("held", [ONE_EACH, ALL_EACH])
@pytest.mark.parametrize("options", ["", ",segments=12", ",segments=12,replicate", ",segments=6"])
def test_copies_of_kv_heads_are_not_stacked(held, options):
    ends = {"k_proj.weight": W[:6], "v_proj.weight": -W[:6], "v_proj.bias": W[:6, 0]}
    tensors = {f"h.{layer}.{end}": x + layer for layer in (0, 10) for end, x in ends.items()}
    write_shared(tensors, held)
    merge(rules=advised_rules(f"*=0{options}"))
    assert_holds(OUT, tensors)


@pytest.mark.parametrize("held", [ONE_EACH, ALL_EACH])
@pytest.mark.parametrize("options", ["", ",segments=12+12+12", ",segments=12+6+6"])
def test_copies_in_a_fused_weight_are_not_stacked(held, options):
    tensors = {"h.0.qkv_proj.weight": numbered(24)}
    rows = [np.r_[3 * n : 3 * n + 3, np.add(kv, 12), np.add(kv, 18)] for n, kv in enumerate(held)]
    write_shared(tensors, rows)
    merge(rules=advised_rules(f"*=0{options}"))
    assert_holds(OUT, tensors)


def test_kv_heads_that_differ_are_joined_with_a_warning():
    write_shared({"k_proj.weight": W}, np.arange(12).reshape(4, 3))
    with pytest.warns(RuntimeWarning, match="values differ.*=0,segments=6,granule=3,replicate=0"):
        merge(rules="*=0")
    assert_holds(OUT, {"k_proj.weight": W})


def test_another_tower_is_told_from_copies_of_its_size():
    config = {"text_config": HEADS, "vision_config": {"num_attention_heads": 4, "hidden_size": 12}}
    vision = {"vision.k_proj.weight": W, "vision.k_proj.bias": np.zeros(12, np.float32)}
    text = {"text.k_proj.weight": W[np.ravel(ONE_EACH)]}
    write_shared(vision | text, np.arange(12).reshape(4, 3), config)
    with warnings.catch_warnings(action="error"):
        merge(rules=[*advised_rules("*=0"), "*=0"])
    assert_holds(OUT, vision | {"text.k_proj.weight": W[:6]})


def test_a_rule_means_what_it_means_to_split():
    tensors, rule = {"a.qkv_proj.weight": numbered(30)}, "*=0,segments=18+6+6"
    write_model("model", tensors, num_attention_heads=9, num_key_value_heads=3, head_dim=2)
    checkpoint.split("model", "in", ways=2, rules=rule)
    for path in Path("in").glob("rank*"):
        xl.save(path, xl.load(path), metadata={})
    checkpoint.merge("in", OUT, rules=rule)
    assert_holds(OUT, tensors)


@pytest.mark.parametrize(
    ("second", "rules", "message"),
    [
        ({"w": -W}, (), "part0.safetensors and part1.safetensors disagree; .* needs a rule"),
        ({"w": W[:5]}, (), r"but f32\[5,2\] in part1.safetensors; .* needs a rule"),
        ({"w": W.astype(np.float16)}, "w=0", r"but f16\[24,2\] in part1"),
        ({"w": W[:, :1]}, "w=0", r"part1.safetensors should be f32\[12,2\], but is f32\[12,1\]"),
        ({"w": W[:8]}, "w=0,segments=16+4", r"part0.safetensors should be f32\[10,2\]"),
        ({"w": W[0]}, "w=1", "has no axis 1"),
        ({}, "w=0", "it is missing from part1"),
    ],
)
def test_shards_that_do_not_fit_are_refused_unless_left_out(second, rules, message):
    write_ranks("in", [{"w": W, "b": W}, second | {"b": W}])
    with pytest.raises(xl.Error, match=f"in: tensor 'w': .*{message}"):
        merge(rules=rules)
    assert os.listdir() == ["in"]
    merge(rules=rules, exclude=iter(["w"]))
    assert_holds(OUT, {"b": W})


@pytest.mark.parametrize(
    ("name", "numbers", "ways", "message"),
    [
        ("tp{}", [0, 1, 3], None, "rank 2 is missing"),
        ("tp{}", [1, 2], None, "rank 0 is missing.*say --ways 2"),
        ("tp{}", [1, 2], 2, None),
        ("tp{}", [0, 1], None, "do not record how many ranks.*--ways 2"),
        ("tp{}", [0, 1], 3, "should be 3 ranks, but there are 2"),
        ("tp{}", [0], 2, "2 ranks were expected"),
        ("tp{}-of-2", [1, 2], None, None),
        ("tp{}-of-3", [0, 1], None, "should be 3 ranks"),
        ("tp{}-of-2", [0], None, "should be 2 ranks"),
        ("tp{0}-pp{0}", [0, 1], None, "differ in one number"),
        ("{}", ["left", "right"], None, "differ in one number"),
    ],
)
def test_names_tell_whether_a_rank_is_missing(name, numbers, ways, message):
    for number in numbers:
        write_ranks("in", [{"w": W}], f"{name.format(number)}.safetensors")
    if message:
        with pytest.raises(xl.Error, match=message):
            checkpoint.merge("in", OUT, rules="w=0", ways=ways)
    else:
        checkpoint.merge("in", OUT, rules="w=0", ways=ways)
        assert_holds(OUT, {"w": np.tile(W, (2, 1))})


def test_only_merge_reads_such_a_folder():
    write_ranks("in", [{"w": W}] * 2)
    with pytest.raises(xl.Error, match="`merge --axis` joins them"):
        xl.load("in")


def test_rules_cannot_contradict_a_record():
    write_model("model", {"w": W})
    checkpoint.split("model", "in", ways=2, rules="w=0")
    checkpoint.merge("in", OUT, rules="w=-2", ways=2)
    assert_holds(OUT, {"w": W})
    with pytest.raises(xl.Error, match="record that it was not cut by 'w=1'"):
        checkpoint.merge("in", OUT, rules="w=1")
    with pytest.raises(xl.Error, match="not several ranks"):
        checkpoint.merge("model", OUT, rules="w=0")
