"""An index map describes any mix of slices, transpositions, flips, broadcasts and axis splits."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from xlarray.engine.views import View
from xlarray.shape.boxes import Box
from xlarray.shape.storage.tiling import row_major_strides


class Axis(NamedTuple):
    """Each index along this axis of the result moves `step` along axis `along` of the input."""

    size: int
    along: int = 0
    step: int = 0


class IndexMap(NamedTuple):
    """The result's first element is the input's at `origin`. A broadcast axis has a step of 0."""

    origin: tuple[int, ...]
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, origin: Iterable[int], axes: Iterable[Axis]) -> IndexMap:
        """Make the canonical map, in which an axis that never moves has a step of 0."""
        moving = (axis if axis.size > 1 and axis.step else Axis(axis.size) for axis in axes)
        return cls(tuple(origin), tuple(moving))

    @classmethod
    def slicing(cls, box: Box, steps: tuple[int, ...] | None = None) -> IndexMap:
        rank = len(box.start)
        return cls.of(box.start, map(Axis, box.dimensions, range(rank), steps or (1,) * rank))

    @classmethod
    def transposing(cls, dimensions: tuple[int, ...], axes: Iterable[int]) -> IndexMap:
        return cls.of((0,) * len(dimensions), (Axis(dimensions[axis], axis, 1) for axis in axes))

    @classmethod
    def broadcasting(
        cls, dimensions: tuple[int, ...], result: tuple[int, ...], places: Iterable[int]
    ) -> IndexMap:
        """Axis i becomes the result's `places[i]`. New axes, and those of size 1, repeat."""
        axes = [Axis(size) for size in result]
        for axis, place in enumerate(places):
            if dimensions[axis] != 1:
                axes[place] = Axis(result[place], axis, 1)
        return cls.of((0,) * len(dimensions), axes)

    @classmethod
    def splitting(cls, dimensions: tuple[int, ...], result: tuple[int, ...]) -> IndexMap:
        """Reshape a nonempty array. No axis of the result may span two axes of the input."""
        own, axes = row_major_strides(dimensions), []
        for size, stride in zip(result, row_major_strides(result), strict=True):
            along = next((axis for axis, step in enumerate(own) if step <= stride), 0)
            axes.append(Axis(size, along, stride // own[along] if size > 1 else 0))
        return cls.of((0,) * len(dimensions), axes)

    @classmethod
    def indexing(cls, key: Iterable[int | range | None]) -> IndexMap:
        """An integer drops an axis, a range slices one, and None adds one."""
        origin, axes = list[int](), []
        for entry in key:
            if entry is None:
                axes.append(Axis(1))
            elif isinstance(entry, range):
                axes.append(Axis(len(entry), len(origin), entry.step))
                origin.append(entry.start)
            else:
                origin.append(entry)
        return cls.of(origin, axes)

    @property
    def dimensions(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def is_permutation(self) -> bool:
        """Return whether it only cuts out a box, and permutes its axes or adds some of size 1."""
        moving = [axis for axis in self.axes if axis.size > 1]
        is_one_to_one = len({axis.along for axis in moving}) == len(moving)
        return is_one_to_one and all(axis.step == 1 for axis in moving)

    @property
    def bounds(self) -> Box:
        """Return the smallest box of the input that holds the result, which must not be empty."""
        low, high = list(self.origin), list(self.origin)
        for size, along, step in self.axes:
            if step:
                bound = high if step > 0 else low
                bound[along] += (size - 1) * step
        return Box.between(tuple(low), tuple(index + 1 for index in high))

    def keeps(self, dimensions: tuple[int, ...]) -> bool:
        """Return whether this is the identity on an array of these dimensions."""
        return self.dimensions == dimensions and all(
            size == 1 or (along, step) == (axis, 1)
            for axis, (size, along, step) in enumerate(self.axes)
        )

    def then(self, other: IndexMap) -> IndexMap:
        origin = list(self.origin)
        for index, (_, along, step) in zip(other.origin, self.axes, strict=True):
            if step:
                origin[along] += index * step
        axes = (
            Axis(size, self.axes[along].along, step * self.axes[along].step) if step else Axis(size)
            for size, along, step in other.axes
        )
        return IndexMap.of(origin, axes)

    def relative_to(self, box: Box) -> IndexMap:
        """Return the map to the same elements, for an input that is cut down to this box."""
        return IndexMap(tuple(map(operator.sub, self.origin, box.start)), self.axes)

    def applied_to(self, view: View) -> View:
        offset = view.offset + sum(map(operator.mul, self.origin, view.strides))
        strides = tuple([step and step * view.strides[along] for _, along, step in self.axes])
        return View(view.format, self.dimensions, strides, offset, view.tiling, view.packed_bits)
