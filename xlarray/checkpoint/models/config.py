"""The type that a config names for its model. Loaders cast the weights to it."""

from collections.abc import Mapping
from typing import Any

from xlarray.shape.element_types import PrimitiveType, primitive_type

_TYPE_KEYS = "dtype", "torch_dtype"
_TYPES = {name: primitive_type(name) for name in ("bfloat16", "float16", "float32")}
_TOWERS = "text_config", "vision_config", "audio_config"


def model_type(config: Mapping[str, Any]) -> PrimitiveType | None:
    return _TYPES.get(str(next(filter(None, map(config.get, _TYPE_KEYS)), None)))


def with_model_type(config: Mapping[str, Any], element_type: PrimitiveType) -> Mapping[str, Any]:
    """It stays as it is if a config cannot name this type."""
    name = next((name for name, known in _TYPES.items() if known is element_type), None)
    if name is None:
        return config
    towers = {
        key: with_model_type(value, element_type)
        for key, value in config.items()
        if key in _TOWERS and isinstance(value, dict)
    }
    return {**config, **towers, **{key: name for key in _TYPE_KEYS if config.get(key)}}
