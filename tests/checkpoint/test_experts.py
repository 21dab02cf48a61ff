"""The two forms of a mixture of experts, against those that transformers saves."""

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import read
from support import assert_same
from tiny_models import QUIET, saved

pytestmark = [pytest.mark.usefixtures("in_empty_folder"), *QUIET]
STACKED = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "phimoe", "hy_v3"])
def test_each_form_becomes_the_other(family):
    saved("separate", family).save_pretrained("stacked", save_original_format=False)
    for source, form in ("separate", "stacked"), ("stacked", "separate"), ("stacked", "stacked"):
        checkpoint.convert(source, out := f"{source}-{form}", experts=form, max_size="1MB")
        assert checkpoint.diff(out, form) == []


@pytest.mark.parametrize("preset", ["fp8", "fp8_dynamic", "w4a16", "mxfp4a16"])
def test_scales_go_with_their_experts(preset):
    saved("model", "qwen3_moe", num_key_value_heads=4)
    checkpoint.convert("model", "separate", quantize=preset)
    checkpoint.convert("separate", "stacked", experts="stacked")
    checkpoint.convert("stacked", "back", experts="separate")
    assert checkpoint.diff("separate", "back") == []
    for form in "separate", "stacked":
        checkpoint.convert(form, f"{form}.safetensors", dequantize=True)
    apart = read("separate.safetensors")
    names = (STACKED.replace("gate_up", f"{n}.{{}}") + ".weight" for n in range(4))
    expected = [np.concatenate([apart[n.format("gate")], apart[n.format("up")]]) for n in names]
    assert_same(read("stacked.safetensors")[STACKED], np.stack(expected))


def test_refusals():
    saved("model", "qwen3_moe"), saved("dense", "llama"), saved("oss", "gpt_oss")
    checkpoint.convert("model", "nvfp4", quantize="nvfp4a16", loader="vllm")
    for source, options, message in [
        ("model", {"exclude": "*.2.up_proj.*"}, "without .*experts.2.up_proj"),
        ("model", {"quantize": "w4a16"}, "only separate"),
        ("model", {"transpose": "*.down_proj.weight"}, "cannot be transposed as well"),
        ("model", {"experts": "both"}, "stacked or separate"),
        ("nvfp4", {}, "weight_global_scale has no rows"),
        ("dense", {}, "has no experts"),
        ("oss", {"experts": "separate"}, "only one form"),
    ]:
        with pytest.raises(xl.Error, match=message):
            checkpoint.convert(source, "out", **{"experts": "stacked"} | options)


def test_a_summary_compares_experts_that_quantising_has_separated():
    saved("separate", "mixtral").save_pretrained("stacked", save_original_format=False)
    checkpoint.convert("stacked", "small", quantize="fp8_dynamic")
    expected = checkpoint.diff("separate", "small", summary=True).summary
    found = checkpoint.diff("stacked", "small", summary=True).summary
    assert found.errors == pytest.approx(expected.errors)
    assert found.first == expected.first
