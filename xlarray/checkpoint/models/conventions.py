"""Tells what a module is from its name, for models whose family is unknown or does not say."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

# Servers build these unquantised, or need them so. Some have no module in transformers.
_TOWER = re.compile(r"vision|visual|audio|image|speech|projector|(^|\.)(vit|vpm|mlp1)(\.|$)")
_GATE = re.compile(r"router|(^|\.)(gate|shared_expert_gate|eh_proj|mtp\.fc)(\.|$)", re.IGNORECASE)
_NOT_LINEAR = re.compile(
    r"""
    embe?d | norm                                             # anywhere
    | (^|\.) (wte | wpe | shared | (\w+_)?embs? | relative_attention_bias | ln(_\w+)?) $
    | (^|\.) ((\w+_)?head | output_layer | output_projection | classifier | score | cls) (\.|$)
    | ^ (\w+\.)? (output | proj_out) $                        # heads, outside any layer
    """,
    re.VERBOSE | re.IGNORECASE,
)

# The first group is the module of a layer's experts, and the last says which matrix it is.
STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")
SEPARATE = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)\.weight")

_ATTENTION = re.compile(r"(.*\.\w*(?:[Aa]ttention|attn)(?!\w*norm)\w*)\.")
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|(word|tok)_embeddings|embed_in|shared|embed|embeddings?)\.weight$"
)
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|output|head|proj_out|output_projection)\.(weight|bias)$"
)

# The modules of the families that have transformers' Conv1D.
CONV1D = "c_attn", "q_attn", "c_proj", "c_fc"
# The modules of a separate expert, where a family has no names of its own for them.
EXPERT_PARTS = "gate_proj", "up_proj", "down_proj"
# What Granite's files call stacked experts, and what its loaded models do.
OLDER_STACKS = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}


class Projection(StrEnum):
    """A projection says what a linear module of a transformer computes."""

    QUERY = "query"
    KV = "KV"
    QKV = "fused"  # all queries, then all keys, then all values
    QKV_BY_HEAD = "fused by head"
    ATTENTION_OUTPUT = "attention's output"
    UP = "up"
    GATE_UP = "gate and up"
    DOWN = "down"


_PROJECTIONS = [
    (re.compile(rf"(^|\.)({names})$"), projection)
    for projection, names in {
        Projection.QUERY: r"q_proj|wq|query|q_lin|q_b_proj|wq_b|kv_b_proj|wkv_b|\w*Attention\.q",
        Projection.KV: r"[kv]_proj|w[kv]|key|value|[kv]_lin|\w*Attention\.[kv]",
        Projection.QKV: r"qkv|qkv_proj|[Ww]qkv|c_attn",
        Projection.QKV_BY_HEAD: r"query_key_value",
        Projection.DOWN: (
            r"down_proj|w2|fc2|dense_4h_to_h|fc_out|output_linear|mlp\.(c_proj|Wo)"
            r"|\w*Dense\.wo|\d+\.output\.dense"
        ),
        Projection.ATTENTION_OUTPUT: (
            r"o_proj|[Ww]o|out_proj|out_lin|attn\.c_proj|\w*Attention\.o"
            r"|\w*(attention|attn)\.(output\.)?dense"
        ),
        Projection.UP: (
            r"gate_proj|up_proj|w[13]|fc1|dense_h_to_4h|fc_in|(c_fc|wi)(_[01])?|intermediate\.dense"
        ),
        Projection.GATE_UP: r"gate_up_proj|input_linear|mlp\.Wi",
    }.items()
]


def module_of(name: str) -> str:
    return re.sub(r"[._](weight|bias)$", "", name)


def projection_of(name: str) -> Projection | None:
    module = module_of(name)
    return next((kind for pattern, kind in _PROJECTIONS if pattern.search(module)), None)


def block_of(name: str) -> str:
    """Return the attention or the MLP that a tensor would be part of."""
    parent = module_of(name).rpartition(".")[0]
    if attention := _ATTENTION.match(f"{parent}."):
        return attention[1]
    return re.sub(r"\.(intermediate|output)$", "", parent)  # BERT's two halves


def is_attention(block: str) -> bool:
    return bool(_ATTENTION.fullmatch(f"{block}."))


def is_in_tower(module: str) -> bool:
    return bool(_TOWER.search(module))


def is_gate(module: str) -> bool:
    return bool(_GATE.search(module))


def may_be_linear(module: str) -> bool:
    """Tell whether a module is not named like an embedding, a norm or a head."""
    return not _NOT_LINEAR.search(module)


def is_embedding(name: str) -> bool:
    """Tell whether a tensor outside any layer or tower is named like the token embedding."""
    return bool(_EMBEDDING.search(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name))


def is_classifier(name: str) -> bool:
    """Tell whether a tensor is part of the head of a model that labels, scores or answers."""
    return bool(re.match(r"(classifier|score|qa_outputs)\.", name))


def has_qkv_in_turn(config: Mapping[str, Any]) -> bool:
    """Tell whether a fused QKV has all queries, then all keys, then all values.

    Two families use the usual name for another order.
    """
    family = config.get("model_type")
    return family != "codegen" and (
        family != "gpt_bigcode" or bool(config.get("multi_query", True))
    )


def is_of_diffusers(config: Mapping[str, Any]) -> bool:
    return "_diffusers_version" in config or ("_class_name" in config and not names_family(config))


def names_family(config: Mapping[str, Any]) -> bool:
    return any(key in config for key in ("model_type", "architectures", "auto_map"))
