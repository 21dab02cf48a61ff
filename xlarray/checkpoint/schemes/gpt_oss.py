"""Reads and writes gpt-oss's MXFP4, which is for stacked experts only.

Plain, they are [experts, inputs, outputs]. Their codes are [experts, outputs, groups, 16], and
their scales are the bytes of powers of two.
"""

from collections.abc import Mapping

from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.quantized import Blocks
from xlarray.checkpoint.schemes.encoding import Encoding, ScalingEncoder
from xlarray.checkpoint.schemes.presets import (
    Options,
    Preset,
    Request,
    module_list,
    partial_group,
    refuse_scale_format,
)
from xlarray.checkpoint.schemes.scaled import FP4, as_exponents
from xlarray.checkpoint.schemes.weights import Axis, Section, Structure, Weight
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.codecs.nibbles import as_planes, as_records
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped
from xlarray.kernels.scaling.codecs import ScaleRule
from xlarray.shape.block_types import BlockType
from xlarray.shape.element_types import PrimitiveType, format_of

_GROUP, _U8 = 32, PrimitiveType.U8
_RULE = ScaleRule(format_of(PrimitiveType.F8E8M0FNU), "nearest")
_ENCODING = Encoding(FP4, _RULE, _U8, _U8, has_group_axis=True)
_BLOCK_TYPE = BlockType("mxfp4", _GROUP, _GROUP // 2 + 1)
# The section of a model in which nothing else is quantised.
SECTION_FOR_EXPERTS: Section = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


class GptOss(Weight):
    REQUIRED = "weight_blocks", "weight_scales"

    def interpret(self) -> Structure:
        codes, scales = (self.parts[part] for part in self.REQUIRED)
        self.require(
            codes.element_type is scales.element_type is _U8
            and len(scales.dimensions) == 3
            and codes.dimensions == (*scales.dimensions, _GROUP // 2),
            "MXFP4",
        )
        experts, outputs, groups = scales.dimensions
        rows = reshaped(codes, (experts, outputs, groups * _GROUP // 2))
        values = swapped(Decoded(rows, FP4, (1, 1, _GROUP), as_exponents(scales)))
        axes = Axis(0, 1), Axis(2, _GROUP), Axis(1, 1)
        return Structure(values, dict.fromkeys(self.REQUIRED, axes))


def is_mxfp4(tensor: Node) -> bool:
    """Tell whether a tensor is in ggml's MXFP4 blocks."""
    return isinstance(tensor, Blocks) and tensor.kind == _BLOCK_TYPE


def as_blocks(codes: Node, scales: Node) -> Node:
    """Return a weight's parts as ggml's blocks, which are [experts, outputs, inputs]."""
    return Blocks(as_records(codes, scales), _BLOCK_TYPE)


def planes_of_blocks(blocks: Blocks) -> tuple[Node, Node]:
    return as_planes(blocks.records)


class Mxfp4(Preset):
    name = method = "mxfp4"
    is_for_stacked_experts = True

    def block_for(self, options: Options) -> None:
        refuse_scale_format(options)
        if options.block not in (None, (1, _GROUP)):
            raise InvalidValueError(f"mxfp4 always has groups of {_GROUP}")

    def misfit(self, tensors: Mapping[str, Node], options: Options) -> str | None:
        return partial_group({key: swapped(tensor) for key, tensor in tensors.items()}, _GROUP)

    def quantize(self, request: Request) -> tuple[dict[str, Weight], Section]:
        tensors = {key: swapped(tensor) for key, tensor in request.tensors.items()}
        section = {"quant_method": self.method, "modules_to_not_convert": module_list(request)}
        weights: dict[str, Weight] = {}
        for key, tensor in tensors.items():
            planes = ScalingEncoder(tensor, key, _ENCODING, (_GROUP,)).planes()
            weights[key] = GptOss(dict(zip(GptOss.REQUIRED, planes, strict=True)), section)
        return weights, section
