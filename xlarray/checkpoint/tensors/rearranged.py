"""Tensors whose elements are those of others, in other places."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xlarray.checkpoint.tensors.base import Access, Tensor, Window, allocate_block, common_granule
from xlarray.checkpoint.tensors.derived import Derived
from xlarray.engine.blocks import row_major_order
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View
from xlarray.shape.boxes import Box


@dataclass(frozen=True)
class Part(Derived):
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
        form, width = self.element_type._format, whole.size // whole.dimensions[0]
        halves = View.dense(form, (limit - first, 2, self.rows // 2, width), row_major_order(4))
        pairs = halves.transposed((0, 2, 1, 3))
        result = allocate_block(whole.size * form.size)
        target = View.dense(form, pairs.dimensions, row_major_order(4))
        prepared_copy(pairs, target).run(self.source.read(whole), result)
        yield Window.dense(whole, self.element_type, result).within(box)
