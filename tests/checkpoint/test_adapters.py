"""Merging LoRA adapters, against exact arithmetic."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from model_files import read, write, write_model
from support import assert_same, dtype_of

pytestmark = pytest.mark.usefixtures("in_empty_folder")
MODULE, OUT = "model.layers.0.mlp.down_proj", "out.safetensors"
NAME = f"{MODULE}.weight"


def write_adapter(folder, a, b, others=(), **settings):
    tensors = {f"{MODULE}.lora_A.weight": a, f"{MODULE}.lora_B.weight": b} | dict(others)
    named = {f"base_model.model.{name}": x for name, x in tensors.items() if x is not None}
    write(Path(folder, "adapter_model.safetensors"), named)
    settings = {"peft_type": "LORA", "r": len(a), "lora_alpha": 3 * len(a)} | settings
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))


def drawn(rng, rows, columns, rank, name="f32"):
    shapes = (rows, columns), (rank, columns), (rows, rank)
    return [rng.standard_normal(shape).astype(dtype_of(name)) for shape in shapes]


def merged(weight, a, b, scale):
    """In f32, with each sum in order."""
    total = np.zeros(weight.shape, np.float32)
    for column, row in zip(b.T.astype(np.float32), a.astype(np.float32), strict=True):
        total += np.outer(column, row)
    return weight.astype(np.float32) + total * np.float32(scale)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("name", ["bf16", "f16", "f32"])
def test_the_sum_is_in_f32_and_rounded_once(rng, monkeypatch, name):
    monkeypatch.setattr(budgets, "BAND_BYTES", 120_000)
    for rows, columns, rank in (1, 1, 1), (7, 5, 3), (33, 70, 16), (10, 2500, 17):
        weight, a, b = drawn(rng, rows, columns, rank, name)
        write_model("model", {NAME: weight}, model_type="llama")
        write_adapter("adapter", a, b)
        checkpoint.convert("model", OUT, lora="adapter", overwrite=True)
        assert_same(read(OUT)[NAME], merged(weight, a, b, 3).astype(weight.dtype))


def test_adapters_add_up_with_their_strengths(rng):
    weight, a, b = drawn(rng, 20, 40, 4, "bf16")
    write_model("model", {NAME: weight}, model_type="llama")
    write_adapter("one", a, b, use_rslora=True)
    write_adapter("two", b.T.repeat(2, 1), b, alpha_pattern={r"layers\.\d+\.mlp\.down_proj": 8})
    checkpoint.convert("model", OUT, lora={"one": -0.5, "two": 1})
    expected = merged(merged(weight, a, b, -3), b.T.repeat(2, 1), b, 2)
    assert_same(read(OUT)[NAME], expected.astype(weight.dtype))


@pytest.mark.parametrize("strength", [1, 0.25, 0])
def test_dora_gives_rows_their_lengths(rng, monkeypatch, strength):
    monkeypatch.setattr(budgets, "BAND_BYTES", 200)
    (weight, a, b), lengths = drawn(rng, 20, 43, 4), rng.random(20, np.float32)
    write_model("model", {NAME: weight}, model_type="llama")
    write_adapter("adapter", a, b, {f"{MODULE}.lora_magnitude_vector": lengths}, use_dora=True)
    checkpoint.convert("model", OUT, lora=[("adapter", strength)])
    direction = weight + 3 * b.astype(float) @ a
    full = direction * (lengths / np.linalg.norm(direction, axis=1))[:, None]
    np.testing.assert_allclose(read(OUT)[NAME], weight + strength * (full - weight), atol=1e-6)


def test_one_pass_equals_separate_steps_through_f32(rng):
    weight, a, b = drawn(rng, 128, 256, 8, "bf16")
    write_model("model", {NAME: weight}, model_type="llama")
    write_adapter("adapter", a, b)
    checkpoint.convert("model", "small", quantize="nvfp4a16")
    with pytest.raises(xl.Error, match="add --dequantize"):
        checkpoint.convert("small", "one", lora="adapter")
    checkpoint.convert(
        "small", "one", dequantize=True, lora="adapter", quantize="w4a16", by_names=True
    )
    checkpoint.convert("small", "plain", dequantize=True, element_type="f32")
    checkpoint.convert("plain", "sum", lora="adapter", by_names=True)
    checkpoint.convert("sum", "steps", quantize="w4a16", element_type="bf16")
    assert checkpoint.diff("one", "steps") == []


@pytest.mark.parametrize(
    ("others", "settings", "message"),
    [
        ({"value.weight": np.ones((2, 8))}, {}, "no tensor for its 'value.weight'"),
        ({"score.weight": np.ones((2, 8))}, {}, "a classifier's head"),
        ({NAME: np.ones((9, 8))}, {}, r"is f64\[9,8\], but the model's .* is f32\[6,8\]"),
        ({f"{MODULE}.lora_B.weight": np.ones((7, 2))}, {}, r"is f32\[7,8\], but the model's"),
        ({f"{MODULE}.lora_B.weight": np.ones((6, 3))}, {}, "do not fit each other"),
        ({f"{MODULE}.lora_B.weight": None}, {}, "needs lora_A, lora_B"),
        ({f"{MODULE}.lora_B.weight": np.full((6, 2), np.nan)}, {}, "holds NaN"),
        ({f"{MODULE}.lora_B.bias": np.ones(6)}, {}, "no tensor for its .*bias"),
        ({}, {"use_dora": True}, "a magnitude"),
        ({}, {"r": 4}, "has rank 2, but"),
        ({}, {"lora_alpha": "16"}, "must be numbers"),
        ({}, {"alpha_pattern": 5}, "must be a JSON object"),
        ({}, {"peft_type": "IA3"}, "only LoRA"),
        ({}, {"init_lora_weights": "pissa"}, "changed base"),
        ({}, {"layer_replication": [[0, 1]]}, "'layer_replication' is not implemented"),
        ({}, {"alpha_pattern": {"(?!a)": 1}}, "lookarounds"),
        ({}, {"alpha_pattern": {"(": 1}}, "regular expression"),
    ],
)
def test_refusals_write_nothing(rng, others, settings, message):
    weight, a, b = drawn(rng, 6, 8, 2)
    write_model("model", {NAME: weight}, model_type="llama")
    write_adapter("adapter", a, b, others, **settings)
    with pytest.raises(xl.Error, match=message):
        checkpoint.convert("model", "out", lora="adapter", by_names=True)
    assert sorted(os.listdir()) == ["adapter", "model"]


def test_an_adapter_is_not_replaced_by_the_result(rng):
    weight, a, b = drawn(rng, 6, 8, 2)
    write_model("model", {NAME: weight}, model_type="llama")
    write_adapter("adapter", a, b)
    with pytest.raises(xl.Error, match="one of the files that are read"):
        checkpoint.convert("model", "adapter/adapter_model.safetensors", lora="adapter")


def test_a_head_with_other_values_is_kept_whatever_the_adapter_says(rng):
    weight, a, b = drawn(rng, 6, 8, 2)
    saved = {"model.embed_tokens.weight": weight + 1, "lm_head.weight": weight + 2}
    write_model("model", {NAME: weight, "model.embed_tokens.weight": weight}, model_type="llama")
    write_adapter("adapter", a, b, saved, ensure_weight_tying=True)
    with pytest.warns(RuntimeWarning, match="was tied"):
        checkpoint.convert("model", OUT, lora="adapter")
    assert_same(read(OUT)["lm_head.weight"], weight + 2)
