"""Makes the parts of a quantised weight, with the arithmetic of `xl.quantize`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate_block
from xlarray.engine.copies import convert_bits
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import Survey
from xlarray.graph.codecs.planes import Encoder, Plane
from xlarray.graph.codecs.scaling import Quantizer, largest_magnitude
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.kernels.formats import BFLOAT16, FLOAT32
from xlarray.kernels.scaling.codecs import Codes, ScaleRule
from xlarray.naming import naming_tensor
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.scale_blocks import block_extents


class Encoding(NamedTuple):
    codes: Codes
    rule: ScaleRule
    # The types in a file. Codes and zero points are packed into elements of the first.
    code_type: PrimitiveType
    scale_type: PrimitiveType
    has_group_axis: bool = False  # whether each group's codes lie along an axis of their own

    @property
    def packing(self) -> int:
        return self.code_type.bits // self.codes.stored_bits


@dataclass(frozen=True, eq=False)
class ScalingEncoder(Encoder):
    """Encode a weight as planes: codes, scales, and any zero points, packed down columns."""

    key: str
    encoding: Encoding
    extents: tuple[int | None, ...]  # of what shares a scale, along the last axes
    global_scale: GlobalScale | None = None
    # For each plane, the box of the source that one element stands for.
    _units: list[tuple[int, ...]] = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        group = block_extents(self.extents, self.source.dimensions)
        *rows, width = group
        ones, packing = (1,) * len(rows), self.encoding.packing
        units = [group if self.encoding.has_group_axis else (*ones, packing), group]
        if self.encoding.codes.has_zero_points:
            units.append((*rows[:-1], packing, width))
        vars(self).update(_units=units, block=units[-1])

    def planes(self) -> list[Node]:
        whole, planes = Box.whole(self.source.dimensions), list[Node]()
        for index, (place, element_type) in enumerate(self._places(whole)):
            extents = Box.whole(self.block).covering(self._units[index]).dimensions
            planes.append(Plane(element_type, place.dimensions, self, index, extents))
        return planes

    def encode(self, box: Box, band: Band) -> list[tuple[Box, Source]]:
        encoding = self.encoding
        codes, rule = encoding.codes, encoding.rule
        source = band.fetch(self.source, box)
        target = allocate_block(box.size * codes.stored_bits // 8)
        divisor = self.global_scale.value() if self.global_scale else 1
        scales, *zero_points = Quantizer(codes, self._units[1], rule).run(source, target, divisor)
        if np.isnan(scales.max()):
            corner = np.argwhere(np.isnan(scales))[0] * self._units[1] + box.start
            with naming_tensor(self.key):
                raise InvalidValueError(
                    f"the block at {corner.tolist()} holds NaN or infinity, or is too large for "
                    f"its scale's type, which would spoil all of it; --keep spares finite values"
                )
        stored = [convert_bits(scales.ravel(), FLOAT32, rule.format)]
        stored += [_packed_down_columns(numbers, encoding) for numbers in zero_points]
        buffers = [target, *map(Buffer.borrow, stored)]
        pairs = zip(self._places(box), buffers, strict=True)
        return [(place, Source.dense(kind, place.dimensions, own)) for (place, kind), own in pairs]

    def _places(self, box: Box) -> Iterator[tuple[Box, PrimitiveType]]:
        """Yield the box that a box of the source fills in each plane, with the plane's type."""
        encoding, (codes, scales, *zero_points) = self.encoding, self._units
        start, dimensions = box.covering(codes)
        if encoding.has_group_axis:
            start, dimensions = (*start, 0), (*dimensions, codes[-1] // encoding.packing)
        yield Box(start, dimensions), encoding.code_type
        yield box.covering(scales), encoding.scale_type
        yield from ((box.covering(unit), encoding.code_type) for unit in zero_points)


def _packed_down_columns(
    zero_points: NDArray[np.float32], encoding: Encoding
) -> NDArray[np.uint32]:
    bits, packing = encoding.codes.stored_bits, encoding.packing
    rows, columns = zero_points.shape
    stored = np.zeros((-(-rows // packing) * packing, columns), np.uint32)
    stored[:rows] = zero_points + (1 << (bits - 1))
    shifts = np.arange(0, packing * bits, bits, dtype=np.uint32)[:, None]
    words: NDArray[np.uint32] = np.bitwise_or.reduce(
        stored.reshape(-1, packing, columns) << shifts, 1
    )
    return words


class GlobalScale(Node):
    """A global scale brings the largest magnitude of some weights to the largest block scale."""

    def __init__(self, tensors: Mapping[str, Node], reach: float) -> None:
        self.element_type, self.dimensions = PrimitiveType.F32, (1,)
        self._keys, self._reach, self._value = list(tensors), reach, 0.0
        self._peaks = Survey(list(tensors.values()), self._measure)

    def part(self, box: Box, band: Band) -> Node:
        return Source.of_numbers(np.array([self.value()], np.float32))

    def value(self) -> float:
        if not self._value:
            peak = max(self._peaks.results(), default=0)
            exact = min(self._reach / peak, BFLOAT16.largest_value) if peak else 1
            # Round it to bf16, as llm-compressor does for a model of that type.
            narrow = convert_bits(np.array([exact], np.float32), FLOAT32, BFLOAT16)
            self._value = convert_bits(narrow, BFLOAT16, FLOAT32).view(np.float32).item()
        return self._value

    def _measure(self, index: int, box: Box, values: Node) -> float:
        if not math.isfinite(peak := largest_magnitude(values)):
            with naming_tensor(self._keys[index]):
                raise InvalidValueError(
                    f"it holds NaN or infinity in {box}, which would spoil all of it"
                )
        return peak
