"""What the checkpoint commands take and print. test_commands.py runs them as processes."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import xlarray as xl
from xlarray.cli import xlarray

from model_files import numbered, read_config, write, write_model

W = numbered(12, 4)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("model", {"h.10.weight": W, "h.2.weight": W, "ids": np.arange(300)})


def run(arguments, status=0):
    done = CliRunner().invoke(xlarray, shlex.split(arguments), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


@pytest.mark.filterwarnings("ignore:.*names alone")
def test_split_merge_quantise_and_compare():
    run("split model three --ways 3 --axis h.2.*=0,segments=6+3+3 --axis h.*=0")
    run("split three two --ways 2")
    run("merge two merged --ways 2 --max-size 1kB")
    assert run("diff model merged") == run("diff model two") == ""
    run("convert two fp8 --quantize fp8 --block 4x2 --scale-format ue8m0 --keep h.2.*")
    assert read_config("fp8")["quantization_config"]["weight_block_size"] == [4, 2]
    run("convert fp8 back --dequantize --type f32")
    assert run("diff model back") == run("diff model fp8 --dequantize") == ""


def test_a_dry_run_prints_the_plan():
    printed = run("split model out --ways 2 --axis h.2*=0,granule=8 --rename h.*=l.* --dry-run")
    assert printed.splitlines() == [
        "h.2.weight   f32[12,4]  cut into [8,4] [4,4], rename to l.2.weight",
        "h.10.weight  f32[12,4]  replicate, rename to l.10.weight",
        "ids          s64[300]   replicate",
    ]
    printed = run("convert model out --type bf16 --transpose h.2* --except h.10* --dry-run")
    assert printed.splitlines() == [
        "h.2.weight   f32[12,4]  transpose, cast to bf16",
        "h.10.weight  f32[12,4]  leave out",
        "ids          s64[300]   copy",
    ]
    assert os.listdir() == ["model"]


def test_a_dry_run_prints_the_familys_rules_and_an_adapters_changes():
    shapes = {"mlp.up_proj": (8, 4), "mlp.down_proj": (4, 8)}
    tensors = {f"model.layers.0.{name}.weight": np.ones(shape) for name, shape in shapes.items()}
    write_model("llama", tensors, model_type="llama")
    assert run("split llama out --ways 2 --auto --dry-run").splitlines()[-3:] == [
        "The rules:",
        "  --axis 'model.layers.*.mlp.down_proj.weight=1'",
        "  --axis 'model.layers.*.mlp.up_proj.weight=0'",
    ]
    factors = {"A": np.ones((1, 4)), "B": np.ones((8, 1))}
    names = {f"model.layers.0.mlp.up_proj.lora_{k}.weight": x for k, x in factors.items()}
    write("lr=2/adapter_model.safetensors", names)
    Path("lr=2/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    assert "add an update of rank 1, cast to f64" in run(
        "convert llama out --lora lr=2 --dry-run --by-names"
    )
    run("convert llama out --lora lr=2 --lora lr=2=0.5 --by-names")
    assert np.asarray(xl.load("out")["model.layers.0.mlp.up_proj.weight"])[0, 0] == 2.5


def test_a_summary_and_its_json():
    write("other", {"h.10.weight": W * np.float32(1.5), "h.2.weight": W.astype(np.float16)})
    assert run("diff model other --summary", 1).splitlines() == [
        "ids: missing from other",
        "model    2.78 kB  56.24 bits a weight",
        "other      288 B  24.00 bits a weight",
        "Relative error: 0.354. 1 of 2 tensors changed.",
        "  0.5       h.10.weight",
    ]
    found = json.loads(run("diff model other --summary --json", 1))
    assert found["summary"]["second"] == {"bytes": 288, "weights": 96, "bits_per_weight": 24}
    assert found["summary"]["errors"] == {"h.10.weight": 0.5, "h.2.weight": 0}
    assert found["differences"]["ids"]["second"] is None
    write("other", {"h.2.weight": W + np.float32("nan")})
    shape = {"type": "f32", "dimensions": [12, 4]}
    changes = {"changed": 48, "largest_error": "inf", "index": [0, 0], "values": [0, "nan"]}
    assert json.loads(run("diff model other --only h.2.* --json", 1)) == {
        "differences": {"h.2.weight": {"first": shape, "second": shape, **changes}}
    }


def test_inspect_counts_one_in_the_singular():
    write("step.safetensors", {"step": np.int64(7)})
    assert run("inspect step.safetensors").splitlines()[-1] == "1 tensor, 1 element, 8 B"


def test_inspect():
    assert run("inspect model").splitlines() == [
        "h.2.weight   f32[12,4]    192 B",
        "h.10.weight  f32[12,4]    192 B",
        "ids          s64[300]   2.40 kB",
        "",
        "3 tensors, 396 elements, 2.78 kB (s64 2.40 kB, f32 384 B)",
        "format: pt",
    ]
    digest = f"{xl.asliteral(W).hash():016x}"
    assert digest in run("inspect model --hash")
    tensor = {"type": "f32", "dimensions": [12, 4], "bytes": 192, "hash": digest}
    assert json.loads(run("inspect model --json --hash --only h.2.*")) == {
        "tensors": {"h.2.weight": tensor},
        "metadata": {"format": "pt"},
        "files": ["model.safetensors"],
        "ways": None,
    }


def test_diff():
    changed = W.astype(np.float16)
    changed[3, 1:3] = 3.5, 2
    write("other", {"h.2.weight": changed, "h.10.weight": W.T, "new": W})
    assert run("diff model other", 1).splitlines() == [
        "h.2.weight: retyped from f32 to f16; 2 of 48 values changed; "
        "the largest error is 1 at [3, 2], from 3.0 to 2.0",
        "h.10.weight: reshaped from f32[12,4] to f32[4,12]",
        "ids: missing from other",
        "new: missing from model",
    ]
    assert run("diff model other --only h.2.* --ignore-types --atol 0.5 --rtol 0.25") == ""


def test_names_and_metadata_print_as_plain_text():
    text = "a\x1b]0;title\x07\n\r\u202e\x9b"
    write("odd", {text: W}, {text: text})
    for printed in (
        run("inspect odd"),
        run("inspect odd --json"),
        run("diff odd model", 1),
        run("convert odd out --rename *=b* --dry-run"),
    ):
        assert "title" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("option", ["--block 128", "--rename w", "--rename w="])
def test_an_option_that_is_malformed_shows_an_example(option):
    with pytest.raises(xl.Error, match="as in"):
        run(f"convert model out {option}")
