"""Where two divisions of an array meet: the arithmetic of reshard, split and merge.

Comparing every box with every other would take devices squared. So one side becomes a tree with one
level per axis, whose branches are the distinct intervals on that axis. All boxes of the other side
descend it together, into the branches that a binary search finds. For grids, the work follows the
overlaps, which may be millions and so are rows of arrays.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.shape.boxes import Box
from xlarray.shape.storage.tiling import row_major_strides

Indices: TypeAlias = NDArray[np.int64]


class Piece(NamedTuple):
    """A piece is a box of the whole array, with its start in the shard that holds it."""

    box: Box
    offset: tuple[int, ...]

    def locate(self, part: Box) -> Box:
        """Translate a part of this piece from the whole array's coordinates to the shard's."""
        within = map(operator.sub, part.start, self.box.start)
        return Box(tuple(map(operator.add, within, self.offset)), part.dimensions)


class Boxes(NamedTuple):
    """Many boxes are held together, with a row for each."""

    start: Indices
    dimensions: Indices

    @classmethod
    def of(cls, boxes: Sequence[Box], rank: int) -> Boxes:
        numbers = np.array(boxes, np.int64).reshape(len(boxes), 2, rank)
        return cls(numbers[:, 0], numbers[:, 1])

    @property
    def sizes(self) -> Indices:
        return np.asarray(self.dimensions.prod(axis=1))

    def meeting(self, box: Box) -> list[int]:
        """List the rows whose boxes overlap `box`."""
        meets = (self.start < box.limit) & (self.start + self.dimensions > box.start)
        return np.flatnonzero(meets.all(axis=1)).tolist()

    def listed(self) -> list[Box]:
        return list(map(Box, *(map(tuple, rows.tolist()) for rows in self)))


class Overlaps(NamedTuple):
    """Row k says that `first[k]` of one side and `second[k]` of the other share `common`'s box."""

    first: Indices
    second: Indices  # ascending
    common: Boxes

    def listed(self) -> Iterator[tuple[int, int, Box]]:
        return zip(self.first.tolist(), self.second.tolist(), self.common.listed(), strict=True)


def overlaps(first: Boxes, second: Boxes) -> Overlaps:
    leaves, seekers = (np.flatnonzero(side.dimensions.all(axis=1)) for side in (first, second))
    starts, limits = first.start, first.start + first.dimensions
    low, high = second.start, second.start + second.dimensions
    rank = starts.shape[1]
    if keys := [ends[leaves, axis] for axis in range(rank) for ends in (starts, limits)]:
        leaves = leaves[np.lexsort(keys[::-1])]

    # The node that each leaf is under, and that each seeker has reached. Seekers multiply.
    nodes, reached = np.zeros_like(leaves), np.zeros_like(seekers)
    for axis in range(rank):
        level = np.stack([nodes, starts[leaves, axis], limits[leaves, axis]])
        is_new = np.diff(level, prepend=-1).any(axis=0)
        nodes = np.cumsum(is_new) - 1
        which, reached = _descend(
            level[:, is_new], reached, low[seekers, axis], high[seekers, axis]
        )
        seekers = seekers[which]
    which, found = expand(*(np.searchsorted(nodes, reached, side) for side in ("left", "right")))
    ours, theirs = leaves[found], seekers[which]
    start = np.maximum(starts[ours], low[theirs])
    return Overlaps(ours, theirs, Boxes(start, np.minimum(limits[ours], high[theirs]) - start))


def run_starts(box: Box, dimensions: tuple[int, ...]) -> Indices:
    """Return the offsets in a row-major array at which a box's contiguous runs start."""
    strides = row_major_strides(dimensions)
    starts = np.array([sum(map(operator.mul, box.start, strides))], np.int64)
    for size, stride in zip(box.dimensions[: box.last_cut(dimensions)], strides, strict=False):
        if size > 1:
            starts = np.add.outer(starts, np.arange(0, size * stride, stride)).ravel()
    return starts


def expand(begins: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """Concatenate ranges. Return the index of each number's range, and the numbers."""
    lengths = np.maximum(ends - begins, 0)
    which = np.repeat(np.arange(len(lengths)), lengths)
    firsts = np.cumsum(lengths) - lengths  # where each range starts in the result
    return which, np.arange(len(which)) + (begins - firsts)[which]


def _descend(
    branches: Indices, nodes: Indices, low: Indices, high: Indices
) -> tuple[Indices, Indices]:
    """Pair each interval with the branches of its node that it overlaps. Branches are sorted."""
    parents, starts, limits = branches
    # A node and the rank of a coordinate make one number, so one search serves all nodes.
    edges = np.sort(np.concatenate([starts, limits]))
    width = len(edges) + 1
    start_keys = parents * width + np.searchsorted(edges, starts)
    reach_keys = np.maximum.accumulate(parents * width + np.searchsorted(edges, limits))
    begins = np.searchsorted(reach_keys, nodes * width + np.searchsorted(edges, low, "right"))
    ends = np.searchsorted(start_keys, nodes * width + np.searchsorted(edges, high))
    which, found = expand(begins, ends)
    meets = limits[found] > low[which]  # a short branch may lie within a long one
    return which[meets], found[meets]


def cover(box: Box, candidates: Iterable[Box]) -> tuple[list[tuple[int, Box]], list[Box]]:
    """Cut a box into disjoint parts, each from the first candidate that has it.

    Return each part with its candidate's number, and the parts that no candidate has.
    """
    parts: list[tuple[int, Box]] = []
    missing = [box] if box.size else []
    for index, candidate in enumerate(candidates):
        remaining = []
        for gap in missing:
            if (common := gap.intersection(candidate)) is None:
                remaining.append(gap)
            else:
                parts.append((index, common))
                remaining += gap.without(common)
        if not (missing := remaining):
            break
    return parts, missing
