"""Reading and writing parts of an array."""

import ctypes
import itertools
import operator
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError, OutOfBoundsError
from xlarray.graph.bands import reading
from xlarray.graph.maps import IndexMap
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import converted, reshaped, sliced, taken, transposed, viewed
from xlarray.graph.sinks.memory import stored
from xlarray.graph.sinks.targets import assign
from xlarray.literal.interop.adoption import adopt, node_of
from xlarray.literal.interop.filling import stretched
from xlarray.literal.selections import Key, check_box, check_rank
from xlarray.literal.stored import Stored, read_dense
from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


def resolve(key: Any, dimensions: tuple[int, ...]) -> tuple[Key, bool]:
    """Resolve a basic NumPy index to an entry for each axis, and tell if it names one element."""
    entries = key if isinstance(key, tuple) else (key,)
    dots = named = 0
    for entry in entries[: 2 * MAX_RANK + 1]:
        if entry is Ellipsis:
            dots += 1
        elif entry is not None:
            named += 1
    if dots > 1:
        raise OutOfBoundsError("an index may have one ellipsis at most")
    if named > len(dimensions) or len(entries) > 2 * MAX_RANK:
        raise OutOfBoundsError(
            f"index {brief(key)} has too many entries for rank {len(dimensions)}"
        )
    resolved, axis, is_element = list[int | range | None](), 0, True
    for entry in entries if dots or named == len(dimensions) else (*entries, ...):
        if entry is Ellipsis:
            first, axis = axis, axis + len(dimensions) - named
            resolved += map(range, dimensions[first:axis])
        elif entry is None:
            resolved.append(None)
        else:
            resolved.append(found := _entry(entry, axis, dimensions[axis]))
            axis += 1
            if isinstance(found, int):
                continue
        is_element = False
    return tuple(resolved), is_element


def _entry(entry: Any, axis: int, size: int) -> int | range:
    try:
        if type(entry) is int or isinstance(entry, slice):
            return range(size)[entry]
        if isinstance(entry, bool) or str(getattr(entry, "dtype", "")) == "torch.bool":
            raise TypeError
        return range(size)[operator.index(entry)]
    except IndexError:
        raise OutOfBoundsError(f"axis {axis} has size {size}; got index {brief(entry)}") from None
    except (TypeError, ValueError):
        advice = "; xl.lazy(x) also takes a list or an array" if _is_array(entry) else ""
        raise InvalidTypeError(
            f"an index is made of integers, slices with a step other than 0, `...` and None; "
            f"got {brief(entry)}{advice}"
        ) from None


def element(source: Stored, key: Key) -> np.generic:
    scalar: np.generic = np.frombuffer(_bytes_at(source, key), source.form.dtype)[0]
    return scalar


def element_bytes(source: Stored, index: Any) -> bytes:
    """Read the bits of one element. A vector's index may be a bare integer."""
    view = source.view
    resolved, is_element = resolve(
        tuple(index) if isinstance(index, list) else index, view.dimensions
    )
    if not is_element:
        raise OutOfBoundsError(f"{brief(index)} is not the index of one element of {source.shape}")
    return _bytes_at(source, resolved)


def _bytes_at(source: Stored, index: Any) -> bytes:
    view = source.view
    offset = sum(map(operator.mul, index, view.strides))
    if view.is_plain and not view.format.has_spare_bits:
        return ctypes.string_at(source.buffer.address + offset * view.format.size, view.format.size)
    bits = read_dense(view._replace(dimensions=(), strides=(), offset=offset), source.buffer)
    return np.asarray(bits).tobytes()


def select(node: Node, key: Any) -> Node:
    """Index a node as NumPy does. The key may have one array of integers among its entries."""
    entries = list(key) if isinstance(key, tuple) else [key]
    listed = [at for at, entry in enumerate(entries) if _is_array(entry)]
    if not listed:
        return viewed(node, IndexMap.indexing(resolve(key, node.dimensions)[0]))
    if len(listed) > 1:
        raise InvalidTypeError("an index may have one list or array; take one axis at a time")
    at, given = listed[0], entries[listed[0]]
    # Beside an array, integers count as arrays too. If anything parts them, their axis goes first.
    picks = [n for n, one in enumerate(entries) if not isinstance(one, slice | EllipsisType | None)]
    goes_first = picks[-1] - picks[0] >= len(picks)
    entries[at] = slice(None)
    resolved = resolve(tuple(entries), node.dimensions)[0]
    if any(entry is Ellipsis for entry in entries[:at]):  # `resolve` has expanded it
        at += len(resolved) - len(entries)
    source_axis = sum(entry is not None for entry in resolved[:at])
    axis = sum(not isinstance(entry, int) for entry in resolved[:at])  # in the result
    indices = _checked_indices(given, source_axis, node.dimensions[source_axis])

    found = taken(viewed(node, IndexMap.indexing(resolved)), axis, indices.ravel())
    if goes_first:
        others = (other for other in range(len(found.dimensions)) if other != axis)
        found, axis = transposed(found, (axis, *others)), 0
    sizes = found.dimensions
    return reshaped(found, (*sizes[:axis], *indices.shape, *sizes[axis + 1 :]))


def _is_array(entry: Any) -> bool:
    sizes = entry.dimensions if hasattr(entry, "dimensions") else getattr(entry, "shape", ())
    return isinstance(entry, list | tuple | range) or (isinstance(sizes, tuple) and sizes != ())


def _checked_indices(given: Any, axis: int, size: int) -> NDArray[np.int64]:
    """Check indices and wrap negative ones, in a copy that the caller cannot change later."""
    if isinstance(given, range) and given:  # a range out of bounds may be too long to list
        for end in given[0], given[-1]:
            _entry(end, axis, size)
    node = node_of(given)
    if node.size and not node.element_type.is_integer:
        is_mask = node.element_type is PrimitiveType.PRED
        advice = "; for a mask, give np.flatnonzero(mask)" if is_mask else ""
        raise InvalidTypeError(f"indices are integers; got {node.element_type}{advice}")
    wide = PrimitiveType.U64 if node.element_type is PrimitiveType.U64 else PrimitiveType.S64
    with reading(node):
        indices = stored(converted(node, wide)).numbers
    least, greatest = int(indices.min(initial=0)), int(indices.max(initial=0))
    if indices.size and not -size <= least <= greatest < size:
        index = least if least < -size else indices.max()
        raise OutOfBoundsError(f"axis {axis} has size {size}; got index {index}")
    return np.where(indices < 0, indices + size, indices) if least < 0 else indices.view(np.int64)


def put(target: Node, value: Any, saturate: bool = False) -> None:
    """Write a value to the target, converting it and broadcasting it as NumPy does."""
    node = stretched(values_for(value, target.element_type), target)
    with reading(node):
        assign(target, node, saturate)


def values_for(value: Any, element_type: PrimitiveType) -> Node:
    """Return a value as a node. Python integers must fit the type that they are meant for."""
    if isinstance(value, list | tuple | range | int) and not element_type.is_floating:
        return adopt(value, element_type).node
    return node_of(value)


def copy_slice(
    target: Stored,
    source: Stored,
    source_start: tuple[int, ...],
    start: tuple[int, ...],
    dimensions: tuple[int, ...],
) -> None:
    nodes = []
    for array, corner in (source, source_start), (target, start):
        node = array.node
        check_rank(len(node.dimensions), start=corner, dimensions=dimensions)
        check_box(corner, tuple(map(operator.add, corner, dimensions)), node.dimensions)
        nodes.append(sliced(node, Box(corner, dimensions)))
    if source.shape.element_type is not target.shape.element_type:
        raise InvalidTypeError(f"{source.shape} and {target.shape} differ in element type")
    target.check_writable()
    assign(nodes[1], nodes[0])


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
        assign(target.node, reshaped(values.node, view.dimensions))
