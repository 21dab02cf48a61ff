"""Turning any array that a user passes into a `Stored` or a node."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.views import memory_order
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import assembled
from xlarray.literal.interop import jax_shards, ndarrays, torch_tensors
from xlarray.literal.interop.foreign import check_members, needs_copy, take
from xlarray.literal.interop.ndarrays import node_of_ndarray
from xlarray.literal.interop.placements import Strided
from xlarray.literal.moves import check_convertible, filled, move
from xlarray.literal.numbers import array_from_numbers
from xlarray.literal.stored import Stored
from xlarray.literal.trees import clone
from xlarray.shape.element_types import PrimitiveType, primitive_type
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape

_NUMBERS = list, tuple, range, int, float, complex, np.generic


def locate(x: Any) -> tuple[Strided, Buffer] | None:
    """Find the elements of an ordinary ndarray or tensor, by a cached placement."""
    if type(x) is np.ndarray:
        return ndarrays.locate(x)
    return torch_tensors.locate(x) if torch_tensors.is_plain(type(x)) else None


def shared(x: Any) -> Stored | None:
    """Share the memory of an ordinary ndarray or tensor, if it is dense in some order of axes."""
    if (found := locate(x)) is None or (form := found[0].form) is None:
        return None
    return Stored.of(form, found[1])


def node_of(x: Any) -> Node:
    """See any array as a node, without a copy. Each of our own kinds has `_as_node`."""
    if type(x) is np.ndarray:
        return node_of_ndarray(x)
    if hasattr(type(x), "_as_node"):
        node: Node = x._as_node()
        return node
    if located := locate(x):
        placement, buffer = located
        return Source(placement.element_type, placement.view, torch_tensors.TensorBuffer(buffer, x))
    if isinstance(x, _NUMBERS):
        return adopt(x).read_only().node
    if jax_shards.is_jax(x):
        parts = [(box, node_of_ndarray(own)) for box, own in jax_shards.shards_of(x).items()]
        return assembled(primitive_type(x.dtype), x.shape, parts)
    found, why_copied = take(x, must_share=False)
    node = found.node if isinstance(found, Stored) else node_of_ndarray(found, bool(why_copied))
    if isinstance(node, Source) and torch_tensors.is_tensor(x):
        return Source(node.element_type, node.view, torch_tensors.TensorBuffer(node.buffer, x))
    return node


def adopt(x: Any, wanted: PrimitiveType | None = None, copy: bool | None = None) -> Stored:
    """Implement `asliteral`. `x` may also be a `Stored` or a node."""
    if isinstance(x, _NUMBERS):
        if copy is False:
            raise InvalidValueError(f"a {type(x).__name__} has no memory to share, but copy=False")
        if isinstance(x, list | tuple):
            check_members(x)
        return adopt(array_from_numbers(x, wanted), wanted, copy=True)

    if isinstance(x, Node):
        if copy is False:
            raise needs_copy("it is lazy, and has no memory of its own")
        check_convertible(x.element_type, wanted or x.element_type)
        with reading(x):
            result = filled(Shape(wanted or x.element_type, x.dimensions), x)
        return result if copy else result.read_only()

    if not isinstance(x, Stored):
        x = shared(x) or _taken(x, must_share=copy is False)
    if isinstance(x, Stored):
        if wanted in (None, x.shape.element_type):
            return clone(x) if copy else x
        if copy is False:
            raise needs_copy(f"its type is {x.shape.element_type}, not {wanted}")
        result = move(x, element_type=wanted)
    else:
        actual = primitive_type(x.dtype)
        check_convertible(actual, wanted or actual)
        if copy is False:
            raise needs_copy(_obstacle(x))
        shape = Shape(wanted or actual, x.shape, Layout(memory_order(x.shape, x.strides)))
        result = filled(shape, node_of_ndarray(x))
    return result if copy else result.read_only()


def _taken(x: Any, must_share: bool) -> Stored | NDArray[Any]:
    """Return a foreign array as a `Stored`, or as an ndarray if it is not dense."""
    found, why_copied = take(x, must_share)
    if must_share and why_copied:
        raise needs_copy(why_copied)
    if isinstance(found, Stored) or (stored := shared(found)) is None:
        return found
    return stored.read_only() if why_copied else stored


def _obstacle(array: NDArray[Any]) -> str:
    if not array.dtype.isnative:
        return "its bytes are in the other order"
    return f"its strides {array.strides} leave gaps, repeat elements or run backwards"
