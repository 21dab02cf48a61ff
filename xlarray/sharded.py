"""`hlo.evaluate_sharded` runs the evaluator on the shards of Arrays.

This is the one place that needs both `hlo` and `runtime`.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.hlo.devices import device_counts
from xlarray.hlo.evaluator.custom_calls import CustomCalls
from xlarray.hlo.evaluator.evaluation import Evaluation, Observer, watching
from xlarray.hlo.evaluator.machine.teams import on_device
from xlarray.hlo.evaluator.machine.values import Value, accept, grouped, leaves, store
from xlarray.hlo.evaluator.partitioning import (
    REPLICATED,
    UNKNOWN_SHARDINGS,
    Partitioning,
    Split,
    accept_shards,
    is_partitioned,
    shardings_of,
)
from xlarray.hlo.ir import Instruction, Module
from xlarray.literal.literal import wrap
from xlarray.runtime.array import Array, device_put
from xlarray.runtime.client import Device
from xlarray.runtime.sharding.shardings import GspmdSharding


def evaluate_sharded(
    module: Module,
    *arguments: Any,
    custom_calls: CustomCalls | None = None,
    observe: Observer | None = None,
) -> Any:
    """Run a module on as many devices as it names, with its collectives.

    Args:
        module: one that XLA has partitioned, or a program of replicas.
        arguments: for each parameter, a list with one array for each device; or a whole array,
            which is cut by the parameter's sharding; or an `xl.Array`, whose shards are taken.
        custom_calls: as for `evaluate`. Devices that have the same operands share one call.
        observe: is called with each instruction as it finishes, a read-only literal and a device.

    The result is a list with a literal for each device. Given Arrays, it is an Array, or a tuple of
    them, on the same devices and with the shardings of the module's result.

    >>> module = hlo.parse('''HloModule m, replica_count=2 ENTRY main { x = s32[1] parameter(0)
    ...   y = s32[2] all-gather(x), dimensions={0}, replica_groups={} }''')
    >>> [np.asarray(result).tolist() for result in hlo.evaluate_sharded(module, [[3], [4]])]
    [[3, 4], [3, 4]]
    """
    run = Evaluation(module, custom_calls, watching(observe, with_devices=True))
    run.check_count(arguments)
    count, devices = device_counts(module).total, _devices_of(arguments)
    if devices and len(devices) != count:
        raise InvalidValueError(
            f"the module runs on {count} devices; its Arrays are on {len(devices)}"
        )

    partitioning = Partitioning(module) if _takes_shards(run, arguments) else None
    values = [
        _shards(partitioning, op, given) if partitioning else _whole(op, given, count)
        for op, given in zip(module.entry.parameters, arguments, strict=True)
    ]
    result = run.result(values, count)
    if not devices:
        return [wrap(store(on_device(result, d), module.entry_layout.result)) for d in range(count)]
    if partitioning:
        if partitioning.counts.replicas == 1 and any(
            each.is_stacked for each in partitioning.result
        ):
            warnings.warn(UNKNOWN_SHARDINGS, RuntimeWarning, stacklevel=2)
        placed = [
            _assembled(*each, devices)
            for each in zip(partitioning.result, leaves(result), strict=True)
        ]
    else:
        root = module.entry.root
        parts = zip(leaves(on_device(result, 0)), shardings_of(root), strict=True)
        placed = [device_put(x, GspmdSharding(devices, each or REPLICATED)) for x, each in parts]
    return grouped(iter(placed), module.entry.root.shape)


def _devices_of(arguments: Sequence[Any]) -> tuple[Device, ...]:
    found = {given.sharding.devices for given in arguments if isinstance(given, Array)}
    if len(found) > 1:
        raise InvalidValueError("the Arrays must be on the same devices, in the same order")
    return found.pop() if found else ()


def _takes_shards(run: Evaluation, arguments: Sequence[Any]) -> bool:
    """Tell whether the module's parameters are shards rather than whole arrays.

    If the module does not show that, an Array with other dimensions than its parameter's does.
    """
    pairs = zip(run.module.entry.parameters, arguments, strict=True)
    is_larger = any(isinstance(x, Array) and x.dimensions != op.shape.dimensions for op, x in pairs)
    return is_partitioned(run.module, run.needs) or (is_larger and not run.needs.has_shard_maps)


def _subject(op: Instruction) -> str:
    return f"the argument for parameter {op.payload} (%{op.name})"


def _whole(op: Instruction, given: Any, count: int) -> Value:
    """Accept an argument for an unpartitioned module, which has whole arrays on every device."""
    if isinstance(given, list):
        return accept_shards(given, op.shape, _subject(op), count)
    return accept(given.to_literal() if isinstance(given, Array) else given, op.shape, _subject(op))


def _shards(partitioning: Partitioning, op: Instruction, given: Any) -> Value:
    if not isinstance(given, Array):
        return partitioning.accept(op.parameter_number, given)
    if not op.shape.is_array:
        raise InvalidTypeError(f"{_subject(op)} must be {op.shape.without_layout()}; got an Array")
    (split,) = partitioning.parameters[op.parameter_number]
    if not split.is_stacked:
        if given.dimensions != split.whole.dimensions:
            raise InvalidValueError(
                f"{_subject(op)} must be {split.whole.without_layout()}; got {given.shape}"
            )
        if given.sharding._boxes(given.dimensions) not in (None, split.boxes):
            raise InvalidValueError(
                f"{_subject(op)} must be sharded as {split.sharding}; "
                f"reshard it to an xl.GspmdSharding of that"
            )
    shards = [shard.to_literal() for shard in given.disassemble()]
    if all(shard.dimensions == (1, *op.shape.dimensions) for shard in shards):
        shards = [shard.reshape(op.shape.dimensions) for shard in shards]
    return partitioning.accept(op.parameter_number, shards)


def _assembled(split: Split, value: Value, devices: tuple[Device, ...]) -> Array:
    shards = [
        device_put(on_device(value, at).reshape(box.dimensions), device)
        for at, (device, box) in enumerate(zip(devices, split.boxes, strict=True))
    ]
    return Array.from_single_device_arrays(
        split.whole, GspmdSharding(devices, split.sharding), shards
    )
