"""Each function here adds a step to a lazy array, in normal form. Arguments are trusted.

In that form, views and takes have sunk to the sources, and casts into the parts of an assembly.
Arithmetic is one formula for as long as it stays in one type. So the order in which a caller
writes the steps does not change their cost. A cast that rounds is never dropped.

A view that cannot sink stays as a `Viewed`, a reshape as a `Merged`, and a take as a `Take`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import allocate_zeros
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.graph.maps import Axis, IndexMap
from xlarray.graph.nodes import (
    Arithmetic,
    Assemble,
    Cast,
    FileSource,
    Gather,
    Merged,
    Node,
    Source,
    Take,
    Viewed,
)
from xlarray.kernels.computing.operations import MIRRORED
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.storage.tiling import row_major_strides

Item = TypeVar("Item")

MOST_NODES = 100_000
_LONGEST_FORMULA = 256
_NOTHING = allocate_zeros(0)
_NO_INDICES = np.empty(0, np.int64)


def empty(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> Source:
    view = View(format_of(element_type), dimensions, (0,) * len(dimensions))
    return Source(element_type, view, _NOTHING)


def viewed(node: Node, mapping: IndexMap) -> Node:
    if not mapping.size:
        return empty(node.element_type, mapping.dimensions)
    return _Sinking().view(node, mapping)


def sliced(node: Node, box: Box) -> Node:
    return node if box.dimensions == node.dimensions else viewed(node, IndexMap.slicing(box))


def transposed(node: Node, axes: Iterable[int]) -> Node:
    return viewed(node, IndexMap.transposing(node.dimensions, axes))


def broadcast(node: Node, dimensions: tuple[int, ...]) -> Node:
    """Pair the axes from the last, as NumPy does."""
    if dimensions == node.dimensions:
        return node
    places = range(len(dimensions) - len(node.dimensions), len(dimensions))
    return viewed(node, IndexMap.broadcasting(node.dimensions, dimensions, places))


def reshaped(node: Node, dimensions: tuple[int, ...]) -> Node:
    """Split axes, merge neighbours, and split again. Only merging may fail to be a view."""
    if dimensions == node.dimensions:
        return node
    if not node.size:
        return empty(node.element_type, dimensions)
    # A cut is the row-major stride of an axis. First make the new cuts that fit among the old ones,
    # then merge the axes between neighbouring such cuts, and last make the other new cuts.
    old, new = ({node.size, *row_major_strides(sizes)} for sizes in (node.dimensions, dimensions))
    kept = {cut for cut in new if all(max(cut, own) % min(cut, own) == 0 for own in old)}
    cuts = sorted(old | kept, reverse=True)
    fine = tuple(high // low for high, low in itertools.pairwise(cuts))
    node, limit = viewed(node, IndexMap.splitting(node.dimensions, fine)), len(fine)
    for axis in reversed(range(len(fine))):
        if cuts[axis] in kept:
            node, limit = _Sinking().merge(node, axis, limit - axis), axis
    return viewed(node, IndexMap.splitting(node.dimensions, dimensions))


def taken(node: Node, axis: int, indices: NDArray[np.int64]) -> Node:
    """Take slices along an axis. The indices must be in range, nonnegative and never changed."""
    dimensions = _with(node.dimensions, axis, len(indices))
    if 0 in dimensions:
        return empty(node.element_type, dimensions)
    return _Sinking(indices).take(node, axis)


def converted(node: Node, element_type: PrimitiveType, saturate: bool = False) -> Node:
    if element_type is node.element_type and not saturate:
        return node
    if not node.size:
        return empty(element_type, node.dimensions)
    if type(node) is Assemble:
        parts = tuple(converted(part, element_type, saturate) for part in node.operands)
        return Assemble(element_type, node.dimensions, parts, node.boxes)
    return Cast(element_type, node.dimensions, (node,), saturate)


def assembled(
    element_type: PrimitiveType, dimensions: tuple[int, ...], parts: Iterable[tuple[Box, Node]]
) -> Node:
    """Join parts of this element type, whose boxes are disjoint and cover the result."""
    boxes, nodes = list[Box](), list[Node]()
    for box, node in parts:
        if type(node) is Assemble:
            is_moved = any(box.start)  # the first part is not, so appending in a loop is quick
            boxes += [own.moved_by(box.start) for own in node.boxes] if is_moved else node.boxes
            nodes += node.operands
        elif box.size:
            boxes.append(box)
            nodes.append(node)
    if len(nodes) < 2:
        return nodes[0] if nodes else empty(element_type, dimensions)
    return Assemble(element_type, dimensions, tuple(nodes), tuple(boxes))


def concatenated(nodes: Sequence[Node], axis: int) -> Node:
    start, parts = [0] * len(nodes[0].dimensions), []
    for node in nodes:
        parts.append((Box(tuple(start), node.dimensions), node))
        start[axis] += node.dimensions[axis]
    return assembled(nodes[0].element_type, _with(nodes[0].dimensions, axis, start[axis]), parts)


def stacked(nodes: Sequence[Node]) -> Node:
    """Join nodes of one shape along a new first axis."""
    return concatenated([reshaped(node, (1, *node.dimensions)) for node in nodes], 0)


def padded(node: Node, widths: Sequence[tuple[int, int]], value: Node) -> Node:
    """Put so many copies of a scalar before and after each axis."""
    inner = Box(tuple(before for before, _ in widths), node.dimensions)
    whole = Box.whole(tuple(map(int.__add__, inner.limit, (after for _, after in widths))))
    borders = [(box, broadcast(value, box.dimensions)) for box in whole.without(inner)]
    return assembled(node.element_type, whole.dimensions, [(inner, node), *borders])


def computed(operation: str, element_type: PrimitiveType, *operands: Node) -> Node:
    """Apply an operation in f32 or f64, which holds every value of the one or two operands."""
    first, *others = (_unwidened(operand) for operand in operands)
    if not first.size:
        return empty(element_type, first.dimensions)

    def goes_on(node: Node) -> bool:
        is_formula = isinstance(node, Arithmetic) and len(node.steps) < _LONGEST_FORMULA
        return is_formula and node.element_type is element_type

    if operation in MIRRORED and goes_on(others[0]) and not goes_on(first):
        operation, first, others = MIRRORED[operation], others[0], [first]
    known: tuple[Node, ...] = (first,)
    steps: tuple[tuple[str, int | None], ...] = (("load", 0),)
    if isinstance(first, Arithmetic) and goes_on(first):
        known, steps = first.operands, first.steps
    step = operation, len(known) if others else None
    return Arithmetic(element_type, first.dimensions, (*known, *others), (*steps, step))


def is_exact_in_floats(element_type: PrimitiveType) -> bool:
    """Return whether the type is a float, or is small enough for f32 to hold every value."""
    return element_type.is_floating or (element_type.bits <= 16 and not element_type.is_complex)


def _unwidened(node: Node) -> Node:
    """Drop an exact cast to f32, since a formula widens its operands itself."""
    if isinstance(node, Cast) and node.element_type is PrimitiveType.F32 and not node.saturate:
        (narrow,) = node.operands
        if is_exact_in_floats(narrow.element_type) and narrow.element_type.bits < 32:
            return narrow
    return node


def elementwise_leaves(node: Node) -> Iterator[Node]:
    """Yield the nodes from which this one is computed by casts and arithmetic alone."""
    seen, waiting = {id(node)}, [node]
    while waiting:
        if not isinstance(one := waiting.pop(), Cast | Arithmetic):
            yield one
            continue
        new = {id(operand): operand for operand in one.operands if id(operand) not in seen}
        seen.update(new)
        waiting += new.values()


def check_reads(node: Node) -> None:
    """Refuse a new assembly that reads its sources too often.

    Each part of an assembly is computed on its own, even if they share an operand. So the work can
    double with each level of a graph that has only a few nodes.
    """
    if _count_reads(node) > MOST_NODES:
        raise _too_many_steps()


def _count_reads(node: Node) -> int:
    if isinstance(node, Source):
        return 1
    if (count := vars(node).get("_reads")) is None:
        inputs = elementwise_leaves(node) if isinstance(node, Cast | Arithmetic) else node.inputs
        count = vars(node)["_reads"] = max(sum(map(_count_reads, inputs)), 1)
    return count


def _too_many_steps() -> InvalidValueError:
    return InvalidValueError(
        f"a lazy array has at most {MOST_NODES:,} steps; compute() a part of it first"
    )


def _with(items: tuple[Item, ...], axis: int, item: Item, count: int = 1) -> tuple[Item, ...]:
    return (*items[:axis], item, *items[axis + count :])


def _once(rule: Callable[..., Node]) -> Callable[..., Node]:
    """Memoise a rule, so that a shared node is rewritten once and stays shared."""

    @functools.wraps(rule)
    def remembering(self: _Sinking, node: Node, *arguments: Hashable) -> Node:
        key = rule, id(node), arguments
        if key not in self.done:
            if len(self.done) > MOST_NODES:
                raise _too_many_steps()
            self.done[key] = node, rule(self, node, *arguments)  # holding `node` keeps its id
        return self.done[key][1]

    return remembering


class _Sinking:
    """Push one view, merge or take down the graph to its sources."""

    def __init__(self, indices: NDArray[np.int64] = _NO_INDICES) -> None:
        self.done: dict[Hashable, tuple[Node, Node]] = {}
        self._indices = indices

    @_once
    def view(self, node: Node, mapping: IndexMap) -> Node:
        if mapping.keeps(node.dimensions):
            return node
        if isinstance(node, Source):
            return Source(node.element_type, mapping.applied_to(node.view), node.buffer)
        if isinstance(node, FileSource):
            return replace(node, view=mapping.applied_to(node.view))
        if isinstance(node, Cast | Arithmetic | Gather):
            operands: Any = tuple([self.view(operand, mapping) for operand in node.operands])
            return replace(node, dimensions=mapping.dimensions, operands=operands)
        if isinstance(node, Viewed):
            return self.view(node.operands[0], node.mapping.then(mapping))
        sunk = None
        if type(node) is Assemble:
            sunk = self._view_parts(node, mapping)
        elif isinstance(node, Merged):
            sunk = self._view_merged(node, mapping)
        elif isinstance(node, Take):
            sunk = self._view_taken(node, mapping)
        return sunk or Viewed(node.element_type, mapping.dimensions, (node,), mapping)

    def _view_parts(self, node: Assemble, mapping: IndexMap) -> Node | None:
        """View each part. Return None if the view splits an axis along which the parts lie."""
        bounds, parts = mapping.bounds, []
        for position in node.meeting(bounds):
            box, ranges = node.boxes[position], [range(size) for size in mapping.dimensions]
            for along, (low, high) in enumerate(zip(box.start, box.limit, strict=True)):
                if low <= bounds.start[along] and bounds.limit[along] <= high:
                    continue
                moving = [
                    at for at, axis in enumerate(mapping.axes) if axis.step and axis.along == along
                ]
                if len(moving) > 1:
                    return None
                size, _, step = mapping.axes[moving[0]]
                ranges[moving[0]] = _indices_within(mapping.origin[along], step, size, low, high)
            if all(ranges):
                place = Box(tuple(own.start for own in ranges), tuple(map(len, ranges)))
                inner = mapping.then(IndexMap.slicing(place)).relative_to(box)
                parts.append((place, self.view(node.operands[position], inner)))
        return assembled(node.element_type, mapping.dimensions, parts)

    def _view_merged(self, node: Merged, mapping: IndexMap) -> Node | None:
        """Sink a view that takes the merged axis whole, or never carries between inner axes."""
        (operand,), first, inner = node.operands, node.axis, node.inner
        strides, axes, whole = row_major_strides(inner), [], None
        for size, along, step in mapping.axes:
            if along != first or not step:
                operand_axis = along + len(inner) - 1 if along > first else along
                axes.append(Axis(size, operand_axis, step))
            elif (size, step) == (node.dimensions[first], 1):
                whole = len(axes)
                axes += [Axis(length, first + at, 1) for at, length in enumerate(inner)]
            else:
                at = next(at for at, stride in enumerate(strides) if stride <= abs(step))
                if step % strides[at]:
                    return None
                axes.append(Axis(size, first + at, step // strides[at]))
        corner = [
            mapping.origin[first] // stride % size
            for stride, size in zip(strides, inner, strict=True)
        ]
        sunk = IndexMap.of((*mapping.origin[:first], *corner, *mapping.origin[first + 1 :]), axes)
        if sunk.bounds.intersection(Box.whole(operand.dimensions)) != sunk.bounds:
            return None
        found = self.view(operand, sunk)
        return found if whole is None else self.merge(found, whole, len(inner))

    def _view_taken(self, node: Take, mapping: IndexMap) -> Node | None:
        """Sink a view unless it splits the taken axis. A slice of that axis slices the indices."""
        (operand,) = node.operands
        origin, axes = mapping
        first = origin[node.axis]
        moving = [at for at, axis in enumerate(axes) if axis.step and axis.along == node.axis]
        if not moving:
            start = _with(origin, node.axis, int(node.indices[first]))
            return self.view(operand, IndexMap(start, axes))
        if len(moving) > 1:
            return None
        (at,) = moving
        size, _, step = axes[at]
        whole = Axis(operand.dimensions[node.axis], node.axis, 1)
        inner = self.view(operand, IndexMap.of(_with(origin, node.axis, 0), _with(axes, at, whole)))
        indices = node.indices[first::step][:size]
        return Take(node.element_type, mapping.dimensions, (inner,), at, indices)

    @_once
    def merge(self, node: Node, axis: int, count: int) -> Node:
        if count == 1:
            return node
        inner = node.dimensions[axis : axis + count]
        dimensions = _with(node.dimensions, axis, math.prod(inner), count)
        if sum(size > 1 for size in inner) < 2:
            return self.view(node, IndexMap.splitting(node.dimensions, dimensions))
        if isinstance(node, Source | FileSource) and not node.view.tiling:
            if (step := _common_step(inner, node.view.strides[axis : axis + count])) is not None:
                strides = _with(node.view.strides, axis, step, count)
                view = node.view._replace(dimensions=dimensions, strides=strides)
                return replace(node, view=view)
        elif isinstance(node, Cast | Arithmetic | Gather):
            operands: Any = tuple([self.merge(operand, axis, count) for operand in node.operands])
            if not isinstance(node, Gather) or all(type(one) is Source for one in operands):
                return replace(node, dimensions=dimensions, operands=operands)
        elif isinstance(node, Viewed):
            origin, axes = node.mapping
            _, alongs, steps = zip(*axes[axis : axis + count], strict=True)
            moved = {along for along, step in zip(alongs, steps, strict=True) if step}
            if len(moved) < 2 and (step := _common_step(inner, steps)) is not None:
                merged = Axis(dimensions[axis], max(moved, default=0), step)
                mapping = IndexMap.of(origin, _with(axes, axis, merged, count))
                return self.view(node.operands[0], mapping)
        elif type(node) is Assemble and all(
            box.dimensions[axis + 1 : axis + count] == inner[1:] for box in node.boxes
        ):
            row, parts = math.prod(inner[1:]), []
            for (start, _), operand in zip(node.boxes, node.operands, strict=True):
                part = self.merge(operand, axis, count)
                parts.append(
                    (Box(_with(start, axis, start[axis] * row, count), part.dimensions), part)
                )
            return assembled(node.element_type, dimensions, parts)
        return Merged(node.element_type, dimensions, (node,), axis, count)

    @_once
    def take(self, node: Node, axis: int) -> Node:
        indices = self._indices
        dimensions = _with(node.dimensions, axis, len(indices))
        if can_gather(node):
            return _gathered(node, axis, indices)
        if isinstance(node, Cast | Arithmetic):
            operands = tuple([self.take(operand, axis) for operand in node.operands])
            return replace(node, dimensions=dimensions, operands=operands)
        if isinstance(node, Take) and node.axis == axis:
            return replace(node, dimensions=dimensions, indices=node.indices[indices])
        if isinstance(node, Merged) and node.axis != axis:
            operand_axis = axis + node.count - 1 if axis > node.axis else axis
            inner = self.take(node.operands[0], operand_axis)
            return self.merge(inner, node.axis, node.count)
        if isinstance(node, Merged):
            (source,) = node.operands
            if isinstance(source, Source) and not source.view.tiling:
                return _gathered_across(source, axis, node.count, indices)
        if type(node) is Assemble and all(
            box.dimensions[axis] == node.dimensions[axis] for box in node.boxes
        ):
            parts = [self.take(operand, axis) for operand in node.operands]
            boxes = (
                Box(box.start, part.dimensions) for box, part in zip(node.boxes, parts, strict=True)
            )
            return assembled(node.element_type, dimensions, zip(boxes, parts, strict=True))
        return Take(node.element_type, dimensions, (node,), axis, indices)


def _indices_within(origin: int, step: int, size: int, low: int, high: int) -> range:
    """Return each i below `size` for which `low <= origin + i * step < high`."""
    if step < 0:
        origin, step, low, high = -origin, -step, 1 - high, 1 - low
    return range(max(-((origin - low) // step), 0), min(-((origin - high) // step), size))


def _common_step(sizes: Sequence[int], steps: Sequence[int]) -> int | None:
    """Return the step of a single axis that runs through all these axes, if there is one."""
    strides = row_major_strides(tuple(sizes))
    moving = [
        (step, stride) for size, step, stride in zip(sizes, steps, strides, strict=True) if size > 1
    ]
    least = moving[-1][0]
    return least if all(step == least * stride for step, stride in moving) else None


def can_gather(node: Node) -> TypeGuard[Source | Gather]:
    return isinstance(node, Gather) or (isinstance(node, Source) and not node.view.tiling)


class Lookup(NamedTuple):
    """A lookup is a gather's table of indices, with the size and stride of the axis that they
    choose from.
    """

    table: Source
    size: int
    stride: int

    @property
    def indices(self) -> NDArray[np.int64]:
        """Return the table, cut to a size of 1 along each axis on which it is broadcast."""
        key = (slice(None if step else 1) for step in self.table.view.strides)
        return self.table.numbers[(*key, ...)]

    def holding(self, indices: NDArray[np.int64], dimensions: tuple[int, ...]) -> Lookup:
        """Return this lookup with other indices, broadcast to these dimensions."""
        table = Source.of_numbers(indices)
        view = table.view.broadcast(dimensions, tuple(range(len(dimensions))))
        return self._replace(table=replace(table, view=view))


def lookups_of(node: Source | Gather) -> tuple[Source, list[Lookup]]:
    """Take a gather apart. A source is a gather without lookups."""
    if isinstance(node, Source):
        return node, []
    source, *tables = node.operands
    return source, [Lookup(table, *axis) for table, axis in zip(tables, node.taken, strict=True)]


def gather_of(source: Source, lookups: Sequence[Lookup]) -> Gather:
    operands = source, *(lookup.table for lookup in lookups)
    axes = tuple((lookup.size, lookup.stride) for lookup in lookups)
    return Gather(source.element_type, source.dimensions, operands, axes)


def _table(indices: NDArray[np.int64], axis: int, dimensions: tuple[int, ...]) -> Source:
    vector = Source.of_numbers(indices)
    return replace(vector, view=vector.view.broadcast(dimensions, (axis,)))


def _repeating(source: Source, axis: int, size: int, count: int = 1) -> Source:
    """Replace some axes by one that stays at their first element."""
    view = source.view
    sizes, strides = _with(view.dimensions, axis, size, count), _with(view.strides, axis, 0, count)
    return replace(source, view=view._replace(dimensions=sizes, strides=strides))


def _gathered(node: Source | Gather, axis: int, indices: NDArray[np.int64]) -> Gather:
    """Take along an axis. If tables vary along it, take from them; otherwise add a new table."""
    source, lookups = lookups_of(node)
    size, stride = node.dimensions[axis], source.view.strides[axis]
    first = _repeating(source, axis, len(indices))
    # Drop the lookups that no longer affect any address, or they would pile up.
    lookups = [lookup for lookup in lookups if lookup.stride or any(lookup.table.view.strides)]
    for at, lookup in enumerate(lookups):
        if lookup.table.view.strides[axis] and size > 1:
            lookups[at] = lookup.holding(lookup.indices.take(indices, axis), first.dimensions)
        else:
            lookups[at] = lookup._replace(table=_repeating(lookup.table, axis, len(indices)))
    # Without a table, repeated indices into an axis of size 1 would look like a broadcast, which
    # cannot be a target.
    if stride or not lookups or (size == 1 and len(indices) > 1):
        lookups.append(Lookup(_table(indices, axis, first.dimensions), size, stride))
    return gather_of(first, lookups)


def _gathered_across(source: Source, axis: int, count: int, indices: NDArray[np.int64]) -> Gather:
    """Take along `count` axes at once. The indices count their elements in row-major order."""
    first = _repeating(source, axis, len(indices), count)
    sizes, strides = (own[axis : axis + count] for own in (source.dimensions, source.view.strides))
    tables = [_table(own, axis, first.dimensions) for own in np.unravel_index(indices, sizes)]
    return gather_of(first, list(map(Lookup, tables, sizes, strides)))
