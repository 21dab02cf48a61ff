"""Reads one rank's share of a distributed tensor, as a joined tensor that has holes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from xlarray.checkpoint.dealing import MOST_PIECES, Dealing, dealt_pieces, is_dealt
from xlarray.checkpoint.formats.files.torch import pickles
from xlarray.checkpoint.formats.files.torch.pickles import Object, fields
from xlarray.checkpoint.joined import Joined, RankPart
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import MAX_RANK
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

Rebuild: TypeAlias = Callable[[Any], Node | None]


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
    placements: Any = spec.get("placements")
    is_per_axis = isinstance(placements, tuple | list) and len(placements) == len(counts)
    if not is_per_axis or len(coordinates) != len(counts):
        raise pickles.damaged("a DTensor's placements do not fit its mesh")

    dealings, rank = [], len(whole.dimensions)
    for along in _order(spec.get("shard_order"), len(counts)):
        if coordinates[along] >= counts[along]:
            raise pickles.damaged("a rank lies outside its mesh")
        dealings.append(_dealing(placements[along], rank, counts[along], coordinates[along]))
    pieces = dealt_pieces(whole.dimensions, filter(None, dealings), shard)
    return whole.holding([(piece, shard) for piece in pieces])


def _mesh_shape(mesh: Mapping[str, Any], rebuild: Rebuild) -> tuple[int, ...]:
    """Find a mesh's shape.

    Torch's releases store a tensor of ranks, a nested shape, or a shape for each axis.
    """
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
    """Return the mesh's axes in the order in which they cut: as recorded, and else ascending."""
    recorded: list[int] = []
    for entry in entries[:MAX_RANK] if isinstance(entries, tuple | list) else ():
        if not isinstance(entry, Object) or len(entry.arguments) != 2:
            raise pickles.damaged("a DTensor's order of shards is not torch's")
        recorded += pickles.sizes(entry.arguments[1])
    if len(set(recorded)) < len(recorded) or max(recorded, default=-1) >= count:
        raise pickles.damaged("a DTensor's order of shards does not fit its mesh")
    return recorded + [axis for axis in range(count) if axis not in recorded]


def _dealing(placement: Any, rank: int, count: int, coordinate: int) -> Dealing | None:
    kind = placement.kind if isinstance(placement, Object) else ""
    if not is_dealt(kind):
        return None
    options = fields(placement)
    axis, groups = options.get("dim"), pickles.size(options.get("split_factor", 1))
    if type(axis) is not int or not -rank <= axis < rank or not 0 < groups <= MOST_PIECES:
        raise pickles.damaged("a DTensor is cut along an axis that it does not have")
    return Dealing(axis, count, coordinate, groups)


def _sharded_tensor(whole: Whole, state: Any, rebuild: Rebuild) -> Joined | None:
    """Read a ShardedTensor, the DTensor's predecessor.

    Its state starts with this rank's shards and their offsets.
    """
    if not isinstance(state, tuple) or not state or not isinstance(state[0], list):
        return None
    if len(state[0]) > MOST_PIECES:
        raise InvalidValueError(f"its shard is made of more than {MOST_PIECES:,} pieces")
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
