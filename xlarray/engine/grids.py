"""Choose the blocks in which a large view is read."""

import math

from xlarray.engine.views import View
from xlarray.shape.boxes import Grid


def block_grid(
    view: View, minor_to_major: tuple[int, ...], budget: int, granule: tuple[int, ...] | None = None
) -> Grid:
    """Cut a view into blocks of at most `budget` elements, to be read in the given axis order.

    Where the view's own order differs, a block is compact in both, so that the source is read once
    and the reader still gets long runs. Extents are whole axes or multiples of `granule`.
    """
    dimensions = tuple(max(size, 1) for size in view.dimensions)
    extents = list(granule or (1,) * len(dimensions))
    steps = tuple(extents)

    def grow(axes: tuple[int, ...], run: int) -> None:
        """Lengthen the contiguous run along these axes to `run` elements, within the budget."""
        for axis in axes:
            affordable = budget // (math.prod(extents) // extents[axis])
            wanted = min(max(run, 1), affordable)
            if wanted < dimensions[axis]:
                extents[axis] = max(extents[axis], wanted - wanted % steps[axis])
            else:
                extents[axis] = dimensions[axis]
            if extents[axis] < dimensions[axis]:
                return
            run //= dimensions[axis]

    own_order = tuple(axis for axis in view.minor_to_major if view.strides[axis])
    # The first run in the source is a power of two, at most half the side of a square block.
    source_run = 1 << (math.isqrt(budget).bit_length() - 2) if budget > 3 else 1
    grow(own_order, source_run)
    grow(minor_to_major, budget)
    grow(own_order, budget)
    return Grid(view.dimensions, tuple(extents), minor_to_major)
