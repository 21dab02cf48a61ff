"""A prepared computation has a kernel for each instruction, and knows when to free each value."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from xlarray.errors import OutOfMemoryError
from xlarray.hlo.analysis.liveness import last_uses
from xlarray.hlo.evaluator.machine.teams import (
    Meetings,
    Run,
    Team,
    merged,
    on_device,
    sharing,
    varies,
)
from xlarray.hlo.evaluator.machine.values import Value
from xlarray.hlo.ir import Computation, Instruction

Watch: TypeAlias = Callable[[Instruction, list[Value], Value, Team], object]
"""A watch sees an instruction, its operands' values and its own."""


class Consuming(NamedTuple):
    """A consuming kernel takes its operands as a list and may empty it, to free or
    overwrite them.
    """

    run: Callable[[list[Value]], Value]


class Passing(NamedTuple):
    """A passing kernel looks at no array, so one call serves all devices."""

    run: Callable[..., Value]


class Teamed(NamedTuple):
    """A teamed kernel is run by a whole team, and may have to wait. It may empty its operands."""

    run: Callable[[list[Value], Team], Run]


Kernel: TypeAlias = Callable[..., Value] | Consuming | Passing | Teamed
"""A plain function takes the operands that one device has."""


def applied(kernel: Kernel, operands: list[Value], team: Team) -> Run:
    if isinstance(kernel, Teamed):
        return (yield from kernel.run(operands, team))
    return _called(kernel, operands, team)


def applied_alone(kernel: Kernel, operands: list[Value]) -> Value:
    """Run a kernel on one device, where it never has to wait."""
    team = Team((0,), Meetings())
    return team.meetings.finish(applied(kernel, operands, team))


def _called(
    kernel: Callable[..., Value] | Consuming | Passing, operands: list[Value], team: Team
) -> Value:
    if isinstance(kernel, Passing):
        return kernel.run(*operands)
    if not any(map(varies, operands)):
        return kernel.run(operands) if isinstance(kernel, Consuming) else kernel(*operands)
    groups = sharing(tuple(operands), team.devices)
    pending = [[on_device(operand, group[0]) for operand in operands] for group in groups]
    operands.clear()
    results = {}
    for group, own in zip(groups, pending, strict=True):
        result = kernel.run(own) if isinstance(kernel, Consuming) else kernel(*own)
        results.update(dict.fromkeys(group, result))
        own.clear()
    return merged(results)


class _ProgramStep(NamedTuple):
    op: Instruction
    kernel: Kernel
    inputs: tuple[int, ...]
    output: int
    freed: tuple[int, ...]
    is_needed: bool


class SlotProgram:
    """A slot program is a runnable computation. Its numbered slots hold the arguments, then each
    result.
    """

    def __init__(
        self,
        computation: Computation,
        prepare: Callable[[Instruction], Kernel],
        watch: Watch | None,
    ) -> None:
        order, root = list(_schedule(computation)), computation.root
        slots = {op: slot for slot, op in enumerate(order, len(computation.parameters))}
        dying = last_uses(order)
        self._result, self._watch = slots[root], watch
        self._steps: list[_ProgramStep] = []
        for op in order:
            inputs = tuple(slots[operand] for operand in op.operands)
            freed = tuple(slots[operand] for operand in dying[op] if operand is not root)
            if op.opcode == "parameter":
                inputs = freed = (op.parameter_number,)
            is_needed = op is root or bool(computation.users[op])
            self._steps.append(_ProgramStep(op, prepare(op), inputs, slots[op], freed, is_needed))

    def start(self, arguments: list[Value], team: Team) -> Run:
        """Run for a team, and empty `arguments`.

        No local variable may outlive a step, or it would keep a value alive.
        """
        values, watch = arguments + [None] * len(self._steps), self._watch
        arguments.clear()
        for op, kernel, inputs, output, freed, is_needed in self._steps:
            operands = [values[slot] for slot in inputs]
            watched = operands.copy() if watch else []
            for slot in freed:
                values[slot] = None
            try:
                if isinstance(kernel, Teamed):
                    values[output] = yield from kernel.run(operands, team)
                else:
                    values[output] = _called(kernel, operands, team)
            except MemoryError as error:
                raise OutOfMemoryError(str(op._error(str(error) or "out of memory"))) from None
            if watch:
                watch(op, watched, values[output], team)
            if not is_needed:
                values[output] = None
        return values[self._result]

    def run(self, arguments: list[Value]) -> Value:
        """Run on one device."""
        return applied_alone(Teamed(self.start), arguments)


def _schedule(computation: Computation) -> Iterator[Instruction]:
    """Yield the listed order, but take a tuple apart at once, since it keeps all members alive."""
    for op in computation.instructions:
        pending = [] if op.opcode == "get-tuple-element" else [op]
        while pending:
            yield (current := pending.pop())
            users = reversed(computation.users[current])
            pending += (user for user in users if user.opcode == "get-tuple-element")
