"""Reading a `jax.Array` shard by shard. Nothing here imports JAX.

When NumPy reads such an array and JAX has to copy it, the array keeps that copy for as long as it
lives. So NumPy is only given shards that it can view, or arrays that nobody else holds.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import ExchangeError, InvalidTypeError
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import primitive_type


def is_jax(x: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.Array)


def check_present(x: Any) -> None:
    """Refuse an array, of any type, that has no values."""
    if not is_jax(x):
        raise InvalidTypeError(f"expected a jax.Array; got a {type(x).__name__}")
    if isinstance(x, sys.modules["jax"].core.Tracer):
        obstacle = "it is traced; pass the traced function's result"
    elif x.is_deleted():
        obstacle = "it was deleted or donated; pass it before that, or keep a copy"
    else:
        return
    raise ExchangeError(f"cannot read this jax.Array: {obstacle}")


def check_held(dtype: np.dtype[Any]) -> None:
    """Refuse a type that JAX would narrow without a word."""
    if (narrowed := sys.modules["jax"].dtypes.canonicalize_dtype(dtype)) != dtype:
        raise ExchangeError(f"JAX would turn {dtype} into {narrowed}; enable jax_enable_x64")


def check_readable(x: Any) -> None:
    check_present(x)
    if not isinstance(x.dtype, np.dtype):
        obstacle = f"XLA has no type {x.dtype}; for a key, pass jax.random.key_data(x)"
    elif not (x.is_fully_addressable or (x.is_fully_replicated and x.addressable_shards)):
        obstacle = "other processes have part of it; gather it with multihost_utils first"
    elif getattr(getattr(x.sharding, "spec", None), "unreduced", None):
        obstacle = "its shards are partial sums; pass jax.reshard(x, jax.P())"
    else:
        return
    raise ExchangeError(f"cannot read this jax.Array: {obstacle}")


def is_viewed(x: Any) -> bool:
    """Tell whether NumPy can view the shards in place. JAX packs types narrower than a byte."""
    kind = primitive_type(x.dtype)
    is_packed = kind.bits < 8 and x.dtype != np.bool_
    return not is_packed and all(device.platform == "cpu" for device in x.sharding.device_set)


def shards_of(x: Any) -> dict[Box, NDArray[Any]]:
    """Map each shard's box to one replica of its values."""
    check_readable(x)
    if x.is_fully_replicated and is_viewed(x):  # this avoids making an object for each shard
        return {Box.whole(x.shape): np.asarray(x)}
    shards: dict[Box, Any] = {}
    for shard in x.addressable_shards:
        start = tuple(part.start or 0 for part in shard.index)
        shards.setdefault(Box(start, shard.data.shape), shard.data)
    return {box: _read(data) for box, data in shards.items()}


def whole(x: Any) -> tuple[NDArray[Any], bool]:
    """Return all values, and whether they are a view of the array's own memory."""
    check_readable(x)
    if x.is_fully_replicated and is_viewed(x):
        return np.asarray(x), True
    return np.asarray(_alias(x)), False


def _read(shard: Any) -> NDArray[Any]:
    return np.asarray(shard if is_viewed(shard) else _alias(shard))


def _alias(x: Any) -> Any:
    """Make another `jax.Array` over the same device memory."""
    shards = [shard.data for shard in x.addressable_shards]
    return sys.modules["jax"].make_array_from_single_device_arrays(x.shape, x.sharding, shards)
