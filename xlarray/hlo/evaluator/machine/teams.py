"""Run many devices on one thread.

Devices that take the same path through a program are a *team*, which runs each instruction for all
of them before the next. A value that they all have is stored and computed once; an array that
differs among them is `Varying`. Where they disagree about a branch or a loop, the team splits, and
it is whole again after that instruction.

A run is a generator. It yields only when it waits in a collective for devices of another team,
which then gets its turn. If a whole round of turns moves nothing, the devices are deadlocked.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xlarray.errors import InvalidValueError
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.evaluator.machine.arrays import Array
from xlarray.hlo.evaluator.machine.values import Value, leaves
from xlarray.hlo.ir import Instruction

Run: TypeAlias = Generator[None, None, Value]
Trade: TypeAlias = Callable[[list[Value]], list[Value]]
"""A trade maps the values that a group's members bring to the values that they take away."""


class Varying(dict[int, Array]):
    """A varying value has an array for each device."""


def varies(value: Value) -> bool:
    return type(value) is Varying or (type(value) is tuple and any(map(varies, value)))


def on_device(value: Value, device: int) -> Value:
    if type(value) is Varying:
        return value[device]
    if type(value) is tuple:
        return tuple([on_device(member, device) for member in value])
    return value


def merged(values: Mapping[int, Value]) -> Value:
    """Combine the devices' values into one, in which arrays that differ are `Varying`."""
    first = next(iter(values.values()))
    if all(value is first for value in values.values()):
        return first
    if type(first) is tuple:
        members = range(len(first))
        return tuple(merged({d: value[at] for d, value in values.items()}) for at in members)
    return Varying(values)


def identity(value: Value) -> tuple[int, ...]:
    """Return a key that is equal for values that have the very same array objects."""
    return tuple(map(id, leaves(value)))


def sharing(value: Value, devices: Sequence[int]) -> list[list[int]]:
    """Group the devices that have the same arrays for a value."""
    if not varies(value):
        return [list(devices)]
    groups: dict[tuple[int, ...], list[int]] = {}
    for device in devices:
        groups.setdefault(identity(on_device(value, device)), []).append(device)
    return list(groups.values())


class GroupExchange:
    """An exchange is what one instruction does among the devices of each of its groups."""

    def __init__(self, op: Instruction, groups: Groups, trade: Callable[[int], Trade]) -> None:
        """`trade` maps a group's number to its trade. Every device must be in a group."""
        self.op, self.groups, self.trade = op, groups, trade
        self.group_of = {device: at for at, group in enumerate(groups) for device in group}


class Trading(NamedTuple):
    """A trading is one group's part in one run of an exchange."""

    op: Instruction
    devices: tuple[int, ...]
    trade: Trade
    brought: list[Value]
    taken: list[Value]


class DeadlockError(InvalidValueError):
    pass


class Meetings:
    """The teams of one run wait for each other here."""

    def __init__(self, watch: Callable[[Trading], object] | None = None) -> None:
        self._watch = watch
        self._brought: dict[tuple[GroupExchange, int], dict[int, Value]] = {}
        self._ready: dict[int, Value] = {}
        self._events = 0

    def meet(self, exchange: GroupExchange, value: Value, devices: Sequence[int]) -> Run:
        done: dict[object, Trading] = {}
        for device in devices:
            number = exchange.group_of[device]
            brought = self._brought.setdefault((exchange, number), {})
            brought[device] = on_device(value, device)
            if len(brought) == len(exchange.groups[number]):
                self._trade(exchange, number, done)
        self._events += 1
        while not all(device in self._ready for device in devices):
            yield
        self._events += 1
        return merged({device: self._ready.pop(device) for device in devices})

    def _trade(self, exchange: GroupExchange, number: int, done: dict[object, Trading]) -> None:
        group, trade = exchange.groups[number], exchange.trade(number)
        arrived = self._brought.pop((exchange, number))
        brought = [arrived[device] for device in group]
        key = trade, identity(tuple(brought))
        if key not in done:
            done[key] = Trading(exchange.op, group, trade, brought, trade(brought))
            if self._watch:
                self._watch(done[key])
        self._ready.update(zip(group, done[key].taken, strict=True))

    def finish(self, run: Run) -> Value:
        events = -1
        while events != self._events:
            events = self._events
            try:
                next(run)
            except StopIteration as end:
                return end.value
        raise DeadlockError(self._disagreement())

    def _disagreement(self) -> str:
        place = {d: each.op for (each, _), brought in self._brought.items() for d in brought}
        (exchange, number), brought = next(iter(self._brought.items()))
        absent = next(device for device in exchange.groups[number] if device not in brought)
        other = f"waits in {_named(place[absent])}" if absent in place else "has ended without it"
        return (
            f"the devices disagree about the next collective: device {min(brought)} waits in "
            f"{_named(exchange.op)} for device {absent}, which {other}"
        )


def _named(op: Instruction) -> str:
    return f"%{op.name} ({op.opcode})"


class Team(NamedTuple):
    devices: tuple[int, ...]
    meetings: Meetings
    is_part: bool = False
    """Whether there are other teams."""

    def of(self, devices: Sequence[int]) -> Team:
        return Team(tuple(devices), self.meetings, self.is_part or len(devices) < len(self.devices))


def in_turns(runs: Mapping[tuple[int, ...], Run]) -> Run:
    """Run the parts of a team, which are given by their devices, and merge what they return."""
    pending, results = dict(runs), {}
    while True:
        for devices, run in list(pending.items()):
            try:
                next(run)
            except StopIteration as end:
                results.update({device: on_device(end.value, device) for device in devices})
                del pending[devices]
        if not pending:
            return merged(results)
        yield
