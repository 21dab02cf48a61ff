"""Why an array is stored in more bytes than its values need, and which axis order would help."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

from xlarray.shape.element_types import format_of
from xlarray.shape.shape import Shape, layout_of
from xlarray.shape.storage.tiling import stored_axes, stored_count

_MOST_ORDERS = 10_000
_MOST_SWAPS = 4_000


class StoredExtent(NamedTuple):
    """An extent is a size in storage, with the array's axes that it comes from."""

    axes: frozenset[int]
    size: int


def padded_extents(array: Shape) -> list[StoredExtent]:
    """Return each axis's size with its padding. Their product counts the elements in all tiles.

    Axes that a `*` combines share an extent. An extent has no axes where a tile has a higher rank
    than the array.
    """
    groups: list[StoredExtent] = []
    for extent in _stored_extents(array)[0]:
        for other in [g for g in groups if g.axes & extent.axes or g.axes == extent.axes]:
            groups.remove(other)
            extent = _merge(extent, other)
        groups.append(extent)
    groups = [group for group in groups if group.axes or group.size > 1]
    return sorted(groups, key=lambda group: min(group.axes, default=array.rank))


def tightest_order(array: Shape) -> tuple[Shape, bool]:
    """Find the axis order that stores least under the array's tiles, and tell if that is proved.

    Only the sizes of the few axes that tiles reach matter, and an array has at most 20 different
    sizes. So all choices are tried for tiles that reach three axes; past that, if there are too
    many, axes are swapped for as long as that helps.
    """
    layout = layout_of(array)
    reach = _stored_extents(array)[1]

    def cost(order: tuple[int, ...]) -> int:
        return stored_count(tuple(array.dimensions[axis] for axis in order), physical)

    physical = replace(layout, minor_to_major=tuple(range(array.rank)))
    orders = list(islice(_orders(array, layout.minor_to_major, reach), _MOST_ORDERS + 1))
    is_proved = len(orders) <= _MOST_ORDERS
    best = min(orders, key=cost) if is_proved else layout.minor_to_major
    least, swaps_left, improved = cost(best), _MOST_SWAPS, not is_proved
    while improved:
        improved = False
        for fast, slow in combinations(range(array.rank), 2):
            differ = array.dimensions[best[fast]] != array.dimensions[best[slow]]
            if fast < reach and differ and swaps_left:
                swaps_left -= 1
                order = list(best)
                order[fast], order[slow] = order[slow], order[fast]
                if (count := cost(tuple(order))) < least:
                    best, least, improved = tuple(order), count, True
    return array.replace(layout=replace(layout, minor_to_major=best)), is_proved


def logical_bytes(array: Shape) -> int:
    """Count the bytes that the values need: whole bytes each, unless the layout packs them."""
    unpacked = 8 * format_of(array.element_type).size
    bits = min(layout_of(array).element_size_in_bits or unpacked, unpacked)
    return (math.prod(array._bounds()) * bits + 7) // 8


def _merge(slow: StoredExtent, fast: StoredExtent) -> StoredExtent:
    return StoredExtent(slow.axes | fast.axes, slow.size * fast.size)


def _stored_extents(array: Shape) -> tuple[list[StoredExtent], int]:
    """Return the axes of storage, and how many of the array's axes the tiles reach."""
    reached: set[int] = set()

    def split(extent: StoredExtent, side: int) -> tuple[StoredExtent, StoredExtent]:
        reached.update(extent.axes)
        return StoredExtent(extent.axes, -(-extent.size // side)), StoredExtent(extent.axes, side)

    axes = [StoredExtent(frozenset([axis]), size) for axis, size in enumerate(array._bounds())]
    extents = stored_axes(axes, layout_of(array), StoredExtent(frozenset(), 1), _merge, split)
    return extents, len(reached)


def _orders(array: Shape, axes: tuple[int, ...], reach: int) -> Iterator[tuple[int, ...]]:
    """Yield an order for each choice of the first `reach` sizes, beginning with `axes` itself."""
    if not reach:
        yield axes
        return
    seen = set()
    for place, axis in enumerate(axes):
        if array.dimensions[axis] not in seen:
            seen.add(array.dimensions[axis])
            for rest in _orders(array, axes[:place] + axes[place + 1 :], reach - 1):
                yield axis, *rest
