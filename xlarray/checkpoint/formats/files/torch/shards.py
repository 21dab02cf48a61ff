"""One rank's share of a distributed tensor, as a joined tensor that has holes.

A DTensor gives a placement for each axis of its mesh. In turn, each deals out what the ones before
left of some axis of the tensor, as `torch.chunk` does: the last shares may be short or empty. The
rank's coordinates in the mesh say which share is its own.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from xlarray.checkpoint.formats.files.torch import pickles
from xlarray.checkpoint.formats.files.torch.pickles import Object, fields
from xlarray.checkpoint.joined import Joined, RankPart
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

Rebuild: TypeAlias = Callable[[Any], Node | None]
Runs: TypeAlias = list[range]  # the indices of an axis that a rank holds, in its own order

_MOST_PIECES = 1024  # of one shard


class Whole(NamedTuple):
    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    label: str  # of the rank's file

    def holding(self, pieces: list[tuple[Piece, Node]]) -> Joined:
        shape, whole = Shape(self.element_type, self.dimensions, None), Box.whole(self.dimensions)
        for (box, _), shard in pieces:
            is_inside = len(box.start) == shape.rank and box.intersection(whole) == box
            if shard.element_type is not self.element_type or (box.size and not is_inside):
                raise InvalidValueError(f"its shard, {shard.shape}, is no part of {shape}")
        file = os.path.basename(self.label)
        parts = tuple(RankPart(piece, shard, file) for piece, shard in pieces if piece.box.size)
        return Joined(self.element_type, self.dimensions, parts)


def _dtensor(whole: Whole, state: Any, rebuild: Rebuild) -> Joined | None:
    attributes = fields(state)
    if (shard := rebuild(attributes.get("_local_tensor"))) is None:
        return None
    spec = fields(attributes.get("_spec"))
    mesh = fields(spec.get("mesh"))
    if "_coordinate_on_dim" in mesh and mesh["_coordinate_on_dim"] is None:
        return whole.holding([])  # this rank is outside the mesh
    coordinates, counts = pickles.sizes(mesh.get("_coordinate_on_dim")), _mesh_shape(mesh, rebuild)
    placements = spec.get("placements")
    if not isinstance(placements, tuple | list) or not len(placements) == len(counts) == len(
        coordinates
    ):
        raise pickles.damaged("a DTensor's placements do not fit its mesh")

    held = [[range(size)] for size in whole.dimensions]
    for along in _order(spec.get("shard_order"), len(counts)):
        if coordinates[along] >= counts[along]:
            raise pickles.damaged("a rank lies outside its mesh")
        _place(held, placements[along], counts[along], coordinates[along])
    expected = tuple(sum(map(len, runs)) for runs in held)
    if shard.dimensions != expected and (all(expected) or all(shard.dimensions)):
        raise InvalidValueError(
            f"its shard is {shard.shape}, but its placements imply dimensions {list(expected)}"
        )
    return whole.holding([(piece, shard) for piece in _pieces(held)])


def _mesh_shape(mesh: Mapping[str, Any], rebuild: Rebuild) -> tuple[int, ...]:
    """By torch's age, a mesh has a tensor of ranks, a nested shape, or a shape for each axis."""
    if "_layout" not in mesh:
        if (ranks := rebuild(mesh.get("mesh"))) is None:
            raise pickles.damaged("a DTensor's mesh has no shape")
        return ranks.dimensions
    layout = fields(mesh["_layout"])
    axes = layout.get("axes", layout.get("shape"))
    axes = axes if isinstance(axes, tuple | list) else [axes]
    if len(axes) > MAX_RANK:
        raise pickles.damaged("a DTensor's mesh has too many axes")
    factors = (fields(axis).get("shape") if isinstance(axis, Object) else axis for axis in axes)
    return tuple(math.prod(pickles.sizes([f] if isinstance(f, int) else f)) for f in factors)


def _order(entries: Any, count: int) -> list[int]:
    """The mesh's axes, in the order in which they cut. That is their own unless it is recorded."""
    recorded: list[int] = []
    for entry in entries[:MAX_RANK] if isinstance(entries, tuple | list) else ():
        if not isinstance(entry, Object) or len(entry.arguments) != 2:
            raise pickles.damaged("a DTensor's order of shards is not torch's")
        recorded += pickles.sizes(entry.arguments[1])
    if len(set(recorded)) < len(recorded) or max(recorded, default=-1) >= count:
        raise pickles.damaged("a DTensor's order of shards does not fit its mesh")
    return recorded + [axis for axis in range(count) if axis not in recorded]


def _place(held: list[Runs], placement: Any, count: int, coordinate: int) -> None:
    kind = placement.kind if isinstance(placement, Object) else ""
    if kind == "Replicate":
        return
    if kind not in ("Shard", "_StridedShard"):
        raise InvalidValueError(
            f"it is placed as {brief(kind)}, so the ranks do not simply hold parts of it; "
            f"redistribute it to Shard or Replicate before saving"
        )
    options = fields(placement)
    axis, groups = options.get("dim"), pickles.size(options.get("split_factor", 1))
    if (
        type(axis) is not int
        or not -len(held) <= axis < len(held)
        or not 0 < groups <= _MOST_PIECES
    ):
        raise pickles.damaged("a DTensor is cut along an axis that it does not have")
    # A strided shard is this rank's share of each of the groups that a later axis will deal out.
    runs = held[axis]
    shares = (_chunk(_chunk(runs, groups, group), count, coordinate) for group in range(groups))
    held[axis] = list(itertools.chain.from_iterable(shares))
    if math.prod(map(len, held)) > _MOST_PIECES or len(runs) * groups > _MOST_PIECES:
        raise InvalidValueError(f"its shard is made of more than {_MOST_PIECES:,} pieces")


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    share = -(-sum(map(len, runs)) // count)
    start, stop, chunk = index * share, (index + 1) * share, []
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            chunk.append(part)
        start, stop = start - len(run), stop - len(run)
    return chunk


def _pieces(held: list[Runs]) -> Iterator[Piece]:
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in held
    ]
    for axes in itertools.product(*placed):
        box = Box(tuple(run.start for run, _ in axes), tuple(len(run) for run, _ in axes))
        yield Piece(box, tuple(offset for _, offset in axes))


def _sharded_tensor(whole: Whole, state: Any, rebuild: Rebuild) -> Joined | None:
    """The DTensor's predecessor. Its state starts with this rank's shards and their offsets."""
    if not isinstance(state, tuple) or not state or not isinstance(state[0], list):
        return None
    if len(state[0]) > _MOST_PIECES:
        raise InvalidValueError(f"its shard is made of more than {_MOST_PIECES:,} pieces")
    pieces = []
    for attributes in map(fields, state[0]):
        if (shard := rebuild(attributes.get("tensor"))) is None:
            return None
        start = pickles.sizes(fields(attributes.get("metadata")).get("shard_offsets"))
        if len(start) != len(shard.dimensions):
            raise pickles.damaged("a shard has more or fewer offsets than axes")
        pieces.append((Piece(Box(start, shard.dimensions), (0,) * len(start)), shard))
    return whole.holding(pieces)


SUBCLASSES = {"DTensor": _dtensor, "ShardedTensor": _sharded_tensor}
