"""gpt-oss. Its experts have their inputs first, and the outputs of gate and up take turns."""

from collections.abc import Sequence
from typing import Any

from gguf import MODEL_ARCH, MODEL_TENSOR, Keys

from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.llama_cpp.changes import Regrouped
from xlarray.checkpoint.llama_cpp.config import Config, GgufModel
from xlarray.checkpoint.llama_cpp.family import AS_NAMED, Family
from xlarray.checkpoint.llama_cpp.rotation import ORIGINAL_CONTEXT, ROPE, Rotation
from xlarray.checkpoint.llama_cpp.rules import STACKED_EXPERTS, Rule, Split, named
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    HEADS,
    INNER,
    SLIDING,
    WINDOW,
    Derived,
    Fixed,
    Period,
    Setting,
    experts,
)
from xlarray.checkpoint.quantized import Blocks
from xlarray.checkpoint.schemes.gpt_oss import GptOss, as_blocks, planes_of_blocks
from xlarray.graph.nodes import Node


class _Experts(Rule):
    """This rule only moves rows, so in MXFP4 it applies to the codes and the scales alike."""

    takes_mxfp4 = True

    def forward(self, tensor: Node, config: Config) -> list[Node]:
        rows = super().forward
        if not isinstance(tensor, GptOss):
            return rows(swapped(tensor), config)
        codes, scales = (rows(tensor.parts[part], config) for part in GptOss.REQUIRED)
        return list(map(as_blocks, codes, scales))

    def backward(self, tensors: Sequence[Node], config: Config) -> Node:
        rows = super().backward
        if not (blocks := [tensor for tensor in tensors if isinstance(tensor, Blocks)]):
            return swapped(rows(tensors, config))
        planes = [rows(own, config) for own in zip(*map(planes_of_blocks, blocks), strict=True)]
        return GptOss(dict(zip(GptOss.REQUIRED, planes, strict=True)))


class _SplitExperts(_Experts, Split):
    """This rule for experts also cuts gate and up apart."""


class _Truncation(Setting):
    """gpt-oss's YaRN blends between two fractions of a pair, and llama.cpp's between whole ones."""

    _KEY = "{arch}.rope.scaling.yarn_truncate"  # ours, for a model that does the same

    def write(self, config: Config) -> dict[str, Any]:
        if config.get(f"{ROPE}rope_type") != "yarn":
            return {}
        if config.get(f"{ROPE}truncate", True):
            return {self._KEY: True}
        config.warnings.append(
            "llama.cpp rounds the ends of YaRN's ramp in any GGUF of gpt-oss, which shifts some of "
            "the rope's frequencies"
        )
        return {}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        is_yarn = model.get(Keys.Rope.SCALING_TYPE) == "yarn"
        return {f"{ROPE}truncate": bool(model.get(self._KEY))} if is_yarn else {}


_APART = [Regrouped(lambda config: (config.count("intermediate_size"), 2, 1), axis=1)]
_BIASES = named(MODEL_TENSOR.FFN_GATE_EXP, ".bias"), named(MODEL_TENSOR.FFN_UP_EXP, ".bias")

GPT_OSS = Family(
    MODEL_ARCH.GPT_OSS,
    {"gpt_oss": AS_NAMED},
    [
        *DECODER,
        *HEADS,
        INNER,
        Derived(
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH, lambda config: config.count("intermediate_size")
        ),
        *experts("num_local_experts"),
        WINDOW,
        Period(Keys.Attention.SLIDING_WINDOW_PATTERN, SLIDING, 2),
        _Truncation(),
        Rotation(free=("truncate",)),
        Fixed("attention_bias", True),
        Fixed("swiglu_alpha", 1.702),
        Fixed("swiglu_limit", 7.0),
    ],
    [
        _SplitExperts("gate_up_proj", _APART, into=STACKED_EXPERTS.into, axis=1),
        Split("gate_up_proj_bias", _APART, into=_BIASES, axis=1),
        _Experts("down_proj", name=named(MODEL_TENSOR.FFN_DOWN_EXP)),
        Rule("down_proj_bias", name=named(MODEL_TENSOR.FFN_DOWN_EXP, ".bias")),
    ],
    defaults={
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            ORIGINAL_CONTEXT: 4096,
        },
    },
    needs_head=True,
)
