"""The call graph records who calls each computation, and how often it runs."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.asynchronous import stage_of, synchronous
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.shape.arguments import MAX_SIZE

MOST_REPETITION = 1000
_TRIP_COUNT = re.compile(r"known_trip_count\W{1,12}n\W{1,12}([0-9]{1,18})")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class Runs(NamedTuple):
    most: int
    """The number of runs if every branch is taken, and a loop of unknown length runs once."""
    in_branch: bool = False
    """Whether a conditional may skip some of those runs."""
    in_open_loop: bool = False
    """Whether `most` counts just one trip of a loop of unknown length."""

    def plus(self, other: "Runs") -> "Runs":
        return self._with(other, self.most + other.most)

    def times(self, other: "Runs") -> "Runs":
        return self._with(other, self.most * other.most)

    def _with(self, other: "Runs", count: int) -> "Runs":
        in_branch = self.in_branch or other.in_branch
        return Runs(min(count, MAX_SIZE), in_branch, self.in_open_loop or other.in_open_loop)


_ONCE = Runs(1)


class CallGraph:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.runs = {module.entry: _ONCE}
        """How often each computation runs. One that the entry does not reach is absent."""
        self.callers: dict[Computation, Instruction] = {}
        """One caller of each computation, even if it has several."""
        self.fusion_of: dict[Computation, Instruction] = {}
        """The outermost fusion that a computation is part of."""
        self.home: dict[Instruction, Computation] = {}
        """The computation that contains each caller."""
        self._shared: set[Computation] = set()
        for computation in reversed(module.computations):
            if computation not in self.runs:
                continue
            for op in computation._callers:
                if stage_of(op.opcode) in ("", "start"):
                    self._add(op, computation)

    def _add(self, op: Instruction, computation: Computation) -> None:
        runs, self.home[op] = self.runs[computation], computation
        if op.opcode == "conditional":
            runs = runs.times(Runs(1, in_branch=True))
        elif op.opcode == "while":
            trips = self._trip_count(op)
            runs = runs.times(Runs(1, in_open_loop=True) if trips is None else Runs(trips))
        for callee in op.called:
            self.runs[callee] = runs.plus(self.runs[callee]) if callee in self.runs else runs
            if self.callers.setdefault(callee, op) is not op:
                self._shared.add(callee)
            if op.opcode in ("fusion", "fusion-start"):
                self.fusion_of[callee] = self.fusion_of.get(computation, op)

    def _trip_count(self, loop: Instruction) -> int | None:
        """Return the trip count that XLA noted, or work it out if XLA has yet to optimize."""
        if found := _TRIP_COUNT.search(loop.attributes.get("backend_config", "")):
            return int(found[1])
        return None if self.module._is_scheduled else _counted_trips(loop)

    def only_caller(self, computation: Computation) -> Instruction | None:
        """Give the instruction that calls a computation, unless there are several or none."""
        return None if computation in self._shared else self.callers.get(computation)


def control_callees(op: Instruction) -> tuple[Computation, ...]:
    """Return the callees that run as part of the schedule, in order. A fusion's does not."""
    if not op.callees:
        return ()
    op = synchronous(op)
    if op.opcode == "while":
        return op.callee("condition"), op.callee("body")
    if op.opcode == "conditional":
        return op.branches
    return (op.callee("to_apply"),) if op.opcode == "call" else ()


def check_repetition(
    sizes: Mapping[Computation, int], callees: Callable[[Instruction], Iterable[Computation]]
) -> None:
    """Refuse calls that multiply, as when each computation calls the one before it twice.

    `sizes` has the work of one pass through each computation, with callees before their callers.
    """
    most, written_out = MOST_REPETITION * sum(sizes.values()), dict[Computation, int]()
    for computation, size in sizes.items():
        inner = (written_out.get(each, 0) for op in computation._callers for each in callees(op))
        written_out[computation] = size + sum(inner)
        if written_out[computation] > most:
            raise InvalidValueError(
                f"with its calls written out, a module may be at most {MOST_REPETITION:,} times "
                f"as large; %{computation.name} is larger, so repeat its calls with a loop"
            )


def _counted_trips(loop: Instruction) -> int | None:
    """Count the trips of `for i in range(start, limit, step)` with constants, as in a JAX scan."""
    test, first, last = loop.callee("condition").root, loop.operands[0], loop.callee("body").root
    if test.opcode != "compare" or test.string("direction") != "LT":
        return None
    index = _state_index(test.operands[0])
    if index is None or first.opcode != "tuple" or last.opcode != "tuple":
        return None
    following = last.operands[index]
    if following.opcode != "add" or _state_index(following.operands[0]) != index:
        return None
    start, limit, step = map(
        _integer, (first.operands[index], test.operands[1], following.operands[1])
    )
    if start is None or limit is None or step is None or step < 1:
        return None
    return max((limit - start + step - 1) // step, 0)


def _state_index(op: Instruction) -> int | None:
    is_state = op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter"
    return op.integer("index") if is_state else None


def _integer(op: Instruction) -> int | None:
    is_integer = op.opcode == "constant" and op.shape.element_type.is_integer
    return int(op.payload) if is_integer and _INTEGER.fullmatch(op.payload) else None
