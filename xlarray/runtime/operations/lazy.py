"""An array as a node of a lazy one, and an array that is computed from such a node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeGuard

from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source, Stage
from xlarray.graph.rewrites import empty, sliced
from xlarray.graph.sinks.memory import stored
from xlarray.literal.stored import check_array
from xlarray.runtime.execution.backend import Input, ShardPart, in_place
from xlarray.runtime.execution.futures import when_all
from xlarray.runtime.execution.scheduler import Scheduler, Work
from xlarray.runtime.execution.shards import ClaimedBuffer
from xlarray.runtime.execution.tasks import Compute, Received, joined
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
    """This array's shards are in other processes, or are not ready yet."""

    def __init__(self, owned: ClaimedState) -> None:
        self.state, self._claim = owned
        self.element_type, self.dimensions = owned.state.shape.element_type, owned.state.sizes

    def find_access(self) -> Access:
        is_remote = not self.state.scheduler.backend.shares_memory
        return super().find_access()._replace(is_remote=is_remote)

    def part(self, box: Box, band: Band) -> Node:
        state = self.state
        state.ready.result()
        if not state.scheduler.backend.shares_memory:
            target = Source.dense(self.element_type, box.dimensions)
            state.scheduler.run(Work.of(fetching_steps(state, box, target)))
            return target
        parts, places = state.parts_of(box)
        sources = [
            replace(source, buffer=ClaimedBuffer(source.buffer, self._claim))
            for source in map(in_place, parts)
        ]
        return joined(box.dimensions, places, sources)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values, as any other node in memory does."""
        return Source.dense, (self.element_type, self.dimensions, stored(self).buffer)


def from_node(node: Node, spec: ArraySpec) -> ClaimedState:
    """Have each device compute its own box of a node."""
    scheduler, shard_specs, seen = scheduler_of(spec.sharding), [], set()
    boxes = known_boxes(spec.sharding, node.dimensions)
    for device, box in zip(spec.sharding.devices, boxes, strict=True):
        # The first device with this box compares what is stored twice, so the others need not.
        part, sizes = sliced(node.near(box, with_replicas=box not in seen), box), box.dimensions
        seen.add(box)
        shipment = _Shipment(scheduler)
        if not scheduler.backend.shares_memory:
            if shipment.is_for_the_caller(part):
                shard_specs.append(ShardSpec(sizes, sizes, part))
                continue
            part = shipment.detached(part, Box.whole(sizes))
        shape = shard_shape(spec.shape, sizes)
        task = Compute(shape, part, device.id, spec.saturate, shipment.arrived)
        shard_specs.append(ShardSpec(sizes, sizes, task=task, inputs=shipment.parts))
    after = when_all(one.state.ready for one in node.walk() if isinstance(one, _OnDevices))
    return make(spec._replace(after=after), shard_specs)


class _Shipment:
    """A shipment is what a worker is sent beside a graph: boxes of other shards, and of the
    caller's values.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.parts: list[ShardPart] = []
        self.arrived: list[Input] = []
        self._scheduler = scheduler
        self._detached: dict[tuple[int, Box | None], Node] = {}

    def is_for_the_caller(self, node: Node) -> bool:
        """Tell whether the caller must compute a node, since only it has the node's data."""
        return not (_can_be_sent(node) or any(map(self._is_on_workers, node.walk())))

    def detached(self, node: Node, box: Box | None) -> Node:
        """Return a picklable node that is valid within `box`. None means that it is never read."""
        if (id(node), box) not in self._detached:
            self._detached[id(node), box] = self._detach(node, box)
        return self._detached[id(node), box]

    def _detach(self, node: Node, box: Box | None) -> Node:
        if _can_be_sent(node):
            return node
        if box is None:
            return self._received(node, Box.whole((0,) * len(node.dimensions)), [], ())
        if self._is_on_workers(node):
            return self._received(node, box, *node.state.parts_of(box))
        if isinstance(node, Stage) and not self.is_for_the_caller(node):
            operands = tuple(map(self.detached, node.operands, node.reach(box)))
            return replace(node, operands=operands)
        return self._received(node, box, [ShardPart(node, box)], (Box.whole(box.dimensions),))

    def _received(
        self, node: Node, box: Box, parts: list[ShardPart], places: tuple[Box, ...]
    ) -> Node:
        first = len(self.parts)
        self.parts += parts
        return Received(node.element_type, node.dimensions, box, places, first, self.arrived)

    def _is_on_workers(self, node: Node) -> TypeGuard[_OnDevices]:
        return isinstance(node, _OnDevices) and node.state.scheduler is self._scheduler


def _can_be_sent(node: Node) -> bool:
    """Tell whether a node reads only files and small buffers, which are pickled whole."""
    size = 0
    for one in node.walk():
        if isinstance(one, _OnDevices):
            return False
        buffer = one.buffer if isinstance(one, Source) else one.memory
        if buffer:
            size += buffer.size
    return size <= _MOST_SENT_BYTES
