"""Check that a module's layouts are legal. Only the order of the axes is compared."""

from collections.abc import Iterator
from itertools import chain

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.trees import arrays, leaves
from xlarray.hlo.layouts.graph import Graph
from xlarray.hlo.layouts.orders import order_of, order_text
from xlarray.hlo.opcodes import LayoutFamily, opcode_row


def check_layouts(graph: Graph) -> None:
    if fault := next(chain(mismatches(graph), unmet(graph)), None):
        raise InvalidValueError(fault)


def mismatches(graph: Graph) -> Iterator[str]:
    """Describe each pair of places that must share a layout, and do not."""
    for op in graph.assigned():
        if opcode_row(op.opcode).family is not LayoutFamily.FORWARDING:
            continue
        for node, array in zip(leaves(graph.values[op]), arrays(op.shape), strict=True):
            if order_of(array) != order_of(graph.nodes[node].shape):
                passed = f"{op.name} passes it on as {order_text(order_of(array))}"
                yield f"{_stated(graph, node)}, but {passed}"
    for one, other in graph.ties:
        if order_of(graph.nodes[one].shape) != order_of(graph.nodes[other].shape):
            yield f"{_stated(graph, one)} and {_stated(graph, other)}, but they must share a layout"


def unmet(graph: Graph) -> Iterator[str]:
    """Describe each place that must have a given layout, and has another."""
    for node, layout, reason, _ in graph.pins:
        if order_of(graph.nodes[node].shape) != layout.minor_to_major:
            wanted = order_text(layout.minor_to_major)
            yield f"{_stated(graph, node)}, but must be {wanted} {reason}"


def _stated(graph: Graph, node: int) -> str:
    return f"{graph.describe(node)} is {order_text(order_of(graph.nodes[node].shape))}"
