"""The hash of a view's values. docs/hash.md defines it, and it can never change."""

import functools
import itertools
import math
import operator
from array import array

from xlarray.engine.blocks import Source, for_each_block, row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.engine.views import View
from xlarray.kernels.program import Program
from xlarray.shape.boxes import Box
from xlarray.shape.tiling import row_major_strides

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


class _Leaves:
    """The leaves of a dense box of an array, wherever in the array it starts."""

    def __init__(self, box: tuple[int, ...], dimensions: tuple[int, ...], size: int) -> None:
        from xlarray.engine.executor import drive, most_threads
        from xlarray.kernels.hash import leaf_hasher

        axis, leaf = leaf_extents(dimensions, size)
        own_strides = [stride * size for stride in row_major_strides(box)]
        self._strides = [stride * size for stride in row_major_strides(dimensions)]
        loops = [*zip(box, own_strides, self._strides, strict=True)][:axis]
        self._loops = array("q", itertools.chain(*reversed(loops)))
        in_a_row = -(-box[axis] // leaf[axis])
        program = Program(
            worker=leaf_hasher().address,
            blocks=math.prod(box[:axis]) * in_a_row,
            outer_loops=self._loops.buffer_info()[0],
            units=box[axis] * own_strides[axis],
            unit_share=leaf[axis] * own_strides[axis],
            unit_blocks=in_a_row,
        )
        self._drive, self._program = drive, array("q", program)
        self._most_threads = most_threads(program.blocks, math.prod(box) * size)

    def sum(self, start: tuple[int, ...], buffer: Buffer) -> int:
        tally = array("Q", (0, sum(map(operator.mul, start, self._strides))))
        addresses = self._program.buffer_info()[0], buffer.address, tally.buffer_info()[0]
        self._drive(*addresses, self._most_threads, (self, buffer, tally))
        return tally[0]


_leaves = functools.lru_cache(maxsize=256)(_Leaves)


def sum_of_leaves(
    view: View, buffer: Buffer, start: tuple[int, ...], dimensions: tuple[int, ...]
) -> int:
    """The terms of the part of an array at `start`, which must hold whole leaves.

    The sums of parts add up to the array's, modulo 2**64, however it is divided.
    """
    if 0 in view.dimensions:
        return 0
    if not dimensions:
        view, start, dimensions = view.broadcast((1,), ()), (0,), (1,)
    source, size = Source(view, buffer, view.format), view.format.size
    order, sums = row_major_order(len(dimensions)), []
    if (whole := source.in_place(Box.whole(view.dimensions), order)) is not None:
        return _leaves(view.dimensions, dimensions, size).sum(start, whole)

    def consume(box: Box, block: Buffer) -> None:
        sums.append(_leaves(box.dimensions, dimensions, size).sum(box.moved_by(start).start, block))

    for_each_block([source], order, consume, granule=leaf_extents(dimensions, size)[1])
    return sum(sums) & _MASK


def term(data: bytes, seed: int) -> int:
    """The term of one leaf of up to 1024 bytes."""
    assert 0 < len(data) <= _LEAF_BYTES
    leaf, sizes = array("B", data), (len(data),)
    return _leaves(sizes, sizes, 1).sum((seed,), Buffer(leaf, *leaf.buffer_info()))


def hash_members(label: str, hashes: list[int]) -> int:
    total = sum(term(value.to_bytes(8, "little"), index) for index, value in enumerate(hashes))
    return term(label.encode(), total & _MASK)


def hash_view(view: View, buffer: Buffer, type_name: str) -> int:
    total = sum_of_leaves(view, buffer, (0,) * len(view.dimensions), view.dimensions)
    return finish(total, type_name, view.dimensions)


def finish(total: int, type_name: str, dimensions: tuple[int, ...]) -> int:
    return term(f"{type_name}[{','.join(map(str, dimensions))}]".encode(), total & _MASK)
