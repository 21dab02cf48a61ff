"""Makes a config's keys give symbols when a model's own code reads them."""

import collections
import functools
import re
import sys
from types import FrameType
from typing import Any

from transformers import PreTrainedConfig

from .symbols import Integer, Run, formula_of, symbol

KEYS: dict[type, set[str]] = collections.defaultdict(set)  # those of each config that were read

_MODEL_CODE = "/transformers/models/", "/modeling_layers.py"
_BACKBONES = {"stage_names", "out_features", "out_indices"}  # which check themselves
_UNTRACED = set(dir(PreTrainedConfig)) - {"is_encoder_decoder"} | _BACKBONES
_SAMPLE = 8  # for a setting that is None by default


def is_model_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return any(part in file for part in _MODEL_CODE) and "/models/auto/" not in file


@functools.cache
def _watch(kind: type) -> None:
    """Notice when a constructor sets a key, even to the value that it has."""
    write = kind.__setattr__

    def watched(config: PreTrainedConfig, name: str, value: Any) -> None:
        if "_given" in vars(config) and is_model_code(sys._getframe(1)):
            vars(config)["_given"] = vars(config)["_given"] | {name: _watch}
        write(config, name, value)

    kind.__setattr__ = watched


def with_paths(config: PreTrainedConfig, path: str) -> PreTrainedConfig:
    _watch(type(config))
    vars(config).update(_path=path, _given=dict(vars(config)))
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and not key.startswith("_"):
            with_paths(value, f"{path}{key}.")
    return config


def without_paths(config: PreTrainedConfig) -> PreTrainedConfig:
    plain = object.__new__(type(config))
    for key, value in vars(config).items():
        if key not in ("_path", "_given"):
            vars(plain)[key] = (
                without_paths(value) if isinstance(value, PreTrainedConfig) else value
            )
    return plain


class _Layers:
    """A stand-in for a config's `per_layer_config`."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config

    def __getitem__(self, index: Any) -> PreTrainedConfig:
        layer = object.__new__(type(self._config))
        vars(layer).update(vars(self._config))
        vars(layer)["_path"] += f"per_layer_config[{formula_of(index)}]."
        return layer


def read(config: PreTrainedConfig, name: str) -> Any:
    fields = object.__getattribute__(config, "__dict__")
    name = type(config).attribute_map.get(name, name)
    is_ours = "_path" in fields and not name.startswith("_") and is_model_code(sys._getframe(1))
    if not is_ours or fields.get(name) is not fields["_given"].get(name):
        return object.__getattribute__(config, name)
    if name == "per_layer_config":
        return _Layers(config)
    formula = fields["_path"] + name
    if name == "num_labels" and fields["_given"].get(name) is None:
        return Integer(len(fields["id2label"]), formula)
    if name not in _BACKBONES and isinstance(getattr(type(config), name, None), property):
        path = fields.pop("_path")
        try:  # a list that is computed has no formula, so it counts as a key of its own
            plain = object.__getattribute__(config, name)
        finally:
            fields["_path"] = path
        if isinstance(plain, list):
            return symbol(plain, formula)
    if name in _UNTRACED or (name not in fields and hasattr(type(config), name)):
        return object.__getattribute__(config, name)
    KEYS[type(config)].add(name)

    value, field = fields.get(name), type(config).__dataclass_fields__.get(name)
    declared = str(field.type) if field else ""
    may_be_none = value is None or ("None" in declared and not isinstance(value, bool))
    if may_be_none and Run.current.ask(f"{formula} is None", value is None):
        if name not in fields:
            raise AttributeError(name)
        return None
    if value is None and (spec := type(config).sub_configs.get(name)):
        return fields.setdefault(f"_{name}", with_paths(spec(), f"{formula}."))
    if value is None:
        if "str" in declared:
            value = "text"
        elif "bool" in declared:
            value = False
        else:
            value = _SAMPLE
        value = [value] * 2 if declared.startswith(("list", "tuple")) else value
    if re.search(r"(^|\| )int\b", declared) and re.search(r"list|tuple", declared):
        is_list = isinstance(value, list | tuple)
        if Run.current.ask(f"is_list({formula})", is_list) != is_list:
            value = value[0] if is_list else [value] * 2
    return symbol(value, formula)


def assigned(config: PreTrainedConfig) -> set[str]:
    """Return the keys that a constructor has set, which no longer stand for config.json's."""
    fields = object.__getattribute__(config, "__dict__")
    changed = (key for key, value in fields.items() if value is not fields["_given"].get(key))
    return {key for key in changed if key[0] != "_" and key not in ("dtype", "use_cache")}
