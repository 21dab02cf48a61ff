"""A merged model must compute what peft's does while the adapter is still apart."""

import contextlib

import pytest

from xlarray import checkpoint

from model_files import read_config
from tiny_models import QUIET, loaded, logits, saved, torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_empty_folder"), *QUIET]
peft = pytest.importorskip("peft")

TIED, BOTH = {"tie_word_embeddings": True}, ["embed_tokens", "lm_head"]
# The family, its config, the adapter's, and whether the head must be untied.
CASES = {
    "all": ("qwen2", TIED, {"target_modules": "all-linear", "bias": "all"}, False),
    "patterns": ("llama", {}, {"use_rslora": True, "rank_pattern": {r"1\..*v_proj": 3}}, False),
    "bias": ("qwen2", {}, {"lora_bias": True}, False),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": ["embed_tokens", "up_proj"]}, False),
    "transposed": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}, False),
    "transposed dora": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_proj"]}, False),
    "renamed head": ("gpt_neox", {}, {"target_modules": ["lm_head", "dense"]}, False),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}, True),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head"]}, True),
    "tied by default": ("gpt2", {}, {"target_modules": ["wte"]}, True),
    "saved head": ("llama", TIED, {"modules_to_save": ["lm_head"]}, True),
    "saved both": ("llama", TIED, {"modules_to_save": BOTH}, True),
    "saved and tied": (
        "llama",
        TIED,
        {"modules_to_save": BOTH[:1], "ensure_weight_tying": True},
        False,
    ),
    "still tied": ("llama", TIED, {"target_modules": BOTH[:1], "ensure_weight_tying": True}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_the_same(case):
    family, config, settings, unties = CASES[case]
    saved("base", family, torch.float32, **config)
    model = peft.get_peft_model(loaded("base"), peft.LoraConfig(r=5, lora_alpha=7, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained("adapter")
    with pytest.warns(RuntimeWarning, match="was tied") if unties else contextlib.nullcontext():
        checkpoint.convert("base", "merged", lora="adapter")
    assert (read_config("merged") != read_config("base")) == unties
    expected = logits(model.eval()).detach()
    assert not torch.allclose(logits(loaded("base")), expected, atol=1e-2)
    torch.testing.assert_close(logits(loaded("merged")), expected, atol=1e-4, rtol=0)
