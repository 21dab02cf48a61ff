"""A whole reshard as one task, where all devices share memory.

Its overlaps may be millions, but few differ in more than where they lie. Each such kind is planned
once, and the rest is arithmetic on arrays.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xlarray.engine.buffers import Buffer
from xlarray.engine.caches import sized_cache
from xlarray.engine.joins import Join, Link
from xlarray.engine.views import View
from xlarray.literal.stored import live_view
from xlarray.runtime.execution.backend import Allocator, Input, Task
from xlarray.runtime.execution.tasks import allocate_shard
from xlarray.runtime.routing import CACHE_BYTES, Placement, routes
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Boxes, Indices


@dataclass(frozen=True)
class Exchange(Task):
    """Make the wanted shards, in one job that reads each of the held ones once."""

    held: Placement
    wanted: Placement
    shapes: Sequence[Shape]
    saturate: bool
    streams: bool

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> list[Buffer]:
        pairs = list(zip(self.shapes, [box.dimensions for box in self.wanted.boxes], strict=True))
        buffers = [allocate_shard(shape, sizes, allocate) for shape, sizes in pairs]
        sources = _ExchangeSide(self.held, tuple([source.view for source in inputs]))
        targets = _ExchangeSide(
            self.wanted, tuple([live_view(shape, sizes) for shape, sizes in pairs])
        )
        join = _join(sources, targets, self.saturate, self.streams)
        join.run([source.buffer for source in inputs], buffers)
        return buffers


class _ExchangeSide(NamedTuple):
    placement: Placement
    views: tuple[View, ...]

    def locate(self, positions: Indices, starts: Indices) -> _Located:
        """Find overlaps in this side's shards, given where they start in the whole array."""
        rank = starts.shape[1]
        within = starts - Boxes.of(self.placement.boxes, rank).start[positions]
        strides = np.array([view.strides for view in self.views], np.int64)
        offsets = (within * strides.reshape(len(self.views), rank)[positions]).sum(axis=1)
        numbers = {view: number for number, view in enumerate(self.views)}
        kinds = np.array([numbers[view] for view in self.views], np.int64)[positions]
        # How a copy meets tiles depends on where it starts.
        is_tiled = np.array([bool(view.tiling) for view in self.views])[positions]
        fixed = np.where(is_tiled, offsets, 0)
        return _Located(kinds, fixed, offsets - fixed)

    def view_of(self, located: _Located, row: int, dimensions: tuple[int, ...]) -> View:
        view = self.views[int(located.views[row])]
        return view._replace(dimensions=dimensions, offset=view.offset + int(located.offsets[row]))


class _Located(NamedTuple):
    """One side of each overlap is located here. Those with the same view and offset differ only by
    a shift.
    """

    views: Indices
    offsets: Indices
    shifts: Indices


def _weigh(join: Join, sources: _ExchangeSide, targets: _ExchangeSide, *_: bool) -> int:
    """Estimate a cache entry's bytes. A view takes about as much memory as its box."""
    return join.byte_size + 2 * (sources.placement.byte_size + targets.placement.byte_size)


@sized_cache(_weigh, 2 * CACHE_BYTES)
def _join(sources: _ExchangeSide, targets: _ExchangeSide, saturate: bool, streams: bool) -> Join:
    return Join(_links(sources, targets), saturate, streams)


def _links(sources: _ExchangeSide, targets: _ExchangeSide) -> Iterator[Link]:
    senders, receivers, (starts, dimensions) = routes(sources.placement, targets.placement)
    if not len(senders):
        return
    ours, theirs = sources.locate(senders, starts), targets.locate(receivers, starts)
    keys = np.stack([ours.views, ours.offsets, theirs.views, theirs.offsets, *dimensions.T])
    order = np.lexsort(keys)
    for rows in np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0))):
        first, sizes = rows[0], tuple(dimensions[rows[0]].tolist())
        source, target = sources.view_of(ours, first, sizes), targets.view_of(theirs, first, sizes)
        shifts = ours.shifts[rows], theirs.shifts[rows]
        yield Link(senders[rows], source, receivers[rows], target, *shifts)
