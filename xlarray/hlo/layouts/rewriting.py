"""Build the module that has the chosen layouts, with a copy wherever a use needs one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from xlarray.hlo.analysis.trees import Tree, leaves, subtree
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.layouts.graph import Graph, Mode, Owner, operands_of
from xlarray.hlo.layouts.options import Layouts
from xlarray.hlo.layouts.orders import Order, effective_order, order_of
from xlarray.hlo.names import Names
from xlarray.hlo.shape_text import shape_text
from xlarray.shape.layout import HOST_MEMORY
from xlarray.shape.shape import Shape, joined, layout_of


def rewrite(graph: Graph, orders: list[Order]) -> Module:
    """Return the graph's module with `orders`, which has an order for each node."""
    module, layouts = graph.module, Layouts(graph, orders)
    names = Names(op.name for op in module.instructions())
    done: dict[Computation, Computation] = {}
    for computation in module.computations:
        if graph.modes[computation] is Mode.SCALAR:
            done[computation] = computation
        else:
            done[computation] = _Rewriter(layouts, names, done, computation).run()
    entry = done[module.entry]
    *parameters, result = (
        shape_text(op.shape, op.buffers) for op in (*entry.parameters, entry.root)
    )
    header = {"entry_computation_layout": f"{{({joined(parameters)})->{result}}}"}
    return replace(
        module,
        computations=tuple(done.values()),
        entry=entry,
        attributes={**module.attributes, **header},
        is_assigned=True,
    )


class _Rewriter:
    def __init__(
        self,
        layouts: Layouts,
        names: Names,
        callees: Mapping[Computation, Computation],
        computation: Computation,
    ) -> None:
        self.layouts, self.graph, self.names = layouts, layouts.graph, names
        self.callees, self.computation = callees, computation
        self.mode = self.graph.modes[computation]
        self.emitted: list[Instruction] = []
        self.new: dict[Instruction, Instruction] = {}
        self.versions: dict[int, dict[Shape, Instruction]] = {}
        """For a buffer, the instructions that hold its values, the original first."""
        self.members: dict[tuple[Instruction, int], Instruction] = {}
        self.packed_for = self._uses_of_tuples()
        self.returned = set(leaves(self.graph.values[computation.root]))

    def _uses_of_tuples(self) -> dict[Instruction, Tree]:
        """Map each `tuple` to its last use, whose layouts it gets. Others may need a new one."""
        found: dict[Instruction, Tree] = {}
        owners: list[Owner] = [self.computation, *reversed(self.computation.instructions)]
        for owner in owners:
            for number, operand in enumerate(operands_of(owner)):
                if operand.opcode == "tuple" and (use := self._use(owner, number, found)):
                    found.setdefault(operand, use)
        return found

    def _use(self, owner: Owner, number: int, tuples: dict[Instruction, Tree]) -> Tree | None:
        if (
            isinstance(owner, Instruction)
            and owner in tuples
            and (owner, number) not in self.graph.uses
        ):
            return subtree(tuples[owner], (number,))
        return self.graph.uses.get((owner, number))

    def run(self) -> Computation:
        for op in self.computation.instructions:
            self.new[op] = self.instruction(op)
        root = self.operand(self.computation, 0)
        return replace(self.computation, instructions=tuple(self.emitted), root=root)

    def instruction(self, op: Instruction) -> Instruction:
        callees = op.callees and {
            key: tuple(self.callees[callee] for callee in group)
            for key, group in op.callees.items()
        }
        if op.opcode == "copy" and op.shape.is_array and self.mode is Mode.ASSIGNED:
            # A copy that is there already does the work of one that would be inserted.
            shape = self.shape(op, ())
            (buffer,) = leaves(self.graph.values[op.operands[0]])
            nearest = self.nearest_version(self.new[op.operands[0]], buffer, shape)
            copy = self.emit(op._with(shape, (self.staged(nearest, shape),), callees))
            self.versions[buffer].setdefault(shape, copy)
            return copy
        operands = tuple([self.operand(op, number) for number in range(len(op.operands))])
        return self.emit(op._with(self.shape(op, operands), operands, callees))

    def shape(self, op: Instruction, operands: tuple[Instruction, ...]) -> Shape:
        tree = self.graph.values[op]
        if self.mode is Mode.KEPT:
            return op.shape
        if op.opcode == "tuple":
            return Shape.from_elements(operand.shape for operand in operands)
        if op.opcode == "get-tuple-element":
            return operands[0].shape.elements[op.integer("index")]
        is_inner = self.mode is Mode.FUSED and self.returned.isdisjoint(leaves(tree))
        if is_inner and op.opcode != "parameter":
            return op.shape if op.opcode == "constant" else op.shape.without_layout()
        return self.layouts.applied(tree, op.shape)

    def operand(self, owner: Owner, number: int) -> Instruction:
        old = operands_of(owner)[number]
        op, use = self.new[old], self._use(owner, number, self.packed_for)
        if use is None:
            return op
        return self.convert(op, self.graph.values[old], self.layouts.applied(use, op.shape))

    def convert(self, op: Instruction, buffers: Tree, shape: Shape) -> Instruction:
        """Return an instruction with the values of `op` in `shape`'s layouts, member by member."""
        if op.shape is shape or op.shape == shape:
            return op
        if isinstance(buffers, int):
            nearest = self.nearest_version(op, buffers, shape)
            if nearest.shape != shape:
                source = self.staged(nearest, shape)
                nearest = self.versions[buffers][shape] = self.add("copy", shape, (source,), op)
            return nearest
        members = []
        for index, (tree, wanted) in enumerate(zip(buffers, shape.elements, strict=True)):
            ready = self.versions.get(tree, {}).get(wanted) if isinstance(tree, int) else None
            members.append(ready or self.convert(self.member(op, index), tree, wanted))
        return self.add("tuple", shape, tuple(members), op)

    def staged(self, source: Instruction, shape: Shape) -> Instruction:
        """Return what to copy to get `shape`. XLA changes layouts on the device, not in transit."""
        old, new = layout_of(source.shape), layout_of(shape)
        if (old.memory_space == HOST_MEMORY) == (new.memory_space == HOST_MEMORY):
            return source
        on_host, on_device = (old, new) if old.memory_space == HOST_MEMORY else (new, old)
        between = replace(on_host, memory_space=on_device.memory_space)
        if between == on_device:
            return source
        return self.add("copy", shape.replace(layout=between), (source,), source)

    def nearest_version(self, op: Instruction, buffer: int, shape: Shape) -> Instruction:
        """Return a buffer's version with this shape, or else its offsets, or else the original."""
        versions = self.versions.setdefault(buffer, {})
        versions.setdefault(op.shape, op)
        if shape in versions:
            return versions[shape]
        wanted = effective_order(shape.dimensions, order_of(shape))
        return min(
            versions.values(),
            key=lambda v: effective_order(shape.dimensions, order_of(v.shape)) != wanted,
        )

    def member(self, op: Instruction, index: int) -> Instruction:
        if op.opcode == "tuple":
            return op.operands[index]
        if (op, index) not in self.members:
            name, shape = self.names.fresh("get-tuple-element"), op.shape.elements[index]
            attributes = {"index": str(index), **_inherited(op, "metadata")}
            buffers = frozenset(path[1:] for path in op.buffers if path[:1] == (index,))
            member = Instruction(
                name, shape, "get-tuple-element", (op,), attributes, buffers=buffers
            )
            self.members[op, index] = self.emit(member)
        return self.members[op, index]

    def add(
        self, opcode: str, shape: Shape, operands: tuple[Instruction, ...], like: Instruction
    ) -> Instruction:
        attributes = _inherited(like, "sharding", "metadata")
        name = self.names.fresh(opcode)
        return self.emit(
            Instruction(name, shape, opcode, operands, attributes, buffers=like.buffers)
        )

    def emit(self, op: Instruction) -> Instruction:
        self.emitted.append(op)
        return op


def _inherited(op: Instruction, *keys: str) -> dict[str, str]:
    return {key: op.attributes[key] for key in keys if key in op.attributes}
