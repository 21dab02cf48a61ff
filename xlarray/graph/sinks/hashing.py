"""Hash a node's values. docs/specifications/hash.md defines the hash, which must never change."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xlarray.engine.buffers import Buffer
from xlarray.graph.bands import Job, run_jobs
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Placeholder, Structure, planned, structure_of
from xlarray.graph.rewrites import reshaped
from xlarray.kernels.primitives.records import WordTable
from xlarray.kernels.program import Program
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.storage.tiling import row_major_strides

_LEAF_BYTES = 1024
_MASK = 2**64 - 1


def hash_nodes(
    nodes: Sequence[Node], advance: Callable[[Node, Box], object] = lambda *_: None
) -> list[int]:
    """Hash each node. `advance` is told of every band that is done."""
    sums: list[list[int]] = [[] for _ in nodes]

    def visit(node: Node, own: list[int], box: Box, band: Band) -> None:
        own.append(sum_of_leaves(band.fetch(node, box), box.start, node.dimensions))
        advance(node, box)

    pairs = list(zip(nodes, sums, strict=True))
    jobs = []
    for node, own in pairs:
        if node.size:
            granule = leaf_extents(node.dimensions, node.format.size)
            jobs.append(Job([node], functools.partial(visit, node, own), granule))
    run_jobs(jobs)
    return [finish(sum(own), node.element_type, node.dimensions) for node, own in pairs]


def hasher(source: Source) -> Callable[[Buffer], int]:
    """Return a function that hashes any buffer with the same layout as this whole array."""
    add = _plan(structure_of([source])[0], source.dimensions).add
    label = _term(_label(source.element_type, source.dimensions))
    return lambda buffer: label(add([buffer], 0)) & _MASK


def sum_of_leaves(part: Node, start: tuple[int, ...], dimensions: tuple[int, ...]) -> int:
    """Add up the terms of a ready part of an array, which must hold whole leaves.

    The sums of parts add up to the array's, modulo 2**64, however it is divided.
    """
    structure, buffers = structure_of([part])
    position = sum(map(operator.mul, start, _byte_strides(dimensions, part.format.size)))
    return int(_plan(structure, dimensions).add(buffers, position)) & _MASK


def finish(total: int, element_type: PrimitiveType, dimensions: tuple[int, ...]) -> int:
    return _term(_label(element_type, dimensions))(total) & _MASK


def hash_members(label: str, hashes: list[int]) -> int:
    total = sum(_term(value.to_bytes(8, "little"))(index) for index, value in enumerate(hashes))
    return _term(label.encode())(total) & _MASK


@functools.lru_cache(maxsize=256)
def leaf_extents(dimensions: tuple[int, ...], element_size: int) -> tuple[int, ...]:
    """Return the extents of a leaf. It cuts one axis, and spans all later ones and no earlier."""
    if not dimensions:
        return ()
    axis, slab = _cut_axis(dimensions, element_size)
    return (*(1,) * axis, min(_LEAF_BYTES // slab, dimensions[axis]), *dimensions[axis + 1 :])


def _cut_axis(dimensions: tuple[int, ...], element_size: int) -> tuple[int, int]:
    """Return the axis that leaves cut, and the bytes of one slice along it."""
    axis, slab = len(dimensions) - 1, element_size
    while axis > 0 and slab * dimensions[axis] <= _LEAF_BYTES:
        slab *= dimensions[axis]
        axis -= 1
    return axis, slab


def _byte_strides(dimensions: tuple[int, ...], size: int) -> list[int]:
    return [stride * size for stride in row_major_strides(dimensions)]


def _leaves(box: tuple[int, ...], dimensions: tuple[int, ...], size: int) -> Program:
    """Make the program for a dense box of an array, wherever in the array it starts."""
    from xlarray.kernels.scanning.hash import Leaves, leaf_hasher

    (axis, _), leaf = _cut_axis(dimensions, size), leaf_extents(dimensions, size)
    own_strides = _byte_strides(box, size)
    loops = [*zip(box, own_strides, _byte_strides(dimensions, size), strict=True)][:axis]
    in_a_row = -(-box[axis] // leaf[axis])
    return Leaves(
        worker=leaf_hasher().address,
        blocks=math.prod(box[:axis]) * in_a_row,
        rows=WordTable(itertools.chain(*reversed(loops))),
        row_bytes=box[axis] * own_strides[axis],
        leaf_bytes=leaf[axis] * own_strides[axis],
        leaves_in_row=in_a_row,
    )


class _Hashing(NamedTuple):
    add: Callable[[Sequence[Buffer], int], int]  # takes the part's buffers and its position
    byte_size: int = 0


@planned
def _plan(structure: Structure, dimensions: tuple[int, ...]) -> _Hashing:
    from xlarray.engine.execution.driving import drive, most_threads

    (node,) = structure.nodes()
    if not node.size:
        return _Hashing(lambda buffers, position: 0)
    if not dimensions:
        node, dimensions = reshaped(node, (1,)), (1,)
    if not (isinstance(node, Source) and node.view.is_block()):
        return _plan_blocks(node, dimensions)
    program = _leaves(node.dimensions, dimensions, node.format.size)
    most = most_threads(program.blocks, node.size * node.format.size)
    return _Hashing(lambda own, position: drive(program, own[0].address, position, most, own))


def _plan_blocks(node: Node, dimensions: tuple[int, ...]) -> _Hashing:
    from xlarray.engine.execution.schedules import Place
    from xlarray.graph.lowering.blocks import Blocks
    from xlarray.graph.lowering.steps import Lowering, Region, lower

    size = node.format.size

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        program, block = _leaves(blocks.dimensions, dimensions, size), lowering.dense(node, blocks)
        positions = Place.extra(0, blocks.offsets(_byte_strides(dimensions, size)))
        lowering.run_whole(blocks.numbers, program, block.place, positions)

    # The terms may come in any order, so the blocks follow the source.
    order = node.access.minor_to_major
    region = Region([node], emit, leaf_extents(dimensions, size), block_order=order)
    schedule = lower([region], 3 * node.size * size)
    # The whole array is a further buffer, as if it lay at address 0.
    return _Hashing(
        lambda buffers, position: schedule.run(buffers, [Buffer(None, position, 0)]),
        schedule.byte_size,
    )


def _term(data: bytes) -> Callable[[int], int]:
    """Return the term of one leaf of up to 1024 bytes, as a function of its seed."""
    assert 0 < len(data) <= _LEAF_BYTES
    leaf = array("B", data)
    return functools.partial(_leaf_adder(len(data)), [Buffer(leaf, *leaf.buffer_info())])


@functools.cache
def _leaf_adder(size: int) -> Callable[[Sequence[Buffer], int], int]:
    leaf = Source.dense(PrimitiveType.U8, (size,), Placeholder(0))
    return _plan(structure_of([leaf])[0], (size,)).add  # type: ignore[no-any-return]


def _label(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> bytes:
    return f"{element_type}[{','.join(map(str, dimensions))}]".encode()
