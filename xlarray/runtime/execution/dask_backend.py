"""Devices in Dask's workers. Dask schedules and transports; we only say what runs where.

A shard's data is a Dask future of its stored bytes, pinned to its worker. Bytes travel as plain
`uint8`, since Dask cannot serialize every narrow type. A part that lies elsewhere is first cut out
where it is, in the narrower type, so only that piece is sent. We keep no future of a piece, so
Dask frees it once the task that reads it is done.

Dask remembers how each result was made, and remakes a lost one, which on a dead worker waits for
ever. It does neither once an input is gone for good. So a task whose result stays gets one more
input, a *fuse*: no bytes, scattered from here, and dropped when the task is done.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, allocate_zeros
from xlarray.engine.views import View
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import sliced
from xlarray.graph.sinks.memory import store
from xlarray.runtime.execution.backend import ShardPart, Task, view_of_box
from xlarray.runtime.execution.dask_watch import Watch
from xlarray.runtime.execution.futures import Promise
from xlarray.runtime.execution.shards import Shard
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

Bytes = NDArray[np.uint8]


class _Form(NamedTuple):
    """A form is the type and the view with which to read some stored bytes."""

    element_type: PrimitiveType
    view: View

    def over(self, data: Bytes) -> Source:
        return Source(self.element_type, self.view, Buffer.borrow(data))


def _cut(node: Node, piece: _Form, saturate: bool) -> Bytes:
    """Return a node's values as the dense bytes of a piece, without a copy if they already are."""
    size = piece.view.count * piece.view.format.size
    if (
        isinstance(node, Source)
        and node.element_type is piece.element_type
        and node.view.is_dense(piece.view.minor_to_major)
    ):
        return np.asarray(node.memory)
    buffer = allocate_zeros(size)
    with reading(node):
        store(node, Source(*piece, buffer), saturate)
    return np.asarray(buffer)


class _CutTask:
    """This task cuts a piece out of a shard. It is no tuple or dataclass, since Dask looks inside
    those.
    """

    def __init__(self, held: _Form, piece: _Form, saturate: bool) -> None:
        self.held, self.piece, self.saturate = held, piece, saturate

    def __call__(self, data: Bytes) -> Bytes:
        return _cut(self.held.over(data), self.piece, self.saturate)


class _Call:
    """A call runs a task on a worker. Its memory is not pooled, so freeing it returns it at
    once.
    """

    def __init__(self, task: Task, forms: list[_Form]) -> None:
        self.task, self.forms = task, forms

    def __call__(self, *data: Bytes) -> Any:
        if self.task.may_wait:
            sys.modules["distributed"].secede()  # so the worker starts another thread
        inputs = list(map(_Form.over, self.forms, data))  # `map` stops before the fuse
        result = self.task(inputs, allocate_zeros)
        return np.asarray(result) if isinstance(result, Buffer) else result


class _Elsewhere(NamedTuple):
    """This piece has yet to be cut from a shard on another device."""

    device: int
    cut: _CutTask
    data: Any


class DaskBackend:
    shares_memory = False

    def __init__(self, dask_client: Any, timeout: float) -> None:
        distributed = sys.modules.get("distributed")
        if distributed is None or not isinstance(dask_client, distributed.Client):
            raise InvalidTypeError(f"expected a distributed.Client; got {brief(dask_client)}")
        if dask_client.asynchronous or dask_client.status != "running":
            raise InvalidValueError("the Dask client must be running, and not asynchronous")
        if not isinstance(timeout, int | float) or not 0 < timeout <= threading.TIMEOUT_MAX:
            raise InvalidValueError(f"timeout must be a positive number; got {brief(timeout)}")
        workers = dask_client.scheduler_info(n_workers=-1)["workers"]
        if not workers:
            raise InvalidValueError("the cluster has no workers; see Dask's wait_for_workers")
        names = {address: str(worker["name"]) for address, worker in workers.items()}
        self.addresses = sorted(names, key=lambda address: (len(names[address]), names[address]))
        self.dask, self._timeout = dask_client, timeout
        self._watch = Watch(dask_client, self.addresses, timeout)
        self._kept: weakref.WeakSet[Any] | None = weakref.WeakSet()

    def run(
        self, device: int | None, task: Task, parts: Sequence[ShardPart], keeps: bool
    ) -> Promise[Callable[[], Any]]:
        if self._kept is None:
            raise InvalidValueError("the client is closed, and its workers hold nothing of it")
        prepared = [self._prepare(device, task, part) for part in parts]
        call, data = _Call(task, [form for form, _ in prepared]), [one for _, one in prepared]
        holders = {part.source.account.device for part in parts if isinstance(part.source, Shard)}
        if device is None:
            return self._watch.start(functools.partial(self._fetch, call, data), holders)
        compute = functools.partial(self._compute, device, call, data, keeps)
        result = self._watch.start(compute, holders | {device})
        if any(not isinstance(part.source, Shard | Source) for part in parts):
            # We computed that part here. Without this wait, we might hold those of all devices.
            result.exception()
        return result

    def close(self) -> None:
        kept, self._kept = self._kept, None
        for future in list(kept or ()):
            future.release()
        self._watch.close()

    def _prepare(self, device: int | None, task: Task, part: ShardPart) -> tuple[_Form, Any]:
        """Give a part's form and its bytes: on the device, elsewhere, or in this process."""
        source, box = part
        if not isinstance(source, Shard):
            node = sliced(source, box)
            piece, saturate = _piece(task, node.element_type, box, node.access.minor_to_major)
            return piece, _cut(node, piece, saturate)
        held = _Form(source.shape.element_type, view_of_box(source.shape, source.sizes, box))
        if source.account.device == device:
            return held, source.data
        piece, saturate = _piece(task, held.element_type, box, held.view.minor_to_major)
        cut = _CutTask(held, piece, saturate)
        return piece, _Elsewhere(source.account.device, cut, source.data)

    # The rest runs on the Dask client's event loop, and gives what to do next on our own threads.

    async def _compute(
        self, device: int, call: _Call, data: list[Any], keeps: bool
    ) -> Callable[[], Any]:
        if keeps:
            data.append(np.empty(0, np.uint8))  # the fuse
        future = self._submit(
            device, type(call.task).__name__, call, await self._sent(device, data)
        )
        result = await self._watch.outcome(future, fetches=not keeps)
        if keeps and self._kept is not None:
            self._kept.add(future)
        return lambda: result

    async def _fetch(self, call: _Call, data: list[Any]) -> Callable[[], Any]:
        futures = await self._sent(None, data)
        pieces = [await self._watch.outcome(future, fetches=True) for future in futures]
        return functools.partial(call, *pieces)

    async def _sent(self, device: int | None, data: list[Any]) -> list[Any]:
        """Return a future for each input, and empty `data` so that it keeps nothing alive."""
        futures = []
        for one in data:
            if isinstance(one, _Elsewhere):
                one = self._submit(one.device, "Cut", one.cut, [one.data])
            elif device is not None and isinstance(one, np.ndarray):
                options = {"workers": [self.addresses[device]], "timeout": self._timeout}
                one = await self.dask.scatter(one, hash=False, asynchronous=True, **options)
            futures.append(one)
        data.clear()
        return futures

    def _submit(self, device: int, name: str, call: Callable[..., Any], data: list[Any]) -> Any:
        key, worker = f"xlarray_{name.lower()}-{uuid.uuid4().hex}", self.addresses[device]
        return self.dask.submit(_sealed(call), *data, key=key, workers=[worker])


def _piece(
    task: Task, element_type: PrimitiveType, box: Box, minor_to_major: tuple[int, ...]
) -> tuple[_Form, bool]:
    """Give the form in which a part is sent, in the narrower type, and whether that saturates."""
    saturate = False
    if task.conversion and format_of(task.conversion[0]).size < format_of(element_type).size:
        element_type, saturate = task.conversion
    view = View.dense(format_of(element_type), box.dimensions, minor_to_major)
    return _Form(element_type, view), saturate


def _sealed(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a call so that neither loading it nor its exceptions can kill the worker.

    A worker dies of a task that it cannot unpickle, so we unpickle while the task runs. It also
    dies of a `SystemExit`, and Dask garbles an exception that the caller cannot unpickle. So every
    exception returns inside a plain one, which has its text; `dask_watch` takes it out. A nested
    function travels by value, and this one needs only modules that Dask needs.
    """
    import cloudpickle
    from tblib import pickling_support

    try:
        pickled = cloudpickle.dumps(call)
    except (TypeError, pickle.PicklingError) as error:
        raise InvalidTypeError(f"this cannot be sent to a worker: {error}") from error

    def load() -> Any:
        try:
            return pickle.loads(pickled)
        except ImportError as error:
            raise ImportError(
                f"a Dask worker lacks a module that the caller has: {error}"
            ) from None

    def run(*data: Bytes) -> Any:
        try:
            return load()(*data)
        except BaseException as error:
            text = "".join(traceback.format_exception(error))
            envelope = RuntimeError(f"a task failed on its Dask worker:\n{text}")
            with contextlib.suppress(Exception):
                pickling_support.install(error)
                vars(envelope)["enclosed"] = cloudpickle.dumps(error)
        raise envelope  # outside the handler, or Dask would send the original as its context

    return run
