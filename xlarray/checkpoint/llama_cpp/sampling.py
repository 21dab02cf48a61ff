"""Translates a model's sampling defaults, which transformers has in generation_config.json."""

from collections.abc import Mapping
from typing import Any

from gguf import Keys

from xlarray.checkpoint.llama_cpp.config import GgufModel

_SAMPLING = {
    "temperature": (Keys.General.SAMPLING_TEMP, float),
    "top_k": (Keys.General.SAMPLING_TOP_K, int),
    "top_p": (Keys.General.SAMPLING_TOP_P, float),
    "min_p": (Keys.General.SAMPLING_MIN_P, float),
}


def sampling_properties(generation: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: kind(value)
        for name, (key, kind) in _SAMPLING.items()
        if isinstance(value := generation.get(name), int | float) and 0 <= value < 2**31
    }


def sampling_settings(model: GgufModel) -> dict[str, Any]:
    found = {name: model.get(key) for name, (key, _) in _SAMPLING.items()}
    found = {name: value for name, value in found.items() if isinstance(value, int | float)}
    return {"do_sample": True, **found} if found and found.get("temperature") != 0 else {}
