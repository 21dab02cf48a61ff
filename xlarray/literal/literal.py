"""The Literal class."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.kernels.formats import Kind
from xlarray.literal import indexing, predicates, reshaping, shortcuts, trees
from xlarray.literal.formats import parsing, printing
from xlarray.literal.habits import LazyHabits, LiteralHabits
from xlarray.literal.interop import exporting
from xlarray.literal.interop.adoption import adopt, locate, node_of
from xlarray.literal.interop.borrowing import borrow
from xlarray.literal.interop.filling import fill_selected
from xlarray.literal.moves import prepare
from xlarray.literal.selections import (
    ARGUMENTS,
    IndexSelection,
    as_slices,
    at_origin,
    broadcast,
    indexed,
    sliced,
    transposed,
    whole,
)
from xlarray.literal.stored import Placement, Stored, check_array, read_dense
from xlarray.shape.arguments import Integers, brief, integer, integers
from xlarray.shape.element_types import PrimitiveType, TypeLike, primitive_type
from xlarray.shape.layout import Layout, LayoutLike, as_layout
from xlarray.shape.shape import Shape, ShapeLike, as_shape
from xlarray.shape.text.values import check_sizes

Index: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...] | list[int]


class Literal(LiteralHabits):
    """A literal is an array in host memory, stored as its shape's layout says; or a tuple of them,
    or a token.

    Args:
        shape: a Shape or its text. The new literal's bits are all zero. To wrap values that you
            have, use `asliteral`.

    Every operation returns independent memory, or fills and returns `out`. Those that take
    `element_type`, `saturate` and `layout` do all of it in one pass.

    >>> xl.Literal("f32[3]")
    f32[3]{0} {0, 0, 0}
    """

    __slots__ = ("__weakref__", "_stored")
    _stored: Stored

    def __init__(self, shape: ShapeLike) -> None:
        """Make a literal whose bits are all zero. Dynamic axes start at their bounds."""
        self._stored = Stored.zeros(as_shape(shape))

    @classmethod
    def from_buffer(cls, buffer: Any, shape: ShapeLike) -> Literal:
        """Make a literal that shares the memory of a buffer.

        Args:
            buffer: exactly `shape.byte_size` stored bytes; for a tuple, a buffer for each array.
            shape: a Shape or its text, whose layout says how the bytes are stored.

        >>> xl.Literal.from_buffer(bytes([1, 2]), "u8[2]")
        u8[2]{0} {1, 2}
        """
        return wrap(borrow(buffer, as_shape(shape)))

    @classmethod
    def from_elements(cls, elements: Iterable[Any]) -> Literal:
        """Make a tuple that shares the memory of its members.

        Args:
            elements: literals, or anything that `asliteral` takes.

        >>> print(xl.Literal.from_elements([np.float32([1, 2]), np.int32(3)]).shape)
        (f32[2]{0}, s32[])
        """
        return wrap(Stored.of_members(map(unwrap, iterate(elements, "members"))))

    @classmethod
    def parse(cls, text: str, shape: ShapeLike | None = None) -> Literal:
        """Read a literal from XLA's text.

        Args:
            text: a shape and values, or only the values.
            shape: the shape, for text that has only the values.

        >>> xl.Literal.parse("s32[2] {1, 2}")
        s32[2]{0} {1, 2}
        """
        return wrap(parsing.parse(text, None if shape is None else as_shape(shape)))

    @classmethod
    def from_proto(cls, data: bytes, *, allow_empty: bool = False) -> Literal:
        """Read a serialized LiteralProto.

        Args:
            data: the message's bytes.
            allow_empty: whether an array without values is read as zeros.

        >>> xl.Literal.from_proto(xl.asliteral([1, 2]).to_proto())
        s64[2]{0} {1, 2}
        """
        from xlarray.literal.formats import proto

        return wrap(proto.from_proto(data, allow_empty))

    @property
    def shape(self) -> Shape:
        """Return the element type, dimensions and layout. For a tuple of sizes, use
        `dimensions`.
        """
        return self._stored.shape

    @property
    def dimensions(self) -> tuple[int, ...]:
        """Return the live sizes, which on dynamic axes may be less than the shape's."""
        return self._stored.sizes

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the NumPy dtype of an array's elements. XLA's type is `shape.element_type`."""
        return self.shape.element_type.dtype

    @property
    def data(self) -> memoryview:
        """Return an array's stored bytes, padding included."""
        check_array(self.shape)
        return np.asarray(self._stored.buffer).data

    # Moving data.

    def convert(
        self,
        element_type: TypeLike,
        *,
        layout: LayoutLike | None = None,
        saturate: bool = False,
        out: Any = None,
    ) -> Literal:
        """Convert the values to another element type, rounding each once.

        Args:
            element_type: XLA's name such as "bf16", a NumPy dtype or a PrimitiveType.
            layout: the result's: a Layout, its text, "C", "F", or "K" to keep the order in memory.
            saturate: whether overflow gives the largest finite value of that type.
            out: a writable array of the result's type and dimensions, to fill and return.

        >>> xl.asliteral([0.1, 1e6]).convert("f16", saturate=True)
        f16[2]{0} {0.099976, 65504}
        """
        if element_type is None:
            primitive_type(element_type)  # this raises; to `_move`, None means the same type
        return shortcuts.call(_move, self, out, (), element_type, saturate, layout, whole)

    def relayout(self, layout: LayoutLike, *, out: Any = None) -> Literal:
        """Copy the values into another layout.

        Args:
            layout: the result's: a Layout, its text, "C", "F", or "K" to keep the order in memory.
            out: a writable array of the result's type and dimensions, to fill and return.

        >>> a = xl.asliteral(np.int32([[1, 2], [3, 4]]))
        >>> np.frombuffer(a.relayout("{0,1}").data, np.int32)
        array([1, 3, 2, 4], dtype=int32)
        """
        if layout is None:
            as_layout(layout, self.shape.rank)  # this raises; to `_move`, None means the default
        return shortcuts.call(_move, self, out, (), None, False, layout, whole)

    def transpose(
        self,
        axes: Integers,
        *,
        element_type: TypeLike | None = None,
        saturate: bool = False,
        layout: LayoutLike | None = None,
        out: Any = None,
    ) -> Literal:
        """Permute the axes. The result is row-major unless `layout` or `out` says otherwise.

        Args:
            axes: the result's axis i is the source's `axes[i]`.
            element_type: the type to convert to on the way.
            saturate: whether overflow gives the largest finite value of that type.
            layout: the result's: a Layout, its text, "C", "F", or "K" to keep the order in memory.
            out: a writable array of the result's type and dimensions, to fill and return.

        >>> a = xl.asliteral(np.int32([[1, 2], [3, 4]]))
        >>> np.asarray(a.transpose((1, 0))).tolist()
        [[1, 3], [2, 4]]
        """
        return shortcuts.call(
            _move, self, out, (), element_type, saturate, layout, transposed, axes
        )

    def slice(
        self,
        start: Integers,
        limit: Integers,
        strides: Integers | None = None,
        *,
        element_type: TypeLike | None = None,
        saturate: bool = False,
        layout: LayoutLike | None = None,
        out: Any = None,
    ) -> Literal:
        """Copy a box of the array. By default the axes keep their order in memory.

        Args:
            start: the first index along each axis.
            limit: the end along each axis, which is excluded.
            strides: a positive step for each axis; 1 by default.
            element_type: the type to convert to on the way.
            saturate: whether overflow gives the largest finite value of that type.
            layout: the result's: a Layout, its text, "C", "F", or "K" to keep the order in memory.
            out: a writable array of the result's type and dimensions, to fill and return.

        >>> xl.asliteral([0, 1, 2, 3, 4]).slice([1], [5], [2])
        s64[2]{0} {1, 3}
        """
        form = self._stored.form
        steps = (1,) * len(form.sizes) if strides is None else integers(strides, "strides")
        box = integers(start, "start"), integers(limit, "limit"), steps
        if index := as_slices(form, *box):
            return shortcuts.call(_move, self, out, index, element_type, saturate, layout, indexed)
        return _move(self, out, (), element_type, saturate, layout, sliced, *box)

    def broadcast(
        self,
        dimensions: Integers,
        axes: Integers,
        *,
        element_type: TypeLike | None = None,
        saturate: bool = False,
        layout: LayoutLike | None = None,
        out: Any = None,
    ) -> Literal:
        """Repeat the values along new axes, or along axes of size 1.

        Args:
            dimensions: the result's sizes.
            axes: the source's axis i becomes the result's `axes[i]`.
            element_type: the type to convert to on the way.
            saturate: whether overflow gives the largest finite value of that type.
            layout: the result's: a Layout, its text, "C", "F", or "K" to keep the order in memory.
            out: a writable array of the result's type and dimensions, to fill and return.

        >>> np.asarray(xl.asliteral([1, 2]).broadcast((2, 3), axes=[0])).tolist()
        [[1, 1, 1], [2, 2, 2]]
        """
        return shortcuts.call(
            _move, self, out, (), element_type, saturate, layout, broadcast, dimensions, axes
        )

    def reshape(self, dimensions: Integers) -> Literal:
        """Copy the live values, in row-major order, into other dimensions.

        Args:
            dimensions: the new sizes. One may be -1, which stands for the size that is left.

        >>> xl.Literal("f32[2,3]").reshape((-1, 2)).dimensions
        (3, 2)
        """
        return wrap(reshaping.reshape(self._stored, integers(dimensions, "dimensions")))

    def bitcast_convert(self, element_type: TypeLike) -> Literal:
        """Copy the bits, and read them as another element type.

        Args:
            element_type: a narrower type appends a dimension, low bits first; a wider one consumes
                the last dimension.

        >>> xl.asliteral(np.uint16(0x0102)).bitcast_convert("u8")
        u8[2]{0} {2, 1}
        """
        return wrap(reshaping.bitcast(self._stored, primitive_type(element_type)))

    def convert_to_shape(self, shape: ShapeLike, *, saturate: bool = False) -> Literal:
        """Convert every array to the type, layout and bounds that a shape gives it.

        Args:
            shape: one with the same nesting of tuples, and dimensions that hold the values.
            saturate: whether overflow gives the largest finite value.

        >>> xl.asliteral([1, 2]).convert_to_shape("f32[2]")
        f32[2]{0} {1, 2}
        """
        return wrap(
            trees.conform(self._stored, as_shape(shape), converts=True, saturate=bool(saturate))
        )

    # Tuples.

    @property
    def elements(self) -> tuple[Literal, ...]:
        """Return a tuple's members, which share its memory."""
        return tuple(map(wrap, self._stored.members))

    def leaves(self) -> tuple[Literal, ...]:
        """List all arrays, depth first. They share this literal's memory.

        >>> [leaf.dimensions for leaf in xl.Literal("(f32[2], (s32[3], token[]))").leaves()]
        [(2,), (3,)]
        """
        return tuple(map(wrap, self._stored.leaves()))

    def with_element(self, index: Index, element: Any) -> Literal:
        """Make a tuple in which one member is replaced. The others are shared, not copied.

        Args:
            index: the member's position, or its path through nested tuples.
            element: a literal, or anything that `asliteral` takes.

        >>> print(xl.Literal("(f32[], f32[])").with_element(1, np.int8(7)).shape)
        (f32[], s8[])
        """
        return wrap(trees.with_subtree(self._stored, _path(index), unwrap(element)))

    # Dynamic sizes.

    def set_dynamic_size(self, axis: int, size: int) -> None:
        """Change how much of a dynamic axis is live. No stored value changes.

        Args:
            axis: one of `shape.dynamic_axes`.
            size: from 0 to the axis's bound.

        >>> a = xl.Literal("f32[<=4]")
        >>> a.set_dynamic_size(0, 2)
        >>> a.dimensions
        (2,)
        """
        axis, sizes = integer(axis, "the axis", 0), list(self.dimensions)
        if axis not in self.shape.dynamic_axes:
            raise InvalidValueError(f"{self.shape} has no dynamic axis {axis}")
        sizes[axis] = integer(size, "the size", 0)
        self.__setstate__(tuple(sizes))

    def to_static(self) -> Literal:
        """Copy the live values into shapes without dynamic axes.

        >>> xl.asliteral([1, 2]).to_bounded_dynamic("s64[<=4]").to_static()
        s64[2]{0} {1, 2}
        """
        return wrap(trees.to_static(self._stored))

    def to_bounded_dynamic(self, shape: ShapeLike) -> Literal:
        """Copy the values into the live part of a bounded shape with the same types.

        >>> a = xl.asliteral([1, 2]).to_bounded_dynamic("s64[<=4]")
        >>> a.dimensions, a.shape.dimensions
        ((2,), (4,))
        """
        return wrap(trees.conform(self._stored, as_shape(shape), converts=False))

    # Parts.

    def __getitem__(self, key: Any) -> Any:
        """Return a NumPy scalar, a read-only copy of a basic slice, or the member at a path."""
        return shortcuts.call(_get, self, None, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Write to an element, a slice or a list of them, converting and broadcasting the value."""
        check_array(self.shape)
        place = indexing.select(self._stored.node, key)
        self._stored.check_writable()
        indexing.put(place, value)

    def __len__(self) -> int:
        """Give the live size of an array's first axis, or the number of a tuple's members."""
        return len(self._stored.members) if self.shape.is_tuple else super().__len__()

    def __iter__(self) -> Iterator[Any]:
        if self.shape.is_tuple:
            return iter(self.elements)
        if not self.dimensions:
            raise InvalidTypeError(f"cannot iterate over {self.shape}")
        return map(self.__getitem__, range(self.dimensions[0]))

    def copy_from(self, source: Any) -> None:
        """Overwrite the values and live sizes with those of another literal.

        Args:
            source: a literal, or anything that `asliteral` takes, with the same types in any
                layouts.

        >>> a = xl.Literal("s32[2]")
        >>> a.copy_from(np.int32([1, 2]))
        >>> a
        s32[2]{0} {1, 2}
        """
        trees.copy_into(self._stored, unwrap(source))

    def copy_slice_from(
        self, source: Any, source_start: Integers, start: Integers, dimensions: Integers
    ) -> None:
        """Overwrite a box of this array with a box of another.

        Args:
            source: an array of the same element type.
            source_start: the box's first index in `source`.
            start: its first index here.
            dimensions: its sizes.

        >>> a = xl.Literal("s32[4]")
        >>> a.copy_slice_from(np.int32([7, 8, 9]), [1], [0], [2])
        >>> a
        s32[4]{0} {8, 9, 0, 0}
        """
        corners = integers(source_start, "source_start"), integers(start, "start")
        indexing.copy_slice(
            self._stored, unwrap(source), *corners, integers(dimensions, "dimensions")
        )

    def populate(self, function: Callable[[tuple[int, ...]], Any]) -> None:
        """Set each live element to `function(index)`. If that raises, nothing is written.

        >>> a = xl.Literal("s32[3]")
        >>> a.populate(lambda index: 10 * index[0])
        >>> a
        s32[3]{0} {0, 10, 20}
        """
        indexing.populate(self._stored, function)

    def as_integer(self, index: Index = ()) -> int:
        """Read the element at `index` of an integer or pred array as a Python int.

        >>> xl.asliteral([[1, 2], [3, 4]]).as_integer((1, 0))
        3
        """
        kinds = {Kind.BOOLEAN, Kind.SIGNED, Kind.UNSIGNED}
        return int(predicates.element(self._stored, index, kinds, "an integer"))

    def as_float(self, index: Index = ()) -> float:
        """Read the element at `index` of a real floating array as a Python float.

        >>> xl.asliteral([0.1], element_type="bf16").as_float(0)
        0.10009765625
        """
        return float(predicates.element(self._stored, index, {Kind.FLOAT}, "a float"))

    def as_complex(self, index: Index = ()) -> complex:
        """Read the element at `index` of any array as a Python complex.

        >>> xl.asliteral(1 + 2j).as_complex()
        (1+2j)
        """
        return complex(predicates.element(self._stored, index, set(Kind), "a complex number"))

    def first_integer(self) -> int | None:
        """Read the first element of an integer array; None if it is empty or of another type.

        >>> xl.asliteral([7, 8]).first_integer()
        7
        """
        return predicates.first_integer(self._stored)

    def __bytes__(self) -> bytes:
        """Return the live values of a u8 vector."""
        if (self.shape.element_type, self.shape.rank) != (PrimitiveType.U8, 1):
            raise InvalidTypeError(f"bytes() takes a u8 vector, not {self.shape}; see .data")
        return np.asarray(read_dense(self._stored.view, self._stored.buffer)).tobytes()

    # Questions about the values.

    def is_all(self, value: complex) -> bool:
        """Tell whether all elements have this number's bits. Floats round to a floating type.

        >>> xl.asliteral([0.1, 0.1], element_type="bf16").is_all(0.1)
        True
        """
        return predicates.is_all(self._stored, value)

    def is_all_first(self) -> bool:
        """Tell whether each array has a first element, and all its others have the same bits.

        >>> xl.asliteral([7, 7, 7]).is_all_first()
        True
        """
        return predicates.is_all_first(self._stored)

    def is_zero(self, index: Index | None = None) -> bool:
        """Tell whether the element at `index`, or without one every element, is 0 or -0.

        >>> a = xl.asliteral([-0.0, 1.0])
        >>> a.is_zero(0), a.is_zero()
        (True, False)
        """
        return predicates.is_zero(self._stored, index)

    def is_iota(self) -> bool:
        """Tell whether this is the vector 0, 1, 2, ...

        >>> xl.asliteral([0, 1, 2]).is_iota()
        True
        """
        return predicates.is_iota(self._stored)

    def iota_stride(self) -> int | None:
        """Return the k of an integer vector 0, k, 2k, ..., with k not 0; otherwise None.

        >>> xl.asliteral([0, 3, 6]).iota_stride()
        3
        """
        return predicates.iota_stride(self._stored)

    def hash(self) -> int:
        """Hash the type, the live dimensions and the values to 64 bits.

        The layout does not count, and the result is the same in every release.

        >>> a = xl.asliteral(np.int32([[1, 2], [3, 4]]))
        >>> a.hash() == a.relayout("F").hash()
        True
        """
        return trees.hash_values(self._stored)

    def __eq__(self, other: object) -> bool:
        """Tell whether type, live dimensions and each value's bits agree, in any layouts."""
        if not isinstance(other, Literal):
            return NotImplemented
        return trees.equal(self._stored, other._stored)

    __hash__ = None  # type: ignore[assignment]

    # Other forms.

    def to_string(self, shape: bool = True, layout: bool = False, oneline: bool = False) -> str:
        """Write XLA's text, which `parse` reads back bit for bit.

        Args:
            shape: whether the shape comes before the values.
            layout: whether that shape shows its layout.
            oneline: whether to leave out line breaks.

        >>> xl.asliteral([[1, 2], [3, 4]]).to_string(oneline=True)
        's64[2,2] { { 1, 2 }, { 3, 4 } }'
        """
        options = {"shape": bool(shape), "layout": bool(layout), "oneline": bool(oneline)}
        return printing.to_string(self._stored, **options)

    def __repr__(self) -> str:
        """Write XLA's text with the layout, abbreviated as NumPy's print options say."""
        options = {"shape": True, "layout": True, "oneline": False, "abbreviate": True}
        return printing.to_string(self._stored, **options)

    def to_proto(self) -> bytes:
        """Serialize to a LiteralProto, as XLA writes it.

        >>> a = xl.asliteral([1, 2])
        >>> xl.Literal.from_proto(a.to_proto()) == a
        True
        """
        from xlarray.literal.formats import proto

        return proto.to_proto(self._stored)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Return a view of the live values or, if they are tiled or packed, a read-only copy."""
        return exporting.to_numpy(self._stored, None, copy)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share writable, aligned, dense memory. Copy anything else, unless `copy=False`."""
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return exporting.to_dlpack(self._stored, copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.HOST

    def _as_node(self) -> Node:
        return self._stored.node

    def __copy__(self) -> Literal:
        return wrap(trees.clone(self._stored))

    def __deepcopy__(self, memo: object) -> Literal:
        return wrap(trees.clone(self._stored))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if self.shape.is_tuple:
            return Literal.from_elements, (self.elements,)
        if not self.shape.is_array:
            return Literal, (str(self.shape),)
        data = pickle.PickleBuffer(self.data) if int(protocol) >= 5 else bytearray(self.data)
        sizes = self.dimensions if self.shape.dynamic_axes else None
        return Literal.from_buffer, (data, str(self.shape)), sizes

    def __setstate__(self, sizes: tuple[int, ...]) -> None:
        sizes = integers(sizes, "sizes")
        check_sizes(self.shape, sizes)
        self._stored.sizes = sizes


def asliteral(x: Any, *, element_type: TypeLike | None = None, copy: bool | None = None) -> Literal:
    """Make a Literal of an array or of numbers, sharing memory where it can.

    Args:
        x: a NumPy, torch, JAX or DLPack array, a Literal, a Lazy, a sequence or a scalar.
        element_type: the type to convert to; by default, that of `x`.
        copy: True always makes a writable copy, and False refuses to make one.

    It shares an array's memory if that is dense in some order of axes and has the wanted type. If
    not, it is a copy, which is read-only so that no write to it can vanish unnoticed.

    >>> xl.asliteral(np.float32([1, 2]))
    f32[2]{0} {1, 2}
    """
    return shortcuts.call(_asliteral, x, None, (), element_type, copy)


# These three take their arguments as `shortcuts.call` does.


def _asliteral(x: Any, _target: None, _index: tuple[()], element_type: Any, copy: Any) -> Literal:
    wanted = None if element_type is None else primitive_type(element_type)
    # `unwrap` would share this memory too, but `learn` needs the placement.
    if not copy and (found := locate(x)) is not None:
        placement, buffer = found
        if placement.form is not None and wanted in (None, placement.element_type):
            stored = Stored.of(placement.form, buffer)
            shortcuts.learn((_asliteral, x, None, (), element_type, copy), None, placement, stored)
            return wrap(stored)
    stored = unwrap(x, wanted, None if copy is None else bool(copy))
    return x if isinstance(x, Literal) and stored is x._stored else wrap(stored)


def _get(source: Literal, _: None, key: Any) -> Any:
    stored = source._stored
    form = stored.form
    if form.shape.is_tuple:
        return wrap(trees.subtree(stored, _path(key)))
    resolved, is_element = indexing.resolve(key, form.view.dimensions)
    if is_element:
        return indexing.element(stored, resolved)
    offset, resolved = at_origin(form, resolved)
    recipe = prepare(form, indexed, (resolved,), None, False, None, None)
    result = recipe.run((stored.buffer.part(offset, 0),))
    result.buffer.writable = False
    if recipe.copy:
        shortcuts.learn((_get, source, None, key), recipe.copy, form, result)
    return wrap(result)


def _move(
    source: Literal,
    out: Any,
    index: tuple[slice, ...],
    element_type: TypeLike | None,
    saturate: bool,
    layout: LayoutLike | None,
    select: Callable[..., IndexSelection],
    *given: Integers,
) -> Literal:
    """Select by an index or by the given integers, and move that to new memory or to `out`."""
    form, buffer = source._stored.form, source._stored.buffer
    arguments: tuple[Any, ...]
    if index:
        offset, key = at_origin(form, indexing.resolve(index, form.sizes)[0])
        arguments, buffer = (key,), buffer.part(offset, buffer.size - offset)
    else:
        arguments = tuple(map(integers, given, ARGUMENTS[select]))
    wanted = None if element_type is None else primitive_type(element_type)
    check_layout(layout)
    options = select, arguments, wanted, bool(saturate), layout

    result: Placement | Stored | None
    if out is None:
        recipe = prepare(form, *options, None)
        stored = recipe.run((buffer,))
        copy, result = recipe.copy, stored
    elif isinstance(out, Literal):
        stored = out._stored
        stored.check_writable("out")
        recipe = prepare(form, *options, stored.form)
        recipe.run((buffer,), stored.buffer)
        copy, result = recipe.copy, stored.form
    else:
        copy, result = fill_selected(out, form, buffer, *options)
    if copy and result:
        read = () if index else arguments
        called = _move, source, out, index, element_type, saturate, layout, select, *read
        shortcuts.learn(called, copy, form, result)
    return wrap(stored) if out is None else out


def wrap(stored: Stored) -> Literal:
    literal = object.__new__(Literal)
    literal._stored = stored
    return literal


def unwrap(x: Any, wanted: PrimitiveType | None = None, copy: bool | None = None) -> Stored:
    if isinstance(x, Literal):
        x = x._stored
    elif isinstance(x, LazyHabits):
        x = node_of(x)
    return adopt(x, wanted, copy)


def check_layout(layout: object) -> None:
    """Refuse a layout of the wrong type before it is used as a cache key."""
    if layout is not None and not isinstance(layout, (str, Layout)):
        as_layout(layout, 0)


def writable(out: Literal | None) -> Stored | None:
    if out is None:
        return None
    out._stored.check_writable("out")
    return out._stored


def iterate(items: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        return iter(items)
    except TypeError:
        raise InvalidTypeError(f"expected a sequence of {name}; got {brief(items)}") from None


def _path(index: Any) -> tuple[int, ...]:
    return integers(index if isinstance(index, tuple | list) else (index,), "a tuple's index")
