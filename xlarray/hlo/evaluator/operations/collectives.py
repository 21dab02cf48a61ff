"""In a collective, a device brings the tuple of its operands, and takes the tuple of its results.

Data moves by the engine's copies, and what several devices get alike is made once. A reduction
folds a group's values in the group's order.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from xlarray.hlo.analysis.trees import components
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.devices import DeviceCounts, device_groups
from xlarray.hlo.evaluator.machine.arrays import Array, assign, copied, repeated, reshaped, type_of
from xlarray.hlo.evaluator.machine.bodies import ASSOCIATIVE, Body
from xlarray.hlo.evaluator.machine.program import Teamed
from xlarray.hlo.evaluator.machine.teams import GroupExchange, Run, Team, Trade, merged
from xlarray.hlo.evaluator.machine.values import Value, zeros
from xlarray.hlo.evaluator.operations.elementwise import elementwise
from xlarray.hlo.evaluator.operations.movement import concatenate
from xlarray.hlo.ir import Instruction
from xlarray.shape.shape import Shape


def kernel_for(exchange: GroupExchange) -> Teamed:
    def run(operands: list[Value], team: Team) -> Run:
        results = yield from team.meetings.meet(exchange, tuple(operands), team.devices)
        return results if exchange.op.shape.is_tuple else results[0]

    return Teamed(run)


def among_groups(op: Instruction, counts: DeviceCounts, trade: Trade) -> Teamed:
    exchange = GroupExchange(op, device_groups(op, counts), lambda number: trade)
    if absent := [device for device in range(counts.total) if device not in exchange.group_of]:
        raise op._error(f"device {absent[0]} is in none of its groups")
    return kernel_for(exchange)


def _for_each_operand(function: Callable[[Sequence[Array]], Sequence[Array]]) -> Trade:
    """Make a trade of `function`, which takes one operand from each member and gives one back."""

    def trade(brought: list[Value]) -> list[Value]:
        by_operand = zip(*brought, strict=True)
        results = map(function, by_operand)
        return list(zip(*results, strict=True))

    return trade


def _joined(parts: Sequence[Array], axis: int) -> Array:
    sizes = list(parts[0].shape)
    sizes[axis] *= len(parts)
    return concatenate(parts, axis, tuple(sizes))


def all_gather(axis: int) -> Trade:
    return _for_each_operand(lambda parts: [_joined(parts, axis)] * len(parts))


def _folded(op: Instruction, body: Body, parts: Sequence[Array]) -> Array:
    (opcode, _), element_type = body.operations[0], type_of(parts[0])
    if element_type is op.callee("to_apply").root.shape.element_type:
        total = functools.reduce(lambda x, y: body.combine([x], [y])[0], parts)
    elif opcode in ASSOCIATIVE:  # XLA has combined reductions of several types
        total = functools.reduce(elementwise(opcode, element_type, element_type), parts)
    else:
        raise op._error(f"its computation is for another type than {element_type}")
    return repeated(total, parts[0].shape)


def all_reduce(op: Instruction, body: Body) -> Trade:
    return _for_each_operand(lambda parts: [_folded(op, body, parts)] * len(parts))


def reduce_scatter(op: Instruction, body: Body, axis: int) -> Trade:
    return _for_each_operand(lambda parts: np.split(_folded(op, body, parts), len(parts), axis))


def all_to_all(axis: int | None) -> Trade:
    """Exchange parts along an axis. Without one, each member has an operand for each member."""
    if axis is None:
        return lambda brought: list(zip(*brought, strict=True))

    def turned(parts: Sequence[Array]) -> list[Array]:
        # Two copies for each member, not one for each pair of them.
        count, sizes = len(parts), parts[0].shape
        cut = (*sizes[:axis], count, count, sizes[axis] // count, *sizes[axis + 1 :])
        by_source = reshaped(_joined(parts, axis), cut)
        return [reshaped(part, sizes) for part in np.moveaxis(by_source, axis + 1, 0)]

    return _for_each_operand(turned)


def ragged_all_to_all(op: Instruction) -> Trade:
    """Exchange rows. The operands are the data, the output, and four lists of offsets and sizes."""

    def trade(brought: list[Value]) -> list[Value]:
        outputs = [copied(operands[1]) for operands in brought]
        for data, _, starts, sizes, places, _ in brought:
            parts = zip(starts.tolist(), sizes.tolist(), places.tolist(), strict=True)
            for number, (start, size, place) in enumerate(parts):
                output = outputs[number * len(outputs) // len(starts)]
                if (
                    min(start, size, place) < 0
                    or start + size > len(data)
                    or place + size > len(output)
                ):
                    raise op._error(f"{size} rows from {start} do not fit at {place}")
                assign(output[place : place + size], data[start : start + size])
        return [(output,) for output in outputs]

    return trade


def _from_sources(op: Instruction, counts: DeviceCounts, pairs: Groups) -> Teamed:
    """Give each target its source's operands, and any other device zeros."""
    group_of = components(counts.total, [(source, target) for source, target in pairs])
    groups: list[list[int]] = [[] for _ in range(max(group_of) + 1)]
    for device, number in enumerate(group_of):
        groups[number].append(device)
    source_of = {target: source for source, target in pairs}

    def trade(group: list[int], brought: list[Value]) -> list[Value]:
        of_device = dict(zip(group, brought, strict=True))
        nothing = tuple(zeros(Shape(type_of(x), x.shape)) for x in brought[0])
        return [of_device[source_of[d]] if d in source_of else nothing for d in group]

    trades = [functools.partial(trade, group) for group in groups]
    return kernel_for(GroupExchange(op, tuple(map(tuple, groups)), trades.__getitem__))


def collective_permute(op: Instruction, counts: DeviceCounts) -> Teamed:
    if "slice_sizes" in op.attributes:
        raise op._error("one that works in place is not supported")
    return _from_sources(op, counts, device_groups(op, counts))


def collective_broadcast(op: Instruction, counts: DeviceCounts) -> Teamed:
    if op.flag("has_dynamic_root"):
        raise op._error("one with a dynamic root is not supported")
    pairs = tuple((group[0], device) for group in device_groups(op, counts) for device in group)
    return _from_sources(op, counts, pairs)


def device_id(op: Instruction, counts: DeviceCounts) -> Teamed:
    """Give each device its id. Equal ids share one array, and so all that is computed from it."""
    array_of = functools.cache(lambda number: np.array(number, np.uint32))

    def id_of(device: int) -> int:
        replica, partition = divmod(device, counts.partitions)
        return replica if op.opcode == "replica-id" else partition

    def run(operands: list[Value], team: Team) -> Run:
        yield from ()  # A run is a generator, even if it never waits.
        return merged({device: array_of(id_of(device)) for device in team.devices})

    return Teamed(run)
