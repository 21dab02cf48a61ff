"""Wake other threads from their waits on Ctrl-C, which reaches only the main thread."""

import contextlib
import threading
from collections.abc import Iterator

_next = threading.Event()


def next_interrupt() -> threading.Event:
    """Return an event that the next interrupt sets. Wait on it instead of sleeping."""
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
