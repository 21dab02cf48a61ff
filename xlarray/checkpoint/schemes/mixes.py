"""llama-quantize's *mixes*, as of llama.cpp b9222: which block type each tensor of a GGUF gets.

A mix has a base type. The tensors whose errors matter most get a wider one: the output head, and
in some layers the attention's values and output and the feed-forward's way down.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from gguf import Keys, LlamaFileType

from xlarray.checkpoint.properties import Property
from xlarray.engine.coding import block_type

PLAIN = "f32", "f16", "bf16"
HEAD, EMBEDDINGS = "output.weight", ("token_embd.weight", "per_layer_token_embd.weight")


class Model(NamedTuple):
    architecture: str
    layers: int
    experts: int
    heads_per_value: int
    has_importance: bool

    @classmethod
    def of(cls, properties: Mapping[str, Property], has_importance: bool) -> Model:
        architecture = str(properties.get(Keys.General.ARCHITECTURE, ""))

        def count(key: str, default: int = 0) -> int:
            found = properties.get(key.format(arch=architecture))
            return default if found is None else found.integer or 0

        heads = count(Keys.Attention.HEAD_COUNT)
        value_heads = count(Keys.Attention.HEAD_COUNT_KV, heads)
        layers, experts = count(Keys.LLM.BLOCK_COUNT), count(Keys.LLM.EXPERT_COUNT)
        return cls(
            architecture,
            layers,
            experts,
            heads // value_heads if value_heads else 0,
            has_importance,
        )

    @property
    def is_falcon(self) -> bool:
        return self.architecture == "falcon"

    @property
    def has_eight_experts(self) -> bool:
        return self.experts == 8

    @property
    def is_70b(self) -> bool:
        """As llama.cpp tells, by the number of layers."""
        if self.architecture in ("llama", "llama-embed"):
            return self.layers == 80 and self.heads_per_value != 1 and not self.has_eight_experts
        return self.layers == {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}.get(
            self.architecture
        )


class Place(NamedTuple):
    """A tensor is number `at` among `total` of its kind."""

    model: Model
    at: int
    total: int

    def in_first(self, fraction: int) -> bool:
        return self.at < self.total // fraction

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth, and every third one between."""
        is_third = (self.at - self.total // 8) % 3 == 2
        return self.in_first(8) or self.at >= 7 * self.total // 8 or is_third


# Gives a type, or None for the mix's base.
Rule: TypeAlias = Callable[[Place], str | None]


def _always(name: str | None) -> Rule:
    return lambda place: name


def _when(condition: Callable[[Place], bool], name: str, otherwise: Rule = _always(None)) -> Rule:  # noqa: B008
    return lambda place: name if condition(place) else otherwise(place)


def _falcon(own: Rule, otherwise: Rule = _always(None)) -> Rule:  # noqa: B008
    return lambda place: (own if place.model.is_falcon else otherwise)(place)


def _shares_values(place: Place) -> bool:
    return place.model.heads_per_value >= 4


def _is_favoured(place: Place) -> bool:
    return place.is_favoured


def _in_first(fraction: int, *, has_importance: bool | None = None) -> Callable[[Place], bool]:
    return lambda place: (
        place.in_first(fraction) and has_importance in (None, place.model.has_importance)
    )


class Mix(NamedTuple):
    base: str
    value: Rule = _always(None)
    down: Rule = _always(None)
    output: Rule = _always(None)  # of the attention
    is_for_experts: bool = False  # then only stacked experts get the base, and the rest q8_0


_IQ4 = {
    "value": _when(_shares_values, "q5_k"),
    "down": _when(_in_first(8, has_importance=False), "q5_k"),
}
MIXES = {
    **{name: Mix(name) for name in (*PLAIN, "q8_0", "q4_1", "q5_1", "q6_k")},
    "q4_0": Mix("q4_0", down=_when(_in_first(8, has_importance=True), "q4_1")),
    "q5_0": Mix("q5_0", down=_when(_in_first(8, has_importance=True), "q5_1")),
    "q2_k": Mix(
        "q2_k",
        value=_when(_shares_values, "q4_k", _always("q3_k")),
        down=_always("q3_k"),
        output=_falcon(_always(None), _always("q3_k")),
    ),
    "q3_k_s": Mix("q3_k"),
    "q3_k_m": Mix(
        "q3_k",
        value=_when(lambda place: place.at < 2, "q5_k", _always("q4_k")),
        down=_when(_in_first(16), "q5_k", _falcon(_when(_is_favoured, "q4_k"), _always("q4_k"))),
        output=_falcon(_always(None), _always("q4_k")),
    ),
    "q3_k_l": Mix(
        "q3_k",
        value=_always("q5_k"),
        down=_falcon(_always("q4_k"), _always("q5_k")),
        output=_falcon(_always("q4_k"), _always("q5_k")),
    ),
    "q4_k_s": Mix(
        "q4_k",
        value=_when(lambda place: place.at < 4, "q5_k"),
        down=_falcon(_always(None), _when(_in_first(8), "q5_k")),
    ),
    "q4_k_m": Mix(
        "q4_k",
        value=_when(_is_favoured, "q6_k"),
        down=_falcon(
            _when(_in_first(16), "q6_k", _when(_is_favoured, "q5_k")), _when(_is_favoured, "q6_k")
        ),
    ),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", value=_when(_is_favoured, "q6_k"), down=_when(_is_favoured, "q6_k")),
    "iq4_nl": Mix("iq4_nl", _IQ4["value"], _IQ4["down"]),
    "iq4_xs": Mix("iq4_xs", _IQ4["value"], _IQ4["down"]),
    "mxfp4_moe": Mix("mxfp4", is_for_experts=True),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

# For rows that a type's records do not divide.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
# Weights that are small, or that llama.cpp cannot use as blocks.
_NEVER_QUANTISED = re.compile(
    r"""
    _norm\.weight | ffn_gate_inp\.weight | altup | laurel | per_layer_model_proj | ssm_conv1d
    | ^(position_embd | token_types)\.weight$ | shortconv\.conv\.weight | attn_rel_b\.weight
    | time_mix_(first | [wva][012] | g[12] | decay_w[12] | lerp_fused)\.weight
    | \.(position_embd | rel_pos | patch_embd | patch_merger) | sam\.(pos_embd | neck\. | net_)
    """,
    re.VERBOSE,
)
_ROLES = {
    "value": re.compile(r"attn_(qkv|kv_b|v)\.weight"),
    "key": re.compile(r"attn_k\.weight"),
    "output": re.compile(r"attn_output\.weight"),
    "down": re.compile(r"^(?!.*ffn_(up|gate)).*ffn_down"),
}


def file_type(mix: str) -> int:
    return LlamaFileType["ALL_F32" if mix == "f32" else f"MOSTLY_{mix.upper()}"].value


def layer_of(name: str) -> int:
    match = re.match(r"blk\.([0-9]{1,9})", name)
    return int(match[1]) if match else -1


def is_quantisable(name: str, dimensions: tuple[int, ...]) -> bool:
    is_matrix = any(size > 1 for size in dimensions[:-1])
    return is_matrix and name.endswith("weight") and not _NEVER_QUANTISED.search(name)


def fitting(name: str, columns: int) -> str:
    """The type, or what stands in for it in rows of this length."""
    while name not in PLAIN and columns % block_type(name).length:
        name = _FALLBACKS.get(name, "f16")
    return name


class Chooser:
    """Gives each tensor's type. It must be asked in the file's order, since it counts them."""

    def __init__(self, mix: Mix, model: Model, names: list[str]) -> None:
        self._mix, self._model, self._is_tied = mix, model, HEAD not in names
        self._values = sum(_role(name) == "value" for name in names)
        self._seen: Counter[str | None] = Counter()

    def choose(self, name: str, dimensions: tuple[int, ...]) -> str:
        mix, model, role = self._mix, self._model, _role(name)
        if mix.base in PLAIN:
            return mix.base
        if name == HEAD or (self._is_tied and name in EMBEDDINGS):
            is_ragged = dimensions[-1] % block_type(mix.base).length
            needs_bytes = mix.base == "q8_0" or mix.is_for_experts or model.is_falcon or is_ragged
            return "q8_0" if needs_bytes else "q6_k"
        if mix.is_for_experts:
            return mix.base if dimensions[-3:-2] > (1,) else "q8_0"

        at = self._seen[role]
        self._seen[role] += 1
        if role in ("value", "key") and model.has_eight_experts:
            return "q8_0"
        if role == "value":
            found = mix.value(Place(model, at, self._values)) or mix.base
            return "q5_k" if model.is_70b and found in ("q3_k", "q4_k") else found
        if role == "down":
            return (
                mix.down(Place(model, layer_of(name) if model.experts > 1 else at, model.layers))
                or mix.base
            )
        if role == "output" and model.has_eight_experts and not model.is_falcon:
            is_raised = (
                mix.base in ("q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs")
                and mix is not MIXES["q3_k_l"]
            )
            return "q5_k" if is_raised else mix.base
        if role == "output":
            return mix.output(Place(model, at, model.layers)) or mix.base
        return mix.base


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
