"""Build the graph of what makes layouts legal, with one rule for each family of opcodes."""

from collections.abc import Callable, Collection, Iterable

from xlarray.hlo import attributes
from xlarray.hlo.analysis.trees import Tree, arrays, leaves, subtree
from xlarray.hlo.asynchronous import result_path, stage_of
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.layouts.demands import Constraint, Demands, checked_constraints, has_options
from xlarray.hlo.layouts.graph import (
    BY_THE_ENTRY_LAYOUT,
    Graph,
    Mode,
    Modes,
    Pin,
    computation_modes,
)
from xlarray.hlo.opcodes import LayoutFamily, opcode_row
from xlarray.shape.layout import row_major
from xlarray.shape.shape import Shape, layout_of


def build_graph(
    module: Module,
    constraints: Iterable[Constraint] = (),
    free: Collection[int | str] = (),
    modes: Modes | None = None,
) -> Graph:
    """Build the layout graph of a module, whose shapes must have been checked."""
    rules = _Rules(Graph(module, modes or computation_modes(module)))
    hooks = [
        (constraint, f"by {getattr(constraint, '__name__', type(constraint).__name__)}")
        for constraint in checked_constraints(constraints)
    ]
    graph = rules.graph
    for computation in module.computations:
        mode = graph.modes[computation]
        if mode is Mode.SCALAR:
            continue
        for op in computation.instructions:
            graph.define(op, computation)
            if mode is Mode.ASSIGNED:
                # Copies and bitcasts are how constraints get met, so none may apply to them.
                if op.opcode not in ("bitcast", "copy"):
                    for constraint, reason in hooks:
                        constraint(Demands(graph, op, reason, rules.claimed))
                _RULES[opcode_row(op.opcode).family](rules, op)
    rules.join_channels()
    rules.entry(free)
    return graph


class _Rules:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.claimed: set[int] = set()
        """The nodes that a back end has constrained, so that row-major is not assumed."""
        self.channels: dict[object, list[tuple[Instruction, Tree]]] = {}

    def pin(self, tree: Tree, shape: Shape, reason: str) -> None:
        for node, array in zip(leaves(tree), arrays(shape), strict=True):
            layout = layout_of(array)
            is_exact = reason == BY_THE_ENTRY_LAYOUT or has_options(layout)
            self.graph.pins.append(Pin(node, layout, reason, is_exact))

    def entry(self, free: Collection[int | str]) -> None:
        graph, module = self.graph, self.graph.module
        parameters = [graph.values[op] for op in module.entry.parameters]
        result = graph.returned(module.entry)
        for number, shape in enumerate(module.entry_layout.parameters):
            if number not in free:
                self.pin(parameters[number], shape, BY_THE_ENTRY_LAYOUT)
        if "result" not in free:
            self.pin(result, module.entry_layout.result, BY_THE_ENTRY_LAYOUT)
        for number, donated, stored in graph.donations():
            if number in free or "result" in free:
                graph.share(donated, stored)

    def nothing(self, op: Instruction) -> None:
        pass

    def same(self, op: Instruction) -> None:
        graph, result = self.graph, self.graph.values[op]
        if op.opcode == "bitcast-convert" and op.shape.rank != op.operands[0].shape.rank:
            return self.row_major(op)
        if op.operands[-1].shape.is_tuple:  # a select between tuples
            for number in 1, 2:
                graph.share(graph.use(op, number), result)
            return
        first, *others = leaves(result)
        # A vector has only one order. Its tiles may still have a reason, which ties lead to.
        shape = graph.nodes[first].shape
        if shape.rank < 2 and not layout_of(shape).tiles:
            return
        for number, operand in enumerate(op.operands):
            if operand.shape.rank == shape.rank:
                use = graph.use(op, number)
                assert isinstance(use, int)
                graph.ties.append((use, first))
        for other in others:
            graph.tie(first, other)

    def paired(self, op: Instruction) -> None:
        for number, node in enumerate(leaves(self.graph.values[op])):
            self.graph.tie(self.graph.use(op, number), node)

    def passing(self, op: Instruction) -> None:
        self.graph.share(self.graph.use(op, 0), self.graph.values[op])

    def moving(self, op: Instruction) -> None:
        pairs = zip(leaves(self.graph.use(op, 0)), leaves(self.graph.values[op]), strict=True)
        self.graph.moves += [(op, source, target) for source, target in pairs]

    def row_major(self, op: Instruction) -> None:
        graph = self.graph
        uses = [graph.use(op, number) for number in range(len(op.operands))]
        if "operand_layout_constraints" in op.attributes:
            shapes = op._get(attributes.LAYOUT_CONSTRAINTS)
            for tree, shape in zip(uses, shapes, strict=False):
                self.pin(tree, shape, "by its operand_layout_constraints")
            self.pin(graph.values[op], op.shape, "as its custom call states")
        elif op.flag("constrain_layout"):
            for tree, operand in zip(uses, op.operands, strict=True):
                self.pin(tree, operand.shape, "by constrain_layout")
            self.pin(graph.values[op], op.shape, "by constrain_layout")
        else:
            trees = [*uses, graph.values[op]]
            for callee in op.called:
                if graph.modes[callee] is Mode.ASSIGNED:
                    trees += [
                        graph.returned(callee),
                        *map(graph.values.__getitem__, callee.parameters),
                    ]
            for node in leaves(tuple(trees)):
                if (rank := graph.nodes[node].shape.rank) and node not in self.claimed:
                    layout = row_major(rank)
                    graph.pins.append(Pin(node, layout, f"as {op.opcode} is row-major"))

    def continuing(self, op: Instruction) -> None:
        """Share the state, since no copy may come between the stages of an async operation."""
        graph, state = self.graph, self.graph.use(op, 0)
        graph.share(graph.values[op.operands[0]], state)
        is_done = stage_of(op.opcode) == "done"
        graph.share(subtree(state, result_path(op)) if is_done else state, graph.values[op])

    def _enter(self, arguments: list[Tree], callee: Computation) -> None:
        for argument, parameter in zip(arguments, callee.parameters, strict=True):
            self.graph.share(argument, self.graph.values[parameter])

    def call(self, op: Instruction) -> None:
        graph, callee = self.graph, op.callee("calls" if op.opcode == "fusion" else "to_apply")
        uses = [graph.use(op, number) for number in range(len(op.operands))]
        self._enter(uses, callee)
        graph.share(graph.returned(callee), graph.values[op])
        if graph.modes[callee] is Mode.KEPT:
            inner = (*callee.parameters, callee.root)
            for tree, written in zip((*uses, graph.values[op]), inner, strict=True):
                self.pin(tree, written.shape, "as a custom kernel")
        for stored, number, path in op.aliases:
            graph.tie(subtree(tuple(uses), (number, *path)), subtree(graph.values[op], stored))

    def while_(self, op: Instruction) -> None:
        graph, body = self.graph, op.callee("body")
        for state in graph.use(op, 0), graph.returned(body):
            self._enter([state], body)
            self._enter([state], op.callee("condition"))
            graph.share(state, graph.values[op])

    def conditional(self, op: Instruction) -> None:
        for number, branch in enumerate(op.branches, 1):
            self._enter([self.graph.use(op, number)], branch)
            self.graph.share(self.graph.returned(branch), self.graph.values[op])

    def infeed(self, op: Instruction) -> None:
        self.pin(self.graph.values[op], op.shape, "as the infeed delivers it")

    def outfeed(self, op: Instruction) -> None:
        shape = op._get(attributes.OUTFEED_SHAPE, op.operands[0].shape)
        self.pin(self.graph.use(op, 0), shape, "as the outfeed expects it")

    def channel(self, op: Instruction) -> None:
        graph, result = self.graph, self.graph.values[op]
        if op.opcode == "send-done":
            return
        data = subtree(result, (0,))
        if op.opcode == "send":
            graph.share(graph.use(op, 0), data)
        elif op.opcode == "recv-done":
            data = result  # whether or not a token follows the data
            graph.share(subtree(graph.use(op, 0), (0,)), data)
        start = op.operands[0] if op.opcode == "recv-done" else op
        self.channels.setdefault(op.attributes.get("channel_id", start), []).append((op, data))

    def join_channels(self) -> None:
        """Give each channel one layout: the written one, if its other end is not in the module."""
        for ends in self.channels.values():
            (first, data), opcodes = ends[0], {op.opcode for op, _ in ends}
            for _, other in ends[1:]:
                self.graph.share(data, other)
            is_whole = {"send", "recv"} <= opcodes and not first.flag("is_host_transfer")
            if not is_whole and self.claimed.isdisjoint(leaves(tuple(tree for _, tree in ends))):
                for node in leaves(data):
                    self.pin(node, self.graph.nodes[node].shape, "by its channel")


_RULES: dict[LayoutFamily, Callable[[_Rules, Instruction], None]] = {
    LayoutFamily.FREE: _Rules.nothing,
    LayoutFamily.FORWARDING: _Rules.nothing,
    LayoutFamily.SAME: _Rules.same,
    LayoutFamily.PAIRED: _Rules.paired,
    LayoutFamily.PASSING: _Rules.passing,
    LayoutFamily.MOVING: _Rules.moving,
    LayoutFamily.ROW_MAJOR: _Rules.row_major,
    LayoutFamily.CALL: _Rules.call,
    LayoutFamily.WHILE: _Rules.while_,
    LayoutFamily.CONDITIONAL: _Rules.conditional,
    LayoutFamily.INFEED: _Rules.infeed,
    LayoutFamily.OUTFEED: _Rules.outfeed,
    LayoutFamily.CHANNEL: _Rules.channel,
    LayoutFamily.CONTINUING: _Rules.continuing,
}
