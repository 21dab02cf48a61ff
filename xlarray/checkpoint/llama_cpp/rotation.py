"""Translates rotary position embeddings between a config and llama.cpp's keys and tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from xlarray.checkpoint.llama_cpp.config import Config, GgufModel
from xlarray.checkpoint.llama_cpp.settings import FULL, SLIDING, Fixed, Number, Setting
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

# In a flat config, these come before the names of the parameters.
ROPE, LOCAL_ROPE = "rope_parameters.", f"rope_parameters.{SLIDING}."
ORIGINAL_CONTEXT = "original_max_position_embeddings"
DIVISORS = "rope_freqs.weight"  # of the frequencies
_LONG_DIVISORS = {f"{one}_factor": f"rope_factors_{one}.weight" for one in ("long", "short")}
_NEVER = 1e30  # a divisor with which a pair does not turn
_LOCAL_BASE, _OLDER_FACTOR = "rope_local_base_freq", "{arch}.rope.scale_linear"
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_CONTEXT: 8192}
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_BETAS = {
    "beta_fast": Keys.Rope.SCALING_YARN_BETA_FAST,
    "beta_slow": Keys.Rope.SCALING_YARN_BETA_SLOW,
}
_UNEVEN = "llama.cpp leaves some pairs unrotated unless the sections are nearly equal"
_NEGLIGIBLE_FREQUENCY = 1e-5  # in radians for each token

# Gemma's layers with a window have a plain rope of their own.
LOCAL_ROTATION = (
    Fixed(f"{LOCAL_ROPE}rope_type", "default"),
    Number(Keys.Rope.FREQ_BASE_SWA, f"{LOCAL_ROPE}rope_theta", 10_000.0),
)


def flattened(values: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the rope's parameters from all places that transformers has had for them."""
    given = _object(values.get("rope_parameters")) or usual
    older, local = _object(values.get("rope_scaling")), {}
    if _LOCAL_BASE in values:
        local = {"rope_theta": values[_LOCAL_BASE], **_object(given.get(SLIDING))}
        given, older = {**_object(given.get(FULL)), **older}, {}
    outer = {name: values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    own = _object(outer) | (older or dict(given))
    own.setdefault("rope_type", own.pop("type", "default"))
    if values.get(ORIGINAL_CONTEXT):
        own[ORIGINAL_CONTEXT] = values[ORIGINAL_CONTEXT]
    return {ROPE + k: v for k, v in own.items()} | {LOCAL_ROPE + k: v for k, v in local.items()}


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn flat settings into a stored config, with the older keys too, for transformers 4."""
    config = {name: value for name, value in flat.items() if not name.startswith(ROPE)}
    local = {k.removeprefix(LOCAL_ROPE): v for k, v in flat.items() if k.startswith(LOCAL_ROPE)}
    names = [name for name in flat if name.startswith(ROPE) and not name.startswith(LOCAL_ROPE)]
    if not (own := {name.removeprefix(ROPE): flat[name] for name in names}):
        return config
    config["rope_parameters"] = {FULL: own, SLIDING: local} if local else own
    if own["rope_type"] == "proportional":  # which no release with those keys has
        return config
    config |= {name: own[name] for name in ("rope_theta", "partial_rotary_factor") if name in own}
    if local:
        config[_LOCAL_BASE] = local["rope_theta"]
    if own["rope_type"] != "default":
        config["rope_scaling"] = own
    return config


def check_all_known(config: Config) -> None:
    for name in config.values.keys() - config.asked:
        if name.startswith(ROPE):
            raise config.refusal(name, "xlarray does not convert that for this kind of rope")


def _object(given: object) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise InvalidValueError(f"the rope's parameters are a JSON object; got {brief(given)}")
    return {name: value for name, value in (given or {}).items() if value is not None}


@dataclass(frozen=True)
class Rotation(Setting):
    """A rotation describes a family's rope.

    `kinds` has the values of `rope_type` that llama.cpp runs for it, besides "default".
    """

    kinds: tuple[str, ...] = ("linear", "yarn")
    may_be_partial: bool = False
    width: Callable[[Config], int] = field(default=lambda config: config.head_width)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    free: tuple[str, ...] = ()  # YaRN's parameters that may vary in this family

    def write(self, config: Config) -> dict[str, Any]:
        kind = str(config.get(f"{ROPE}rope_type"))
        if (kind := self.synonyms.get(kind, kind)) not in ("default", *self.kinds):
            raise config.refusal(f"{ROPE}rope_type", "xlarray does not convert it for this family")
        share, width = config.number(f"{ROPE}partial_rotary_factor", 1), self.width(config)
        if share > 1 or (share < 1 and not self.may_be_partial and kind != "proportional"):
            raise config.refusal(f"{ROPE}partial_rotary_factor", "this family rotates whole heads")
        rotated = width if kind == "proportional" else int(width * share)
        if rotated % 2 or not 0 < rotated <= 1 << 16:
            raise config.refusal("head_dim", "llama.cpp rotates pairs")
        config.get(ROPE + ORIGINAL_CONTEXT)  # asking marks it as known, for any kind of rope
        for name, value in _USUAL_YARN.items():
            if kind == "yarn" and name not in self.free:
                Fixed(ROPE + name, value).write(config)
        return {
            Keys.Rope.DIMENSION_COUNT: rotated,
            Keys.Rope.FREQ_BASE: config.number(f"{ROPE}rope_theta"),
            **(_SCALINGS[kind](config, rotated) if kind != "default" else {}),
        }

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        theta, width = model.number(Keys.Rope.FREQ_BASE, 10_000.0), self.width(config)
        found = {"rope_type": "default", "rope_theta": theta}
        rotated = model.count(Keys.Rope.DIMENSION_COUNT, width)
        if self.may_be_partial:
            found["partial_rotary_factor"] = _share(rotated, width)
        scaling = self._read_tables(model, theta, rotated)
        kind = model.get(Keys.Rope.SCALING_TYPE, "linear")
        key = _OLDER_FACTOR if model.get(_OLDER_FACTOR) else Keys.Rope.SCALING_FACTOR
        factor = model.number(key) if model.get(key) and kind != "none" else 1
        if factor != 1 and scaling:
            raise InvalidValueError("its rope has both a factor and a table")
        if factor != 1:
            scaling = {"rope_type": kind, "factor": factor}
        if scaling.get("rope_type") in ("yarn", "longrope"):
            scaling[ORIGINAL_CONTEXT] = model.count(Keys.Rope.SCALING_ORIG_CTX_LEN, config.context)
        for name, key in _BETAS.items():
            if scaling.get("rope_type") == "yarn" and name in self.free:
                scaling[name] = model.number(key, _USUAL_YARN[name])
        gain = model.number(Keys.Rope.SCALING_ATTN_FACTOR, 1)
        if gain != 1 or scaling.get("rope_type") == "longrope":
            scaling["attention_factor"] = gain * (_yarn_gain(factor) if kind == "yarn" else 1)
        return {ROPE + name: value for name, value in (found | scaling).items()}

    def _read_tables(self, model: GgufModel, theta: float, rotated: int) -> dict[str, Any]:
        if model.has("^rope_factors_"):
            tables = {k: model.listed(name, float) for k, name in _LONG_DIVISORS.items()}
            return {"rope_type": "longrope", **tables}
        if DIVISORS not in model.tensors:
            return {}
        divisors = np.array(model.listed(DIVISORS, float, rotated // 2))
        if "proportional" in self.kinds:
            share = _share(int((divisors == 1).sum()), len(divisors))
            return {"rope_type": "proportional", "partial_rotary_factor": share}
        return {"rope_type": "llama3", **_llama_3_parameters(divisors, theta)}


def _share(part: int, whole: int) -> float:
    """Return a ratio that does not round down when transformers multiplies by it."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


def _original_context(config: Config) -> int:
    return int(config.number(ROPE + ORIGINAL_CONTEXT, config.context))


def _linear(config: Config, rotated: int) -> dict[str, Any]:
    factor = config.number(f"{ROPE}factor")
    return {Keys.Rope.SCALING_TYPE: "linear", Keys.Rope.SCALING_FACTOR: factor}


def _yarn(config: Config, rotated: int) -> dict[str, Any]:
    factor = config.number(f"{ROPE}factor", config.context / _original_context(config))
    gain = config.number(f"{ROPE}attention_factor", _yarn_gain(factor)) / _yarn_gain(factor)
    return {
        Keys.Rope.SCALING_TYPE: "yarn",
        Keys.Rope.SCALING_FACTOR: factor,
        Keys.Rope.SCALING_ORIG_CTX_LEN: _original_context(config),
        **{key: config.number(ROPE + name, _USUAL_YARN[name]) for name, key in _BETAS.items()},
        **({Keys.Rope.SCALING_ATTN_FACTOR: gain} if gain != 1 else {}),
    }


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _long_rope(config: Config, rotated: int) -> dict[str, Any]:
    original, tables = _original_context(config), {}
    for name, tensor in _LONG_DIVISORS.items():
        given = config.get(ROPE + name)
        is_table = isinstance(given, list) and len(given) == rotated // 2
        if not (is_table and all(type(one) in (int, float) and 0 < one < _NEVER for one in given)):
            raise config.invalid(ROPE + name, f"a list of {rotated // 2} positive numbers")
        tables[tensor] = np.array(given, np.float32)
    factor = config.number(f"{ROPE}factor", config.context / original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return {
        Keys.Rope.SCALING_ORIG_CTX_LEN: original,
        Keys.Rope.SCALING_ATTN_FACTOR: config.number(f"{ROPE}attention_factor", usual),
        **tables,
    }


def _proportional(config: Config, rotated: int) -> dict[str, Any]:
    """Make divisors by which only the first pairs turn, at their frequencies in a whole head."""
    turning = int(config.number(f"{ROPE}partial_rotary_factor", 1) * rotated // 2)
    return {DIVISORS: np.where(np.arange(rotated // 2) < turning, 1, _NEVER).astype(np.float32)}


def _llama_3(config: Config, rotated: int) -> dict[str, Any]:
    """Make divisors that slow long waves by `factor`, leave short ones, and blend the rest."""
    names = "rope_theta", "factor", "low_freq_factor", "high_freq_factor"
    theta, factor, low, high = (config.number(ROPE + name) for name in names)
    if low > high:
        raise config.invalid(f"{ROPE}low_freq_factor", "at most high_freq_factor")
    kept = np.interp(_original_context(config) / _wavelengths(theta, rotated), (low, high), (0, 1))
    return {DIVISORS: np.asarray(1 / ((1 - kept) / factor + kept), np.float32)}


def _llama_3_parameters(divisors: NDArray[np.float64], theta: float) -> dict[str, Any]:
    """Find parameters that give these divisors, since the blend is linear in the frequency."""
    factor = float(divisors.max())
    is_blended = (divisors > 1) & (divisors < factor)
    if is_blended.sum() < 2 or not math.isfinite(factor):
        return {"factor": factor, **_LLAMA_3}
    kept = (factor / divisors[is_blended] - 1) / (factor - 1)
    slope, start = np.polyfit(1 / _wavelengths(theta, 2 * len(divisors))[is_blended], kept, 1)
    if not start < 0 < slope:
        return {"factor": factor, **_LLAMA_3}
    # Only their ratios matter. With a context that is a power of two, Llama's own come back.
    context = 2 ** max(round(math.log2(-slope / start)), 0)
    low, high = (float(f"{context * (end - start) / slope:.5g}") for end in (0, 1))
    return {"factor": factor, **dict(zip(_LLAMA_3, (low, high, context), strict=True))}


def _wavelengths(theta: float, rotated: int) -> NDArray[np.float64]:
    return 2 * math.pi * theta ** (np.arange(0, rotated, 2) / rotated)


_SCALINGS = {
    "linear": _linear,
    "yarn": _yarn,
    "longrope": _long_rope,
    "proportional": _proportional,
    "llama3": _llama_3,
}


@dataclass(frozen=True)
class UnscaledYarn(Setting):
    """YaRN may have `mscale` and `mscale_all_dim`, whose gains cancel if they are the same."""

    unit: float  # by which the architecture's GGUFs multiply them

    def write(self, config: Config) -> dict[str, Any]:
        name = f"{ROPE}mscale_all_dim"
        if config.get(f"{ROPE}rope_type") != "yarn" or config.get(name) is None:
            return {}
        if config.get(f"{ROPE}mscale") != config.get(name) or config.get(f"{ROPE}attention_factor"):
            raise config.refusal(name, "llama.cpp needs the same mscale, and no attention_factor")
        return {Keys.Rope.SCALING_YARN_LOG_MUL: self.unit * config.number(name)}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        stored = model.get(Keys.Rope.SCALING_YARN_LOG_MUL)
        if not (isinstance(stored, float) and stored and config.get(f"{ROPE}rope_type") == "yarn"):
            return {}
        names = f"{ROPE}mscale", f"{ROPE}mscale_all_dim"
        return dict.fromkeys(names, round(stored / self.unit, 6))


@dataclass(frozen=True)
class Sections(Setting):
    """A vision model divides the pairs among time, height and width. For text they are alike."""

    default: tuple[int, int, int]
    is_read_back: bool = True

    def write(self, config: Config) -> dict[str, Any]:
        config.get(f"{ROPE}mrope_interleaved")  # transformers interleaves them whatever this says
        match config.get(f"{ROPE}mrope_section", self.default):
            case [int(), int(), int()] as sections if min(sections) > 0 and max(sections) < 1 << 16:
                share = config.number(f"{ROPE}partial_rotary_factor", 1)
                pairs = int(config.head_width * share) // 2
                if sum(sections) != pairs:
                    raise config.refusal(f"{ROPE}mrope_section", f"the rope has {pairs} pairs")
                if not _turns_every_pair(sections, config):
                    sections = [(pairs + 2 - at) // 3 for at in range(3)]
                    config.warnings.append(
                        f"{_UNEVEN}, so the GGUF has {sections} for mrope_section; that is the "
                        f"same for text, but not for images"
                    )
                return {Keys.Rope.DIMENSION_SECTIONS: [*sections, 0]}
        raise config.invalid(f"{ROPE}mrope_section", "a list of three counts")

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        sections = model.listed(Keys.Rope.DIMENSION_SECTIONS, int)[:3]
        if self.is_read_back:
            return {f"{ROPE}mrope_section": sections, f"{ROPE}mrope_interleaved": True}
        is_whole = len(sections) == 3 and 2 * sum(sections) == config.head_width <= 1 << 16
        if not (is_whole and _turns_every_pair(sections, config)):
            raise InvalidValueError(f"its rope has the sections {brief(sections)}, and {_UNEVEN}")
        return {}


def _turns_every_pair(sections: Sequence[int], config: Config) -> bool:
    """Tell whether llama.cpp turns every pair whose frequency matters.

    It deals the pairs to the sections in turn, and stops turning those of a full one.
    """
    pairs, theta = sum(sections), config.number(f"{ROPE}rope_theta")
    still = (pair for pair in range(pairs) if pair >= 3 * sections[pair % 3])
    return all(theta ** (-pair / pairs) < _NEGLIGIBLE_FREQUENCY for pair in still)
