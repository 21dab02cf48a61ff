"""The families that can be made a GGUF, by their `model_type` in config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class GgufFamily(NamedTuple):
    architecture: str  # llama.cpp's name for it
    defaults: Mapping[str, Any] = {}  # transformers', for what a config may leave out
    # The modules that have a bias: always, or if this setting of the config is true.
    biases: Mapping[str, str | None] = {}
    normalises_heads: bool = False
    has_experts: bool = False
    interleaves_rotation: bool = False  # whether llama.cpp rotates neighbours, not halves

    def has_bias(self, module: str, config: Mapping[str, Any]) -> bool:
        setting = self.biases.get(module)
        return module in self.biases and (setting is None or bool(config.get(setting)))


_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")

FAMILIES = {
    "llama": GgufFamily(
        "llama",
        biases=dict.fromkeys((*_ATTENTION, "o_proj"), "attention_bias")
        | dict.fromkeys(_MLP, "mlp_bias"),
        interleaves_rotation=True,
    ),
    "mistral": GgufFamily(
        "llama",
        {"num_key_value_heads": 8, "sliding_window": 4096, "use_sliding_window": True},
        interleaves_rotation=True,
    ),
    "qwen2": GgufFamily("qwen2", {"sliding_window": 4096}, biases=dict.fromkeys(_ATTENTION)),
    "qwen3": GgufFamily("qwen3", {"sliding_window": 4096, "head_dim": 128}, normalises_heads=True),
    "qwen3_moe": GgufFamily(
        "qwen3moe",
        {"sliding_window": 4096, "num_key_value_heads": 4, "num_experts_per_tok": 8},
        normalises_heads=True,
        has_experts=True,
    ),
}
