"""The plan of a reshard, as users see it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xlarray.engine.caches import sized_cache
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.moves import check_convertible
from xlarray.literal.stored import storable
from xlarray.runtime.client import Device, check_client
from xlarray.runtime.routing import (
    CACHE_BYTES,
    Placement,
    check_covered,
    live_part,
    local_elements,
    routes,
)
from xlarray.runtime.sharding.shardings import Sharding, as_sharding, known_boxes
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import TypeLike, format_of, primitive_type
from xlarray.shape.shape import Shape, ShapeLike, as_shape
from xlarray.shape.sharding.hlo_sharding import (
    HloSharding,
    check_device_count,
    maximal_device,
    named_device_count,
    tile_boxes,
)
from xlarray.shape.sharding.overlaps import Boxes, Overlaps

_PRINTED_TRANSFERS = 32


class Transfer(NamedTuple):
    source: int
    target: int
    index_domain: tuple[slice, ...]
    byte_size: int


@dataclass(frozen=True, repr=False)
class ReshardPlan:
    """A plan lists the copies that a reshard makes, as `plan_reshard` finds them.

    Bytes are counted in the narrower of the two element types.

    >>> xl.plan_reshard("f32[4]", "{devices=[2]<=[2]}", "{devices=[2]1,0}")
    2 copies: 16 bytes cross devices, 0 stay
      1 -> 0  [2:4]  8 bytes
      0 -> 1  [0:2]  8 bytes
    """

    _source: Placement
    _target: Placement
    _element_size: int

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """Return each copy: the ids of its two devices, its slices of the array, and its bytes."""
        return tuple(
            Transfer(source, target, box.slices, box.size * self._element_size)
            for source, target, box in self._copies(routes(self._source, self._target))
        )

    @property
    def bytes_crossing(self) -> int:
        """Return the bytes that go from one device to another."""
        return self._element_size * sum(box.size for box in self._target.boxes) - self.bytes_local

    @functools.cached_property
    def bytes_local(self) -> int:
        """Return the bytes that a device finds in its own shard."""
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
        if count > _PRINTED_TRANSFERS:
            lines.append("  ...")
        return "\n".join(lines)


def plan_reshard(
    shape: ShapeLike,
    source: Sharding | Device | HloSharding | str,
    target: Sharding | Device | HloSharding | str,
    *,
    element_type: TypeLike | None = None,
) -> ReshardPlan:
    """Find what `reshard` would copy for an array of this shape. It needs no data and no memory.

    Args:
        shape: the whole array's.
        source: where the array is. Text from a dump, such as `"{devices=[4,1]<=[4]}"`, needs no
            client: it is for the other side's devices, or else for as many as the two name.
        target: where it is to go.
        element_type: the type to convert to on the way.

    >>> xl.plan_reshard("f32[8,8]", "{devices=[2,1]<=[2]}", "{replicated}").bytes_crossing
    256
    """
    shape = array_shape(shape)
    held, wanted = _placements(shape, source, target)
    size = 0
    if shape.is_array:
        chosen_type = shape.element_type if element_type is None else primitive_type(element_type)
        check_convertible(shape.element_type, chosen_type)
        size = min(format_of(shape.element_type).size, format_of(chosen_type).size)
    return _plan(held, wanted, shape.dimensions, size)


def _placements(shape: Shape, *given: Sharding | Device | HloSharding | str) -> list[Placement]:
    parsed = [HloSharding.parse(side) if isinstance(side, str) else side for side in given]
    sides = [side if isinstance(side, HloSharding) else as_sharding(side) for side in parsed]
    placed = [side for side in sides if isinstance(side, Sharding)]
    for other in placed[1:]:
        check_client(placed[0].devices[0].client, other.devices[0])
    count = max((named_device_count(s) for s in sides if isinstance(s, HloSharding)), default=1)
    ids = tuple(device.id for device in placed[0].devices) if placed else tuple(range(count))
    if len(ids) == 1 and count > 1:  # from or to one device, of a client that has the others
        ids = tuple(device.id for device in placed[0].devices[0].client.devices)

    def of_text(sharding: HloSharding) -> Placement:
        if (boxes := tile_boxes(sharding, len(ids), shape.dimensions)) is None:
            raise InvalidValueError(f"{sharding} does not say where in the array its shards lie")
        check_device_count(sharding, len(ids))
        holder = maximal_device(sharding)
        return Placement(ids, boxes) if holder is None else Placement((ids[holder],), boxes[:1])

    return [
        of_text(side) if isinstance(side, HloSharding) else placement(side, shape, shape.dimensions)
        for side in sides
    ]


@sized_cache(lambda _, source, target, *__: source.byte_size + target.byte_size, CACHE_BYTES)
def _plan(
    source: Placement, target: Placement, sizes: tuple[int, ...], element_size: int
) -> ReshardPlan:
    check_covered(source, target, sizes)  # a gap is an error now, not when the plan is printed
    return ReshardPlan(source, target, element_size)


def placement(sharding: Sharding, shape: Shape, sizes: tuple[int, ...]) -> Placement:
    """Find each device's live box. A dynamic shape is cut at its bounds, so boxes may shrink."""
    boxes = known_boxes(sharding, shape.dimensions)
    if sizes != shape.dimensions:
        boxes = tuple(live_part(box, sizes) for box in boxes)
    return Placement(tuple([device.id for device in sharding.devices]), boxes)


def array_shape(shape: ShapeLike) -> Shape:
    """Check that an Array can have this shape, and give it a layout if it has none."""
    if (shape := as_shape(shape)).is_tuple:
        raise InvalidTypeError(f"an Array holds one array or a token, not the tuple {shape}")
    return storable(shape)
