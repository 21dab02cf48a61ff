"""When a client's work runs.

A *job* is some *steps*, each a task for one device, with the parts that it reads and the shards
that it makes. A job is queued once its inputs are ready, so no thread ever waits for another job.
Only then are its steps planned. A failure travels through the queue too, one job at a time, so a
long chain never deepens the stack.

What may wait for anything, such as a user's callback, has threads of its own. So it never holds up
a copy.

Only the caller's thread can be interrupted, so it does little. It either hands a job over, or runs
steps whose results nobody else can see yet, and has nothing to undo.
"""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from xlarray.engine import threads
from xlarray.errors import DeviceError, InvalidValueError
from xlarray.runtime.execution.backend import Backend, ShardPart, Task
from xlarray.runtime.execution.futures import READY, Callback, Promise
from xlarray.runtime.execution.shards import Claim, Ledger, Shard

_ROUND = 4  # steps for each device, in `run_in_rounds`
_WAITING_THREADS = 32  # they need no core while they wait


class JobStep(NamedTuple):
    device: int | None
    task: Task
    parts: Sequence[ShardPart] = ()
    makes: Sequence[Shard] = ()  # for more than one, the task gives a list
    keeps: bool = False  # whether the result stays on the device, though it is no shard


class Work(NamedTuple):
    plan: Callable[[], Sequence[JobStep]]
    reads: Sequence[Shard] = ()
    makes: Sequence[Shard] = ()
    may_wait: bool = False

    @classmethod
    def of(cls, steps: Sequence[JobStep]) -> Work:
        sources = (part.source for step in steps for part in step.parts)
        reads = {source for source in sources if isinstance(source, Shard)}
        makes = [shard for step in steps for shard in step.makes]
        return cls(lambda: steps, list(reads), makes, any(step.task.may_wait for step in steps))


class _Crew:
    """A crew is a pool that grows to a thread for each of its tasks, up to a limit."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.pool, self.most_threads = threads.Pool(scheduler), 1
        self._tasks: set[object] = set()  # those that are queued or running

    def submit(self, task: Callable[[], None]) -> None:
        def run() -> None:
            task()
            self._tasks.remove(token)

        self._tasks.add(token := object())
        if self.pool.grow(min(len(self._tasks), self.most_threads)):
            self.pool.put(run)
        else:
            run()

    def queue(self, task: Callable[[], None]) -> Iterable[Callback]:
        """Submit a task, as a promise's follower."""
        self.submit(task)
        return ()


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.ledger = backend, Ledger()
        self.working, self.waiting = _Crew(self), _Crew(self)
        self._lock = threading.Lock()
        self.jobs: set[_ScheduledJob] = set()
        self._users: list[Promise[Any]] = []  # work elsewhere, which will start jobs here
        self._is_closed = False
        _schedulers.add(weakref.ref(self, _schedulers.discard))

    def start(self, work: Work, after: Promise[None] = READY) -> Promise[list[Any]]:
        """Return at once, with a promise of the steps' results. The steps fail if `after` does."""
        self.working.most_threads = threads.allowed()  # here, where a bad setting can be refused
        self.waiting.most_threads = max(self.working.most_threads, _WAITING_THREADS)
        job = _ScheduledJob(self, work)
        try:
            with self._lock:
                self.check_open()
                self.jobs.add(job)
            job.claim.open()
            after.follow(partial(job.crew.queue, lambda: job.begin(after.exception())))
        except BaseException as error:
            job.begin(error)  # this does nothing if the pool has begun the job
            raise
        return job.done

    def run(self, work: Work) -> list[Any]:
        """Do work whose inputs are ready and held. In shared memory it needs no idle thread."""
        if not self.backend.shares_memory:
            return self.start(work).result()
        with threads.helped_by(self.working.pool):
            results = [_deliver(step, self.perform(step)) for step in work.plan()]
        _settle(work.makes, None)
        return results

    def run_in_rounds(self, steps: Sequence[JobStep]) -> list[Any]:
        """Run a few steps for each device at a time, to bound memory. Results are in any order."""
        queues: dict[int | None, list[JobStep]] = {}
        for step in steps:
            queues.setdefault(step.device, []).append(step)
        results: list[Any] = []
        for first in range(0, max(map(len, queues.values()), default=0), _ROUND):
            taken = [step for queue in queues.values() for step in queue[first : first + _ROUND]]
            results += self.run(Work.of(taken))
        return results

    def perform(self, step: JobStep) -> Any:
        return self.backend.run(step.device, step.task, step.parts, step.keeps or bool(step.makes))

    def stay_open_for(self, work: Promise[Any]) -> None:
        with self._lock:
            self._users = [*(one for one in self._users if not one.done()), work]

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidValueError("the client is closed")

    def close(self) -> None:
        if self.working.pool.is_current or self.waiting.pool.is_current:
            raise InvalidValueError("a client cannot be closed from one of its own callbacks")
        for work in self._users:
            work.wait()
        with self._lock:
            self._is_closed = True
        for job in self.jobs.copy():
            job.done.exception()
        self.backend.close()
        self.working.pool.close()  # first, since its threads hand callbacks to the others
        self.waiting.pool.close()

    def _restart(self) -> None:
        """Fail the pending jobs in a forked child, where the threads that ran them are gone."""
        self.ledger.lock, self._lock = threading.RLock(), threading.Lock()
        self.working, self.waiting = _Crew(self), _Crew(self)
        self._users, jobs = [], list(self.jobs)
        for job in jobs:
            job.forget_threads()
        for job in jobs:
            job.end(DeviceError("the process was forked while this array was being made"))


class _ScheduledJob:
    def __init__(self, scheduler: Scheduler, work: Work) -> None:
        self.claim = Claim(scheduler.ledger, [*work.reads, *work.makes], owns=False)
        self.done: Promise[list[Any]] = Promise()
        self._scheduler, self._work = scheduler, work
        self._ticket = [None]  # whoever pops it begins the job; a pop is one atomic step
        self._lock = threading.Lock()
        self._remaining = 0
        self._results: list[Any] = []
        self._errors: dict[int, BaseException] = {}
        self._callbacks = _Lanes(scheduler.waiting, scheduler.working.most_threads)

    @property
    def crew(self) -> _Crew:
        return self._scheduler.waiting if self._work.may_wait else self._scheduler.working

    def begin(self, error: BaseException | None) -> None:
        try:
            self._ticket.pop()
        except IndexError:
            return
        try:
            steps = self._work.plan() if error is None else ()
        except BaseException as failure:
            steps, error = (), failure
        if not steps:
            return self.end(error)
        self._remaining, self._results = len(steps), [None] * len(steps)
        perform = self._scheduler.perform
        attempts = [
            partial(self._attempt, at, s, partial(perform, s)) for at, s in enumerate(steps)
        ]
        _Lanes(self.crew, self._scheduler.working.most_threads).add(attempts, takes_part=True)

    def end(self, error: BaseException | None, last: Sequence[Shard] | None = None) -> None:
        """Finish the job. If some shards are settled already, `last` lists the others."""
        self.claim.end()
        callbacks = _settle(self._work.makes if last is None else last, error)
        results, self._results = self._results, []
        first_error = self._errors[min(self._errors)] if self._errors else error
        callbacks += self.done.settle(results, first_error)
        self._callbacks.add(callbacks)
        self._scheduler.jobs.discard(self)

    def forget_threads(self) -> None:
        self._ticket.clear()
        self._callbacks = _Lanes(self._scheduler.waiting, self._scheduler.working.most_threads)

    def _attempt(self, position: int, step: JobStep, work: Callable[[], Any]) -> None:
        error = None
        try:
            result = work()
            if isinstance(result, Promise):
                rest = partial(self._attempt, position, step, partial(_resume, result))
                return result.follow(partial(self._scheduler.working.queue, rest))
            # Only the shards hold the data, so it is free as soon as their owners let go.
            self._results[position] = result = _deliver(step, result)
        except BaseException as failure:
            self._errors[position] = error = failure
        with self._lock:
            self._remaining -= 1
            callbacks = _settle(step.makes, error) if self._remaining else None
        if callbacks is None:
            self.end(error, step.makes)
        else:
            self._callbacks.add(callbacks)


class _Lanes:
    """Lanes queue calls, which begin in order, on at most `count` of a crew's threads."""

    def __init__(self, crew: _Crew, count: int) -> None:
        self._submit, self._free = crew.submit, count
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._lock = threading.Lock()

    def add(self, calls: Sequence[Callable[[], None]], takes_part: bool = False) -> None:
        with self._lock:
            self._calls += calls
            count = min(self._free, len(calls))
            self._free -= count
        for _ in range(count - 1 if takes_part else count):
            self._submit(self._drain)
        if takes_part:
            self._drain()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._free += 1
                    return
                call = self._calls.popleft()
            call()


def _resume(rest: Promise[Callable[[], Any]]) -> Any:
    return rest.result()()


def _deliver(step: JobStep, result: Any) -> Any:
    """Store a result in the step's shards, or return it if the step makes none."""
    if not step.makes:
        return result
    outputs = result if isinstance(result, list) else [result]
    for shard, data in zip(step.makes, outputs, strict=True):
        shard.data = data
    return None


def _settle(shards: Sequence[Shard], error: BaseException | None) -> list[Callback]:
    promises = dict.fromkeys(shard.ready for shard in shards)
    return [callback for promise in promises for callback in promise.settle(None, error)]


def _restart_all() -> None:
    for reference in _schedulers.copy():
        if scheduler := reference():
            scheduler._restart()


# Not a WeakSet, which would run Python code when a member dies, and swallow an interrupt there.
_schedulers: set[weakref.ref[Scheduler]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
