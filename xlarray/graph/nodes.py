"""The nodes of a lazy array. Make them with `rewrites`, which keeps the normal form.

The kinds here are plain data, and `fetching` and `lowering` know each of them. Any other kind of
node implements `part`, which makes a box of it ready. If `part` returns a new kind of `Stage`, that
implements `write`, which adds its kernel calls.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate_block
from xlarray.engine.views import View, memory_order, row_major_order
from xlarray.graph.access import Access
from xlarray.graph.maps import IndexMap
from xlarray.kernels.formats import Format
from xlarray.shape.boxes import Box, flat_range
from xlarray.shape.element_types import PrimitiveType, format_of, primitive_type
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Boxes

if TYPE_CHECKING:
    from xlarray.graph.fetching import Band
    from xlarray.graph.lowering.blocks import Blocks, Located
    from xlarray.graph.lowering.steps import Lowering


class Node:
    """A node is an array that is not read until a sink asks for it. Any thread may ask."""

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    is_ready = False  # whether a schedule can compute it as it is
    depth = 0  # the longest path to a node that is not a stage

    @property
    def inputs(self) -> Sequence[Node]:
        return ()

    @property
    def files(self) -> Sequence[File]:
        """List the files that this node reads directly, and not through its inputs."""
        return ()

    @property
    def memory(self) -> Buffer | None:
        """Return the bytes that this node reads directly, if it lies in memory."""
        return None

    @property
    def format(self) -> Format:
        return format_of(self.element_type)

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def shape(self) -> Shape:
        return plain_shape(self.element_type, self.dimensions)

    @property
    def stored_bits(self) -> int:
        """Count the bits of an element, as stored in the memory or files that it comes from."""
        return 8 * self.format.size

    @property
    def access(self) -> Access:
        if (known := vars(self).get("_access")) is None:
            known = vars(self)["_access"] = self.find_access()
        return known

    def find_access(self) -> Access:
        return Access.row_major(len(self.dimensions), self.format.size)

    def part(self, box: Box, band: Band) -> Node:
        """Return a ready node for a box that is not empty."""
        raise NotImplementedError

    def near(self, box: Box, with_replicas: bool) -> Node:
        """Return a node that agrees within this box, and may be cheaper to send to a process."""
        return self

    def walk(self) -> Iterator[Node]:
        """Yield every node of the graph once."""
        seen, waiting = {id(self)}, [self]
        while waiting:
            yield (node := waiting.pop())
            new = {id(one): one for one in reversed(node.inputs) if id(one) not in seen}
            seen.update(new)
            waiting += new.values()


@functools.lru_cache(maxsize=1024)  # a model has many tensors of few shapes
def plain_shape(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> Shape:
    return Shape(element_type, dimensions, None)


@functools.lru_cache(maxsize=1024)
def dense_view(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> View:
    return View.dense(format_of(element_type), dimensions, row_major_order(len(dimensions)))


@dataclass(frozen=True, eq=False)
class Derived(Node):
    """Each box is computed from the same box of `source`, whose type is the default."""

    source: Node

    def __post_init__(self) -> None:
        vars(self).setdefault("element_type", self.source.element_type)
        vars(self)["dimensions"] = self.source.dimensions

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.source,)

    def find_access(self) -> Access:
        return self.source.access


# Sources.


class Strided(Node):
    """A view says where the elements lie, so viewing this node only changes that view."""

    view: View

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.view.dimensions

    @property
    def stored_bits(self) -> int:
        return self.view.stored_bits


@dataclass(frozen=True, eq=False)
class Source(Strided):
    """A source is an array in memory, which may be tiled or packed. It can also be a target."""

    element_type: PrimitiveType
    view: View
    buffer: Buffer
    is_ready = True

    @classmethod
    def dense(
        cls, element_type: PrimitiveType, dimensions: tuple[int, ...], buffer: Buffer | None = None
    ) -> Source:
        """Make a row-major source, in new memory unless a buffer is given."""
        view = dense_view(element_type, dimensions)
        return cls(element_type, view, buffer or allocate_block(view.count * view.format.size))

    @classmethod
    def of_numbers(cls, numbers: NDArray[Any]) -> Source:
        """Wrap a NumPy array. It is copied only if it is not row-major."""
        dense = np.asarray(numbers, order="C")
        return cls.dense(primitive_type(dense.dtype), dense.shape, Buffer.borrow(dense))

    @property
    def numbers(self) -> NDArray[Any]:
        """Return a NumPy view. The source must be neither tiled nor packed."""
        return strided_array(self.view, self.buffer, self.element_type.dtype)

    @property
    def memory(self) -> Buffer:
        if self.view.tiling:
            return self.buffer
        span = self.view.byte_span
        return self.buffer.part(span.start, len(span))

    def find_access(self) -> Access:
        return Access.of_view(self.view._replace(offset=0))


def strided_array(view: View, buffer: Buffer, dtype: np.dtype[Any]) -> NDArray[Any]:
    offset, *strides = (step * view.format.size for step in (view.offset, *view.strides))
    return np.ndarray(view.dimensions, dtype, np.asarray(buffer), offset, strides)


class WholeFile(Protocol):
    is_remote: bool

    def check_unchanged(self) -> None:
        """Raise if the file was modified since it was opened."""


class File(Protocol):
    """The graph reads bytes on a disk or behind a URL through this interface."""

    is_remote: bool
    is_compressed: bool  # then every read starts at the first byte

    @property
    def whole(self) -> WholeFile: ...

    def read(self, start: int, stop: int) -> Buffer:
        """Return a range of bytes, which takes memory only as long as the buffer lives."""


@dataclass(frozen=True)
class FileSource(Strided):
    """A file source is an array in a file, with element 0 of the view at byte `start`.

    Equal file sources are tied weights, and are read once.
    """

    element_type: PrimitiveType
    view: View
    file: File
    start: int = 0

    @property
    def files(self) -> tuple[File]:
        return (self.file,)

    @property
    def byte_range(self) -> range:
        span = self.view.byte_span
        return range(self.start + span.start, self.start + span.stop)

    def over(self, buffer: Buffer) -> Source:
        """Return this array as a `Source`, given a buffer that starts with its `byte_range`."""
        view = self.view
        if skipped := 8 * view.byte_span.start // view.stored_bits:
            view = view._replace(offset=view.offset - skipped)
        return Source(self.element_type, view, buffer)

    def find_access(self) -> Access:
        # The gaps between its elements are read with them.
        view, file = self.view, self.file
        held = len(view.byte_span) / max(view.count, 1)
        order, granule, *_ = Access.of_view(view._replace(offset=0))
        if file.is_compressed:
            granule = tuple(max(size, 1) for size in view.dimensions)
        return Access(order, granule, held, file.is_remote, file.is_compressed)


# Stages.


@dataclass(frozen=True, eq=False)
class Stage(Node):
    """A stage is computed from its operands.

    Its further fields are part of the key under which plans are cached, unless they say
    `compare=False`. So they are hashable, and hold neither memory nor positions in it.
    """

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    operands: tuple[Node, ...]

    def __post_init__(self) -> None:
        is_ready = self.is_native and all(node.is_ready for node in self.operands)
        depth = 1 + max([node.depth for node in self.operands], default=0)
        vars(self).update(is_ready=is_ready, depth=depth)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.operands

    @property
    def is_native(self) -> bool:
        """Return whether a schedule can compute it from operands that are ready."""
        return True

    def find_access(self) -> Access:
        return Access.of_all(node.access for node in self.operands)

    def reach(self, box: Box) -> Sequence[Box | None]:
        """Return the smallest box of each operand that this box reads, or None if it reads none."""
        raise NotImplementedError

    def write(self, lowering: Lowering, blocks: Blocks, target: Located, saturate: bool) -> None:
        """Add the steps that compute these blocks, and convert them to the target's format."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Cast(Stage):
    saturate: bool

    def reach(self, box: Box) -> list[Box]:
        return [box]


@dataclass(frozen=True, eq=False)
class Arithmetic(Stage):
    """Each step names one of `kernels.computing.operations`, and its operand's position, if any."""

    steps: tuple[tuple[str, int | None], ...]

    def reach(self, box: Box) -> list[Box]:
        return [box] * len(self.operands)


@dataclass(frozen=True, eq=False)
class Gather(Stage):
    """A gather takes elements from a source in memory. As a target, it is a scatter.

    The first operand is that source, with a stride of 0 along each axis that was taken. Each other
    one holds the indices for such an axis, whose size and stride are in `taken`.
    """

    operands: tuple[Source, ...]
    taken: tuple[tuple[int, int], ...]

    @property
    def memory(self) -> Buffer:
        return self.operands[0].buffer

    def find_access(self) -> Access:
        source, *tables = self.operands
        terms = (
            (table.view, stride) for table, (_, stride) in zip(tables, self.taken, strict=True)
        )
        return Access(gathering_order(source.view, terms), (1,) * len(self.dimensions))


def gathering_order(source: View, terms: Iterator[tuple[View, int]]) -> tuple[int, ...]:
    """Order a gather's axes by the memory order of the source's axes that they index."""
    strides = list(source.strides)
    for table, stride in terms:
        for axis, step in enumerate(table.strides):
            strides[axis] = stride if step else strides[axis]
    return memory_order(source.dimensions, tuple(strides))


@dataclass(frozen=True, eq=False)
class Assemble(Stage):
    """Each operand fills one box. The boxes are disjoint and nonempty, and cover the array."""

    boxes: tuple[Box, ...]

    @property
    def stored_bits(self) -> int:
        return self.operands[0].stored_bits if self.operands else super().stored_bits

    def find_access(self) -> Access:
        if not self.operands:
            return super().find_access()
        return Access.of_all({node.access: None for node in self.operands}, max)

    def reach(self, box: Box) -> list[Box | None]:
        pairs = ((box.intersection(own), own) for own in self.boxes)
        return [common and common.relative_to(own) for common, own in pairs]

    def meeting(self, box: Box) -> list[int]:
        """List the positions of the boxes that intersect `box`."""
        if (boxes := vars(self).get("_boxes")) is None:
            boxes = vars(self)["_boxes"] = Boxes.of(self.boxes, len(self.dimensions))
        return boxes.meeting(box)


# Views, reshapes and takes that could not sink into their operand.


@dataclass(frozen=True, eq=False)
class Viewed(Stage):
    mapping: IndexMap

    @property
    def is_native(self) -> bool:
        return self.mapping.is_permutation

    def reach(self, box: Box) -> list[Box]:
        return [self.mapping.then(IndexMap.slicing(box)).bounds]

    def find_access(self) -> Access:
        access = self.operands[0].access.through(self.mapping)
        return access if self.is_native else access.holding(self.format.size)


@dataclass(frozen=True, eq=False)
class Merged(Stage):
    """Axis `axis` runs through `count` axes of the operand, in row-major order."""

    axis: int
    count: int

    @property
    def is_native(self) -> bool:
        return False

    @property
    def inner(self) -> tuple[int, ...]:
        return self.operands[0].dimensions[self.axis : self.axis + self.count]

    def reach(self, box: Box) -> list[Box]:
        inner = Box.around(flat_range(self.inner, box.start[self.axis], box.limit[self.axis]))
        return [box.with_axes(self.axis, 1, inner)]

    def find_access(self) -> Access:
        access, first, limit = self.operands[0].access, self.axis, self.axis + self.count
        # The merged axes all become `first`, and later ones move down.
        axes = (
            min(axis, first) if axis < limit else axis - self.count + 1
            for axis in access.minor_to_major
        )
        is_fine = max(access.granule[first:limit]) == 1
        extent = 1 if is_fine else access.granule[first] * math.prod(self.inner[1:])
        return access.holding(self.format.size)._replace(
            minor_to_major=tuple(dict.fromkeys(axes)),
            granule=(*access.granule[:first], extent, *access.granule[limit:]),
        )


@dataclass(frozen=True, eq=False)
class Take(Stage):
    """Select the operand's slices at these indices along `axis`. No index is negative."""

    axis: int
    indices: NDArray[np.int64] = field(compare=False)

    @property
    def is_native(self) -> bool:
        return False

    def reach(self, box: Box) -> list[Box]:
        wanted = self.indices[box.slices[self.axis]]
        spanned = Box.between((int(wanted.min()),), (int(wanted.max()) + 1,))
        return [box.with_axes(self.axis, 1, spanned)]

    def find_access(self) -> Access:
        return self.operands[0].access.holding(self.format.size)
