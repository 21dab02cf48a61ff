"""From config.json to the properties by which llama.cpp builds a model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from xlarray.checkpoint.checkpoint import CONFIG
from xlarray.checkpoint.models.llama_cpp import unsupported
from xlarray.checkpoint.models.llama_cpp.families import FAMILIES
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
# The only values that llama.cpp has for these. A setting may also be left out.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "beta_fast": (32,),
    "beta_slow": (1,),
    "truncate": (True,),
}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# What each kind of rotation may set, beside these.
_ANY_ROTATION = "rope_type", "rope_theta", _ORIGINAL_CONTEXT
_ROTATIONS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_SAMPLING = {
    "temperature": (Keys.General.SAMPLING_TEMP, float),
    "top_k": (Keys.General.SAMPLING_TOP_K, int),
    "top_p": (Keys.General.SAMPLING_TOP_P, float),
    "min_p": (Keys.General.SAMPLING_MIN_P, float),
}
_MOST_LAYERS = _MOST_EXPERTS = 512  # llama.cpp's own limits


class Settings:
    def __init__(self, config: Mapping[str, Any]) -> None:
        if not config:
            raise InvalidValueError(
                f"a GGUF is made of a model's folder, with its {CONFIG} and tokenizer"
            )
        if (family := FAMILIES.get(str(config.get("model_type")))) is None:
            known = ", ".join(FAMILIES)
            raise unsupported(
                f"xlarray makes a GGUF of {known}; "
                f"the model_type is {brief(config.get('model_type'))}"
            )
        self.family, self.config = family, {**_DEFAULTS, **family.defaults, **config}
        self._rotation = self._read_rotation()
        self.width, self.vocabulary = self.count("hidden_size"), self.count("vocab_size")
        self.layers = self.count("num_hidden_layers", most=_MOST_LAYERS)
        self.heads = self.count("num_attention_heads")
        self.value_heads = self.count("num_key_value_heads", self.heads)
        self.head_width = self.count("head_dim", self.width // self.heads)
        self.context = self.count("max_position_embeddings")
        self.inner = self.count(
            "moe_intermediate_size" if family.has_experts else "intermediate_size"
        )
        self.experts = 0
        if family.has_experts:
            key = "num_experts" if "num_experts" in config else "num_local_experts"
            self.experts = self.count(key, most=_MOST_EXPERTS)
        self._check()

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or not 0 < value <= most:
            raise InvalidValueError(
                f"{key} in {CONFIG} is a count from 1 to {most:,}; got {brief(value)}"
            )
        return value

    def properties(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            Keys.LLM.BLOCK_COUNT: self.layers,
            Keys.LLM.CONTEXT_LENGTH: self.context,
            Keys.LLM.EMBEDDING_LENGTH: self.width,
            Keys.LLM.FEED_FORWARD_LENGTH: self.count("intermediate_size", self.inner),
            Keys.LLM.VOCAB_SIZE: self.vocabulary,
            Keys.Attention.HEAD_COUNT: self.heads,
            Keys.Attention.HEAD_COUNT_KV: self.value_heads,
            Keys.Attention.KEY_LENGTH: self.head_width,
            Keys.Attention.VALUE_LENGTH: self.head_width,
            Keys.Attention.LAYERNORM_RMS_EPS: _number(self.config, "rms_norm_eps"),
            Keys.Rope.DIMENSION_COUNT: self.head_width,
            Keys.Rope.FREQ_BASE: _number(self._rotation, "rope_theta"),
        }
        if (kind := self._rotation["rope_type"]) in ("linear", "yarn"):
            found[Keys.Rope.SCALING_TYPE] = kind
            found[Keys.Rope.SCALING_FACTOR] = _number(self._rotation, "factor")
        if kind == "yarn":
            found[Keys.Rope.SCALING_ORIG_CTX_LEN] = int(self._original_context)
        if self.experts:
            found[Keys.LLM.EXPERT_COUNT] = self.experts
            found[Keys.LLM.EXPERT_USED_COUNT] = self.count("num_experts_per_tok", most=self.experts)
            found[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = self.inner
        return {key.format(arch=self.family.architecture): value for key, value in found.items()}

    def frequency_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3 slows long waves by `factor`, leaves short ones, and blends those between."""
        if self._rotation["rope_type"] != "llama3":
            return None
        keys = "rope_theta", "factor", "low_freq_factor", "high_freq_factor"
        theta, factor, low, high = (_number(self._rotation, key) for key in keys)
        if low > high:
            raise InvalidValueError(f"low_freq_factor in {CONFIG} is above high_freq_factor")
        wavelengths = 2 * math.pi * theta ** (np.arange(0, self.head_width, 2) / self.head_width)
        kept = np.interp(self._original_context / wavelengths, (low, high), (0, 1))
        return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)

    @property
    def _original_context(self) -> float:
        key = _ORIGINAL_CONTEXT
        return _number({key: self.config.get(key) or self._rotation.get(key) or self.context}, key)

    def _read_rotation(self) -> dict[str, Any]:
        given = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if not isinstance(given, dict):
            raise InvalidValueError(f"the rope's parameters are a JSON object; got {brief(given)}")
        rotation = {key: value for key, value in given.items() if value is not None}
        older = rotation.pop("type", "default")
        kind = str(rotation.setdefault("rope_type", older))
        rotation.setdefault("rope_theta", self.config["rope_theta"])
        if kind not in _ROTATIONS or (kind == "llama3" and self.family.architecture != "llama"):
            raise unsupported(
                f"xlarray does not convert the rope_type {brief(kind)} for this family"
            )
        for key in rotation.keys() - {*_ANY_ROTATION, *_ROTATIONS[kind]}:
            if rotation[key] not in _FIXED.get(key, ()):
                raise unsupported(f"xlarray does not convert the rope's setting {brief(key)}")
        return rotation

    def _check(self) -> None:
        config = self.config

        def refuse(key: str, what: str) -> InvalidValueError:
            return unsupported(f"{key} is {brief(config.get(key))}, but llama.cpp {what}")

        for key, allowed in _FIXED.items():
            if config.get(key) is not None and config[key] not in allowed:
                raise refuse(key, f"runs this family with {brief(allowed[0])}")
        if config.get("auto_map"):
            raise unsupported("auto_map names the model's own code, which llama.cpp would not run")
        classes = config.get("architectures") or []
        if not isinstance(classes, list) or any("ForCausalLM" not in str(one) for one in classes):
            raise refuse("architectures", "would run it as a causal language model")
        if self.experts and not config.get("norm_topk_prob"):
            raise refuse("norm_topk_prob", "normalises the chosen experts, whoever makes the GGUF")
        if self._has_window() and self.count("sliding_window") < self.context:
            raise refuse(
                "sliding_window",
                "lets this family attend to the whole context, whoever makes the GGUF; with "
                "max_position_embeddings lowered to the window, it runs the same model",
            )
        if self.family.architecture == "qwen2" and self.head_width * self.heads != self.width:
            raise refuse("head_dim", "divides this family's width among its heads")
        if self.head_width % 2:
            raise refuse("head_dim", "rotates pairs")

    def _has_window(self) -> bool:
        key, config = "use_sliding_window", self.config
        if config.get("sliding_window") is None or not (
            config.get(key) or self.family.defaults.get(key)
        ):
            return False
        kinds = config.get("layer_types")
        return not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds)


def sampling_properties(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own defaults, from generation_config.json."""
    return {
        key: kind(value)
        for name, (key, kind) in _SAMPLING.items()
        if isinstance(value := generation.get(name), int | float) and 0 <= value < 2**31
    }


def _number(fields: Mapping[str, Any], key: str) -> float:
    if type(value := fields.get(key)) not in (int, float) or not 0 < fields[key] < 2**32 - 1:
        raise InvalidValueError(f"{key} in {CONFIG} is a positive number; got {brief(value)}")
    return float(fields[key])
