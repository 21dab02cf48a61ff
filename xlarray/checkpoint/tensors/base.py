"""What every tensor of a checkpoint is.

A kind of tensor implements one method, `windows`, which shows where in memory a box's elements
are. A stored tensor shows its file, and a transposed or joined one passes on those of its inputs.
So whoever reads the box at last gathers, transposes and converts it in one pass.
"""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.storage.files import File
from xlarray.engine.blocks import Source, is_ready, row_major_order
from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.copies import is_large, prepared_copy
from xlarray.engine.views import View, memory_order
from xlarray.literal.stored import Stored
from xlarray.shape.block_types import BlockShape
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of, primitive_type
from xlarray.shape.shape import Shape


class Window(NamedTuple):
    """A box of a tensor, and the memory that holds it."""

    box: Box
    view: View
    buffer: Buffer

    @classmethod
    def dense(cls, box: Box, element_type: PrimitiveType, buffer: Buffer) -> Window:
        return cls(box, dense_view(element_type, box.dimensions), buffer)

    def within(self, box: Box) -> Window:
        return Window(box, self.view.sliced(box.relative_to(self.box)), self.buffer)


class Access(NamedTuple):
    """How a tensor is cheapest to read."""

    minor_to_major: tuple[int, ...]  # the order in which it is stored
    granule: tuple[int, ...]  # reading part of such a box costs as much as reading all of it
    element_bytes: int  # of the widest form that an element takes on the way
    is_remote: bool = False
    is_compressed: bool = False

    @property
    def is_mapped(self) -> bool:
        """Then reading a box twice costs little more than reading it once."""
        return not (self.is_remote or self.is_compressed)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of_view(view: View) -> Access:
        order = memory_order(view.dimensions, view.strides)
        return Access(order, (1,) * len(order), view.format.size)

    @classmethod
    def of_all(cls, accesses: Iterable[Access]) -> Access:
        """For reading several tensors of one rank at once."""
        distinct = list(dict.fromkeys(accesses))
        if len(distinct) == 1:
            return distinct[0]
        orders, granules, sizes, remote, compressed = zip(*distinct, strict=True)
        row_major = row_major_order(len(orders[0]))
        order = next((order for order in orders if order != row_major), row_major)
        return cls(order, common_granule(*granules), max(sizes), any(remote), any(compressed))


def common_granule(*granules: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.lcm(*extents) for extents in zip(*granules, strict=True))


class Tensor(ABC):
    """An array that is not read until a box of it is asked for. Any thread may ask."""

    element_type: PrimitiveType
    dimensions: tuple[int, ...]

    @abstractmethod
    def windows(self, box: Box) -> Iterator[Window]:
        """Disjoint parts that make up a box which is not empty."""

    @property
    def inputs(self) -> Sequence[Tensor]:
        """The tensors that it is made of."""
        return ()

    @property
    def files(self) -> Iterable[File]:
        """Those that it is read from."""
        return (file for tensor in self.inputs for file in tensor.files)

    @property
    def access(self) -> Access:
        own = Access.of_view(dense_view(self.element_type, self.dimensions))
        return Access.of_all([own, *(tensor.access for tensor in self.inputs)])

    @property
    def shape(self) -> Shape:
        return self.shape_with(self.dimensions)

    @property
    def listed_shape(self) -> Shape | BlockShape:
        """As a file lists it."""
        return self.shape

    @property
    def stored_bits(self) -> int:
        """Of an element, in the files that it comes from."""
        return 8 * format_of(self.element_type).size

    @property
    def byte_size(self) -> int:
        return -(-math.prod(self.dimensions) * self.stored_bits // 8)

    def shape_with(self, dimensions: tuple[int, ...]) -> Shape:
        return plain_shape(self.element_type, dimensions)

    def planes(self, name: str) -> dict[str, Tensor]:
        """The tensors that a file holds for this one: itself, unless it is quantised."""
        return {name: self}

    def shared(self) -> Stored | None:
        """The whole tensor without a copy, if it lies in memory as a literal can."""
        return None

    def only_near(self, box: Box, with_replicas: bool) -> Tensor:
        """A tensor that is good for this box, and cheaper to send to another process."""
        return self

    def loss(self) -> str | None:
        """In words, what the boxes that were read have lost besides precision."""
        return next(filter(None, (tensor.loss() for tensor in self.inputs)), None)

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        """A box's elements in row-major order, copied only if they must be."""
        return gather(self.windows(box), box, element_type or self.element_type, saturate)

    def copy_to(self, box: Box, view: View, buffer: Buffer) -> None:
        """Fill a view that has the box's dimensions."""
        target = Window(box, view, buffer)
        _copy(self.windows(box), target, saturate=False, streams=is_large(buffer.size))


class InMemory(Tensor):
    def __init__(self, element_type: PrimitiveType, view: View, buffer: Buffer) -> None:
        self.element_type, self.dimensions = element_type, view.dimensions
        self._view, self._buffer = view, buffer

    @classmethod
    def of(cls, array: Stored) -> InMemory:
        return cls(array.shape.element_type, array.view, array.buffer)

    @classmethod
    def of_numbers(cls, numbers: NDArray[Any]) -> InMemory:
        kind = primitive_type(numbers.dtype)
        return cls(kind, dense_view(kind, numbers.shape), Buffer.borrow(numbers.copy()))

    @property
    def access(self) -> Access:
        return Access.of_view(self._view)

    @property
    def is_row_major(self) -> bool:
        return is_ready(self._view, self._view.format, row_major_order(len(self.dimensions)))

    @property
    def stored_bits(self) -> int:
        return self._view.packed_bits or super().stored_bits

    def windows(self, box: Box) -> Iterator[Window]:
        yield Window(box, self._view.sliced(box), self._buffer)


def gather(
    windows: Iterable[Window], box: Box, element_type: PrimitiveType, saturate: bool = False
) -> Buffer:
    """The box that the windows make up, row-major. It is their own memory if that will do."""
    form, remaining = format_of(element_type), iter(windows)
    first = next(remaining)
    if first.box == box:
        source = Source(first.view, first.buffer, form, saturate)
        whole, order = Box.whole(box.dimensions), row_major_order(len(box.start))
        if (found := source.in_place(whole, order)) is not None:
            return found
    remaining = itertools.chain(iter([first]), remaining)
    del first  # or its pages would stay until all the others are copied
    target = Window.dense(box, element_type, allocate_block(box.size * form.size))
    _copy(remaining, target, saturate, streams=False)
    return target.buffer


def _copy(windows: Iterable[Window], target: Window, saturate: bool, streams: bool) -> None:
    for box, view, buffer in windows:
        prepared_copy(view, target.within(box).view, saturate, streams).run(buffer, target.buffer)


def read_numbers(
    tensor: Tensor, element_type: PrimitiveType | None = None, box: Box | None = None
) -> NDArray[Any]:
    """A small tensor, or a box of one."""
    kind, box = element_type or tensor.element_type, box or Box.whole(tensor.dimensions)
    found = np.asarray(tensor.read(box, kind)) if box.size else np.empty(0, np.uint8)
    return found.view(kind.dtype).reshape(box.dimensions)


def first_elements(tensor: Tensor, count: int, element_type: PrimitiveType | None = None) -> bytes:
    """The bytes of a box in its first corner, which has at most so many elements."""
    sizes = []
    for size in reversed(tensor.dimensions):
        sizes.append(min(size, count))
        count //= max(sizes[-1], 1)
    corner = Box.whole(tuple(sizes[::-1]))
    return np.asarray(tensor.read(corner, element_type)).tobytes() if corner.size else b""


def allocate_block(size: int) -> Buffer:
    """In few sizes, so that the pool can reuse blocks and does not fill up with them."""
    return allocate(1 << (size - 1).bit_length()).part(0, size)


@functools.lru_cache(maxsize=1024)
def dense_view(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> View:
    return View.dense(format_of(element_type), dimensions, row_major_order(len(dimensions)))


@functools.lru_cache(maxsize=1024)  # a model has many tensors of few shapes
def plain_shape(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> Shape:
    return Shape(element_type, dimensions, None)
