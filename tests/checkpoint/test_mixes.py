"""Quantising a GGUF: whole files against llama-quantize's, and digests that it has confirmed."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.schemes.mixes import MIXES
from xlarray.engine import budgets

import llama_cpp
from llama_cpp import digest, noise, read, sums_for, types_in, write, write_matrix, write_model
from support import assert_same, mutations

pytestmark = [
    pytest.mark.usefixtures("in_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*not whole blocks"),
]

MODELS = {
    "dense": {"layers": 17},
    "tied, without shared heads": {"tied": True, "heads": (8, 8)},
    "4 experts": {"experts": 4},
    "8 experts": {"experts": 8, "layers": 2},
    "falcon": {"architecture": "falcon", "layers": 17},
    "70B": {"layers": 80},
    "narrow": {"width": 96, "layers": 4},
}
NEEDY = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq2_m iq3_xxs iq3_xs q2_k_s".split()  # noqa: SIM905
SMALL = {*NEEDY, "iq3_s", "iq3_m"}
USUAL = MIXES.keys() - SMALL
# Of a model's files in the usual and the small mixes, without an importance matrix and with one.
DIGESTS = {
    "dense": ("a449fd5ef0cad353", "290856fecc4d49e2"),
    "tied, without shared heads": ("3428ccfc280de277", "9f63a2070daf8bac"),
    "4 experts": ("3e8f68f53d17456b", "04bc79dab704cd49"),
    "8 experts": ("0ffd0b99c9a555a7", "585d9ee96c8ae54a"),
    "falcon": ("93afb6c751e9f0fe", "cf601ec543af3d39"),
    "70B": ("ce260afcb5536ddb", "dadd203c13b6066a"),
    "narrow": ("757cc7f6406fa916", "b02a4e0fa7181dc1"),
}


def write_older_matrix(path, sums, ending=struct.pack("<ii4s", 3, 4, b"text")):  # noqa: B008
    entries = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, rows.size) + rows.tobytes()
        for name, (rows, _) in sums.items()
    ]
    Path(path).write_bytes(struct.pack("<i", len(sums)) + b"".join(entries) + ending)
    return path


def ours(mix, **options):
    checkpoint.convert("in.gguf", "ours.gguf", quantize=mix, overwrite=True, **options)
    return Path("ours.gguf").read_bytes()


def theirs(mix, *words, imatrix=None):
    matrix = ("--imatrix", imatrix) if imatrix else ()
    llama_cpp.run("quantize", *matrix, *words, "in.gguf", "theirs.gguf", mix, 1)
    return Path("theirs.gguf").read_bytes()


def in_all_mixes(model, quantize, mixes):
    write_matrix("matrix", sums_for(write_model("in.gguf", **MODELS[model])))
    files = [quantize(mix) for mix in sorted(mixes) if mix not in NEEDY]
    weighted = [quantize(mix, imatrix="matrix") for mix in sorted(mixes) if "q" in mix]
    return digest(*files, *weighted)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_the_files_are_those_that_llama_quantize_confirmed(model):
    assert tuple(in_all_mixes(model, ours, mixes) for mixes in (USUAL, SMALL)) == DIGESTS[model]


@llama_cpp.needed
@pytest.mark.parametrize("model", MODELS)
def test_llama_quantize_confirms_them(model):
    assert in_all_mixes(model, theirs, USUAL) == DIGESTS[model][0]
    if model == "dense":  # it takes most of a minute to build its tables for these
        assert in_all_mixes(model, theirs, SMALL) == DIGESTS[model][1]


@llama_cpp.needed
def test_the_options_are_llama_quantizes():
    sums = sums_for(write_model("in.gguf", experts=4))
    assert ours("Q4_K", pure=True) == theirs("q4_k_m", "--pure")
    types = {"blk.[01].attn_v.*": "Q8_0", "output.weight": "f16", "*exps*": "iq4_nl"}
    words = "--tensor-type", r"blk\.[01]\.attn_v=q8_0", "--tensor-type", "exps=iq4_nl"
    assert ours("q4_k_m", tensor_types=types) == theirs(
        "q4_k_m", *words, "--output-tensor-type", "f16"
    )
    for matrix in write_older_matrix("older", sums), write_older_matrix("oldest", sums, b""):
        assert ours("q3_k_m", imatrix=matrix) == theirs("q3_k_m", imatrix=matrix)
    os.replace("theirs.gguf", "in.gguf")
    assert ours("q4_k_s", dequantize=True) == theirs("q4_k_s", "--allow-requantize")


def test_chosen_types_go_before_kept_tensors_and_those_before_the_mix():
    write_model("in.gguf", layers=1)
    ours(
        "q5_k_m", pure=True, keep="*attn*", tensor_types={"*attn_k*": "q8_0", "*attn_[kv]*": "f32"}
    )
    types = types_in("ours.gguf")
    found = [types[f"blk.0.{name}.weight"] for name in ("attn_q", "attn_k", "attn_v", "ffn_down")]
    assert (found, types["output.weight"]) == (["f16", "q8_0", "f32", "q5_k"], "q5_k")


@pytest.mark.parametrize("save", [write_matrix, write_older_matrix])
def test_each_expert_is_encoded_with_its_own_importance(save):
    sums, name = sums_for(write_model("in.gguf", layers=1, experts=8)), "blk.0.ffn_down_exps.weight"
    ours("q4_k_s", imatrix=save("matrix", sums))
    source, (rows, counts) = read("in.gguf")[1][name].data, sums[name]
    counts = counts if save is write_matrix else np.full(8, 3, np.float32)
    for expert, found in enumerate(read("ours.gguf")[1][name].data):
        importance = rows[expert] / counts[expert] if counts[expert] else np.ones(256, np.float32)
        assert_same(found, xl.encode(source[expert], "q4_k", importance=importance))


@pytest.mark.parametrize("mix", NEEDY)
def test_a_mix_that_needs_importance_asks_for_it(mix):
    sums = sums_for(write_model("in.gguf", layers=1))
    with pytest.raises(xl.Error, match=f"{mix.upper()} has tensors in .* --imatrix"):
        ours(mix)
    del sums["blk.0.attn_q.weight"]
    with pytest.raises(xl.Error, match=r"no weights for 'blk.0.attn_q.weight', .* --tensor-type"):
        ours(mix, imatrix=write_matrix("matrix", sums))
    assert "ours.gguf" not in os.listdir()
    with pytest.warns(RuntimeWarning, match="quantised without"):
        ours(mix, imatrix="matrix", tensor_types={"*attn_q*": "q4_k"})


def test_a_run_of_zeros_does_not_spoil_iq3_s_as_it_does_in_ggml():
    x = noise(0, 4, 256)
    x[:, 32:64] = 0
    write("in.gguf", {"blk.0.ffn_up.weight": x})
    ours("iq3_s")

    def error(blocks):
        return np.linalg.norm(np.asarray(xl.decode(blocks, "iq3_s")) - x) / np.linalg.norm(x)

    assert error(read("ours.gguf")[1]["blk.0.ffn_up.weight"].data) < 0.2
    assert error(xl.encode(x, "iq3_s")) > 1


def test_a_dry_run_tells_each_type_and_the_size():
    write_model("in.gguf", layers=1)
    plan = checkpoint.convert("in.gguf", "ours.gguf", quantize="q4_k_m", dry_run=True)
    assert os.listdir() == ["in.gguf"]
    assert plan.byte_size == len(ours("q4_k_m"))
    for name, kind in types_in("ours.gguf").items():
        (action,) = (step.action for step in plan if step.name == name)
        assert action == ("copy" if kind == "f16" else f"quantise to {kind}")


def test_rows_that_fall_back_and_missing_importance_are_warned_of():
    sums = sums_for(write_model("in.gguf", layers=1, width=48, heads=(2, 2)))
    with pytest.warns(RuntimeWarning, match="in 8 of the tensors, .* become f16"):
        ours("q4_k_m")
    sums = sums_for(write_model("in.gguf", layers=1))
    del sums["blk.0.attn_k.weight"]
    with pytest.warns(RuntimeWarning, match="no weights for 'blk.0.attn_k.weight'"):
        ours("q4_k_m", imatrix=write_matrix("matrix", sums))


@pytest.mark.parametrize("mix", ["q4_k_m", "q8_0"])
def test_what_is_quantised_already_needs_dequantize(mix):
    checkpoint.convert(write_model("in.gguf", layers=1), "in.gguf", quantize="q4_k_m")
    with pytest.raises(xl.Error, match=r"already.*--dequantize"):
        ours(mix)
    ours(mix, dequantize=True)
    assert not checkpoint.diff("in.gguf", "ours.gguf", dequantize=True, atol=0.002)


def test_each_dequantised_tensor_is_rounded_once_to_its_own_type():
    checkpoint.convert(write_model("in.gguf", layers=1), "in.gguf", quantize="q5_0")
    q, k, v, up = (f"blk.0.{name}.weight" for name in ("attn_q", "attn_k", "attn_v", "ffn_up"))
    ours(None, dequantize=True, keep=q, tensor_types={k: "f32", v: "q8_0"})
    (fields, found), exact = read("ours.gguf"), xl.load("in.gguf")
    assert_same(found[q].data, read("in.gguf")[1][q].data)
    assert_same(found[k].data, exact[k])
    assert_same(found[v].data, xl.encode(exact[v], "q8_0"))
    assert (found[up].data.tobytes(), fields["general.file_type"]) == (
        exact[up].convert("bf16").data,
        32,
    )


def test_one_tensor_of_a_quantised_file_changes_as_the_refusal_advises():
    checkpoint.convert(write_model("in.gguf", layers=1), "in.gguf", quantize="q5_0")
    with pytest.raises(xl.Error, match=r"--dequantize --keep '\*' does it"):
        ours(None, tensor_types={"output.weight": "q4_0"})
    ours(None, tensor_types={"output.weight": "q4_0"}, dequantize=True, keep="*")
    assert types_in("ours.gguf") == types_in("in.gguf") | {"output.weight": "q4_0"}


def test_chosen_types_alone_give_the_file_its_type():
    write_model("in.gguf", layers=1)
    ours(None, tensor_types={"*": "q4_0"})
    fields = read("ours.gguf")[0]
    assert (fields["general.file_type"], fields["general.quantization_version"]) == (2, 2)


def test_a_transposed_matrix_is_encoded_in_parts_of_rows(monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 1_400)
    write("in.gguf", {"a.weight": (x := noise(0, 192, 40))})
    ours("q5_1", transpose="*")
    assert_same(read("ours.gguf")[1]["a.weight"].data, xl.encode(x.T, "q5_1"))


def matrix_with(sums):
    return write_matrix("matrix", {"blk.0.attn_q.weight": (np.float32([sums]), np.float32([[1]]))})


REFUSALS = {
    "quantised to one of bf16 .* got 'fp8'": lambda: ours("fp8"),
    "need a result that ends in .gguf": lambda: checkpoint.convert(
        "in.gguf", "out/", quantize="q4_0"
    ),
    "--metadata need a result": lambda: checkpoint.convert("in.gguf", "out/", imatrix="matrix"),
    "--pure needs a type": lambda: ours(None, pure=True),
    "a mix has a type for every tensor": lambda: ours("q4_0", element_type="f16"),
    "plain types are f32 f16 bf16": lambda: ours(None, element_type="f8e5m2"),
    "are for fp8": lambda: ours("q4_0", scale_format="ue8m0"),
    "type is one of": lambda: ours("q4_0", tensor_types={"*": "tq1_0"}),
    "matches only tensors whose type": lambda: ours("q4_0", tensor_types={"*norm*": "q8_0"}),
    "no tensor matches": lambda: ours("q4_0", tensor_types={"attn_q": "q8_0"}),
    "256 columns, but matrix has 3": lambda: ours("q4_0", imatrix=matrix_with([1, 2, 3])),
    "matrix: .* got inf at index 1": lambda: ours("q4_0", imatrix=matrix_with([1, np.inf])),
    "none of the tensors": lambda: ours("q4_0", imatrix=matrix_with([1]), exclude="*attn_q*"),
    "one of the files that are read": lambda: checkpoint.convert(
        "in.gguf", "matrix", quantize="q4_0", imatrix=write_matrix("matrix", sums_for("in.gguf"))
    ),
    "it has no sums": lambda: ours("q4_0", imatrix="in.gguf"),
    "not an importance matrix": lambda: ours("q4_0", imatrix=__file__),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_done_is_refused(cause):
    write_model("in.gguf", layers=1)
    with pytest.raises(xl.Error, match=cause):
        REFUSALS[cause]()
    assert set(os.listdir()) <= {"in.gguf", "matrix"}


def test_a_nan_is_named_and_nothing_is_written():
    x = noise(0, 3, 40, 256)
    x[2, 33, 7] = np.nan
    write("in.gguf", {"blk.0.ffn_up_exps.weight": x})
    with pytest.raises(
        xl.Error, match=r"ffn_up_exps.weight.*q4_k cannot hold the value nan at \[2, 33, 7\]"
    ):
        ours("q4_k_m")
    assert os.listdir() == ["in.gguf"]


@pytest.mark.parametrize("save", [write_matrix, write_older_matrix])
def test_mutated_matrices_give_a_result_or_a_refusal(rng, save):
    sums = sums_for(write("in.gguf", {"blk.0.ffn_up.weight": noise(0, 2, 32)}))
    accepted = 0
    for at, data in enumerate(
        mutations(rng, Path(save("matrix", sums)).read_bytes(), bytes(range(256)), 400)
    ):
        Path(f"matrix{at}").write_bytes(data)
        try:
            accepted += bool(ours("q4_0", imatrix=f"matrix{at}", pure=True))
        except xl.Error:
            continue
    assert 0 < accepted < 400


def test_an_unknown_architecture_is_quantised_only_by_names():
    write_model("in.gguf", architecture="next-year", layers=1)
    for mix in "q4_k_m", "bf16":
        with pytest.raises(xl.Error, match=r"architecture 'next-year'.*--by-names"):
            ours(mix)
    assert os.listdir() == ["in.gguf"]
    ours("q8_0", by_names=True)
    assert types_in("ours.gguf")["blk.0.attn_q.weight"] == "q8_0"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_norm_that_is_not_finite_is_refused_as_by_llama_quantize(value):
    tensors = {
        "blk.0.attn_q.weight": np.ones((2, 32), "f"),
        "a_norm.weight": np.float32([1, value]),
    }
    write("in.gguf", tensors)
    with pytest.raises(xl.Error, match=rf"'a_norm.weight': it holds {value} at \[1\]"):
        ours("q8_0")


@pytest.mark.parametrize(("kind", "scale"), [("q6_k", 1e-6), ("q8_0", 1e-7), ("q4_k", 1e-6)])
def test_a_tensor_whose_scales_would_vanish_is_refused(rng, kind, scale):
    name, x = "blk.0.attn_q.weight", rng.standard_normal((4, 256), np.float32)
    write("in.gguf", {name: x * np.float32(scale)})
    with pytest.raises(xl.Error, match=f"too small for the scales of {kind}"):
        ours(kind)
    ours(kind, keep=name)
    for sound in x * np.float32(2e-4), 0 * x:
        write("in.gguf", {name: sound})
        ours(kind)
        assert np.linalg.norm(
            np.asarray(xl.load("ours.gguf")[name]) - sound
        ) <= 0.5 * np.linalg.norm(sound)
