"""Mesh: devices in a grid with named axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.runtime.client import Device, checked_devices
from xlarray.shape.arguments import MAX_RANK, brief, integer, numbers


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Mesh:
    """A mesh arranges devices in a grid with named axes.

    Args:
        devices: distinct devices of one client, which fill the grid in row-major order.
        axes: each axis's name and size. The sizes multiply to the number of devices.

    >>> xl.Mesh(xl.Client(8).devices, {"x": 2, "y": 4}).dimensions
    (2, 4)
    """

    devices: tuple[Device, ...]
    """The devices, in row-major order."""
    axis_names: tuple[str, ...]
    """The name of each axis."""
    dimensions: tuple[int, ...]
    """The size of each axis."""
    # JAX's axis types mean nothing here. `from_jax` keeps them only for `to_jax`.
    _jax_axis_types: tuple[Any, ...] | None = field(compare=False)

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
        for name, value in zip(self.__slots__, (listed, tuple(axes), sizes, None), strict=True):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        axes = dict(zip(self.axis_names, self.dimensions, strict=True))
        return f"Mesh(devices {numbers(device.id for device in self.devices)}, {axes})"
