"""The hash of a sharded array, which is a sum over leaves and so can be taken where they are.

A leaf belongs to the shard that has its first element. The leaves that lie wholly in their shard
are hashed in place. The others are brought to that shard's device, a bounded band at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

from xlarray.engine import budgets
from xlarray.engine.grids import block_grid
from xlarray.engine.views import row_major_order
from xlarray.graph.nodes import dense_view
from xlarray.graph.sinks.hashing import finish, leaf_extents
from xlarray.literal.stored import Stored
from xlarray.literal.trees import hash_values
from xlarray.runtime.execution.scheduler import JobStep
from xlarray.runtime.execution.tasks import Hash
from xlarray.runtime.operations.state import ArrayState, gathered
from xlarray.runtime.routing import HOST, Placement, local_routes
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of


def hash_array(source: ArrayState) -> int:
    if not source.shape.is_array:
        return hash_values(Stored(source.shape))
    held = source.placement
    whole = Placement((HOST,), (Box.whole(source.sizes),))
    ((origins, places),) = local_routes(held, whole)
    bands = [
        (held.devices[index], band)
        for (index, _), place in zip(origins, places, strict=True)
        for band in _bands(place, source)
    ]
    wanted = Placement(tuple(device for device, _ in bands), tuple(band for _, band in bands))
    steps = [
        JobStep(device, Hash(band, places, source.sizes), parts)
        for (device, band), (parts, places) in zip(
            bands, gathered(source.shards, held, wanted), strict=True
        )
    ]
    total = sum(source.scheduler.run_in_rounds(steps))
    return finish(total, source.shape.element_type, source.sizes)


def _bands(box: Box, source: ArrayState) -> Iterator[Box]:
    """Give boxes of the whole leaves that begin in `box`."""
    if not source.sizes:
        yield box
        return
    element_size = format_of(source.shape.element_type).size
    leaf = leaf_extents(source.sizes, element_size)

    def rounded(corner: tuple[int, ...], *, up: bool) -> tuple[int, ...]:
        """Move a corner to the edges of leaves. The array's end counts as an edge."""
        edges = []
        for place, extent, size in zip(corner, leaf, source.sizes, strict=True):
            if place == size:
                edges.append(size)
            else:
                leaves = -(-place // extent) if up else place // extent
                edges.append(min(size, leaves * extent))
        return tuple(edges)

    start = rounded(box.start, up=True)
    owned = Box.between(start, rounded(box.limit, up=True))
    inside = owned.intersection(Box.between(start, rounded(box.limit, up=False)))
    if inside:
        yield inside
    order, budget = row_major_order(len(leaf)), budgets.HASHED_BAND_BYTES // element_size
    rests = owned.without(inside) if inside else [owned]
    for rest in (each for each in rests if each.size):
        grid = block_grid(
            dense_view(source.shape.element_type, rest.dimensions), order, budget, leaf
        )
        for band in map(grid.box, range(len(grid))):
            yield band.moved_by(rest.start)
