"""An array as a node of a lazy one, and an array that is computed from such a node."""

from __future__ import annotations

from typing import Any

from xlarray.engine.buffers import Buffer
from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import empty, sliced
from xlarray.graph.sinks.memory import stored
from xlarray.literal.stored import check_array
from xlarray.runtime.execution.backend import in_place
from xlarray.runtime.execution.scheduler import Work
from xlarray.runtime.execution.tasks import Compute, joined
from xlarray.runtime.operations.host import fetching_steps
from xlarray.runtime.operations.state import (
    ArraySpec,
    ClaimedState,
    ShardSpec,
    make,
    scheduler_of,
    shard_shape,
)
from xlarray.runtime.routing import HOST, Placement, check_covered
from xlarray.runtime.sharding.shardings import known_boxes
from xlarray.shape.boxes import Box

_MOST_SENT_BYTES = 64 << 10  # of the caller's memory, within a graph that goes to a worker


def as_node(owned: ClaimedState) -> Node:
    """Give a node that keeps the claim, and so has its values whatever becomes of the array."""
    state = owned.state
    check_array(state.shape)
    whole = Box.whole(state.sizes)
    check_covered(state.placement, Placement((HOST,), (whole,)), state.sizes)
    if not whole.size:
        return empty(state.shape.element_type, state.sizes)
    node = _OnDevices(owned)
    is_ready = state.ready.done() and state.ready.exception() is None
    return node.part(whole, Band()) if is_ready and state.scheduler.backend.shares_memory else node


class _OnDevices(Node):
    """An array whose shards are in other processes, or are not ready yet."""

    def __init__(self, owned: ClaimedState) -> None:
        self._owned = owned
        self.element_type, self.dimensions = owned.state.shape.element_type, owned.state.sizes

    def find_access(self) -> Access:
        if self._owned.state.scheduler.backend.shares_memory:
            return super().find_access()
        return super().find_access()._replace(is_remote=True)

    def part(self, box: Box, band: Band) -> Node:
        state, claim = self._owned
        state.ready.result()
        if not state.scheduler.backend.shares_memory:
            target = Source.dense(self.element_type, box.dimensions)
            state.scheduler.run(Work.of(fetching_steps(state, box, target)))
            return target
        parts, places = state.parts_of(box)
        sources = []
        for source in map(in_place, parts):
            # The claim keeps the shards, so it can stand in for the owner of their memory.
            buffer = Buffer(claim, source.buffer.address, source.buffer.size, writable=False)
            sources.append(Source(self.element_type, source.view, buffer))
        return joined(box.dimensions, places, sources)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle takes the values, as it does of any other memory."""
        return Source.dense, (self.element_type, self.dimensions, stored(self).buffer)


def from_node(node: Node, spec: ArraySpec) -> ClaimedState:
    """Have each device compute its own box of a node, or be sent the values of that box."""
    shares_memory, shard_specs = scheduler_of(spec.sharding).backend.shares_memory, []
    boxes = known_boxes(spec.sharding, node.dimensions)
    for device, box in zip(spec.sharding.devices, boxes, strict=True):
        part, sizes = sliced(node, box), box.dimensions
        if shares_memory or _can_be_sent(part):
            task = Compute(shard_shape(spec.shape, sizes), part, device.id, spec.saturate)
            shard_specs.append(ShardSpec(sizes, sizes, task=task))
        else:
            shard_specs.append(ShardSpec(sizes, sizes, part))
    return make(spec, shard_specs)


def _can_be_sent(node: Node) -> bool:
    """Tell whether it reads only files and little memory. A pickle takes each buffer whole."""
    size = 0
    for one in node.walk():
        if isinstance(one, _OnDevices):
            return False
        if buffer := one.buffer if isinstance(one, Source) else one.memory:
            size += buffer.size
    return size <= _MOST_SENT_BYTES
