"""split, against NumPy's indexing, and the way back."""

import itertools
import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint import Rule
from xlarray.engine import budgets

from model_files import assert_holds, contents, numbered, read_ranks, rows_held, write, write_model
from support import assert_same, random_array

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def split_rows(size, ways, rule):
    write("in", {"w": numbered(size)})
    checkpoint.split("in", "out", ways=ways, rules=rule)
    return rows_held("out", "w")


@pytest.mark.parametrize(
    ("size", "rule", "expected"),
    [
        (7, "w=0", [[0, 1, 2], [3, 4, 5], [6]]),
        (7, "w=-2,granule=4", [[0, 1, 2, 3], [4, 5, 6]]),
        (12, "w=0,segments=8+2+2", [[0, 1, 2, 3, 8, 10], [4, 5, 6, 7, 9, 11]]),
        (9, "w=0,segments=6+3,granule=4+1", [[0, 1, 2, 3, 6, 7], [4, 5, 8]]),
        (4, "w=0,segments=2+2,replicate=1", [[0, 2, 3], [1, 2, 3]]),
        (6, "w=0,segments=4+2,granule=1,replicate=1", [[0, 4], [1, 4], [2, 5], [3, 5]]),
        (4, "w=0, granule=2, replicate", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        (4, "w=0,granule=2,replicate", [[0, 1], [2, 3]]),
    ],
)
def test_what_each_rank_holds(size, rule, expected):
    assert split_rows(size, len(expected), rule) == expected
    assert checkpoint.diff("in", "out") == []


def test_a_granule_leaves_the_last_rank_short():
    assert list(map(len, split_rows(576, 4, Rule("w", 0, granule=32)))) == [160, 160, 160, 96]


def dealt(segments, granule, ways):
    """Each rank's indices, by handing out granules one at a time."""
    ranks, indices = [[] for _ in range(ways)], iter(range(sum(segments)))
    for length in segments:
        own = list(itertools.islice(indices, length))
        granules = [own[at : at + granule] for at in range(0, length, granule)]
        share = next(n for n in itertools.count() if n * ways >= len(granules))
        if share * (ways - 1) >= len(granules):
            return None
        for position, members in enumerate(granules):
            ranks[position // share] += members
    return ranks


@pytest.mark.usefixtures("as_if_large")
def test_any_rule_from_n_ways_to_m_and_back(rng, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 400)
    outcomes = []
    for case in range(30):
        segments, granule = rng.integers(3, 30, rng.integers(1, 4)).tolist(), rng.integers(1, 4)
        others = rng.integers(1, 6, rng.integers(3)).tolist()
        axis = rng.integers(len(others) + 1)
        x = random_array(rng, "bf16", (*others[:axis], sum(segments), *others[axis:]))
        tensors = {"w": x, "scalar": np.int64(case), "none": np.zeros((0, 3), np.float32)}
        write(source := f"{case}.safetensors", tensors, {"k": "v"})
        rules = [Rule("w", axis, segments=segments, granule=granule)]
        for ways in rng.choice(np.arange(1, 5), 2, replace=False):
            expected, target = dealt(segments, granule, ways), f"{case}-{ways}"
            outcomes.append(expected is None)
            if expected is None:
                with pytest.raises(xl.Error, match=r"would leave rank \d empty"):
                    checkpoint.split(source, target, ways=ways, rules=rules)
                continue
            checkpoint.split(source, target, ways=ways, rules=rules)
            for path, held in zip(sorted(Path(target).iterdir()), expected, strict=True):
                assert_holds(path, tensors | {"w": x.take(held, axis)})
            source, rules = target, ()
        checkpoint.merge(source, "back.safetensors", overwrite=True)
        assert_holds("back.safetensors", tensors)
        assert xl.load("back.safetensors").metadata == {"k": "v"}
    assert 0 < sum(outcomes) < 30


def test_splitting_again_gives_the_bytes_of_splitting_once(rng):
    write_model("model", {"a": numbered(12, 6), "b": numbered(6, 6), "c": numbered(2)})
    checkpoint.split("model", "three", ways=3, rules={"a": 0, "b": 0})
    checkpoint.split("three", "again", ways=2, rules="b=1")
    checkpoint.split("model", "once", ways=2, rules=["b=1", "[ab]=0"])
    assert contents("again") == contents("once")
    assert_same(xl.load("again")["b"], numbered(6, 6))


def test_packed_floats_are_cut_within_bytes(rng):
    x = random_array(rng, "f4e2m1fn", (4, 9))
    xl.save("in", {"w": x})
    checkpoint.split("in", "out", ways=3, rules="w=1")
    for path, part in zip(sorted(Path("out").iterdir()), np.hsplit(x, 3), strict=True):
        assert_same(xl.load(path)["w"], part)
    checkpoint.merge("out", "back.safetensors")
    assert Path("back.safetensors").read_bytes() == Path("in").read_bytes()


def record_of(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["xlarray.split"])


def test_version_1_of_the_record_is_written():
    write("in", {"w": numbered(6), "b": numbered(1)})
    checkpoint.split("in", "out", ways=2, rules="w=0,segments=4+2")
    record = record_of("out/rank-00001-of-00002.safetensors")
    assert record.pop("source") == record_of("out/rank-00000-of-00002.safetensors")["source"]
    pieces = [[[2, 0], [2, 2], [0, 0]], [[5, 0], [1, 2], [2, 0]]]
    cut = {"dimensions": [6, 2], "pieces": pieces, "rule": "0,segments=4+2"}
    assert record == {"version": 1, "rank": 1, "ways": 2, "tensors": {"w": cut}}


X = np.arange(16, dtype=np.float32).reshape(4, 4)


def write_quarters(cut=None, **fields):
    """By hand, as another program would. `cut` and `fields` change the last rank's record."""
    for rank, (row, column) in enumerate(itertools.product([0, 2], repeat=2)):
        own = {"dimensions": [4, 4], "pieces": [[[row, column], [2, 2], [0, 0]]], "rule": None}
        record = {"version": 1, "rank": rank, "ways": 4, "source": "", "later": 0}
        record["tensors"] = {"w": own | (cut or {}) if rank == 3 else own}
        metadata = {"xlarray.split": json.dumps(record | fields if rank == 3 else record)}
        write(f"in/{9 - rank}.safetensors", {"w": X[row:, column:][:2, :2]}, metadata)


def test_version_1_of_the_record_is_read():
    write_quarters()
    assert_same(xl.load("in")["w"], X)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("has version 3, and this release reads versions 1 and 2", {"version": 3}),
        ("damaged", {"rank": 4}),
        ("damaged", {"cut": {"pieces": [[[2], [2], [0]]]}}),
        ("damaged", {"cut": {"pieces": [[[2, -2], [2, 2], [0, 0]]]}}),
        ("are both rank 0", {"rank": 0}),
        ("one of 5 ranks", {"ways": 5}),
        ("split from different checkpoints", {"source": "other"}),
        (r"it is f32\[4,4\] in 9.safetensors, but f32\[2,2\]", {"tensors": {}}),
        ("lies outside", {"cut": {"pieces": [[[3, 3], [2, 2], [0, 0]]]}}),
        (r"should be f32\[3,2\]", {"cut": {"pieces": [[[2, 2], [2, 2], [1, 0]]]}}),
        ("no rank holds", {"cut": {"pieces": []}}),
    ],
)
def test_a_record_that_is_untrue_is_refused(message, changes):
    write_quarters(**changes)
    with pytest.raises(xl.Error, match=message):
        xl.load("in")


READERS = {
    "merge": lambda: checkpoint.merge("out", "result"),
    "split": lambda: checkpoint.split("out", "result", ways=2),
    "convert": lambda: checkpoint.convert("out", "result"),
    "diff": lambda: checkpoint.diff("in", "out"),
    "inspect": lambda: checkpoint.inspect("out", hashes=True),
    "load": lambda: dict(xl.load("out")),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_missing_rank_and_a_wrong_replica_are_named(reader):
    split_rows(8, 4, "w=0,segments=4+4,granule=1+2,replicate=1")
    path = Path("out/rank-00003-of-00004.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(xl.Error, match=r"'w': .* rank-00002-of.* and rank-00003-of.* disagree"):
        READERS[reader]()
    os.remove("out/rank-00001-of-00004.safetensors")
    with pytest.raises(xl.Error, match=r"rank 1 of 4 is missing \(rank-00001-of-00004"):
        READERS[reader]()
    assert sorted(os.listdir()) == ["in", "out"]


def test_ranks_of_two_checkpoints_do_not_mix():
    split_rows(4, 2, "w=0")
    write("other", {"w": -numbered(4)})
    checkpoint.split("other", "second", ways=2, rules="w=0")
    shutil.copy("second/rank-00001-of-00002.safetensors", "out")
    with pytest.raises(xl.Error, match="different checkpoints"):
        checkpoint.merge("out", "result")


def test_ranks_can_be_cast_one_by_one_but_not_transposed():
    split_rows(4, 2, "w=0")
    for path in Path("out").iterdir():
        checkpoint.convert(path, path, element_type="f16")
    assert_same(xl.load("out")["w"], numbered(4).astype(np.float16))
    with pytest.raises(xl.Error, match="one of a model's several files"):
        checkpoint.convert(path, path, transpose="w")
    checkpoint.convert(path, "transposed.safetensors", transpose="w")
    Path("transposed.safetensors").replace(path)
    with pytest.raises(xl.Error, match="is missing"):
        xl.load("out")


@pytest.mark.parametrize(
    ("ways", "rule", "message"),
    [
        (4, "w=0", "axis 0 has size 6, so 4 ways would leave rank 3 empty"),
        (4, "w=0,segments=4+2", "segment 1 .* rank 2 empty.*add replicate=1 to the rule"),
        (4, "w=0,granule=2,replicate", "replicate it whole, with a granule of 6"),
        (2, "w=0,segments=4+4", "add up to 8, but axis 0 has size 6"),
        (2, "w=2", "has no axis 2"),
        (2, "v=0", "no tensor matches 'v'"),
        (2, "w", "a rule is GLOB=AXIS"),
        (2, "w=0,granules=2", "a rule is GLOB=AXIS"),
        (2, "w=0,granule=2,granule=2", "twice"),
        (2, "w=0,granule=0", "granule"),
        (2, "w=0,granule=1+1", "one for each segment"),
        (2, "w=0,segments=3+3,replicate=2", "from 0 to 1"),
        (2, [0], "expected a rule"),
        (0, "w=0", "number of ways"),
        (10**9, (), "at most 4,096 ways"),
    ],
)
def test_refusals(ways, rule, message):
    with pytest.raises(xl.Error, match=message):
        split_rows(6, ways, rule)
    assert os.listdir() == ["in"]


def test_a_rule_reads_back_its_text():
    rule = Rule("a=b,*", -1, segments=[8, 2, 2], granule=2, replicate=[2, 1])
    assert str(rule) == "a=b,*=-1,segments=8+2+2,granule=2,replicate=1+2"
    assert Rule.parse(str(rule)) == rule


def test_a_fused_weight_without_segments_gets_a_warning():
    write("in", {"h.0.qkv_proj.weight": numbered(6)})
    with pytest.warns(RuntimeWarning, match="named like a fused weight"):
        checkpoint.split("in", "warned", ways=2, rules="*=0")
    checkpoint.split("in", "other axis", ways=2, rules="*=1")
    checkpoint.split("in", "one matrix", ways=2, rules="*=0,segments=6")


def test_stacked_experts_are_fused_within_each_expert():
    write("in", {"mlp.experts.gate_up_proj": np.ones((2, 4, 4), np.float32)})
    for axis in 1, -1:
        with pytest.warns(RuntimeWarning, match="named like a fused weight"):
            checkpoint.split("in", f"axis {axis}", ways=2, rules=f"*={axis}")
    with warnings.catch_warnings(action="error"):
        checkpoint.split("in", "by experts", ways=2, rules="*=0")


WIDTH = 4
ATTENTION = ["*q_proj*=0", "*[kv]_proj*=0,replicate", "*o_proj*=1"]


def write_attention(queries, groups):
    q, kv = numbered(queries * WIDTH), numbered(groups * WIDTH)
    tensors = {"q_proj": q, "k_proj": kv, "v_proj": kv, "o_proj": q.T}
    write_model(
        f"{queries}-{groups}",
        {f"attention.{name}.weight": x for name, x in tensors.items()},
        num_attention_heads=queries,
        num_key_value_heads=groups,
        hidden_size=queries * WIDTH,
    )
    return f"{queries}-{groups}"


def test_every_rank_can_attend_on_its_own_or_the_split_is_refused():
    accepted = set()
    for queries, groups in (9, 3), (14, 2), (8, 2), (4, 1), (5, 5):
        source = write_attention(queries, groups)
        for ways in range(2, 9):
            try:
                checkpoint.split(source, target := f"{source}-{ways}", ways=ways, rules=ATTENTION)
            except xl.Error:
                continue
            accepted.add((queries, ways))
            for rank in read_ranks(target):
                q, k, v, o = (rank[f"attention.{name}_proj.weight"] for name in "qkvo")
                heads, kv_heads = (x[:, 0].reshape(-1, WIDTH) // WIDTH for x in (q, k))
                assert (heads[:, 0] == heads.T).all()
                assert {*heads.ravel() // (queries // groups)} == {*kv_heads.ravel()}
                assert_same(o, q.T)
                assert_same(v, k)
    assert accepted >= {(9, 2), (9, 3), (14, 2), (8, 4), (8, 8), (4, 4), (5, 2)}


def test_heads_stay_whole_when_splitting_again():
    checkpoint.split(write_attention(9, 3), "three", ways=3, rules=ATTENTION)
    checkpoint.split("three", "two", ways=2)
    assert list(map(len, rows_held("two", "attention.q_proj.weight"))) == [24, 12]
    assert list(map(len, rows_held("two", "attention.k_proj.weight"))) == [8, 4]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("*q_proj*=0,granule=6", "a cut at 18 falls inside an attention head of 4"),
        ("*o_proj*=-1,granule=1", "inside an attention head"),
        ("*q_proj*=0,granule=4", "rank 1 .* without their KV head, number 1 of .*k_proj"),
    ],
)
def test_a_granule_cannot_break_attention(rule, message):
    with pytest.raises(xl.Error, match=message):
        checkpoint.split(write_attention(9, 3), "out", ways=2, rules=[rule, *ATTENTION])


def test_a_lone_file_does_not_break_the_heads_of_the_config_beside_it():
    path = Path(write_attention(9, 3), "model.safetensors")
    with pytest.raises(xl.Error, match="inside an attention head of 4; split the folder"):
        checkpoint.split(path, "two", ways=2, rules="*q_proj*=0")
    checkpoint.split(path, "three", ways=3, rules="*q_proj*=0")
    checkpoint.split(path.rename("moved.safetensors"), "two", ways=2, rules="*q_proj*=0")
    assert list(map(len, rows_held("two", "attention.q_proj.weight"))) == [18, 18]


LLAMA = {"num_attention_heads": 3, "head_dim": 4}
LATENT = {"num_attention_heads": 3, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 4}


@pytest.mark.parametrize(
    ("config", "name", "size", "rule", "first_share"),
    [
        (LLAMA, "a.qkv_proj.weight", 36, "0,segments=12+12+12", 24),
        ({"n_head": 3, "n_embd": 12}, "attn.c_proj.weight", 12, "0", 8),
        ({"n_head": 3, "n_embd": 12}, "mlp.c_proj.weight", 12, "0", 6),
        ({"num_attention_heads": "3", "head_dim": 4.0}, "a.q_proj.weight", 12, "0", 8),
        ({"text_config": LLAMA}, "a.query.weight", 12, "0", 8),
        ({"vision_config": LLAMA}, "a.k_proj.weight", 12, "0", 8),
        (LLAMA, "another.q_proj.weight", 20, "0", 10),
        (LATENT, "a.q_b_proj.weight", 18, "0", 12),
        (LATENT, "a.kv_b_proj.weight", 24, "0", 16),
        ({"num_attention_heads": [3], "text_config": 1}, "a.q_proj.weight", 12, "0", 6),
    ],
)
def test_heads_of_other_families(config, name, size, rule, first_share):
    write_model("model", {name: numbered(size)}, **config)
    checkpoint.split("model", "out", ways=2, rules=f"*={rule}")
    assert len(rows_held("out", name)[0]) == first_share
