"""Thread pools: one for the library, and one for each client.

Kernels share their work on the driver, without Python; see `driving`. `for_each` is for work that
is Python by nature, such as opening files or calling a user's function.

Either way the caller takes part, and afterwards waits only for helpers that have really begun. So a
job is finished even if no helper ever comes, which is what makes nested use, a busy pool and
interpreter exit safe.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import math
import os
import queue
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from xlarray.engine import budgets
from xlarray.engine.cpus import cpu_count, is_loader_worker
from xlarray.errors import InvalidValueError
from xlarray.kernels.program import MOST_THREADS
from xlarray.shape.arguments import brief, integer

Item = TypeVar("Item")

_SETTING = "XLARRAY_NUM_THREADS"
# Asking the system takes as long as copying 100 KB, so its answers serve for this long.
_LIMITS_SECONDS = 1e-3

_requested: int | None = None
_was_requested_in_worker = False


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads for one operation, the caller's included.

    `None` restores the default: `XLARRAY_NUM_THREADS`, or else one for each CPU that the calling
    thread may use, within a container's quota. Kernels never take more threads than those CPUs. A
    worker of torch's DataLoader takes one thread, unless it calls this itself.

    >>> xl.set_num_threads(2)
    >>> xl.set_num_threads(None)
    """
    global _requested, _was_requested_in_worker
    _requested = None if count is None else integer(count, "the number of threads", 1)
    _was_requested_in_worker = count is not None and is_loader_worker()


def worthwhile(moved_bytes: int) -> int:
    return max(1, min(moved_bytes // budgets.BYTES_PER_THREAD, MOST_THREADS))


def available(wanted: int) -> int:
    """Return how many of the wanted threads to use. Work within `for_each` gets only a share."""
    return 1 if wanted <= 1 else min(wanted, _state.share or allowed())


def allowed() -> int:
    return _setting() or cpu_count()


def _setting() -> int | None:
    if is_loader_worker() and not _was_requested_in_worker:
        return 1
    if _requested:
        return _requested
    if not (text := os.environ.get(_SETTING, "").strip()):
        return None
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise InvalidValueError(f"{_SETTING} must be a positive integer; got {brief(text)}")
    return int(text)


def for_kernels(wanted: int) -> int:
    """Return how many of the wanted threads a kernel may use.

    Kernels spin as they wait for each other, so more threads than CPUs would only burn time.
    """
    state, now = _state, time.monotonic()
    asked_at, requested, setting, cpus = state.limits
    if now - asked_at > _LIMITS_SECONDS or requested != _requested:
        setting, cpus = _setting(), cpu_count()
        state.limits = now, _requested, setting, cpus
    return min(wanted, state.share or setting or wanted, cpus)


def find_helpers(count: int) -> tuple[Pool, int]:
    """Return this thread's pool, and how many of its threads can help a job of `count` threads."""
    pool = _state.lender or _state.home or _pool
    wanted = count if pool is _state.home else count - 1  # this thread may be one of the pool's
    return pool, min(pool.grow(wanted), count - 1)


def for_each(items: Iterable[Item], visit: Callable[[Item], object], count: int) -> bool:
    """Deal the items out in order, to up to `count` threads. No item may be `None`.

    Once a visit raises or returns true, no more begin. The result is whether one returned true.
    If more threads are allowed, the visits' kernels divide those among them.
    """
    waiting, lock, stopped = iter(items), threading.Lock(), False

    def take() -> Item | None:
        with lock:
            return None if stopped else next(waiting, None)

    def work() -> None:
        nonlocal stopped
        try:
            while (item := take()) is not None:
                if visit(item):
                    stopped = True
        except BaseException:
            stopped = True
            raise

    if count == 1:
        work()
        return stopped
    before = _state.share
    share = max((before or min(allowed(), cpu_count())) // count, 1)
    job = _PoolJob(work, share)
    try:
        _state.share = share
        pool, helpers = find_helpers(count * share)
        for _ in range(min(helpers, count - 1)):
            pool.put(job.help)
        work()
    finally:
        _state.share = before
        job.close()
    if job.errors:
        raise job.errors.pop()
    return stopped


@contextlib.contextmanager
def helped_by(pool: Pool) -> Iterator[None]:
    """Take this thread's helpers from the given pool, so that closing it leaves none behind."""
    before = _state.lender
    try:
        _state.lender = pool
        yield
    finally:
        _state.lender = before


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Mark a wait. A pool's thread gets a stand-in, since what it waits for may be queued."""
    pool = _state.home
    is_replaced = pool is not None and pool.start_stand_in()
    try:
        yield
    finally:
        if pool and is_replaced:
            pool.put(None)


class _State(threading.local):
    share = 0  # how many threads this one may use within `for_each`, and 0 outside it
    home: Pool | None = None  # the pool that this thread belongs to
    lender: Pool | None = None
    # `for_kernels` caches when it last asked, `_requested` then, the setting and the CPU count.
    limits: tuple[float, int | None, int | None, int] = -math.inf, None, None, 1


class _PoolJob:
    def __init__(self, work: Callable[[], None], share: int) -> None:
        self.errors: list[BaseException] = []
        self._share = share
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self._helpers = 0
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def help(self) -> None:
        with self._lock:
            if (work := self._work) is None:
                return
            self._helpers += 1
        _state.share = self._share
        try:
            work()
        except BaseException as error:
            self.errors.append(error)
        _state.share = 0
        # Let go of the job's buffers first: the caller may want to reuse them at once.
        del work
        self._finished.put(None)

    def close(self) -> None:
        with self._lock:
            self._work = None
        for _ in range(self._helpers):
            self._finished.get()


class Pool:
    """A pool's threads start when first needed, and take tasks in order. No task may raise.

    If the pool has an owner, the threads end when the owner is garbage-collected.
    """

    def __init__(self, owner: object = None) -> None:
        # Besides tasks it carries None, which ends one thread, and the notice, which ends all.
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._notice = weakref.ref(owner or self, self._tasks.put)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self.size = 0
        self.per_thread = threading.local()  # what each caller keeps for work with this pool

    @property
    def is_current(self) -> bool:
        return _state.home is self

    def grow(self, size: int) -> int:
        """Grow to this many threads if possible, and return how many there are."""
        if self.size < size and not (self._is_closed or sys.is_finalizing()):
            _uninterrupted(functools.partial(self._grow, size))
        return 0 if self._is_closed else self.size

    def start_stand_in(self) -> bool:
        with self._lock:
            return self._start_thread()

    def put(self, task: Callable[[], None] | None) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        """Wait for the threads, which end once they have done what is queued."""
        with self._lock:
            self._is_closed = True
        self._tasks.put(self._notice)
        for thread in self._threads:
            thread.join()

    def _grow(self, size: int) -> None:
        with self._lock:
            while self.size < size and self._start_thread():
                self.size += 1

    def _start_thread(self) -> bool:
        if self._is_closed:
            return False
        thread = threading.Thread(target=self._serve, name="xlarray", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting, or may have no more threads
            return False
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return True

    def _serve(self) -> None:
        _state.home = self
        while task := self._tasks.get():
            if task is self._notice:
                return self._tasks.put(task)  # for the next thread
            task()
            del task  # or it would keep its buffers until the next one comes


def _uninterrupted(work: Callable[[], None]) -> None:
    """Run `work` on a bare thread, out of reach of Ctrl-C, which would break `Thread.start`."""
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run() -> None:
        try:
            work()
        finally:
            finished.put(None)

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # then the work could start no thread either
        return
    finished.get()


def _replace_pool() -> None:
    global _pool
    _pool = Pool()


_state = _State()
_pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_pool)
