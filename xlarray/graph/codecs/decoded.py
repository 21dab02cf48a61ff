"""Decode codes and scales to values. The weights of every scheme are read through this."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from xlarray.engine.views import row_major_order
from xlarray.graph.access import Access
from xlarray.graph.codecs.scaling import Factors, Pass, Sweeping
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source, Stage
from xlarray.graph.plans import number_of
from xlarray.graph.rewrites import converted, sliced
from xlarray.graph.storing import held
from xlarray.kernels.scaling.codecs import Codes
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

if TYPE_CHECKING:
    from xlarray.graph.lowering.blocks import Blocks, Located
    from xlarray.graph.lowering.steps import Lowering

_F32 = PrimitiveType.F32


@dataclass(frozen=True, eq=False)
class Decoded(Node):
    """Each element of `stored` holds one or more neighbouring codes of a row.

    `block` has an extent for each axis, or None for all of it. The other nodes are `Factors`.
    """

    stored: Node
    codes: Codes
    block: tuple[int | None, ...]
    scales: Node
    zero_points: Node | None = None
    multiplier: Node | None = None
    divisor: Node | None = None
    levels: Node | None = None
    groups: Node | None = None

    def __post_init__(self) -> None:
        units = _units(self.stored, self.codes)
        dimensions = tuple(map(int.__mul__, self.stored.dimensions, units))
        vars(self).update(element_type=_F32, dimensions=dimensions)

    @property
    def inputs(self) -> list[Node]:
        return [self.stored, self.scales, *filter(None, [self.zero_points])]

    @property
    def _extents(self) -> tuple[int, ...]:
        pairs = zip(self.block, self.dimensions, strict=True)
        return tuple(max(min(extent or size, size), 1) for extent, size in pairs)

    def find_access(self) -> Access:
        factors = sum(one.size * (one.access.held_bytes + 4) for one in self.inputs[1:])
        access = _unpacked_access(self.stored, self.codes)
        if access.is_mapped:  # the values are several times as large as the codes
            access = access._replace(minor_to_major=row_major_order(len(self.dimensions)))
        return access.holding(factors / max(self.size, 1))

    def part(self, box: Box, band: Band) -> Node:
        units, block = _units(self.stored, self.codes), self._extents
        stored = box.covering(units)
        whole = Box(*(tuple(map(int.__mul__, numbers, units)) for numbers in stored))
        place, groups = whole.covering(block), None
        # It does not matter where a box lies within one block.
        rows = zip(whole.start, block, place.dimensions, strict=True)
        phases = tuple(start % extent if count > 1 else 0 for start, extent, count in rows)
        if self.groups:
            count = self.scales.dimensions[-1]
            columns = Box(whole.start[-1:], whole.dimensions[-1:])
            place = place._replace(dimensions=(*place.dimensions[:-1], count))
            # The kernel trusts the indices, and the file may have changed since they were checked.
            groups = band.numbers(self.groups, columns, PrimitiveType.S64).clip(0, count - 1)

        scales, *zero_points = (
            held(converted(band.fetch(one, place), _F32)) for one in self.inputs[1:]
        )
        multiplier, divisor = (
            band.numbers(one, None, _F32).item() if one else 1
            for one in (self.multiplier, self.divisor)
        )
        levels = band.numbers(self.levels, None, _F32) if self.levels else None
        zeros = zero_points[0].memory if zero_points else None
        record = Factors(scales.memory, zeros, multiplier, divisor, levels, groups).parameters()
        operands = (
            band.fetch(self.stored, stored),
            scales,
            Source.dense(PrimitiveType.U8, (), record),
        )
        codes = self.codes._replace(
            has_zero_points=bool(zero_points), has_levels=levels is not None
        )
        found = _Decoding(_F32, whole.dimensions, operands, codes, block, phases, groups is None)
        return sliced(found, box.relative_to(whole))


def _units(stored: Node, codes: Codes) -> tuple[int, ...]:
    """Return, for each axis, how many codes one stored element holds."""
    rank = len(stored.dimensions)
    if not rank:
        return ()
    return *[1] * (rank - 1), 8 * stored.format.size // codes.stored_bits


def _unpacked_access(stored: Node, codes: Codes) -> Access:
    access, units = stored.access, _units(stored, codes)
    granule = tuple(map(int.__mul__, access.granule, units))
    return access._replace(granule=granule, held_bytes=access.held_bytes / math.prod(units))


@dataclass(frozen=True, eq=False)
class _Decoding(Stage):
    """The operands are the codes, the dense scales and the kernels' parameters."""

    codes: Codes
    block: tuple[int, ...]
    phases: tuple[int, ...]  # how far into its block the first element lies
    is_in_order: bool

    def find_access(self) -> Access:
        return _unpacked_access(self.operands[0], self.codes)

    def write(self, lowering: Lowering, blocks: Blocks, target: Located, saturate: bool) -> None:
        from xlarray.engine.execution.schedules import Place
        from xlarray.kernels.scaling.applying import decoder

        stored, scales, _ = self.operands
        first_scale, parameters = (Place.in_buffer(number_of(one)) for one in self.operands[1:])
        units = _units(stored, self.codes)

        def emit(blocks: Blocks, target: Located, saturate: bool) -> None:
            form = target.view.format
            steps = Pass(
                self.codes.stored_bits, 8 * form.size, apply=(decoder, (self.codes, form, saturate))
            )
            sweep = Sweeping(
                steps, self.block, scales.dimensions, first_scale, parameters, self.is_in_order
            )
            codes = lowering.dense(stored, blocks.divided(units)).place
            tiles = blocks._replace(starts=blocks.starts + np.array(self.phases, np.int64))
            sweep.add(lowering, tiles, codes, target.place, target.view.strides)

        last = max(len(self.dimensions) - 1, 0)
        lowering.write_in_units(blocks, target, saturate, math.prod(units), last, emit)
