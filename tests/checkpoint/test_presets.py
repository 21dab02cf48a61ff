"""Quantising models: the arithmetic, and what transformers makes of the folders."""

import os

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from model_files import read, read_config, write_model
from support import assert_same, dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder")

BF16, OUT = dtype_of("bf16"), "out.safetensors"
NAMES = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkvo"]
_NARROW, _POWER = {"scale_type": "bf16"}, {"scale_type": "f8e8m0fnu", "block": (32,)}
_INTEGERS = {**_NARROW, "full_range": True, "block": (128,)}
# Each preset as arguments of xl.quantize.
PRESETS = {
    "fp8_dynamic": ("f8e4m3fn", {**_NARROW, "block": (None,)}),
    "fp8_block": ("f8e4m3fn", {**_NARROW, "block": (128, 128)}),
    "w8a8": ("s8", {**_INTEGERS, "block": (None,)}),
    "w8a16": ("s8", _INTEGERS),
    "w4a16": ("s4", _INTEGERS),
    "w4a16_asym": ("s4", {**_NARROW, "block": (128,), "zero_points": True}),
    "nvfp4a16": ("f4e2m1fn", {"scale_type": "f8e4m3fn", "block": (16,)}),
    "mxfp4a16": ("f4e2m1fn", {**_POWER, "scale_rounding": "nearest"}),
    "mxfp8": ("f8e4m3fn", {**_POWER, "scale_rounding": "ceil"}),
}


def write_llama(rng, dimensions=(128, 384)):
    tensors = {name: (rng.standard_t(4, dimensions) / 50).astype(BF16) for name in NAMES}
    write_model("model", tensors, model_type="llama")
    return tensors


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_has_the_values_of_quantize(rng, monkeypatch, preset):
    monkeypatch.setattr(budgets, "BAND_BYTES", 18_000)
    tensors = write_llama(rng, (128, 384) if preset == "fp8_block" else (75, 384))
    checkpoint.convert("model", "small", quantize=preset.upper())
    checkpoint.convert("small", OUT, dequantize=True, element_type="f32")
    code, options = PRESETS[preset]
    for name, x in tensors.items():
        common = {"block": options["block"]}
        if preset == "nvfp4a16":
            fused = [x] if name == NAMES[3] else [tensors[own] for own in NAMES[:3]]
            common["global_scale"] = np.float32(448 * 6 / float(np.abs(fused).max())).astype(BF16)
        codes, scales, *zeros = xl.quantize(x, code, **options | common)
        expected = xl.dequantize(codes, scales, zero_points=zeros[0] if zeros else None, **common)
        np.testing.assert_array_equal(read(OUT)[name], expected)


def test_scales_have_the_type_of_the_result_and_what_is_kept_has_its_own(rng):
    write_llama(rng)
    checkpoint.convert("model", OUT, quantize="w4a16", element_type="f16", keep=NAMES[3])
    assert read(OUT)[f"{NAMES[0]}_scale"].dtype == np.float16
    assert_same(read(OUT)[NAMES[3]], read("model/model.safetensors")[NAMES[3]])


def test_a_block_sets_the_group(rng):
    write_llama(rng, (8, 192))
    with pytest.raises(xl.Error, match=r"k_proj.weight' has rows of 192.*--block 1x64"):
        checkpoint.convert("model", "out", quantize="w4a16")
    checkpoint.convert("model", "out", quantize="w4a16", block=(1, 64))
    (group,) = read_config("out")["quantization_config"]["config_groups"].values()
    assert group["weights"]["group_size"] == 64
    assert_same(read("out/model.safetensors")[f"{NAMES[0]}_shape"], np.int64([8, 192]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "w4a16", "block": (2, 64)}, "groups within a row"),
        ({"quantize": "w4a16", "block": (1, 12)}, "a multiple of 8"),
        ({"quantize": "nvfp4a16", "block": (1, 32)}, "always has groups of 16"),
        ({"quantize": "w8a8", "block": (1, 32)}, "a scale for each row"),
        ({"quantize": "w8a16", "scale_format": "ue8m0"}, "only for --quantize fp8"),
        ({"quantize": "mxfp4"}, "other models take mxfp4a16"),
        ({"quantize": "w4a16_asym"}, r"v_proj.weight': the block at \[9, 128\] holds NaN"),
        ({"quantize": "nvfp4a16"}, "v_proj.weight': it holds NaN or infinity"),
    ],
)
def test_refusals(rng, options, message):
    tensors = write_llama(rng)
    tensors[NAMES[2]][9, 200] = -np.inf
    write_model("model", tensors, model_type="llama")
    with pytest.raises(xl.Error, match=message):
        checkpoint.convert("model", "out", **options)
    assert os.listdir() == ["model"]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_weight_with_one_group_is_read_back(rng, preset):
    write_llama(rng, (128 if preset == "fp8_block" else 1, 128))
    checkpoint.convert("model", "small", quantize=preset)
    assert 0 < checkpoint.diff("model", "small", summary=True).summary.relative_error < 0.2
