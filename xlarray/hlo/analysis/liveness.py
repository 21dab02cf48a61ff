"""Find when each array is needed, and so how much memory is in use at each step of the schedule.

As in XLA, the schedule is flat: the steps of a loop's condition and body, or of each branch, come
once, just before the instruction that calls them. A *value* is an array at one place in that
schedule. It is live from the step that makes it to the last that reads it. Values that XLA stores
over one another form a *buffer*, which takes memory while any of them is live; an argument's
takes it always. XLA saves memory in two more ways, and so do we. An elementwise result takes the
place of an operand that dies there, and a donated argument lends its memory while it is idle.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.aliases import may_overwrite, may_work_in_place
from xlarray.hlo.analysis.calls import check_repetition, control_callees
from xlarray.hlo.analysis.dataflow import Flow
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.analysis.trees import UnionFind, arrays, leaves, subtree
from xlarray.hlo.asynchronous import result_path, stage_of
from xlarray.hlo.ir import Computation, Instruction, Module, Path
from xlarray.shape.arguments import MAX_NESTING
from xlarray.shape.layout import HOST_MEMORY
from xlarray.shape.shape import Shape, layout_of

MOST_STEPS = 5_000_000


def last_uses(order: Sequence[Instruction]) -> dict[Instruction, list[Instruction]]:
    """Map each instruction to the operands that no later instruction in this order uses."""
    last = {operand: op for op in order for operand in op.operands}
    found: dict[Instruction, list[Instruction]] = {op: [] for op in order}
    for operand, op in last.items():
        found[op].append(operand)
    return found


class ScheduleStep(NamedTuple):
    instruction: Instruction
    computation: Computation


@dataclass(slots=True, eq=False)
class Value:
    instruction: Instruction
    computation: Computation
    path: Path
    shape: Shape
    first: int
    last: int
    operands: Sequence[int] = ()
    """The value of each of the instruction's operands, or -1 for one that is not an array."""


class Span(NamedTuple):
    """A span is the steps from `first` to `last`, inclusive, in which a buffer holds this value."""

    first: int
    last: int
    value: int


class Liveness:
    def __init__(self, module: Module, flows: dict[Computation, Flow]) -> None:
        self.module, self._flows = module, flows
        _check_length(flows)
        self.steps: list[ScheduleStep] = []
        self.values: list[Value] = []
        self._stored_over: list[tuple[int, int]] = []
        """Pairs of a newer value and an older one."""

        entry = flows[module.entry]
        given = arrays(Shape.from_elements(module.entry_layout.parameters))
        for array, shape in zip(entry.parameters, given, strict=True):
            op, path, _ = entry.arrays[array]
            self.values.append(Value(op, module.entry, path, shape, 0, 0))
        self.arguments = range(len(self.values))
        self.results = self._walk(entry, self.arguments)
        argument_of = dict(zip(entry.parameters, self.arguments, strict=True))
        value_of = dict(zip(entry.results, self.results, strict=True))
        self.donated = {argument_of[old]: value_of[new] for old, new in entry.successors.items()}
        """For an argument, the result that is stored over it."""
        self.buffer_of = self._buffers()
        """For each value, the first of its buffer."""

    def _walk(self, flow: Flow, arguments: Sequence[int]) -> list[int]:
        """Add one run of a computation to the schedule, and give the values that it returns."""
        value_of = dict(zip(flow.parameters, arguments, strict=True))
        held: dict[Instruction, range] = {}  # An asynchronous call holds its values until done.
        for op in flow.computation.instructions:
            if op.opcode == "parameter":
                self.steps.append(ScheduleStep(op, flow.computation))
                continue
            read = [value_of[array] for array in flow.reads.get(op, ())]
            count = len(self.values)
            returned = self._call(op, flow, value_of) if op.callees else {}
            if stage := stage_of(op.opcode):
                if stage == "start":
                    held[op] = range(count, len(self.values))
                else:
                    held[op] = held.get(op.operands[0], range(0))
                read += held[op]
            self.steps.append(ScheduleStep(op, flow.computation))
            trees = map(flow.trees.__getitem__, op.operands) if flow.made[op] else ()
            operands = [value_of[tree] if isinstance(tree, int) else -1 for tree in trees]
            for array in flow.made[op]:
                if array in returned:
                    value_of[array] = returned[array]
                else:
                    value_of[array] = self._make(array, flow, value_of, operands)
            # What a loop or a call needs of its operands is known from the steps inside it.
            self._need(
                returned.values() if op.opcode in ("while", "call") else [*read, *returned.values()]
            )
        results = [value_of[array] for array in flow.results]
        self._need(results)
        return results

    def _need(self, values: Iterable[int]) -> None:
        step = len(self.steps) - 1
        for value in values:
            self.values[value].last = step

    def _make(self, array: int, flow: Flow, value_of: dict[int, int], operands: list[int]) -> int:
        (op, path, shape), step = flow.arrays[array], len(self.steps) - 1
        self.values.append(Value(op, flow.computation, path, shape, step, step, operands))
        if array in flow.updates:
            self._stored_over.append((len(self.values) - 1, value_of[flow.updates[array]]))
        return len(self.values) - 1

    def _call(self, op: Instruction, flow: Flow, value_of: dict[int, int]) -> dict[int, int]:
        """Walk an instruction's computations, and return the values of the arrays they make."""
        callees = [self._flows[callee] for callee in control_callees(op)]
        if not callees:
            return {}
        operands = [[value_of[array] for array in leaves(flow.trees[each])] for each in op.operands]
        tree = flow.trees[op]
        if op.opcode == "conditional":
            *others, results = map(self._walk, callees, operands[1:])
            for other in others:
                self._stored_over += zip(results, other, strict=True)
        else:
            given = [value for operand in operands for value in operand]
            *_, results = (self._walk(callee, given) for callee in callees)
            if op.opcode == "while":
                self._stored_over += zip(results, given, strict=True)
            elif stage_of(op.opcode):
                tree = subtree(tree, result_path(op))
        return dict(zip(leaves(tree), results, strict=False))

    def is_constant(self, value: int) -> bool:
        return self.values[value].instruction.opcode == "constant"

    def _buffers(self) -> list[int]:
        sets = UnionFind(len(self.values))
        donations = [(result, argument) for argument, result in self.donated.items()]
        for new, old in donations + self._stored_over:
            first, second = sorted((sets.find(new), sets.find(old)))
            is_kept = first in self.arguments and first not in self.donated
            if (
                is_kept
                or second in self.arguments
                or self.is_constant(first)
                or self.is_constant(second)
            ):
                continue
            # Until XLA has scheduled a module, the copy that would save the old value is missing.
            if self.module._is_scheduled or self.values[old].last <= self.values[new].first:
                sets.join(second, first)
        return [sets.find(value) for value in range(len(self.values))]

    def spans(self) -> Iterator[Span]:
        """Yield spans that cover each byte in use once, except for constants."""
        members: dict[int, list[int]] = defaultdict(list)
        for number, buffer in enumerate(self.buffer_of):
            if not self.is_constant(buffer):
                members[buffer].append(number)
        idle: list[Span] = []
        for argument in self.arguments:
            yield Span(0, len(self.steps) - 1, argument)
            idle += self._gaps(members.pop(argument))
        lodgers = self._lodgers(members, idle)
        members = {buffer: values for buffer, values in members.items() if buffer not in lodgers}
        overwritten = self._overwritten(members)
        for values in members.values():
            reached = -1
            for number in values:
                value = self.values[number]
                last = value.last - 1 if number in overwritten else value.last
                if last > reached:
                    yield Span(max(value.first, reached + 1), last, number)
                    reached = last

    def timeline(self, spans: Iterable[Span]) -> list[int]:
        """Count the bytes that these spans hold at each step."""
        changes = [0] * (len(self.steps) + 1)
        for first, last, value in spans:
            count = stored_bytes(self.values[value].shape)
            changes[first] += count
            changes[last + 1] -= count
        return list(accumulate(changes[:-1]))

    def constants(self) -> list[int]:
        """List each constant's value once, however often its computation is called."""
        found = {
            (value.instruction, value.path): number
            for number, value in enumerate(self.values)
            if self.is_constant(number)
        }
        return list(found.values())

    def device_bytes(self) -> int:
        """Add the constants to the peak of all memory but the host's, as XLA's own total does."""
        spans = (
            span
            for span in self.spans()
            if layout_of(self.values[span.value].shape).memory_space != HOST_MEMORY
        )
        constants = (stored_bytes(self.values[value].shape) for value in self.constants())
        return max(self.timeline(spans)) + sum(constants)

    def _gaps(self, values: list[int]) -> Iterator[Span]:
        """Yield the idle steps between a buffer's values, each with the value that follows."""
        reached = self.values[values[0]].last
        for number in values[1:]:
            if (first := self.values[number].first) > reached + 1:
                yield Span(reached + 1, first - 1, number)
            reached = max(reached, self.values[number].last)

    def _lodgers(self, members: dict[int, list[int]], gaps: list[Span]) -> set[int]:
        """Return the temporaries that fit in a gap of their size. Each takes the longest gap."""
        found: set[int] = set()
        if not gaps:
            return found
        coming = sorted(gaps)
        open_gaps: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, *others in members.values():
            value = self.values[number]
            while coming and coming[0].first <= value.first:
                gap = heapq.heappop(coming)
                size = stored_bytes(self.values[gap.value].shape)
                heapq.heappush(open_gaps[size], (-gap.last, gap.value))
            heap = open_gaps[stored_bytes(value.shape)]
            if others or not heap or number in self._returned:
                continue
            _, next_value = heap[0]
            following = self.values[next_value]
            is_replaced = number in following.operands and self.can_replace(
                following, following.operands.index(number)
            )
            if value.last < following.first or is_replaced:
                found.add(number)
                heapq.heappop(heap)
                rest_of_gap = Span(value.last + 1, following.first - 1, next_value)
                heapq.heappush(coming, rest_of_gap)
        return found

    def _overwritten(self, members: dict[int, list[int]]) -> set[int]:
        """Return the values whose last reader writes its result over them."""
        found = set()
        for number, *others in members.values():
            value = self.values[number]
            if others or not may_work_in_place(value.instruction):
                continue
            for position, operand in enumerate(value.operands):
                is_free = len(members.get(operand, ())) == 1 and operand not in found
                if is_free and self.can_replace(value, position):
                    found.add(operand)
                    break
        return found

    def can_replace(self, value: Value, position: int) -> bool:
        """Tell whether a value can be written over an operand that it is the last to read."""
        operand = value.operands[position]
        if self.values[operand].last != value.first or operand in self._returned:
            return False
        repeats = (
            at for at, each in enumerate(value.operands) if each == operand and at != position
        )
        return all(
            may_overwrite(value.instruction, value.path, at) for at in chain([position], repeats)
        )

    @cached_property
    def _returned(self) -> set[int]:
        return set(self.results)


def _check_length(flows: dict[Computation, Flow]) -> None:
    """Refuse too long a schedule. A computation is in it once for each of its callers."""
    lengths: dict[Computation, int] = {}
    depths: dict[Computation, int] = {}
    for computation in flows:
        callees = [callee for op in computation._callers for callee in control_callees(op)]
        lengths[computation] = len(computation.instructions) + sum(lengths[c] for c in callees)
        depths[computation] = 1 + max((depths[callee] for callee in callees), default=-1)
        if depths[computation] > MAX_NESTING:
            raise InvalidValueError(f"calls may nest at most {MAX_NESTING} deep")
        if lengths[computation] > MOST_STEPS:
            raise InvalidValueError(
                f"with its calls written out, a module may have at most {MOST_STEPS:,} instructions"
            )
    sizes = {
        computation: len(flow.trees) + len(flow.arrays) + sum(map(len, flow.reads.values()))
        for computation, flow in flows.items()
    }
    check_repetition(sizes, control_callees)
