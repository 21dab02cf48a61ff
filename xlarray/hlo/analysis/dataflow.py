"""Find who makes, reads and overwrites each array, in the computations that run on whole buffers.

An instruction either makes an array or passes one on. A bitcast, a tuple and the state of an
asynchronous operation pass on, and so does a loop with the members that its body leaves alone.
An array that is made may be an *update*, which XLA stores over an older one.
"""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from xlarray.hlo.analysis.aliases import in_place, only_carries_a_sharding
from xlarray.hlo.analysis.calls import control_callees
from xlarray.hlo.analysis.trees import Tree, leaves, regrouped, subtree, tree_of
from xlarray.hlo.asynchronous import operands_path, result_path, stage_of
from xlarray.hlo.ir import Computation, Instruction, Module, Path
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.shape import Shape

PASSING = frozenset({"add-dependency", "bitcast", "domain", "opt-barrier"})


class Made(NamedTuple):
    instruction: Instruction
    path: Path
    shape: Shape


class Flow:
    """A flow holds one computation's arrays, numbered from 0."""

    def __init__(
        self, module: Module, computation: Computation, callees: dict[Computation, "Flow"]
    ) -> None:
        self._module, self.computation, self._callees = module, computation, callees
        self.arrays: list[Made] = []
        self.trees: dict[Instruction, Tree] = {}
        self.made: dict[Instruction, range] = {}
        self.reads: dict[Instruction, list[int]] = {}
        """The arrays that each instruction reads. One that only passes arrays on has no entry."""
        self.updates: dict[int, int] = {}
        """For each update, the array that it is stored over."""
        self.successors: dict[int, int] = {}
        """For a loop's state or a donated parameter, the result that ends up in its memory."""
        for op in computation.instructions:
            first = len(self.arrays)
            self.trees[op] = self._tree(op)
            self.made[op] = range(first, len(self.arrays))
        self.parameters = leaves(tuple(self.trees[op] for op in computation.parameters))
        self.results = leaves(self.trees[computation.root])

    def _tree(self, op: Instruction) -> Tree:
        if (tree := regrouped(op, self.trees)) is not None:
            return tree
        operands = tuple([self.trees[operand] for operand in op.operands])
        if op.opcode in PASSING:
            return operands[0]
        if op.opcode == "copy" and only_carries_a_sharding(op, self._module):
            return operands[0]
        self.reads[op] = leaves(operands)
        if opcode_row(op.opcode).is_elementwise and op.shape.is_array:  # the common case
            self.arrays.append(Made(op, (), op.shape))
            return len(self.arrays) - 1
        passed = self._passed(op, operands)

        def leaf(path: Path, shape: Shape) -> int:
            if path in passed:
                return passed[path]
            self.arrays.append(Made(op, path, shape))
            return len(self.arrays) - 1

        tree = tree_of(op.shape, leaf)
        for alias in in_place(op):
            old = subtree(operands, (alias.number, *alias.path))
            new = subtree(tree, alias.result_path)
            self.updates.update(zip(leaves(new), leaves(old), strict=False))
        if op.callees:
            self._note_updates_by_callees(op, operands, tree)
        return tree

    def _passed(self, op: Instruction, operands: tuple[Tree, ...]) -> dict[Path, int]:
        """Return the operands' arrays that pass into the result unchanged, by their path there."""
        stage = stage_of(op.opcode)
        if stage == "start" and (path := operands_path(op)):
            is_alone = len(operands) == 1 and not op.shape.elements[path[0]].is_tuple
            return _by_path(operands[0] if is_alone else operands, path)
        if stage == "update" or op.opcode == "recv-done":
            return _by_path(operands[0])
        if stage == "done":
            return _by_path(subtree(operands[0], result_path(op)))
        if op.opcode == "send":
            return _by_path(operands[0], (0,))
        if op.opcode == "while":
            body = self._callees[op.callee("body")]
            members = zip(_by_path(operands[0]).items(), body.parameters, body.results, strict=True)
            return {path: array for (path, array), old, new in members if old == new}
        return {}

    def _note_updates_by_callees(
        self, op: Instruction, operands: tuple[Tree, ...], tree: Tree
    ) -> None:
        if op.opcode == "while":
            pairs = zip(leaves(tree), leaves(operands), strict=True)
            self.updates.update((new, old) for new, old in pairs if new != old)
        elif op.opcode in ("call", "conditional"):
            for number, callee in enumerate(control_callees(op), 1):
                given = leaves(operands if op.opcode == "call" else operands[number])
                inner = self._callees[callee]
                outer = dict(zip(inner.parameters, given, strict=True))
                for new, result in zip(leaves(tree), inner.results, strict=True):
                    if result in inner.updates and (oldest := inner.oldest[result]) in outer:
                        self.updates[new] = outer[oldest]

    @cached_property
    def oldest(self) -> list[int]:
        """Return, for each array, the first that had its memory."""
        found: list[int] = []
        for array in range(len(self.arrays)):
            found.append(found[self.updates[array]] if array in self.updates else array)
        return found

    @cached_property
    def readers(self) -> dict[int, list[Instruction]]:
        found: dict[int, list[Instruction]] = defaultdict(list)
        for op, arrays in self.reads.items():
            for array in arrays:
                found[array].append(op)
        return found


def _by_path(tree: Tree, path: Path = ()) -> dict[Path, int]:
    if isinstance(tree, int):
        return {path: tree}
    members = (_by_path(member, (*path, at)) for at, member in enumerate(tree))
    return {key: array for member in members for key, array in member.items()}


def flows_of(module: Module) -> dict[Computation, Flow]:
    """Return the flows of the entry and of the loops, branches and calls it reaches, callees first.

    The module's shapes must have been checked.
    """
    reached, bodies = {module.entry}, set()
    for computation in reversed(module.computations):
        if computation not in reached:
            continue
        for op in computation._callers:
            reached.update(control_callees(op))
            if op.opcode == "while":
                bodies.add(op.callee("body"))
    flows: dict[Computation, Flow] = {}
    for computation in filter(reached.__contains__, module.computations):
        flow = flows[computation] = Flow(module, computation, flows)
        if computation in bodies:
            flow.successors.update(zip(flow.parameters, flow.results, strict=True))

    entry = flows[module.entry]
    for alias in module.aliases:
        donated = subtree(entry.trees[module.entry.parameters[alias.number]], alias.path)
        result = subtree(entry.trees[module.entry.root], alias.result_path)
        entry.successors.update(zip(leaves(donated), leaves(result), strict=True))
    return flows
