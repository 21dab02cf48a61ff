"""Complete the chosen orders to layouts, with tiles and the other options.

An array keeps the options that it has, unless it is pinned to others. Pinned options spread to all
that is the same memory and, where that saves a copy, into loops, back to producers, and across the
transposes and reshapes that then move nothing.
"""

import functools
from dataclasses import replace

from xlarray.hlo.analysis.trees import Tree, components
from xlarray.hlo.ir import Instruction
from xlarray.hlo.layouts.demands import has_options
from xlarray.hlo.layouts.graph import Graph
from xlarray.hlo.layouts.orders import Order, Rearrangement, keeps_offsets
from xlarray.hlo.opcodes import LayoutFamily, opcode_row
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, layout_of

_WRITES_ITS_OWN_LAYOUT = (
    LayoutFamily.ROW_MAJOR,
    LayoutFamily.INFEED,
    LayoutFamily.CHANNEL,
    LayoutFamily.CONTINUING,
)


class Layouts:
    def __init__(self, graph: Graph, orders: list[Order]) -> None:
        self.graph, self.orders = graph, orders
        self.exact: dict[int, Layout] = {}
        self.group_of = components(len(graph.nodes), graph.shared)
        self.groups: dict[int, list[int]] = {}
        self.settled: set[int] = set()
        for node in dict.fromkeys(node for pair in graph.shared for node in pair):
            self.groups.setdefault(self.group_of[node], []).append(node)

        pins = [pin for pin in graph.pins if pin.is_exact]
        for pin in pins:
            self.exact.setdefault(pin.node, pin.layout)
        reached = [node for pin in pins for node in (pin.node, *self.settle(pin.node, pin.layout))]
        self.across: dict[int, tuple[int, Rearrangement]] = {}
        """For each side of a transpose or reshape, the other."""
        for op, source, target in graph.moves:
            if op.opcode != "copy":
                move = Rearrangement.of(op, graph.nodes[source].shape, graph.nodes[target].shape)
                self.across |= {source: (target, move), target: (source, move.reversed())}
        neighbours = self.neighbours()
        for node in reached:
            for other in neighbours.get(node, ()):
                reached += self.settle(other, self.reordered(node, other))
            if node in self.across:
                reached += self.cross(node)
        for first, *_ in self.groups.values():
            self.settle(first, layout_of(_laid_out(graph.nodes[first].shape, orders[first])))

    def settle(self, node: int, layout: Layout) -> list[int]:
        """Give a layout to those of a node's group that have none, and return them."""
        group = self.groups.get(self.group_of[node], [node])
        if self.group_of[node] in self.settled:
            return []
        self.settled.add(self.group_of[node])
        found = [member for member in group if member not in self.exact]
        self.exact.update(dict.fromkeys(found, layout))
        return found

    def reordered(self, node: int, other: int) -> Layout:
        """Return the layout of `node`, with the order of `other`."""
        layout, order = self.exact[node], self.orders[other]
        return layout if layout.minor_to_major == order else replace(layout, minor_to_major=order)

    def cross(self, node: int) -> list[int]:
        (other, move), layout = self.across[node], self.exact[node]
        if layout.memory_space or not has_options(layout):
            return []
        here, there = (self.graph.nodes[side].shape for side in (node, other))
        carried = self.reordered(node, other)
        is_free = keeps_offsets(move, _laid_out(here, layout), _laid_out(there, carried))
        return self.settle(other, carried) if is_free else []

    def neighbours(self) -> dict[int, list[int]]:
        """Map each node to the nodes that can take its options instead of being copied."""
        found: dict[int, list[int]] = {}
        for use, buffer in self.graph.buffer_of.items():
            if use in self.across:  # even if a copy comes between, since that keeps the options
                found.setdefault(buffer, []).append(use)
            if self.orders[use] != self.orders[buffer]:
                continue
            op = self.graph.nodes[buffer].owner
            assert isinstance(op, Instruction)
            if self.group_of[use] in self.groups:
                found.setdefault(buffer, []).append(use)
            if opcode_row(op.opcode).family not in _WRITES_ITS_OWN_LAYOUT:
                found.setdefault(use, []).append(buffer)
        return found

    def applied(self, tree: Tree, shape: Shape) -> Shape:
        if isinstance(tree, int):
            layout = self.exact.get(tree) or self.orders[tree]
            is_unchanged = shape.layout and shape.layout.minor_to_major == layout
            return shape if is_unchanged else _laid_out(shape, layout)
        members = tuple(map(self.applied, tree, shape.elements))
        return shape if members == shape.elements else Shape.from_elements(members)


@functools.lru_cache(maxsize=4096)
def _laid_out(array: Shape, layout: Layout | Order) -> Shape:
    if not isinstance(layout, Layout):
        layout = replace(layout_of(array), minor_to_major=layout)
    return array.replace(layout=layout)
