"""How each class of config reads a config.json: its aliases, defaults and nested configs."""

import collections
import dataclasses
from typing import Any

from transformers import PreTrainedConfig

from . import symbols
from .building import default_config


class _Natural(symbols.Run):
    trips, loops = 1, []

    def ask(self, question: str, natural: bool) -> bool:
        return natural

    def assume(self, condition: str) -> None:
        pass


def config_row(kind: type, keys: set[str]) -> dict[str, Any]:
    """Say how the keys that formulas use are read from a config.json that may be older."""
    config, fields = default_config(kind), kind.__dataclass_fields__
    keys = keys | {"tie_word_embeddings", "per_layer_config", "num_labels"}
    aliases = collections.defaultdict(list)
    for alias, key in kind.attribute_map.items():
        aliases[key].append(alias)
    given, derived = {**config.to_dict(), "num_labels": config.num_labels}, _derived(kind)
    defaults = {}
    for key in sorted(keys):
        declared = fields[key].default if key in fields else dataclasses.MISSING
        value = given.get(key)
        if type(getattr(kind, key, None)) is bool and key not in fields:
            defaults[key] = getattr(kind, key)
            continue
        if declared is None and value is not None:
            derived.setdefault(key, "unknown")
        elif key == "num_labels" or value is None or (key in fields and type(value) in (bool, str)):
            is_computed = isinstance(getattr(kind, key, None), property)
            defaults |= {} if is_computed and key not in vars(PreTrainedConfig) else {key: value}
    nested = {}
    for key, own in kind.sub_configs.items():
        is_free = not issubclass(own, PreTrainedConfig) or own is PreTrainedConfig
        usual = vars(config).get(key)
        name = "" if is_free and usual is None else (type(usual) if is_free else own).__name__
        nested[key] = "?" * is_free + name
    row = {
        "aliases": {key: names for key, names in aliases.items() if key in keys},
        "fixed": {key: own for key, own in defaults.items() if _is_fixed(kind, key, own)},
        "defaults": defaults,
        "derived": {key: formula for key, formula in sorted(derived.items()) if key in keys},
        "nested": nested,
        "flat": [key for key in nested if key == "text_config" and _is_flat(kind)],
    }
    return {name: value for name, value in row.items() if value}


def _derived(kind: type) -> dict[str, str]:
    """Give the formulas of the settings that a config computes from its others."""
    symbols.Run.current = _Natural()
    sizes = {
        key: symbols.Integer(field.default, key)
        for key, field in kind.__dataclass_fields__.items()
        if type(field.default) is int
    }
    try:
        config = kind(**sizes)
    except Exception:
        return {}
    found = {key: value for key, value in vars(config).items() if key not in sizes}
    return {
        k: v.formula for k, v in found.items() if isinstance(v, symbols.Number) and v.formula != k
    }


def _is_fixed(kind: type, key: str, default: Any) -> bool:
    """Tell whether a switch is set whatever config.json says."""
    try:
        return type(default) is bool and getattr(kind(**{key: not default}), key) is default
    except Exception:
        return False


def _is_flat(kind: type) -> bool:
    """Tell whether the language model's settings may stand at the top of the config."""
    try:
        return kind(intermediate_size=1234).text_config.intermediate_size == 1234
    except Exception:
        return False
