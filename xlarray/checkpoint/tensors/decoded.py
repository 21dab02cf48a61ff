"""The values that codes and scales stand for. Every scheme's weights are read through this."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xlarray.checkpoint.tensors.base import (
    Access,
    Tensor,
    Window,
    allocate_block,
    gather,
    read_numbers,
)
from xlarray.checkpoint.tensors.derived import Derived
from xlarray.engine.blocks import row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.engine.operations.scaling import Dequantizer, Factors, covering
from xlarray.kernels.scaling.codecs import Codes
from xlarray.literal.quantization import block_extents
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

_F32 = PrimitiveType.F32


@dataclass(frozen=True, eq=False)
class Decoded(Tensor):
    """Each element of `stored` holds one or more neighbouring codes of a row.

    `block` has an extent for each axis, or None for all of it. The other tensors are `Factors`.
    """

    stored: Tensor
    codes: Codes
    block: tuple[int | None, ...]
    scales: Tensor
    zero_points: Tensor | None = None
    multiplier: Tensor | None = None
    divisor: Tensor | None = None
    levels: Tensor | None = None
    groups: Tensor | None = None

    def __post_init__(self) -> None:
        dimensions = self.stored.dimensions
        dimensions = dimensions[:-1] + tuple(size * self.packing for size in dimensions[-1:])
        vars(self).update(element_type=_F32, dimensions=dimensions)

    @property
    def packing(self) -> int:
        """How many codes a stored element has."""
        return 8 * format_of(self.stored.element_type).size // self.codes.stored_bits

    @property
    def inputs(self) -> list[Tensor]:
        return [self.stored, self.scales, *filter(None, [self.zero_points])]

    @property
    def access(self) -> Access:
        access = self.stored.access
        granule = access.granule[:-1] + tuple(size * self.packing for size in access.granule[-1:])
        if access.is_mapped:  # the values are several times as large as the codes
            access = access._replace(minor_to_major=row_major_order(len(granule)))
        return access._replace(granule=granule, element_bytes=format_of(_F32).size)

    def windows(self, box: Box) -> Iterator[Window]:
        yield self._decode(box, _F32, saturate=False)

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        wanted = element_type or _F32
        own = wanted if wanted.is_floating else _F32
        return gather([self._decode(box, own, saturate)], box, wanted)

    def _decode(self, box: Box, element_type: PrimitiveType, saturate: bool) -> Window:
        unit = (*[1] * len(box.start), self.packing)[1:]
        stored = covering(box, unit)
        whole = Box(*(tuple(map(int.__mul__, numbers, unit)) for numbers in stored))
        size = whole.size * format_of(element_type).size
        values = Window.dense(whole, element_type, allocate_block(size))
        block = block_extents(self.block, self.dimensions)
        codes = self.codes._replace(
            has_zero_points=self.zero_points is not None, has_levels=self.levels is not None
        )
        Dequantizer(codes, block, saturate).tile(
            whole, self.stored.read(stored), self._factors(whole, block), values.view, values.buffer
        )
        return values.within(box)

    def _factors(self, box: Box, block: tuple[int, ...]) -> Factors:
        place, groups = covering(box, block), None
        if self.groups:
            place = place._replace(dimensions=place.dimensions[:-1] + self.scales.dimensions[-1:])
            columns = Box(box.start[-1:], box.dimensions[-1:])
            # The kernel trusts them, and the file may have changed since they were checked.
            groups = read_numbers(self.groups, PrimitiveType.S64, columns)
            groups = groups.clip(0, self.scales.dimensions[-1] - 1)
        zero_points = self.zero_points.read(place, _F32) if self.zero_points else None
        levels = read_numbers(self.levels, _F32) if self.levels else None
        return Factors(self.scales.read(place, _F32), zero_points, *self._global, levels, groups)

    @functools.cached_property
    def _global(self) -> tuple[float, float]:
        multiplier, divisor = (
            read_numbers(one, _F32).item() if one else 1 for one in (self.multiplier, self.divisor)
        )
        return multiplier, divisor


@dataclass(frozen=True)
class Unpacked(Derived):
    """Zero points that are packed into words along the last axis, as bytes."""

    codes: Codes
    length: int  # of that axis, without the padding of its last word

    def __post_init__(self) -> None:
        dimensions = *self.source.dimensions[:-1], self.length
        vars(self).update(element_type=PrimitiveType.U8, dimensions=dimensions)

    @property
    def access(self) -> Access:
        return self.source.access

    def windows(self, box: Box) -> Iterator[Window]:
        nibbles = self.codes.nibbles
        packing = 8 * format_of(self.source.element_type).size // self.codes.stored_bits
        words = covering(box, (*[1] * (len(box.start) - 1), packing))
        found = np.asarray(self.source.read(words))
        if nibbles:
            found = np.stack([found & 15, found >> 4], -1).reshape(-1, len(nibbles))[:, nibbles]
        start = *words.start[:-1], words.start[-1] * packing
        whole = Box(start, (*words.dimensions[:-1], words.dimensions[-1] * packing))
        buffer = Buffer.borrow(np.ascontiguousarray(found))
        yield Window.dense(whole, self.element_type, buffer).within(box)
