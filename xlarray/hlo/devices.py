"""Count the devices that a module runs on, and find which of them meet in a collective.

Devices are numbered `replica * partitions + partition`. What the numbers in an instruction's
groups stand for depends on two of its attributes:

    no channel_id              replicas; each partition has these groups
    use_global_device_ids      devices
    only a channel_id          partitions; each replica has these groups. But in an all-gather, an
                               all-reduce or a reduce-scatter: replicas, with all their partitions
"""

import functools
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo import attributes
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.meshes import meshes_of
from xlarray.shape.arguments import brief
from xlarray.shape.sharding.grid import MAX_DEVICES
from xlarray.shape.sharding.hlo_sharding import named_device_count

_SPAN_PARTITIONS = "all-gather", "all-reduce", "reduce-scatter"


class DeviceCounts(NamedTuple):
    replicas: int = 1
    partitions: int = 1

    @property
    def total(self) -> int:
        return self.replicas * self.partitions


_COUNTS: WeakKeyDictionary[Module, DeviceCounts] = WeakKeyDictionary()


def device_counts(module: Module) -> DeviceCounts:
    """Read the counts from the header, or infer them: protos and lowered JAX text omit them."""
    if module not in _COUNTS:
        keys = "replica_count", "num_partitions"
        if any(key in module.attributes for key in keys):
            counts = DeviceCounts(*(_stated(module, key) for key in keys))
        else:
            counts = _inferred(module)
        if counts.total > MAX_DEVICES:
            raise InvalidValueError(f"a module may have at most {MAX_DEVICES:,} devices")
        _COUNTS[module] = counts
    return _COUNTS[module]


def has_passed_partitioner(module: Module) -> bool:
    """Tell whether a module shows that XLA's SPMD partitioner has run. False proves nothing.

    The partitioner adds `_spmd` to the entry's name, and scheduling comes after it.
    """
    return module._is_scheduled or "_spmd" in module.entry.name


def _stated(module: Module, key: str) -> int:
    text = module.attributes.get(key, "1")
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and int(text)):
        raise InvalidValueError(f"{key} must be a positive integer; got {brief(text)}")
    return int(text)


def _inferred(module: Module) -> DeviceCounts:
    """Return the smallest counts that cover every device in a mesh, collective or sharding."""
    replicas = devices = 1
    partitions = max((prod(mesh.grid.dimensions) for mesh in meshes_of(module).values()), default=1)
    for op in module.instructions():
        if "sharding" in op.attributes:
            try:
                partitions = max(partitions, named_device_count(op._get(attributes.SHARDING)))
            except Error:  # a form that only an older or a newer XLA has
                continue
        if "replica_groups" in op.attributes or "source_target_pairs" in op.attributes:
            count = _count_named(written_groups(op))
            mode = _mode(op)
            if mode == "devices":
                devices = max(devices, count)
            elif mode == "partitions":
                partitions = max(partitions, count)
            else:
                replicas = max(replicas, count)
    return DeviceCounts(replicas, max(partitions, -(-devices // replicas)))


@functools.lru_cache(maxsize=64)
def _count_named(groups: Groups) -> int:
    return max((max(group, default=0) for group in groups), default=0) + 1


def _mode(op: Instruction) -> str:
    if "channel_id" not in op.attributes:
        return "replicas"
    if op.flag("use_global_device_ids"):
        return "devices"
    return "whole replicas" if op.opcode.startswith(_SPAN_PARTITIONS) else "partitions"


def written_groups(op: Instruction) -> Groups:
    """Return the replica groups as written, or a collective-permute's source-target pairs."""
    if not op.opcode.startswith("collective-permute"):
        return op._get(attributes.REPLICA_GROUPS).members
    pairs = op._get(attributes.PAIRS)
    if any(len(pair) != 2 for pair in pairs):
        raise op._error("each of source_target_pairs must have two numbers")
    return pairs


def device_groups(op: Instruction, counts: DeviceCounts) -> Groups:
    """Return `written_groups`, translated to device numbers."""
    groups, mode = written_groups(op), _mode(op)
    if op.opcode.startswith("collective-permute") and not groups:
        return ()
    try:
        return _flattened(groups, mode, counts)
    except Error as error:
        raise op._error(str(error)) from None


@functools.lru_cache(maxsize=64)
def _flattened(groups: Groups, mode: str, counts: DeviceCounts) -> Groups:
    replicas, partitions = counts
    count = {"devices": counts.total, "partitions": partitions}.get(mode, replicas)
    for number in (extreme(group) for group in groups for extreme in (min, max)):
        if not 0 <= number < count:
            unit = mode.removeprefix("whole ")
            raise InvalidValueError(f"it names {unit[:-1]} {number}, but {unit} number {count}")
    groups = groups or (tuple(range(count)),)
    if mode == "replicas":
        return tuple(
            tuple(replica * partitions + partition for replica in group)
            for group in groups
            for partition in range(partitions)
        )
    if mode == "partitions":
        return tuple(
            tuple(replica * partitions + partition for partition in group)
            for group in groups
            for replica in range(replicas)
        )
    if mode == "whole replicas":
        return tuple(
            tuple(replica * partitions + each for replica in group for each in range(partitions))
            for group in groups
        )
    return groups
