"""The hash of a view's values. docs/specifications/hash.md defines it, for good."""

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Callable

from xlarray.engine.blocks import is_ready, row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.engine.views import View
from xlarray.kernels.formats import BYTE
from xlarray.kernels.primitives.records import WordTable
from xlarray.kernels.program import Program
from xlarray.shape.storage.tiling import row_major_strides

_LEAF_BYTES = 1024
_MASK = 2**64 - 1


@functools.lru_cache(maxsize=256)
def leaf_extents(dimensions: tuple[int, ...], element_size: int) -> tuple[int, tuple[int, ...]]:
    """The axis that leaves cut, and their extents. They span all later axes and no earlier one."""
    axis, slab = len(dimensions) - 1, element_size
    while axis > 0 and slab * dimensions[axis] <= _LEAF_BYTES:
        slab *= dimensions[axis]
        axis -= 1
    length = min(_LEAF_BYTES // slab, dimensions[axis])
    return axis, (*(1,) * axis, length, *dimensions[axis + 1 :])


def _byte_strides(dimensions: tuple[int, ...], size: int) -> list[int]:
    return [stride * size for stride in row_major_strides(dimensions)]


def _leaves(box: tuple[int, ...], dimensions: tuple[int, ...], size: int) -> Program:
    """The program for a dense box of an array, wherever in the array it starts."""
    from xlarray.kernels.scanning.hash import Leaves, leaf_hasher

    axis, leaf = leaf_extents(dimensions, size)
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


@functools.lru_cache(maxsize=64)
def _adder(view: View, dimensions: tuple[int, ...]) -> Callable[[Buffer, int], int]:
    """What adds up the terms of a part of an array, given its buffer and its position."""
    from xlarray.engine.execution.driving import drive, most_threads

    if 0 in view.dimensions:
        return lambda buffer, position: 0
    if not dimensions:
        view, dimensions = view.broadcast((1,), ()), (1,)
    size, order = view.format.size, row_major_order(len(dimensions))
    if not is_ready(view, view.format, order):
        return _scanning_adder(view, dimensions)
    program, offset = _leaves(view.dimensions, dimensions, size), view.offset * size
    most = most_threads(program.blocks, view.count * size)
    return lambda buffer, position: drive(program, buffer.address + offset, position, most, buffer)


def _scanning_adder(view: View, dimensions: tuple[int, ...]) -> Callable[[Buffer, int], int]:
    from xlarray.engine.execution.schedules import Place, ScheduleWriter
    from xlarray.engine.scans import Reading, scan

    size, order, writer = view.format.size, row_major_order(len(dimensions)), ScheduleWriter()
    leaf = leaf_extents(dimensions, size)[1]
    for family, (block,) in scan(writer, [Reading(view, view.format)], order, granule=leaf):
        program = _leaves(family.first.dimensions, dimensions, size)
        positions = Place.in_buffer(1, family.offsets(_byte_strides(dimensions, size)))
        writer.run_whole(family.numbers, program, block, positions)
    schedule = writer.finish(3 * view.count * size)
    # The whole array is the second buffer, as if it lay at address 0.
    return lambda buffer, position: schedule.run([buffer, Buffer(None, position, 0)])


def sum_of_leaves(
    view: View, buffer: Buffer, start: tuple[int, ...], dimensions: tuple[int, ...]
) -> int:
    """The terms of the part of an array at `start`, which must hold whole leaves.

    The sums of parts add up to the array's, modulo 2**64, however it is divided.
    """
    position = sum(map(operator.mul, start, _byte_strides(dimensions, view.format.size)))
    return _adder(view, dimensions)(buffer, position) & _MASK


def _term(data: bytes) -> Callable[[int], int]:
    """The term of one leaf of up to 1024 bytes, as a function of its seed."""
    assert 0 < len(data) <= _LEAF_BYTES
    leaf, sizes = array("B", data), (len(data),)
    return functools.partial(
        _adder(View(BYTE, sizes, (1,)), sizes), Buffer(leaf, *leaf.buffer_info())
    )


def _label(type_name: str, dimensions: tuple[int, ...]) -> bytes:
    return f"{type_name}[{','.join(map(str, dimensions))}]".encode()


def hash_members(label: str, hashes: list[int]) -> int:
    total = sum(_term(value.to_bytes(8, "little"))(index) for index, value in enumerate(hashes))
    return _term(label.encode())(total) & _MASK


def hasher(view: View, type_name: str) -> Callable[[Buffer], int]:
    add, label = _adder(view, view.dimensions), _term(_label(type_name, view.dimensions))
    return lambda buffer: label(add(buffer, 0)) & _MASK


def finish(total: int, type_name: str, dimensions: tuple[int, ...]) -> int:
    return _term(_label(type_name, dimensions))(total) & _MASK
