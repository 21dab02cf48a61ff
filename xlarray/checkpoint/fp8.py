"""The block-fp8 convention of DeepSeek and Hugging Face.

`weight` holds f8e4m3fn codes. Despite its name, `weight_scale_inv` holds what each block's codes
are multiplied by. `quantization_config` gives the block, and lists the modules that are left alone.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from xlarray.checkpoint import writer
from xlarray.checkpoint.header import Entry
from xlarray.checkpoint.jobs import Job
from xlarray.checkpoint.paths import naming_tensor
from xlarray.checkpoint.scales import (
    BLOCK,
    DEFAULT_BLOCK,
    SECTION,
    Quantization,
    Scales,
    is_narrow_float,
    scale_name,
)
from xlarray.checkpoint.selection import Weight
from xlarray.checkpoint.tensors import Part, Tensor
from xlarray.engine.blocks import for_each_block
from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.copies import convert_bits
from xlarray.engine.scaling import Dequantized, Quantizer, covering, working_format
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import FLOAT32, Format
from xlarray.literal.quantization import block_extents, scale_dimensions
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

CODE = PrimitiveType.F8E4M3FN
SCALE_TYPES = {"float": PrimitiveType.F32, "ue8m0": PrimitiveType.F8E8M0FNU}
UNCONVERTED = "modules_to_not_convert"
_MOST_BLOCK_ELEMENTS = 1 << 22

# A file does not say what kind of module a matrix belongs to, so its name must.
_NOT_LINEAR = re.compile(
    r"""
    embed | norm | router                                     # anywhere
    | (^|\.) (wte | wpe | shared | (\w+_)?embs? | relative_attention_bias | ln(_\w+)?) $
    | (^|\.) ((\w+_)?head | output_layer | output_projection | classifier | score | cls) (\.|$)
    | ^ (\w+\.)? (output | proj_out) $                        # heads, outside any layer
    | (^|\.) (gate | gate\.wg | shared_expert_gate) $         # routers, unlike gate_proj
    """,
    re.VERBOSE | re.IGNORECASE,
)


def is_linear(weight: Weight) -> bool:
    row, names = weight.tensor.element_type, (weight.name, weight.new_name)
    is_matrix = row.is_floating and row.bits > 8 and len(weight.tensor.dimensions) == 2
    is_named_so = not any(_NOT_LINEAR.search(name.removesuffix(".weight")) for name in names)
    return is_matrix and is_named_so and weight.new_name.rpartition(".")[2] == "weight"


class Scheme(NamedTuple):
    block: tuple[int, int] = DEFAULT_BLOCK
    scale_format: str = "float"

    def check(self) -> None:
        if not isinstance(self.scale_format, str) or self.scale_format not in SCALE_TYPES:
            raise _unknown_format(self.scale_format)
        if self.block[0] * self.block[1] > _MOST_BLOCK_ELEMENTS:
            raise InvalidValueError(
                f"a block has at most {_MOST_BLOCK_ELEMENTS:,} elements; got {self.block}"
            )

    def section(self, quantized: Iterable[Weight], others: Iterable[Weight]) -> dict[str, Any]:
        # Loaders take an entry as a prefix too, so none may name a parent of a quantised module.
        parents = {
            weight.new_name[:at]
            for weight in quantized
            for at, character in enumerate(weight.new_name)
            if character == "."
        }
        # A head that shares the embedding has no tensor of its own, but is a linear module.
        modules = {"lm_head"} | {
            other.new_name.rpartition(".")[0]
            for other in others
            if other.new_name.endswith(".weight") or len(other.tensor.dimensions) > 1
        }
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            BLOCK: list(self.block),
            **({} if self.scale_format == "float" else {"scale_fmt": self.scale_format}),
            UNCONVERTED: sorted(modules - parents - {""}),
        }

    def job(self, weight: Weight) -> Job:
        """Makes the codes and the scales in one pass."""
        name, tensor, scale_type = weight.new_name, weight.tensor, SCALE_TYPES[self.scale_format]
        block = block_extents(self.block, tensor.dimensions)
        source = tensor.read_as(working_format(tensor.element_type._format))
        rounding = None if scale_type is PrimitiveType.F32 else "ceil"

        def run(file: writer.TensorFile, entries: Mapping[str, Entry]) -> None:
            quantizer = Quantizer(source.format, CODE._format, block, rounding)

            def consume(box: Box, values: Buffer) -> None:
                codes, dense = allocate(box.size), View.dense(CODE._format, box.dimensions, (1, 0))
                scales, place = quantizer.tile(box, values, dense, codes), covering(box, block)
                if (spoilt := np.isnan(scales)).any():
                    corner = (np.argwhere(spoilt)[0] + place.start) * block
                    raise InvalidValueError(
                        f"the block at {corner.tolist()} holds NaN or infinity, which would spoil "
                        f"all of it; --keep leaves a tensor unquantised"
                    )
                stored = convert_bits(scales.ravel(), FLOAT32, scale_type._format)
                file.write_block(entries[name], box, codes)
                file.write_block(entries[scale_name(name)], place, Buffer.borrow(stored))

            with naming_tensor(weight.name):
                for_each_block(
                    [source], (1, 0), consume, block_bytes=writer.BLOCK_BYTES, granule=block
                )

        codes = Shape(CODE, tensor.dimensions, None)
        scales = Shape(scale_type, scale_dimensions(tensor.dimensions, block), None)
        return Job({name: codes, scale_name(name): scales}, run)


class Restorable(NamedTuple):
    """A quantised weight, which can be read as its dequantised values."""

    codes: Tensor
    scales: Tensor
    block: tuple[int, ...]

    @classmethod
    def of(cls, codes: Tensor, scales: Scales, section: Mapping[str, Any] | None) -> Restorable:
        if not codes.element_type.is_floating:
            raise InvalidValueError(f"it is {codes.element_type}, and only fp8 is dequantised")
        factors, dimensions = scales.tensor, codes.dimensions
        if (section or {}).get("scale_fmt") == "ue8m0" and factors.element_type is PrimitiveType.U8:
            factors = factors.bitcast(PrimitiveType.F8E8M0FNU)
        if not factors.element_type.is_floating:
            raise InvalidValueError(
                f"its scales are {factors.element_type}, but scales are floats, "
                f'or u8 if scale_fmt is "ue8m0"'
            )
        block = block_extents(scales.known_block(codes), dimensions)
        if factors.dimensions != (counts := scale_dimensions(dimensions, block)):
            _, view, buffer, file = factors.parts[0]  # the one scale, with any rank
            view = view._replace(dimensions=counts, strides=(0,) * len(counts))
            part = Part(Box.whole(counts), view, buffer, file)
            factors = Tensor(factors.element_type, counts, (part,))
        return cls(codes, factors, block)

    def read_as(self, form: Format, saturate: bool = False) -> Dequantized:
        codes, scales = self.codes.read_as(), self.scales.read_as(FLOAT32)
        return Dequantized(codes, scales, self.block, form, saturate)


def check_restorable(weights: Iterable[Weight], found: Quantization) -> None:
    """Refuse unless dequantising would leave no codes behind."""
    section = found.section or {}
    if (method := section.get("quant_method", "fp8")) != "fp8":
        raise InvalidValueError(f"only fp8 is dequantised, and {SECTION} says {brief(method)}")
    if (scale_format := section.get("scale_fmt")) not in (None, *SCALE_TYPES):
        raise _unknown_format(scale_format)
    owned = {scales.name for scales in found.scales.values()}
    for name, _, tensor, scales, _ in weights:
        row = tensor.element_type
        is_codes = is_narrow_float(tensor) and row.is_signed and tensor.dimensions[1:]
        if is_codes and not scales and name not in owned:
            raise InvalidValueError(
                f"tensor {brief(name)} is {row}, but its scales {brief(scale_name(name))} are "
                f"missing; if they are in another file, give the whole folder"
            )


def _unknown_format(scale_format: object) -> InvalidValueError:
    return InvalidValueError(f'scale_fmt is "float" or "ue8m0"; got {brief(scale_format)}')
