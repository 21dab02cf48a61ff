"""Boxes: rectangular parts of an array."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    dimensions: tuple[int, ...]

    @classmethod
    def whole(cls, dimensions: tuple[int, ...]) -> Box:
        return cls((0,) * len(dimensions), dimensions)

    @classmethod
    def between(cls, start: tuple[int, ...], limit: tuple[int, ...]) -> Box:
        return cls(start, tuple(map(operator.sub, limit, start)))

    @classmethod
    def around(cls, boxes: Iterable[Box]) -> Box:
        """Give the least box that holds one or more others."""
        starts, limits = zip(*((box.start, box.limit) for box in boxes), strict=True)
        start, limit = map(min, zip(*starts, strict=True)), map(max, zip(*limits, strict=True))
        return cls.between(tuple(start), tuple(limit))

    @property
    def limit(self) -> tuple[int, ...]:
        return tuple(map(operator.add, self.start, self.dimensions))

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.limit))

    def relative_to(self, outer: Box) -> Box:
        return Box(tuple(map(operator.sub, self.start, outer.start)), self.dimensions)

    def moved_by(self, offset: tuple[int, ...]) -> Box:
        return Box(tuple(map(operator.add, self.start, offset)), self.dimensions)

    def with_axes(self, first: int, count: int, other: Box) -> Box:
        """Replace some neighbouring axes by those of another box."""
        pairs = zip(self, other, strict=True)
        return Box(*((*own[:first], *new, *own[first + count :]) for own, new in pairs))

    def last_cut(self, dimensions: tuple[int, ...]) -> int:
        """Return the last axis along which the box is smaller than the array, or 0.

        From that axis on, the box is contiguous in a row-major array of these dimensions.
        """
        pairs = enumerate(zip(self.dimensions, dimensions, strict=True))
        return max((axis for axis, (size, whole) in pairs if size < whole), default=0)

    def is_stretch_of(self, dimensions: tuple[int, ...]) -> bool:
        return math.prod(self.dimensions[: self.last_cut(dimensions)]) == 1

    def halves(self, axis: int) -> tuple[Box, Box]:
        start, size = self.start[axis], self.dimensions[axis]
        low, high = Box((start,), (size // 2,)), Box((start + size // 2,), (size - size // 2,))
        return self.with_axes(axis, 1, low), self.with_axes(axis, 1, high)

    def covering(self, block: tuple[int, ...]) -> Box:
        """Give the blocks of these extents that it touches, as a box of their grid."""
        start = tuple(map(operator.floordiv, self.start, block))
        limit = tuple(-(-high // extent) for high, extent in zip(self.limit, block, strict=True))
        return Box.between(start, limit)

    def intersection(self, other: Box) -> Box | None:
        start, limit = map(max, self.start, other.start), map(min, self.limit, other.limit)
        common = Box.between(tuple(start), tuple(limit))
        return common if all(size > 0 for size in common.dimensions) else None

    def without(self, inner: Box) -> list[Box]:
        """Return disjoint boxes that cover this one, less a box inside it."""
        rest, low, high = [], inner.start, inner.limit
        for axis in range(len(low)):
            start, limit = self.start[axis:], self.limit[axis:]
            before = Box.between(low[:axis] + start, (*high[:axis], low[axis], *limit[1:]))
            after = Box.between((*low[:axis], high[axis], *start[1:]), high[:axis] + limit)
            rest += [box for box in (before, after) if box.size]
        return rest

    def __str__(self) -> str:
        return f"[{', '.join(f'{part.start}:{part.stop}' for part in self.slices)}]"


def flat_range(dimensions: tuple[int, ...], start: int, limit: int) -> Iterator[Box]:
    """Give the few boxes that hold a range of an array's elements in row-major order, in turn."""
    strides = [math.prod(dimensions[axis + 1 :]) for axis in range(len(dimensions))]
    while start < limit:
        corner = tuple(start // step % size for step, size in zip(strides, dimensions, strict=True))
        # Take the slowest axis of which a whole step begins here and fits in the range.
        axis = next(
            i for i, step in enumerate(strides) if not start % step and start + step <= limit
        )
        count = min(dimensions[axis] - corner[axis], (limit - start) // strides[axis])
        box = Box(corner, (*[1] * axis, count, *dimensions[axis + 1 :]))
        yield box
        start += box.size


class Grid:
    """A grid is an array cut into boxes of the given extents, numbered along `minor_to_major`."""

    def __init__(
        self, dimensions: tuple[int, ...], extents: tuple[int, ...], minor_to_major: tuple[int, ...]
    ) -> None:
        self.dimensions, self.extents, self.minor_to_major = dimensions, extents, minor_to_major
        self._counts = [
            -(-size // extent) for size, extent in zip(dimensions, extents, strict=True)
        ]

    def __len__(self) -> int:
        return math.prod(self._counts)

    def box(self, index: int) -> Box:
        start, sizes = [0] * len(self.extents), list(self.extents)
        for axis in self.minor_to_major:
            index, place = divmod(index, self._counts[axis])
            start[axis] = place * sizes[axis]
            sizes[axis] = min(sizes[axis], self.dimensions[axis] - start[axis])
        return Box(tuple(start), tuple(sizes))
