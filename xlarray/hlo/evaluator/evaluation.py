"""`evaluate` runs a module through `Evaluation`, which serves one device or many."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from xlarray.errors import InvalidTypeError
from xlarray.hlo.devices import device_counts
from xlarray.hlo.evaluator.custom_calls import CustomCalls
from xlarray.hlo.evaluator.machine.program import SlotProgram, Watch
from xlarray.hlo.evaluator.machine.teams import (
    DeadlockError,
    Meetings,
    Team,
    Trading,
    in_turns,
    on_device,
    varies,
)
from xlarray.hlo.evaluator.machine.values import Value, accept, share, store
from xlarray.hlo.evaluator.preparation import prepare
from xlarray.hlo.evaluator.support import Needs
from xlarray.hlo.ir import Instruction, Module
from xlarray.literal.literal import Literal, wrap
from xlarray.shape.arguments import check_callable, some

Observer: TypeAlias = Callable[..., object]


def evaluate(
    module: Module,
    *arguments: Any,
    custom_calls: CustomCalls | None = None,
    observe: Observer | None = None,
) -> Literal:
    """Run a module's entry computation. The result is new memory, in the entry's result layout.

    Args:
        module: one for a single device, or one that XLA has yet to partition.
        arguments: anything that `asliteral` takes, in any layout, or tuples of such things.
        custom_calls: maps a target to `function(instruction, *operands)`, on NumPy arrays.
        observe: is called with each instruction as it finishes, and a read-only literal.

    >>> module = hlo.parse("ENTRY main { x = s32[2] parameter(0)  y = s32[2] negate(x) }")
    >>> np.asarray(hlo.evaluate(module, [1, -2])).tolist()
    [-1, 2]
    """
    run = Evaluation(module, custom_calls, watching(observe))
    values = run.whole_arguments(arguments)
    result = run.result(values, run.needed_devices())
    return wrap(store(on_device(result, 0), module.entry_layout.result))


def watching(observe: Observer | None, *, with_devices: bool = False) -> Watch | None:
    """Adapt a user's observer. Without `with_devices`, it sees a shared value only once."""
    if observe is None:
        return None
    check_callable(observe, "observe")

    def watch(op: Instruction, operands: list[Value], value: Value, team: Team) -> None:
        devices = team.devices if with_devices or varies(value) else team.devices[:1]
        for device in devices:
            literal = wrap(share(on_device(value, device), op.shape))
            if with_devices:
                observe(op, literal, device)
            else:
                observe(op, literal)

    return watch


class Evaluation:
    """An evaluation is a module that is ready to run."""

    def __init__(
        self,
        module: Module,
        custom_calls: CustomCalls | None = None,
        watch: Watch | None = None,
        watch_trading: Callable[[Trading], object] | None = None,
    ) -> None:
        self.module, self._custom_calls = module, custom_calls
        self._watch, self._watch_trading = watch, watch_trading
        self._program, needs = prepare(module, custom_calls, watch)
        self.needs: Needs = needs

    def check_count(self, arguments: Sequence[Any]) -> None:
        parameters = self.module.entry.parameters
        if len(arguments) != len(parameters):
            wanted = ", ".join(f"%{op.name}: {op.shape.without_layout()}" for op in parameters)
            count = "1 argument" if len(parameters) == 1 else f"{len(parameters)} arguments"
            raise InvalidTypeError(f"the module takes {count} ({wanted}); got {len(arguments)}")

    def needed_devices(self) -> int:
        """Count the devices for a run on whole arguments, and refuse a module that needs shards."""
        if not (op := self.needs.other_devices):
            return 1
        count = device_counts(self.module).total
        if count > 1 and not self.needs.has_shard_maps:
            raise op._error(f"this module runs on {count} devices; use hlo.evaluate_sharded")
        return count

    def whole_arguments(self, arguments: Sequence[Any]) -> list[Value]:
        self.needed_devices()  # This refuses a module that needs shards.
        self.check_count(arguments)
        return [
            accept(argument, op.shape, f"the argument for parameter {op.payload} (%{op.name})")
            for argument, op in zip(arguments, self.module.entry.parameters, strict=True)
        ]

    def result(self, arguments: list[Value], device_count: int) -> Value:
        if skipped := [f"%{op.name}" for op in self.needs.skipped]:
            note = f"skipped {some(skipped)}: only JAX can run a jax.debug.print"
            warnings.warn(note, RuntimeWarning, stacklevel=3)
        devices = tuple(range(device_count))
        try:
            return self._run(self._program, arguments, [devices])
        except DeadlockError:
            pass
        # Some devices may only have been waiting for their team. Apart, they go on to their own
        # next collective, which the error can then name.
        apart = [(device,) for device in devices]
        value = self._run(prepare(self.module, self._custom_calls).program, arguments, apart)
        return self._run(self._program, arguments, apart) if self._watch else value

    def _run(
        self, program: SlotProgram, arguments: list[Value], teams: Sequence[tuple[int, ...]]
    ) -> Value:
        meetings = Meetings(self._watch_trading if program is self._program else None)
        runs = {
            devices: program.start(arguments.copy(), Team(devices, meetings, len(teams) > 1))
            for devices in teams
        }
        with np.errstate(all="ignore"):
            return meetings.finish(runs[teams[0]] if len(runs) == 1 else in_turns(runs))
