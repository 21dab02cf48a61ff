"""Quantised weights as others publish them: each is one thing, whatever is done to it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

import published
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
from published import COLUMNS, FP8, SAMPLES
from support import assert_same, dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

MODULE, OUT = "layers.0.up_proj", "out.safetensors"
NAME, OTHERS = f"{MODULE}.weight", {"head.weight": np.ones((2, 2), np.float32)}
CUTS = [(name, axis) for name in SAMPLES for axis in (0, 1) if not name.startswith("nf4")]
CUTS.remove(("modelopt fp8 blocks", 0))  # whose rows are one block


def saved(sample, folder="model", **section):
    tensors = sample.tensors(MODULE) | OTHERS
    write_model(folder, tensors, vocab_size=2, quantization_config=sample.section | section)
    return tensors


def transforms(*places):
    uses = [{"targets": ["Linear"], "location": place} for place in places]
    return {"config_groups": {"R1": {"type": "hadamard", "apply": uses}}}


def values_of(source):
    checkpoint.convert(source, OUT, dequantize=True, element_type="f32", overwrite=True)
    return read(OUT)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_values_are_exact_and_rounded_once(rng, monkeypatch, name):
    saved(sample := SAMPLES[name](rng))
    checkpoint.convert("model", "plain", dequantize=True)
    assert_holds("plain/model.safetensors", {NAME: sample.values.astype(dtype_of("bf16"))} | OTHERS)
    assert read_config("plain") == {"vocab_size": 2}
    monkeypatch.setattr(budgets, "BAND_BYTES", 4 * 52)  # so that boxes start within words
    checkpoint.convert("model", OUT, dequantize=True, element_type="f32")
    assert_holds(OUT, {NAME: sample.values} | OTHERS)
    assert checkpoint.diff("model", OUT, dequantize=True) == []
    checkpoint.convert(
        "model", OUT, dequantize=True, element_type="f32", transpose=NAME, overwrite=True
    )
    assert_same(read(OUT)[NAME], sample.values.T)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_glob_for_the_weight_reaches_all_of_it(rng, name):
    saved(sample := SAMPLES[name](rng))
    checkpoint.convert("model", "new", only=NAME, rename={NAME: "x.weight"})
    assert_holds("new/model.safetensors", sample.tensors("x"))
    checkpoint.convert("new", "file.safetensors")
    assert_same(values_of("file.safetensors")["x.weight"], sample.values)
    checkpoint.convert("model", "rest", exclude=NAME)
    assert_holds("rest/model.safetensors", OTHERS)
    assert read_config("rest") == {"vocab_size": 2}
    assert checkpoint.inspect("model", only=NAME).tensors


@pytest.mark.parametrize("name", SAMPLES)
def test_no_cast_touches_a_weights_tensors(rng, name):
    tensors = saved(SAMPLES[name](rng))
    write("lone/file", tensors)
    for source in "model", "lone/file":
        with pytest.raises(xl.Error, match=r"is quantised .* add --dequantize"):
            checkpoint.convert(source, OUT, element_type="f16")
        checkpoint.convert(source, OUT, element_type="f16", keep=NAME, overwrite=True)
        assert_holds(OUT, tensors | {"head.weight": np.ones((2, 2), np.float16)})


@pytest.mark.parametrize(("name", "axis"), CUTS)
def test_each_rank_is_a_model_of_its_own(rng, name, axis):
    tensors = saved(sample := SAMPLES[name](rng))
    granule = 128 if "blocks" in name else [8, 32][axis]
    rule, size = f"{NAME}={axis},granule={granule}", sample.values.shape[axis]
    checkpoint.split("model", "ranks", ways=2, rules=rule)
    edge = -(-size // (2 * granule)) * granule
    for rank, values in zip(
        read_ranks("ranks"), np.split(sample.values, [edge], axis), strict=True
    ):
        write_model("rank", rank, **read_config("ranks"))
        assert_same(values_of("rank")[NAME], values)

    write_ranks("theirs", read_ranks("ranks"))
    for source, options in ("ranks", {}), ("theirs", {"rules": rule, "config": "model"}):
        checkpoint.merge(source, OUT, overwrite=True, **options)
        assert_holds(OUT, tensors)
    checkpoint.split("ranks", "again", ways=2)
    assert contents("again") == contents("ranks")


def test_a_rank_lists_its_own_shape_and_groups_in_a_second_version(rng):
    saved(published.packed(rng))
    checkpoint.split("model", "ranks", ways=3, rules=f"{NAME}=1")
    last = read_ranks("ranks")[2]
    assert last[f"{NAME}_shape"].tolist() == [48, 64]
    assert last[f"{NAME}_g_idx"].tolist() == [0] * 32 + [1] * 32
    record = json.loads(xl.load("ranks/rank-00002-of-00003.safetensors").metadata["xlarray.split"])
    assert (record["version"], record["tensors"][f"{NAME}_shape"]["shifts"]) == (2, [0, 128])


def test_rules_for_stored_tensors_mean_what_they_did(rng):
    saved(published.gptq(rng))
    checkpoint.split("model", "ours", ways=2, rules=f"{NAME}=0")
    checkpoint.split("model", "ranks", ways=2, rules={"*.qweight": 1, "*.qzeros": 1, "*.scales": 1})
    assert contents("ranks") == contents("ours")


def test_ranks_that_count_groups_from_the_wholes_first_are_refused(rng):
    saved(published.gptq(rng))
    checkpoint.split("model", "ranks", ways=2, rules=f"{NAME}=1")
    first, second = read_ranks("ranks")
    write_ranks("theirs", [first, second | {f"{MODULE}.g_idx": second[f"{MODULE}.g_idx"] + 3}])
    with pytest.raises(xl.Error, match=r"in groups .* but it has scales for"):
        checkpoint.merge("theirs", OUT, rules=f"{NAME}=1", config="model")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nf4", {"ways": 2, "rules": "*_proj.*=0"}, "stores it flattened"),
        ("awq", {"ways": 4, "rules": f"{NAME}=0"}, "a cut at 12 falls inside .* granule=8"),
        ("gptq", {"ways": 4, "rules": f"{NAME}=1"}, "a cut at 48 falls inside .* granule=32"),
        ("gptq", {"ways": 2, "rules": "*.scales=1"}, "cut only with its weight"),
        ("packed", {"transpose": NAME}, "no transposed form; add --dequantize"),
        ("awq", {"exclude": "*.qzeros"}, "means nothing"),
        ("gptq reordered", {"exclude": "*.g_idx"}, "means nothing"),
        ("gptq", {"quantize": "w4a16"}, "quantised already; add --dequantize"),
        ("gptq", {"block": (1, 32)}, "only for a source in fp8"),
    ],
)
def test_what_would_ruin_a_weight_is_refused(rng, name, options, message):
    saved(SAMPLES[name](rng))
    with pytest.raises(xl.Error, match=message):
        (checkpoint.split if "ways" in options else checkpoint.convert)("model", "out", **options)
    assert os.listdir() == ["model"]


@pytest.mark.parametrize(
    ("name", "section", "changes", "message"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, {}, "got 'marlin'"),
        ("gptq", {}, {"g_idx": np.full(COLUMNS, 6, np.int32)}, "groups 6 to 6"),
        ("gptq", {}, {"qzeros": np.zeros((6, 3), np.int32)}, "have 2 bits"),
        ("gptq reordered", {}, {"g_idx": None}, "g_idx is missing"),
        ("awq", {"version": "gemv"}, {}, "only gemm"),
        ("awq", {}, {"scales": None}, "if some are in another file"),
        ("packed", {}, {"weight_zero_point": None}, "asymmetric"),
        ("packed", {}, {"weight_shape": np.int64([96, COLUMNS])}, "do not fit weight_shape"),
        ("packed", {"transform_config": transforms("input")}, {}, "rotated"),
        ("nvfp4", {}, {"weight_global_scale": None}, "NVFP4"),
        ("modelopt nvfp4", {}, {"pre_quant_scale": np.ones(3)}, "pre_quant_scale"),
        ("nf4", {}, {"weight.absmax": np.ones(3, np.float32)}, "in blocks of 64"),
    ],
)
def test_a_weight_that_cannot_be_read_is_still_copied(rng, name, section, changes, message):
    sample = SAMPLES[name](rng)
    parts = {part: x for part, x in (sample.parts | changes).items() if x is not None}
    tensors = saved(sample._replace(parts=parts), **section)
    with pytest.raises(xl.Error, match=message):
        values_of("model")
    checkpoint.convert("model", OUT)
    assert_holds(OUT, tensors)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_any_shape_of_any_part_gives_values_or_a_refusal(rng, name):
    sample, refusals = SAMPLES[name](rng), 0
    for part, x in sample.parts.items():
        x = np.asarray(x)
        shapes = [x.ravel()[:0], x.ravel()[:1], x[None], x.T, x.ravel()[0], x.astype(np.int64)]
        for changed in [*shapes, x.astype(np.float32), *([x[1:], x[..., 1:]] if x.ndim else [])]:
            saved(sample._replace(parts=sample.parts | {part: changed}))
            try:
                checkpoint.diff("model", "model", summary=True)
            except xl.Error:
                refusals += 1
    assert refusals >= len(sample.parts)


@pytest.mark.parametrize("section", [{"quant_method": "hqq"}, {"bits": 4}, None])
def test_an_unknown_scheme_is_never_cast_or_cut(section):
    parts = {"weight": np.ones((8, 4), np.int32), "scales": np.ones((8, 2), np.float32)}
    tensors = {f"{MODULE}.{part}": x for part, x in parts.items()}
    write_model("model", tensors, quantization_config=section)
    with pytest.raises(xl.Error, match="is quantised"):
        checkpoint.convert("model", "out", element_type="bf16")
    with pytest.raises(xl.Error, match=r"is read|are read"):
        checkpoint.split("model", "out", ways=2, rules="*=0")
    checkpoint.convert("model", OUT, rename={NAME: "x.weight"})
    assert_holds(OUT, {f"x.{part}": x for part, x in parts.items()})


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [
        ("gptq_v2", "quantize_config.json", None),
        ("modelopt nvfp4", "hf_quant_config.json", "quantization"),
    ],
)
def test_a_side_file_declares_the_scheme_and_stays_true(rng, name, file, key):
    sample = SAMPLES[name](rng)
    write_model("model", sample.tensors(MODULE) | OTHERS, dtype="float32")
    fields = {**sample.section, "exclude_modules": ["head"]}
    del fields["quant_method"]
    Path("model", file).write_text(json.dumps({key: fields} if key else fields))

    checkpoint.convert("model", "copy")
    assert contents("copy") == contents("model") | {
        "model.safetensors": contents("copy")["model.safetensors"]
    }
    checkpoint.convert("model", "new", rename={"*": "model.*"})
    found = json.loads(Path("new", file).read_text())
    assert (found[key] if key else found)["exclude_modules"] == ["model.head"]
    checkpoint.convert("model", "file.safetensors")
    assert_same(values_of("file.safetensors")[NAME], sample.values)
    for folder, options in ("plain", {}), ("other", {"quantize": "fp8_dynamic"}):
        checkpoint.convert("model", folder, dequantize=True, **options)
        assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("target", "expected"), [("re:layers.*", f"model.{MODULE}"), ("re:.*_proj$", "re:.*_proj$")]
)
def test_a_pattern_is_spelt_out_if_it_would_match_other_modules(rng, target, expected):
    sample = published.packed(rng)
    sample.section["config_groups"]["0"]["targets"] = [target]
    sample.section["dynamic"] = {"-:head": {}}
    saved(sample, ignore=["re:he.*", "re:model", "lm_head", "layers"])
    checkpoint.convert("model", "new", rename={"*": "model.*"})
    section = read_config("new")["quantization_config"]
    assert section["config_groups"]["0"]["targets"] == [expected]
    assert section["dynamic"] == {r"-:model\.head$": {}}
    assert section["ignore"] == ["re:he.*", "lm_head", "model.layers", "model.head"]


def test_a_single_file_with_scaled_fp8(rng):
    codes = rng.standard_normal((4, 6)).astype(FP8)
    tensors = {"a.weight": codes, "a.scale_weight": np.float32(3), "a.scale_input": np.float32(1)}
    tensors |= {"b.weight": codes, "scaled_fp8": np.zeros(0, FP8)}
    layers = {"_quantization_metadata": json.dumps({"layers": {"a": "float8_e4m3fn"}})}
    write("in", tensors, layers)
    checkpoint.convert("in", "new", rename={"*": "model.*"})
    assert "model.a" in json.loads(xl.load("new").metadata["_quantization_metadata"])["layers"]
    wide = codes.astype(np.float32)
    values_of("in")
    assert_holds(OUT, {"a.weight": 3 * wide, "b.weight": wide})
    assert xl.load(OUT).metadata == {}


def test_one_scheme_becomes_another_without_rounding_in_between(rng):
    saved(published.awq(rng))
    values_of("model")
    options = {"quantize": "mxfp4a16", "block": (1, 32)}
    checkpoint.convert(OUT, "two.safetensors", **options)
    checkpoint.convert("model", "one.safetensors", dequantize=True, **options)
    assert checkpoint.diff("one.safetensors", "two.safetensors") == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_bitsandbytes_reads_its_own_files_alike(kind, is_nested):
    torch = pytest.importorskip("torch")
    library = pytest.importorskip("bitsandbytes.functional")
    x = torch.randn(130, 200, generator=torch.Generator().manual_seed(0))
    codes, state = library.quantize_4bit(x, quant_type=kind, compress_statistics=is_nested)
    parts = {f"{NAME}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
    xl.save("in.safetensors", {NAME: codes, **parts})
    expected = library.dequantize_4bit(codes, state).numpy()
    np.testing.assert_allclose(values_of("in.safetensors")[NAME], expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_without_a_config_shapes_tell_the_cuts_but_not_the_values(rng, name):
    write("lone.safetensors", saved(SAMPLES[name](rng)))
    for source, folder in ("model", "declared"), ("lone.safetensors", "bare"):
        checkpoint.split(source, folder, ways=2, rules={f"*.{p}": 1 for p in ("q*", "scales")})
    for ours, expected in zip(read_ranks("bare"), read_ranks("declared"), strict=True):
        for key, x in expected.items():
            assert_same(ours[key], x)
    with pytest.raises(xl.Error, match="cannot be read without"):
        values_of("lone.safetensors")


def test_a_glob_for_the_codes_takes_the_weight_and_parting_it_is_refused(rng):
    sample = published.gptq(rng)
    saved(sample)
    checkpoint.convert("model", OUT, only="*.qweight")
    assert_holds(OUT, sample.tensors(MODULE))
    with pytest.raises(xl.Error, match="away from the rest"):
        checkpoint.convert("model", OUT, rename={"*.scales": "*.s"})


@pytest.mark.parametrize("section", [None, {}])
def test_integers_beside_plain_weights_are_not_codes(section):
    integers, x = np.ones((4, 4), np.int32), np.ones((4, 4), np.float32)
    plain = {"a.weight": x, "a.scale": x[0], "logit_scale": x[0, 0]}
    others = dict.fromkeys(["a.weight_order", "a.table", "weight_idx"], integers)
    write_model("model", plain | others, quantization_config=section)
    checkpoint.convert("model", OUT, element_type="f16")
    assert_holds(OUT, {key: x.astype(np.float16) for key, x in plain.items()} | others)


def test_a_stale_side_file_of_another_scheme_is_not_read(rng):
    saved(SAMPLES["packed"](rng))
    expected = values_of("model")[NAME].copy()
    Path("model/quant_config.json").write_text("[1]")
    assert_same(values_of("model")[NAME], expected)
