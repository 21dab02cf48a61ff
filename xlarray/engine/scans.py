"""Consuming views block by block on the driver, with no Python for a block.

A *scan* is a schedule. Each of its blocks first copies its part of each view into a slot of
scratch memory, unless that part is dense where it is, and then calls the consumer's kernel while
the slots are in cache.

A grid has few shapes of block: whole ones, and those at each ragged edge. Blocks of one shape are
evenly spaced, so they are planned once and get their steps at once, as a *family*. For a tiled
view, a family is copied as if to one array with an axis for each repetition. The loops of each
piece then fall into those within a block, and those that lead from block to block.

Importing this module loads LLVM.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import is_ready
from xlarray.engine.copies import unpacking_order, unpacks_first
from xlarray.engine.execution.executor import executable
from xlarray.engine.execution.schedules import Place, ScheduleWriter
from xlarray.engine.grids import block_grid
from xlarray.engine.planning.pieces import pieces
from xlarray.engine.planning.plans import Packing, Traffic
from xlarray.engine.views import View
from xlarray.kernels.formats import Format
from xlarray.kernels.program import SLOT_BYTES, SLOTS
from xlarray.shape.boxes import Box
from xlarray.shape.storage.tiling import row_major_strides

CACHED_BYTES = 512 << 10  # of a block that is copied
# Blocks that are read in place only share out the work, and fewer make a shorter schedule.
_IN_PLACE_BLOCKS = 256
_IN_PLACE_BYTES = 16 << 20


class Reading(NamedTuple):
    """A view of the buffer with the same position, and the format in which it is wanted."""

    view: View
    format: Format

    def is_ready(self, box: Box, minor_to_major: tuple[int, ...]) -> bool:
        return is_ready(self.view.sliced(box), self.format, minor_to_major)


class _Repeat(NamedTuple):
    axis: int
    length: int
    step: int


class BlockFamily(NamedTuple):
    """Blocks of one shape."""

    first: Box
    repeats: tuple[_Repeat, ...]  # outermost first
    numbers: NDArray[np.int64]  # in the schedule

    def offsets(
        self, strides: Sequence[int], divisors: Sequence[int] | None = None
    ) -> NDArray[np.int64]:
        """Each block's start, divided if asked, times the strides."""
        starts = np.array([self.first.start], np.int64)
        for axis, length, step in self.repeats:
            starts = np.repeat(starts, length, axis=0)
            starts[:, axis] += np.tile(np.arange(length) * step, len(starts) // length)
        if divisors is not None:
            starts //= np.array(divisors, np.int64)
        return starts @ np.array(strides, np.int64)


def scan(
    writer: ScheduleWriter,
    readings: Sequence[Reading],
    minor_to_major: tuple[int, ...],
    *,
    granule: tuple[int, ...] | None = None,
    walls: tuple[int, ...] | None = None,
    block_bytes: int | None = None,
) -> Iterator[tuple[BlockFamily, list[Place]]]:
    """Each family, and where its blocks are once the steps so far have run. Add the consumer's.

    A block is dense in the given order, with spare bits cleared. It is made of whole granules, and
    it lies either within one box of the extents `walls`, or holds whole ones.
    """
    extents = _extents(readings, minor_to_major, granule, block_bytes)
    for family in _families(readings[0].view.dimensions, extents, walls, minor_to_major):
        places = []
        for index, reading in enumerate(readings):
            if reading.is_ready(family.first, minor_to_major):
                starts = reading.view.offset + family.offsets(reading.view.strides)
                places.append(Place.in_buffer(index, starts * reading.format.size))
            else:
                places.append(_fill(writer, family, index, reading, minor_to_major))
        yield family, places


def _extents(
    readings: Sequence[Reading],
    minor_to_major: tuple[int, ...],
    granule: tuple[int, ...] | None,
    block_bytes: int | None,
) -> tuple[int, ...]:
    whole = Box.whole(readings[0].view.dimensions)
    size = max(reading.format.size for reading in readings)
    copied = [reading for reading in readings if not reading.is_ready(whole, minor_to_major)]
    leader = (copied or readings)[-1].view
    if not (block_bytes or copied):
        budget = min(max(whole.size * size // _IN_PLACE_BLOCKS, CACHED_BYTES), _IN_PLACE_BYTES)
        while budget <= _IN_PLACE_BYTES:
            extents = block_grid(leader, minor_to_major, budget // size, granule).extents
            if readings[0].is_ready(Box.whole(extents), minor_to_major):
                return extents
            budget *= 2
    budget = (block_bytes or CACHED_BYTES) // size
    extents = block_grid(leader, minor_to_major, budget, granule).extents
    assert math.prod(extents) * size <= SLOT_BYTES, extents
    return extents


def _families(
    dimensions: tuple[int, ...],
    extents: tuple[int, ...],
    walls: tuple[int, ...] | None,
    minor_to_major: tuple[int, ...],
) -> Iterator[BlockFamily]:
    cuts = map(_cut, range(len(dimensions)), dimensions, extents, walls or dimensions)
    count = 0
    for parts in itertools.product(*cuts):
        first = Box(tuple(part.start for part in parts), tuple(part.size for part in parts))
        repeats = tuple(one for axis in reversed(minor_to_major) for one in parts[axis].repeats)
        members = math.prod(one.length for one in repeats)
        yield BlockFamily(first, repeats, np.arange(count, count + members))
        count += members


class _AxisPart(NamedTuple):
    """Evenly spaced stretches of an axis."""

    start: int
    size: int
    repeats: tuple[_Repeat, ...]


def _cut(axis: int, size: int, extent: int, wall: int) -> list[_AxisPart]:
    def evenly(start: int, length: int, step: int) -> Iterator[_AxisPart]:
        count, rest = divmod(length, step)
        if count:
            yield _AxisPart(start, step, (_Repeat(axis, count, step),) if count > 1 else ())
        if rest:
            yield _AxisPart(start + count * step, rest, ())

    if wall <= extent < size:
        extent -= extent % wall
    rooms = evenly(0, size, wall) if extent < wall < size else [_AxisPart(0, size, ())]
    return [
        part._replace(repeats=room.repeats + part.repeats)
        for room in rooms
        for part in evenly(room.start, room.size, extent)
    ]


def _fill(
    writer: ScheduleWriter,
    family: BlockFamily,
    index: int,
    reading: Reading,
    minor_to_major: tuple[int, ...],
) -> Place:
    slot, view = Place.slot(index), reading.view.sliced(family.first)
    wanted = View.dense(reading.format, view.dimensions, minor_to_major)
    if not unpacks_first(view, wanted):
        _copy_family(writer, family, index, view, wanted, slot)
        return slot
    spare = Place.slot(SLOTS - 1)
    unpacked = View.dense(view.format, view.dimensions, unpacking_order(view))
    _copy_family(writer, family, index, view, unpacked, spare)
    copy_between(writer, family, unpacked, spare, wanted, slot)
    return slot


def copy_between(
    writer: ScheduleWriter,
    family: BlockFamily,
    source: View,
    origin: Place,
    target: View,
    slot: Place,
) -> None:
    """From one dense slot to another."""
    (piece,) = pieces(source, target)
    copy = executable(piece.loops, source.format, target.format, False, Packing(), Traffic.CACHED)
    writer.run_whole(family.numbers, copy.program, origin, slot)


def _copy_family(
    writer: ScheduleWriter, family: BlockFamily, index: int, first: View, block: View, slot: Place
) -> None:
    lengths = tuple(one.length for one in family.repeats)
    steps = tuple(one.step * first.strides[one.axis] for one in family.repeats)
    source = first._replace(dimensions=lengths + first.dimensions, strides=steps + first.strides)
    steps = tuple(block.count * stride for stride in row_major_strides(lengths))
    target = block._replace(dimensions=source.dimensions, strides=steps + block.strides)
    options = source.format, target.format, False, Packing(source.packed_bits), Traffic.FETCHING

    for source_offset, target_offset, loops in pieces(source, target):
        member, start = divmod(target_offset, block.count)
        members, offsets = np.array([member]), np.array([source_offset])
        for length, source_stride, target_stride in loops:
            if length > 1 and target_stride >= block.count:
                turns = np.arange(length)
                members = np.add.outer(members, turns * (target_stride // block.count)).ravel()
                offsets = np.add.outer(offsets, turns * source_stride).ravel()
        copy = executable(tuple(loop for loop in loops if loop.target < block.count), *options)
        origin = Place.in_buffer(index, *copy.source_at(offsets))
        destination = slot.moved_by(start * block.format.size)
        writer.run_whole(family.numbers[members], copy.program, origin, destination)
