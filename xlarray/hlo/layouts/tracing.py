"""Find why each array of a laid-out module has its layout.

Nodes are *linked* where one's layout decides the other's: a buffer and its uses, tied nodes, and
the two sides of a transpose, reshape or copy that leaves every element in its place. Linked nodes
form *regions*, and data moves only at their borders. An *origin* is a node whose layout something
dictates. One breadth-first search, from all origins at once, gives every node its nearest.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

from xlarray.hlo.analysis.trees import UnionFind, leaves, subtree
from xlarray.hlo.ir import Computation, Instruction
from xlarray.hlo.layouts.graph import Graph, Mode, operands_of
from xlarray.hlo.layouts.orders import (
    Rearrangement,
    common_axes,
    keeps_offsets,
    order_of,
)
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, layout_of

# These bound the work for each instruction, and so keep the total time linear.
_LONGEST_TRAIL = 6
_LONGEST_WALK = 256


class Demand(NamedTuple):
    """A demand is the reason for one side's layout."""

    text: str
    """It reads like `parameter 0 is {0,1} by the entry layout`. Both sides number the same axes."""
    origin: Instruction
    layout: Layout
    """The layout at the origin, on the origin's own axes."""
    trail: tuple[Instruction, ...]
    """The first few instructions on the way to the origin."""


class _Trace(NamedTuple):
    """A trace holds the parts of a `Demand`, before the layout is put into its text."""

    node: int
    subject: str
    reason: str
    walk: list[int]


class Crossing(NamedTuple):
    """A crossing is one array of a copy, transpose or reshape."""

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
        """For each origin, why it has its layout."""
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
        """For each node, the next one on the way to its origin."""
        queue = list(self.reasons)
        for node in queue:
            for other, _ in self.links[node]:
                if other not in self.origin_of:
                    self.origin_of[other], self.next_of[other] = self.origin_of[node], node
                    queue.append(other)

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
        if not presumes_kernels:
            return
        for op in graph.assigned():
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
        """Return the dimensions that the texts refer to, and the operand's and result's demands."""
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
        """Find where the result meets the operand again, as in x + x.T, which forces a move."""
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
        """Return a shortest path along links, or an empty one if `end` is far away."""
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


def _listed(dimensions: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, dimensions))}]"
