"""Find the instructions that send data between devices, and how much they send."""

import functools
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import product, takewhile
from typing import NamedTuple

from xlarray.errors import Error
from xlarray.hlo import attributes
from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.op_names import Phase
from xlarray.hlo.analysis.provenance import Place, Provenance, is_combined
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.asynchronous import stage_of, synchronous
from xlarray.hlo.attributes import readers
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.devices import device_counts, device_groups, has_passed_partitioner, written_groups
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.meshes import is_made_up, program_mesh
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.sharding.mesh import NamedMesh
from xlarray.shape.text.scanner import Scanner

_SEND_PAIRS = "_xla_send_recv_source_target_pairs"
_ASKS_FOR_A_SHARDING = re.compile(r"Sharding$|SPMDFullToShardShape|xla\.sdy\.(?:Global|Manual)")
# The three ways to write a sharding: with tiles, with a mesh's axes, and as Shardy does.
_SPLITS = re.compile(r"""devices=\[|[\[,] ?\{(?:\\?"|')""")


class Part(NamedTuple):
    """A part is what a collective moves for one line of the program."""

    byte_size: int
    sent_bytes: int
    source: str | None
    scope: str | None
    phase: Phase | None
    function: str | None
    caller: str | None


class Collective(NamedTuple):
    """A collective is an instruction that sends data between devices."""

    instruction: Instruction
    """For an asynchronous pair, this is the start or the instruction that it wraps."""
    kind: str
    """The opcode, without `-start`."""
    groups: Groups
    """The groups of devices that exchange data, or a collective-permute's source-target pairs."""
    byte_size: int
    """The bytes of its result on one device."""
    runs: int
    """How often it runs, if every branch is taken and a loop of unknown length runs once."""
    source: str | None
    """Its source line, as in `model.py:12`."""
    axes: tuple[str, ...] | None
    """The mesh axes along which the devices of a group differ, if the mesh is known."""
    in_branch: bool
    """Whether it may run less often than `runs`."""
    in_open_loop: bool
    """Whether `runs` is for one trip of a loop of unknown length."""
    sent_bytes: int
    """What one device sends in one run, if the devices of a group form a ring."""
    scope: str | None
    """The named scopes that all of its parts are in, as in `layer_0/mlp`."""
    parts: tuple[Part, ...]
    """There is a part for each of the collectives that XLA has combined into this one."""


def find_collectives(analysis: Analysis, mesh: NamedMesh | None = None) -> Iterator[Collective]:
    module = analysis.module
    mesh = mesh or program_mesh(module)
    for computation, runs in analysis.calls.runs.items():
        for written in computation.instructions:
            if not opcode_row(written.opcode).has_effect:
                continue
            op = synchronous(written)
            if op.opcode == "send" and not op.flag("is_host_transfer"):
                groups, data, share = _sent_between(op), op.operands[0].shape, Fraction(1)
            elif sent_share := opcode_row(op.opcode).sent_share:
                groups, data = _groups(op, module), op.shape
                share = sent_share(_ring_size(op, groups))
            else:
                continue
            sizes = list(map(stored_bytes, arrays(data)))
            own = analysis.provenances.of(written, computation)
            members = _members(analysis, written, computation) if is_combined(op) else []
            if len(members) == len(sizes):
                charges = [(size, each or own) for size, each in zip(sizes, members, strict=True)]
            else:
                charges = [(sum(sizes), own)]
            parts = [_part(size, share, origin) for size, origin in charges]
            yield Collective(
                instruction=written,
                kind=op.opcode,
                groups=groups,
                byte_size=sum(sizes),
                runs=runs.most,
                source=own.source,
                axes=_spelled_axes(op) or (_varying_axes(groups, mesh) if mesh else None),
                in_branch=runs.in_branch,
                in_open_loop=runs.in_open_loop,
                sent_bytes=sum(part.sent_bytes for part in parts),
                scope=_common_scope(parts),
                parts=tuple(parts),
            )


def _part(byte_size: int, share: Fraction, origin: Provenance) -> Part:
    sent_bytes = math.ceil(byte_size * share)
    source, scope, phase, function, caller, _ = origin
    return Part(byte_size, sent_bytes, source, scope, phase, function, caller)


def _ring_size(op: Instruction, groups: Groups) -> int:
    """Return the size of a group. Without device counts, a gather's or scatter's shapes give it."""
    size = max((len(set(group)) for group in groups), default=1)
    if size <= 1 and op.opcode in ("all-gather", "reduce-scatter"):
        sides = op.operands[0].shape, op.shape
        counts = [stored_bytes(next(arrays(side), side)) for side in sides]
        size = max(counts) // max(min(counts), 1)
    return max(size, 1)


def _members(
    analysis: Analysis, combined: Instruction, computation: Computation
) -> list[Provenance | None]:
    """Return the provenance of each collective that XLA has combined into this one.

    The combined collective has the metadata of just one of them. XLA leaves that of the others on
    the get-tuple-elements of its result. Where it has not, each is charged to what computes its
    operand.
    """
    provenances, users = analysis.provenances, computation.users
    ends = users[combined] if stage_of(combined.opcode) else (combined,)
    picked = {
        user.integer("index"): provenances.of(user, computation)
        for end in ends
        for user in users[end]
        if user.opcode == "get-tuple-element" and analysis.module.source_of(user)
    }
    return [
        picked.get(at) or provenances.of_array(Place(operand, computation))
        for at, operand in enumerate(combined.operands)
    ]


def _common_scope(parts: list[Part]) -> str | None:
    levels = zip(*((part.scope or "").split("/") for part in parts), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return "/".join(names[0] for names in shared) or None


def awaits_partitioning(module: Module) -> bool:
    """Tell whether XLA has yet to turn a module's shardings into collectives."""
    if has_passed_partitioner(module) or device_counts(module).partitions == 1:
        return False
    is_sharded = has_collectives = False
    for op in module.instructions():
        if op.opcode == "custom-call" and _ASKS_FOR_A_SHARDING.match(
            op.string("custom_call_target", "")
        ):
            return True
        texts = (op.attributes.get(key, "") for key in ("sharding", "frontend_attributes"))
        is_sharded = is_sharded or any(map(_SPLITS.search, texts))
        is_collective = opcode_row(op.opcode.removesuffix("-start")).is_collective
        has_collectives = has_collectives or (is_collective and "channel_id" in op.attributes)
    return is_sharded and not has_collectives


def _groups(op: Instruction, module: Module) -> Groups:
    """Return the device groups. Any that contradict the header are left for `verify` to refuse."""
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
    places = dict(zip(devices.tolist(), product(*map(range, sizes)), strict=True))
    if not all(device in places for group in groups for device in group):
        return None
    varying = {
        axis
        for group in groups
        for axis, coordinates in enumerate(zip(*map(places.__getitem__, group), strict=True))
        if len(set(coordinates)) > 1
    }
    return tuple(mesh.names[axis] for axis in sorted(varying))
