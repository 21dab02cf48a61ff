"""What devices are asked to do. Each task is a value, which can be sent to another process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from xlarray.engine import hashing
from xlarray.engine.buffers import Buffer, allocate_zeros
from xlarray.engine.copies import Padding
from xlarray.engine.joins import Join, Link
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.literal.interop import strided_array
from xlarray.literal.literal import unwrap
from xlarray.literal.moves import check_convertible
from xlarray.literal.stored import live_view
from xlarray.runtime.backend import Allocator, Input
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_padding = functools.lru_cache(maxsize=256)(Padding)


class Filling(NamedTuple):
    """An array in memory, and the inputs that go to each place in it."""

    view: View
    buffer: Buffer
    places: Sequence[Box]
    inputs: Sequence[Input]


def fill(fillings: Sequence[Filling], saturate: bool = False, streams: bool = False) -> None:
    sources: dict[Buffer, int] = {}
    links = [
        (sources.setdefault(source, len(sources)), view, index, filling.view, place)
        for index, filling in enumerate(fillings)
        for place, (view, source) in zip(filling.places, filling.inputs, strict=True)
    ]
    _join((*links,), saturate, streams).run([*sources], [filling.buffer for filling in fillings])


@functools.lru_cache(maxsize=128)
def _join(
    links: tuple[tuple[int, View, int, View, Box], ...], saturate: bool, streams: bool
) -> Join:
    placed = (Link(*link[:3], link[3].sliced(link[4])) for link in links)
    return Join(placed, saturate, streams)


@dataclass(frozen=True)
class Assemble:
    """Make a shard by copying each input straight to its place."""

    shape: Shape
    sizes: tuple[int, ...]
    places: tuple[Box, ...]
    saturate: bool = False
    streams: bool = False

    @property
    def conversion(self) -> tuple[PrimitiveType, bool]:
        return self.shape.element_type, self.saturate

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> Buffer:
        return assemble_together([(self, inputs)], allocate)[0]


def assemble_together(
    work: Sequence[tuple[Assemble, Sequence[Input]]], allocate: Allocator
) -> list[Buffer]:
    """The shards of one array in a single job, so that each source is read once."""
    first = work[0][0]
    buffers = [
        (allocate if task.sizes == task.shape.dimensions else allocate_zeros)(task.shape.byte_size)
        for task, _ in work
    ]
    if first.shape.is_array:
        fillings = [
            Filling(live_view(task.shape, task.sizes), buffer, task.places, inputs)
            for (task, inputs), buffer in zip(work, buffers, strict=True)
        ]
        fill(fillings, first.saturate, first.streams)
        for (task, _), buffer in zip(work, buffers, strict=True):
            _padding(task.shape).clear(buffer)
    return buffers


@dataclass(frozen=True)
class Fill:
    """Make a shard from what a user's function gives for its box."""

    shape: Shape
    box: Box
    function: Callable[[tuple[slice, ...]], Any]
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> Buffer:
        row, sizes = self.shape.element_type, self.box.dimensions
        if not (self.box.size and self.shape.is_array):
            return Assemble(self.shape, sizes, ())([], allocate)
        value = self.function(self.box.slices)
        made = unwrap(value, row if isinstance(value, list | tuple | range | int) else None)
        if not made.shape.is_array or made.sizes != sizes:
            raise InvalidValueError(
                f"the box {self.box} has dimensions {list(sizes)}, "
                f"but the callback gave {made.shape.without_layout()}"
            )
        check_convertible(made.shape.element_type, row)
        return Assemble(self.shape, sizes, (Box.whole(sizes),))(
            [(made.view, made.buffer)], allocate
        )


@dataclass(frozen=True)
class Hash:
    """Sum the hash's terms over a box of whole leaves, which the inputs make up."""

    element_type: PrimitiveType
    box: Box
    places: tuple[Box, ...]
    dimensions: tuple[int, ...]
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> int:
        if len(inputs) > 1:
            band = Shape(self.element_type, self.box.dimensions)
            buffer = Assemble(band, band.dimensions, self.places)(inputs, allocate)
            inputs = [(View.of(band), buffer)]
        return hashing.sum_of_leaves(*inputs[0], self.box.start, self.dimensions)


@dataclass(frozen=True)
class Expose:
    """Give the input as a read-only NumPy array."""

    element_type: PrimitiveType
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> NDArray[Any]:
        ((view, buffer),) = inputs
        if not view.is_plain or not view.count:
            plain = Shape(self.element_type, view.dimensions)
            buffer = Assemble(plain, view.dimensions, (Box.whole(view.dimensions),))(
                inputs, allocate
            )
            view = View.of(plain)
        return strided_array(view, buffer.read_only(), self.element_type.dtype)
