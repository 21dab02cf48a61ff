"""Choosing a GGUF's types for a size. `benchmarks/divergence.py` judges the choice on a model."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.schemes.budgets import Option, best_within, useful

from llama_cpp import noise, read, sums_for, types_in, write, write_matrix

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ROLES = "attn_q", "attn_v", "ffn_up", "ffn_down"


def write_model(width=256, change=lambda tensors: None):
    """It has about 470,000 bytes."""
    names = [f"blk.{layer}.{role}.weight" for layer in range(6) for role in ROLES]
    tensors = {name: noise(seed, 32, width) for seed, name in enumerate(names)}
    tensors["token_embd.weight"] = noise(99, 150, width)
    tensors = {name: one.astype(np.float16) for name, one in tensors.items()}
    change(tensors := tensors | {"output_norm.weight": np.ones(width, np.float32)})
    write_matrix("matrix", sums_for(write("in.gguf", tensors)))
    return tensors


def within(size, imatrix="matrix", **options):
    checkpoint.convert(
        "in.gguf", "out.gguf", target_size=size, imatrix=imatrix, overwrite=True, **options
    )
    return types_in("out.gguf")


def error_of(name, exact):
    return np.asarray(xl.load("out.gguf")[name]) - exact[name].astype(np.float32)


@pytest.mark.parametrize("width", [256, 288])
def test_a_larger_budget_is_filled_with_a_better_model(width):
    tensors, errors = write_model(width), []
    for size in [70_000, 100_000] * (width == 256) + [160_000, 200_000, 300_000]:
        within(size)
        assert 0.97 * size <= os.path.getsize("out.gguf") <= size
        errors.append(sum(np.square(error_of(name, tensors)).sum() for name in tensors))
    assert all(worse > better for worse, better in itertools.pairwise(errors))


@pytest.mark.parametrize("max_size", [None, 20_000])
def test_the_least_size_that_is_named_can_be_reached(max_size):
    write_model()
    options = {"imatrix": "matrix", "max_size": max_size, "dry_run": True}
    with pytest.raises(xl.Error, match="least size") as refusal:
        checkpoint.convert("in.gguf", "out.gguf", target_size="1,000", **options)
    least = re.search(r"[\d.]+MB", str(refusal.value))[0]
    plan = checkpoint.convert("in.gguf", "out.gguf", target_size=least, **options)
    assert "quantise to iq1_s" in [step.action for step in plan]


def test_f32_is_kept_where_there_is_room():
    write_model(change=lambda own: own.update({k: np.float32(v) for k, v in own.items()}))
    assert {"bf16", "f32"} == set(within(800_000).values())
    assert os.path.getsize("out.gguf") > 0.97 * 800_000


def test_a_budget_beyond_the_source_keeps_its_values():
    write_model()
    with pytest.warns(RuntimeWarning, match="no choice of types comes nearer"):
        within("1MB")
    assert not checkpoint.diff("in.gguf", "out.gguf")


def test_chosen_and_kept_tensors_count_against_the_budget():
    write_model()
    types = within(150_000, keep="blk.1.attn_q*", tensor_types={"token_embd*": "q4_0"})
    assert (types["blk.1.attn_q.weight"], types["token_embd.weight"]) == ("f16", "q4_0")
    assert 0.97 * 150_000 <= os.path.getsize("out.gguf") <= 150_000


def test_parts_count_together():
    write_model()
    checkpoint.convert("in.gguf", "m.gguf", target_size=200_000, imatrix="matrix", max_size=70_000)
    assert 194_000 <= sum(part.stat().st_size for part in Path().glob("m-*")) <= 200_000


def test_a_dry_run_shows_the_choice():
    write_model()
    plan = checkpoint.convert(
        "in.gguf", "m.gguf", target_size=10**5, imatrix="matrix", dry_run=True
    )
    shown = {step.name: step.action.split()[-1] for step in plan}
    assert shown == within(10**5) | {"output_norm.weight": "copy"}
    assert plan.byte_size == os.path.getsize("out.gguf")


def test_without_importance_it_says_so_and_takes_no_type_that_needs_it():
    write_model()
    with pytest.warns(RuntimeWarning, match="by the weights alone"):
        types = within(90_000, imatrix=None)
    assert not any(kind.startswith(("iq1", "iq2", "iq3_x")) for kind in types.values())
    with pytest.raises(xl.Error, match="with --imatrix there are smaller types"):
        within(70_000, imatrix=None)


def test_a_tensor_that_is_exact_in_few_bits_gets_few():
    def few_levels(tensors):
        levels = np.random.RandomState(0).randint(0, 16, (32, 256))
        levels[:, ::32], levels[:, 1::32] = 0, 15
        tensors["blk.3.ffn_up.weight"] = (levels / 64).astype(np.float16)

    write_model(change=few_levels)
    types = within(165_000)
    assert types["blk.3.ffn_up.weight"].startswith("q4")
    assert types["blk.2.ffn_up.weight"].startswith("q5")


def test_the_head_is_spared_where_the_last_norm_amplifies_it():
    def errors(gain):
        tensors = write_model(change=lambda own: own["output_norm.weight"].put(7, gain))
        within(130_000)
        return np.square(error_of("token_embd.weight", tensors)).mean(0)

    even, uneven = errors(1), errors(10)
    assert uneven[7] < even[7] / 10


@pytest.mark.parametrize("value", [np.nan, 0])
def test_rows_that_tell_nothing_are_left_to_the_writer(value):
    write_model(change=lambda tensors: tensors["blk.2.attn_v.weight"].fill(value))
    if value == 0:
        within(100_000)
        assert not np.asarray(xl.load("out.gguf")["blk.2.attn_v.weight"]).any()
    else:
        with pytest.raises(xl.Error, match=r"blk\.2\.attn_v\.weight.* nan"):
            within(100_000)


def test_the_choice_is_near_the_best_of_all(rng):
    for _ in range(30):
        options = [
            useful([Option("", int(size * bits), loss / 4.0**bits) for bits in (2, 3, 4, 6)])
            for size, loss in rng.uniform(5, 20, (6, 2))
        ]
        room = int(sum(own[0].size for own in options) * rng.uniform(1, 3))
        fitting = (c for c in itertools.product(*options) if sum(one.size for one in c) <= room)
        least = min(sum(one.loss for one in choice) for choice in fitting)
        _, sizes, losses = zip(*best_within(options, room, spare=room), strict=True)
        assert sum(sizes) <= room
        assert sum(losses) < 1.5 * least


def test_the_file_says_its_commonest_type_and_its_importance():
    write_model()
    within(250_000)
    fields, _ = read("out.gguf")
    assert (fields["general.file_type"], fields["quantize.imatrix.file"]) == (7, "matrix")
