"""What a config says of its model, which may be nested: its type, and its attention heads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.models.families import table
from xlarray.shape.element_types import PrimitiveType, primitive_type

_TYPE_KEYS = "dtype", "torch_dtype"
_TYPES = {name: primitive_type(name) for name in ("bfloat16", "float16", "float32")}
_LANGUAGE = re.compile(r"text|llm|language|thinker|decoder")
_DEEPEST = 3
# Keys of configs that come with code of their own, or that transformers does not translate.
_OTHER_KEYS = {
    "num_key_value_heads": [
        "num_kv_heads",
        "n_kv_heads",
        "n_head_kv",
        "num_query_groups",
        "multi_query_group_num",
    ],
}


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    widths: tuple[int, ...]  # of a head, the usual one last. Latent attention has several.


def _nested(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    found = (key for key in config if key.endswith("_config") and key != "quantization_config")
    return {key: config[key] for key in found if isinstance(config[key], dict)}


def towers(config: Mapping[str, Any], depth: int = _DEEPEST) -> Iterator[Mapping[str, Any]]:
    """The config and those within it. The language model's comes last."""
    nested = _nested(config) if depth else {}
    language = [key for key in nested if _LANGUAGE.search(key)]
    for key in nested:
        if key not in language:
            yield from towers(nested[key], depth - 1)
    yield config
    for key in language:
        yield from towers(nested[key], depth - 1)


def setting(config: Mapping[str, Any], name: str) -> int:
    """A positive number under any of its keys, or 0.

    It takes 8.0 and "8" too: to overlook one would turn off checks without a word.
    """
    keys = name, *_OTHER_KEYS.get(name, ()), *table().settings.get(name, ())
    found = (re.fullmatch(r"([1-9][0-9]{0,18})(\.0)?", str(config.get(key))) for key in keys)
    return next((int(match[1]) for match in found if match), 0)


def attentions(config: Mapping[str, Any]) -> Iterator[Attention]:
    """Of each tower, the language model's last."""
    for tower in towers(config):
        if heads := setting(tower, "num_attention_heads"):
            kv_heads = setting(tower, "num_key_value_heads") or heads
            kv_heads = 1 if tower.get("multi_query") and "n_inner" in tower else kv_heads
            usual = setting(tower, "head_dim") or setting(tower, "hidden_size") // heads
            plain, rotary, value = (
                setting(tower, f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v")
            )
            others = plain + rotary, plain + value, value, setting(tower, "global_head_dim")
            widths = tuple(filter(None, [*others, usual]))
            if heads % kv_heads == 0:
                yield Attention(heads, kv_heads, widths)


def model_type(config: Mapping[str, Any]) -> PrimitiveType | None:
    """Loaders cast the weights to it."""
    configs = config, *reversed(list(towers(config)))
    names = (tower.get(key) for tower in configs for key in _TYPE_KEYS)
    return _TYPES.get(str(next(filter(None, names), None)))


def with_model_type(
    config: Mapping[str, Any], element_type: PrimitiveType, depth: int = _DEEPEST
) -> Mapping[str, Any]:
    """It stays as it is if a config cannot name this type."""
    name = next((name for name, known in _TYPES.items() if known is element_type), None)
    if name is None or depth < 0:
        return config
    nested = {k: with_model_type(v, element_type, depth - 1) for k, v in _nested(config).items()}
    return {**config, **nested, **{key: name for key in _TYPE_KEYS if config.get(key)}}
