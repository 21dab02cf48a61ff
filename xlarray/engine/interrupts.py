"""Ending the waits of other threads, since Ctrl-C reaches only the main one."""

import contextlib
import threading
from collections.abc import Iterator

_next = threading.Event()


def next_interrupt() -> threading.Event:
    """Give an event to wait on in place of sleeping."""
    return _next


@contextlib.contextmanager
def passing_on_interrupts() -> Iterator[None]:
    """Wake the waiting threads if the block is interrupted, or its clean-up would wait for them."""
    global _next
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            waiting, _next = _next, threading.Event()
            waiting.set()
        raise
