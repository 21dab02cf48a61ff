"""Finds how each class of config reads a config.json: its aliases, defaults and nested configs."""

import collections
import dataclasses
import inspect
import re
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
    defaults, sizes, fixed = {}, {}, {}
    for key in sorted(keys):
        declared = fields[key].default if key in fields else getattr(kind, key, dataclasses.MISSING)
        value = given.get(key, declared if type(declared) is bool else None)
        if _is_fixed(kind, key, value):
            fixed[key] = value
        elif declared is None and value is not None:
            derived.setdefault(key, "unknown")
        elif key in vars(PreTrainedConfig) or not isinstance(declared, property):
            if (
                key == "num_labels"
                or value is None
                or (type(value) in (bool, str) and declared == value)
            ):
                defaults[key] = value
            elif type(value) in (int, float) and declared == value:
                sizes[key] = value
    nested = {}
    for key, own in kind.sub_configs.items():
        is_free = not issubclass(own, PreTrainedConfig) or own is PreTrainedConfig
        usual = vars(config).get(key)
        if not is_free:
            nested[key] = own.__name__
        else:
            nested[key] = "?" if usual is None else f"?{type(usual).__name__}"
    row = {
        "aliases": {key: names for key, names in aliases.items() if key in keys},
        "fixed": fixed,
        "defaults": defaults,
        "sizes": sizes,
        "old_keys": _old_keys(kind),
        "inherited": ["tie_word_embeddings"] if _inherits_tying(kind) else [],
        "derived": {key: formula for key, formula in sorted(derived.items()) if key in keys},
        "nested": nested,
        "flat": [key for key in nested if key == "text_config" and _is_flat(kind)],
    }
    return {name: value for name, value in row.items() if value}


def _derived(kind: type) -> dict[str, str]:
    """Return the formulas of the settings that a config computes from its others."""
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


def _old_keys(kind: type) -> list[str]:
    """List the keys of earlier releases that a config still takes, each in place of some size."""
    found = re.findall(r"kwargs\.(?:pop|get)\(\s*.(\w+)|.(\w+). in kwargs", inspect.getsource(kind))
    keys = {first or second for first, second in found} - kind.__dataclass_fields__.keys()
    return sorted(key for key in keys if not re.search("rope|rotary|_token_id|^_|tie_", key))


def _inherits_tying(kind: type) -> bool:
    """Tell whether a config is tied if its language model's says so, whatever it says itself."""
    try:
        text = kind().text_config.to_dict() | {"tie_word_embeddings": True}
        return kind(tie_word_embeddings=False, text_config=text).tie_word_embeddings is True
    except Exception:
        return False


def _is_flat(kind: type) -> bool:
    """Tell whether the language model's settings may stand at the top of the config."""
    try:
        return kind(intermediate_size=1234).text_config.intermediate_size == 1234
    except Exception:
        return False
