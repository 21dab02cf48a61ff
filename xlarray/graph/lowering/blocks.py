"""A *family* is the blocks of a node that have the same dimensions.

`Located` says where they lie.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xlarray.engine.execution.schedules import Place
from xlarray.engine.views import View
from xlarray.graph.maps import IndexMap
from xlarray.kernels.schedule import SCRATCH
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Indices
from xlarray.shape.storage.tiling import dense_strides

IN_SCRATCH = -1
Rows = Indices | slice  # some blocks of a family


class Blocks(NamedTuple):
    """The blocks of a family are boxes of one node that have the same dimensions."""

    numbers: Indices  # for each, the block of the schedule that it belongs to
    starts: Indices  # one row of coordinates for each block
    dimensions: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    def only(self, rows: Rows) -> Blocks:
        if isinstance(rows, slice):
            return self
        return Blocks(self.numbers[rows], self.starts[rows], self.dimensions)

    def divided(self, units: tuple[int, ...]) -> Blocks:
        """Return these blocks in a node whose elements each stand for a box of `units`."""
        sizes = tuple(map(int.__floordiv__, self.dimensions, units))
        return Blocks(self.numbers, self.starts // np.array(units, np.int64), sizes)

    def offsets(self, strides: tuple[int, ...] | list[int]) -> Indices:
        return self.starts @ np.array(strides, np.int64)


class Located(NamedTuple):
    """The blocks of a family share one view, and each has its own offset in elements.

    For a gather, each term has a table of indices and the stride that they are multiplied by.
    """

    view: View
    buffer: int  # its number, or `IN_SCRATCH`
    offsets: Indices
    terms: tuple[tuple[Located, int], ...] = ()

    @property
    def place(self) -> Place:
        """Return the address of each block's first element, in bits if it is packed."""
        bits, size = self.view.packed_bits, self.view.format.size
        offsets = (self.offsets + self.view.offset) * (bits or size)
        if self.buffer == IN_SCRATCH:
            return Place(SCRATCH, offsets)
        return Place.in_buffer(self.buffer, offsets, bits > 0)

    def is_dense(self, first: int = 0) -> bool:
        """Return whether a block's elements follow one another, along its axes from `first` on."""
        trailing = tuple(reversed(range(first, len(self.view.dimensions))))
        return self.view.is_dense(trailing) and first >= self.listed_axes

    @property
    def listed_axes(self) -> int:
        """Count the leading axes, up to the last one along which a table of indices varies."""
        return max((_moving_axes(table.view) for table, _ in self.terms), default=0)

    def only(self, rows: Rows) -> Located:
        terms = tuple((table.only(rows), stride) for table, stride in self.terms)
        return Located(self.view, self.buffer, self.offsets[rows], terms)

    def viewed(self, mapping: IndexMap) -> Located:
        terms = tuple((table.viewed(mapping), stride) for table, stride in self.terms)
        return Located(mapping.applied_to(self.view), self.buffer, self.offsets, terms)

    def sliced(self, box: Box) -> Located:
        return self.viewed(IndexMap.slicing(box))


def _moving_axes(view: View) -> int:
    pairs = enumerate(zip(view.dimensions, view.strides, strict=True))
    return max((axis + 1 for axis, (size, stride) in pairs if size > 1 and stride), default=0)


def alike(keys: Indices) -> Iterator[tuple[Rows, list[int]]]:
    """Group the equal rows of a matrix. Yield each group's positions, and its row."""
    if not len(keys):
        return
    if (keys == keys[0]).all():
        yield slice(None), keys[0].tolist()
        return
    order = np.lexsort(keys.T)
    changes = np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1))
    for rows in np.split(order, changes + 1):
        yield rows, keys[rows[0]].tolist()


def families(
    dimensions: tuple[int, ...],
    extents: tuple[int, ...],
    first: int,
    minor_to_major: tuple[int, ...],
) -> Iterator[Blocks]:
    """Cut an array into blocks: whole ones, and those at each ragged edge.

    They are numbered in the given order of axes, from `first` on.
    """
    counts = tuple(-(-size // extent) for size, extent in zip(dimensions, extents, strict=True))
    cuts = []  # for each axis, up to two rows of blocks: their first, their count and their extent
    for size, extent in zip(dimensions, extents, strict=True):
        whole, rest = divmod(size, extent)
        rows = (0, whole, extent), (whole, 1, rest)
        cuts.append([(start, count, length) for start, count, length in rows if count and length])
    for parts in itertools.product(*cuts):
        sizes = tuple(extent for _, _, extent in parts)
        places = np.array([[start for start, _, _ in parts]], np.int64)
        for axis, (_, count, _) in enumerate(parts):
            if count > 1:
                places = np.repeat(places, count, axis=0)
                places[:, axis] += np.tile(np.arange(count), len(places) // count)
        numbers = first + places @ np.array(dense_strides(counts, minor_to_major), np.int64)
        yield Blocks(numbers, places * np.array(extents, np.int64), sizes)
