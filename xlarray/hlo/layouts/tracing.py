"""Why each array of a laid-out module has its layout.

Nodes are *linked* where one's layout decides the other's: a buffer and its uses, tied nodes, and
the two sides of a transpose, reshape or copy that leaves every element in its place. Linked nodes
form *regions*, and data moves only at their borders. An *origin* is a node whose layout something
dictates. One breadth-first search, from all origins at once, gives every node its nearest.

A region whose only origins are entry layouts can change as a whole at no cost. If that makes an
instruction on its border free, the new entry layouts are a *remedy*.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

from xlarray.hlo.analysis.trees import UnionFind, leaves, subtree
from xlarray.hlo.ir import Computation, Instruction, Path
from xlarray.hlo.layouts.graph import BY_THE_ENTRY_LAYOUT, Graph, Mode, operands_of
from xlarray.hlo.layouts.orders import (
    Order,
    Rearrangement,
    common_axes,
    effective_order,
    keeps_offsets,
    order_of,
    order_text,
)
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, layout_of

# These bound the work for each instruction, and so keep the whole linear.
_LONGEST_TRAIL = 6
_LONGEST_WALK = 256
_MOST_CHANGES = 16
_MOST_FLOODS = 8


class Demand(NamedTuple):
    """The reason for one side's layout."""

    text: str
    """`parameter 0 is {0,1} by the entry layout`. Both sides' texts number the same axes."""
    origin: Instruction
    layout: Layout
    """The one at the origin, on its own axes."""
    trail: tuple[Instruction, ...]
    """The first few instructions on the way there."""


class EntryLayout(NamedTuple):
    """A new layout for an array of an entry parameter or, if `parameter` is None, of the result."""

    parameter: int | None
    path: Path
    layout: Layout

    def __str__(self) -> str:
        name = "the result" if self.parameter is None else f"parameter {self.parameter}"
        return (
            f"{name} {order_text(self.path)} as {self.layout}"
            if self.path
            else f"{name} as {self.layout}"
        )


class _Trace(NamedTuple):
    """A demand, but for the layout in its text."""

    node: int
    subject: str
    reason: str
    walk: list[int]


class Crossing(NamedTuple):
    """One array of a copy, transpose or reshape."""

    op: Instruction
    source: int
    target: int
    move: Rearrangement
    changes_offsets: bool


class Tracer:
    def __init__(self, graph: Graph, presumes_kernels: bool) -> None:
        """With `presumes_kernels`, a dot or the like is taken to need the layouts that it has."""
        self.graph = graph
        self.reasons: dict[int, str] = {}
        """The origins."""
        self._find_origins(presumes_kernels)
        self.links: list[list[tuple[int, Rearrangement | None]]] = [[] for _ in graph.nodes]
        self.crossings: list[Crossing] = []
        self._regions = UnionFind(len(graph.nodes))
        self._find_links()

        self.region_of = self._regions.numbered()
        self.origins_in: dict[int, list[int]] = {}
        for node in self.reasons:
            self.origins_in.setdefault(self.region_of[node], []).append(node)
        self.origin_of = {node: node for node in self.reasons}
        self.next_of: dict[int, int] = {}
        """A step towards the origin."""
        queue = list(self.reasons)
        for node in queue:
            for other, _ in self.links[node]:
                if other not in self.origin_of:
                    self.origin_of[other], self.next_of[other] = self.origin_of[node], node
                    queue.append(other)
        self.floods: dict[int, list[tuple[dict[int, Order], bool]]] = {}

    def _shape(self, node: int) -> Shape:
        return self.graph.nodes[node].shape

    def _find_origins(self, presumes_kernels: bool) -> None:
        graph = self.graph
        for node, layout, reason, _ in graph.pins:
            owner = graph.nodes[node].owner
            if not (isinstance(owner, Instruction) and owner.opcode == "copy-start"):
                # A back end that did not follow our rule had one of its own.
                is_met = order_of(self._shape(node)) == layout.minor_to_major
                self.reasons[node] = self.reasons.get(node, reason if is_met else "")
        for op in graph.assigned() if presumes_kernels else ():
            is_closed = any(graph.modes[callee] is Mode.FUSED for callee in op.called)
            if is_closed or opcode_row(op.opcode).is_kernel:
                uses = (graph.use(op, number) for number in range(len(op.operands)))
                for node in leaves((*uses, graph.values[op])):
                    self.reasons.setdefault(node, "")

    def _find_links(self) -> None:
        graph, moves = self.graph, list(self.graph.moves)
        pairs = [*graph.ties, *graph.buffer_of.items()]
        for _, donated, stored in graph.donations():
            pairs += zip(leaves(donated), leaves(stored), strict=False)
        for op in graph.assigned():
            if op.opcode == "copy-start":
                sides = leaves(graph.use(op, 0)), leaves(subtree(graph.values[op], (0,)))
                moves += [(op, source, target) for source, target in zip(*sides, strict=True)]
        orders = [order_of(node.shape) for node in graph.nodes]
        for one, other in pairs:
            if orders[one] == orders[other]:
                self._link(one, other, None)

        for op, source, target in moves:
            old, new = self._shape(source), self._shape(target)
            move = Rearrangement.of(op, old, new)
            is_free = op.opcode == "bitcast" or keeps_offsets(move, old, new)
            self.crossings.append(Crossing(op, source, target, move, not is_free))
            if not is_free:
                continue
            if min(old.true_rank, new.true_rank) > 1:
                self._link(source, target, move)
            elif old.true_rank > 1:
                self.reasons.setdefault(source, "to flatten it for free")
            elif new.true_rank > 1:
                self.reasons.setdefault(target, "from a flat array")

    def _link(self, one: int, other: int, move: Rearrangement | None) -> None:
        self._regions.join(one, other)
        self.links[one].append((other, move))
        self.links[other].append((one, move and move.reversed()))

    def demands(self, crossing: Crossing) -> tuple[tuple[int, ...] | None, tuple[Demand, ...]]:
        """What decides the operand's layout and the result's, and the dimensions of their texts."""
        op, source, target, move, _ = crossing
        sides = self._shape(source), self._shape(target)
        layouts = [layout_of(side) for side in sides]
        dimensions = None
        if common := common_axes(move, *map(order_of, sides)):
            dimensions, *orders = common
            layouts = [replace(a, minor_to_major=b) for a, b in zip(layouts, orders, strict=True)]
        demands = []
        for trace, layout, side in zip(self._traces(crossing), layouts, sides, strict=True):
            text, origin = str(layout), self._shape(trace.node)
            if dimensions is None:
                text += f" on {_listed(side.dimensions)}"
            elif layouts[0] == layouts[1]:  # the same tiles lie over other dimensions
                text += f" over {_listed(side.dimensions)}"
            if order_of(origin) != layout.minor_to_major:
                text += f", which is {layout_of(origin)} on its own axes,"
            demands.append(self._stated(trace, text, op))
        return dimensions, tuple(demands)

    def _traces(self, crossing: Crossing) -> tuple[_Trace, _Trace]:
        _, source, target, _, _ = crossing
        first, second = self._trace(source), self._trace(target)
        if self.region_of[source] == self.region_of[target] and (met := self._meeting(crossing)):
            return first, met
        if self._origin(first) is self._origin(second):
            return self._trace(source, is_precise=True), self._trace(target, is_precise=True)
        return first, second

    def _trace(self, start: int, is_precise: bool = False) -> _Trace:
        graph, shape = self.graph, self._shape(start)
        if start not in self.origin_of or (shape.true_rank < 2 and not layout_of(shape).tiles):
            node = graph.buffer_of.get(start, start)
            why = "as it is flat" if shape.true_rank < 2 else "though nothing requires that"
            return _Trace(node, f"{graph.describe(node)} is", why, [])
        node = self.origin_of[start]
        (_, owner, operand, _, _), why = graph.nodes[node], self.reasons[node]
        if isinstance(owner, Computation) or owner.opcode == "parameter":
            subject = f"{graph.describe(node)} is"
        elif operand is None:
            subject = f"{owner.name} gives"
        else:
            subject = f"{owner.name} needs"
            why = f"for operand {operand} {why}" if is_precise else why
        walk = [start]
        while walk[-1] != node and len(walk) < _LONGEST_WALK:
            walk.append(self.next_of[walk[-1]])
        return _Trace(node, subject, why, walk)

    def _meeting(self, crossing: Crossing) -> _Trace | None:
        """Where the result meets the operand again, as in x + x.T, so that one has to move."""
        graph, way = self.graph, self._way(crossing.target, crossing.source)
        for place, (node, following) in enumerate(pairwise(way)):
            _, owner, operand, _, _ = graph.nodes[node]
            if operand is not None and graph.buffer_of[node] == following:
                subject = owner.name if isinstance(owner, Instruction) else graph.describe(node)
                why = f"to match {operands_of(owner)[operand].name}"
                return _Trace(node, f"{subject} needs", why, way[:place])
        for place, (node, following) in enumerate(pairwise(way)):
            if isinstance(graph.nodes[node].owner, Computation):
                subject, why = f"{graph.describe(node)} is", f"to match {graph.describe(following)}"
                return _Trace(node, subject, why, way[:place])
        return None

    def _way(self, start: int, end: int) -> list[int]:
        """A shortest one along links, or none if `end` is far."""
        before, queue = {start: start}, [start]
        steps = ((node, other) for node in queue for other, _ in self.links[node])
        for node, other in islice(steps, _LONGEST_WALK):
            if other not in before:
                before[other] = node
                queue.append(other)
            if other == end:
                way = [end]
                while way[-1] != start:
                    way.append(before[way[-1]])
                return way[::-1]
        return []

    def _origin(self, trace: _Trace) -> Instruction:
        owner = self.graph.nodes[trace.node].owner
        return owner.root if isinstance(owner, Computation) else owner

    def _stated(self, trace: _Trace, layout: str, op: Instruction) -> Demand:
        nodes = self.graph.nodes
        owners = dict.fromkeys(nodes[step].owner for step in trace.walk)
        ends = op, nodes[trace.node].owner
        trail = [owner for owner in owners if isinstance(owner, Instruction) and owner not in ends]
        text = f"{trace.subject} {layout} {trace.reason}".rstrip(", ")
        own = layout_of(self._shape(trace.node))
        return Demand(text, self._origin(trace), own, tuple(trail[:_LONGEST_TRAIL]))

    def remedies(self, crossing: Crossing) -> Iterator[tuple[EntryLayout, ...]]:
        _, source, target, move, _ = crossing
        if self.region_of[source] != self.region_of[target]:
            for near, far, way in (source, target, move.reversed()), (target, source, move):
                if remedy := self._remedy(near, far, way):
                    yield remedy

    def _remedy(self, near: int, far: int, move: Rearrangement) -> tuple[EntryLayout, ...]:
        """The entry layouts with which `near` would be stored as `far` is."""
        origins = self.origins_in.get(self.region_of[near], [])
        if not 0 < len(origins) <= _MOST_CHANGES or not self._are_entry_layouts(origins):
            return ()
        old, wanted = self._shape(near), self._shape(far)
        order = self._across(move, order_of(wanted), far, near)
        orders = self._flood(near, order) if order is not None else None
        if orders is None:
            return ()
        own, other = layout_of(old), layout_of(wanted)
        options = "tiles", "tail_padding_alignment_in_elements", "element_size_in_bits"
        changes = {key: getattr(other, key) for key in options}
        changes = {key: value for key, value in changes.items() if value != getattr(own, key)}
        found = []
        for node in origins:
            _, owner, _, path, shape = self.graph.nodes[node]
            if changes and shape.element_type is not old.element_type:
                return ()  # another type would have other tiles, and we cannot know which
            layout = replace(layout_of(shape), minor_to_major=orders[node], **changes)
            if layout != layout_of(shape):
                number = owner.parameter_number if isinstance(owner, Instruction) else None
                found.append(EntryLayout(number, path, layout))
        return tuple(found)

    def _are_entry_layouts(self, origins: list[int]) -> bool:
        return all(self.reasons[node] == BY_THE_ENTRY_LAYOUT for node in origins)

    def _across(
        self, move: Rearrangement | None, order: Order, start: int, end: int
    ) -> Order | None:
        if move is None:
            return order
        is_tiled = any(layout_of(self._shape(node)).tiles for node in (start, end))
        return None if is_tiled and not move.keeps_axes else move.follow(order)

    def _flood(self, start: int, order: Order) -> dict[int, Order] | None:
        """The orders of the whole region, if it stays free of moves when `start` has this one."""
        floods = self.floods.setdefault(self.region_of[start], [])
        for orders, is_whole in floods:
            if orders.get(start) == order:
                return orders if is_whole else None
        if len(floods) == _MOST_FLOODS:
            return None
        orders, queue = {start: order}, [start]
        floods.append((orders, False))
        for node in queue:
            for other, move in self.links[node]:
                found, sizes = self._across(move, orders[node], node, other), self._shape(other)
                if found is None:
                    return None
                if other not in orders:
                    orders[other] = found
                    queue.append(other)
                elif effective_order(sizes.dimensions, orders[other]) != effective_order(
                    sizes.dimensions, found
                ):
                    return None
        floods[-1] = orders, True
        return orders


def _listed(dimensions: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, dimensions))}]"
