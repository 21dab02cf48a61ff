"""Run loops and conditionals. Each lets go of what it passes on, so the callee can reuse it."""

from collections.abc import Sequence

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array
from xlarray.hlo.evaluator.machine.program import SlotProgram
from xlarray.hlo.evaluator.machine.teams import Run, Team, in_turns, merged, on_device
from xlarray.hlo.evaluator.machine.values import Value


def loop(state: list[Value], team: Team, condition: SlotProgram, body: SlotProgram) -> Run:
    finished: dict[int, Value] = {}
    while True:
        goes_on = yield from condition.start(state.copy(), team)
        stopping = {device for device in team.devices if not on_device(goes_on, device)}
        if len(stopping) == len(team.devices) and not finished:
            return state[0]
        if stopping:
            finished.update({device: on_device(state[0], device) for device in stopping})
            team = team.of([device for device in team.devices if device not in stopping])
            if not team.devices:
                return merged(finished)
        state = [(yield from body.start(state, team))]


def branch_numbers(choice: Array, count: int) -> Array:
    """Return the chosen branches. True picks the first, and a number out of range the last."""
    if choice.dtype == bool:
        return np.where(choice, 0, 1)
    return np.where((choice >= 0) & (choice < count), choice, count - 1)


def conditional(operands: list[Value], team: Team, branches: Sequence[SlotProgram]) -> Run:
    takers: dict[int, list[int]] = {}
    for device in team.devices:
        number = int(branch_numbers(on_device(operands[0], device), len(branches)))
        takers.setdefault(number, []).append(device)
    runs = {
        tuple(devices): branches[number].start([operands[1 + number]], team.of(devices))
        for number, devices in takers.items()
    }
    operands.clear()
    run = runs[team.devices] if len(runs) == 1 else in_turns(runs)
    return (yield from run)
