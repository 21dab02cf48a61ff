"""Tensors whose elements are those of others, in other places."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xlarray.checkpoint.tensors import joined
from xlarray.checkpoint.tensors.base import (
    Access,
    Tensor,
    Window,
    allocate_block,
    common_granule,
    gather,
)
from xlarray.checkpoint.tensors.derived import Derived
from xlarray.engine.blocks import row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.sharding.overlaps import Piece
from xlarray.shape.storage.tiling import row_major_strides


@dataclass(frozen=True)
class SlicedTensor(Derived):
    """A box of a tensor, without its first `dropped` axes, along which it has one index."""

    box: Box
    dropped: int = 0

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.box.dimensions[self.dropped :]
        super().__post_init__()

    @property
    def access(self) -> Access:
        access, dropped = self.source.access, self.dropped
        order = tuple(axis - dropped for axis in access.minor_to_major if axis >= dropped)
        return access._replace(minor_to_major=order, granule=access.granule[dropped:])

    def windows(self, box: Box) -> Iterator[Window]:
        count = self.dropped
        wanted = Box((0,) * count + box.start, (1,) * count + box.dimensions).moved_by(
            self.box.start
        )
        for part, view, buffer in self.source.windows(wanted):
            start, dimensions = part.relative_to(self.box)
            view = view._replace(dimensions=dimensions[count:], strides=view.strides[count:])
            yield Window(Box(start[count:], dimensions[count:]), view, buffer)


@dataclass(frozen=True)
class Reshaped(Derived):
    """The same elements, row-major. Reads are whole beyond the first axis that differs."""

    dimensions: tuple[int, ...]

    @property
    def access(self) -> Access:
        access, rank, first = self.source.access, len(self.dimensions), self._first_changed
        whole = tuple(max(size, 1) for size in self.dimensions[first + 1 :])
        granule = (*access.granule[:first], 1, *whole)[:rank]
        return access._replace(minor_to_major=row_major_order(rank), granule=granule)

    def windows(self, box: Box) -> Iterator[Window]:
        yield self._window(box, self.element_type, saturate=False)

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        wanted = element_type or self.element_type
        return gather([self._window(box, wanted, saturate)], box, wanted)

    @property
    def _first_changed(self) -> int:
        pairs = zip(self.dimensions, self.source.dimensions, strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def _window(self, box: Box, element_type: PrimitiveType, saturate: bool) -> Window:
        first, rank = self._first_changed, len(self.source.dimensions)
        # A last axis of size 1 on both sides gives each a first changed one.
        ours, theirs = (*self.dimensions[first:], 1), (*self.source.dimensions[first:], 1)
        start, limit = (*box.start, 0)[first], (*box.limit, 1)[first]
        step, their_step = math.prod(ours[1:]), math.prod(theirs[1:])
        low, high = start * step // their_step, -(-limit * step // their_step)
        corner = (*box.start[:first], low, *[0] * rank)[:rank]
        sizes = (*box.dimensions[:first], high - low, *theirs[1:])
        buffer = self.source.read(Box(corner, sizes[:rank]), element_type, saturate)

        strides = row_major_strides(sizes)[:first] + row_major_strides(ours)[:-1]
        inside = sum(map(operator.mul, box.start[first:], strides[first:]))
        view = View(format_of(element_type), box.dimensions, strides, inside - low * their_step)
        return Window(box, view, buffer)


def reshaped(tensor: Tensor, dimensions: tuple[int, ...]) -> Tensor:
    return tensor if tensor.dimensions == dimensions else Reshaped(tensor, dimensions)


@dataclass(frozen=True)
class Stacked(Tensor):
    """Tensors of one shape, along a new first axis."""

    parts: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        first = self.parts[0]
        vars(self).update(
            element_type=first.element_type, dimensions=(len(self.parts), *first.dimensions)
        )

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.parts

    @property
    def access(self) -> Access:
        access = Access.of_all(part.access for part in self.parts)
        order = *(axis + 1 for axis in access.minor_to_major), 0
        return access._replace(minor_to_major=order, granule=(1, *access.granule))

    def windows(self, box: Box) -> Iterator[Window]:
        inner = Box(box.start[1:], box.dimensions[1:])
        for index in range(box.start[0], box.limit[0]):
            for (start, dimensions), view, buffer in self.parts[index].windows(inner):
                view = view._replace(dimensions=(1, *dimensions), strides=(0, *view.strides))
                yield Window(Box((index, *start), view.dimensions), view, buffer)


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape, along their first axis."""
    first, (rows, *rest) = tensors[0], tensors[0].dimensions
    if len(tensors) == 1:
        return first
    corner = (0,) * len(first.dimensions)
    boxes = (Box((at * rows, *corner[1:]), first.dimensions) for at in range(len(tensors)))
    parts = (
        joined.RankPart(Piece(box, corner), one, "")
        for box, one in zip(boxes, tensors, strict=True)
    )
    return joined.Joined(first.element_type, (len(tensors) * rows, *rest), tuple(parts))


@dataclass(frozen=True)
class Interleaved(Derived):
    """In each group of `rows` rows, those of its two halves take turns."""

    rows: int

    @property
    def access(self) -> Access:
        access, own = self.source.access, (self.rows, *(1,) * (len(self.dimensions) - 1))
        return access._replace(granule=common_granule(access.granule, own))

    def windows(self, box: Box) -> Iterator[Window]:
        first, limit = box.start[0] // self.rows, -(-box.limit[0] // self.rows)
        whole = Box.between(
            (first * self.rows, *box.start[1:]), (limit * self.rows, *box.limit[1:])
        )
        form, width = format_of(self.element_type), whole.size // whole.dimensions[0]
        halves = View.dense(form, (limit - first, 2, self.rows // 2, width), row_major_order(4))
        pairs = halves.transposed((0, 2, 1, 3))
        result = allocate_block(whole.size * form.size)
        target = View.dense(form, pairs.dimensions, row_major_order(4))
        prepared_copy(pairs, target).run(self.source.read(whole), result)
        yield Window.dense(whole, self.element_type, result).within(box)
