"""Futures for work that has been promised, and so cannot be cancelled.

A promise has two kinds of listener. *Followers* are the runtime's own, never wait, and run as it is
settled. Users' callbacks may wait for anything, so they run afterwards.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, NoReturn, TypeAlias, TypeVar

from xlarray.engine import threads
from xlarray.errors import DeviceError, InvalidTypeError

T = TypeVar("T")
Callback: TypeAlias = Callable[[], None]
# A follower may settle other promises, and returns the users' callbacks that are then due.
Follower: TypeAlias = Callable[[], Iterable[Callback]]


class Promise(Future[T]):
    """A promise is a future with its own outcome and lock. It updates its base class only for
    `futures.wait`.

    The base's Condition stays taken if an interrupt comes just as it is entered. So none of the
    methods that a caller may use enters it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._is_done = False
        self._value: T
        self._failure: Exception | None = None
        self._followers: list[Follower] = []
        self._callbacks: list[Callable[[Future[T]], object]] = []
        self.set_running_or_notify_cancel()

    def done(self) -> bool:
        return self._is_done

    def running(self) -> bool:
        return not self._is_done

    def cancelled(self) -> bool:
        return False

    def cancel(self) -> bool:
        return False

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is None:
            return self._value
        try:
            raise error
        finally:
            del self, error  # or its traceback would hold it in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        if not self._is_done:
            raise TimeoutError
        return self._failure

    def wait(self, timeout: float | None = None) -> None:
        if not self.done():
            signal: queue.SimpleQueue[None] = queue.SimpleQueue()

            def follower() -> list[Callback]:
                signal.put(None)
                return []

            self.follow(follower)
            with threads.blocking(), contextlib.suppress(queue.Empty):
                signal.get(timeout=None if timeout is None else max(timeout, 0))
            with self._lock:
                if not self.done():
                    self._followers.remove(follower)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with self._lock:
            if not self.done():
                return self._callbacks.append(fn)
        self._call(fn)

    def follow(self, follower: Follower) -> None:
        with self._lock:
            if not self.done():
                return self._followers.append(follower)
        follower()

    def settle(self, value: Any, error: BaseException | None) -> list[Callback]:
        """Set the outcome, unless there is one. Give the users' callbacks that are now due."""
        with self._lock:
            if self.done():
                return []
            failure = None if error is None else _as_failure(error)
            with contextlib.suppress(InvalidStateError):  # if an interrupt came after this
                if failure is None:
                    self.set_result(value)
                else:
                    self.set_exception(failure)
            self._value, self._failure, self._is_done = value, failure, True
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
                self._call(callback)

    def _call(self, callback: Callable[[Future[T]], object]) -> None:
        try:
            callback(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("a future's callback failed")

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a future cannot be pickled or copied; use its result()")


def _as_failure(error: BaseException) -> Exception:
    """Wrap a control-flow exception, which would end or cancel a waiter, or never wake it."""
    steering = StopIteration, StopAsyncIteration, CancelledError
    if isinstance(error, Exception) and not isinstance(error, steering):
        return error
    failure = DeviceError(f"a callback raised {error!r}, so its values are missing")
    failure.__cause__ = error
    return failure


READY: Promise[None] = Promise()
READY.settle(None, None)


def when_all(promises: Iterable[Promise[Any]], value: Any = None) -> Promise[Any]:
    """Join promises into one that settles last, with `value` or with the first of their errors.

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
