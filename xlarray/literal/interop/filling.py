"""Writing to another library's array.

A copy between two ordinary arrays is checked and planned once for each pair of placements. Anything
else, including any call that must fail, takes the general path, which raises the errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.errors import Error, InvalidValueError
from xlarray.graph.nodes import Node, Source, plain_shape
from xlarray.graph.plans import Placeholder
from xlarray.graph.rewrites import broadcast, reshaped
from xlarray.graph.sinks.targets import assign, check_target
from xlarray.literal.interop.adoption import locate, node_of
from xlarray.literal.interop.torch_tensors import announce_write, is_plain
from xlarray.literal.moves import check_convertible
from xlarray.literal.selections import IndexSelection
from xlarray.literal.stored import Form, Placement
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import LayoutLike


def stretched(node: Node, target: Node) -> Node:
    """Broadcast a node to a target as NumPy does, if its type can be converted to the target's."""
    check_convertible(node.element_type, target.element_type)
    # Axes are paired from the last. The value's may stretch from size 1, or vanish if extra.
    sizes, wanted = node.dimensions, target.dimensions
    shift = len(wanted) - len(sizes)
    for axis, size in enumerate(sizes, shift):
        if size != 1 and (axis < 0 or size != wanted[axis]):
            raise InvalidValueError(f"cannot broadcast dimensions {sizes} to {wanted}")
    return node if sizes == wanted else broadcast(reshaped(node, sizes[max(-shift, 0) :]), wanted)


@functools.lru_cache(maxsize=1024)
def plan_copyto(source: Placement, target: Placement, saturate: bool) -> Copy | None:
    """Plan `copyto`, which broadcasts. Return None unless it is valid and a single copy."""
    try:
        return _copy(stretched(_node(source), _node(target)), target, saturate)
    except Error:
        return None


def _node(placement: Placement) -> Source:
    return Source(placement.element_type, placement.view, Placeholder(0))


def _copy(node: Node, target: Placement, saturate: bool) -> Copy | None:
    check_target(_node(target))
    if node.size and isinstance(node, Source):
        return Copy(node.view, target.view, saturate)
    return None


def try_copy(copy: Copy | None, source: Buffer, target: Buffer, out: Any) -> bool:
    """Run the copy if the buffers allow it, and tell whether it ran. `out` owns `target`."""
    if copy is None or not target.writable or target.overlaps(source):
        return False
    if is_plain(type(out)):
        announce_write(out)
    copy.run(source, target)
    return True


def fill_foreign(
    out: Any,
    node: Node,
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
) -> None:
    """Compute a node into an `out=` argument that is not a Literal."""
    target = node_of(out)
    if layout is not None:
        raise InvalidValueError(f"out is a {type(out).__name__}, which has its own layout")
    _check_out(node, element_type, target)
    assign(target, node, saturate)


def _check_out(node: Node, element_type: PrimitiveType | None, target: Node) -> None:
    wanted = element_type or node.element_type
    check_convertible(node.element_type, wanted)
    if (target.element_type, target.dimensions) != (wanted, node.dimensions):
        raise InvalidValueError(
            f"the result is {plain_shape(wanted, node.dimensions)}, but out is {target.shape}"
        )


def fill_selected(
    out: Any,
    form: Form,
    buffer: Buffer,
    select: Callable[..., IndexSelection],
    arguments: tuple[Any, ...],
    element_type: PrimitiveType | None,
    saturate: bool,
    layout: LayoutLike | None,
) -> tuple[Copy | None, Placement | None]:
    """Fill an `out=` argument with what one of a Literal's methods selects.

    If that took a single copy, return the copy and the target's placement, for `shortcuts.learn`.
    """
    if layout is None and (found := locate(out)):
        placement, target = found
        copy = _plan_fill(form, select, arguments, element_type, saturate, placement)
        if try_copy(copy, buffer, target, out):
            return copy, placement
    selection = select(IndexSelection.of(form.shape, form.sizes, buffer), *arguments)
    fill_foreign(out, selection.node, element_type, saturate, layout)
    return None, None


@functools.lru_cache(maxsize=1024)
def _plan_fill(
    source: Form,
    select: Callable[..., IndexSelection],
    arguments: tuple[Any, ...],
    element_type: PrimitiveType | None,
    saturate: bool,
    target: Placement,
) -> Copy | None:
    """Plan `out=`, which must match exactly. Return None unless it is valid and a single copy."""
    try:
        node = select(IndexSelection.of(source.shape, source.sizes), *arguments).node
        _check_out(node, element_type, _node(target))
        return _copy(node, target, saturate)
    except Error:
        return None
