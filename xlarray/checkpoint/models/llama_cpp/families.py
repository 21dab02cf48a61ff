"""The families that can be made a GGUF, by their `model_type` in config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class GgufFamily(NamedTuple):
    architecture: str  # llama.cpp's name for it
    defaults: Mapping[str, Any] = {}  # transformers', for what a config may leave out
    takes_biases: bool = False
    has_experts: bool = False
    interleaves_rotation: bool = False  # whether llama.cpp rotates neighbours, not halves


FAMILIES = {
    "llama": GgufFamily("llama", takes_biases=True, interleaves_rotation=True),
    "mistral": GgufFamily(
        "llama",
        {"num_key_value_heads": 8, "sliding_window": 4096, "use_sliding_window": True},
        interleaves_rotation=True,
    ),
    "qwen2": GgufFamily("qwen2", {"sliding_window": 4096}, takes_biases=True),
    "qwen3": GgufFamily("qwen3", {"sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": GgufFamily(
        "qwen3moe",
        {"sliding_window": 4096, "num_key_value_heads": 4, "num_experts_per_tok": 8},
        has_experts=True,
    ),
}
