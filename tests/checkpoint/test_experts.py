"""The two forms of a mixture of experts."""

import re

import numpy as np
import pytest
from plain_models import separated, write_random

import xlarray as xl
from xlarray import checkpoint
from xlarray.errors import InvalidValueError

from model_files import assert_holds, read, read_config, write, write_model
from support import assert_same

pytestmark = pytest.mark.usefixtures("in_empty_folder")
STACKED = "model.layers.0.mlp.experts.gate_up_proj"


def write_both_forms(family):
    stacked = write_random("stacked", family, num_hidden_layers=1)
    forms = {"stacked": stacked, "separate": separated(stacked, family)}
    write_model("separate", forms["separate"], **read_config("stacked"))
    return forms


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_stack_has_each_experts_gate_and_then_its_up(family):
    forms = write_both_forms(family)
    for source, form in ("separate", "stacked"), ("stacked", "separate"):
        checkpoint.convert(source, out := f"{source}-{form}", experts=form)
        assert_holds(f"{out}/model.safetensors", forms[form])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_transformers_stacks_them_so(peer, family):
    stacked = write_both_forms(family)["stacked"]
    for name, x in peer.loaded("separate").state_dict().items():
        assert_same(x.numpy(), stacked[name])


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "phimoe", "hy_v3"])
def test_each_form_that_transformers_saves_becomes_the_other(peer, family):
    peer.saved("separate", family).save_pretrained("stacked", save_original_format=False)
    for source, form in ("separate", "stacked"), ("stacked", "separate"), ("stacked", "stacked"):
        checkpoint.convert(source, out := f"{source}-{form}", experts=form, max_size="1MB")
        assert checkpoint.diff(out, form) == []


def write_llama4(gate_up, down):
    """Write a layer of two experts. The family has inputs first, and None leaves a stack out."""
    rng, stem = np.random.default_rng(0), "model.layers.0.feed_forward.experts"
    sizes = {f"{stem}.gate_up_proj": gate_up, f"{stem}.down_proj": down}
    stacks = {name: rng.random((2, *own), np.float32) for name, own in sizes.items() if own}
    write_model("model", stacks, model_type="llama4_text")
    return stacks


@pytest.mark.parametrize(
    ("gate_up", "down", "has_inputs_first"),
    [
        ((32, 192), (96, 32), True),
        ((192, 32), (32, 96), False),
        ((32, 192), None, True),
        (None, (96, 32), True),
    ],
)
def test_the_order_of_axes_is_that_of_both_stacks_or_else_the_familys(
    gate_up, down, has_inputs_first
):
    stacks = write_llama4(gate_up, down)
    if not has_inputs_first:
        stacks = {name: x.swapaxes(1, 2) for name, x in stacks.items()}
    checkpoint.convert("model", "small", quantize="w8a16", block=(1, 32))
    found, expected = read("small/model.safetensors"), separated(stacks, "llama4_text")
    assert {name: found[f"{name}_shape"].tolist() for name in expected} == {
        name: list(x.shape) for name, x in expected.items()
    }


@pytest.mark.parametrize(
    ("gate_up", "down"), [((192, 32), (96, 32)), ((32, 192), (32, 96)), ((32, 192), (64, 32))]
)
def test_stacks_that_fit_neither_order_are_refused(gate_up, down):
    write_llama4(gate_up, down)
    message = re.escape(f"gate_up_proj is {[2, *gate_up]} and its down_proj is {[2, *down]}")
    with pytest.raises(InvalidValueError, match=message):
        checkpoint.convert("model", "small", quantize="w8a16", block=(1, 32), dry_run=True)


def test_experts_that_quantising_has_separated_are_stacked_again_with_inputs_first():
    tensors = write_random("model", "llama4_text", num_hidden_layers=1)
    checkpoint.convert("model", "small", quantize="w8a16")
    checkpoint.convert("small", "back", dequantize=True, element_type="f32")
    found = read("back/model.safetensors")
    assert found.keys() == tensors.keys()
    for name, x in tensors.items():
        np.testing.assert_allclose(found[name], x, atol=0.01)


@pytest.mark.parametrize(
    "preset",
    [
        "w4a16",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("fp8", "fp8_dynamic", "mxfp4a16")),
    ],
)
def test_scales_go_with_their_experts(preset):
    write_random("model", "qwen3_moe", num_key_value_heads=4, num_hidden_layers=1)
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
    write("model/model.safetensors", separated(write_random("model", "qwen3_moe"), "qwen3_moe"))
    write_random("dense", "llama"), write_random("oss", "gpt_oss")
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
    write_both_forms("mixtral")
    checkpoint.convert("stacked", "small", quantize="fp8_dynamic")
    expected = checkpoint.diff("separate", "small", summary=True).summary
    found = checkpoint.diff("stacked", "small", summary=True).summary
    assert found.errors == pytest.approx(expected.errors)
    assert found.first == expected.first
