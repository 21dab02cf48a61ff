"""Waiting for Dask without hanging.

Under Dask's default settings, a task that is pinned to a dead worker waits for ever. So while any
call is open, a thread asks the scheduler about the workers, and fails the calls that need one that
is gone, or has been silent or paused for too long. It is a thread, since the event loop may end.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import threading
import time
from collections.abc import Awaitable, Callable, Set
from concurrent.futures import Future
from typing import Any, NamedTuple

from xlarray.errors import DeviceError, Error
from xlarray.runtime.execution.futures import Promise
from xlarray.shape.arguments import numbers

_POLL_SECONDS = 0.25


class _TaskError(Exception):
    """This error carries a task's own exception past the handler for Dask's failures."""


class _PendingTask(NamedTuple):
    devices: Set[int]
    running: Future[None]


class Watch:
    def __init__(self, dask_client: Any, addresses: list[str], timeout: float) -> None:
        self._dask, self._addresses, self._timeout = dask_client, addresses, timeout
        self._lock = threading.Lock()
        self._open: dict[Promise[Any], _PendingTask] = {}
        self._thread: threading.Thread | None = None
        self._is_watching = False
        self._closing = threading.Event()

    def start(self, work: Callable[[], Awaitable[Any]], devices: Set[int]) -> Promise[Any]:
        """Run a coroutine that needs these devices on the Dask client's loop."""
        result: Promise[Any] = Promise()
        if self._dask.status != "running":
            raise self._no_scheduler(devices)
        with self._lock:
            running = self._on_loop(self._guarded(work, devices, result))
            self._open[result] = _PendingTask(devices, running)
            if not self._is_watching:
                self._is_watching = True
                self._thread = threading.Thread(target=self._watch, name="xlarray", daemon=True)
                self._thread.start()
        return result

    async def outcome(self, future: Any, fetches: bool) -> Any:
        """Wait for a Dask future. Return its value if `fetches`, and otherwise the future."""
        error = await future.exception(asynchronous=True)
        if error is not None and not type(error).__module__.startswith("distributed"):
            raise _TaskError(_opened(error))
        if future.status != "finished":
            raise error or RuntimeError(f"a task is {future.status}; an input may have been lost")
        return await self._dask.gather(future, asynchronous=True) if fetches else future

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()

    def _on_loop(self, coroutine: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._dask.loop.asyncio_loop)

    async def _guarded(
        self, work: Callable[[], Awaitable[Any]], devices: Set[int], result: Promise[Any]
    ) -> None:
        try:
            self._settle(result, await work())
        except _TaskError as error:
            self._settle(result, error=error.args[0])
        except Error as error:
            self._settle(result, error=error)
        except (Exception, asyncio.CancelledError) as error:
            if result not in self._open:
                raise
            # The watching thread can name the device at fault, so give it time to report first.
            failure = DeviceError(f"Dask failed on device {numbers(sorted(devices))}: {error!r}")
            await asyncio.sleep(4 * _POLL_SECONDS)
            self._settle(result, error=failure)

    def _settle(self, result: Promise[Any], value: Any = None, error: Any = None) -> None:
        with self._lock:
            if self._open.pop(result, None) is None:
                return
        result.settle(value, error)

    def _watch(self) -> None:
        heard: dict[int, tuple[float, float]] = {}
        while True:
            self._closing.wait(_POLL_SECONDS)
            with self._lock:
                calls = dict(self._open)
                if not calls:
                    self._is_watching = False
                    return
            troubles = self._survey(heard)
            for result, (devices, running) in calls.items():
                if troubles is None:
                    error = self._no_scheduler(devices)
                elif lost := sorted(troubles.keys() & devices):
                    address = self._addresses[lost[0]]
                    error = DeviceError(
                        f"device {lost[0]} ({address}) is lost: {troubles[lost[0]]}"
                    )
                else:
                    continue
                self._settle(result, error=error)
                with contextlib.suppress(RuntimeError):  # the loop has ended
                    running.cancel()
            calls.clear()

    def _survey(self, heard: dict[int, tuple[float, float]]) -> dict[int, str] | None:
        """Map each lost device to the reason, or return None if the scheduler does not answer.

        `heard` has each worker's last good heartbeat, by the scheduler's clock and then by ours.
        """
        if self._dask.status != "running":
            return None
        try:
            workers = self._on_loop(self._identity()).result(self._timeout)["workers"]
        except Exception:
            return None
        troubles, now = {}, time.monotonic()
        for device, address in enumerate(self._addresses):
            if (worker := workers.get(address)) is None:
                troubles[device] = "its worker has left the cluster"
                continue
            is_running = worker.get("status", "running") == "running"
            beat, since = heard.setdefault(device, (worker["last_seen"], now))
            if is_running and beat != worker["last_seen"]:
                heard[device] = worker["last_seen"], now
            elif now - since > self._timeout:
                state = "silent" if is_running else worker["status"]
                troubles[device] = f"its worker has been {state} for {self._timeout:g} seconds"
        return troubles

    async def _identity(self) -> Any:
        return await self._dask.scheduler.identity(n_workers=-1)

    def _no_scheduler(self, devices: Set[int]) -> DeviceError:
        return DeviceError(
            f"device {numbers(sorted(devices))} is lost: Dask's scheduler does not answer, "
            f"or its client is closed"
        )


def _opened(error: BaseException) -> Any:
    """Return the exception that a worker enclosed in `error`, or `error` if none unpickles."""
    try:
        return pickle.loads(vars(error).pop("enclosed"))
    except Exception:
        return error
