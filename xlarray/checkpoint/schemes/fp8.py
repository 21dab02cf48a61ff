"""Handles the block-fp8 convention of DeepSeek and Hugging Face, and other scaled fp8 weights.

`weight` holds fp8 codes. Despite its name, `weight_scale_inv` holds what each block's codes are
multiplied by. `quantization_config` gives the block, and lists the modules that are left alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.checkpoint import CONFIG
from xlarray.checkpoint.quantized import Quantized
from xlarray.checkpoint.schemes.encoding import Encoding, ScalingEncoder
from xlarray.checkpoint.schemes.modelopt import SMOOTHING, smoothed
from xlarray.checkpoint.schemes.presets import (
    SQUARE_BLOCKS,
    Extents,
    Options,
    Preset,
    Request,
    checked_block,
    module_list,
)
from xlarray.checkpoint.schemes.scaled import Block, Scaled, as_block, as_exponents, for_blocks
from xlarray.checkpoint.schemes.weights import (
    ACTIVATION_PARTS,
    WEIGHT,
    Section,
    Structure,
    Weight,
    part_name,
)
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.kernels.scaling.codecs import Codes, ScaleRule
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType, format_of

METHOD, BLOCK = "fp8", "weight_block_size"
_CODE = PrimitiveType.F8E4M3FN
_SCALE_TYPES = {"float": PrimitiveType.F32, "ue8m0": PrimitiveType.F8E8M0FNU}
_DEFAULT_BLOCK = 128, 128
_SCALE_PARTS = "weight_scale_inv", "weight_scale", "scale", "qscale_weight", "scale_weight"
_OTHER_PARTS = *ACTIVATION_PARTS, "comfy_quant", SMOOTHING


@dataclass(frozen=True, eq=False)
class Fp8(Scaled):
    turned_block: Block | None = None  # once it is no longer the one that the config gives

    BLOCK_ADVICE = (
        f"{BLOCK} in {CONFIG}; without that, blocks are 128x128, and `convert --block` records "
        f"another size"
    )

    @classmethod
    def find(cls, tensors: Mapping[str, Node], section: Section | None) -> dict[str, Self]:
        found = {}
        for key, codes in tensors.items():
            if cls.is_one({WEIGHT: codes}):
                names = {part: part_name(key, part) for part in _SCALE_PARTS + _OTHER_PARTS}
                parts = {part: tensors[name] for part, name in names.items() if name in tensors}
                if scales := next((part for part in _SCALE_PARTS if part in parts), None):
                    others = {part: parts[part] for part in _OTHER_PARTS if part in parts}
                    found[key] = cls({WEIGHT: codes, scales: parts[scales], **others}, section)
        taken = {part_name(key, weight.scale_part) for key, weight in found.items()}
        return {key: weight for key, weight in found.items() if key not in taken}

    def planes(self, name: str) -> dict[str, Node]:
        """Return the parts by their names.

        Outside a module, scales are named after their weight.
        """
        parts = list(self.parts)
        if not (parts[1].startswith(WEIGHT) or name.endswith(f".{WEIGHT}")):
            parts[1] = _SCALE_PARTS[0]
        return {part_name(name, p): one for p, one in zip(parts, self.parts.values(), strict=True)}

    def describe(self, key: str) -> str:
        return f"its scales are {brief(list(self.planes(key))[1])}"

    def declared_blocks(self) -> Iterable[tuple[int, int]]:
        if (declared := (self.section or {}).get(BLOCK, _DEFAULT_BLOCK)) is None:
            return []
        if (block := as_block(declared)) is None:
            raise InvalidValueError(f"{BLOCK} must be two positive integers; got {brief(declared)}")
        return [block]

    @property
    def block(self) -> Block | None:
        return self.turned_block or super().block

    def scales(self) -> Node:
        scales, scale_format = super().scales(), (self.section or {}).get("scale_fmt")
        return as_exponents(scales) if scale_format == "ue8m0" else scales

    def interpret(self) -> Structure:
        if (scale_format := (self.section or {}).get("scale_fmt")) not in (None, *_SCALE_TYPES):
            raise _unknown_format(scale_format)
        if not (kind := self.scales().element_type).is_floating:
            raise InvalidValueError(
                f'its scales are {kind}, but scales are floats, or u8 if scale_fmt is "ue8m0"'
            )
        return smoothed(self, super().interpret())

    def transposed(self, key: str) -> Quantized:
        if SMOOTHING in self.parts:
            return super().transposed(key)
        self.check_readable(key)
        block, scales = self.block or (), self.parts[self.scale_part]
        if any(block):  # a vector could not say that it now runs the other way
            scales = swapped(for_blocks(scales, self.dimensions, block))
        turned = block[:-2] + block[-2:][::-1]
        parts = {**self.parts, WEIGHT: swapped(self.codes), self.scale_part: scales}
        return replace(self, parts=parts, turned_block=turned if turned != block else None)


def with_block(section: Section | None, block: Iterable[int | None]) -> Section:
    return {**(section or {"quant_method": METHOD}), BLOCK: list(block)}


def after_transposing(section: Section | None, tensors: Iterable[Node]) -> Section | None:
    """Update the section's block, which is one for all weights, if transposing has turned it."""
    weights = [one for one in tensors if isinstance(one, Fp8)]
    if not any(weight.turned_block and all(weight.turned_block) for weight in weights):
        return section
    blocks = {block[-2:] for weight in weights if (block := weight.block) and all(block)}
    if len(blocks) > 1:
        raise InvalidValueError(
            "the blocks are not square, and a checkpoint has one size of block; "
            "transpose all of its quantised weights or none"
        )
    return with_block(section, blocks.pop())


class BlockFp8(Preset):
    name = method = METHOD

    @property
    def other_blocks(self) -> Sequence[Extents]:
        return SQUARE_BLOCKS

    def block_for(self, options: Options) -> Extents:
        if options.scale_format not in (None, *_SCALE_TYPES):
            raise _unknown_format(options.scale_format)
        return checked_block(options.block or _DEFAULT_BLOCK)

    def quantize(self, request: Request) -> tuple[dict[str, Weight], Section]:
        block = self.block_for(request.options)
        scale_format = request.options.scale_format or "float"
        section = {
            "quant_method": METHOD,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            BLOCK: list(block),
            **({} if scale_format == "float" else {"scale_fmt": scale_format}),
            "modules_to_not_convert": module_list(request),
        }
        scale_type = _SCALE_TYPES[scale_format]
        rule = ScaleRule(format_of(scale_type), None if scale_format == "float" else "ceil")
        encoding = Encoding(Codes(format_of(_CODE)), rule, _CODE, scale_type)
        weights: dict[str, Weight] = {}
        for key, tensor in request.tensors.items():
            codes, scales = ScalingEncoder(tensor, key, encoding, block).planes()
            weights[key] = Fp8({WEIGHT: codes, _SCALE_PARTS[0]: scales}, section)
        return weights, section


def _unknown_format(scale_format: object) -> InvalidValueError:
    return InvalidValueError(f'scale_fmt is "float" or "ue8m0"; got {brief(scale_format)}')
