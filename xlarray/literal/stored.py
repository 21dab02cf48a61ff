"""What a Literal holds. The operations work on this, and `Literal` is its public face."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate, allocate_zeros
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View, row_major_order
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Source
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape, stored_bits

_NO_BYTES = allocate_zeros(0)


class Placement:
    """A placement says how an array's values lie in a buffer, at any address.

    It hashes by identity, which is quick. So placements come from caches, and arrays that lie alike
    share one.
    """

    element_type: PrimitiveType
    view: View
    size: int  # of the buffer
    first = 0  # the bytes before the first element


class Form(Placement):
    """A form is a shape and its live sizes. A tuple's or a token's form has no `view`."""

    __slots__ = ("axes",)  # for `shortcuts`

    def __init__(self, shape: Shape, sizes: tuple[int, ...]) -> None:
        self.shape, self.sizes, self.element_type = shape, sizes, shape.element_type
        self.axes: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Form, (self.shape, self.sizes)

    @functools.cached_property
    def size(self) -> int:  # type: ignore[override]
        return self.shape.byte_size

    @functools.cached_property
    def view(self) -> View:  # type: ignore[override]
        check_array(self.shape)
        return View.of(self.shape)._replace(dimensions=self.sizes)

    @functools.cached_property
    def byte_strides(self) -> tuple[int, ...] | None:
        """Return the strides in bytes, or None if the array is tiled or packed."""
        view = self.view
        if not view.is_plain:
            return None
        return tuple(stride * view.format.size for stride in view.strides)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.element_type.dtype


form_of = functools.lru_cache(maxsize=1024)(Form)


class Stored:
    """A stored value is an array's memory and live sizes, a tuple's members, or a token."""

    __slots__ = ("buffer", "form", "members")

    def __init__(
        self,
        shape: Shape,
        buffer: Buffer = _NO_BYTES,
        sizes: tuple[int, ...] | None = None,
        members: tuple[Stored, ...] = (),
    ) -> None:
        sizes = shape.dimensions if sizes is None else sizes
        self.form = Form(shape, sizes) if members else form_of(shape, sizes)
        self.buffer = buffer
        self.members = members

    @classmethod
    def of(cls, form: Form, buffer: Buffer) -> Stored:
        """Make an array without looking up its form."""
        array = object.__new__(cls)
        array.form, array.buffer, array.members = form, buffer, ()
        return array

    @classmethod
    def of_members(cls, members: Iterable[Stored]) -> Stored:
        kept = tuple(members)
        return cls(Shape.from_elements(member.shape for member in kept), members=kept)

    @classmethod
    def zeros(cls, shape: Shape, sizes: tuple[int, ...] | None = None) -> Stored:
        if shape.is_tuple:
            return cls.of_members(map(cls.zeros, shape.elements))
        shape = storable(shape)
        return cls(shape, allocate_zeros(shape.byte_size), sizes)

    @classmethod
    def uninitialised(cls, shape: Shape) -> Stored:
        """Allocate an array. The caller must write all of its bytes."""
        return cls(shape, allocate(shape.byte_size))

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.form.sizes

    @sizes.setter
    def sizes(self, sizes: tuple[int, ...]) -> None:
        self.form = form_of(self.form.shape, sizes)

    @property
    def view(self) -> View:
        """Return the live values."""
        return self.form.view

    @property
    def node(self) -> Source:
        form = self.form
        return Source(form.element_type, form.view, self.buffer)

    def leaves(self) -> Iterator[Stored]:
        """Yield all arrays, depth first."""
        if self.shape.is_array:
            yield self
        for member in self.members:
            yield from member.leaves()

    def read_only(self) -> Stored:
        members = tuple(member.read_only() for member in self.members)
        return Stored(self.shape, self.buffer.read_only(), self.sizes, members)

    def check_writable(self, name: str = "this literal") -> None:
        if not self.buffer.writable:
            raise InvalidValueError(
                f"{name} is read-only: its memory is, or it is a copy that stands in for a view"
            )


def live_view(shape: Shape, sizes: tuple[int, ...]) -> View:
    return form_of(shape, sizes).view


def check_array(shape: Shape) -> None:
    if not shape.is_array:
        raise InvalidTypeError(f"this needs an array, not a {shape.element_type}")


def storable(shape: Shape) -> Shape:
    """Give an array's shape a layout if it has none. Refuse a shape that no literal can have."""
    if shape.element_type is PrimitiveType.OPAQUE:
        raise InvalidValueError("a literal cannot hold an opaque value")
    if not shape.is_array:
        return shape
    if Shape.UNBOUNDED in shape.dimensions:
        raise InvalidValueError(f"a literal cannot have an unbounded dimension; got {shape}")
    bits = stored_bits(shape.element_type, shape.layout)
    if bits > 8 and bits % stored_bits(shape.element_type, None):
        raise InvalidValueError(
            f"a literal stores an element in at most 8 bits or a multiple of its size; got {shape}"
        )
    if shape.layout:
        return shape
    return Shape(shape.element_type, shape.dimensions, dynamic_axes=shape.dynamic_axes)


def read_dense(view: View, buffer: Buffer, minor_to_major: tuple[int, ...] | None = None) -> Buffer:
    """Copy a view's values, in row-major order unless another is given."""
    order = minor_to_major or row_major_order(len(view.dimensions))
    result = allocate(view.count * view.format.size)
    prepared_copy(view, View.dense(view.format, view.dimensions, order)).run(buffer, result)
    return result


def read_bits(view: View, buffer: Buffer) -> NDArray[Any]:
    """Copy a view's values to a row-major vector of unsigned integers, two if complex."""
    return np.asarray(read_dense(view, buffer)).view(f"u{view.format.part.size}")
