"""Reduce the graph to an optimisation problem: tied nodes become one variable, valued in orders."""

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.trees import components
from xlarray.hlo.layouts.graph import Graph, Pin
from xlarray.hlo.layouts.orders import Order, Rearrangement, order_text


class Problem:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.reshapes: list[tuple[Rearrangement, int, int]] = []
        """Transposes and reshapes, each with its operand's and its result's node."""
        ties = list(graph.ties)
        for op, source, target in graph.moves:
            if op.opcode == "copy":
                # It costs what an inserted copy would, and stands in for that one.
                ties.append((source, target))
            else:
                move = Rearrangement.of(op, graph.nodes[source].shape, graph.nodes[target].shape)
                self.reshapes.append((move, source, target))

        self.variable_of = components(len(graph.nodes), ties)
        self.ranks = [0] * (max(self.variable_of, default=-1) + 1)
        for node, variable in zip(graph.nodes, self.variable_of, strict=True):
            self.ranks[variable] = node.shape.rank

        self.uses_of: dict[int, list[int]] = {}
        for use, buffer in graph.buffer_of.items():
            self.uses_of.setdefault(buffer, []).append(use)

        self.required: dict[int, Order] = {}
        first: dict[int, Pin] = {}
        for pin in graph.pins:
            variable, order = self.variable_of[pin.node], pin.layout.minor_to_major
            other = first.setdefault(variable, pin)
            if self.required.setdefault(variable, order) != order:
                raise InvalidValueError(
                    f"no layouts are legal: {self._demand(other)}, {self._demand(pin)}, "
                    f"and no copy can come between them"
                )

    def _demand(self, pin: Pin) -> str:
        order = order_text(pin.layout.minor_to_major)
        return f"{self.graph.describe(pin.node)} must be {order} {pin.reason}"
