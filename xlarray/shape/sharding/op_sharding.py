"""Shardings to and from OpSharding messages."""

from dataclasses import replace
from typing import Any

from xlarray.errors import InvalidValueError
from xlarray.shape.sharding.forms import (
    GROUP_RELATIONS,
    Form,
    Leaf,
    Members,
    ShardGroup,
    ShardingKind,
    tiled,
)
from xlarray.shape.sharding.grid import MAX_GRID_AXES, iota_grid, listed_grid
from xlarray.shape.sharding.mesh import axis_refs_from_proto, mesh_from_proto, mesh_leaf

# The kinds that may set each field. XLA ignores a field elsewhere, which hides a wrong type.
# tile_assignment_dimensions is not here, as some writers fill it in for every kind.
_OWNERS = {
    "tile_assignment_devices": (ShardingKind.TILED, ShardingKind.MAXIMAL),
    "iota_reshape_dims": (ShardingKind.TILED,),
    "iota_transpose_perm": (ShardingKind.TILED,),
    "replicate_on_last_tile_dim": (ShardingKind.TILED,),
    "last_tile_dims": (ShardingKind.TILED,),
    "tuple_shardings": (ShardingKind.TUPLE,),
    "is_shard_group": tuple(kind for kind in ShardingKind if kind is not ShardingKind.TUPLE),
}


def form_fields(form: Form) -> dict[str, Any]:
    if isinstance(form, tuple):
        return {"type": ShardingKind.TUPLE, "tuple_shardings": list(map(form_fields, form))}
    fields: dict[str, Any] = {"type": form.kind}
    if form.device is not None:
        fields["tile_assignment_devices"] = [form.device]
    if grid := form.grid:
        fields["tile_assignment_dimensions"] = grid.dimensions
        if grid.listed:
            fields["tile_assignment_devices"] = grid.listed
        else:
            fields["iota_reshape_dims"], fields["iota_transpose_perm"] = grid.iota()
    if form.subgroups == (ShardingKind.REPLICATED,):
        fields["replicate_on_last_tile_dim"] = True
    else:
        fields["last_tile_dims"] = form.subgroups
    if form.group:
        fields["is_shard_group"] = True
        fields["shard_group_id"] = form.group.number
        fields["shard_group_type"] = GROUP_RELATIONS.index(form.group.relation)
    return fields


def read_message(message: Any) -> Form:
    if _checked_kind(message) is not ShardingKind.TUPLE:
        return _read_leaf(message)
    members, size = Members(), message.ByteSize()
    for member in message.tuple_shardings:
        if _checked_kind(member) is ShardingKind.TUPLE:
            raise InvalidValueError("a tuple of shardings is flat: it cannot hold a tuple")
        members.add(_read_leaf(member), size)
    return tuple(members.leaves)


def _kind(number: int) -> ShardingKind:
    try:
        return ShardingKind(number)
    except ValueError:
        raise InvalidValueError(f"no type of sharding has the number {number}") from None


def _checked_kind(message: Any) -> ShardingKind:
    kind = _kind(message.type)
    for field, owners in _OWNERS.items():
        if kind not in owners and getattr(message, field):
            raise InvalidValueError(f"a sharding of type {kind} cannot have {field}")
    return kind


def _read_leaf(message: Any) -> Leaf:
    kind, devices = ShardingKind(message.type), message.tile_assignment_devices
    if message.HasField("named_sharding"):
        leaf = _read_named(message.named_sharding)
    elif kind is ShardingKind.TILED:
        leaf = _read_tiled(message)
    elif kind is not ShardingKind.MAXIMAL:
        leaf = Leaf(kind)
    elif len(devices) != 1:
        raise InvalidValueError(f"a maximal sharding names one device; got {len(devices)}")
    elif devices[0] < 0:
        raise InvalidValueError(f"a device's number cannot be negative; got {devices[0]}")
    else:
        leaf = Leaf(kind, devices[0])
    return replace(leaf, group=_read_group(message)) if message.is_shard_group else leaf


def _read_named(message: Any) -> Leaf:
    mesh = mesh_from_proto(message.mesh)
    if mesh.grid.listed and not mesh.names:
        return Leaf(ShardingKind.MAXIMAL, mesh.grid.listed[0])
    if message.reduction_op:
        raise InvalidValueError("an unreduced sharding can only wait for a sum")
    dimensions = [axis_refs_from_proto(each.axes, mesh) for each in message.dim_shardings]
    manual = axis_refs_from_proto(message.manual_axes, mesh)
    return mesh_leaf(mesh, dimensions, manual, axis_refs_from_proto(message.unreduced_axes, mesh))


def _read_tiled(message: Any) -> Leaf:
    dimensions, devices = message.tile_assignment_dimensions, message.tile_assignment_devices
    if not message.iota_reshape_dims and not message.iota_transpose_perm:
        grid = listed_grid(dimensions, devices)
    elif devices:
        raise InvalidValueError("a grid has either a list of devices or an iota; this has both")
    else:
        grid = iota_grid(dimensions, message.iota_reshape_dims, message.iota_transpose_perm)

    if len(message.last_tile_dims) > MAX_GRID_AXES:
        raise InvalidValueError(f"last_tile_dims may have at most {MAX_GRID_AXES} entries")
    subgroups = list(map(_kind, message.last_tile_dims))
    if message.replicate_on_last_tile_dim:
        if subgroups:
            raise InvalidValueError("replicate_on_last_tile_dim cannot go with last_tile_dims")
        subgroups = [ShardingKind.REPLICATED]
    leaf = tiled(grid, subgroups)
    # A list of one device has no text, and XLA reads it as replicated.
    return Leaf(ShardingKind.REPLICATED) if len(devices) == 1 and leaf.grid else leaf


def _read_group(message: Any) -> ShardGroup:
    relation, number = message.shard_group_type, message.shard_group_id
    if not 0 <= relation < len(GROUP_RELATIONS):
        raise InvalidValueError(f"no type of shard group has the number {relation}")
    if number < 0:
        raise InvalidValueError(f"a shard group's number cannot be negative; got {number}")
    return ShardGroup(GROUP_RELATIONS[relation], number)
