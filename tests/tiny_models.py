"""Small random models, which transformers makes, saves and loads."""

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

# Our own warnings stay errors.
QUIET = [
    pytest.mark.filterwarnings(f"ignore::{kind}Warning")
    for kind in ("Deprecation", "User", "Future")
]
_SIZES = {
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim", "q_lora_rank", "kv_lora_rank"], 128),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "n_inner", "moe_intermediate_size"], 256),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "bos_token_id"], 1),
    **dict.fromkeys(["num_hidden_layers", "num_experts_per_tok", "eos_token_id"], 2),
    **{"vocab_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    **{"max_position_embeddings": 64, "pad_token_id": 0, "shared_expert_intermediate_size": 256},
}


def config_of(family, **changes):
    usual = transformers.AutoConfig.for_model(family)
    sizes = {
        key: n for key, n in _SIZES.items() if key in vars(usual) or key in usual.attribute_map
    }
    if "kv_lora_rank" in sizes:
        sizes = {key: n for key, n in sizes.items() if key != "head_dim"} | {
            "num_key_value_heads": 4
        }
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def randomised(model, dtype):
    """Norms and biases too, so that none can be lost unnoticed."""
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.03
    return model.to(dtype).eval().requires_grad_(False)


def saved(folder, family, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = config_of(family, **changes)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config), dtype)
    model.save_pretrained(folder)
    return model


def loaded(folder, kind=transformers.AutoModelForCausalLM, **options):
    model, faults = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(faults.values()), faults
    return model.requires_grad_(False)


def logits(model):
    return model(torch.arange(3, 23)[None], use_cache=False).logits[0].float()


def typical_error(first, second):
    """Of a token's logits. A few may go to other experts."""
    return float(((first - second).norm(dim=1) / second.norm(dim=1)).median())
