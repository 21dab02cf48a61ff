"""Reads the three ways in which compressed-tensors stores a weight.

A config has groups of settings, and regular expressions that say which modules each is for. We run
none of those. The settings that fit a weight's shapes are its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xlarray.checkpoint.arrays import read_numbers, swapped
from xlarray.checkpoint.schemes.packed import WORD, WORD_BITS, Grouping, integer_codes, unpacked
from xlarray.checkpoint.schemes.scaled import Scaled, as_block, as_exponents, fp4_structure
from xlarray.checkpoint.schemes.weights import (
    WEIGHT,
    Axis,
    Section,
    Structure,
    Weight,
    in_blocks,
)
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped, sliced
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

PACKED, SCALES, ZERO_POINTS = "weight_packed", "weight_scale", "weight_zero_point"
SIZES, GLOBAL_SCALE, INDEX = "weight_shape", "weight_global_scale", "weight_g_idx"


def _settings(section: Section | None) -> Iterator[Mapping[str, Any]]:
    """Yield each config group's settings for weights."""
    groups = (section or {}).get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def check_transforms(section: Section | None) -> None:
    """Refuse transforms that are applied at run time. The others are in the weights already."""
    match (section or {}).get("transform_config") or {"config_groups": {}}:
        case {"config_groups": dict(groups)} if all(map(_is_in_weights, groups.values())):
            return
    raise InvalidValueError(
        "transform_config says that the model's activations are rotated, which a plain model "
        "cannot say"
    )


def _is_in_weights(transform: object) -> bool:
    match transform:
        case {"apply": list(uses)}:
            places = (isinstance(use, dict) and use.get("location") for use in uses)
            return all(place in ("weight_input", "weight_output") for place in places)
    return False


class ByteCodes(Scaled):
    """This weight has one byte for each code."""

    REQUIRED = WEIGHT, SCALES
    OPTIONAL = ZERO_POINTS, INDEX

    def check_codes(self) -> None:
        kind = self.codes.element_type
        is_byte = kind.is_floating or kind is PrimitiveType.S8
        self.require(is_byte and INDEX not in self.parts, "fp8 or int8 codes in order")

    def declared_blocks(self) -> Iterable[tuple[int, int]]:
        for settings in _settings(self.section):
            if block := as_block(
                settings.get("block_structure") or [1, settings.get("group_size")]
            ):
                yield block

    def scales(self) -> Node:
        return as_exponents(self.parts[SCALES])


class PackedFp4(Weight):
    REQUIRED = PACKED, SCALES
    OPTIONAL = GLOBAL_SCALE, SIZES

    @classmethod
    def is_one(cls, parts: Mapping[str, Node]) -> bool:
        return parts[PACKED].element_type is PrimitiveType.U8

    def interpret(self) -> Structure:
        if (scales := self.parts[SCALES]).element_type is PrimitiveType.U8:
            return fp4_structure(self, 32, as_exponents(scales))
        self.require(GLOBAL_SCALE in self.parts, f"NVFP4, which has a {GLOBAL_SCALE}")
        return fp4_structure(self, 16, scales, divisor=self.parts[GLOBAL_SCALE])


class PackedIntegers(Weight):
    REQUIRED = PACKED, SCALES, SIZES
    OPTIONAL = ZERO_POINTS, INDEX

    def interpret(self) -> Structure:
        words, scales, zeros = self.parts[PACKED], self.parts[SCALES], self.parts.get(ZERO_POINTS)
        *rows, size = words.dimensions or (0,)
        is_matrix = words.element_type is WORD and rows and all(words.dimensions)
        self.require(is_matrix and scales.element_type.is_floating, "packed integers")
        columns, bits = self._columns_and_bits(rows, size)
        # The offsets of a code and of its zero point cancel.
        codes, ones = integer_codes(bits, is_offset=zeros is None), (1,) * len(rows)
        if zeros is None and self._is_asymmetric():
            raise InvalidValueError(f"its config is asymmetric, but {ZERO_POINTS} is missing")

        height: tuple[int | None, ...] = ones
        if scales.shape.element_count == 1 and list(scales.dimensions[:-1]) != rows:
            scales, height = reshaped(scales, (*ones, 1)), (None,) * len(rows)
        else:
            self.require(list(scales.dimensions[:-1]) == rows, "a scale for each group of a row")
        count, index = scales.dimensions[-1], self.parts.get(INDEX)
        declared = [settings.get("group_size") for settings in _settings(self.section)]
        width, reordered = Grouping.of(columns, count, declared, index)
        packing = WORD_BITS // bits
        self.require(columns == size * packing or count == 1, "groups of whole words")
        if zeros is not None:
            expected = *rows[:-1], -(-rows[-1] // packing), count
            is_packed = zeros.element_type is WORD and zeros.dimensions == expected
            self.require(is_packed and all(height), "zero points that are packed down columns")
            zeros = swapped(unpacked(swapped(zeros), codes, rows[-1]))

        block = *height, width if count > 1 else None
        values: Node = Decoded(words, codes, block, scales, zeros, groups=reordered)
        if columns < size * packing:
            values = sliced(values, Box.whole((*rows, columns)))
        axes = {
            PACKED: in_blocks(*ones, packing),
            SCALES: in_blocks(*height, width),
            ZERO_POINTS: in_blocks(*ones[1:], packing, width),
            INDEX: (*[None] * len(rows), Axis(0, 1)),
        }
        is_numbered = index and width and read_numbers(index).max() >= 0
        return Structure(values, axes, SIZES, (INDEX, width) if is_numbered and width else None)

    def _columns_and_bits(self, rows: list[int], size: int) -> tuple[int, int]:
        listed = self.parts[SIZES]
        is_list = listed.dimensions == (len(rows) + 1,) and listed.element_type.is_integer
        self.require(is_list, "packed integers")
        *said, columns = read_numbers(listed).tolist()
        declared = [settings.get("num_bits") for settings in _settings(self.section)]
        choices = [bits for bits in declared if type(bits) is int] or range(1, 9)
        fitting = [bits for bits in choices if -(-columns * bits // WORD_BITS) == size]
        self.require(said == rows and len(set(fitting)) == 1, f"{SIZES}, {[*said, columns]}")
        return columns, fitting[0]

    def _is_asymmetric(self) -> bool:
        symmetries = [settings.get("symmetric", True) for settings in _settings(self.section)]
        return bool(symmetries) and not any(symmetries)
