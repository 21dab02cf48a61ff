"""Translates the names that Meta's, Mistral's and torchtitan's own code gives a model's tensors.

Rotary attention turns pairs of rows in each head of `wq` and `wk`. That code mostly pairs
neighbours, where transformers mostly pairs each row of a head's first half with one of its second.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.models.config import towers
from xlarray.checkpoint.models.heads import declared_attentions
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief


class _NativeFamily(NamedTuple):
    is_reordered: bool  # whether it pairs neighbours while transformers pairs halves
    has_known_names: bool = False  # whether the tables below name all its tensors


_FAMILIES = {
    **dict.fromkeys(
        ("llama", "mistral", "ministral", "ministral3", "mixtral"), _NativeFamily(True, True)
    ),
    # torchtitan pairs the halves of these, as transformers does.
    "qwen3": _NativeFamily(False, True),
    **dict.fromkeys(("qwen3_moe", "gpt_oss"), _NativeFamily(False)),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _NativeFamily(False)
    ),
    # transformers pairs the neighbours of these, as their own code does.
    **dict.fromkeys(("llama4", "llama4_text", "deepseek_v2", "deepseek_v3"), _NativeFamily(False)),
}
_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "lm_head": "lm_head",
}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{own}": f"self_attn.{own}_proj" for own in "qkvo"},
    **{f"attention.qkv_linear.w{own}": f"self_attn.{own}_proj" for own in "qkv"},
    **{f"attention.{own}_norm": f"self_attn.{own}_norm" for own in "qk"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.gate": "block_sparse_moe.gate",
}
_NAME = re.compile(r"(?:model\.)?(?:layers\.(?P<layer>[0-9]+)\.)?(?P<module>.+)\.(?P<own>\w+)")
_EXPERT = re.compile(r"feed_forward(\.experts\.[0-9]+\.w[123])")
_FREQUENCIES = re.compile(r"(.*\.)?(rope\.freqs|freqs_cis)")  # transformers computes them
_ROTATED = re.compile(r"(^|\.)w[qk]\.")
_ROTATED_IN_TRANSFORMERS = re.compile(r"(^|\.)[qk]_proj\.(weight|bias)$")


def transformers_names(
    config: Mapping[str, Any], names: Mapping[str, str]
) -> dict[str, str | None]:
    """Translate, by key, the names of a model that has native ones. None leaves a tensor out."""
    family = _FAMILIES.get(str(config.get("model_type")))
    if not (family and family.has_known_names and any(map(_ROTATED.search, names.values()))):
        return {}
    found: dict[str, str | None] = {}
    for key, name in names.items():
        if _FREQUENCIES.fullmatch(name):
            found[key] = None
        elif (match := _NAME.fullmatch(name)) and (module := _module(match)):
            found[key] = f"{module}.{match['own']}"
    return found


def _module(match: re.Match[str]) -> str | None:
    if match["layer"] is None:
        return _MODULES.get(match["module"])
    expert = _EXPERT.fullmatch(match["module"])
    module = f"block_sparse_moe{expert[1]}" if expert else _LAYER_MODULES.get(match["module"])
    return module and f"model.layers.{match['layer']}.{module}"


def is_rotated_and_renamed(key: str, name: str) -> bool:
    """Tell whether a native query or key projection gets its name in transformers."""
    return bool(_ROTATED.search(key) and _ROTATED_IN_TRANSFORMERS.search(name))


def reordered_head_width(config: Mapping[str, Any]) -> int | None:
    """Return the width of a head, or None if transformers keeps the order of its rows."""
    kind = config.get("model_type")
    family, heads = _FAMILIES.get(str(kind)), list(declared_attentions(config))
    if family and not family.is_reordered and config.get("rope_interleave", True):
        return None
    if family and family.is_reordered and heads and heads[-1].widths and _rotates_all(config):
        return heads[-1].widths[-1]
    reason = f"for this config of {brief(kind)}" if config else "without --config"
    raise InvalidValueError(
        f"it is not known {reason} which of its rows are rotated together; if they are in "
        f"transformers' order already, first convert it to a .safetensors file with only --rename"
    )


def _rotates_all(config: Mapping[str, Any]) -> bool:
    places = [place for one in towers(config) for place in (one, one.get("rope_parameters"))]
    shares = (place.get("partial_rotary_factor") for place in places if isinstance(place, dict))
    return all(share in (None, 1) for share in shares)
