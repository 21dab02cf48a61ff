"""What the sharding of one array consists of, and XLA's normal form of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import NamedTuple, TypeAlias

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_RANK
from xlarray.shape.sharding.grid import MAX_DEVICES, DeviceGrid


class ShardingKind(IntEnum):
    """The kinds of sharding are numbered as in OpSharding."""

    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    UNKNOWN = 5
    UNREDUCED = 6

    def __str__(self) -> str:
        return self.name.lower()


# What a grid's trailing axes may stand for, in the order of the normal form.
SUBGROUP_KINDS = (ShardingKind.MANUAL, ShardingKind.UNREDUCED, ShardingKind.REPLICATED)
# Indexed by OpSharding's shard_group_type.
GROUP_RELATIONS = ("shard_as", "shard_like")


class ShardGroup(NamedTuple):
    """A shard group asks XLA's propagation to shard the instructions with this number alike."""

    relation: str
    number: int


@dataclass(frozen=True, slots=True)
class Leaf:
    kind: ShardingKind
    device: int | None = None
    """Only a maximal sharding has a device."""
    grid: DeviceGrid | None = None
    """Only a tiled sharding has a grid."""
    subgroups: tuple[ShardingKind, ...] = ()
    """The meaning of the grid's last axes, which split no dimension of the array."""
    group: ShardGroup | None = None

    @property
    def pieces(self) -> tuple[int, ...]:
        """Return how many pieces the grid cuts each dimension into."""
        dimensions = self.grid.dimensions if self.grid else ()
        return dimensions[: len(dimensions) - len(self.subgroups)]


Form: TypeAlias = Leaf | tuple[Leaf, ...]


def tiled(grid: DeviceGrid, subgroups: Sequence[ShardingKind]) -> Leaf:
    """Make a leaf in normal form: one axis for each kind of subgroup, in order; replicas sorted."""
    rank = len(grid.dimensions) - len(subgroups)
    if rank < 0:
        raise InvalidValueError(
            f"a grid of {len(grid.dimensions)} axes cannot end in {len(subgroups)} subgroups"
        )
    if rank > MAX_RANK:
        raise InvalidValueError(f"a sharding's rank may be at most {MAX_RANK}; got {rank}")
    for kind in subgroups:
        if kind not in SUBGROUP_KINDS:
            raise InvalidValueError(f"a subgroup is manual, unreduced or replicated; got {kind}")

    pieces = grid.dimensions[:rank]
    axes = sorted(
        range(rank, len(grid.dimensions)), key=lambda i: SUBGROUP_KINDS.index(subgroups[i - rank])
    )
    sizes: dict[ShardingKind, int] = {}
    for axis in axes:
        if grid.dimensions[axis] > 1:
            kind = subgroups[axis - rank]
            sizes[kind] = sizes.get(kind, 1) * grid.dimensions[axis]

    if prod(pieces) == 1:
        kinds = set(sizes or subgroups)
        if len(kinds) == 1:
            return Leaf(kinds.pop())
        if not pieces and not sizes:
            return Leaf(ShardingKind.REPLICATED)  # a grid without axes has no text
    grid = grid.transpose([*range(rank), *axes]).reshape([*pieces, *sizes.values()])
    if ShardingKind.REPLICATED in sizes:
        grid = grid.sort_last_axis()
    return Leaf(ShardingKind.TILED, grid=grid, subgroups=tuple(sizes))


class Members:
    """Collect a tuple's leaves, and limit iotas that become lists, which could fill the memory."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self._listed = 0

    def add(self, leaf: Leaf, input_size: int) -> None:
        self._listed += len(leaf.grid.listed) if leaf.grid else 0
        if self._listed > MAX_DEVICES + input_size:
            raise InvalidValueError(
                f"the iotas of a tuple may turn into lists of at most {MAX_DEVICES:,} devices "
                f"in all; member {len(self.leaves)} goes over"
            )
        self.leaves.append(leaf)
