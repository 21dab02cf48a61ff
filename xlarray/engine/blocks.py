"""Reading a box of a view as a dense block."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.copies import Copy
from xlarray.engine.planning.routes import route
from xlarray.engine.views import View
from xlarray.kernels.formats import Format
from xlarray.shape.boxes import Box


def is_ready(
    view: View, wanted: Format, minor_to_major: tuple[int, ...], saturate: bool = False
) -> bool:
    """Whether a view is a block already: dense in this order, and in need of no conversion."""
    return view.is_dense(minor_to_major) and not route(view.format, wanted, saturate)


class Source(NamedTuple):
    """A view of a buffer, and the format in which its elements are wanted."""

    view: View
    buffer: Buffer
    format: Format
    saturate: bool = False

    def in_place(self, box: Box, minor_to_major: tuple[int, ...]) -> Buffer | None:
        """The box's memory, if that is dense in this order and needs no conversion."""
        view = self.view.sliced(box)
        if not is_ready(view, self.format, minor_to_major, self.saturate):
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


def run_starts(box: Box, strides: tuple[int, ...], leading: int) -> NDArray[np.int64]:
    """Where a box's runs start in the whole array: one for each index of its `leading` axes."""
    starts = np.array([sum(map(int.__mul__, box.start, strides))], np.int64)
    for size, stride in zip(box.dimensions[:leading], strides, strict=False):
        if size > 1:
            starts = np.add.outer(starts, np.arange(0, size * stride, stride)).ravel()
    return starts
