"""Qwen3.5, in which most layers have linear attention: a gated delta rule."""

from dataclasses import replace

from gguf import MODEL_ARCH, MODEL_TENSOR, Keys

from xlarray.checkpoint.llama_cpp.changes import NegativeExponential, PlusOne, Regrouped, Reshaped
from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.checkpoint.llama_cpp.family import Family, TokenizerClass
from xlarray.checkpoint.llama_cpp.rotation import Rotation, Sections
from xlarray.checkpoint.llama_cpp.rules import STACKED_EXPERTS, Rule, named
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    EXPERT_INNER,
    HEADS,
    INNER,
    LINEAR,
    NO_BIASES,
    SILU,
    Count,
    Derived,
    Fixed,
    Period,
    Required,
    experts,
)

_KEYS, _VALUES = "linear_num_key_heads", "linear_num_value_heads"
_WIDTH, _TAPS = "linear_key_head_dim", "linear_conv_kernel_dim"


def _grid(config: Config) -> tuple[int, int]:
    """Return the number of key heads, and of value heads for each.

    transformers keeps a key head's value heads together, and llama.cpp deals them out.
    """
    return config.count(_KEYS), config.count(_VALUES) // config.count(_KEYS)


_HEADS = Regrouped(lambda config: (*_grid(config), 1))
_ROWS = Regrouped(lambda config: (*_grid(config), config.count(_WIDTH)))
_AFTER_KEYS = replace(_ROWS, start=lambda config: 2 * config.count(_KEYS) * config.count(_WIDTH))
_FLAT = Reshaped(
    lambda config: (-1, 1, config.count(_TAPS)), lambda config: (-1, config.count(_TAPS))
)
_RULES = (
    Rule(r"in_proj_qkv\.weight", [_AFTER_KEYS]),
    Rule(r"conv1d\.weight", [_FLAT, _AFTER_KEYS]),
    Rule(r"in_proj_z\.weight", [_ROWS]),
    Rule(r"in_proj_[ab]\.weight", [_HEADS]),
    Rule(r"out_proj\.weight", [replace(_ROWS, axis=1)]),
    Rule(r"dt_bias", [_HEADS], named(MODEL_TENSOR.SSM_DT, ".bias")),
    Rule(r"A_log", [_HEADS, NegativeExponential()], named(MODEL_TENSOR.SSM_A, "")),
    Rule(r"linear_attn\.norm\.weight"),
    Rule(r"\w*norm\.weight", [PlusOne()]),
    STACKED_EXPERTS,
)
_SETTINGS = (
    *DECODER,
    *HEADS,
    SILU,
    NO_BIASES,
    Rotation(may_be_partial=True),
    Sections((11, 11, 10)),
    Period(Keys.LLM.FULL_ATTENTION_INTERVAL, LINEAR, 4, "full_attention_interval"),
    Count(Keys.SSM.CONV_KERNEL, _TAPS),
    Count(Keys.SSM.STATE_SIZE, _WIDTH),
    Count(Keys.SSM.GROUP_COUNT, _KEYS),
    Count(Keys.SSM.TIME_STEP_RANK, _VALUES),
    Derived(Keys.SSM.INNER_SIZE, lambda config: config.count(_VALUES) * config.count(_WIDTH)),
    Fixed("linear_value_head_dim", lambda config: config.count(_WIDTH)),
    Required(
        _VALUES,
        lambda config: config.count(_VALUES) % config.count(_KEYS) == 0,
        "shares them evenly",
    ),
)
_NAMED, _FORCED = TokenizerClass("Qwen3_5Tokenizer"), TokenizerClass("Qwen3_5Tokenizer", True)

QWEN_3_5 = Family(
    MODEL_ARCH.QWEN35,
    {"qwen3_5_text": _NAMED, "qwen3_5": _FORCED},
    [*_SETTINGS, INNER],
    _RULES,
    defaults={"partial_rotary_factor": 0.25},
)
QWEN_3_5_MOE = replace(
    QWEN_3_5,
    architecture=MODEL_ARCH.QWEN35MOE,
    model_types={"qwen3_5_moe_text": _FORCED, "qwen3_5_moe": _FORCED},
    settings=[
        *_SETTINGS,
        *experts("num_experts"),
        EXPERT_INNER,
        Count(Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH, "shared_expert_intermediate_size"),
    ],
)
