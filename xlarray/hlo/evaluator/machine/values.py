"""An instruction's value is an array, a tuple of values, or None for a token.

Values have no layout. They get one here, when they become literals.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from xlarray.engine.buffers import Buffer
from xlarray.engine.views import View
from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Source
from xlarray.hlo.evaluator.machine.arrays import Array, converted, copied, repeated, view_of
from xlarray.literal.interop.exporting import to_numpy
from xlarray.literal.literal import Literal, unwrap
from xlarray.literal.moves import filled
from xlarray.literal.stored import Stored, storable
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.arguments import brief
from xlarray.shape.shape import Shape, layout_of

Value: TypeAlias = Any


def leaves(value: Value) -> Iterator[Array]:
    """Yield all arrays, depth first."""
    if isinstance(value, tuple):
        for member in value:
            yield from leaves(member)
    elif value is not None:
        yield value


def map_leaves(function: Callable[[Array], Array], value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(map_leaves(function, member) for member in value)
    return None if value is None else function(value)


def grouped(arrays: Iterator[Any], shape: Shape) -> Value:
    """Take the next arrays from an iterator, and nest them in the tuples of a shape."""
    if shape.is_tuple:
        return tuple([grouped(arrays, member) for member in shape.elements])
    return next(arrays) if shape.is_array else None


def zeros(shape: Shape) -> Value:
    if shape.is_tuple:
        return tuple(map(zeros, shape.elements))
    if not shape.is_array:
        return None
    return repeated(converted(np.array(False), shape.element_type), shape.dimensions)


def load(stored: Stored) -> Value:
    """Return a view of a literal's memory, or a copy if that is tiled, packed or unaligned."""
    if stored.shape.is_tuple:
        return tuple(map(load, stored.members))
    if not stored.shape.is_array:
        return None
    x = to_numpy(stored, stored.shape.element_type.dtype, None)
    return x if x.flags.aligned else copied(x)


def store(value: Value, shape: Shape) -> Stored:
    """Copy a value into the shape's layouts."""
    if shape.is_tuple:
        return Stored.of_members(map(store, value, shape.elements))
    if not shape.is_array:
        return Stored(shape)
    assert (value.dtype, value.shape) == (shape.element_type.dtype, shape.dimensions)
    return filled(shape, Source(shape.element_type, view_of(value), Buffer.borrow(value)))


def share(value: Value, shape: Shape) -> Stored:
    """Return a read-only literal in the shape's layouts, copying only if the layouts differ."""
    if shape.is_tuple:
        return Stored.of_members(map(share, value, shape.elements))
    if shape.is_array:
        shape = storable(shape)
        wanted, found = View.of(shape), view_of(value)
        is_same = (wanted.format, wanted.dimensions) == (found.format, found.dimensions)
        is_plain = wanted.is_plain and value.nbytes == shape.byte_size
        if is_same and is_plain and found.is_dense(layout_of(shape).minor_to_major):
            return Stored(shape, Buffer.borrow(value).read_only())
    return store(value, shape).read_only()


def accept(given: Any, shape: Shape, what: str) -> Value:
    """Check a user's arrays against a shape, and load them. Only plain numbers are converted."""
    wanted = shape.without_layout()
    if shape.is_tuple and isinstance(given, tuple | list):
        if len(given) != len(shape.elements):
            raise InvalidValueError(f"{what} must be {wanted}; got a sequence of {len(given)}")
        members = enumerate(zip(given, shape.elements, strict=True))
        return tuple(accept(*pair, f"member {at} of {what}") for at, pair in members)
    if given is None and not (shape.is_array or shape.is_tuple):
        return None

    is_numbers = type(given) in (bool, int, float, complex, list, tuple, range)
    try:
        stored = unwrap(given)
        if is_numbers and shape.is_array and _holds(shape, stored):
            stored = unwrap(given, shape.element_type)
    except Error as error:
        raise InvalidTypeError(f"{what} must be {wanted}, but {error}") from None
    if isinstance(given, Literal) and not given.shape.is_static:
        stored = unwrap(given.to_static())
    if not compatible(stored.shape, shape):
        found = str(stored.shape.without_layout())
        if is_numbers:
            found = f"{brief(given)}, which is {found}"
        raise InvalidValueError(f"{what} must be {wanted}; got {found}")
    return load(stored)


def _holds(shape: Shape, numbers: Stored) -> bool:
    """Tell whether the numbers are of the shape's kind or below: bool, int, float, complex."""

    def kind(shape: Shape) -> int:
        element_type = shape.element_type
        if element_type.is_complex:
            return 3
        if element_type.is_floating:
            return 2
        return 1 if element_type.is_integer else 0

    return kind(numbers.shape) <= kind(shape) or not numbers.shape.element_count
