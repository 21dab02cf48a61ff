"""Converting to and from `dask.array`, chunk by chunk. On workers, no chunk reaches the caller."""

from __future__ import annotations

import itertools
import math
import sys
import uuid
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import ExchangeError, InvalidTypeError, InvalidValueError
from xlarray.literal.literal import asliteral
from xlarray.literal.stored import check_array
from xlarray.runtime.client import Client, Device
from xlarray.runtime.execution.backend import ShardPart
from xlarray.runtime.execution.dask_backend import DaskBackend
from xlarray.runtime.execution.futures import READY
from xlarray.runtime.execution.scheduler import JobStep, Work
from xlarray.runtime.execution.shards import Shard
from xlarray.runtime.execution.tasks import Expose
from xlarray.runtime.operations import making
from xlarray.runtime.operations.state import (
    ArraySpec,
    ArrayState,
    ClaimedState,
    ShardSpec,
    as_it_is,
    make,
    scheduler_of,
    shard_shape,
)
from xlarray.runtime.routing import as_grid
from xlarray.runtime.sharding.concrete import ConcreteSharding
from xlarray.runtime.sharding.shardings import Sharding, as_sharding, known_boxes
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


def to_dask(source: ArrayState) -> Any:
    import dask.array

    check_array(source.shape)
    element_type = source.shape.element_type
    if element_type is PrimitiveType.F8E5M2 and not source.scheduler.backend.shares_memory:
        raise ExchangeError("Dask cannot send chunks of f8e5m2; reshard to a wider type first")
    lengths, cells = as_grid(source.placement.boxes, source.sizes)
    shards = [source.shards[positions[0]] for positions in cells.values()]
    steps = [
        JobStep(
            shard.account.device,
            Expose(),
            [ShardPart(shard, Box.whole(shard.sizes))],
            keeps=True,
        )
        for shard in shards
    ]
    source.ready.result()
    name = f"xlarray-{uuid.uuid4().hex}"
    results = source.scheduler.run(Work.of(steps))
    graph = dict(zip([(name, *cell) for cell in cells], results, strict=True))
    chunks, meta = tuple(map(tuple, lengths)), np.empty((0,) * len(lengths), element_type.dtype)
    return dask.array.Array(graph, name, chunks, meta=meta)


def from_dask(x: Any, target: Sharding | Device | Client) -> ClaimedState:
    arrays = sys.modules.get("dask.array")
    if arrays is None or not isinstance(x, arrays.Array):
        raise InvalidTypeError(f"expected a dask.array.Array; got a {type(x).__name__}")
    if any(map(math.isnan, x.shape)):
        raise InvalidValueError("the chunks' sizes are unknown; call compute_chunk_sizes() first")
    shape = Shape(x.dtype, x.shape)
    sharding = _by_chunks(x, target) if isinstance(target, Client) else as_sharding(target)
    backend = scheduler_of(sharding).backend
    if not isinstance(backend, DaskBackend):
        return making.from_callback(shape, sharding, lambda slices: x[slices].compute())

    import dask

    # Chunks of one byte travel as u8, since Dask cannot serialize every narrow type.
    carrier = x
    if x.dtype.itemsize == 1:
        meta = np.empty((0,) * x.ndim, np.uint8)
        carrier = x.map_blocks(_as_bytes, str(shape.element_type), meta=meta)
    boxes = known_boxes(sharding, shape.dimensions)
    distinct = [box for box in dict.fromkeys(boxes) if box.size]
    stored = dask.delayed(_stored_bytes, pure=False)
    tasks = [
        stored(carrier[box.slices], str(Shape(carrier.dtype, box.dimensions))) for box in distinct
    ]
    futures = dict(zip(distinct, backend.dask.compute(tasks), strict=True))
    shard_specs = []
    for device, box in zip(sharding.devices, boxes, strict=True):
        # Dask brings the box to the device, where it is like a shard that no array owns.
        account = device.memory(sharding.memory_kind)._account
        arrival = Shard(account, shard_shape(shape, box.dimensions), box.dimensions, READY)
        arrival.data, arrival.charge.size = futures.get(box), 0
        shard_specs.append(
            as_it_is(arrival) if box.size else ShardSpec(box.dimensions, box.dimensions)
        )
    return make(ArraySpec(shape, shape.dimensions, sharding), shard_specs)


def _by_chunks(x: Any, client: Client) -> Sharding:
    if x.npartitions > len(client.devices):
        raise InvalidValueError(
            f"{x.npartitions} chunks do not fit {len(client.devices)} devices; give a sharding"
        )
    edges = ([0, *itertools.accumulate(lengths)] for lengths in x.chunks)
    slices = [list(itertools.starmap(slice, itertools.pairwise(axis))) for axis in edges]
    return ConcreteSharding(client.devices[: x.npartitions], x.shape, itertools.product(*slices))


def _as_bytes(chunk: Any, declared: str) -> NDArray[np.uint8]:
    """View a chunk as u8, after checking its type and that it has no mask."""
    if str(actual := asliteral(chunk).shape.element_type) != declared:
        raise InvalidValueError(f"the Dask array promised {declared}, and gave {actual}")
    return np.asarray(chunk).view(np.uint8)


def _stored_bytes(chunk: Any, declared: str) -> NDArray[np.uint8]:
    literal = asliteral(chunk)
    if literal.shape.without_layout() != Shape.parse(declared).without_layout():
        raise InvalidValueError(f"the Dask array promised {declared}, and gave {literal.shape}")
    is_ready = str(literal.shape) == declared
    return np.asarray((literal if is_ready else literal.relayout("C")).data)
