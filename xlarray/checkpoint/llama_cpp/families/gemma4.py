"""Gemma 4, with or without experts. Its layers differ in their heads, and the last may share."""

import re
from dataclasses import replace
from typing import Any

from gguf import MODEL_ARCH, MODEL_TENSOR, Keys

from xlarray.checkpoint.llama_cpp.config import Config, GgufModel, collapsed
from xlarray.checkpoint.llama_cpp.family import AS_NAMED, Family
from xlarray.checkpoint.llama_cpp.rotation import LOCAL_ROTATION, Rotation
from xlarray.checkpoint.llama_cpp.rules import STACKED_EXPERTS, Rule, named
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    EXPERT_INNER,
    FULL,
    NO_BIASES,
    SLIDING,
    WINDOW,
    Count,
    Derived,
    Fixed,
    Number,
    Optional,
    Setting,
    Shown,
    experts,
    layer_types,
)

_SHARED, _HEADS, _WIDTH = "num_kv_shared_layers", "num_key_value_heads", "head_dim"
_GLOBAL = {_HEADS: "num_global_key_value_heads", _WIDTH: "global_head_dim"}
_KEYS_OR_VALUES = re.compile(r"\.([0-9]{1,9})\.(self_attn\.|attn_)[kv][._]")


def _first_sharing(config: Config) -> int:
    """Return the first layer that takes its keys and values from an earlier one."""
    return config.layers - config.count(_SHARED, 0, least=0, most=config.layers)


def _is_unused(name: str, config: Config) -> bool:
    match = _KEYS_OR_VALUES.search(name)
    return match is not None and _first_sharing(config) <= int(match[1]) < config.layers


class _Layers(Setting):
    """A GGUF lists these settings for each layer."""

    def write(self, config: Config) -> dict[str, Any]:
        kinds = config.get("layer_types", layer_types(SLIDING, 6, config))
        first = _first_sharing(config)
        is_list = isinstance(kinds, list) and len(kinds) == config.layers
        if not is_list or kinds.count(SLIDING) + kinds.count(FULL) < config.layers:
            raise config.invalid("layer_types", f"{SLIDING} or {FULL} for each layer")
        kinds = [*kinds[:-1], FULL]  # as transformers makes it
        if first < config.layers and kinds[:first][-2:] != [SLIDING, FULL]:
            raise config.refusal(_SHARED, "llama.cpp shares those of the two layers before them")
        heads, inner = config.count(_HEADS), config.count("intermediate_size")
        own = self._of_full_layers(config, kinds)
        config.values |= {
            "layer_types": kinds,
            "per_layer_config": {at: own for at, kind in enumerate(kinds) if kind == FULL},
            "kv_sharing_modes": [None] * first + ["reuse"] * (config.layers - first),
            _GLOBAL[_WIDTH]: own[_WIDTH],
        }
        wide = 2 * inner if config.get("use_double_wide_mlp") else inner
        return {
            Keys.Attention.SLIDING_WINDOW_PATTERN: [kind == SLIDING for kind in kinds],
            Keys.Attention.HEAD_COUNT_KV: collapsed(
                [own[_HEADS] if kind == FULL else heads for kind in kinds]
            ),
            Keys.LLM.FEED_FORWARD_LENGTH: collapsed(
                [inner] * first + [wide] * (config.layers - first)
            ),
        }

    def _of_full_layers(self, config: Config, kinds: list[str]) -> dict[str, int]:
        """Return the heads of the layers with full attention, which must all be alike."""
        usual = {_HEADS: config.count(_HEADS), _WIDTH: config.head_width}
        if "per_layer_config" not in config.values:
            heads = usual[_HEADS]
            if config.get("attention_k_eq_v"):
                heads = config.count(_GLOBAL[_HEADS], heads)
            return {_HEADS: heads, _WIDTH: config.count(_GLOBAL[_WIDTH], 512)}
        given = config.get("per_layer_config", {})
        if not isinstance(given, dict) or not all(isinstance(one, dict) for one in given.values()):
            raise config.invalid("per_layer_config", "an object for each of some layers")
        by_layer = {str(key).lstrip("0") or "0": usual | one for key, one in given.items()}
        layers = [by_layer.get(str(at), usual) for at in range(config.layers)]
        full = layers[-1]
        expected = [full if kind == FULL else usual for kind in kinds]
        if layers != expected or full.keys() != usual.keys():
            raise config.refusal("per_layer_config", "llama.cpp has only two kinds of head")
        return {name: Config(full).count(name) for name in usual}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        slides = model.listed(Keys.Attention.SLIDING_WINDOW_PATTERN, bool, config.layers)
        heads, inner = (
            found if isinstance(found := model.get(key), list) and found else [found]
            for key in (Keys.Attention.HEAD_COUNT_KV, Keys.LLM.FEED_FORWARD_LENGTH)
        )
        first_full = slides.index(False) if False in slides else 0
        return {
            "layer_types": [SLIDING if one else FULL for one in slides],
            _HEADS: heads[0],
            _GLOBAL[_HEADS]: heads[-1],
            "attention_k_eq_v": not model.has(rf"^blk\.{first_full}\.attn_v\."),
            "intermediate_size": inner[0],
            "use_double_wide_mlp": inner[0] != inner[-1],
        }


GEMMA_4 = Family(
    MODEL_ARCH.GEMMA4,
    {"gemma4_text": AS_NAMED, "gemma4": AS_NAMED},
    [
        *DECODER,
        NO_BIASES,
        WINDOW,
        Count(Keys.Attention.SHARED_KV_LAYERS, _SHARED, 0, least=0),
        Count(Keys.Attention.KEY_LENGTH_SWA, _WIDTH),
        Derived(Keys.Attention.VALUE_LENGTH_SWA, lambda config: config.head_width),
        Derived(Keys.Rope.DIMENSION_COUNT_SWA, lambda config: config.head_width),
        _Layers(),
        Count(Keys.Attention.KEY_LENGTH, _GLOBAL[_WIDTH]),
        Derived(Keys.Attention.VALUE_LENGTH, lambda config: config.count(_GLOBAL[_WIDTH])),
        Rotation(("proportional",), width=lambda config: config.count(_GLOBAL[_WIDTH])),
        Fixed("rope_parameters.rope_type", "proportional"),
        *LOCAL_ROTATION,
        Count(Keys.LLM.EMBD_LENGTH_PER_LAYER_INP, "hidden_size_per_layer_input", 0, least=0),
        Optional(
            "hidden_size_per_layer_input",
            [Fixed("vocab_size_per_layer_input", lambda config: config.count("vocab_size"))],
        ),
        Shown("enable_moe_block", "ffn_gate_inp"),
        Optional("enable_moe_block", [*experts("num_experts", "top_k_experts"), EXPERT_INNER]),
        Number(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, "final_logit_softcapping", 30.0, is_nullable=True),
        Fixed("hidden_activation", "gelu_pytorch_tanh", ("gelu_new",)),
        Fixed("use_bidirectional_attention", None, ("vision",)),
    ],
    [
        replace(STACKED_EXPERTS, is_usually_whole=True),
        Rule(r"router\.scale", name=named(MODEL_TENSOR.FFN_GATE_INP, ".scale")),
        Rule(r"router\.per_expert_scale", name=named(MODEL_TENSOR.FFN_DOWN_EXP, ".scale")),
    ],
    defaults={
        "sliding_window": 512,
        "rope_local_base_freq": 1e4,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    },
    is_unused=_is_unused,
    prefers_merges=True,
    shown_tokens=(
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    ),
)
