"""Shardings: which devices hold an array, and which box of it each one has."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from xlarray.engine.caches import sized_cache
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.runtime.client import Device, canonical_kind, checked_devices
from xlarray.runtime.routing import BOX_BYTES, CACHE_BYTES
from xlarray.runtime.sharding.drawing import Drawing, draw
from xlarray.runtime.sharding.mesh import Mesh
from xlarray.shape.arguments import MAX_RANK, Integers, brief, integer, integers, numbers
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.hlo_sharding import (
    HloSharding,
    check_device_count,
    maximal_device,
    mesh_sharding,
    tile_boxes,
)

SpecEntry: TypeAlias = str | Sequence[str] | None


class Sharding:
    """A sharding says which devices hold an array, and which box of it each one has.

    This is the base of SingleDeviceSharding, NamedSharding, GspmdSharding and ConcreteSharding.
    They are immutable, and equal if they were made alike.

    >>> isinstance(xl.SingleDeviceSharding(xl.Client().devices[0]), xl.Sharding)
    True
    """

    __slots__ = ("_devices", "_memory_kind")

    def __init__(self, devices: Iterable[Device], memory_kind: str | None) -> None:
        if type(self) is Sharding:
            raise InvalidTypeError("Sharding is only the base of the kinds of sharding")
        self._devices, self._memory_kind = checked_devices(devices), canonical_kind(memory_kind)

    @property
    def devices(self) -> tuple[Device, ...]:
        """Return the devices that hold a shard, in the order of the shards."""
        return self._devices

    @property
    def memory_kind(self) -> str:
        """Return the kind of each device's memory that holds its shard."""
        return self._memory_kind

    def index_domains(self, dimensions: Integers) -> tuple[tuple[slice, ...], ...]:
        """Return the slices that each device holds of an array of these dimensions.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> sharding.index_domains([5])
        ((slice(0, 3, None),), (slice(3, 5, None),))
        """
        return tuple(box.slices for box in known_boxes(self, checked_dimensions(dimensions)))

    def draw(self, dimensions: Integers, axes: Integers | None = None) -> Drawing:
        """Draw which device holds which part of an array, for a terminal or a notebook.

        Args:
            dimensions: the array's.
            axes: the ones to show, two at most.

        >>> xl.GspmdSharding(xl.Client(2).devices, "{devices=[1,2]<=[2]}").draw([4, 4])
        ┌───────────────────┬───────┬───────┐
        │  axis 0 x axis 1  │  0:2  │  2:4  │
        ├───────────────────┼───────┼───────┤
        │        0:4        │   0   │   1   │
        └───────────────────┴───────┴───────┘
        """
        sizes = checked_dimensions(dimensions)
        held = zip((device.id for device in self._devices), known_boxes(self, sizes), strict=True)
        return draw(dict(held), sizes, axes)

    def _boxes(self, dimensions: tuple[int, ...]) -> tuple[Box, ...] | None:
        """Return each device's box, or None if the sharding does not say where its shards lie."""
        raise NotImplementedError

    def _shard_dimensions(self, dimensions: tuple[int, ...]) -> tuple[tuple[int, ...], ...] | None:
        boxes = self._boxes(dimensions)
        return None if boxes is None else tuple(box.dimensions for box in boxes)

    def _definition(self) -> tuple[Any, ...]:
        """Return what equality compares, besides the class, the devices and the memory kind."""
        raise NotImplementedError

    def _describe(self) -> str:
        return f"devices {numbers(device.id for device in self._devices)}"

    def _key(self) -> tuple[Any, ...]:
        return type(self), self._devices, self._memory_kind, self._definition()

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Sharding) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        is_default = self._memory_kind == canonical_kind(None)
        kind = "" if is_default else f", memory_kind={self._memory_kind!r}"
        return f"{type(self).__name__}({self._describe()}{kind})"


class SingleDeviceSharding(Sharding):
    """One device has the whole array.

    Args:
        device: the one that has it.
        memory_kind: "device" (the default), "pinned_host" or "unpinned_host".

    >>> xl.SingleDeviceSharding(xl.Client().devices[0]).index_domains([4])
    ((slice(0, 4, None),),)
    """

    __slots__ = ()

    def __init__(self, device: Device, memory_kind: str | None = None) -> None:
        super().__init__([device], memory_kind)

    def _boxes(self, dimensions: tuple[int, ...]) -> tuple[Box, ...]:
        return (Box.whole(dimensions),)

    def _definition(self) -> tuple[Any, ...]:
        return ()

    def _describe(self) -> str:
        return repr(self._devices[0])


class NamedSharding(Sharding):
    """Split an array's axes over the named axes of a mesh, as in JAX.

    Args:
        mesh: the devices.
        spec: for each axis of the array, the mesh axis that splits it, several with the major
            first, or None. The array is replicated over the other mesh axes.
        memory_kind: "device" (the default), "pinned_host" or "unpinned_host".

    >>> mesh = xl.Mesh(xl.Client(2).devices, {"x": 2})
    >>> xl.NamedSharding(mesh, ["x"]).index_domains([4])
    ((slice(0, 2, None),), (slice(2, 4, None),))
    """

    __slots__ = ("_axes", "_jax_reduced", "_mesh")

    def __init__(
        self, mesh: Mesh, spec: Iterable[SpecEntry], memory_kind: str | None = None
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise InvalidTypeError(f"expected an xl.Mesh; got {brief(mesh)}")
        super().__init__(mesh.devices, memory_kind)
        self._mesh, self._axes = mesh, _mesh_axes(mesh, spec)
        self._jax_reduced: frozenset[str] = frozenset()  # only kept from `from_jax` for `to_jax`

    @property
    def mesh(self) -> Mesh:
        """Return the mesh whose axes `spec` names."""
        return self._mesh

    @property
    def spec(self) -> tuple[str | tuple[str, ...] | None, ...]:
        """Return, for each axis of the array, the mesh axis that splits it, a tuple of them, or
        None.
        """
        entries: list[str | tuple[str, ...] | None] = []
        for group in self._axes:
            names = tuple(self._mesh.axis_names[axis] for axis in group)
            if len(names) == 1:
                entries.append(names[0])
            else:
                entries.append(names or None)
        return tuple(entries)

    def to_hlo_sharding(self, rank: int) -> HloSharding:
        """Return XLA's form for arrays of this rank. Its device i is `devices[i]`.

        >>> mesh = xl.Mesh(xl.Client(2).devices, {"x": 2})
        >>> print(xl.NamedSharding(mesh, ["x"]).to_hlo_sharding(2))
        {devices=[2,1]<=[2]}
        """
        rank = integer(rank, "the rank", 0)
        axes = self._definition()[1:]
        if not len(axes) <= rank <= MAX_RANK:
            raise InvalidValueError(
                f"the spec {self.spec} needs a rank from {len(axes)} to {MAX_RANK}; got {rank}"
            )
        return _lowered(self._mesh.dimensions, axes + ((),) * (rank - len(axes)))

    def _boxes(self, dimensions: tuple[int, ...]) -> tuple[Box, ...] | None:
        return _tiles(self.to_hlo_sharding(len(dimensions)), len(self._devices), dimensions)

    def _definition(self) -> tuple[Any, ...]:
        axes = list(self._axes)
        while axes and not axes[-1]:
            axes.pop()
        return self._mesh, *axes

    def _describe(self) -> str:
        return f"{self._mesh}, {self.spec}"


class GspmdSharding(Sharding):
    """Place an array on devices as an HloSharding says.

    Args:
        devices: XLA's device i is `devices[i]`. A maximal sharding keeps only the one that it
            names.
        hlo_sharding: an HloSharding or its text.
        memory_kind: "device" (the default), "pinned_host" or "unpinned_host".

    >>> xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]1,0}").index_domains([4])
    ((slice(2, 4, None),), (slice(0, 2, None),))
    """

    __slots__ = ("_hlo_sharding",)

    def __init__(
        self,
        devices: Iterable[Device],
        hlo_sharding: HloSharding | str,
        memory_kind: str | None = None,
    ) -> None:
        super().__init__(devices, memory_kind)
        if not isinstance(hlo_sharding, HloSharding):
            hlo_sharding = HloSharding.parse(hlo_sharding)
        for member in hlo_sharding.elements if hlo_sharding.is_tuple else [hlo_sharding]:
            check_device_count(member, len(self._devices))
        if (holder := maximal_device(hlo_sharding)) is not None:
            self._devices = (self._devices[holder],)
            hlo_sharding = HloSharding.parse("{maximal device=0}")
        self._hlo_sharding = hlo_sharding

    @property
    def hlo_sharding(self) -> HloSharding:
        """Return XLA's form, whose device i is `devices[i]`."""
        return self._hlo_sharding

    @property
    def elements(self) -> tuple[GspmdSharding, ...]:
        """Return the sharding of each of a tuple's arrays, depth first."""
        members = self._hlo_sharding.elements
        return tuple(GspmdSharding(self._devices, one, self._memory_kind) for one in members)

    def _boxes(self, dimensions: tuple[int, ...]) -> tuple[Box, ...] | None:
        return _tiles(self._hlo_sharding, len(self._devices), dimensions)

    def _definition(self) -> tuple[Any, ...]:
        return (self._hlo_sharding,)

    def _describe(self) -> str:
        return f"{super()._describe()}, {brief(str(self._hlo_sharding))}"


def as_sharding(sharding: Sharding | Device) -> Sharding:
    if isinstance(sharding, Device):
        return SingleDeviceSharding(sharding)
    if not isinstance(sharding, Sharding):
        raise InvalidTypeError(f"expected an xl.Sharding or an xl.Device; got {brief(sharding)}")
    return sharding


def known_boxes(sharding: Sharding, dimensions: tuple[int, ...]) -> tuple[Box, ...]:
    if (boxes := sharding._boxes(dimensions)) is None:
        raise InvalidValueError(f"{sharding} does not say where in the array its shards lie")
    return boxes


def checked_dimensions(dimensions: Integers) -> tuple[int, ...]:
    return tuple(integer(size, "a dimension", 0) for size in integers(dimensions, "dimensions"))


def _mesh_axes(mesh: Mesh, spec: Iterable[SpecEntry]) -> tuple[tuple[int, ...], ...]:
    if isinstance(spec, str | set) or not hasattr(spec, "__len__") or len(list(spec)) > MAX_RANK:
        raise InvalidTypeError(
            f"a spec has an entry for each axis of the array, as in ('x', None); got {brief(spec)}"
        )
    entries = [() if entry is None else entry for entry in spec]
    groups = [tuple(each) if isinstance(each, tuple | list) else (each,) for each in entries]
    names = [name for group in groups for name in group]
    for name in names:
        if not isinstance(name, str) or name not in mesh.axis_names:
            raise InvalidValueError(f"the mesh has axes {mesh.axis_names}, and no {brief(name)}")
        if names.count(name) > 1:
            raise InvalidValueError(f"a spec may name a mesh axis only once; {name!r} recurs")
    return tuple(tuple(map(mesh.axis_names.index, group)) for group in groups)


_lowered = functools.lru_cache(maxsize=256)(mesh_sharding)


_tiles = sized_cache(lambda boxes, *_: BOX_BYTES * len(boxes or ()), CACHE_BYTES)(tile_boxes)
