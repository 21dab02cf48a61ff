"""Futures for work that has been promised, and so cannot be cancelled.

A promise has two kinds of listener. *Followers* are the runtime's own, never wait, and run as it is
settled. Users' callbacks may wait for anything, so they run afterwards.
"""

from __future__ import annotations

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from typing import Any, NoReturn, TypeAlias, TypeVar

from xlarray.engine import threads
from xlarray.errors import DeviceError, InvalidTypeError

T = TypeVar("T")
Callback: TypeAlias = Callable[[], None]
# It gives the users' callbacks of whatever it has settled in turn.
Follower: TypeAlias = Callable[[], Iterable[Callback]]


class _Guard(_thread.RLock):  # type: ignore[misc]
    """In place of a future's Condition, whose lock stays taken if an interrupt comes as it enters.

    Nobody waits on this one. See `Promise.wait`.
    """

    def wait(self, timeout: float | None) -> None:
        pass

    def notify_all(self) -> None:
        pass


class Promise(Future[T]):
    def __init__(self) -> None:
        super().__init__()
        self._condition = _Guard()  # type: ignore[assignment]
        self._followers: list[Follower] = []
        self._callbacks: list[Callback] = []
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> T:
        # A future would test the exception's truth, and one with a length may be false.
        if (error := self.exception(timeout)) is None:
            return super().result()
        try:
            raise error
        finally:
            del self, error  # or its traceback would hold it in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        return super().exception()

    def wait(self, timeout: float | None = None) -> None:
        if not self.done():
            signal: queue.SimpleQueue[None] = queue.SimpleQueue()

            def follower() -> list[Callback]:
                signal.put(None)
                return []

            self.follow(follower)
            with threads.blocking(), contextlib.suppress(queue.Empty):
                signal.get(timeout=None if timeout is None else max(timeout, 0))
            with self._condition:
                if not self.done():
                    self._followers.remove(follower)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        call_now = super().add_done_callback
        with self._condition:
            if not self.done():
                return self._callbacks.append(lambda: call_now(fn))
        call_now(fn)

    def follow(self, follower: Follower) -> None:
        with self._condition:
            if not self.done():
                return self._followers.append(follower)
        follower()

    def settle(self, value: Any, error: BaseException | None) -> list[Callback]:
        """Only the first time counts. Gives the users' callbacks that are now due."""
        with self._condition:
            if self.done():
                return []
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(_as_failure(error))
        followers, self._followers = self._followers, []
        due: list[Callback] = [self._call_back] if self._callbacks else []
        for follower in followers:
            due += follower()
        return due

    def _call_back(self) -> None:
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            # A future lets the likes of SystemExit through, and a pool's task may not raise.
            with contextlib.suppress(BaseException):
                callback()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a future cannot be pickled or copied; use its result()")


def _as_failure(error: BaseException) -> Exception:
    """An exception that steers control would end or cancel whatever waits, or never wake it."""
    steering = StopIteration, StopAsyncIteration, CancelledError
    if isinstance(error, Exception) and not isinstance(error, steering):
        return error
    failure = DeviceError(f"a callback raised {error!r}, so its values are missing")
    failure.__cause__ = error
    return failure


READY: Promise[None] = Promise()
READY.settle(None, None)


def when_all(promises: Iterable[Promise[Any]], value: Any = None) -> Promise[Any]:
    """Done when all are, with `value` or else with the first one's error.

    It never fails early, so whoever sees it fail knows that nothing is still being written.
    """
    joined: Promise[Any] = Promise()
    awaited, lock = list(dict.fromkeys(promises)), threading.Lock()
    remaining = len(awaited) + 1

    def count() -> list[Callback]:
        nonlocal remaining
        with lock:
            remaining -= 1
            if remaining:
                return []
        errors = (error for promise in awaited if (error := promise.exception()) is not None)
        return joined.settle(value, next(errors, None))

    for promise in awaited:
        promise.follow(count)
    count()
    return joined
