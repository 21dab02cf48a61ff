"""Find the elements whose bits differ between two nodes. Importing this module loads LLVM."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xlarray.engine.buffers import Buffer, allocate_block
from xlarray.engine.execution.driving import drive, most_threads
from xlarray.engine.execution.schedules import Place, Schedule
from xlarray.graph.bands import Job, run_jobs
from xlarray.graph.fetching import Band
from xlarray.graph.lowering.blocks import Blocks
from xlarray.graph.lowering.steps import Lowering, Region, lower
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Structure, planned, structure_of
from xlarray.graph.rewrites import concatenated, empty, taken
from xlarray.graph.storing import held
from xlarray.kernels.primitives.records import WORD
from xlarray.kernels.scanning import changes as kernels
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.sharding.overlaps import Indices, run_starts
from xlarray.shape.storage.tiling import row_major_strides

_BLOCK_BYTES = 256 << 10


def changes(old: Node, new: Node) -> tuple[Node, Node]:
    """Return the row-major positions that differ, in ascending order, and the new values there."""
    found: list[tuple[Box, Source, Source]] = []

    def visit(box: Box, band: Band) -> None:
        parts = band.fetch(old, box), band.fetch(new, box)
        found.append((box, *_changes_in(box, *parts, new.dimensions)))

    run_jobs([Job([old, new], visit)])
    if not found:
        return empty(PrimitiveType.S64, (0,)), empty(new.element_type, (0,))
    _, *columns = zip(*sorted(found, key=lambda own: own[0]), strict=True)
    positions, values = (concatenated(parts, 0) for parts in columns)
    if all(box.is_stretch_of(new.dimensions) for box, _, _ in found):
        return positions, values
    order = np.argsort(held(positions).numbers, kind="stable")
    return taken(held(positions), 0, order), taken(held(values), 0, order)


def _changes_in(
    box: Box, old: Node, new: Node, dimensions: tuple[int, ...]
) -> tuple[Source, Source]:
    structure, buffers = structure_of([old, new])
    plan, size = _plan(structure, dimensions), new.format.size
    # The pile has room for every element, but only the pages that are written take memory.
    pile = allocate_block(kernels.PILE_HEADER + box.size * (kernels.PLACE_BYTES + size))
    np.asarray(pile)[:WORD] = 0
    notes = np.empty((len(plan.order), 2), np.int64)
    plan.schedule.run(buffers, [Buffer.borrow(notes), pile])

    offsets, counts = notes[plan.order].T
    first = sum(map(int.__mul__, box.start, row_major_strides(dimensions)))
    runs = np.stack([offsets, counts, plan.starts + first, np.cumsum(counts) - counts], axis=1)
    count = int(counts.sum())
    positions, values = (
        Source.dense(kind, (count,)) for kind in (PrimitiveType.S64, new.element_type)
    )
    program = kernels.Collecting(
        worker=kernels.change_collector(size).address,
        blocks=len(runs),
        runs=runs.ctypes.data,
        values=values.buffer.address,
    )
    most = most_threads(len(runs), 2 * count * (WORD + size))
    drive(program, pile.address, positions.buffer.address, most, (pile, runs, positions, values))
    return positions, values


class _Finding(NamedTuple):
    schedule: Schedule
    order: Indices  # sorts the runs' notes by position
    starts: Indices  # where each run starts, in that order, from the band's first element

    @property
    def byte_size(self) -> int:
        return self.schedule.byte_size + 2 * self.order.nbytes


@planned
def _plan(structure: Structure, dimensions: tuple[int, ...]) -> _Finding:
    nodes, strides = structure.nodes(), row_major_strides(dimensions)
    size, listed = nodes[0].format.size, dict[Lowering, list[Indices]]()

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        known = listed.setdefault(lowering, [])  # smaller blocks may be tried after these
        axis = Box.whole(blocks.dimensions).last_cut(dimensions)
        within = run_starts(Box.whole(blocks.dimensions), dimensions)
        runs = kernels.Runs(count=len(within), length=math.prod(blocks.dimensions[axis:]))
        firsts = sum(map(len, known)) + np.arange(len(blocks.numbers)) * runs.count
        known.append(np.add.outer(blocks.offsets(strides), within).ravel())
        places = [lowering.dense(node, blocks).place for node in nodes]
        room = lowering.room(kernels.room_bytes(runs.length, size))
        results = Place.extra(0, 2 * WORD * firsts), Place.extra(1), room
        lowering.call(blocks.numbers, kernels.change_finder(size).address, runs, *places, *results)

    schedule = lower([Region(nodes, emit, block_bytes=_BLOCK_BYTES)], 2 * nodes[0].size * size)
    _, last_attempt = listed.popitem()
    starts = np.concatenate(last_attempt)
    order = np.argsort(starts)
    return _Finding(schedule, order, starts[order])
