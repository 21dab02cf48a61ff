"""An `Access` says how a node is cheapest to read. Bands and blocks take their shape from it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from xlarray.engine.views import View, memory_order, row_major_order
from xlarray.graph.maps import IndexMap


class Access(NamedTuple):
    minor_to_major: tuple[int, ...]  # the order in which it is stored
    granule: tuple[int, ...]  # reading part of such a box costs as much as reading all of it
    held_bytes: float = 0  # for each element of a band: what is mapped, fetched or computed ahead
    is_remote: bool = False
    is_compressed: bool = False

    @property
    def is_mapped(self) -> bool:
        """Return whether reading a box twice costs little more than reading it once."""
        return not (self.is_remote or self.is_compressed)

    @staticmethod
    def row_major(rank: int, held_bytes: float = 0) -> Access:
        return Access(row_major_order(rank), (1,) * rank, held_bytes)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of_view(view: View) -> Access:
        order = memory_order(view.dimensions, view.strides)
        return Access(order, (1,) * len(order))

    @staticmethod
    def of_all(
        accesses: Iterable[Access], combine: Callable[[Iterable[float]], float] = sum
    ) -> Access:
        """Combine the accesses of several nodes of one rank. `combine` totals their held bytes."""
        orders, granules, held, remote, compressed = zip(*accesses, strict=True)
        row_major = row_major_order(len(orders[0]))
        order = next((order for order in orders if order != row_major), row_major)
        granule = common_granule(*set(granules))
        return Access(order, granule, combine(held), any(remote), any(compressed))

    def holding(self, more_bytes: float) -> Access:
        return self._replace(held_bytes=self.held_bytes + more_bytes)

    def through(self, mapping: IndexMap) -> Access:
        """Return the access for a view of the node."""
        moving = [axis for axis, (_, _, step) in enumerate(mapping.axes) if step]
        places = {axis: self.minor_to_major.index(mapping.axes[axis].along) for axis in moving}
        by_place = iter(sorted(moving, key=lambda at: (places[at], abs(mapping.axes[at].step))))
        rows = row_major_order(len(mapping.axes))
        return self._replace(
            minor_to_major=tuple(next(by_place) if axis in places else axis for axis in rows),
            granule=tuple(
                min(-(-self.granule[along] // abs(step)), size) if step else 1
                for size, along, step in mapping.axes
            ),
        )


def common_granule(*granules: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.lcm(*extents) for extents in zip(*granules, strict=True))
