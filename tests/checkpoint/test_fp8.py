"""Block-fp8 checkpoints, against the convention's formulas in NumPy."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from model_files import (
    assert_holds,
    contents,
    read,
    read_config,
    read_ranks,
    write,
    write_model,
    write_ranks,
)
from support import assert_same, dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

BF16, FP8, E8M0 = map(dtype_of, ["bf16", "f8e4m3fn", "f8e8m0fnu"])
NAME, SCALES, OUT = "up.weight", "up.weight_scale_inv", "out.safetensors"


def spread(scales, block, dimensions):
    repeated = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)
    return repeated[..., : dimensions[-2], : dimensions[-1]]


def quantized(x, block=(128, 128), powers_of_two=False):
    peaks = np.abs(x := x.astype(np.float32))
    for axis, extent in zip((-2, -1), block, strict=True):
        peaks = np.maximum.reduceat(peaks, np.arange(0, x.shape[axis], extent), axis)
    scales = peaks / np.float32(448)
    if powers_of_two:
        scales = np.exp2(np.ceil(np.log2(peaks.astype(float) / 448))).astype(E8M0)
    codes = (x / spread(scales, block, x.shape)).clip(-448, 448).astype(FP8)
    return {NAME: codes, SCALES: scales}


def restored(tensors, block=(128, 128), dtype=BF16):
    codes, scales = tensors[NAME].astype(np.float32), tensors[SCALES]
    return {NAME: (codes * spread(scales, block, codes.shape)).astype(dtype)}


def write_fp8(folder, tensors, block=(4, 8), **section):
    section = {"quant_method": "fp8", "weight_block_size": block} | section
    write_model(folder, tensors, quantization_config=section)


@pytest.fixture
def x(rng):
    return (rng.standard_normal((22, 36)) * np.exp2(rng.integers(-6, 6, (22, 1)))).astype(BF16)


@pytest.fixture
def fp8(x):
    """The tensors of the folder "fp8", in blocks of 4 by 8."""
    write_fp8("fp8", tensors := quantized(x, (4, 8)))
    return tensors


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_there_and_back_with_partial_blocks(rng, monkeypatch, scale_format):
    monkeypatch.setattr(budgets, "BAND_BYTES", 80_000)
    x = rng.standard_normal((300, 330)).astype(BF16)
    others = {"embed_tokens.weight": x, "norm.weight": x[0]}
    write_model("model", {NAME: x} | others, vocab_size=300)
    checkpoint.convert("model", "fp8", quantize="fp8", scale_format=scale_format)
    expected = quantized(x, powers_of_two=scale_format == "ue8m0")
    assert_holds("fp8/model.safetensors", expected | others)
    assert read_config("fp8")["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["embed_tokens", "lm_head"],
    } | ({"scale_fmt": "ue8m0"} if scale_format == "ue8m0" else {})

    checkpoint.convert("fp8", "back", dequantize=True)
    assert_holds("back/model.safetensors", restored(expected) | others)
    assert read_config("back") == {"vocab_size": 300}
    assert checkpoint.diff("fp8", "back", dequantize=True, rtol=2**-8) == []


def test_only_linear_weights_are_quantised(x):
    linear = """model.layers.0.self_attn.q_proj model.layers.0.mlp.gate_proj h.0.mlp.c_fc
        model.layers.0.mlp.experts.1.w1 model.layers.0.mlp.shared_experts.up_proj
        bert.encoder.layer.0.output.dense"""
    others = """model.embed_tokens lm_head output transformer.wte transformer.wpe shared score
        model.layers.0.mlp.gate model.layers.0.block_sparse_moe.gate model.layers.0.mlp.router
        model.layers.0.mlp.shared_expert_gate model.layers.1.shared_head.head kept"""
    tensors = {f"{name}.weight": x for name in (linear + " " + others).split()}
    tensors |= {"conv.weight": x[None], "ids.weight": np.eye(2, dtype=np.int64), "h.0.bias": x}
    write_model("model", tensors)
    checkpoint.convert("model", "fp8", quantize="fp8", keep="kept.*")
    found = read("fp8/model.safetensors")
    assert {n for n in found if found[n].dtype == FP8} == {f"{n}.weight" for n in linear.split()}
    listed = read_config("fp8")["quantization_config"]["modules_to_not_convert"]
    assert listed == sorted([*others.split(), "conv", "ids"])


def test_a_lone_file_remembers_its_block(x):
    write("in", {NAME: x})
    checkpoint.convert("in", "in", quantize="fp8", block=(4, 8), transpose=NAME)
    assert_holds("in", expected := quantized(x.T, (4, 8)))
    checkpoint.convert("in", "folder/")
    assert read_config("folder")["quantization_config"]["weight_block_size"] == [4, 8]
    checkpoint.convert("in", "in", dequantize=True)
    assert_holds("in", restored(expected, (4, 8)))
    assert xl.load("in").metadata == {}


def test_a_block_can_be_given_and_recorded(fp8):
    write("in", fp8)
    with pytest.raises(xl.Error, match="does not fit weight_block_size"):
        checkpoint.convert("in", OUT, dequantize=True)
    checkpoint.convert("in", "in", block=(4, 8))
    for source in "in", "fp8/model.safetensors":
        checkpoint.convert(source, OUT, dequantize=True, overwrite=True)
        assert_holds(OUT, restored(fp8, (4, 8)))


def test_the_section_may_be_in_the_language_model_s_config(fp8):
    write_model("towers", fp8, text_config=read_config("fp8") | {"vocab_size": 9})
    checkpoint.convert("towers", "copy")
    assert read_config("copy") == read_config("towers")
    checkpoint.convert("towers", "back", dequantize=True)
    assert_holds("back/model.safetensors", restored(fp8, (4, 8)))
    assert read_config("back") == {"text_config": {"vocab_size": 9}}


def test_the_result_has_the_type_of_the_model(fp8):
    Path("fp8/config.json").write_text(json.dumps(read_config("fp8") | {"torch_dtype": "float32"}))
    checkpoint.convert("fp8", OUT, dequantize=True)
    assert_holds(OUT, restored(fp8, (4, 8), np.float32))
    checkpoint.convert("fp8", "back", dequantize=True, element_type="bf16")
    assert_holds("back/model.safetensors", restored(fp8, (4, 8)))
    assert read_config("back") == {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize("name", [SCALES, "up.weight_scale", "up.scale", "up.scale_weight"])
@pytest.mark.parametrize("kind", ["bytes", "experts", "rows", "one"])
def test_scales_as_others_store_them(x, name, kind):
    block = {"rows": (1, 36), "one": (22, 36)}.get(kind, (4, 8))
    tensors = quantized(np.stack([x, x[::-1]]) if kind == "experts" else x, block, kind == "bytes")
    scales = tensors[SCALES].view(np.uint8) if kind == "bytes" else tensors[SCALES]
    stored = {NAME: tensors[NAME], name: scales[0, 0] if kind == "one" else scales}
    write_fp8("fp8", stored, scale_fmt="ue8m0" if kind == "bytes" else None)
    checkpoint.convert("fp8", OUT, dequantize=True)
    assert_holds(OUT, restored(tensors, block))
    os.remove("fp8/config.json")
    with pytest.raises(xl.Error, match="a plain cast would ignore its scale"):
        checkpoint.convert("fp8/model.safetensors", OUT, element_type="bf16")


def test_a_weight_and_its_scales_in_different_files(fp8):
    os.remove("fp8/model.safetensors")
    write_ranks("fp8", [{name: x} for name, x in fp8.items()])
    files = {NAME: "part0.safetensors", SCALES: "part1.safetensors"}
    Path("fp8/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    checkpoint.convert("fp8", OUT, dequantize=True)
    assert_holds(OUT, restored(fp8, (4, 8)))
    with pytest.raises(xl.Error, match="give the whole folder"):
        checkpoint.convert("fp8/part0.safetensors", OUT, dequantize=True)
    with pytest.raises(xl.Error, match="a plain cast would ignore its scale"):
        checkpoint.convert("fp8/part0.safetensors", OUT, element_type="bf16")


def test_scales_follow_a_transposition_and_a_new_name(fp8):
    checkpoint.convert("fp8", "out", only=NAME, transpose=NAME, rename={NAME: "down.weight"})
    expected = {name.replace("up", "down"): x.T for name, x in fp8.items()}
    assert_holds("out/model.safetensors", expected)
    assert read_config("out")["quantization_config"]["weight_block_size"] == [8, 4]


@pytest.mark.parametrize(
    ("rule", "held"),
    [
        ("0,granule=4", [np.r_[:12], np.r_[12:22]]),
        ("1,granule=8", [np.r_[:16], np.r_[16:32], np.r_[32:36]]),
        ("0,segments=8+14,granule=4", [np.r_[:4, 8:16], np.r_[4:8, 16:22]]),
    ],
)
def test_each_rank_dequantises_on_its_own(fp8, rule, held):
    checkpoint.split("fp8", "ranks", ways=len(held), rules=f"up.*={rule}")
    ranks, whole = read_ranks("ranks"), restored(fp8, (4, 8))[NAME]
    for rank, indices in zip(ranks, held, strict=True):
        assert_same(restored(rank, (4, 8))[NAME], whole.take(indices, int(rule[0])))
    checkpoint.convert("ranks", OUT, dequantize=True)
    assert_holds(OUT, {NAME: whole})

    write_ranks("theirs", ranks)
    Path("theirs/config.json").write_bytes(contents("ranks")["config.json"])
    for source, rules in ("ranks", ()), ("theirs", f"{NAME}={rule}"):
        checkpoint.merge(source, OUT, rules=rules, ways=len(ranks), overwrite=True)
        assert_holds(OUT, fp8)


def test_one_scale_goes_to_every_rank_and_must_agree(x):
    tensors = quantized(x, x.shape)
    write_fp8("fp8", tensors, None)
    checkpoint.split("fp8", "ranks", ways=2, rules="up.*=0")
    assert [rank[SCALES] for rank in read_ranks("ranks")] == [tensors[SCALES]] * 2
    write_ranks("theirs", [quantized(half, x.shape) for half in (x, x / 2)])
    Path("theirs/config.json").write_bytes(contents("fp8")["config.json"])
    with pytest.raises(xl.Error, match=r"weight_scale_inv': its replicas .* disagree"):
        checkpoint.merge("theirs", OUT, rules=f"{NAME}=0", ways=2)


def test_no_cut_falls_inside_a_block(x, fp8):
    with pytest.raises(xl.Error, match=r"a cut at 11 falls inside .* block of 4.*granule=4"):
        checkpoint.split("fp8", "out", ways=2, rules=f"{NAME}=0")
    with pytest.raises(xl.Error, match="cut only with its weight"):
        checkpoint.split("fp8", "out", ways=2, rules=f"{SCALES}=0")
    write_ranks("theirs", [quantized(x)] * 2)
    with pytest.raises(xl.Error, match="a cut at 22 falls inside a quantisation block of 128"):
        checkpoint.merge("theirs", OUT, rules=f"{NAME}=0")


@pytest.mark.parametrize(
    ("options", "section", "message"),
    [
        ({"element_type": "bf16"}, {}, "a plain cast would ignore its scale; add --dequantize"),
        ({"quantize": "fp8"}, {}, "quantised already"),
        ({"quantize": "int4"}, {}, "got 'int4'"),
        ({"keep": "*"}, {}, "only for quantising"),
        ({"block": (2, 2)}, {}, r"with scales f32\[6,5\], so its blocks are not 2x2"),
        ({"exclude": SCALES}, {}, "means nothing"),
        ({"transpose": SCALES}, {}, "only with its weight"),
        ({"dequantize": True, "element_type": "s8"}, {}, "need a floating type"),
        ({"dequantize": True}, {"quant_method": "hqq"}, "says 'hqq'"),
        ({"dequantize": True}, {"scale_fmt": "e4m3"}, "got 'e4m3'"),
        ({"dequantize": True}, {"weight_block_size": [8, 4]}, "does not fit"),
        ({"dequantize": True}, {"weight_block_size": [0, 4]}, "two positive integers"),
    ],
)
def test_refusals_of_a_quantised_checkpoint(fp8, options, section, message):
    write_fp8("fp8", fp8, **section)
    with pytest.raises(xl.Error, match=message):
        checkpoint.convert("fp8", "out", **options)
    assert os.listdir() == ["fp8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "fp8", "block": (4, 8)}, r"block at \[8, 16\] holds NaN or infinity"),
        ({"quantize": "fp8", "keep": "*"}, "nothing to quantise"),
        ({"quantize": "fp8", "block": (4,)}, "a height and a width"),
        ({"quantize": "fp8", "block": (1 << 20, 1 << 20)}, "at most"),
        ({"quantize": "fp8", "scale_format": "half"}, "got 'half'"),
        ({"dequantize": True}, "nothing to dequantise"),
        ({"block": (4, 4)}, "no weight is quantised"),
    ],
)
def test_refusals_of_a_plain_checkpoint(x, options, message):
    x[9, 20] = np.inf
    write_model("model", {NAME: x})
    with pytest.raises(xl.Error, match=message):
        checkpoint.convert("model", "out", **options)
    assert os.listdir() == ["model"]


def test_diff_compares_the_scales_of_a_chosen_weight(x, fp8):
    write_fp8("twice", quantized(2 * x, (4, 8)))
    (found,) = checkpoint.diff("fp8", "twice", only=NAME)
    assert (found.name, found.changed) == (SCALES, 30)
    assert [d.name for d in checkpoint.diff("fp8", "twice", only=NAME, dequantize=True)] == [NAME]
    assert checkpoint.diff("fp8", "twice", exclude=SCALES) == []


def test_dequantising_saturates_if_asked(rng):
    tensors = quantized(rng.standard_normal((8, 64)) * 30_000, (4, 8))
    write_fp8("in", tensors)
    checkpoint.convert("in", OUT, dequantize=True, element_type="f16", saturate=True)
    exact = restored(tensors, (4, 8), np.float32)[NAME]
    assert abs(exact).max() > 65520
    assert_holds(OUT, {NAME: exact.clip(-65504, 65504).astype(np.float16)})
