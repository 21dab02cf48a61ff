"""A client, its devices and their memories."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NoReturn, Self

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.runtime.execution.backend import Backend, ThreadBackend
from xlarray.runtime.execution.scheduler import Scheduler
from xlarray.runtime.execution.shards import Account
from xlarray.shape.arguments import brief, integer, numbers

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")
MAX_DEVICES = 2**16


class _Resource:
    """A resource has an identity: copying it gives the same object, and pickling it is refused."""

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(
            "clients, their devices and the shardings on them cannot be pickled; make them anew "
            "where they are needed"
        )


class Client(_Resource):
    """A client has devices whose memory is this process's. Closing it is optional.

    Args:
        num_devices: how many to make.
        capacity: a limit on the bytes in each device's default memory or, as a mapping, in each
            kind of memory.

    Work runs on the client's own threads.

    >>> xl.Client(2).devices
    (Device(0), Device(1))
    """

    def __init__(
        self, num_devices: int = 1, *, capacity: int | Mapping[str, int] | None = None
    ) -> None:
        self._open(ThreadBackend(), num_devices, checked_capacities(capacity))

    @classmethod
    def from_dask(
        cls,
        dask_client: Any,
        *,
        capacity: int | Mapping[str, int] | None = None,
        timeout: float = 10.0,
    ) -> Client:
        """Make a client with one device for each worker that a Dask cluster has now.

        Args:
            dask_client: a `distributed.Client`.
            capacity: as for `Client`.
            timeout: work fails if a worker that it needs, or the scheduler, is silent for this many
                seconds.

        >>> import distributed  # doctest: +SKIP
        >>> client = xl.Client.from_dask(distributed.Client(n_workers=2))  # doctest: +SKIP
        """
        from xlarray.runtime.execution.dask_backend import DaskBackend

        capacities = checked_capacities(capacity)
        backend, client = DaskBackend(dask_client, timeout), object.__new__(cls)
        client._open(backend, len(backend.addresses), capacities)
        return client

    def _open(self, backend: Backend, count: int, capacities: Mapping[str, int]) -> None:
        if (count := integer(count, "the number of devices", 1)) > MAX_DEVICES:
            raise InvalidValueError(f"a client has at most {MAX_DEVICES:,} devices; got {count:,}")
        self._scheduler = Scheduler(backend)
        self._devices = tuple(Device(self, number, capacities) for number in range(count))

    @property
    def devices(self) -> tuple[Device, ...]:
        """Return all of its devices, in the order of their ids."""
        return self._devices

    def close(self) -> None:
        """Wait for the work in flight, and end the client's threads. It takes no new work.

        Leaving a `with` block does the same.

        >>> client = xl.Client(2)
        >>> client.close()
        """
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client(num_devices={len(self._devices)})"


class Device(_Resource):
    """A device belongs to a client, and comes from `Client.devices`. It keeps its client alive.

    >>> xl.Client(2).devices[1].id
    1
    """

    __slots__ = ("_client", "_id", "_memories")

    def __init__(self, client: Client, id: int, capacities: Mapping[str, int]) -> None:
        self._client, self._id = client, id
        self._memories = {kind: Memory(self, kind, capacities.get(kind)) for kind in MEMORY_KINDS}

    @property
    def client(self) -> Client:
        """Return the client that it belongs to."""
        return self._client

    @property
    def id(self) -> int:
        """Return its position in `client.devices`."""
        return self._id

    @property
    def memories(self) -> tuple[Memory, ...]:
        """Return its memories, one of each kind, with the default first."""
        return tuple(self._memories.values())

    def memory(self, kind: str | None = None) -> Memory:
        """Return its memory of one kind: "device" (the default), "pinned_host" or "unpinned_host".

        >>> xl.Client().devices[0].memory("pinned_host").kind
        'pinned_host'
        """
        return self._memories[canonical_kind(kind)]

    def __repr__(self) -> str:
        return f"Device({self._id})"


class Memory(_Resource):
    """A `Memory` is one kind of a device's memory, and tracks how much of it arrays take.

    >>> xl.Client(capacity=1024).devices[0].memory()
    <device memory of Device(0): 0 of 1,024 bytes in use>
    """

    __slots__ = ("_account", "_device")

    def __init__(self, device: Device, kind: str, capacity: int | None) -> None:
        self._device, self._account = device, Account(device.id, kind, capacity)

    @property
    def device(self) -> Device:
        """Return the device that it belongs to."""
        return self._device

    @property
    def kind(self) -> str:
        """Return one of "device", "pinned_host" and "unpinned_host"."""
        return self._account.kind

    @property
    def capacity(self) -> int | None:
        """Return the most bytes that it may hold, or None if there is no limit."""
        return self._account.capacity

    @property
    def bytes_in_use(self) -> int:
        """Return the stored bytes of shards, from when they are asked for until their last copy is
        done.
        """
        return self._settled().in_use

    @property
    def peak_bytes_in_use(self) -> int:
        """Return the highest that `bytes_in_use` has been."""
        return self._settled().peak

    def _settled(self) -> Account:
        ledger = self._device.client._scheduler.ledger
        with ledger.lock:
            ledger.settle()
            return copy.copy(self._account)

    def __repr__(self) -> str:
        limit = "" if self.capacity is None else f" of {self.capacity:,}"
        return f"<{self.kind} memory of {self._device}: {self.bytes_in_use:,}{limit} bytes in use>"


def canonical_kind(kind: object) -> str:
    if kind is None:
        return MEMORY_KINDS[0]
    if not isinstance(kind, str) or kind not in MEMORY_KINDS:
        raise InvalidValueError(
            f"no memory is of kind {brief(kind)}; the kinds are {', '.join(MEMORY_KINDS)}"
        )
    return str(kind)


def checked_capacities(capacity: int | Mapping[str, int] | None) -> dict[str, int]:
    if capacity is None:
        return {}
    by_kind = capacity if isinstance(capacity, Mapping) else {MEMORY_KINDS[0]: capacity}
    return {canonical_kind(kind): integer(size, "a capacity", 0) for kind, size in by_kind.items()}


def checked_devices(devices: Iterable[Device]) -> tuple[Device, ...]:
    """Check that there are one or more distinct devices, all of one client."""
    if not isinstance(devices, Iterable):
        raise InvalidTypeError(f"expected a sequence of devices; got {brief(devices)}")
    listed = tuple(islice(devices, MAX_DEVICES + 1))
    if not listed:
        raise InvalidValueError("one device or more is needed; got none")
    seen: set[Device] = set()
    for device in listed:
        if not isinstance(device, Device):
            raise InvalidTypeError(f"expected one of an xl.Client's devices; got {brief(device)}")
        check_client(listed[0].client, device)
        if device in seen:
            raise InvalidValueError(f"a device may be named only once; {device} is named twice")
        seen.add(device)
    return listed


def check_client(client: Client, device: Device, advice: str = "") -> None:
    if device.client is not client:
        raise InvalidValueError(
            f"{device} belongs to another client; this one has devices "
            f"{numbers(own.id for own in client.devices)}{advice}"
        )
