"""Several results from one command, a GGUF in parts, and the metadata that a publisher gives."""

import itertools
import os
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.schemes.ggml import RowEncoder
from xlarray.cli import xlarray

import llama_cpp
from llama_cpp import noise, read, sums_for, write, write_matrix, write_model

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

MIXES = "IQ2_M", "q4_k_s", "Q4_K_M", "q8_0", "bf16"


def contents(path):
    path = Path(path)
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir()}
    return path.read_bytes()


def test_each_rung_is_the_file_of_its_own_command():
    matrix = write_matrix("matrix", sums_for(write_model("in.gguf", layers=2)))
    plan = checkpoint.convert(
        "in.gguf", "m-{}.gguf", quantize=MIXES, target_size="30kB", imatrix=matrix
    )
    for name, option in {**dict.fromkeys(MIXES[:-1], "quantize"), "30kB": "target_size"}.items():
        checkpoint.convert("in.gguf", "one.gguf", imatrix=matrix, overwrite=True, **{option: name})
        assert contents(f"m-{name}.gguf") == contents("one.gguf")
    assert plan.sizes == {path: path.stat().st_size for path in Path().glob("m-*")}


def test_a_tensor_is_encoded_once_in_each_type(monkeypatch):
    write_model("in.gguf", layers=2)
    encoded, encode = Counter(), RowEncoder.encode

    def counting(encoder, box, band):
        encoded[encoder.key, encoder.kind.name] += box.size / encoder.size
        return encode(encoder, box, band)

    monkeypatch.setattr(RowEncoder, "encode", counting)
    checkpoint.convert("in.gguf", "{}.gguf", quantize="q4_k_s,q4_k_m,q5_k_s,q6_k")
    assert set(encoded.values()) == {1}
    assert ("output.weight", "q6_k") in encoded


def test_folders_take_a_list_of_schemes():
    os.mkdir("model")
    xl.save("model/model.safetensors", {"model.layers.0.mlp.up_proj.weight": noise(0, 64, 64)})
    Path("model/config.json").write_text('{"model_type": "llama"}')
    checkpoint.convert("model", "m-{}", quantize=["fp8_dynamic", "nvfp4a16,mxfp8"])
    for scheme in "fp8_dynamic", "nvfp4a16", "mxfp8":
        checkpoint.convert("model", scheme, quantize=scheme)
        assert contents(f"m-{scheme}") == contents(scheme)


def test_the_option_may_be_repeated_and_a_dry_run_names_the_rungs():
    write_model("in.gguf", layers=1)
    words = ["convert", "in.gguf", "{}.gguf", "--quantize", "Q4_0, Q5_0", "--quantize", "Q8_0"]
    printed = CliRunner().invoke(xlarray, [*words, "--dry-run"]).output
    assert os.listdir() == ["in.gguf"]
    assert "Q4_0 Q5_0: quantise to q6_k; Q8_0: quantise to q8_0" in printed
    assert CliRunner().invoke(xlarray, words).exit_code == 0
    for name in "Q4_0.gguf", "Q5_0.gguf", "Q8_0.gguf":
        assert f"({os.path.getsize(name):,} bytes)" in printed


def test_no_rung_appears_if_one_fails():
    write("in.gguf", {"blk.0.ffn_up.weight": noise(0, 4, 256) * np.float32(1e8)})
    with pytest.raises(xl.Error, match="q4_0 cannot hold"):
        checkpoint.convert("in.gguf", "{}.gguf", quantize="bf16,q4_0")
    assert os.listdir() == ["in.gguf"]


def parts_of(size, **options):
    checkpoint.convert("in.gguf", "m.gguf", quantize="q8_0", max_size=size, **options)
    return sorted(Path().glob("m-*"))


@pytest.mark.parametrize("size", [6_000, 7_001, 12_345])
def test_parts_keep_to_their_size_and_join_to_the_whole(size):
    write_model("in.gguf", layers=2)
    parts = parts_of(size)
    count = len(parts)
    assert [one.name for one in parts] == [f"m-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
    assert max(part.stat().st_size for part in parts) <= size
    checkpoint.convert("in.gguf", "whole.gguf", quantize="q8_0", max_size="1GB")
    checkpoint.convert(parts[-1], "joined.gguf")
    assert contents("joined.gguf") == contents("whole.gguf")


@llama_cpp.needed
def test_llama_cpp_joins_the_parts():
    write_model("in.gguf", layers=2)
    llama_cpp.run("gguf-split", "--merge", parts_of(7_000)[0], "joined.gguf")
    checkpoint.convert("in.gguf", "whole.gguf", quantize="q8_0")
    assert not checkpoint.diff("whole.gguf", "joined.gguf")


def test_parts_are_replaced_only_on_request():
    write_model("in.gguf", layers=2)
    parts = parts_of(7_000)
    parts[0].unlink()
    with pytest.raises(xl.Error, match="--overwrite"):
        parts_of(7_000)
    assert parts_of(7_000, overwrite=True) == parts


def test_a_result_takes_the_place_of_one_that_was_divided_otherwise():
    write_model("in.gguf", layers=2)
    for size in "1GB", 7_000, 12_000, "1GB":
        if len(os.listdir()) > 1:
            with pytest.raises(xl.Error, match="--overwrite"):
                parts_of(size)
        plan = checkpoint.convert(
            "in.gguf", "m.gguf", max_size=size, overwrite=True, quantize="q8_0"
        )
        assert set(Path().iterdir()) == {Path("in.gguf"), *plan.sizes}
    checkpoint.convert("m.gguf", "m.gguf", max_size=7_000)
    assert Path("m.gguf").exists()


@pytest.mark.parametrize("moment", range(6))
def test_an_interrupt_leaves_the_old_parts_or_the_new(monkeypatch, moment):
    write_model("in.gguf", layers=2)
    assert len(parts_of(7_000)) == 3
    new = contents(".")
    parts_of(7_000, overwrite=True, tensor_types={"*attn*": "q5_1"})
    old, rename, calls = contents("."), Path.rename, itertools.count()

    def interrupted(path, target):
        rename(path, target)
        if next(calls) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        parts_of(7_000, overwrite=True)
    assert new != old
    assert contents(".") == (new if moment == 5 else old)


def test_a_pattern_never_names_the_source():
    before = contents(write_model("m-Q8_0.gguf", layers=1))
    with pytest.raises(xl.Error, match="one of the files that are read"):
        checkpoint.convert("m-Q8_0.gguf", "m-{}.gguf", quantize="Q4_0,Q8_0", overwrite=True)
    assert contents(".") == {"m-Q8_0.gguf": before}


def test_a_pattern_may_name_folders():
    write_model("in.gguf", layers=1)
    checkpoint.convert("in.gguf", "{}/own/m.gguf", quantize="Q4_0,Q8_0", dry_run=True)
    assert os.listdir() == ["in.gguf"]
    checkpoint.convert("in.gguf", "{}/own/m.gguf", quantize="Q4_0,Q8_0")
    assert os.listdir("Q4_0/own") == os.listdir("Q8_0/own") == ["m.gguf"]


def test_rungs_share_a_warning():
    write_model("in.gguf", layers=1, width=96)
    with pytest.warns(RuntimeWarning, match="not whole blocks") as warnings:
        checkpoint.convert("in.gguf", "{}.gguf", quantize="q3_k_m,q4_k_m,q6_k")
    assert len(warnings) == 1


def test_a_new_key_has_the_type_that_llama_cpp_asks_for():
    write_model("in.gguf", layers=1)
    given = {
        "llama.rope.scaling.factor": ("4", "FLOAT32"),
        "llama.rope.scaling.type": ("yarn", "STRING"),
        "general.sampling.temp": (1, "FLOAT32"),
        "general.sampling.top_k": ("40", "INT32"),
        "general.base_model.0.version": ("1.10", "STRING"),
    }
    checkpoint.convert("in.gguf", "out.gguf", metadata={k: pair[0] for k, pair in given.items()})
    fields = gguf.GGUFReader("out.gguf").fields
    assert [fields[key].types[0].name for key in given] == [kind for _, kind in given.values()]


def test_metadata_keeps_a_keys_type_and_else_is_text_or_json():
    write_model("in.gguf", layers=1)
    given = "general.version=1.0", "llama.context_length=32", "a.b=[1.5, 2]", "a.c=true", "a.d=x=y"
    words = [word for pair in given for word in ("--metadata", pair)]
    assert CliRunner().invoke(xlarray, ["convert", "in.gguf", "out.gguf", *words]).exit_code == 0
    news = {"general.version": "1.0", "llama.context_length": 32}
    news |= {"a.b": [1.5, 2], "a.c": True, "a.d": "x=y"}
    assert read("out.gguf")[0] == read("in.gguf")[0] | news
    field = gguf.GGUFReader("out.gguf").fields["llama.context_length"]
    assert field.types == [gguf.GGUFValueType.UINT32]


REFUSALS = {
    "the name needs a {}": {"target": "out.gguf", "quantize": "q4_0,q8_0"},
    "'Q4_0' is given twice": {"quantize": "q4_0,Q4_0"},
    "got ''": {"quantize": "q4_0,"},
    "no scheme is named '../x'": {"quantize": "q4_0,../x"},
    "iq2_xs: IQ2_XS has tensors in": {"quantize": "q8_0,iq2_xs"},
    "'llama.block_count': uint32 cannot hold 'x'": {"metadata": {"llama.block_count": "x"}},
    "uint32 cannot hold -1": {"metadata": {"llama.block_count": -1}},
    "it is one value": {"metadata": {"llama.block_count": [1]}},
    "bool cannot hold 'False'": {"metadata": {"tokenizer.ggml.add_sep_token": "False"}},
    "it is a list": {"metadata": {"general.tags": "a,b"}},
    "needs at least 32": {"metadata": {"general.alignment": 16}},
    "a value is text, a number": {"metadata": {"a": "null"}},
    "--max-size sets it": {"metadata": {"split.count": 2}},
    "metadata maps keys to values": {"metadata": ["a=b"]},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_done_is_refused_before_any_work(cause):
    write_model("in.gguf", layers=1)
    with pytest.raises(xl.Error) as refusal:
        checkpoint.convert("in.gguf", **{"target": "{}.gguf"} | REFUSALS[cause])
    assert cause in str(refusal.value)
    assert os.listdir() == ["in.gguf"]
