"""A merged model must compute what peft's does while the adapter is still apart."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import read, read_config, write
from tiny_models import QUIET, config_of, loaded, logits, randomised, saved, torch, transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_empty_folder"), *QUIET]
peft = pytest.importorskip("peft")

TIED, BOTH = {"tie_word_embeddings": True}, ["embed_tokens", "lm_head"]
TOKENS, PARAMETERS = "trainable_token_indices", "target_parameters"
EXPERTS, SQUARE = ["experts.gate_up_proj", "experts.down_proj"], {"intermediate_size": 128}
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
    "tokens": ("llama", {}, {TOKENS: [7, 4, 5, 95, 0]}, False),
    "tied tokens": ("llama", TIED, {TOKENS: [7, 4]}, False),
    "same tokens": ("llama", TIED, {TOKENS: dict.fromkeys(BOTH, (7, 4))}, False),
    "other tokens": ("llama", TIED, {TOKENS: {"embed_tokens": [7, 4], "lm_head": [5]}}, True),
    "tokens of the head": ("llama", TIED, {TOKENS: {"lm_head": [5]}}, True),
    "tokens and the head": ("llama", TIED, {TOKENS: [7], "target_modules": ["lm_head"]}, True),
    "experts": ("qwen3_moe", {}, {"target_modules": "all-linear"}, False),
    "shared experts": ("deepseek_v3", {}, {"target_modules": "all-linear"}, False),
    "renamed experts": ("mixtral", {}, {"target_modules": ["w1", "w3", "gate"]}, False),
    "fused experts": ("granitemoe", {}, {PARAMETERS: EXPERTS}, False),
    "fused and transposed": ("aria_text", {}, {PARAMETERS: EXPERTS}, False),
    "transposed experts": ("gpt_oss", {}, {PARAMETERS: [*EXPERTS, "down_proj_bias"]}, False),
    "silently transposed": ("llama4_text", {}, {PARAMETERS: EXPERTS}, False),
    **{
        f"square {family}": (family, SQUARE, {PARAMETERS: EXPERTS[1:]}, False)
        for family in ("mixtral", "gpt_oss", "llama4_text")
    },
}


def adapted(model, **settings):
    """Give the model with a random adapter."""
    settings = {"r": 5, "lora_alpha": 7} | settings
    if PARAMETERS in settings:
        settings["target_modules"] = []
    model = peft.get_peft_model(model, peft.LoraConfig(**json.loads(json.dumps(settings))))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    return model.eval()


def assert_computes(merged, model):
    torch.testing.assert_close(logits(merged), logits(model).detach(), atol=1e-4, rtol=0)


def untying(unties):
    return pytest.warns(RuntimeWarning, match="was tied") if unties else contextlib.nullcontext()


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_the_same(case):
    family, config, settings, unties = CASES[case]
    saved("base", family, torch.float32, **config)
    model = adapted(loaded("base"), **settings)
    assert not torch.allclose(logits(loaded("base")), logits(model), atol=1e-2)
    for folder, with_embeddings in ("adapter", "auto"), ("embeddings", True):
        model.save_pretrained(folder, save_embedding_layers=with_embeddings)
        with untying(unties):
            checkpoint.convert("base", f"{folder}-merged", lora=folder)
        assert (read_config(f"{folder}-merged") != read_config("base")) == unties
        assert_computes(loaded(f"{folder}-merged"), model)


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_inside_a_models_state_is_merged(case):
    family, config, settings, unties = CASES[case]
    saved("base", family, torch.float32, **config)
    model = adapted(loaded("base"), **settings)
    model.peft_config["default"].save_pretrained("step")
    torch.save({"module": model.state_dict()}, "step/state.pt")
    with untying(unties):
        checkpoint.convert("step", "merged", config="base")
    assert_computes(loaded("merged"), model)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_experts_are_updated_in_either_form(is_stacked):
    model = saved("base", "qwen3_moe", torch.float32)
    model.save_pretrained("base", save_original_format=not is_stacked)
    model = adapted(loaded("base"), target_modules="all-linear", use_rslora=True)
    model.save_pretrained("adapter")
    checkpoint.convert("base", "merged", lora="adapter", experts="separate")
    assert_computes(loaded("merged"), model)


def test_experts_may_be_stored_the_other_way_round_than_they_are_loaded():
    vision_model("qwen3_vl_moe", "qwen3_vl_moe_text").save_pretrained("base")
    model = adapted(loaded("base", WITH_TOWER), target_parameters=EXPERTS)
    model.save_pretrained("adapter")
    tensors = read("base/model.safetensors")
    tensors |= {name: x.swapaxes(1, 2) for name, x in tensors.items() if ".experts." in name}
    write(Path(shutil.copytree("base", "turned"), "model.safetensors"), tensors)
    checkpoint.convert("turned", "merged", lora="adapter")
    assert_computes(loaded("merged", WITH_TOWER), model)


def vision_model(family, text_family, **text):
    vision = {"hidden_size": 32, "intermediate_size": 32, "image_size": 28, "patch_size": 14}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1, "num_heads": 2}
    text = config_of(text_family, **text).to_dict()
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return randomised(WITH_TOWER.from_config(config), torch.float32)


WITH_TOWER = transformers.AutoModelForImageTextToText
VISION = {"gemma3": "gemma3_text", "llava": "llama", "qwen3_vl_moe": "qwen3_vl_moe_text"}


@pytest.mark.parametrize("family", VISION)
def test_a_vision_model_gains_tokens_and_updates(family):
    vision_model(family, VISION[family]).save_pretrained("base")
    model = loaded("base", WITH_TOWER)
    model.resize_token_embeddings(100, mean_resizing=False)
    experts = {"target_parameters": EXPERTS} if "moe" in family else {}
    model = adapted(model, target_modules=["q_proj"], **experts)
    model.save_pretrained("adapter", save_embedding_layers=True)
    checkpoint.convert("base", "merged", lora="adapter")
    assert_computes(loaded("merged", WITH_TOWER), model)


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_an_adapter_of_the_text_model_finds_it_beside_a_tower(family):
    whole = vision_model(family, VISION[family])
    whole.save_pretrained("base")
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    model = adapted(text, target_modules=["q_proj", "up_proj"], trainable_token_indices=[5])
    model.save_pretrained("adapter")
    checkpoint.convert("base", "merged", lora="adapter")
    assert_computes(loaded("merged", WITH_TOWER), model)


@pytest.mark.parametrize("size", [90, 99])
@pytest.mark.parametrize(("family", "config"), [("llama", TIED), ("llama", {}), ("phi", {})])
def test_the_config_follows_the_number_of_tokens(family, config, size):
    saved("base", family, torch.float32, **config)
    model = loaded("base")
    model.resize_token_embeddings(size, mean_resizing=False)
    model = adapted(model, trainable_token_indices=[4, size - 1])
    model.save_pretrained("adapter", save_embedding_layers=True)
    checkpoint.convert("base", "merged", lora="adapter")
    assert read_config("merged") == read_config("base") | {"vocab_size": size}
    assert_computes(loaded("merged"), model)


def test_another_method_inside_is_refused():
    model = peft.get_peft_model(saved("base", "llama"), peft.IA3Config())
    torch.save(model.state_dict(), "state.pt")
    with pytest.raises(xl.Error, match=r"ia3_l.* not plain LoRA"):
        checkpoint.convert("state.pt", "merged", config="base")
