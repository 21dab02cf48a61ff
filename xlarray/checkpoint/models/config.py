"""Reads and changes a model's type and sizes in its config, which may be nested."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from xlarray.checkpoint.models.families import table
from xlarray.shape.element_types import PrimitiveType, primitive_type

_TYPE_KEYS = "dtype", "torch_dtype"
_TYPES = {name: primitive_type(name) for name in ("bfloat16", "float16", "float32")}
_LANGUAGE = re.compile(r"text|llm|language|thinker|decoder")
_DEEPEST = 3
_TIE, _VOCABULARY, _END = "tie_word_embeddings", "vocab_size", "eos_token_id"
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


def _nested(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    found = (key for key in config if key.endswith("_config") and key != "quantization_config")
    return {key: config[key] for key in found if isinstance(config[key], dict)}


def towers(config: Mapping[str, Any], depth: int = _DEEPEST) -> Iterator[Mapping[str, Any]]:
    """Yield the config and those within it. The language model's comes last."""
    nested = _nested(config) if depth else {}
    language = [key for key in nested if _LANGUAGE.search(key)]
    for key in nested:
        if key not in language:
            yield from towers(nested[key], depth - 1)
    yield config
    for key in language:
        yield from towers(nested[key], depth - 1)


def setting(config: Mapping[str, Any], name: str) -> int:
    """Return a setting's positive value under any of its keys, or 0.

    It takes 8.0 and "8" too: to overlook one would turn off checks without a word.
    """
    keys = name, *_OTHER_KEYS.get(name, ()), *table().settings.get(name, ())
    found = (re.fullmatch(r"([1-9][0-9]{0,18})(\.0)?", str(config.get(key))) for key in keys)
    return next((int(match[1]) for match in found if match), 0)


def model_type(config: Mapping[str, Any]) -> PrimitiveType | None:
    """Return the element type that the config names. Loaders cast the weights to it."""
    configs = config, *reversed(list(towers(config)))
    names = (tower.get(key) for tower in configs for key in _TYPE_KEYS)
    return _TYPES.get(str(next(filter(None, names), None)))


def with_model_type(
    config: Mapping[str, Any], element_type: PrimitiveType, depth: int = _DEEPEST
) -> Mapping[str, Any]:
    """Set the config's element type, unless it is one that a config cannot name."""
    name = next((name for name, known in _TYPES.items() if known is element_type), None)
    if name is None or depth < 0:
        return config
    nested = {k: with_model_type(v, element_type, depth - 1) for k, v in _nested(config).items()}
    return {**config, **nested, **{key: name for key in _TYPE_KEYS if config.get(key)}}


def tying(config: Mapping[str, Any]) -> list[Any]:
    """List what a config and those within it say about tying the head to the embedding."""
    return [tower[_TIE] for tower in towers(config) if _TIE in tower]


def untied(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if not config:
        return config
    nested = {k: v | {_TIE: False} for k, v in config.items() if isinstance(v, dict) and _TIE in v}
    return {**config, **nested, _TIE: False}


def with_vocabulary(config: Mapping[str, Any], size: int) -> Mapping[str, Any]:
    return _with_setting(config, _VOCABULARY, size) if config else config


def with_end_token(config: Mapping[str, Any], token: int, keeps_others: bool) -> Mapping[str, Any]:
    """Change a model's config, or its generation config, so that this token ends a text."""
    given = next((one[_END] for one in reversed(list(towers(config))) if _END in one), None)
    if given is None:
        given = []
    ends = given if isinstance(given, list) else [given]
    if token in ends:
        return config
    return _with_setting(config, _END, [token, *ends] if keeps_others and ends else token)


def _with_setting(config: Mapping[str, Any], key: str, value: object) -> Mapping[str, Any]:
    """Set a key for the language model, and in any config around that one which repeats it."""
    language = list(towers(config))[-1]

    def changed(tower: Mapping[str, Any]) -> Mapping[str, Any] | None:
        if tower is language:
            return {**tower, key: value}
        for name, inner in tower.items():
            if isinstance(inner, dict) and (new := changed(inner)):
                return {**tower, name: new, **({key: value} if key in tower else {})}
        return None

    return changed(config) or config
