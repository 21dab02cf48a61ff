"""Reads bitsandbytes' NF4 and FP4.

A weight is flattened, and each code stands for an entry of a table. Its dimensions are JSON inside
a tensor. Nested scales are bytes, which have a table and scales of their own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xlarray.checkpoint.arrays import read_numbers
from xlarray.checkpoint.quantized import stored_bytes
from xlarray.checkpoint.schemes.packed import integer_codes
from xlarray.checkpoint.schemes.weights import WEIGHT, Structure, Weight
from xlarray.checkpoint.storage.json_files import json_object
from xlarray.errors import InvalidValueError
from xlarray.graph.access import Access
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Derived, Node, Source
from xlarray.graph.rewrites import reshaped, sliced
from xlarray.kernels.scaling.codecs import HIGH_FIRST
from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

_CODES = integer_codes(4)._replace(nibbles=HIGH_FIRST)
_STATES = "weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"
_NESTED = "weight.nested_absmax", "weight.nested_quant_map"
_MOST_STATE_BYTES = 4096
_F32, _U8 = PrimitiveType.F32, PrimitiveType.U8


class Bitsandbytes(Weight):
    REQUIRED = WEIGHT, "weight.absmax", "weight.quant_map"
    OPTIONAL = *_STATES, *_NESTED
    TRANSPOSES_CONV1D = True

    def interpret(self) -> Structure:
        state, (stored, scales, levels) = self._state(), map(self.parts.__getitem__, self.REQUIRED)
        dimensions, width = tuple(state["shape"]), state["blocksize"]
        count, size = math.prod(dimensions), stored.shape.element_count
        self.require(
            -(-count // (2 * format_of(stored.element_type).size)) == size
            and stored.element_type.bits >= 8
            and scales.dimensions == (-(-count // width),)
            and levels.dimensions == (16,)
            and width % 8 == 0,
            f"{count:,} codes in blocks of {width}",
        )
        if _NESTED[0] in self.parts:
            scales = self._nested(scales, state)
        self.require(scales.element_type.is_floating, "codes with floating scales")
        flat = Decoded(reshaped(stored, (size,)), _CODES, (width,), scales, levels=levels)
        return Structure(reshaped(sliced(flat, Box.whole((count,))), dimensions), {})

    def _state(self) -> Mapping[str, Any]:
        found = [self.parts[part] for part in _STATES if part in self.parts]
        is_small = len(found) == 1 and stored_bytes(found[0]) <= _MOST_STATE_BYTES
        self.require(is_small, "a weight with one quant_state")
        match state := json_object(read_numbers(found[0]).tobytes(), "its quant_state"):
            case {"shape": list(sizes), "blocksize": int(width)} if len(sizes) <= MAX_RANK and all(
                type(n) is int and n > 0 for n in (*sizes, width)
            ):
                return state
        raise InvalidValueError(
            f"its quant_state needs a shape and a blocksize; got {brief(state)}"
        )

    def _nested(self, codes: Node, state: Mapping[str, Any]) -> Node:
        scales, levels = self.parts[_NESTED[0]], self.parts.get(_NESTED[1])
        match state:
            case {"nested_blocksize": int(width), "nested_offset": int(offset) | float(offset)} if (
                width > 0
                and abs(offset) < 1e38
                and codes.element_type is _U8
                and scales.dimensions == (-(-codes.dimensions[0] // width),)
                and levels
                and levels.dimensions == (256,)
            ):
                return _NestedScales(codes, scales, levels, min(width, codes.dimensions[0]), offset)
        raise InvalidValueError(f"its nested scales do not fit its quant_state, {brief(state)}")


@dataclass(frozen=True, eq=False)
class _NestedScales(Derived):
    scales: Node
    levels: Node
    width: int
    offset: float
    element_type: PrimitiveType = _F32

    def find_access(self) -> Access:
        return self.source.access.holding(24)  # for NumPy's temporaries

    def part(self, box: Box, band: Band) -> Node:
        blocks = box.covering((self.width,))
        places = np.arange(box.start[0], box.limit[0]) // self.width - blocks.start[0]
        levels = band.numbers(self.levels, None, _F32)[band.numbers(self.source, box)]
        with np.errstate(all="ignore"):
            scaled = levels * band.numbers(self.scales, blocks, _F32)[places]
            return Source.of_numbers(scaled + np.float32(self.offset))
