"""The steps that compute blocks of any ready node, and the schedule of a whole job."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xlarray.engine import budgets
from xlarray.engine.execution.schedules import Schedule
from xlarray.engine.grids import block_grid
from xlarray.engine.planning.routes import route
from xlarray.engine.views import View, row_major_order
from xlarray.graph.access import Access, common_granule
from xlarray.graph.lowering.blocks import Blocks, Located, alike, families
from xlarray.graph.lowering.copying import CopyWriter
from xlarray.graph.lowering.formulas import evaluate
from xlarray.graph.lowering.scratch import OutOfScratchError
from xlarray.graph.maps import Axis, IndexMap
from xlarray.graph.nodes import Arithmetic, Assemble, Cast, Gather, Node, Source, Stage, Viewed
from xlarray.graph.plans import number_of
from xlarray.kernels.formats import BYTE, FLOAT32, Format, Kind
from xlarray.shape.boxes import Box

# Blocks that are read in place only share out the work, and fewer make a shorter schedule.
_IN_PLACE_BLOCKS = 256
_IN_PLACE_BYTES = 16 << 20


class Lowering(CopyWriter):
    def __init__(self, streams: bool, is_aligned: bool) -> None:
        """`is_aligned` tells whether the target's buffer starts on a cache line."""
        super().__init__(streams)
        self.is_aligned = is_aligned

    def find(self, node: Node, blocks: Blocks) -> Located:
        """Locate the blocks of a source or a gather. Any other node is computed in a slot."""
        if isinstance(node, Source):
            view = node.view._replace(dimensions=blocks.dimensions)
            return Located(view, number_of(node), blocks.offsets(view.strides))
        if isinstance(node, Gather):
            source, *tables = (self.find(operand, blocks) for operand in node.operands)
            strides = (stride for _, stride in node.taken)
            return source._replace(terms=tuple(zip(tables, strides, strict=True)))
        return self.dense(node, blocks)

    def dense(self, node: Node, blocks: Blocks, form: Format | None = None) -> Located:
        """Locate the blocks in row-major order, with spare bits cleared. Each is computed once."""
        form = form or node.format
        is_as_wanted = isinstance(node, Source) and not route(node.format, form, False)
        if is_as_wanted and (found := self.find(node, blocks)).is_dense():
            return found
        key = id(node), id(blocks), form
        if key not in self.held:
            slot = self.slot(blocks, form)
            self.write(node, blocks, slot)
            self.held[key] = blocks, slot  # holding `blocks` keeps its id from being reused
        return self.held[key][1]

    def write(self, node: Node, blocks: Blocks, target: Located, saturate: bool = False) -> None:
        """Compute blocks of a node, and convert them to the target's format."""
        if isinstance(node, Cast) and target.view.format == node.format and not saturate:
            self.write(node.operands[0], blocks, target, node.saturate)
        elif isinstance(node, Source | Gather | Cast):
            self.copy(blocks, self.find(node, blocks), target, saturate)
        elif isinstance(node, Arithmetic):
            operands = [self.find(operand, blocks) for operand in node.operands]
            evaluate(self, node, operands, blocks, target, saturate)
        elif isinstance(node, Assemble):
            self._write_parts(node, blocks, target, saturate)
        elif isinstance(node, Viewed):
            self._write_permuted(node, blocks, target, saturate)
        else:
            assert isinstance(node, Stage)
            node.write(self, blocks, target, saturate)

    def write_in_units(
        self,
        blocks: Blocks,
        target: Located,
        saturate: bool,
        unit: int,
        dense_from: int,
        emit: Callable[[Blocks, Located, bool], None],
    ) -> None:
        """Add the steps of a stage whose kernel writes floats, in whole units of the last axis.

        `emit` adds the kernel's steps. It gets the target if that is dense from the given axis on,
        and otherwise a slot.
        """
        is_float = target.view.format.kind is Kind.FLOAT
        form = target.view.format if is_float else FLOAT32
        for rows, skipped in alike(blocks.starts[:, -1:] % unit):
            own, place = blocks.only(rows), target.only(rows)
            whole, inside = own, Box.whole(own.dimensions)
            if skipped and (skipped[0] or own.dimensions[-1] % unit):
                inside = inside._replace(start=(*inside.start[:-1], *skipped))
                sizes = *own.dimensions[:-1], -(-inside.limit[-1] // unit) * unit
                whole = Blocks(own.numbers, own.starts - np.array(inside.start, np.int64), sizes)
            with self.scope():
                if whole is own and is_float and not place.terms and place.is_dense(dense_from):
                    emit(own, place, saturate)
                else:
                    slot = self.slot(whole, form)
                    emit(whole, slot, saturate and is_float)
                    self.copy(own, slot.sliced(inside), place, saturate and not is_float)

    def _write_parts(self, node: Assemble, blocks: Blocks, target: Located, saturate: bool) -> None:
        limits = blocks.starts + np.array(blocks.dimensions)
        reach = Box.between(tuple(blocks.starts.min(0).tolist()), tuple(limits.max(0).tolist()))
        for position in node.meeting(reach):
            box = node.boxes[position]
            low, high = np.maximum(blocks.starts, box.start), np.minimum(limits, box.limit)
            met = np.flatnonzero((low < high).all(axis=1))
            for rows, key in alike(np.hstack([low - blocks.starts, high - low])[met]):
                chosen, rank = met[rows], len(box.start)
                inside = Box(tuple(key[:rank]), tuple(key[rank:]))
                own = Blocks(
                    blocks.numbers[chosen],
                    low[chosen] - np.array(box.start, np.int64),
                    inside.dimensions,
                )
                with self.scope():
                    place = target.only(chosen).sliced(inside)
                    self.write(node.operands[position], own, place, saturate)

    def _write_permuted(
        self, node: Viewed, blocks: Blocks, target: Located, saturate: bool
    ) -> None:
        """Have the operand write its own boxes to the target, which is permuted the other way."""
        starts = np.tile(np.array(node.mapping.origin, np.int64), (len(blocks.numbers), 1))
        axes = [Axis(1)] * len(node.mapping.origin)
        for axis, (_, along, step) in enumerate(node.mapping.axes):
            if step:
                starts[:, along] += blocks.starts[:, axis]
                axes[along] = Axis(blocks.dimensions[axis], axis, 1)
        inverse = IndexMap.of((0,) * len(blocks.dimensions), axes)
        own = Blocks(blocks.numbers, starts, inverse.dimensions)
        self.write(node.operands[0], own, target.viewed(inverse), saturate)


class Region(NamedTuple):
    """A region has nodes of equal dimensions. `emit` adds the steps for a family of blocks."""

    nodes: Sequence[Node]
    emit: Callable[[Lowering, Blocks], None]
    granule: tuple[int, ...] | None = None  # each block is made of whole granules
    block_bytes: int | None = None  # a block's size in the widest node, if not the default
    is_flat: bool = False  # whether each block must be one stretch in row-major order
    block_order: tuple[int, ...] | None = None  # the blocks' minor_to_major, if not row-major


def lower(
    regions: Sequence[Region],
    moved_bytes: int,
    *,
    stops_early: bool = False,
    streams: bool = False,
    is_aligned: bool = False,
) -> Schedule:
    """Write one schedule for all regions, with the largest blocks whose stages fit."""
    shrinking = 1
    while True:
        lowering, first = Lowering(streams, is_aligned), 0
        shapes = [_extents(region, shrinking) for region in regions]
        try:
            for region, extents in zip(regions, shapes, strict=True):
                dimensions = region.nodes[0].dimensions
                order = region.block_order or row_major_order(len(dimensions))
                found = list(families(dimensions, extents, first, order))
                for blocks in found:
                    with lowering.scope():
                        region.emit(lowering, blocks)
                first += sum(len(blocks.numbers) for blocks in found)
            return lowering.finish(moved_bytes, stops_early=stops_early)
        except OutOfScratchError:
            if shrinking > _IN_PLACE_BYTES:
                raise
            shrinking *= 4


def _extents(region: Region, shrinking: int) -> tuple[int, ...]:
    """Shape the blocks so that they are compact where they are read, and in row-major order."""
    nodes, dimensions = region.nodes, region.nodes[0].dimensions
    rows, access = row_major_order(len(dimensions)), Access.of_all(node.access for node in nodes)
    widest, block_bytes = max(node.format.size for node in nodes), region.block_bytes
    if block_bytes is None and all(_is_in_place(node) for node in nodes):
        share = nodes[0].size * widest // _IN_PLACE_BLOCKS
        block_bytes = min(max(share, budgets.BLOCK_BYTES), _IN_PLACE_BYTES)
    budget = max((block_bytes or budgets.BLOCK_BYTES) // widest // shrinking, 1)

    granule = region.granule or (1,) * len(dimensions)
    preferred = common_granule(granule, access.granule)
    if not region.is_flat and math.prod(preferred) <= budget:
        granule = preferred
    granule = tuple(map(min, granule, dimensions))
    stored = View.dense(BYTE, dimensions, rows if region.is_flat else access.minor_to_major)
    extents = block_grid(stored, region.block_order or rows, budget, granule).extents
    # With powers of two, most blocks start alike in a tile, a cache line or a block of scales.
    return tuple(
        size if extent == size else unit << ((extent // unit).bit_length() - 1)
        for size, extent, unit in zip(dimensions, extents, granule, strict=True)
    )


def _is_in_place(node: Node) -> bool:
    return isinstance(node, Source) and node.view.is_block()
