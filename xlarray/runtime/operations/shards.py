"""An array's shards, as its user sees them."""

from __future__ import annotations

import functools

from xlarray.literal.literal import Literal, wrap
from xlarray.literal.stored import Stored
from xlarray.runtime.client import Device
from xlarray.runtime.execution.scheduler import Work
from xlarray.runtime.execution.shards import ClaimedBuffer
from xlarray.runtime.operations import host
from xlarray.runtime.operations.state import ArrayState, ClaimedState
from xlarray.runtime.sharding.shardings import SingleDeviceSharding
from xlarray.shape.boxes import Box


class ArrayShard:
    """A shard is what one device holds of an Array. Its memory stays in use while this or its data
    lives.

    >>> xl.device_put([1, 2], xl.Client().devices[0]).shards[0]
    <shard [0:2] on Device(0)>
    """

    def __init__(self, owned: ClaimedState, box: Box | None) -> None:
        self._owned, self._box = owned, box

    @property
    def device(self) -> Device:
        """Return the device that holds it."""
        return self._owned.state.sharding.devices[0]

    @property
    def index(self) -> tuple[slice, ...] | None:
        """Return its live elements, as slices of the whole; None if the sharding does not say."""
        return None if self._box is None else self._box.slices

    @functools.cached_property
    def data(self) -> Literal:
        """Return its values once they are ready, as a read-only Literal. A worker sends a copy."""
        state, claim = self._owned
        state.ready.result()
        if state.shape.is_array and state.scheduler.backend.shares_memory:
            buffer = ClaimedBuffer(state.shards[0].data, claim)
            return wrap(Stored(state.shape, buffer, state.sizes))
        copy = host.new_literal(state)
        state.scheduler.run(Work.of(host.writing_steps(state, copy)))
        return wrap(copy._stored.read_only())

    def __repr__(self) -> str:
        return f"<shard {self._box or 'at an unknown place'} on {self.device}>"


def shards_of(state: ArrayState) -> tuple[ArrayShard, ...]:
    """Give each shard a claim of its own, so that keeping one does not keep the others."""
    boxes, shards = state.sharding._boxes(state.shape.dimensions), []
    for at, (device, shard) in enumerate(zip(state.sharding.devices, state.shards, strict=True)):
        sharding = SingleDeviceSharding(device, state.sharding.memory_kind)
        own = ArrayState(shard.shape, shard.sizes, sharding, (shard,), shard.ready)
        box = None if boxes is None else Box(boxes[at].start, shard.sizes)
        shards.append(ArrayShard(ClaimedState(own, own.claim().open()), box))
    return tuple(shards)
