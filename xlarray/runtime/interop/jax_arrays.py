"""Translating shardings from JAX's, and giving an array back. JAX is imported only then."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from xlarray.errors import Error, ExchangeError, InvalidValueError
from xlarray.literal.interop.jax_shards import check_held, check_readable
from xlarray.literal.stored import check_array
from xlarray.runtime.client import MEMORY_KINDS, Device, checked_devices
from xlarray.runtime.operations.state import ArrayState
from xlarray.runtime.routing import as_grid
from xlarray.runtime.sharding.concrete import ConcreteSharding
from xlarray.runtime.sharding.mesh import Mesh
from xlarray.runtime.sharding.shardings import NamedSharding, Sharding, SingleDeviceSharding


def sharding_like(x: Any, devices: Iterable[Device]) -> Sharding:
    check_readable(x)
    ours, theirs = checked_devices(devices), x.sharding
    kind = theirs.memory_kind if theirs.memory_kind in MEMORY_KINDS else None
    if isinstance(theirs, sys.modules["jax"].NamedSharding):
        mesh = Mesh(_mapped(theirs.mesh.devices.flat, ours), dict(theirs.mesh.shape))
        object.__setattr__(mesh, "_jax_axis_types", theirs.mesh.axis_types)
        sharding = NamedSharding(mesh, theirs.spec.partitions, kind)
        sharding._jax_reduced = theirs.spec.reduced
        return sharding
    shards = x.addressable_shards
    mapped = _mapped((shard.device for shard in shards), ours)
    if len(mapped) == 1:
        return SingleDeviceSharding(mapped[0], kind)
    return ConcreteSharding(mapped, x.shape, [shard.index for shard in shards], kind)


def to_jax(array: ArrayState, pieces: Iterable[Any], devices: Iterable[Any] | None) -> Any:
    """Assemble a `jax.Array` from `pieces`, which has an array for each device."""
    import jax

    check_array(array.shape)
    check_held(array.shape.element_type.dtype)
    theirs = _mapped(array.sharding.devices, list(jax.devices() if devices is None else devices))
    try:
        sharding = _jax_sharding(jax, array, theirs)
        shards = [
            jax.device_put(
                np.asarray(shard),
                jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind),
            )
            for shard, device in zip(pieces, theirs, strict=True)
        ]
        return jax.make_array_from_single_device_arrays(array.sizes, sharding, shards)
    except Error:
        raise
    except (TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
        raise ExchangeError(f"JAX cannot take {array.shape.without_layout()}: {error}") from error


def _jax_sharding(jax: Any, array: ArrayState, devices: list[Any]) -> Any:
    ours, kind = array.sharding, array.sharding.memory_kind
    boxes = array.placement.boxes
    cuts, cells = as_grid(boxes, array.sizes)
    counts = {len(positions) for positions in cells.values()}
    if len(counts) > 1 or len({box.dimensions for box in boxes}) > 1:
        raise ExchangeError(f"JAX needs equal shards, but {ours} cuts {list(array.sizes)} unevenly")
    if isinstance(ours, NamedSharding):
        arranged = np.reshape(devices, ours.mesh.dimensions)
        mesh = jax.sharding.Mesh(arranged, ours.mesh.axis_names, ours.mesh._jax_axis_types)
        spec = jax.P(*ours.spec, reduced=ours._jax_reduced)
        return jax.NamedSharding(mesh, spec, memory_kind=kind)
    if len(devices) == 1:
        return jax.sharding.SingleDeviceSharding(devices[0], memory_kind=kind)
    grid = [devices[position] for cell in sorted(cells) for position in cells[cell]]
    names = [f"axis{axis}" for axis in range(len(cuts))]
    mesh = jax.sharding.Mesh(np.reshape(grid, [*map(len, cuts), -1]), [*names, "replicas"])
    return jax.NamedSharding(mesh, jax.P(*names), memory_kind=kind)


def _mapped(devices: Iterable[Any], counterparts: Any) -> list[Any]:
    ids = [device.id for device in devices]
    if max(ids) >= len(counterparts):
        raise InvalidValueError(
            f"the array is on device {max(ids)}, but only {len(counterparts)} devices are given"
        )
    return [counterparts[number] for number in ids]
