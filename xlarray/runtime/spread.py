"""What an Array holds, and the one way to make it: shard by shard, from boxes of other shards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from xlarray.engine.copies import is_large
from xlarray.literal.stored import Stored, live_view
from xlarray.runtime.backend import Part, Task
from xlarray.runtime.futures import READY, Promise, when_all
from xlarray.runtime.plans import placement
from xlarray.runtime.routing import Placement, routes
from xlarray.runtime.scheduler import Scheduler, Step
from xlarray.runtime.shardings import Sharding, known_boxes
from xlarray.runtime.shards import Shard
from xlarray.runtime.tasks import Assemble
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape


class Spread(NamedTuple):
    """Whoever is given a new one owns its shards, and must disown them."""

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


class Recipe(NamedTuple):
    """One new shard: its bounds, its live sizes, and the parts that go to each place in it."""

    bounds: tuple[int, ...]
    sizes: tuple[int, ...]
    parts: Sequence[Part] = ()
    places: tuple[Box, ...] = ()
    task: Task | None = None  # if it is made in some other way


def scheduler_of(sharding: Sharding) -> Scheduler:
    return sharding.devices[0].client._scheduler


def gathered(
    sources: Sequence[Shard | Stored], held: Placement, wanted: Placement
) -> list[tuple[list[Part], tuple[Box, ...]]]:
    """For each wanted box, the parts of the sources that make it up, and their places in it."""
    return [
        ([Part(sources[index], box) for index, box in origins], places)
        for origins, places in _local_routes(held, wanted)
    ]


@functools.lru_cache(maxsize=128)
def _local_routes(
    held: Placement, wanted: Placement
) -> list[tuple[list[tuple[int, Box]], tuple[Box, ...]]]:
    return [
        (
            [(index, part.relative_to(held.boxes[index])) for index, part in found],
            tuple([part.relative_to(box) for _, part in found]),
        )
        for box, found in zip(wanted.boxes, routes(held, wanted), strict=True)
    ]


def recut(
    sources: Sequence[Shard | Stored],
    held: Placement,
    shape: Shape,
    sizes: tuple[int, ...],
    sharding: Sharding,
) -> list[Recipe]:
    if not shape.is_array:
        return [Recipe((), ()) for _ in known_boxes(sharding, ())]
    bounds, wanted = known_boxes(sharding, shape.dimensions), placement(sharding, shape, sizes)
    return [
        Recipe(bound.dimensions, live.dimensions, *found)
        for bound, live, found in zip(
            bounds, wanted.boxes, gathered(sources, held, wanted), strict=True
        )
    ]


def as_it_is(shard: Shard) -> Recipe:
    whole = [Box.whole(shard.sizes)] * shard.shape.is_array
    return Recipe(
        shard.shape.dimensions, shard.sizes, [Part(shard, box) for box in whole], (*whole,)
    )


def make(
    shape: Shape,
    sizes: tuple[int, ...],
    sharding: Sharding,
    recipes: Sequence[Recipe],
    *,
    shares: bool,
    saturate: bool = False,
    after: Future[None] = READY,
    waits: bool = False,
) -> Spread:
    """Take the memory for all shards or for none, then start to fill those that are not shared."""
    scheduler, shards, steps = scheduler_of(sharding), [], []
    scheduler.check_open()
    streams = is_large(shape.byte_size)
    for device, recipe in zip(sharding.devices, recipes, strict=True):
        own_shape = shard_shape(shape, recipe.bounds)
        shard = Shard(device.memory(sharding.memory_kind), own_shape, recipe.sizes)
        found = None
        if shares and not saturate and len(recipe.parts) == 1:
            found = _shared(recipe.parts[0], shard, scheduler.backend.shares_memory)
        if found is None:
            task = recipe.task or Assemble(
                own_shape, recipe.sizes, recipe.places, saturate, streams
            )
            steps.append(Step(device, task, recipe.parts, shard))
        shards.append(found or shard)

    scheduler.ledger.own(shards)
    try:
        if waits:
            scheduler.run(steps)
        else:
            scheduler.start(steps, after)
    except BaseException:
        scheduler.ledger.disown(shards)
        raise
    return Spread(shape, sizes, sharding, (*shards,), when_all(shard.ready for shard in shards))


@functools.lru_cache(maxsize=1024)
def shard_shape(shape: Shape, bounds: tuple[int, ...]) -> Shape:
    return Shape(shape.element_type, bounds, shape.layout, dynamic_axes=shape.dynamic_axes)


def _shared(part: Part, wanted: Shard, can_borrow: bool) -> Shard | None:
    """A shard that needs no copy, if the part's bytes are already the wanted ones."""
    source, box = part
    is_whole = (source.shape, source.sizes, box.dimensions) == (wanted.shape, *[wanted.sizes] * 2)
    if isinstance(source, Shard):
        return source if is_whole and source.memory is wanted.memory else None
    if not can_borrow or source.shape.element_type is not wanted.shape.element_type:
        return None
    view, own = source.view.sliced(box), live_view(wanted.shape, wanted.sizes)
    if is_whole:
        buffer = source.buffer
    elif (
        own.is_plain
        and view.is_dense(own.minor_to_major)
        and view.count * view.format.size == wanted.size
    ):
        buffer = source.buffer.part(view.offset * view.format.size, wanted.size)
    else:
        return None
    wanted.data = buffer.read_only()
    wanted.ready.set_result(None)
    return wanted
