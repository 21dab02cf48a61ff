"""Reading and writing parts of an array."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xlarray.errors import InvalidTypeError, InvalidValueError, OutOfBoundsError
from xlarray.literal.interop.adoption import adopt
from xlarray.literal.moves import check_convertible, move
from xlarray.literal.selections import IndexSelection, check_box, check_rank, indexed
from xlarray.literal.stored import Stored, assign, read_dense
from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.boxes import Box

Key = tuple[int | range | None, ...]


def resolve(key: Any, dimensions: tuple[int, ...]) -> tuple[Key, bool]:
    """NumPy's basic indexing: one entry for each axis, and whether they name one element."""
    entries = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    missing = len(dimensions) + len(dots) - sum(entry is not None for entry in entries)
    if len(dots) > 1:
        raise OutOfBoundsError("an index may have one ellipsis at most")
    if missing < 0 or len(entries) > 2 * MAX_RANK:
        raise OutOfBoundsError(
            f"index {brief(key)} has too many entries for rank {len(dimensions)}"
        )
    position = dots[0] if dots else len(entries)
    entries[position : position + 1] = [slice(None)] * missing
    axes = iter(enumerate(dimensions))
    resolved = tuple(None if entry is None else _entry(entry, *next(axes)) for entry in entries)
    return resolved, not dots and all(isinstance(entry, int) for entry in resolved)


def _entry(entry: Any, axis: int, size: int) -> int | range:
    try:
        if isinstance(entry, slice):
            return range(size)[entry]
        if isinstance(entry, bool):
            raise TypeError
        return range(size)[operator.index(entry)]
    except IndexError:
        raise OutOfBoundsError(f"axis {axis} has size {size}; got index {brief(entry)}") from None
    except (TypeError, ValueError):
        raise InvalidTypeError(
            f"an index is made of integers, slices with a step other than 0, `...` and None; "
            f"got {brief(entry)}"
        ) from None


def get(source: Stored, key: Any) -> Stored | np.generic:
    resolved, is_element = resolve(key, source.view.dimensions)
    if not is_element:
        return move(source, indexed, (resolved,)).read_only()
    scalar: np.generic = np.frombuffer(
        element_bytes(source, resolved), source.shape.element_type.dtype
    )[0]
    return scalar


def element_bytes(source: Stored, index: Any) -> bytes:
    """The bits of the element at an index, or at an integer for a vector."""
    view = source.view
    resolved, is_element = resolve(
        tuple(index) if isinstance(index, list) else index, view.dimensions
    )
    if not is_element:
        raise OutOfBoundsError(f"{brief(index)} is not the index of one element of {source.shape}")
    offset = sum(map(operator.mul, resolved, view.strides))
    if view.is_plain and not view.format.has_spare_bits:
        element = source.buffer.part(offset * view.format.size, view.format.size)
    else:
        element = read_dense(view._replace(dimensions=(), strides=(), offset=offset), source.buffer)
    return np.asarray(element).tobytes()


def put(target: Stored, key: Any, value: Stored) -> None:
    """Convert the value and broadcast it as NumPy does."""
    selection = IndexSelection.of(target.shape, target.sizes)
    place = indexed(selection, resolve(key, selection.view.dimensions)[0]).view
    target.check_writable()
    view = value.view
    check_convertible(value.shape.element_type, target.shape.element_type)
    # Axes are paired from the last. The value's may stretch from size 1, or vanish if extra.
    sizes, shift = view.dimensions, len(place.dimensions) - len(view.dimensions)
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    if any(axis + shift < 0 or sizes[axis] != place.dimensions[axis + shift] for axis in axes):
        raise InvalidValueError(f"cannot broadcast dimensions {sizes} to {place.dimensions}")
    view = view.transposed(tuple(axes)).broadcast(place.dimensions, tuple(a + shift for a in axes))
    assign(view, value.buffer, place, target.buffer)


def copy_slice(
    target: Stored,
    source: Stored,
    source_start: tuple[int, ...],
    start: tuple[int, ...],
    dimensions: tuple[int, ...],
) -> None:
    views = []
    for stored, corner in (source, source_start), (target, start):
        view = stored.view
        check_rank(len(view.dimensions), start=corner, dimensions=dimensions)
        check_box(corner, tuple(map(operator.add, corner, dimensions)), view.dimensions)
        views.append(view.sliced(Box(corner, dimensions)))
    if source.shape.element_type is not target.shape.element_type:
        raise InvalidTypeError(f"{source.shape} and {target.shape} differ in element type")
    target.check_writable()
    assign(views[0], source.buffer, views[1], target.buffer)


def populate(target: Stored, function: Callable[[tuple[int, ...]], Any]) -> None:
    view, element_type = target.view, target.shape.element_type
    target.check_writable()
    if not callable(function):
        raise InvalidTypeError(f"expected a function of an index; got {brief(function)}")
    if view.count:
        values = adopt(
            list(map(function, itertools.product(*map(range, view.dimensions)))), element_type
        )
        if values.sizes != (view.count,):
            raise InvalidValueError(f"the function must return scalars; got {values.sizes[1:]}")
        order = tuple(reversed(range(len(view.dimensions))))
        assign(view.dense(view.format, view.dimensions, order), values.buffer, view, target.buffer)
