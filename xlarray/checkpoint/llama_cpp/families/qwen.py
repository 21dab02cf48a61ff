"""Qwen 2 and Qwen 3."""

from gguf import MODEL_ARCH

from xlarray.checkpoint.llama_cpp.family import Family, TokenizerClass
from xlarray.checkpoint.llama_cpp.rotation import Rotation
from xlarray.checkpoint.llama_cpp.rules import STACKED_EXPERTS
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    EXPERT_INNER,
    HEADS,
    INNER,
    NO_BIASES,
    SILU,
    WHOLE_HEADS,
    Fixed,
    NoWindow,
    experts,
)

QWEN_TOKENIZER = TokenizerClass("Qwen2Tokenizer")
_COMMON = *DECODER, *HEADS, INNER, SILU, Rotation(), NoWindow("use_sliding_window")

QWEN_2 = Family(
    MODEL_ARCH.QWEN2,
    {"qwen2": QWEN_TOKENIZER._replace(is_forced=True)},
    [*_COMMON, WHOLE_HEADS],
    defaults={"sliding_window": 4096},
)
QWEN_3 = Family(
    MODEL_ARCH.QWEN3,
    {"qwen3": QWEN_TOKENIZER},
    [*_COMMON, NO_BIASES],
    defaults={"sliding_window": 4096},
)
QWEN_3_MOE = Family(
    MODEL_ARCH.QWEN3MOE,
    {"qwen3_moe": QWEN_TOKENIZER},
    [
        *QWEN_3.settings,
        *experts("num_experts"),
        EXPERT_INNER,
        Fixed("norm_topk_prob", True),
        Fixed("decoder_sparse_step", 1),
        Fixed("mlp_only_layers", []),
    ],
    [STACKED_EXPERTS],
    defaults={"sliding_window": 4096, "norm_topk_prob": False},
)
