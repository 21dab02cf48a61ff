"""Saves in the background. Each has a thread, which Python waits for as it exits."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xlarray.engine import budgets
from xlarray.errors import Error
from xlarray.runtime.execution.futures import Promise

_HEAD_START_SECONDS = 1e-3  # for the caller, who needs the GIL to return from starting a thread


class Pending(Promise[None]):
    """A pending save is a future that records whether anyone has asked for its outcome."""

    def __init__(self, path: Path, byte_size: int) -> None:
        super().__init__()
        self.path, self.byte_size = path, byte_size

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.pop(self, None)
        return error


_saves: list[Pending] = []  # in the order of the calls
_unseen: dict[Pending, str] = {}  # the failures that nobody has asked for
_starting = threading.RLock()  # a signal's handler may save in the middle of another call


def wait_for(path: Path) -> None:
    """Wait for the saves to this path that have begun."""
    for earlier in _saves_to(Path(os.path.realpath(path))):
        earlier.wait()


def start(path: Path, byte_size: int, take: Callable[[], Callable[[], None]]) -> Pending:
    """Call `take` once there is room for so many bytes, and then its result in the background."""
    with _starting:
        for earlier in _unfinished():
            if sum(one.byte_size for one in _unfinished()) > budgets.WAITING_BYTES:
                earlier.wait()
        pending, work = Pending(Path(os.path.realpath(path)), byte_size), [take()]
        run = functools.partial(_run, pending, _saves_to(pending.path), work)
        if threading.main_thread().is_alive():  # otherwise Python is past waiting for threads
            with contextlib.suppress(RuntimeError):  # the process may have no more threads
                threading.Thread(target=run, name="xlarray save", daemon=False).start()
                _saves[:] = *_unfinished(), pending
                return pending
    run()
    _fail_at_exit()
    return pending


def _unfinished() -> list[Pending]:
    return [one for one in _saves.copy() if not one.done()]


def _saves_to(path: Path) -> list[Pending]:
    return [one for one in _unfinished() if one.path == path]


def _run(pending: Pending, earlier: list[Pending], work: list[Callable[[], None]]) -> None:
    """Run a save. The work comes in a list, so that it is freed before the future is done."""
    error = None
    try:
        time.sleep(_HEAD_START_SECONDS)
        while earlier:
            earlier.pop().wait()
        work.pop()()
    except BaseException as failure:
        error, _unseen[pending] = failure, f"a save in the background failed: {failure}"
        details = "" if isinstance(failure, Error) else f"\n{traceback.format_exc()}"
        logging.getLogger("xlarray").error("%s%s", _unseen[pending], details)
        failure.__traceback__ = failure.__context__ = None  # whose frames would keep the copy
    for callback in pending.settle(None, error):
        callback()


class _FailedOutput:
    """This wrapper of standard output fails the last flush, which Python makes as it exits.

    That is the one way to change the exit status, to 120, that skips no other clean-up.
    """

    def __init__(self, output: Any) -> None:
        self._output = output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)

    def flush(self) -> None:
        self._output.flush()
        if sys.is_finalizing() and _unseen:
            raise OSError(next(iter(_unseen.values())))

    def __repr__(self) -> str:
        return "xlarray.save_async"


@atexit.register
def _fail_at_exit() -> None:
    if _unseen and sys.stdout:
        sys.stdout = _FailedOutput(sys.stdout)


def _forget() -> None:
    """Reset a forked child, which has none of the threads. Its parent finishes the saves."""
    global _starting
    _starting = threading.RLock()
    _saves.clear()
    _unseen.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
