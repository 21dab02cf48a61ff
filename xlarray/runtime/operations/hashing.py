"""The hash of a sharded array, which is a sum over leaves and so can be taken where they are.

A leaf belongs to the shard that has its first element. The leaves that lie wholly in their shard
are hashed in place. The others are put together on that shard's device, a bounded band at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

from xlarray.engine import budgets
from xlarray.engine.grids import block_grid
from xlarray.engine.operations import hashing
from xlarray.engine.views import View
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
    element_type, held = source.shape.element_type, source.placement
    whole = Placement((HOST,), (Box.whole(source.sizes),))
    ((origins, places),) = local_routes(held, whole)
    bands = [
        (held.devices[index], band)
        for (index, _), place in zip(origins, places, strict=True)
        for band in _bands(place, source)
    ]
    wanted = Placement(tuple(device for device, _ in bands), tuple(band for _, band in bands))
    steps = [
        JobStep(device, Hash(element_type, band, places, source.sizes), parts)
        for (device, band), (parts, places) in zip(
            bands, gathered(source.shards, held, wanted), strict=True
        )
    ]
    return hashing.finish(
        sum(source.scheduler.run_in_rounds(steps)), str(element_type), source.sizes
    )


def _bands(box: Box, source: ArrayState) -> Iterator[Box]:
    """Boxes of whole leaves: those that begin in `box`."""
    if not source.sizes:
        yield box
        return
    form = format_of(source.shape.element_type)
    _, leaf = hashing.leaf_extents(source.sizes, form.size)

    def rounded(corner: tuple[int, ...], up: bool) -> tuple[int, ...]:
        return tuple(
            size if place == size else min(size, (place + up * (extent - 1)) // extent * extent)
            for place, extent, size in zip(corner, leaf, source.sizes, strict=True)
        )

    start = rounded(box.start, True)
    owned = Box.between(start, rounded(box.limit, True))
    inside = owned.intersection(Box.between(start, rounded(box.limit, False)))
    if inside:
        yield inside
    order = tuple(reversed(range(len(leaf))))
    rests = owned.without(inside) if inside else [owned]
    for rest in (each for each in rests if each.size):
        view = View.dense(form, rest.dimensions, order)
        grid = block_grid(view, order, budgets.HASHED_BAND_BYTES // form.size, leaf)
        for band in map(grid.box, range(len(grid))):
            yield band.moved_by(rest.start)
