"""The one way to consume a view: block by block, within a memory budget, on all threads."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine import threads
from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.copies import Copy
from xlarray.engine.grids import block_grid
from xlarray.engine.routes import route
from xlarray.engine.views import View
from xlarray.kernels.formats import Format
from xlarray.shape.boxes import Box

# Large enough to hide Python's share of each block; those that are copied also stay in cache.
CACHED_BYTES = 2 << 20
_IN_PLACE_BYTES = 16 << 20
_BLOCKS_PER_THREAD = 4
_TOTAL_SCRATCH_BYTES = 64 << 20


class Source(NamedTuple):
    """A view of a buffer, and the format in which its elements are wanted."""

    view: View
    buffer: Buffer
    format: Format
    saturate: bool = False

    def is_ready(self, view: View, minor_to_major: tuple[int, ...]) -> bool:
        """Whether this part of the source can be read where it is."""
        return view.is_dense(minor_to_major) and not route(view.format, self.format, self.saturate)

    def in_place(self, box: Box, minor_to_major: tuple[int, ...]) -> Buffer | None:
        """The box's memory, if that is dense in this order and needs no conversion."""
        view = self.view.sliced(box)
        if not self.is_ready(view, minor_to_major):
            return None
        return self.buffer.part(view.offset * view.format.size, view.count * view.format.size)

    def fill(self, box: Box, minor_to_major: tuple[int, ...], target: Buffer) -> None:
        dense = View.dense(self.format, box.dimensions, minor_to_major)
        Copy(self.view.sliced(box), dense, self.saturate).run(self.buffer, target)


def row_major_order(rank: int) -> tuple[int, ...]:
    return tuple(reversed(range(rank)))


def read_box(source: Source, box: Box) -> Buffer:
    """A box's elements in row-major order, copied only if they must be."""
    order = row_major_order(len(box.start))
    if (found := source.in_place(box, order)) is None:
        source.fill(box, order, found := allocate(box.size * source.format.size))
    return found


def for_each_block(
    sources: Sequence[Source],
    minor_to_major: tuple[int, ...],
    consume: Callable[..., bool | None],
    *,
    block_bytes: int = CACHED_BYTES,
    granule: tuple[int, ...] | None = None,
) -> bool:
    """Call `consume(box, *buffers)` for blocks that cover the sources, from several threads.

    Each buffer holds its source's part densely in the given order, with spare bits cleared, until
    the call returns. If a call returns true the rest are skipped, and the result is true.
    """
    whole = Box.whole(sources[0].view.dimensions)
    ready = [source.in_place(whole, minor_to_major) for source in sources]
    copied = [source for source, buffer in zip(sources, ready, strict=True) if buffer is None]
    leader = (copied or sources)[-1].view
    size = max(source.format.size for source in sources)
    if not copied and 0 < whole.size * size <= block_bytes:
        return bool(consume(whole, *ready))
    count = threads.available(threads.worthwhile(leader.count * size * len([*sources, *copied])))
    if not copied:
        share = leader.count * size // (count * _BLOCKS_PER_THREAD)
        block_bytes = max(block_bytes, min(share, _IN_PLACE_BYTES))
    grid = block_grid(leader, minor_to_major, block_bytes // size, granule)
    blocks, capacity = len(grid), math.prod(grid.extents) * size
    per_thread = threading.local()

    def read(position: int, box: Box) -> Buffer:
        source, scratches = sources[position], vars(per_thread).setdefault("scratches", {})
        if (found := source.in_place(box, minor_to_major)) is not None:
            return found
        if position not in scratches:
            scratches[position] = allocate(capacity)
        block: Buffer = scratches[position].part(0, box.size * source.format.size)
        source.fill(box, minor_to_major, block)
        return block

    def visit(box: Box) -> bool | None:
        return consume(box, *[read(position, box) for position in range(len(sources))])

    if copied:
        count = min(count, _TOTAL_SCRATCH_BYTES // (capacity * len(copied)))
    return threads.for_each(map(grid.box, range(blocks)), visit, max(min(count, blocks), 1))


def run_starts(box: Box, strides: tuple[int, ...], leading: int) -> NDArray[np.int64]:
    """Where a box's runs start in the whole array: one for each index of its `leading` axes."""
    starts = np.array([sum(map(int.__mul__, box.start, strides))], np.int64)
    for size, stride in zip(box.dimensions[:leading], strides, strict=False):
        if size > 1:
            starts = np.add.outer(starts, np.arange(0, size * stride, stride)).ravel()
    return starts
