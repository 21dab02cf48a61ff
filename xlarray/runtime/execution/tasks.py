"""What devices are asked to do. Each task is a value, which can be sent to another process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate_zeros
from xlarray.engine.caches import sized_cache
from xlarray.engine.copies import PaddingFill
from xlarray.engine.joins import Join, Link
from xlarray.engine.operations import hashing
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import strided_array
from xlarray.literal.literal import unwrap
from xlarray.literal.moves import check_convertible
from xlarray.literal.stored import live_view
from xlarray.runtime.execution.backend import Allocator, Input
from xlarray.runtime.routing import BOX_BYTES, CACHE_BYTES
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_padding = functools.lru_cache(maxsize=256)(PaddingFill)


def fill(
    target: Input,
    places: Sequence[Box],
    inputs: Sequence[Input],
    saturate: bool = False,
    streams: bool = False,
) -> None:
    """Copy each input to its place in the target."""
    views, (view, buffer) = tuple([view for view, _ in inputs]), target
    _join(views, view, (*places,), saturate, streams).run([own for _, own in inputs], [buffer])


@sized_cache(lambda join, sources, *_: join.byte_size + 2 * BOX_BYTES * len(sources), CACHE_BYTES)
def _join(
    sources: tuple[View, ...], target: View, places: tuple[Box, ...], saturate: bool, streams: bool
) -> Join:
    pairs = enumerate(zip(sources, places, strict=True))
    links = (Link(index, source, 0, target.sliced(place)) for index, (source, place) in pairs)
    return Join(links, saturate, streams)


def allocate_shard(shape: Shape, sizes: tuple[int, ...], allocate: Allocator) -> Buffer:
    """With zeros wherever no live element will be written."""
    if sizes != shape.dimensions:
        return allocate_zeros(shape.byte_size)
    buffer = allocate(shape.byte_size)
    if shape.is_array:
        _padding(shape).clear(buffer)
    return buffer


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
        buffer = allocate_shard(self.shape, self.sizes, allocate)
        if inputs:
            target = live_view(self.shape, self.sizes), buffer
            fill(target, self.places, inputs, self.saturate, self.streams)
        return buffer


@dataclass(frozen=True)
class Fill:
    """Make a shard from what a user's function gives for its box."""

    shape: Shape
    box: Box
    function: Callable[[tuple[slice, ...]], Any]
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> Buffer:
        element_type, sizes = self.shape.element_type, self.box.dimensions
        if not (self.box.size and self.shape.is_array):
            return Assemble(self.shape, sizes, ())([], allocate)
        value = self.function(self.box.slices)
        made = unwrap(
            value, element_type if isinstance(value, list | tuple | range | int) else None
        )
        if not made.shape.is_array or made.sizes != sizes:
            raise InvalidValueError(
                f"the box {self.box} has dimensions {list(sizes)}, "
                f"but the callback gave {made.shape.without_layout()}"
            )
        check_convertible(made.shape.element_type, element_type)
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
