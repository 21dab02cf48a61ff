"""Shape: an element type with dimensions and a layout, or a tuple of shapes; and its text."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, SupportsIndex, TypeAlias

from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, MAX_RANK, MAX_SIZE, brief, integers
from xlarray.shape.element_types import (
    BY_NUMBER,
    BY_XLA_NAME,
    PrimitiveType,
    TypeLike,
    format_of,
    primitive_type,
)
from xlarray.shape.layout import (
    Layout,
    LayoutLike,
    as_layout,
    layout_fields,
    layout_from_message,
    read_layout,
    row_major,
)
from xlarray.shape.storage.tiling import stored_count
from xlarray.shape.text.scanner import Scanner

BRACE = re.compile("{")
_NAME = re.compile(r"\w+")


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Shape:
    """A shape is an array's element type, dimensions and layout; or a tuple of shapes, or a token.

    Args:
        element_type: XLA's name such as "bf16", a NumPy dtype or a PrimitiveType.
        dimensions: the sizes; for a dynamic axis, its bound.
        layout: a Layout, its text, "C" for row-major, "F" for column-major, or None.
        dynamic_axes: the axes whose live size may be less than their dimension.

    A shape is immutable and always valid. `Shape.parse` reads text such as
    `bf16[4096,<=1000]{1,0:T(8,128)(2,1)}`, `token[]` or `(f32[2], s32[])`.

    >>> print(xl.Shape("f32", (2, 3), "F"))
    f32[2,3]{0,1}
    """

    UNBOUNDED: ClassVar[int] = -(2**63)
    """The size of a `?` dimension, as in XLA."""

    element_type: PrimitiveType
    """The type of an array's elements; otherwise TUPLE, TOKEN or OPAQUE."""
    dimensions: tuple[int, ...]
    """Sizes; for a dynamic axis, its bound."""
    layout: Layout | None
    """How an array is stored, or None if that is not said."""
    dynamic_axes: tuple[int, ...]
    """The axes written `<=n` or `?`, in ascending order."""
    elements: tuple[Shape, ...]
    """A tuple's members."""
    _nesting: int = field(compare=False)
    _hash: int = field(compare=False)

    def __init__(
        self,
        element_type: TypeLike,
        dimensions: Iterable[SupportsIndex] = (),
        layout: LayoutLike | None = "C",
        *,
        dynamic_axes: Iterable[SupportsIndex] = (),
    ) -> None:
        try:
            chosen_type = primitive_type(element_type)
        except Error as error:
            if isinstance(element_type, str) and ("[" in element_type or "(" in element_type):
                raise type(error)(
                    f"Shape() takes an element type and dimensions; "
                    f"to read text, use Shape.parse({brief(element_type)})"
                ) from None
            raise
        sizes = integers(dimensions, "dimensions")
        unbounded = (axis for axis, size in enumerate(sizes) if size == self.UNBOUNDED)
        dynamic = tuple(sorted({*integers(dynamic_axes, "dynamic_axes"), *unbounded}))
        if not all(0 <= axis < len(sizes) for axis in dynamic):
            raise InvalidValueError(f"dynamic axes {brief(dynamic)} do not fit rank {len(sizes)}")
        if chosen_type.is_array:
            chosen = None if layout is None else as_layout(layout, len(sizes))
            _check_array(chosen_type, sizes, chosen)
        elif sizes or not (layout is None or (isinstance(layout, str) and layout == "C")):
            raise InvalidValueError(f"a {chosen_type} shape has neither dimensions nor a layout")
        else:
            chosen = None
        self._fill(chosen_type, sizes, chosen, dynamic, ())

    def _fill(self, *values: Any) -> None:
        for name, value in zip(self.__slots__, values, strict=False):
            object.__setattr__(self, name, value)
        deepest = max((member._nesting for member in self.elements), default=0)
        nesting = deepest + 1 if self.is_tuple else 0
        if nesting > MAX_NESTING:
            raise InvalidValueError(f"tuples may nest at most {MAX_NESTING} deep")
        object.__setattr__(self, "_nesting", nesting)
        object.__setattr__(self, "_hash", hash(values))

    @classmethod
    def from_elements(cls, elements: Iterable[ShapeLike]) -> Shape:
        """Make the tuple of these shapes, or of their texts.

        >>> print(xl.Shape.from_elements(["f32[2]", "s32[]"]))
        (f32[2]{0}, s32[])
        """
        if isinstance(elements, str) or not isinstance(elements, Iterable):
            raise InvalidTypeError(f"expected a sequence of shapes; got {brief(elements)}")
        shape = object.__new__(cls)
        shape._fill(PrimitiveType.TUPLE, (), None, (), tuple(map(as_shape, elements)))
        return shape

    @classmethod
    def parse(cls, text: str) -> Shape:
        """Read XLA's text. An array without braces is row-major.

        >>> xl.Shape.parse("bf16[3,5]{1,0:T(2,2)}").byte_size
        48
        """
        scanner = Scanner(text)
        shape = read_shape(scanner)
        scanner.finish()
        return shape

    @classmethod
    def from_proto(cls, data: bytes) -> Shape:
        """Read a serialized ShapeProto.

        >>> xl.Shape.from_proto(xl.Shape.parse("f32[2]").to_proto())
        Shape.parse('f32[2]{0}')
        """
        from xlarray.shape.proto import messages

        return shape_from_message(messages.parse("ShapeProto", data))

    def to_proto(self) -> bytes:
        """Serialize to a ShapeProto, as XLA writes it.

        >>> shape = xl.Shape.parse("f32[2]")
        >>> xl.Shape.from_proto(shape.to_proto()) == shape
        True
        """
        from xlarray.shape.proto import messages

        return messages.serialize("ShapeProto", shape_fields(self))

    @property
    def is_array(self) -> bool:
        """Tell whether it is an array, and not a tuple, a token or an opaque value."""
        return self.element_type._encoding is not None

    @property
    def is_tuple(self) -> bool:
        """Tell whether it is a tuple, whose members are `elements`."""
        return self.element_type is PrimitiveType.TUPLE

    @property
    def rank(self) -> int:
        """Return the number of dimensions."""
        return len(self.dimensions)

    @property
    def is_static(self) -> bool:
        """Tell whether no axis, of any array in it, is dynamic."""
        return not self.dynamic_axes and all(member.is_static for member in self.elements)

    @property
    def degenerate_axes(self) -> tuple[int, ...]:
        """Return the axes of size 1. One of `<=1` may be empty, so it is not among them."""
        ones = (axis for axis, size in enumerate(self.dimensions) if size == 1)
        return tuple(axis for axis in ones if axis not in self.dynamic_axes)

    @property
    def true_rank(self) -> int:
        """Return the number of axes that are not among `degenerate_axes`."""
        return self.rank - len(self.degenerate_axes)

    @property
    def layout_format(self) -> Literal["dense"] | None:
        """Return how values are stored. Tuples, tokens, opaques and arrays without a layout have
        none.
        """
        return "dense" if self.layout else None

    @property
    def element_count(self) -> int:
        """Return the number of values, at the bounds of dynamic axes; of a tuple, in all its
        arrays.
        """
        if not self.is_array:
            return sum(member.element_count for member in self.elements)
        return math.prod(self._bounds())

    @property
    def byte_size(self) -> int:
        """Return the bytes as stored, with tiles, padding and `E(n)`; of a tuple, those of all its
        arrays.
        """
        if not self.is_array:
            return sum(member.byte_size for member in self.elements)
        return _stored_bytes(self.element_type, self._bounds(), self.layout)

    def replace(
        self,
        *,
        element_type: TypeLike | None = None,
        layout: LayoutLike | None = None,
        dynamic_axes: Iterable[SupportsIndex] | None = None,
    ) -> Shape:
        """Return this array, or every array of this tuple, with the given parts changed.

        A type of another width loses the old `E(n)`. Layout "K" keeps only the order of the axes.

        >>> print(xl.Shape.parse("f32[2,3]").replace(element_type="bf16", layout="F"))
        bf16[2,3]{0,1}
        """
        chosen_type = self.element_type if element_type is None else primitive_type(element_type)
        axes = None if dynamic_axes is None else integers(dynamic_axes, "dynamic_axes")
        if self.is_tuple:
            return Shape.from_elements(
                member.replace(element_type=element_type, layout=layout, dynamic_axes=axes)
                for member in self.elements
            )
        if not self.is_array:
            return self
        chosen = self.layout
        if chosen_type.bits != self.element_type.bits and chosen:
            chosen = replace(chosen, element_size_in_bits=0)
        if layout is not None:
            chosen = as_layout(layout, self.rank, Layout(layout_of(self).minor_to_major))
        axes = self.dynamic_axes if axes is None else axes
        if any(size == self.UNBOUNDED and a not in axes for a, size in enumerate(self.dimensions)):
            raise InvalidValueError(f"an unbounded axis of {self} cannot become static")
        return Shape(chosen_type, self.dimensions, chosen, dynamic_axes=axes)

    def without_layout(self) -> Shape:
        """Return this shape with no layout in any of its arrays.

        >>> print(xl.Shape.parse("f32[2,3]{0,1}").without_layout())
        f32[2,3]
        """
        if self.is_tuple:
            return Shape.from_elements(member.without_layout() for member in self.elements)
        return Shape(self.element_type, self.dimensions, None, dynamic_axes=self.dynamic_axes)

    def _bounds(self) -> tuple[int, ...]:
        if self.UNBOUNDED in self.dimensions:
            raise InvalidValueError(f"{self} has no size, since a dimension is unbounded")
        return self.dimensions

    def __str__(self) -> str:
        if self.is_tuple:
            return f"({joined(self.elements)})"
        sizes = list(map(str, self.dimensions))
        for axis in self.dynamic_axes:
            sizes[axis] = "?" if self.dimensions[axis] == self.UNBOUNDED else f"<={sizes[axis]}"
        layout = str(self.layout or "{}")
        return f"{self.element_type}[{','.join(sizes)}]{'' if layout == '{}' else layout}"

    def __repr__(self) -> str:
        if self._has_layouts():
            return f"Shape.parse('{self}')"
        if self.is_tuple:
            return f"Shape.from_elements({list(self.elements)})"
        return f"Shape.parse('{self}').without_layout()"

    def _has_layouts(self) -> bool:
        return bool(self.layout) if self.is_array else all(m._has_layouts() for m in self.elements)

    if not TYPE_CHECKING:  # so that type checkers still reject `shape[0]`

        def __getitem__(self, key):
            # Unpacking and iteration come here too, since there is no `__iter__`.
            parts = "members are in .elements" if self.is_tuple else "sizes are in .dimensions"
            raise InvalidTypeError(f"a Shape is not a sequence; its {parts}")

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The stored hash is only good in this process.
        if self.is_tuple:
            return Shape.from_elements, (self.elements,)
        rebuild = partial(Shape, dynamic_axes=self.dynamic_axes)
        return rebuild, (self.element_type, self.dimensions, self.layout)


ShapeLike: TypeAlias = Shape | str


def as_shape(spelling: object) -> Shape:
    if isinstance(spelling, Shape):
        return spelling
    if isinstance(spelling, str):
        return Shape.parse(spelling)
    raise InvalidTypeError(f"a shape is a Shape or text such as 'f32[2,3]'; got {brief(spelling)}")


def joined(shapes: Iterable[Shape | str]) -> str:
    """Join a tuple's members with commas, and with XLA's `/*index=n*/` before every fifth."""
    return ", ".join(
        f"/*index={index}*/{shape}" if index and index % 5 == 0 else str(shape)
        for index, shape in enumerate(shapes)
    )


def as_array_shape(spelling: object) -> Shape:
    shape = as_shape(spelling)
    if not shape.is_array:
        raise InvalidTypeError(f"expected the shape of an array; got {brief(str(shape))}")
    return shape


def layout_of(shape: Shape) -> Layout:
    """Return an array's layout. One that has none is row-major, as in its text."""
    return shape.layout or row_major(shape.rank)


def stored_bits(element_type: PrimitiveType, layout: Layout | None) -> int:
    """Return the bits that one element occupies."""
    return (layout.element_size_in_bits if layout else 0) or 8 * format_of(element_type).size


@functools.lru_cache(maxsize=1024)
def _stored_bytes(
    element_type: PrimitiveType, sizes: tuple[int, ...], layout: Layout | None
) -> int:
    count = stored_count(sizes, layout) if layout else math.prod(sizes)
    return (count * stored_bits(element_type, layout) + 7) // 8


def _check_array(
    element_type: PrimitiveType, sizes: tuple[int, ...], layout: Layout | None
) -> None:
    if any(size < 0 and size != Shape.UNBOUNDED for size in sizes):
        raise InvalidValueError(f"dimensions cannot be negative; got {brief(sizes)}")
    if layout and len(layout.minor_to_major) != len(sizes):
        raise InvalidValueError(
            f"layout {layout} is for rank {len(layout.minor_to_major)}, "
            f"but dimensions {brief(sizes)} have rank {len(sizes)}"
        )
    if stored_bits(element_type, layout) < element_type.bits:
        raise InvalidValueError(
            f"layout {layout} leaves no room for the {element_type.bits} bits of {element_type}"
        )
    # Empty and unbounded axes count as 1, so that strides fit as well as the size.
    least = tuple(max(size, 1) for size in sizes)
    stored_bytes = _stored_bytes(element_type, least, layout)
    if max(stored_bytes, _stored_bytes(element_type, least, None)) > MAX_SIZE:
        raise InvalidValueError(
            f"{element_type} dimensions {brief(sizes)} need more than 2**63 - 1 bytes"
        )


def read_shape(scanner: Scanner, nesting: int = 0, layout_start: re.Pattern[str] = BRACE) -> Shape:
    """Read a shape. `layout_start` tells a layout from other braces after a lone array."""
    start = scanner.position
    if scanner.accept("("):
        if nesting == MAX_NESTING:
            raise scanner.error(f"tuples may nest at most {MAX_NESTING} deep", start)
        members = scanner.sequence(lambda: read_shape(scanner, nesting + 1), ")")
        scanner.expect(")")
        return Shape.from_elements(members)

    def dimension() -> tuple[int, bool]:
        if scanner.accept("?"):
            return Shape.UNBOUNDED, True
        dynamic = scanner.accept("<=")
        return scanner.natural("a dimension"), dynamic

    name = scanner.match(_NAME, "an element type or '('")
    element_type = BY_XLA_NAME.get(name)
    if element_type is None or element_type is PrimitiveType.TUPLE:
        raise scanner.error(f"{brief(name)} is not one of XLA's element types", start)
    scanner.expect("[")
    dimensions = scanner.sequence(dimension, "]", MAX_RANK)
    scanner.expect("]")
    layout: LayoutLike = "C"
    if layout_start.match(scanner.text, scanner.position):
        brace = scanner.position
        layout = read_layout(scanner)
        if str(layout) == "{}":
            raise scanner.error("a layout cannot be empty; leave the braces out", brace)
    dynamic_axes = [axis for axis, (_, dynamic) in enumerate(dimensions) if dynamic]
    with scanner.blaming(start):
        return Shape(
            element_type, [size for size, _ in dimensions], layout, dynamic_axes=dynamic_axes
        )


def shape_fields(shape: Shape) -> dict[str, Any]:
    """Return the fields of a ShapeProto."""
    fields: dict[str, Any] = {
        "element_type": shape.element_type.value,
        "dimensions": shape.dimensions,
        "tuple_shapes": list(map(shape_fields, shape.elements)),
        "is_dynamic_dimension": [axis in shape.dynamic_axes for axis in range(shape.rank)],
    }
    if layout := shape.layout:
        fields["layout"] = layout_fields(layout)
    return fields


def shape_from_message(message: Any) -> Shape:
    """Read a parsed ShapeProto. Protobuf's own limit on nesting bounds the recursion."""
    element_type = BY_NUMBER.get(message.element_type)
    if element_type is None:
        raise InvalidValueError(f"no element type has the number {message.element_type}")
    if element_type is PrimitiveType.TUPLE and not message.dimensions:
        return Shape.from_elements(map(shape_from_message, message.tuple_shapes))
    if message.tuple_shapes:
        raise InvalidValueError("a shape has either members or dimensions and an element type")

    rank, flags = len(message.dimensions), message.is_dynamic_dimension
    if len(flags) not in (0, rank):
        raise InvalidValueError(f"a shape of rank {rank} has {len(flags)} dynamic flags")
    layout = (
        layout_from_message(message.layout)
        if element_type.is_array and message.HasField("layout")
        else None
    )
    dynamic_axes = [axis for axis, flag in enumerate(flags[:MAX_RANK]) if flag]
    return Shape(element_type, message.dimensions, layout, dynamic_axes=dynamic_axes)
