"""Reads weights that are a code for each element, times a scale for each block of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import ClassVar

from xlarray.checkpoint.schemes.weights import WEIGHT, Structure, Weight, in_blocks
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.codecs.functions import reinterpreted
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped
from xlarray.kernels.scaling.codecs import LOW_FIRST, Codes
from xlarray.shape.arguments import MAX_SIZE
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.scale_blocks import block_extents, scale_dimensions

FP4 = Codes(format_of(PrimitiveType.F4E2M1FN), LOW_FIRST)
Block = tuple[int | None, ...]


def as_block(value: object) -> tuple[int, int] | None:
    """Read a block's size from a config's value, or return None if it is not one."""
    match value:
        case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) <= MAX_SIZE:
            return rows, columns
    return None


def fitting_block(
    dimensions: tuple[int, ...], counts: tuple[int, ...], declared: Iterable[tuple[int, int]]
) -> Block | None:
    """Find the block that gives so many scales. An extent is None if one scale serves the axis."""
    rank = len(dimensions)
    for extents in declared if rank >= 2 else ():
        block = (1,) * (rank - 2) + extents
        if scale_dimensions(dimensions, block_extents(block, dimensions)) == counts:
            return block
    if set(counts) <= {1}:
        return (None,) * rank
    pairs = list(zip(dimensions, counts + (1,) * rank, strict=False))
    if len(counts) <= rank and all(count in (1, size) for size, count in pairs):
        return tuple(None if count == 1 else 1 for _, count in pairs)
    return None


def as_exponents(scales: Node) -> Node:
    """Reinterpret u8 scales as the powers of two that they stand for."""
    if scales.element_type is PrimitiveType.U8:
        return reinterpreted(scales, PrimitiveType.F8E8M0FNU)
    return scales


def for_blocks(numbers: Node, dimensions: tuple[int, ...], block: Block) -> Node:
    """Reshape scales or zero points to have an axis for each of the weight's."""
    return reshaped(numbers, scale_dimensions(dimensions, block_extents(block, dimensions)))


class Scaled(Weight):
    """A scaled weight's first two parts are the codes and the scales."""

    BLOCK_ADVICE: ClassVar[str] = ""

    @classmethod
    def is_one(cls, parts: Mapping[str, Node]) -> bool:
        # Codes of fewer bits may be packed in wider integers.
        return parts[WEIGHT].element_type.bits <= 8 or parts[WEIGHT].element_type.is_integer

    @property
    def codes(self) -> Node:
        return self.parts[WEIGHT]

    @property
    def scale_part(self) -> str:
        return list(self.parts)[1]

    def declared_blocks(self) -> Iterable[tuple[int, int]]:
        return ()

    def scales(self) -> Node:
        """Return the scales. A subclass may reinterpret or reshape the stored ones."""
        return self.parts[self.scale_part]

    def check_codes(self) -> None:
        if not self.codes.element_type.is_floating:
            raise InvalidValueError(
                f"it is {self.codes.element_type}, and no config says how those codes are packed"
            )

    @property
    def block(self) -> Block | None:
        return fitting_block(
            self.codes.dimensions, self.scales().dimensions, self.declared_blocks()
        )

    def interpret(self) -> Structure:
        self.check_codes()
        codes, scales, block = self.codes, self.scales(), self.block
        if block is None:
            raise InvalidValueError(
                f"it is {codes.shape}, and its scales are {scales.shape}, which does not fit "
                f"{self.BLOCK_ADVICE or 'the blocks that its config declares'}"
            )
        self.require(scales.element_type.is_floating, "codes with floating scales")
        axes = {WEIGHT: in_blocks(*[1] * len(block)), self.scale_part: in_blocks(*block)}
        if zero_points := self.parts.get("weight_zero_point"):
            self.require(zero_points.dimensions == scales.dimensions, "a zero point for each scale")
            axes["weight_zero_point"] = in_blocks(*block)
            zero_points = for_blocks(zero_points, codes.dimensions, block)
        scales = for_blocks(scales, codes.dimensions, block)
        values = Decoded(codes, Codes(format_of(codes.element_type)), block, scales, zero_points)
        return Structure(values, axes)


def fp4_structure(weight: Weight, group: int, scales: Node, **factors: Node) -> Structure:
    """Interpret a weight whose first two parts are fp4 codes, two to a byte, and their scales."""
    (codes_part, codes), (scale_part, _), *_ = weight.parts.items()
    *rows, size = codes.dimensions or (-1,)
    weight.require(
        codes.element_type is PrimitiveType.U8
        and scales.element_type.is_floating
        and 2 * size % group == 0
        and scales.dimensions == (*rows, 2 * size // group)
        and all(one.shape.element_count == 1 for one in factors.values()),
        f"fp4 in groups of {group}",
    )
    ones = [1] * len(rows)
    axes = {codes_part: in_blocks(*ones, 2), scale_part: in_blocks(*ones, group)}
    return Structure(Decoded(codes, FP4, (*ones, group), scales, **factors), axes)
