"""XLA's algorithm spreads the known layouts depth first, and lets the first to arrive win.

Computations are settled one at a time, callees first, so that a callee's choice binds its callers.
In each, the constraints go on a stack, with the result's on top. A use passes its order to its
buffer, a buffer to its uses, and either side of a transpose or reshape gives the other the order
that makes it a bitcast. When the stack is empty, the first buffer that is still open becomes
row-major (a constant keeps its order) and spreads in its turn.
"""

from collections.abc import Callable, Iterable, Iterator

from xlarray.hlo.analysis.trees import leaves
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.layouts.graph import Mode, Owner
from xlarray.hlo.layouts.orders import Order, order_of, row_major_order
from xlarray.hlo.layouts.problem import Problem


def propagate(problem: Problem) -> list[Order]:
    """Choose an order for each variable."""
    graph, propagation = problem.graph, _Propagation(problem)
    nodes_of: dict[Computation, list[int]] = {}
    for number, node in enumerate(graph.nodes):
        nodes_of.setdefault(node.computation, []).append(number)
    for computation in _callees_first(graph.module):
        if graph.modes[computation] is Mode.ASSIGNED:
            propagation.settle(nodes_of.get(computation, []))
    return [
        propagation.orders.get(variable) or row_major_order(rank)
        for variable, rank in enumerate(problem.ranks)
    ]


class _Propagation:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.graph = problem, problem.graph
        self.orders = dict(problem.required)
        for node, layout, _, _ in self.graph.preferences:
            self.orders.setdefault(problem.variable_of[node], layout.minor_to_major)
        self.rules: dict[int, list[tuple[int, Callable[[Order], Order | None]]]] = {}
        for source, target, rule in self.graph.suggestions:
            self.rules.setdefault(source, []).append((target, rule))
        for move, source, target in problem.reshapes:
            self.rules.setdefault(source, []).append((target, move.follow))
            self.rules.setdefault(target, []).append((source, move.reversed().follow))
        self.members: dict[int, list[int]] = {}
        self.stack: list[int] = []
        self.tuples_spread: set[tuple[Owner, int]] = set()

    def settle(self, nodes: list[int]) -> None:
        variable_of = self.problem.variable_of
        self.members = {}
        for node in nodes:
            self.members.setdefault(variable_of[node], []).append(node)
        self.stack = [variable for variable in self.members if variable in self.orders]
        for variable in list(self.stack):
            self.follow_rules(variable)
        self.drain()
        for node in nodes:
            _, owner, operand, _, shape = self.graph.nodes[node]
            if operand is None and variable_of[node] not in self.orders:
                is_constant = isinstance(owner, Instruction) and owner.opcode == "constant"
                order = order_of(shape) if is_constant else row_major_order(shape.rank)
                self.offer(variable_of[node], order)
                self.drain()

    def offer(self, variable: int, order: Order) -> None:
        if variable not in self.orders:
            self.orders[variable] = order
            self.stack.append(variable)
            self.follow_rules(variable)

    def follow_rules(self, variable: int) -> None:
        """Apply a variable's rules at once, before an order from elsewhere can spoil a bitcast."""
        pending = [variable]
        while pending:
            variable = pending.pop()
            for node in self.members[variable]:
                for target, rule in self.rules.get(node, ()):
                    other = self.problem.variable_of[target]
                    if other not in self.orders and (order := rule(self.orders[variable])):
                        self.orders[other] = order
                        self.stack.append(other)
                        pending.append(other)

    def drain(self) -> None:
        variable_of, buffer_of = self.problem.variable_of, self.graph.buffer_of
        while self.stack:
            variable = self.stack.pop()
            order, nodes = self.orders[variable], self.members[variable]
            for node in nodes:
                for use in self.problem.uses_of.get(node, ()):
                    self.offer(variable_of[use], order)
            uses = (use for node in nodes if node in buffer_of for use in self.with_tuple(node))
            for use in uses:
                if known := self.orders.get(variable_of[use]):
                    self.offer(variable_of[buffer_of[use]], known)

    def with_tuple(self, use: int) -> Iterable[int]:
        """Return a use with the rest of its tuple: they spread together, and the first wins."""
        _, owner, operand, path, _ = self.graph.nodes[use]
        if not path or operand is None or (owner, operand) in self.tuples_spread:
            return (use,)
        self.tuples_spread.add((owner, operand))
        return leaves(self.graph.uses[owner, operand])


def _callees_first(module: Module) -> Iterator[Computation]:
    """Yield callees first: a loop's body before its condition, and the largest branch first."""
    seen: set[Computation] = set()
    stack = [(computation, False) for computation in (*module.computations, module.entry)]
    while stack:
        computation, is_ready = stack.pop()
        if is_ready:
            yield computation
        elif computation not in seen:
            seen.add(computation)
            stack.append((computation, True))
            callees = [callee for op in computation._callers for callee in _ranked(op)]
            stack += [(callee, False) for callee in reversed(callees)]


def _ranked(op: Instruction) -> list[Computation]:
    if op.opcode == "while":
        return [op.callee("body"), op.callee("condition")]
    callees = op.branches if op.opcode == "conditional" else op.called
    return sorted(callees, key=lambda callee: -len(callee.instructions))
