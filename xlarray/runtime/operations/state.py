"""What an Array holds, and the one way to make it: shard by shard, from boxes of other shards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from xlarray.engine.copies import is_large
from xlarray.graph.nodes import Node, Source
from xlarray.literal.stored import live_view
from xlarray.runtime.execution.backend import ShardPart, Task
from xlarray.runtime.execution.exchange import Exchange
from xlarray.runtime.execution.futures import READY, Promise, when_all
from xlarray.runtime.execution.scheduler import JobStep, Scheduler, Work
from xlarray.runtime.execution.shards import Claim, Shard
from xlarray.runtime.execution.tasks import Assemble
from xlarray.runtime.plans import placement
from xlarray.runtime.routing import HOST, Placement, check_covered, local_routes
from xlarray.runtime.sharding.shardings import Sharding, known_boxes
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape


class ArrayState(NamedTuple):
    shape: Shape
    sizes: tuple[int, ...]
    sharding: Sharding
    shards: tuple[Shard, ...]
    ready: Promise[None]

    @property
    def scheduler(self) -> Scheduler:
        return scheduler_of(self.sharding)

    @property
    def placement(self) -> Placement:
        return placement(self.sharding, self.shape, self.sizes)

    def parts_of(self, box: Box) -> tuple[list[ShardPart], tuple[Box, ...]]:
        """Give the parts of its shards that make up a box, and their places in that."""
        return gathered(self.shards, self.placement, Placement((HOST,), (box,)))[0]

    def claim(self) -> Claim:
        """Make a claim that will own the shards once it is opened."""
        return Claim(self.scheduler.ledger, self.shards)


class ClaimedState(NamedTuple):
    state: ArrayState
    claim: Claim


class ArraySpec(NamedTuple):
    """A spec describes an array that is to be made, and how to make it."""

    shape: Shape
    sizes: tuple[int, ...]
    sharding: Sharding
    shares: bool = False  # whether to reuse the sources' memory where it is already as wanted
    saturate: bool = False
    after: Promise[None] = READY
    waits: bool = False


class ShardSpec(NamedTuple):
    """A spec describes one new shard: its bounds, its live sizes, and what it is a copy of or made
    by.
    """

    bounds: tuple[int, ...]
    sizes: tuple[int, ...]
    source: Shard | Node | None = None
    task: Task | None = None
    inputs: Sequence[ShardPart] = ()  # of that task


def scheduler_of(sharding: Sharding) -> Scheduler:
    return sharding.devices[0].client._scheduler


def gathered(
    sources: Sequence[Shard] | Sequence[Source], held: Placement, wanted: Placement
) -> list[tuple[list[ShardPart], tuple[Box, ...]]]:
    """List the parts of the sources that make up each wanted box, and their places in it."""
    return [
        ([ShardPart(sources[index], box) for index, box in origins], places)
        for origins, places in local_routes(held, wanted)
    ]


def as_it_is(shard: Shard) -> ShardSpec:
    return ShardSpec(shard.shape.dimensions, shard.sizes, shard if shard.shape.is_array else None)


def make(spec: ArraySpec, shard_specs: Sequence[ShardSpec]) -> ClaimedState:
    """Make an array with a separate step for each shard that cannot be shared."""
    shards, steps = [], []
    for position, (bounds, sizes, source, task, inputs) in enumerate(shard_specs):
        shard = _new_shard(spec, position, bounds, sizes, Promise())
        if isinstance(source, Shard) and _can_share(spec, source, shard):
            shard = source
        else:
            parts = [ShardPart(source, Box.whole(sizes))] if source else inputs
            task = task or _assembling(spec, shard, tuple(part.box for part in parts))
            steps.append(JobStep(shard.account.device, task, parts, [shard]))
        shards.append(shard)
    return _begin(spec, shards, Work.of(steps))


def tokens(spec: ArraySpec) -> ClaimedState:
    return make(spec, [ShardSpec((), ()) for _ in known_boxes(spec.sharding, ())])


def recut(
    spec: ArraySpec, sources: Sequence[Shard] | Sequence[Source], held: Placement
) -> ClaimedState:
    """Make an array from sources in any boxes. Copies are planned later, when the work runs."""
    shape, sizes, sharding, *_ = spec
    if not shape.is_array:
        return tokens(spec)
    bounds, wanted = known_boxes(sharding, shape.dimensions), placement(sharding, shape, sizes)
    check_covered(held, wanted, sizes)

    is_joined, together = scheduler_of(sharding).backend.shares_memory, Promise[None]()
    shards = [
        _new_shard(spec, at, bound.dimensions, box.dimensions, together if is_joined else Promise())
        for at, (bound, box) in enumerate(zip(bounds, wanted.boxes, strict=True))
    ]
    reads = [source for source in sources if isinstance(source, Shard)]
    shared: dict[int, Shard] = {}
    if spec.shares and reads:
        own = dict(zip(zip(held.devices, held.boxes, strict=True), reads, strict=True))
        for at, key in enumerate(zip(wanted.devices, wanted.boxes, strict=True)):
            if key in own and _can_share(spec, own[key], shards[at]):
                shared[at] = own[key]
    elif spec.shares and is_joined and not spec.saturate:
        for at, (parts, _) in enumerate(gathered(sources, held, wanted)):
            if len(parts) == 1 and _borrow(parts[0], shards[at]):
                shared[at] = shards[at]

    positions = [at for at in range(len(shards)) if at not in shared]
    makes = [shards[at] for at in positions]
    rest = Placement(
        tuple(wanted.devices[at] for at in positions), tuple(wanted.boxes[at] for at in positions)
    )
    plan = functools.partial(_recutting, spec, sources, held, makes, rest)
    shards = [shared.get(at, shard) for at, shard in enumerate(shards)]
    return _begin(spec, shards, Work(plan, reads, makes))


def _recutting(
    spec: ArraySpec,
    sources: Sequence[Shard] | Sequence[Source],
    held: Placement,
    shards: Sequence[Shard],
    wanted: Placement,
) -> list[JobStep]:
    """Plan one step for all shards if devices share memory, and otherwise one for each."""
    if scheduler_of(spec.sharding).backend.shares_memory:
        shapes, streams = [shard.shape for shard in shards], is_large(spec.shape.byte_size)
        wholes = list(map(ShardPart, sources, [Box.whole(box.dimensions) for box in held.boxes]))
        return [
            JobStep(None, Exchange(held, wanted, shapes, spec.saturate, streams), wholes, shards)
        ]
    return [
        JobStep(shard.account.device, _assembling(spec, shard, places), parts, [shard])
        for shard, (parts, places) in zip(shards, gathered(sources, held, wanted), strict=True)
    ]


def _assembling(spec: ArraySpec, shard: Shard, places: tuple[Box, ...]) -> Assemble:
    streams = is_large(spec.shape.byte_size)
    return Assemble(shard.shape, shard.sizes, places, spec.saturate, streams)


def _begin(spec: ArraySpec, shards: Sequence[Shard], work: Work) -> ClaimedState:
    """Take the memory for all shards or for none, then start to fill those that are not shared."""
    scheduler = scheduler_of(spec.sharding)
    scheduler.check_open()
    ready = when_all(shard.ready for shard in shards)
    state = ArrayState(spec.shape, spec.sizes, spec.sharding, (*shards,), ready)
    claim = state.claim()
    try:
        claim.open()
        if spec.waits:
            spec.after.result()
            scheduler.run(work)
        elif work.makes:
            scheduler.start(work, spec.after)
    except BaseException:
        claim.end()
        raise
    return ClaimedState(state, claim)


def _new_shard(
    spec: ArraySpec,
    position: int,
    bounds: tuple[int, ...],
    sizes: tuple[int, ...],
    ready: Promise[None],
) -> Shard:
    memory = spec.sharding.devices[position].memory(spec.sharding.memory_kind)
    return Shard(memory._account, shard_shape(spec.shape, bounds), sizes, ready)


@functools.lru_cache(maxsize=1024)
def shard_shape(shape: Shape, bounds: tuple[int, ...]) -> Shape:
    return Shape(shape.element_type, bounds, shape.layout, dynamic_axes=shape.dynamic_axes)


def _can_share(spec: ArraySpec, source: Shard, wanted: Shard) -> bool:
    is_alike = (source.shape, source.sizes) == (wanted.shape, wanted.sizes)
    return spec.shares and not spec.saturate and is_alike and source.account is wanted.account


def _borrow(part: ShardPart, wanted: Shard) -> bool:
    """Give the shard the caller's bytes, if they are already the wanted ones."""
    source, box = part
    if not isinstance(source, Source) or source.element_type is not wanted.shape.element_type:
        return False
    view, own = source.view.sliced(box), live_view(wanted.shape, wanted.sizes)
    if view == own and source.buffer.size == wanted.shape.byte_size:
        buffer = source.buffer
    elif (
        own.is_plain
        and view.is_dense(own.minor_to_major)
        and view.count * view.format.size == wanted.shape.byte_size
    ):
        buffer = source.buffer.part(view.offset * view.format.size, wanted.shape.byte_size)
    else:
        return False
    wanted.data, wanted.ready = buffer.read_only(), READY
    return True
