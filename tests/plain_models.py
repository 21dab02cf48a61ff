"""Small random models with the names that transformers loads, made without it."""

import numpy as np

from xlarray.checkpoint.models.architectures import Architecture, architecture_for

from model_files import write_model

_SIZES = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "max_position_embeddings": 64, "pad_token_id": 0,
}  # fmt: skip
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
_FAMILIES = {
    **dict.fromkeys(["mixtral", "gpt_oss", "granitemoe"], _EXPERTS),
    **{name: {} for name in ("gpt2", "gpt_bigcode", "gpt_neox", "opt", "codegen", "bloom")},
    "llama4_text": _EXPERTS | {"moe_layers": [0, 1]},
    "qwen3_moe": _GROUPED | {
        "num_experts": 4, "moe_intermediate_size": 256, "mlp_only_layers": [],
        "decoder_sparse_step": 1,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 48, "n_routed_experts": 4,
        "moe_intermediate_size": 64, "first_k_dense_replace": 1, "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16, "v_head_dim": 24,
    },
}  # fmt: skip
_LISTS = "model.layers", "model.decoder.layers", "transformer.h", "gpt_neox.layers"


def write_random(folder, family, **changes):
    """Write a model in f32, with any experts stacked, and return its tensors."""
    config = {"model_type": family, **_SIZES, **_FAMILIES.get(family, _GROUPED), **changes}
    name = architecture_for(config, "AutoModelForCausalLM")
    layers = [f"{stem}.{at}.x" for stem in _LISTS for at in range(config["num_hidden_layers"])]
    architecture, rng = Architecture(name, config, layers), np.random.default_rng(0)
    tensors = {
        key: rng.random(sizes, np.float32) - 0.5
        for key, sizes in architecture.parameters.items()
        if not (key == "lm_head.weight" and architecture.traits[0].is_tied)
    }
    write_model(folder, tensors, architectures=[name], **config)
    return tensors


def separated(tensors, family):
    """Give each expert matrices of its own, under the names that the family's files have."""
    parts = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    found = {}
    for name, x in tensors.items():
        stored = name.replace(".mlp.", ".block_sparse_moe.") if family == "mixtral" else name
        if x.ndim < 3:
            found[stored] = x
            continue
        group, _, stack = stored.rpartition(".")
        modules = parts[:2] if stack == "gate_up_proj" else parts[2:]
        for at, expert in enumerate(x.swapaxes(1, 2) if family == "llama4_text" else x):
            for module, rows in zip(modules, np.split(expert, len(modules)), strict=True):
                found[f"{group}.{at}.{module}.weight"] = rows
    return found
