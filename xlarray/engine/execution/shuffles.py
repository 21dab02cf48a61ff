"""The table by which `kernels.copying.shuffling` permutes a row."""

from __future__ import annotations

from collections.abc import Sequence

from xlarray.engine.planning.loops import Loop
from xlarray.kernels.copying.shuffling import Shuffles
from xlarray.kernels.primitives.records import WORD, WordTable
from xlarray.kernels.program import WINDOW

_NO_BYTE = 0x80  # a pick that gives zero


def shuffles_for(columns: Sequence[Loop], group: Loop, width: int, element_size: int) -> Shuffles:
    """Build the table for one group of rows, which must span at least a window of the source."""
    origins = list(range(width))  # the source offset of each byte of the target
    for length, stride, _ in (*columns, group):
        origins = [step * stride * element_size + at for step in range(length) for at in origins]
    last_window, last_chunk = max(origins) + 1 - WINDOW, len(origins) - WINDOW
    starts = [*range(0, last_chunk, WINDOW), last_chunk]
    chunks = [origins[start : start + WINDOW] for start in starts]
    covers = [_cover(chunk, last_window) for chunk in chunks]
    # Every chunk gets the same number of windows, so that the kernel's branches are predictable.
    count, entries = max(map(len, covers)), bytearray()
    for start, chunk, cover in zip(starts, chunks, covers, strict=True):
        entries += _word(start)
        for window in cover + cover[-1:] * (count - len(cover)):
            entries += _word(window)
            entries += bytes(at - window if 0 <= at - window < WINDOW else _NO_BYTE for at in chunk)
    return Shuffles(
        rows_in_group=group.length,
        chunks=len(chunks),
        windows=count,
        entries=WordTable(bytes(entries)),
    )


def _cover(origins: list[int], last_window: int) -> list[int]:
    """Return the starts of the fewest windows that hold these bytes."""
    windows: list[int] = []
    for origin in sorted(origins):
        if not windows or origin >= windows[-1] + WINDOW:
            windows.append(min(origin, last_window))
    return windows


def _word(number: int) -> bytes:
    return number.to_bytes(WORD, "little", signed=True)
