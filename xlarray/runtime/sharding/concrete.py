"""ConcreteSharding: shards that the user lists, for one size of array."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

from xlarray.errors import InvalidTypeError, InvalidValueError, OutOfBoundsError
from xlarray.runtime.client import Device
from xlarray.runtime.sharding.shardings import Sharding, checked_dimensions
from xlarray.shape.arguments import Integers, brief, integers
from xlarray.shape.boxes import Box

_SHOWN_SHARDS = 8


class ConcreteSharding(Sharding):
    """Give each device a box that you list, for one size of array.

    Args:
        devices: those that hold a shard.
        dimensions: the whole array's.
        index_domains: for each device, a slice of each axis. Boxes may overlap, or leave gaps.
        memory_kind: "device" (the default), "pinned_host" or "unpinned_host".

    For a dynamic shape, dimensions and slices are those of its bounds.

    >>> sharding = xl.ConcreteSharding(xl.Client(2).devices, [4], [[slice(0, 1)], [slice(1, 4)]])
    >>> [shard.dimensions for shard in xl.device_put([1, 2, 3, 4], sharding).disassemble()]
    [(1,), (3,)]
    """

    __slots__ = ("_dimensions", "_drawn", "_shards")

    def __init__(
        self,
        devices: Iterable[Device],
        dimensions: Integers,
        index_domains: Iterable[Iterable[slice]],
        memory_kind: str | None = None,
    ) -> None:
        super().__init__(devices, memory_kind)
        self._dimensions = checked_dimensions(dimensions)
        boxes = [self._box(domain) for domain in self._for_each_device(index_domains, "boxes")]
        self._drawn: tuple[Box, ...] | None = tuple(boxes)
        self._shards = tuple(box.dimensions for box in boxes)

    @classmethod
    def from_shard_dimensions(
        cls,
        devices: Iterable[Device],
        dimensions: Integers,
        shard_dimensions: Iterable[Integers],
        memory_kind: str | None = None,
    ) -> ConcreteSharding:
        """Describe shards of known sizes at unknown places. They can move, but not be recut.

        Args:
            devices: those that hold a shard.
            dimensions: the whole array's.
            shard_dimensions: for each device, its shard's.
            memory_kind: "device" (the default), "pinned_host" or "unpinned_host".

        >>> xl.ConcreteSharding.from_shard_dimensions(xl.Client(2).devices, [4], [[1], [3]])
        ConcreteSharding(devices 0,1, [4]: [1] [3])
        """
        self = object.__new__(cls)
        Sharding.__init__(self, devices, memory_kind)
        self._dimensions, self._drawn = checked_dimensions(dimensions), None
        shards = self._for_each_device(shard_dimensions, "shards")
        self._shards = tuple(map(checked_dimensions, shards))
        for sizes in self._shards:
            self._box(map(slice, sizes))  # this refuses a shard that does not fit the array
        return self

    def _for_each_device(self, items: Iterable[Any], name: str) -> list[Any]:
        if not isinstance(items, Iterable):
            raise InvalidTypeError(f"expected a sequence of {name}; got {brief(items)}")
        count = len(self.devices)
        if len(listed := list(islice(items, count + 1))) != count:
            got = "more" if len(listed) > count else len(listed)
            raise InvalidValueError(f"{count} devices need {count} {name}; got {got}")
        return listed

    def _box(self, domain: Iterable[slice]) -> Box:
        sizes = self._dimensions
        parts = list(islice(domain, len(sizes) + 1)) if isinstance(domain, Iterable) else [domain]
        if len(parts) != len(sizes) or not all(
            isinstance(part, slice) and part.step in (None, 1) for part in parts
        ):
            raise InvalidValueError(
                f"a box of {list(sizes)} is {len(sizes)} slices without steps; got {brief(parts)}"
            )
        start = integers([part.start or 0 for part in parts], "a box's start")
        stops = [
            n if part.stop is None else part.stop for part, n in zip(parts, sizes, strict=True)
        ]
        limit = integers(stops, "a box's limit")
        if not all(0 <= a <= b <= n for a, b, n in zip(start, limit, sizes, strict=True)):
            raise OutOfBoundsError(f"{brief(parts)} does not lie within {list(sizes)}")
        return Box.between(start, limit)

    def _boxes(self, dimensions: tuple[int, ...]) -> tuple[Box, ...] | None:
        self._shard_dimensions(dimensions)  # this refuses other dimensions
        return self._drawn

    def _shard_dimensions(self, dimensions: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        if dimensions != self._dimensions:
            raise InvalidValueError(
                f"this sharding is for dimensions {list(self._dimensions)}; got {list(dimensions)}"
            )
        return self._shards

    def _definition(self) -> tuple[Any, ...]:
        return self._dimensions, self._drawn, self._shards

    def _describe(self) -> str:
        if self._drawn:
            shown = [str(box) for box in self._drawn[:_SHOWN_SHARDS]]
        else:
            shown = [str(list(sizes)) for sizes in self._shards[:_SHOWN_SHARDS]]
        if len(self._shards) > _SHOWN_SHARDS:
            shown.append("...")
        return f"{super()._describe()}, {list(self._dimensions)}: {' '.join(shown)}"
