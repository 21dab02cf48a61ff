"""Telling the user how far a command has come."""

import threading
from collections.abc import Callable
from typing import TypeAlias

from xlarray.shape.arguments import check_callable

Progress: TypeAlias = Callable[[int, int], object]


class Meter:
    """A meter calls `progress(done, total)` with bytes, from any thread but one at a time."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        if progress is not None:
            check_callable(progress, "progress")
        self._total, self._progress = total, progress
        self._done_bits = 0
        self._lock = threading.Lock()

    def advance(self, bits: int) -> None:
        if self._progress:
            with self._lock:
                self._done_bits += bits
                self._progress(self._done_bits // 8, self._total)
