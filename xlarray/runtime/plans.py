"""The plan of a reshard, as users see it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xlarray.engine.caches import sized_cache
from xlarray.errors import InvalidTypeError
from xlarray.literal.moves import check_convertible
from xlarray.literal.stored import storable
from xlarray.runtime.client import Device
from xlarray.runtime.devices import check_client
from xlarray.runtime.routing import (
    CACHE_BYTES,
    Placement,
    check_covered,
    live_part,
    local_elements,
    routes,
)
from xlarray.runtime.shardings import Sharding, as_sharding, known_boxes
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import TypeLike, primitive_type
from xlarray.shape.overlaps import Boxes, Overlaps
from xlarray.shape.shape import Shape, ShapeLike, as_shape

_PRINTED_TRANSFERS = 32


class Transfer(NamedTuple):
    source: int
    target: int
    index_domain: tuple[slice, ...]
    byte_size: int


@dataclass(frozen=True, repr=False)
class ReshardPlan:
    """Who gives what to whom. Bytes are counted in the narrower of the two element types."""

    _source: Placement
    _target: Placement
    _element_size: int

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """Each copy: the ids of its two devices, its slices of the array, and its bytes."""
        return tuple(
            Transfer(source, target, box.slices, box.size * self._element_size)
            for source, target, box in self._copies(routes(self._source, self._target))
        )

    @property
    def bytes_crossing(self) -> int:
        """Bytes that go from one device to another."""
        return self._element_size * sum(box.size for box in self._target.boxes) - self.bytes_local

    @functools.cached_property
    def bytes_local(self) -> int:
        """Bytes that a device finds in its own shard."""
        return self._element_size * local_elements(self._source, self._target)

    def _copies(self, found: Overlaps) -> Iterator[tuple[int, int, Box]]:
        for source, target, box in found.listed():
            yield self._source.devices[source], self._target.devices[target], box

    def __repr__(self) -> str:
        sources, targets, common = routes(self._source, self._target)
        count, head = len(sources), slice(_PRINTED_TRANSFERS)
        shown = Overlaps(sources[head], targets[head], Boxes(*(rows[head] for rows in common)))
        lines = [
            f"{count:,} {'copy' if count == 1 else 'copies'}: "
            f"{self.bytes_crossing:,} bytes cross devices, {self.bytes_local:,} stay"
        ]
        for source, target, box in self._copies(shown):
            lines.append(f"  {source} -> {target}  {box}  {box.size * self._element_size:,} bytes")
        return "\n".join(lines + ["  ..."] * (count > _PRINTED_TRANSFERS))


def plan_reshard(
    shape: ShapeLike,
    source: Sharding | Device,
    target: Sharding | Device,
    *,
    element_type: TypeLike | None = None,
) -> ReshardPlan:
    """What `reshard` would copy for an array of this shape. It needs no data and no memory."""
    shape, source, target = array_shape(shape), as_sharding(source), as_sharding(target)
    check_client(source.devices[0].client, target.devices[0])
    size = 0
    if shape.is_array:
        row = shape.element_type if element_type is None else primitive_type(element_type)
        check_convertible(shape.element_type, row)
        size = min(shape.element_type._format.size, row._format.size)
    held, wanted = (placement(side, shape, shape.dimensions) for side in (source, target))
    return _plan(held, wanted, shape.dimensions, size)


@sized_cache(lambda _, source, target, *__: source.byte_size + target.byte_size, CACHE_BYTES)
def _plan(
    source: Placement, target: Placement, sizes: tuple[int, ...], element_size: int
) -> ReshardPlan:
    check_covered(source, target, sizes)  # a gap is an error now, not when the plan is printed
    return ReshardPlan(source, target, element_size)


def placement(sharding: Sharding, shape: Shape, sizes: tuple[int, ...]) -> Placement:
    """A sharding cuts a dynamic shape at its bounds, so a shard may have few live elements."""
    boxes = known_boxes(sharding, shape.dimensions)
    if sizes != shape.dimensions:
        boxes = tuple(live_part(box, sizes) for box in boxes)
    return Placement(tuple([device.id for device in sharding.devices]), boxes)


def array_shape(shape: ShapeLike) -> Shape:
    """A shape that an Array can have."""
    if (shape := as_shape(shape)).is_tuple:
        raise InvalidTypeError(f"an Array holds one array or a token, not the tuple {shape}")
    return storable(shape)
