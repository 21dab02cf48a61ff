"""Compare the values of ready nodes bit for bit: with each other, a pattern or a progression."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from xlarray.engine.buffers import Buffer
from xlarray.graph.bands import Job, is_one_band, run_jobs
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Structure, planned, structure_of
from xlarray.graph.rewrites import transposed
from xlarray.kernels.formats import INT64
from xlarray.kernels.program import LINE
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

if TYPE_CHECKING:
    from xlarray.engine.execution.schedules import Schedule
    from xlarray.graph.lowering.blocks import Blocks
    from xlarray.graph.lowering.steps import Lowering

_SMALL_BYTES = 256 << 10  # comparing this much is not worth a schedule
_PROGRESSION_ELEMENTS = 32 << 10  # generated at a time


def same_bytes(first: Buffer, second: Buffer) -> bool:
    """Compare two buffers of the same size."""
    from xlarray.kernels.scanning.compare import comparer

    return not comparer().call(first.address, second.address, first.size)


def equal(first: Node, second: Node) -> bool:
    """Compare any two nodes of one shape, and stop at the first block that differs."""
    if not first.size:
        return True
    if isinstance(first, Source) and isinstance(second, Source):
        order, size = first.view.minor_to_major, first.size * first.format.size
        if first.view.is_block(order):
            if size <= _SMALL_BYTES and second.view.is_block(order):
                return same_bytes(first.memory, second.memory)
        elif first.view == second.view and first.buffer.size == second.buffer.size <= 2 * size:
            # Equal storage means equal values, and is far quicker to read than tiles or bits.
            sizes = (first.buffer.size,)
            first_bytes = Source.dense(PrimitiveType.U8, sizes, first.buffer)
            second_bytes = Source.dense(PrimitiveType.U8, sizes, second.buffer)
            if equal(first_bytes, second_bytes):
                return True
    if is_one_band(first) and is_one_band(second):
        structure, buffers = structure_of([first, second])
        return not _differing(structure).run(buffers)
    unequal = list[Box]()

    def visit(box: Box, band: Band) -> None:
        if not unequal and not equal(band.fetch(first, box), band.fetch(second, box)):
            unequal.append(box)

    run_jobs([Job([first, second], visit)])
    return not unequal


def _in_stored_order(structure: Structure) -> list[Node]:
    nodes = structure.nodes()
    return [transposed(node, nodes[0].access.minor_to_major[::-1]) for node in nodes]


@planned
def _differing(structure: Structure) -> Schedule:
    from xlarray.graph.lowering.steps import Region, lower
    from xlarray.kernels.scanning.compare import comparer

    nodes = _in_stored_order(structure)
    size = nodes[0].format.size

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        places = [lowering.dense(node, blocks).place for node in nodes]
        lowering.call(blocks.numbers, comparer().address, *places, blocks.size * size)

    return lower([Region(nodes, emit)], 2 * nodes[0].size * size, stops_early=True)


def all_match(node: Node, element: bytes, mask: bytes | None = None) -> bool:
    """Return whether every element has these bits. With a mask, only the masked bits count."""
    lines = b"".join(pattern * (LINE // len(pattern)) for pattern in (element, mask or b"\xff"))
    patterns = np.frombuffer(lines, np.uint8)
    structure, buffers = structure_of([node])
    return not (node.size and _mismatching(structure).run(buffers, [Buffer.borrow(patterns)]))


@planned
def _mismatching(structure: Structure) -> Schedule:
    from xlarray.engine.execution.schedules import SCRATCH, Place
    from xlarray.graph.lowering.steps import Region, lower
    from xlarray.kernels.scanning.compare import matcher

    (node,) = _in_stored_order(structure)
    size, patterns = node.format.size, (Place.extra(0), Place.extra(0, LINE))

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        block = lowering.dense(node, blocks).place
        lowering.call(
            blocks.numbers, matcher().address, block, blocks.size * size, *patterns, SCRATCH
        )

    return lower([Region([node], emit)], node.size * size, stops_early=True)


def is_progression(node: Node, step: int) -> bool:
    """Return whether element i of a vector is the 64-bit integer i * step, converted."""
    structure, buffers = structure_of([node])
    wrapped_step = (step + 2**63) % 2**64 - 2**63  # as an int64
    return not (node.size and _straying(structure, wrapped_step).run(buffers))


@planned
def _straying(structure: Structure, step: int) -> Schedule:
    from xlarray.graph.lowering.steps import Region, lower
    from xlarray.kernels.scanning.compare import comparer, progression

    (node,) = structure.nodes()
    size = node.format.size

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        numbers, expected = lowering.slot(blocks, INT64), lowering.slot(blocks, node.format)
        firsts = blocks.offsets([step])
        lowering.call(
            blocks.numbers, progression().address, numbers.place, blocks.size, firsts, step
        )
        lowering.copy(blocks, numbers, expected)
        places = lowering.dense(node, blocks).place, expected.place
        lowering.call(blocks.numbers, comparer().address, *places, blocks.size * size)

    region = Region([node], emit, block_bytes=_PROGRESSION_ELEMENTS * size)
    return lower([region], node.size * (size + INT64.size), stops_early=True)
