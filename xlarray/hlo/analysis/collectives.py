"""What crosses devices."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xlarray.errors import Error
from xlarray.hlo import attributes
from xlarray.hlo.analysis.calls import CallGraph
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.asynchronous import synchronous
from xlarray.hlo.attributes import readers
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.devices import device_counts, device_groups, written_groups
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.meshes import is_made_up, program_mesh
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.sharding.mesh import NamedMesh
from xlarray.shape.text.scanner import Scanner

_SEND_PAIRS = "_xla_send_recv_source_target_pairs"


class Collective(NamedTuple):
    """An instruction that sends data between devices."""

    instruction: Instruction
    """Of an asynchronous pair, the start, or the instruction that it wraps."""
    kind: str
    """The opcode, without `-start`."""
    groups: Groups
    """The devices that meet; of a collective-permute, each source and its target."""
    byte_size: int
    """Of its result on one device."""
    runs: int
    """How often it runs, if every branch is taken and a loop of unknown length runs once."""
    source: str | None
    """`model.py:12`."""
    axes: tuple[str, ...] | None
    """The mesh axes along which the devices of a group differ, if the mesh is known."""
    in_branch: bool
    """Whether it may run less often than `runs`."""
    in_open_loop: bool
    """Whether `runs` is for one trip of a loop of unknown length."""


def find_collectives(calls: CallGraph, mesh: NamedMesh | None = None) -> Iterator[Collective]:
    mesh = mesh or program_mesh(calls.module)
    for computation, runs in calls.runs.items():
        for written in computation.instructions:
            if not opcode_row(written.opcode).has_effect:
                continue
            op = synchronous(written)
            if op.opcode == "send" and not op.flag("is_host_transfer"):
                groups, data = _sent_between(op), op.operands[0].shape
            elif opcode_row(op.opcode).is_collective:
                groups, data = _groups(op, calls.module), op.shape
            else:
                continue
            yield Collective(
                instruction=written,
                kind=op.opcode,
                groups=groups,
                byte_size=sum(map(stored_bytes, arrays(data))),
                runs=runs.most,
                source=calls.source(written, computation),
                axes=_spelled_axes(op) or (_varying_axes(groups, mesh) if mesh else None),
                in_branch=runs.in_branch,
                in_open_loop=runs.in_open_loop,
            )


def _groups(op: Instruction, module: Module) -> Groups:
    """Groups that contradict the header are for `verify` to refuse."""
    try:
        return device_groups(op, device_counts(module))
    except Error:
        return written_groups(op)


def _sent_between(op: Instruction) -> Groups:
    return readers.integer_lists(Scanner(op._get(attributes.FRONTEND).get(_SEND_PAIRS, "{}")))


def _spelled_axes(op: Instruction) -> tuple[str, ...]:
    groups = op._get(attributes.REPLICA_GROUPS)
    if not groups.mesh or is_made_up(groups.mesh):
        return ()
    return tuple(groups.mesh.axis_text(axis, quote="") for axis in groups.axes)


@functools.lru_cache(maxsize=256)
def _varying_axes(groups: Groups, mesh: NamedMesh) -> tuple[str, ...] | None:
    devices, sizes = mesh.grid.devices(), mesh.grid.dimensions
    places = dict(zip(devices.tolist(), np.ndindex(*sizes), strict=True))
    if not all(device in places for group in groups for device in group):
        return None
    varying = {
        axis
        for group in groups
        for axis, coordinates in enumerate(zip(*map(places.__getitem__, group), strict=True))
        if len(set(coordinates)) > 1
    }
    return tuple(mesh.names[axis] for axis in sorted(varying))
