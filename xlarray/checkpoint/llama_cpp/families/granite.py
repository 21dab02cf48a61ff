"""Granite, and those models of Granite 4 that have neither Mamba's layers nor experts."""

from gguf import MODEL_ARCH, MODEL_TENSOR, Keys

from xlarray.checkpoint.llama_cpp.family import AS_STORED, Family
from xlarray.checkpoint.llama_cpp.rotation import Rotation
from xlarray.checkpoint.llama_cpp.rules import ROTATED_NEIGHBOURS, Rule, Split, named
from xlarray.checkpoint.llama_cpp.settings import (
    BIASES,
    DECODER,
    FULL,
    HEADS,
    INNER,
    SILU,
    Count,
    Derived,
    Fixed,
    Number,
    Required,
)

_DEFAULTS = {"attention_multiplier": 1.0, "logits_scaling": 1.0}
_COMMON = (
    *DECODER,
    *HEADS,
    SILU,
    *BIASES,
    Rotation(("linear", "yarn", "llama3")),
    Derived(Keys.Rope.SCALING_FINETUNED, True),  # which here says that there is a rope
    Number(Keys.Attention.SCALE, "attention_multiplier", lambda config: config.head_width**-0.5),
    Number(Keys.LLM.EMBEDDING_SCALE, "embedding_multiplier", 1.0),
    Number(Keys.LLM.RESIDUAL_SCALE, "residual_multiplier", 1.0),
    Number(Keys.LLM.LOGIT_SCALE, "logits_scaling"),
)

GRANITE = Family(
    MODEL_ARCH.GRANITE, {"granite": AS_STORED}, [*_COMMON, INNER], [ROTATED_NEIGHBOURS], _DEFAULTS
)
GRANITE_4 = Family(
    MODEL_ARCH.GRANITE,
    {"granitemoehybrid": AS_STORED},
    [
        Required(
            "layer_types",
            lambda config: (
                config.get("layer_types")
                in ([kind] * config.layers for kind in (FULL, "attention"))
            ),
            "has another architecture for Mamba's layers",
        ),
        *_COMMON,
        Count(Keys.LLM.FEED_FORWARD_LENGTH, "shared_intermediate_size"),
        Fixed("num_local_experts", 0),
        Required(
            "position_embedding_type",
            lambda config: config.get("position_embedding_type") == "rope",
            "is given a rope",
        ),
    ],
    [
        ROTATED_NEIGHBOURS,
        Split(
            r"input_linear\.weight", into=(named(MODEL_TENSOR.FFN_GATE), named(MODEL_TENSOR.FFN_UP))
        ),
        Rule(r"output_linear\.weight", name=named(MODEL_TENSOR.FFN_DOWN)),
    ],
    _DEFAULTS,
    overflowing=("ffn_down.weight",),  # the third layer of granite-4.0-350m has inputs of 72,000
)
