"""The ways to make an array, with the checks of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Assemble, Node, Source
from xlarray.literal.interop import jax_shards
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.lazy import Lazy
from xlarray.literal.literal import Literal, unwrap
from xlarray.literal.moves import result_shape
from xlarray.literal.selections import IndexSelection
from xlarray.runtime.client import check_client
from xlarray.runtime.execution.futures import when_all
from xlarray.runtime.execution.tasks import Fill
from xlarray.runtime.operations.lazy import from_node
from xlarray.runtime.operations.state import (
    ArraySpec,
    ArrayState,
    ClaimedState,
    ShardSpec,
    as_it_is,
    make,
    recut,
    shard_shape,
)
from xlarray.runtime.plans import array_shape
from xlarray.runtime.routing import HOST, Placement, live_part
from xlarray.runtime.sharding.concrete import ConcreteSharding
from xlarray.runtime.sharding.shardings import Sharding, SingleDeviceSharding, known_boxes
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, TypeLike, primitive_type
from xlarray.shape.layout import Layout, LayoutLike
from xlarray.shape.shape import Shape


def changed_shape(shape: Shape, element_type: TypeLike | None, layout: LayoutLike | None) -> Shape:
    """Return the shape after a move. The layout is kept unless another is given."""
    if element_type is None and layout is None:
        return array_shape(shape)
    chosen_type = None if element_type is None else primitive_type(element_type)
    selection = IndexSelection.of(array_shape(shape), shape.dimensions)
    return result_shape(shape, selection, chosen_type, "K" if layout is None else layout, None)


def host_values(x: Any, wanted: PrimitiveType | None) -> tuple[Shape, Node | None]:
    """Give the shape that devices keep for `x`, and the node of its values if it is an array."""
    if isinstance(x, Lazy) or jax_shards.is_jax(x):
        node = node_of(x)
        return Shape(node.element_type, node.dimensions), node
    if hasattr(x, "__dlpack__") and not isinstance(x, Literal):
        node = node_of(x)
        if isinstance(node, Source) and node.view.is_plain:
            order = Layout(node.access.minor_to_major)
            return Shape(node.element_type, node.dimensions, order), node
    stored = unwrap(x, wanted if isinstance(x, list | tuple | range | int) else None)
    return stored.shape, stored.node if stored.shape.is_array else None


def from_host(node: Node, spec: ArraySpec) -> ClaimedState:
    """Put a node on devices: cut it as a reshard does if it lies in memory, or else compute it."""
    parts: Sequence[Node] = (node,)
    boxes: tuple[Box, ...] = (Box.whole(node.dimensions),)
    if type(node) is Assemble:
        parts, boxes = node.operands, node.boxes
    sources = [part for part in parts if isinstance(part, Source)]
    if len(sources) < len(parts):
        return from_node(node, spec)
    return recut(spec, sources, Placement((HOST,) * len(boxes), boxes))


def from_callback(shape: Shape, sharding: Sharding, function: Callable[..., Any]) -> ClaimedState:
    shard_specs = [
        ShardSpec(sizes, sizes, task=Fill(shard_shape(shape, sizes), Box(start, sizes), function))
        for start, sizes in known_boxes(sharding, shape.dimensions)
    ]
    return make(ArraySpec(shape, shape.dimensions, sharding), shard_specs)


def resharded(
    source: ArrayState, shape: Shape, sharding: Sharding, saturate: bool, shares: bool
) -> ClaimedState:
    advice = "; xl.device_put moves an array between clients"
    check_client(source.sharding.devices[0].client, sharding.devices[0], advice)
    spec = ArraySpec(shape, source.sizes, sharding, shares, saturate, source.ready)
    if source.sharding._boxes(shape.dimensions) is not None:
        return recut(spec, source.shards, source.placement)
    shard_specs = list(map(as_it_is, source.shards))
    bounds = tuple(shard_spec.bounds for shard_spec in shard_specs)
    if (
        sharding._boxes(shape.dimensions) is not None
        or len(sharding.devices) != len(shard_specs)
        or sharding._shard_dimensions(shape.dimensions) not in (None, bounds)
    ):
        raise InvalidValueError(
            f"{source.sharding} does not say where its shards lie, "
            f"so they can move to a sharding like it, but cannot be recut for {sharding}"
        )
    return make(spec, shard_specs)


def single_shard(source: ArrayState, position: int, shares: bool) -> ClaimedState:
    shard = source.shards[position]
    sharding = SingleDeviceSharding(source.sharding.devices[position], source.sharding.memory_kind)
    spec = ArraySpec(shard.shape, shard.sizes, sharding, shares, after=shard.ready)
    return make(spec, [as_it_is(shard)])


def assembled(
    shape: Shape, sharding: Sharding | None, pieces: Sequence[ArrayState], shares: bool
) -> ClaimedState:
    if not pieces:
        raise InvalidValueError("an array is assembled from one array or more; got none")
    for index, piece in enumerate(pieces):
        if len(piece.shards) != 1:
            raise InvalidValueError(f"array {index} is on {len(piece.shards)} devices, not on one")
    if sharding is None:
        devices = [piece.sharding.devices[0] for piece in pieces]
        bounds = [piece.shards[0].shape.dimensions for piece in pieces]
        kind = pieces[0].sharding.memory_kind
        sharding = ConcreteSharding.from_shard_dimensions(devices, shape.dimensions, bounds, kind)
    _check_shards(shape, sharding, pieces)
    shards = [piece.shards[0] for piece in pieces]
    sizes = _live_sizes(shape, sharding._boxes(shape.dimensions), [shard.sizes for shard in shards])
    if shape.layout is None and shape.is_array:
        shape = shape.replace(layout=shards[0].shape.layout)
    after = when_all(piece.ready for piece in pieces)
    spec = ArraySpec(array_shape(shape), sizes, sharding, shares, after=after)
    return make(spec, list(map(as_it_is, shards)))


def _check_shards(shape: Shape, sharding: Sharding, pieces: Sequence[ArrayState]) -> None:
    if len(pieces) != len(sharding.devices):
        raise InvalidValueError(
            f"the sharding has {len(sharding.devices)} devices, but there are {len(pieces)} arrays"
        )
    wanted = sharding._shard_dimensions(shape.dimensions)
    for index, (piece, device) in enumerate(zip(pieces, sharding.devices, strict=True)):
        memory = piece.sharding.devices[0].memory(piece.sharding.memory_kind)
        actual = piece.shards[0].shape
        check_client(device.client, memory.device)
        if memory is not device.memory(sharding.memory_kind):
            raise InvalidValueError(
                f"array {index} is in the {memory.kind} memory of {memory.device}, "
                f"but the sharding wants the {sharding.memory_kind} memory of {device}"
            )
        if actual.element_type is not shape.element_type:
            raise InvalidTypeError(
                f"array {index} is {actual.element_type}, not {shape.element_type}"
            )
        if actual.rank != shape.rank:
            raise InvalidValueError(f"array {index} has rank {actual.rank}, not {shape.rank}")
        expected = shard_shape(shape, wanted[index] if wanted else actual.dimensions)
        if actual.without_layout() != expected.without_layout():
            raise InvalidValueError(
                f"array {index} is {actual.without_layout()}, "
                f"but the shard of {device} is {expected.without_layout()}"
            )


def _live_sizes(
    shape: Shape, boxes: Sequence[Box] | None, shard_sizes: list[tuple[int, ...]]
) -> tuple[int, ...]:
    """Find the array's live sizes. The shards' live elements must form one box at its start."""
    if boxes is None or not shape.dynamic_axes:
        return shape.dimensions
    lives = [Box(box.start, sizes) for box, sizes in zip(boxes, shard_sizes, strict=True)]
    ends = list(shape.dimensions)
    for axis in shape.dynamic_axes:
        ends[axis] = max((live.limit[axis] for live in lives if live.dimensions[axis]), default=0)
    sizes = tuple(ends)
    for index, (box, live) in enumerate(zip(boxes, lives, strict=True)):
        if (expected := live_part(box, sizes)) != live:
            raise InvalidValueError(
                f"array {index} has live sizes {live.dimensions}, which leave a hole: "
                f"an array of live sizes {sizes} has {expected.dimensions} there"
            )
    return sizes
