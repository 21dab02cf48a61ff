"""What an Array holds, and the one way to make it: shard by shard, from boxes of other shards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from xlarray.engine.copies import is_large
from xlarray.literal.stored import Stored, live_view
from xlarray.runtime.backend import Part, Task
from xlarray.runtime.exchange import Exchange
from xlarray.runtime.futures import READY, Promise, when_all
from xlarray.runtime.plans import placement
from xlarray.runtime.routing import Placement, check_covered, local_routes
from xlarray.runtime.scheduler import Scheduler, Step, Work
from xlarray.runtime.shardings import Sharding, known_boxes
from xlarray.runtime.shards import Claim, Shard
from xlarray.runtime.tasks import Assemble
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape


class Spread(NamedTuple):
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

    def claim(self) -> Claim:
        """One that would own its shards."""
        return Claim(self.scheduler.ledger, self.shards)


class Owned(NamedTuple):
    spread: Spread
    claim: Claim


class Order(NamedTuple):
    """An array that is to be made, and how."""

    shape: Shape
    sizes: tuple[int, ...]
    sharding: Sharding
    shares: bool = False  # the sources' memory, where it is already as wanted
    saturate: bool = False
    after: Promise[None] = READY
    waits: bool = False


class Recipe(NamedTuple):
    """One new shard: its bounds, its live sizes, and what it is a copy of or made by."""

    bounds: tuple[int, ...]
    sizes: tuple[int, ...]
    source: Shard | None = None
    task: Task | None = None


def scheduler_of(sharding: Sharding) -> Scheduler:
    return sharding.devices[0].client._scheduler


def gathered(
    sources: Sequence[Shard] | Sequence[Stored], held: Placement, wanted: Placement
) -> list[tuple[list[Part], tuple[Box, ...]]]:
    """For each wanted box, the parts of the sources that make it up, and their places in it."""
    return [
        ([Part(sources[index], box) for index, box in origins], places)
        for origins, places in local_routes(held, wanted)
    ]


def as_it_is(shard: Shard) -> Recipe:
    return Recipe(shard.shape.dimensions, shard.sizes, shard if shard.shape.is_array else None)


def make(order: Order, recipes: Sequence[Recipe]) -> Owned:
    """Each shard on its own."""
    shards, steps = [], []
    for position, (bounds, sizes, source, task) in enumerate(recipes):
        shard = _new_shard(order, position, bounds, sizes, Promise())
        if source and _can_share(order, source, shard):
            shard = source
        else:
            parts = [Part(source, Box.whole(sizes))] if source else []
            task = task or _assembling(order, shard, tuple(part.box for part in parts))
            steps.append(Step(shard.account.device, task, parts, [shard]))
        shards.append(shard)
    return _begin(order, shards, Work.of(steps))


def recut(order: Order, sources: Sequence[Shard] | Sequence[Stored], held: Placement) -> Owned:
    """From sources in any boxes. The caller's thread does nothing for each overlap."""
    shape, sizes, sharding, *_ = order
    if not shape.is_array:
        return make(order, [Recipe((), ()) for _ in known_boxes(sharding, ())])
    bounds, wanted = known_boxes(sharding, shape.dimensions), placement(sharding, shape, sizes)
    check_covered(held, wanted, sizes)

    is_joined, together = scheduler_of(sharding).backend.shares_memory, Promise[None]()
    shards = [
        _new_shard(
            order, at, bound.dimensions, box.dimensions, together if is_joined else Promise()
        )
        for at, (bound, box) in enumerate(zip(bounds, wanted.boxes, strict=True))
    ]
    reads = [source for source in sources if isinstance(source, Shard)]
    shared: dict[int, Shard] = {}
    if order.shares and reads:
        own = dict(zip(zip(*held, strict=True), reads, strict=True))
        for at, key in enumerate(zip(*wanted, strict=True)):
            if key in own and _can_share(order, own[key], shards[at]):
                shared[at] = own[key]
    elif order.shares and is_joined and not order.saturate:
        for at, (parts, _) in enumerate(gathered(sources, held, wanted)):
            if len(parts) == 1 and _borrow(parts[0], shards[at]):
                shared[at] = shards[at]

    positions = [at for at in range(len(shards)) if at not in shared]
    makes = [shards[at] for at in positions]
    rest = Placement(
        tuple(wanted.devices[at] for at in positions), tuple(wanted.boxes[at] for at in positions)
    )
    plan = functools.partial(_recutting, order, sources, held, makes, rest)
    shards = [shared.get(at, shard) for at, shard in enumerate(shards)]
    return _begin(order, shards, Work(plan, reads, makes))


def _recutting(
    order: Order,
    sources: Sequence[Shard] | Sequence[Stored],
    held: Placement,
    shards: Sequence[Shard],
    wanted: Placement,
) -> list[Step]:
    """One step for all shards where devices share memory, and otherwise one for each."""
    if scheduler_of(order.sharding).backend.shares_memory:
        shapes, streams = [shard.shape for shard in shards], is_large(order.shape.byte_size)
        wholes = [Part(source, Box.whole(source.sizes)) for source in sources]
        return [Step(None, Exchange(held, wanted, shapes, order.saturate, streams), wholes, shards)]
    return [
        Step(shard.account.device, _assembling(order, shard, places), parts, [shard])
        for shard, (parts, places) in zip(shards, gathered(sources, held, wanted), strict=True)
    ]


def _assembling(order: Order, shard: Shard, places: tuple[Box, ...]) -> Assemble:
    streams = is_large(order.shape.byte_size)
    return Assemble(shard.shape, shard.sizes, places, order.saturate, streams)


def _begin(order: Order, shards: Sequence[Shard], work: Work) -> Owned:
    """Take the memory for all shards or for none, then start to fill those that are not shared."""
    scheduler = scheduler_of(order.sharding)
    scheduler.check_open()
    ready = when_all(shard.ready for shard in shards)
    spread = Spread(order.shape, order.sizes, order.sharding, (*shards,), ready)
    claim = spread.claim()
    try:
        claim.open()
        if order.waits:
            scheduler.run(work)
        elif work.makes:
            scheduler.start(work, order.after)
    except BaseException:
        claim.end()
        raise
    return Owned(spread, claim)


def _new_shard(
    order: Order,
    position: int,
    bounds: tuple[int, ...],
    sizes: tuple[int, ...],
    ready: Promise[None],
) -> Shard:
    memory = order.sharding.devices[position].memory(order.sharding.memory_kind)
    return Shard(memory._account, shard_shape(order.shape, bounds), sizes, ready)


@functools.lru_cache(maxsize=1024)
def shard_shape(shape: Shape, bounds: tuple[int, ...]) -> Shape:
    return Shape(shape.element_type, bounds, shape.layout, dynamic_axes=shape.dynamic_axes)


def _can_share(order: Order, source: Shard, wanted: Shard) -> bool:
    is_alike = (source.shape, source.sizes) == (wanted.shape, wanted.sizes)
    return order.shares and not order.saturate and is_alike and source.account is wanted.account


def _borrow(part: Part, wanted: Shard) -> bool:
    """Give the shard the caller's bytes, if they are already the wanted ones."""
    source, box = part
    if isinstance(source, Shard) or source.shape.element_type is not wanted.shape.element_type:
        return False
    view, own = source.view.sliced(box), live_view(wanted.shape, wanted.sizes)
    if (source.shape, source.sizes, box.dimensions) == (wanted.shape, wanted.sizes, wanted.sizes):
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
