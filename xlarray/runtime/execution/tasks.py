"""What devices are asked to do. Each task is a value, which can be sent to another process.

A task makes a node of its inputs, and hands that to a sink.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate_zeros
from xlarray.engine.caches import sized_cache
from xlarray.engine.copies import PaddingFill
from xlarray.engine.views import View
from xlarray.errors import FileError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source, strided_array
from xlarray.graph.plans import Placeholder, structure_of
from xlarray.graph.rewrites import assembled, converted, sliced
from xlarray.graph.sinks.hashing import sum_of_leaves
from xlarray.graph.sinks.memory import store
from xlarray.graph.sinks.targets import assign
from xlarray.graph.storing import Storing, plan_storing
from xlarray.literal.interop.adoption import adopt, node_of
from xlarray.literal.moves import check_convertible, padding_of
from xlarray.literal.stored import live_view
from xlarray.runtime.execution.backend import Allocator, Input, Task
from xlarray.runtime.routing import BOX_BYTES, CACHE_BYTES
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


def joined(dimensions: tuple[int, ...], places: Sequence[Box], parts: Sequence[Node]) -> Node:
    """Put each of one or more parts in its place."""
    return assembled(parts[0].element_type, dimensions, zip(places, parts, strict=True))


def _copy(
    inputs: Sequence[Input], places: tuple[Box, ...], target: Source, saturate: bool, streams: bool
) -> None:
    """Copy each of one or more inputs to its place in the target."""
    sources = target, *inputs
    forms = tuple([(source.element_type, source.view) for source in sources])
    plan, offsets = _plan_copy(forms, places, saturate, streams)
    pairs = zip(sources, offsets, strict=True)
    plan.run([one.buffer.part(offset, 0) if offset else one.buffer for one, offset in pairs])


# For small shards, even making the graph would take longer than the copy.
@sized_cache(lambda made, forms, *_: made[0].byte_size + 2 * BOX_BYTES * len(forms), CACHE_BYTES)
def _plan_copy(
    forms: tuple[tuple[PrimitiveType, View], ...],
    places: tuple[Box, ...],
    saturate: bool,
    streams: bool,
) -> tuple[Storing, list[int]]:
    """Give the plan, and how many bytes into each source's buffer it wants to start."""
    target, *inputs = (Source(*form, Placeholder(0)) for form in forms)
    # The inputs that were sent may have been converted already.
    parts = [converted(part, target.element_type, saturate) for part in inputs]
    structure, buffers = structure_of((target, joined(target.dimensions, places, parts)))
    return plan_storing(structure, False, streams, False), [buffer.address for buffer in buffers]


def allocate_shard(shape: Shape, sizes: tuple[int, ...], allocate: Allocator) -> Buffer:
    """Give memory with zeros wherever no live element will be written."""
    if sizes != shape.dimensions:
        return allocate_zeros(shape.byte_size)
    buffer = allocate(shape.byte_size)
    if shape.is_array:
        padding_of(shape).clear(buffer)
    return buffer


def _computed(shape: Shape, node: Node, allocate: Allocator, saturate: bool = False) -> Buffer:
    buffer = allocate_shard(shape, node.dimensions, allocate)
    with reading(node):
        store(node, Source(shape.element_type, live_view(shape, node.dimensions), buffer), saturate)
    return buffer


@dataclass(frozen=True)
class Assemble(Task):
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
        if inputs and all(self.sizes):
            target = Source(self.shape.element_type, live_view(self.shape, self.sizes), buffer)
            _copy(inputs, self.places, target, self.saturate, self.streams)
        return buffer


@dataclass(frozen=True, eq=False)
class Received(Node):
    """This node stands in for another, one box of which reaches a worker among its task's
    inputs.
    """

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    box: Box
    places: tuple[Box, ...]  # of those inputs, within the box
    first: int
    arrived: list[Input]  # the task's list

    def part(self, box: Box, band: Band) -> Node:
        assert box.intersection(self.box) == box
        parts = self.arrived[self.first : self.first + len(self.places)]
        return sliced(joined(self.box.dimensions, self.places, parts), box.relative_to(self.box))


@dataclass(frozen=True)
class Compute(Task):
    """Make a shard from its box of a lazy array. A worker opens that array's files itself."""

    shape: Shape
    node: Node
    device: int
    saturate: bool = False
    arrived: list[Input] = field(default_factory=list)  # shared with its `Received` nodes

    @property
    def may_wait(self) -> bool:
        return self.node.access.is_remote

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> Buffer:
        self.arrived[:] = inputs  # a worker has its own copy of the task
        try:
            return _computed(self.shape, self.node, allocate, self.saturate)
        except FileError as error:
            place = f"{error.filename} on device {self.device}"
            raise type(error)(error.errno, error.strerror, place) from None
        except InvalidValueError as error:
            raise InvalidValueError(f"on device {self.device}: {error}") from None


@dataclass(frozen=True)
class Fill(Task):
    """Make a shard from what a user's function gives for its box."""

    shape: Shape
    box: Box
    function: Callable[[tuple[slice, ...]], Any]
    may_wait = True

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> Buffer:
        element_type, sizes = self.shape.element_type, self.box.dimensions
        if not (self.box.size and self.shape.is_array):
            return allocate_shard(self.shape, sizes, allocate)
        value = self.function(self.box.slices)
        is_untyped = isinstance(value, list | tuple | range | int)
        node = adopt(value, element_type).node if is_untyped else node_of(value)
        if node.dimensions != sizes:
            raise InvalidValueError(
                f"the box {self.box} has dimensions {list(sizes)}, "
                f"but the callback gave {node.shape}"
            )
        check_convertible(node.element_type, element_type)
        return _computed(self.shape, node, allocate)


@dataclass(frozen=True)
class Write(Task):
    """Fill a target in the caller's memory, and clear the padding of its buffer."""

    target: Node
    places: tuple[Box, ...]
    streams: bool
    padding: PaddingFill | None = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> None:
        target = self.target
        if not isinstance(target, Source):
            return assign(target, joined(target.dimensions, self.places, inputs))
        if inputs:
            _copy(inputs, self.places, target, False, self.streams)
        if self.padding:
            self.padding.clear(target.buffer)


@dataclass(frozen=True)
class Hash(Task):
    """Sum the hash's terms over a box of whole leaves, which the inputs make up."""

    box: Box
    places: tuple[Box, ...]
    dimensions: tuple[int, ...]

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> int:
        band = joined(self.box.dimensions, self.places, inputs)
        return sum_of_leaves(band, self.box.start, self.dimensions)


@dataclass(frozen=True)
class Expose(Task):
    """Give the input as a read-only NumPy array."""

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> NDArray[Any]:
        (source,) = inputs
        if not source.view.is_plain or not source.size:
            buffer = _computed(Shape(source.element_type, source.dimensions), source, allocate)
            source = Source.dense(source.element_type, source.dimensions, buffer)
        return strided_array(source.view, source.buffer.read_only(), source.element_type.dtype)
