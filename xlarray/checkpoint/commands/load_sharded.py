"""`load_sharded`: the caller reads headers, and each device reads its own box."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

from xlarray.checkpoint.formats import as_one, open_members
from xlarray.checkpoint.joined import Joined
from xlarray.checkpoint.naming import naming, naming_tensor
from xlarray.checkpoint.steps.globs import matching
from xlarray.checkpoint.storage import PathLike
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import sliced
from xlarray.runtime.array import Array, adopt
from xlarray.runtime.client import Device
from xlarray.runtime.execution.futures import when_all
from xlarray.runtime.execution.tasks import Compute
from xlarray.runtime.operations.state import ArraySpec, ShardSpec, make
from xlarray.runtime.sharding.shardings import Sharding, as_sharding, known_boxes
from xlarray.shape.shape import Shape


def load_sharded(
    path: PathLike, shardings: Sharding | Device | Mapping[str, Sharding | Device]
) -> dict[str, Array]:
    """Read a checkpoint straight onto devices, and return Arrays by name once they are read.

    Args:
        path: a checkpoint in any format that xlarray reads, at a path or a URL. Every device must
            see the files there.
        shardings: one for all tensors, or a mapping of names and globs to them. A tensor that none
            matches is not loaded.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2,1]<=[2]}")
    >>> xl.checkpoint.load_sharded("a.safetensors", sharding)["w"].dimensions
    (4, 2)
    """
    origin = as_one(open_members(path))
    with naming(origin.location):
        if origin.literal is not None:
            raise InvalidValueError("devices cannot read a proto; use xl.load and xl.device_put")
        chosen = _choose(dict.fromkeys([*origin.tensors, *origin.unread]), shardings)
        origin.refuse_unread(chosen, "a mapping of globs to shardings can leave out")

    arrays = {}
    with contextlib.ExitStack() as on_failure:
        for name, sharding in chosen.items():
            with naming_tensor(name):
                arrays[name] = _start(origin.tensors[name], sharding)
            on_failure.callback(arrays[name].delete)
        when_all(array._state.ready for array in arrays.values()).result()
        on_failure.pop_all()
    return arrays


def _choose(
    tensors: Collection[str], shardings: Sharding | Device | Mapping[str, Sharding | Device]
) -> dict[str, Sharding]:
    """A tensor's own name goes before the first glob that it matches."""
    if not isinstance(shardings, Mapping):
        return dict.fromkeys(tensors, as_sharding(shardings))
    keys = matching(tensors, [key for key in shardings if key not in tensors])
    keys |= {key: key for key in shardings if key in tensors}
    return {name: as_sharding(shardings[keys[name]]) for name in tensors if name in keys}


def _start(tensor: Node, sharding: Sharding) -> Array:
    shape = Shape(tensor.element_type, tensor.dimensions)
    shard_specs, seen = [], set()
    for device, box in zip(sharding.devices, known_boxes(sharding, shape.dimensions), strict=True):
        near = tensor
        if isinstance(tensor, Joined):
            # The first device with this box compares its replicas, so the others need only one.
            near = tensor.only_near(box, with_replicas=box not in seen)
        task = Compute(Shape(shape.element_type, box.dimensions), sliced(near, box), device.id)
        shard_specs.append(ShardSpec(box.dimensions, box.dimensions, task=task))
        seen.add(box)
    return adopt(make(ArraySpec(shape, shape.dimensions, sharding), shard_specs))
