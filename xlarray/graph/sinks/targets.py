"""Write to a caller's memory through any view or take of it, even if the source overlaps it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from xlarray.engine.buffers import Buffer
from xlarray.engine.grids import block_grid
from xlarray.engine.planning.pieces import stored_offsets
from xlarray.engine.views import View, row_major_order
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import (
    Arithmetic,
    Cast,
    Gather,
    Merged,
    Node,
    Source,
    Take,
    Viewed,
    dense_view,
)
from xlarray.graph.rewrites import (
    converted,
    elementwise_leaves,
    gather_of,
    lookups_of,
    reshaped,
    sliced,
    taken,
)
from xlarray.graph.sinks.memory import store, stored
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

_LISTED_ELEMENTS = 1 << 18  # scattered at a time, when each needs an offset of its own


class Sink(Node):
    """A sink is memory that no view can describe. It can be a target only as a whole."""

    def check(self) -> None:
        """Raise if this memory cannot be written."""
        raise NotImplementedError

    def fill(self, node: Node, saturate: bool) -> None:
        raise NotImplementedError


def assign(target: Node, node: Node, saturate: bool = False) -> None:
    """Convert a node to a target of the same dimensions. All is checked before any write."""
    base = check_target(target)
    if not target.size:
        return
    if _reads(node, base) and not _is_in_place(node, target):
        node, saturate = stored(converted(node, target.element_type, saturate)), False
    if isinstance(base, Sink):
        base.fill(node, saturate)
        return
    lookups_of(base)[0].buffer.announce_write()
    while isinstance(target, Merged):
        (target,) = target.operands
        node = reshaped(node, target.dimensions)
    if isinstance(target, Source):
        store(node, target, saturate)
    elif isinstance(target, Gather):
        store(node, _with_last_writers(target), saturate)
    else:
        _assign_by_offsets(target, base, node, saturate)


def check_target(target: Node) -> Source | Gather | Sink:
    """Return the memory under a target's views and takes. Raise if it cannot be a target."""
    if type(target) is Source and target.view.is_block():
        check_writable(target.buffer)
        return target
    if isinstance(target, Sink):
        target.check()
        return target
    while isinstance(target, Viewed | Merged | Take):
        if isinstance(target, Viewed):
            check_distinct((size, 0) for size, _, step in target.mapping.axes if not step)
        (target,) = target.operands
    if isinstance(target, Sink):
        raise InvalidTypeError(
            "this array has the other byte order, or strides that split its elements, so a lazy "
            "view of it cannot be a target; take the view with NumPy"
        )
    if not isinstance(target, Source | Gather):
        raise InvalidTypeError(
            "a target is an array in memory, or a view or a take of one; this one is read-only, "
            "since it is sharded, computed, joined or read from a file"
        )
    source, lookups = lookups_of(target)
    check_writable(source.buffer)
    if target.size:
        # Indices may repeat, so a taken axis is judged as it was before the take.
        axes = [(lookup.size, lookup.stride) for lookup in lookups]
        for axis, size in enumerate(source.dimensions):
            if not any(lookup.table.view.strides[axis] for lookup in lookups):
                axes.append((size, source.view.strides[axis]))
        check_distinct(axes)
    return target


def check_writable(buffer: Buffer) -> None:
    if not buffer.writable:
        raise InvalidValueError(
            "the target is read-only: its memory is, or it is a copy that stands in for a view"
        )


def check_distinct(axes: Iterable[tuple[int, int]], width: int = 1) -> None:
    """Refuse these sizes and strides unless they give each element a place of its own."""
    for size, stride in sorted(axes, key=lambda axis: abs(axis[1])):
        if size > 1 and abs(stride) < width:
            raise InvalidValueError(
                "the target's strides overlap or interleave its elements, as those of a broadcast "
                "do; write to a copy of it"
            )
        width += (size - 1) * abs(stride)


def _reads(node: Node, base: Node) -> bool:
    written = base.memory
    assert written is not None
    return any(own.overlaps(written) for one in node.walk() if (own := one.memory))


def _is_in_place(node: Node, target: Node) -> bool:
    """Return whether the node is arithmetic whose operands overlap the target only exactly.

    That is safe, since arithmetic reads each element before it writes it.
    """
    first = node
    while isinstance(first, Cast):
        (first,) = first.operands
    if not (isinstance(first, Arithmetic) and isinstance(target, Source) and target.view.is_plain):
        return False

    def placement(source: Source) -> tuple[object, ...]:
        view = source.view
        strides = [
            stride for size, stride in zip(view.dimensions, view.strides, strict=True) if size > 1
        ]
        return source.memory.address, view.format.size, view.is_plain, strides

    return all(
        (isinstance(leaf, Source) and placement(leaf) == placement(target))
        or not _reads(leaf, target)
        for leaf in elementwise_leaves(node)
    )


def _with_last_writers(target: Gather) -> Gather:
    """Make all but the last of repeated indices negative, so that the kernels skip them."""
    source, lookups = lookups_of(target)
    indices = [lookup.indices for lookup in lookups]
    groups: dict[tuple[int, ...], list[int]] = {}  # tables that run along the same axes
    for position, own in enumerate(indices):
        groups.setdefault(own.shape, []).append(position)
    for shape, group in groups.items():
        first = group[0]
        places = indices[first].ravel()
        if len(group) > 1:
            places = np.sum([indices[at].ravel() * lookups[at].stride for at in group], axis=0)
        if (places[1:] > places[:-1]).all() or np.diff(np.sort(places)).all():
            continue
        last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
        kept = np.full(len(places), -1)
        kept[last] = indices[first].ravel()[last]
        lookups[first] = lookups[first].holding(kept.reshape(shape), target.dimensions)
    return gather_of(source, lookups)


@dataclass(frozen=True, eq=False)
class _Offsets(Node):
    """This node holds the offset of each element of a source or a gather, before any tiling."""

    base: Source | Gather
    element_type = PrimitiveType.S64

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.base.dimensions

    def part(self, box: Box, band: Band) -> Node:
        own = sliced(self.base, box)
        assert isinstance(own, Source | Gather)
        source, lookups = lookups_of(own)
        offsets = np.full(box.dimensions, source.view.offset)
        grid = np.indices(box.dimensions, sparse=True)
        for indices, stride in zip(grid, source.view.strides, strict=True):
            offsets += indices * stride
        for lookup in lookups:
            offsets += lookup.indices * lookup.stride
        return Source.of_numbers(offsets)


def _assign_by_offsets(target: Node, base: Source | Gather, node: Node, saturate: bool) -> None:
    """Scatter each element on its own, where no strides describe the target."""

    def offsets_of(one: Node) -> Node:
        if not isinstance(one, Viewed | Merged | Take):
            return _Offsets(base)
        return replace(one, element_type=PrimitiveType.S64, operands=(offsets_of(*one.operands),))

    (source, _), offsets = lookups_of(base), offsets_of(target)
    count = 8 * source.buffer.size // source.stored_bits
    flat = replace(source, view=View(source.format, (count,), (1,), 0, (), source.view.packed_bits))
    order = row_major_order(len(node.dimensions))
    grid = block_grid(dense_view(node.element_type, node.dimensions), order, _LISTED_ELEMENTS)
    for box in map(grid.box, range(len(grid))):  # in order, so that the last index wins
        places, _ = stored_offsets(Band().numbers(offsets, box).ravel(), source.view.tiling)
        scatter = taken(flat, 0, places)
        assert isinstance(scatter, Gather)
        store(reshaped(sliced(node, box), (box.size,)), _with_last_writers(scatter), saturate)
