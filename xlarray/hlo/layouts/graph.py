"""The graph holds every place in a module that has a layout, and what relates those places.

A *buffer* is an array that an instruction defines. `tuple` and `get-tuple-element` define none:
they point to the buffers of others. A *use* is an array that an instruction reads or a computation
returns. Where a use has another layout than its buffer, a copy comes between them. Buffers and uses
are the nodes of the graph, numbered from 0, and a value of tuple shape is a tree of nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from xlarray.hlo.analysis.trees import Tree, paired, regrouped, subtree, tree_of
from xlarray.hlo.ir import Computation, Instruction, Module, Path
from xlarray.hlo.layouts.orders import Order, order_text
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape

Owner: TypeAlias = Instruction | Computation

BY_THE_ENTRY_LAYOUT = "by the entry layout"
_PASS_ARRAYS = "call", "conditional", "fusion", "while"


class Mode(Enum):
    """A mode says what becomes of the layouts inside a computation."""

    ASSIGNED = auto()
    FUSED = auto()
    """Its values never reach memory, so only its parameters and its root have layouts."""
    KEPT = auto()
    """It is part of a custom kernel, written for the layouts that it has."""
    SCALAR = auto()
    """It is a reducer or the like with only scalars, and has no place in the graph."""


Modes: TypeAlias = dict[Computation, Mode]


class Node(NamedTuple):
    computation: Computation
    owner: Owner
    operand: int | None
    """The number of the owner's operand, or None for a buffer."""
    path: Path
    shape: Shape
    """Its shape, with the layout that the module gives it."""


class Pin(NamedTuple):
    """A pin is a layout that a node must have, or should."""

    node: int
    layout: Layout
    reason: str
    is_exact: bool = False
    """Whether tiles and other options are meant as well as the order."""


class Suggestion(NamedTuple):
    """Once `source` has an order, `rule` may derive one for `target`."""

    source: int
    target: int
    rule: Callable[[Order], Order | None]


class Graph:
    def __init__(self, module: Module, modes: Modes) -> None:
        self.module = module
        self.modes = modes
        self.nodes: list[Node] = []
        self.values: dict[Instruction, Tree] = {}
        """The buffers that each instruction's result points to."""
        self.uses: dict[tuple[Owner, int], Tree] = {}
        """The nodes of each operand whose layout matters. A computation's operand 0 is its root."""
        self.buffer_of: dict[int, int] = {}
        self.ties: list[tuple[int, int]] = []
        """Pairs of nodes that must have one order. Data flows from the first to the second."""
        self.shared: list[tuple[int, int]] = []
        """The ties whose nodes are one piece of memory, so that tiles and the like agree too."""
        self.moves: list[tuple[Instruction, int, int]] = []
        self.pins: list[Pin] = []
        self.preferences: list[Pin] = []
        self.suggestions: list[Suggestion] = []
        self._home: dict[Owner, Computation] = {}

    def define(self, op: Instruction, computation: Computation) -> None:
        self._home[op] = self._home[computation] = computation
        tree = regrouped(op, self.values)
        self.values[op] = self._add(op, None, op.shape) if tree is None else tree

    def use(self, owner: Owner, number: int) -> Tree:
        """Return the nodes of an operand, and make them on first request."""
        if (tree := self.uses.get((owner, number))) is None:
            operand = operands_of(owner)[number]
            tree = self.uses[owner, number] = self._add(owner, number, operand.shape)
            self.buffer_of.update(paired(tree, self.values[operand]))
            for path in operand.buffers:  # a mutable buffer cannot be copied
                self.share(subtree(self.values[operand], path), subtree(tree, path))
        return tree

    def returned(self, computation: Computation) -> Tree:
        """Return a computation's result nodes. In a fusion, no copy can follow the root's own."""
        if self.modes[computation] is Mode.ASSIGNED:
            return self.use(computation, 0)
        return self.values[computation.root]

    def _add(self, owner: Owner, operand: int | None, shape: Shape) -> Tree:
        home, nodes = self._home[owner], self.nodes
        if shape.is_array:
            nodes.append(Node(home, owner, operand, (), shape))
            return len(nodes) - 1

        def node(path: Path, array: Shape) -> int:
            nodes.append(Node(home, owner, operand, path, array))
            return len(nodes) - 1

        return tree_of(shape, node)

    def tie(self, source: Tree, target: Tree) -> None:
        """Give corresponding arrays one order, where their ranks agree."""
        for one, other in paired(source, target):
            if self.nodes[one].shape.rank == self.nodes[other].shape.rank:
                self.ties.append((one, other))

    def share(self, source: Tree, target: Tree) -> None:
        """Tie arrays that are passed on as they are."""
        count = len(self.ties)
        self.tie(source, target)
        self.shared += self.ties[count:]

    def assigned(self) -> Iterator[Instruction]:
        """Yield the instructions whose layouts follow the rules."""
        for computation in self.module.computations:
            if self.modes[computation] is Mode.ASSIGNED:
                yield from computation.instructions

    def donations(self) -> Iterator[tuple[int, Tree, Tree]]:
        """Yield each donated parameter's number and nodes, and the result's nodes over them."""
        entry = self.module.entry
        parameters = tuple(self.values[op] for op in entry.parameters)
        for result_path, number, path in self.module.aliases:
            result = subtree(self.returned(entry), result_path)
            yield number, subtree(parameters, (number, *path)), result

    def describe(self, number: int) -> str:
        """Name a node, as in `parameter 0`, `operand 1 of dot.3` or `result {2}`."""
        computation, owner, operand, path, _ = self.nodes[number]
        member = f" {order_text(path)}" if path else ""
        where = "" if computation is self.module.entry else f" of {computation.name}"
        if isinstance(owner, Computation):
            return f"result{member}{where}" if path else f"the result{where}"
        if operand is not None:
            return f"operand {operand}{member} of {owner.name}"
        if owner.opcode == "parameter":
            return f"parameter {owner.parameter_number}{member}{where}"
        return f"{owner.name}{member}"


def operands_of(owner: Owner) -> tuple[Instruction, ...]:
    return (owner.root,) if isinstance(owner, Computation) else owner.operands


def computation_modes(module: Module, opened: Container[Computation] = ()) -> Modes:
    """Derive each computation's mode from its callers. If any needs layouts, it is ASSIGNED.

    The `opened` computations are treated as called, even where they are fused.
    """
    wishes: dict[Computation, set[Mode]] = {module.entry: {Mode.ASSIGNED}}
    modes = {}
    for computation in reversed(module.computations):
        wished = wishes.get(computation, {Mode.ASSIGNED})
        mode = modes[computation] = next(
            mode for mode in (Mode.ASSIGNED, Mode.KEPT, Mode.FUSED, Mode.SCALAR) if mode in wished
        )
        for op in computation._callers:
            for callee in op.called:
                wish = Mode.ASSIGNED if mode is Mode.ASSIGNED else Mode.KEPT
                if mode is Mode.ASSIGNED and op.opcode == "fusion":
                    if op.attributes.get("kind") == "kCustom":
                        wish = Mode.KEPT
                    elif callee not in opened:
                        wish = Mode.FUSED
                if op.opcode not in _PASS_ARRAYS and _has_only_scalars(callee):
                    wish = Mode.SCALAR
                wishes.setdefault(callee, set()).add(wish)
    return modes


def _has_only_scalars(computation: Computation) -> bool:
    shapes = (op.shape for op in computation.instructions)
    nested = (array for shape in shapes for array in shape.elements or [shape])
    return not (computation._callers or any(each.dimensions or each.elements for each in nested))
