"""Mesh: devices in a grid with named axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.runtime.client import Device
from xlarray.runtime.devices import checked_devices
from xlarray.shape.arguments import MAX_RANK, brief, integer, numbers


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Mesh:
    """`Mesh(devices, {"x": 2, "y": 4})` is filled row-major."""

    devices: tuple[Device, ...]
    axis_names: tuple[str, ...]
    dimensions: tuple[int, ...]

    def __init__(self, devices: Iterable[Device], axes: Mapping[str, int]) -> None:
        listed = checked_devices(devices)
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
            raise InvalidTypeError(f"a mesh's axes map names to sizes; got {brief(axes)}")
        if len(axes) > MAX_RANK:
            raise InvalidValueError(f"a mesh may have at most {MAX_RANK} axes; got {len(axes)}")
        sizes = tuple(
            integer(n, f"the size of mesh axis {brief(name)}", 1) for name, n in axes.items()
        )
        if math.prod(sizes) != len(listed):
            raise InvalidValueError(
                f"a mesh of {brief(dict(axes))} needs {brief(math.prod(sizes))} devices; "
                f"got {len(listed)}"
            )
        for name, value in zip(self.__slots__, (listed, tuple(axes), sizes), strict=True):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        axes = dict(zip(self.axis_names, self.dimensions, strict=True))
        return f"Mesh(devices {numbers(device.id for device in self.devices)}, {axes})"
