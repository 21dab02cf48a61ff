"""How the ranks of a torch program agree on one save.

They leave short messages in the store of their process group. That needs no collective, so a save
in the background never gets between those of the training. The group's first rank *leads*: in each
round it collects what all ranks say, and answers. Each rank counts up a *heartbeat* meanwhile, so
one that is only slow can be told from one that is gone.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xlarray.errors import DeviceError, Error, InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief

_BEATS = 8  # within the timeout
_FIRST_NAP, _LONGEST_NAP = 0.5e-3, 50e-3  # seconds


class Meeting:
    """A meeting joins the ranks for one save. Making it waits for all, as a collective would.

    Otherwise a rank that had skipped a save could join the others' with the values of a later step.
    """

    def __init__(self, path: Path, group: Any, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= threading.TIMEOUT_MAX:
            raise InvalidValueError(f"timeout must be a positive number; got {brief(timeout)}")
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not distributed.is_initialized():
            raise InvalidValueError("ranks save together, but torch has no process group")
        group = distributed.group.WORLD if group is None else group
        if not isinstance(group, distributed.ProcessGroup):
            raise InvalidTypeError(
                f"group must be a process group of this rank; got {brief(group)}"
            )
        self.rank, self.ways = int(group.rank()), int(group.size())
        self._path, self._store, self._timeout = path, group.get_group_store(), timeout
        self._rounds, self._has_ended = 0, threading.Event()
        topic = f"xlarray/{os.path.realpath(path)!a}"
        with self._reaching_the_store():
            number = int(self._store.compare_set(f"{topic}/next", "", "0"))
        self._prefix = f"{topic}/{number}/"
        # Once all have come, or one has given up, the next call belongs to another meeting.
        self._close_door = functools.partial(
            self._store.compare_set, f"{topic}/next", str(number), str(number + 1)
        )
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=self._beat, name="xlarray heartbeat", daemon=True).start()
        with self.telling_of_failure():
            self.agree(None, self._admit)

    def _admit(self, arrivals: Iterator[None]) -> None:
        list(arrivals)
        with self._reaching_the_store():
            self._close_door()

    @contextlib.contextmanager
    def telling_of_failure(self) -> Iterator[None]:
        """Tell the other ranks if the block fails, so that they need not wait for this one."""
        try:
            yield
        except BaseException as error:
            reason = f"rank {self.rank}: {error if isinstance(error, Error) else repr(error)}"
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(self._prefix + "failure", "", json.dumps(reason))
                self._close_door()
            self._has_ended.set()
            raise

    def agree(self, message: Any, answer: Callable[[Iterator[Any]], Any]) -> Any:
        """Post a message, and return the leader's answer to those of all ranks. Both are JSON."""
        self._rounds += 1
        self._post(f"{self._rounds}/{self.rank}", message)
        if self.rank == 0:
            messages = (self._read(f"{self._rounds}/{rank}", rank) for rank in range(self.ways))
            self._post(f"{self._rounds}/answer", answer(messages))
        return self._read(f"{self._rounds}/answer", 0)

    def end(self) -> None:
        """Leave. The leader goes last and deletes the keys, as its process often has the store."""
        with contextlib.suppress(Error, RuntimeError):
            self._post(f"left/{self.rank}", None)
            if self.rank == 0:
                ranks, rounds = range(self.ways), range(1, self._rounds + 1)
                for rank in ranks:
                    self._read(f"left/{rank}", rank)
                for topic in "left", "heartbeat", *rounds:
                    for sender in "answer", *ranks:
                        self._store.delete_key(f"{self._prefix}{topic}/{sender}")
        self._has_ended.set()

    def _post(self, key: str, message: Any) -> None:
        with self._reaching_the_store():
            self._store.set(self._prefix + key, json.dumps(message))

    def _read(self, key: str, sender: int) -> Any:
        """Poll for a message, since a blocking wait would hold up the store's other users."""
        store, prefix, nap = self._store, self._prefix, _FIRST_NAP
        beats, heard_at = 0, time.monotonic()
        while True:
            with self._reaching_the_store():
                if store.check([prefix + key]):
                    return json.loads(store.get(prefix + key))
                failure = store.check([prefix + "failure"]) and store.get(prefix + "failure")
                count = store.add(f"{prefix}heartbeat/{sender}", 0)
            if failure:
                raise self._not_saved(f"because of {json.loads(failure)}")
            if count != beats:
                beats, heard_at = count, time.monotonic()
            elif time.monotonic() - heard_at > self._timeout:
                raise self._not_saved(self._silence(sender, has_begun=beats > 0))
            time.sleep(nap)
            nap = min(1.5 * nap, _LONGEST_NAP)

    def _silence(self, rank: int, has_begun: bool) -> str:
        if has_begun:
            return f"since rank {rank} has been silent for {self._timeout:g} seconds"
        return (
            f"since rank {rank} did not join within {self._timeout:g} seconds. Every rank must "
            f"save to the same path; if only some do, give their process group as group="
        )

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # whoever next asks the store is told too
            while not self._has_ended.is_set():
                self._store.add(f"{self._prefix}heartbeat/{self.rank}", 1)
                self._has_ended.wait(self._timeout / _BEATS)

    @contextlib.contextmanager
    def _reaching_the_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise self._not_saved(f"since the ranks have lost their store: {reason}") from None

    def _not_saved(self, reason: str) -> DeviceError:
        return DeviceError(f"{self._path} was not saved, {reason}")
