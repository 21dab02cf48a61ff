"""A tensor that lies in one file, with strides."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from xlarray.checkpoint.storage.files import MAX_EXPANDED_BYTES, File, check_size
from xlarray.checkpoint.tensors.base import Access, Tensor, Window
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.literal.stored import Stored, live_view
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape

# The most of a file that one window spans, gaps included. All of that may become resident.
WINDOW_BYTES = 16 << 20


@dataclass(frozen=True)
class Strided(Tensor):
    """Element 0 of the view is at byte `start`. Equal ones are tied weights, and are read once."""

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    view: View
    file: File
    start: int = 0

    @classmethod
    def dense(cls, shape: Shape, file: File, start: int) -> Strided:
        """The caller has checked that the shape's bytes are in the file."""
        view = live_view(shape, shape.dimensions)
        return cls(shape.element_type, shape.dimensions, view, file, start)

    @classmethod
    def checked(cls, element_type: PrimitiveType, view: View, storage: File) -> Strided:
        """From an offset and strides, none negative, that a file claims."""
        tensor = cls(element_type, view.dimensions, view, storage)
        shape = tensor.shape  # which refuses impossible dimensions
        if not view.count:
            return cls.dense(Shape(element_type, view.dimensions), storage, 0)
        if (end := _bytes_of(view).stop) > storage.size:
            raise InvalidValueError(
                f"{shape} with offset {view.offset:,} and strides {list(view.strides)} reaches to "
                f"byte {end:,}, but its storage has {storage.size:,}"
            )
        if tensor.byte_size > storage.size:
            check_size(tensor.byte_size, MAX_EXPANDED_BYTES, f"written out, the repeated {shape}")
        # The stride of an axis of size 1 may be anything.
        pairs = zip(view.dimensions, view.strides, strict=True)
        strides = tuple(stride if size > 1 else 0 for size, stride in pairs)
        return cls(element_type, view.dimensions, view._replace(strides=strides), storage)

    @property
    def files(self) -> tuple[File]:
        return (self.file,)

    @property
    def stored_bits(self) -> int:
        return _bits(self.view)

    @property
    def access(self) -> Access:
        access = Access.of_view(self.view)
        if self.file.is_compressed:
            whole = tuple(max(size, 1) for size in self.dimensions)
            access = access._replace(granule=whole, is_compressed=True)
        return access._replace(is_remote=True) if self.file.is_remote else access

    def windows(self, box: Box) -> Iterator[Window]:
        view = self.view.sliced(box)
        span = _bytes_of(view)
        if len(span) > WINDOW_BYTES and not self.file.is_compressed:
            for half in _halves(box, view):
                yield from self.windows(half)
            return
        view = view._replace(offset=view.offset - 8 * span.start // self.stored_bits)
        yield Window(box, view, self.file.read(self.start + span.start, self.start + span.stop))

    def shared(self) -> Stored | None:
        if (found := _as_literal(self.element_type, self.view)) is None:
            return None
        shape, span = found
        buffer = self.file.shared(self.start + span.start, self.start + span.stop)
        return None if buffer is None else Stored(shape, buffer)


@functools.lru_cache(maxsize=1024)
def _as_literal(element_type: PrimitiveType, view: View) -> tuple[Shape, range] | None:
    """The shape and the bytes of a view that is dense in some order, and starts on a byte."""
    order, span = Access.of_view(view).minor_to_major, _bytes_of(view)
    is_dense = view._replace(packed_bits=0).is_dense(order) or not view.count
    if not is_dense or view.offset * _bits(view) != 8 * span.start:
        return None
    layout = Layout(order, element_size_in_bits=view.packed_bits)
    return Shape(element_type, view.dimensions, layout), span


def _bits(view: View) -> int:
    return view.packed_bits or 8 * view.format.size


def _bytes_of(view: View) -> range:
    """They start where an element does, also if elements are packed."""
    if not view.count:
        return range(0)
    first, last = view.offset, view.offset + sum(_reaches(view))
    if view.packed_bits:
        first -= first % 8
    return range(first * _bits(view) // 8, -(-(last + 1) * _bits(view) // 8))


def _reaches(view: View) -> list[int]:
    """For each axis, how many elements lie between its first index and its last."""
    return [(size - 1) * stride for size, stride in zip(view.dimensions, view.strides, strict=True)]


def _halves(box: Box, view: View) -> tuple[Box, Box]:
    reaches = _reaches(view)
    axis, sizes = reaches.index(max(reaches)), box.dimensions
    first = Box(box.start, (*sizes[:axis], sizes[axis] // 2, *sizes[axis + 1 :]))
    (second,) = box.without(first)
    return first, second
