"""When a client's work runs.

A *step* is a task for one device, with the shards that it reads and the one that it makes. It is
queued by a callback once its inputs are ready, so no thread ever waits for another step. A failure
travels through the queue too, one step at a time, so a long chain never deepens the stack.

Where devices share memory, the steps that copy an array's shards are *joined* into one job.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, cast

from xlarray.engine import threads
from xlarray.engine.buffers import Buffer, allocate
from xlarray.errors import DeviceError, InvalidValueError
from xlarray.runtime.backend import Backend, Part, Task, in_place
from xlarray.runtime.devices import Device
from xlarray.runtime.futures import READY, Promise
from xlarray.runtime.shards import Ledger, Shard
from xlarray.runtime.tasks import Assemble, assemble_together

_ROUND = 4


class Step(NamedTuple):
    device: Device | None
    task: Task
    parts: Sequence[Part] = ()
    makes: Shard | None = None
    keeps: bool = False  # the result on the device, though it is no shard

    @property
    def shards(self) -> list[Shard]:
        holders = [*(part.source for part in self.parts), self.makes]
        return [holder for holder in holders if isinstance(holder, Shard)]


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.ledger = Ledger()
        self._pool = threads.Pool()
        self._pending: dict[Promise[Any], Step] = {}
        self._is_closed = False
        _schedulers.add(self)

    def start(self, steps: Sequence[Step], after: Future[None] = READY) -> list[Promise[Any]]:
        """Return at once, with a future for each step. The steps fail if `after` does."""
        with self.ledger.lock:
            self.check_open()
            outcomes = self._register(steps)

        def queue(_: object) -> None:
            error = after.exception()
            if error is None and self._are_joined(self._pending[outcome] for outcome in outcomes):
                self.submit(partial(self._join, outcomes.copy()))
            else:
                for outcome in outcomes:
                    self.submit(partial(self._begin, outcome, error))
            outcomes.clear()  # `after` keeps this function

        started = outcomes.copy()
        after.add_done_callback(queue)
        return started

    def run(self, steps: Sequence[Step]) -> list[Any]:
        """Do steps whose inputs are ready, from this thread, however busy the pool is."""
        outcomes = self._register(steps)
        error: BaseException | None = None
        with threads.helped_by(self._pool):
            if self._are_joined(steps):
                self._join(outcomes)
            else:
                for outcome in outcomes:
                    self._begin(outcome, error)
                    error = error or (outcome.exception() if outcome.done() else None)
        for outcome in outcomes:
            outcome.exception()
        return [outcome.result() for outcome in outcomes]

    def run_in_rounds(self, steps: Sequence[Step]) -> list[Any]:
        """Like `run`, with results in any order, but few steps of a device have inputs at once."""
        queues: dict[Device | None, list[Step]] = {}
        for step in steps:
            queues.setdefault(step.device, []).append(step)
        results: list[Any] = []
        for first in range(0, max(map(len, queues.values()), default=0), _ROUND):
            results += self.run(
                [s for queue in queues.values() for s in queue[first : first + _ROUND]]
            )
        return results

    def submit(self, work: Callable[[], None]) -> None:
        if self._pool.grow(max(1, min(len(self._pending), threads.allowed()))):
            self._pool.put(work)
        else:
            work()

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidValueError("the client is closed")

    def close(self) -> None:
        if self._pool.is_current:
            raise InvalidValueError("a client cannot be closed from one of its own callbacks")
        with self.ledger.lock:
            self._is_closed = True
            outcomes = list(self._pending)
        for outcome in outcomes:
            outcome.exception()
        self.backend.close()
        self._pool.dismiss()
        self._pool.join()

    def __del__(self) -> None:
        self._pool.dismiss()

    def _register(self, steps: Sequence[Step]) -> list[Promise[Any]]:
        outcomes = [step.makes.ready if step.makes else Promise() for step in steps]
        with self.ledger.lock:
            self._pending.update(zip(outcomes, steps, strict=True))
            self.ledger.use(shard for step in steps for shard in step.shards)
        return outcomes

    def _are_joined(self, steps: Iterable[Step]) -> bool:
        kinds = {type(step.task) if step.makes else None for step in steps}
        return self.backend.shares_memory and kinds == {Assemble}

    def _join(self, outcomes: list[Promise[Any]]) -> None:
        steps = [self._pending[outcome] for outcome in outcomes]
        # Only the queue holds the results, so their memory is free as soon as its owners let go.
        results: collections.deque[Any]
        try:
            results = collections.deque(zip(outcomes, _assemble(steps), strict=True))
        except BaseException as error:
            return self._finish_all(collections.deque((each, None) for each in outcomes), error)
        self._finish_all(results, None)

    def _finish_all(self, results: collections.deque[Any], error: BaseException | None) -> None:
        """Another thread stands by, since a callback of one step may wait for a later step."""
        if len(results) > 1 and self._pool.is_current:
            self._pool.put(partial(self._finish_all, results, error))
        while True:
            try:
                outcome, result = results.popleft()
            except IndexError:
                return
            self._finish(outcome, result, error)
            del result

    def _begin(self, outcome: Promise[Any], error: BaseException | None) -> None:
        if error is not None:
            return self._finish(outcome, None, error)
        device, task, parts, makes, keeps = self._pending[outcome]
        self._attempt(outcome, lambda: self.backend.run(device, task, parts, keeps or bool(makes)))

    def _attempt(self, outcome: Promise[Any], work: Callable[[], Any]) -> None:
        try:
            result = work()
        except BaseException as error:
            return self._finish(outcome, None, error)
        if not isinstance(result, Future):
            return self._finish(outcome, result, None)
        result.add_done_callback(
            lambda rest: self.submit(partial(self._attempt, outcome, lambda: rest.result()()))
        )

    def _finish(self, outcome: Promise[Any], result: Any, error: BaseException | None) -> None:
        step = self._pending[outcome]
        if step.makes and error is None:
            step.makes.data, result = result, None
        self.ledger.release(step.shards)
        # A future lets its callbacks' SystemExit through, and a pool's task may not raise.
        with contextlib.suppress(SystemExit):
            if error is None:
                outcome.set_result(result)
            else:
                outcome.set_exception(error)
        del self._pending[outcome]

    def _restart(self) -> None:
        """In a forked child, the threads that would have finished the pending work are gone."""
        self.ledger.lock = threading.Condition(threading.RLock())
        self._pool = threads.Pool()
        error = DeviceError("the process was forked while this array was being made")
        for outcome in [outcome for outcome in self._pending if not outcome.done()]:
            self.submit(partial(self._finish, outcome, None, error))


def _assemble(steps: Sequence[Step]) -> list[Buffer]:
    work = [(cast(Assemble, step.task), list(map(in_place, step.parts))) for step in steps]
    return assemble_together(work, allocate)


def _restart_all() -> None:
    for scheduler in list(_schedulers):
        scheduler._restart()


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
