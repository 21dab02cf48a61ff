"""Builds configs, and real models on torch's meta device, which allocates nothing."""

import contextlib
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

# For configs whose defaults leave these open, so that their models cannot be built.
_SIZES = {
    "vocab_size": 1024,
    "head_dim": 128,
    "num_key_value_heads": 1,
    "num_experts": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 256,
    "vocabulary_map": {},
    "layer_types": ["full_attention", "conv"] * 64,
}


def default_config(kind: type) -> PreTrainedConfig:
    """Make a default config. One that only joins others has none, and gets BERT's for each."""
    with contextlib.suppress(ValueError, TypeError):
        return kind()
    return kind(**{key: transformers.BertConfig().to_dict() for key in kind.sub_configs})


def build(kind: type, config: PreTrainedConfig) -> Any:
    """Build a model. Its own config may be the text part of this one, and may have gained sizes."""
    if isinstance(config.get_text_config(), kind.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        try:
            return kind._from_config(config)
        except (TypeError, AttributeError):
            for fields in vars(config), vars(config.get_text_config()):
                fields.update({k: size for k, size in _SIZES.items() if fields.get(k, 0) is None})
                fields.setdefault("head_dim", _SIZES["head_dim"])
                fields.setdefault("num_key_value_heads", _SIZES["num_key_value_heads"])
            if attention := getattr(config, "attn_config", None):
                vars(attention).setdefault("rope_theta", 1e4)
            return kind._from_config(config)
