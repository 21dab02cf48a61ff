"""A file that is being written. Threads write boxes of its tensors at their own offsets."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.formats.files.base import Entry, FileLayout
from xlarray.checkpoint.progress import Meter
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.views import View
from xlarray.literal.stored import live_view
from xlarray.naming import naming_file
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import run_starts

_LONG_RUN_BYTES = 256 << 10
_SENT_BYTES = 16 << 20  # at a time. With more, a slow disk is left waiting in between.
_CACHED_BYTES = 128 << 20  # that are on their way to the disk
_MANY_RUNS = 16


def start_file(file: BinaryIO, layout: FileLayout) -> None:
    """Write the header, and give the file its full size. Other processes may then fill it too."""
    file.write(layout.header)
    file.truncate(layout.byte_size)
    file.flush()


class OutputFile:
    """Threads write boxes through this. Packed elements that share a byte must use one object."""

    def __init__(
        self, file: BinaryIO, label: object, meter: Meter | None = None, *, cached: bool = False
    ) -> None:
        """Unless `cached` is set, written pages leave the page cache once they are on disk."""
        self._descriptor, self._label = file.fileno(), label
        self._meter, self._cached = meter, cached
        self._shared: dict[int, tuple[int, int]] = {}  # by offset: a byte's value, and bits so far
        self._in_flight: collections.deque[tuple[int, int]] = collections.deque()
        self._bytes_in_flight = 0
        self._lock = threading.RLock()
        self.is_busy = False  # a hint that a thread is writing, and another would have to wait

    def write(self, entry: Entry, box: Box, block: Buffer) -> None:
        """Write a box of a tensor. The block holds its elements row-major and unpacked."""
        self.is_busy = True
        with naming_file(self._label):
            bits = self._write(entry, box, np.asarray(block))
        self.is_busy = False
        if self._meter:
            self._meter.advance(bits)

    def _write(self, entry: Entry, box: Box, block: NDArray[np.uint8]) -> int:
        """Write a box, and return the number of bits that were written."""
        stored = live_view(entry.shape, entry.shape.dimensions)
        bits = stored.stored_bits
        if box.is_stretch_of(stored.dimensions) and not stored.packed_bits:
            offset = entry.offset + stored.sliced(box).offset * bits // 8
            for start in range(0, len(block), _SENT_BYTES):
                self._write_run(offset + start, part := block[start : start + _SENT_BYTES])
                self._send_to_disk(offset + start, len(part))
            return 8 * len(block)
        starts = run_starts(box, stored.dimensions) * bits + 8 * entry.offset
        runs, length = block.reshape(len(starts), -1), box.size // len(starts) * bits
        if not stored.packed_bits:
            self._write_runs(starts // 8, runs)
        elif length % 8 == 0 and not (starts % 8).any():
            self._write_runs(starts // 8, _pack(block, stored, 0).reshape(len(starts), -1))
        else:
            for start, run in zip(starts.tolist(), runs, strict=True):
                self._write_bits(start, start + length, _pack(run, stored, start % 8))
        if len(starts) == 1:
            self._send_to_disk(int(starts[0]) // 8, length // 8)
        return length * len(starts)

    def _write_runs(self, offsets: NDArray[np.int64], runs: NDArray[np.uint8]) -> None:
        """Write many runs with a kernel. Python writes the rest, and so raises any error."""
        done = 0
        if len(offsets) >= _MANY_RUNS and hasattr(os, "pwrite"):
            from xlarray.engine.files import write_runs  # loads LLVM

            done = write_runs(self._descriptor, offsets, runs)
        for offset, run in zip(offsets[done:].tolist(), runs[done:], strict=True):
            self._write_run(offset, run)

    def _write_run(self, offset: int, run: NDArray[np.uint8]) -> None:
        write = getattr(os, "pwrite", self._seek_and_write)
        while (written := write(self._descriptor, run, offset)) < len(run):
            offset, run = offset + written, run[written:]

    def _seek_and_write(self, descriptor: int, run: NDArray[np.uint8], offset: int) -> int:
        """Stand in for `pwrite`, which Windows lacks."""
        with self._lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, run.data)

    def _write_bits(self, start: int, end: int, run: NDArray[np.uint8]) -> None:
        """Write a range of bits. A byte that runs share is written with all bits known so far."""
        with self._lock:
            for byte in {position // 8 for position in (start, end) if position % 8}:
                known, count = self._shared.pop(byte, (0, 0))
                run[byte - start // 8] |= known
                count += min(end, 8 * byte + 8) - max(start, 8 * byte)
                if count < 8:
                    self._shared[byte] = int(run[byte - start // 8]), count
            self._write_run(start // 8, run)

    def _send_to_disk(self, offset: int, size: int) -> None:
        """Let the disk work while we do, so that the final sync has little left to wait for.

        The advice starts to write dirty pages, and frees clean ones. So giving it again a little
        later recycles a few pages, where a large result would push its source out of the cache.
        """
        if size < _LONG_RUN_BYTES or not hasattr(os, "posix_fadvise"):
            return
        runs = [(offset, size)]
        if not self._cached:
            with self._lock:
                self._in_flight += runs
                self._bytes_in_flight += size
                while self._bytes_in_flight > _CACHED_BYTES:
                    runs.append(self._in_flight.popleft())
                    self._bytes_in_flight -= runs[-1][1]
        with contextlib.suppress(OSError):
            for run in runs:
                os.posix_fadvise(self._descriptor, *run, os.POSIX_FADV_DONTNEED)


def _pack(values: NDArray[np.uint8], stored: View, first_bit: int) -> NDArray[np.uint8]:
    """Pack values into bytes, starting at `first_bit` of the first. All other bits are zero."""
    bits, plain = stored.packed_bits, View(stored.format, values.shape, (1,))
    offset = next(offset for offset in range(8) if offset * bits % 8 == first_bit)
    packed = np.zeros(((offset + values.size) * bits + 7) // 8, np.uint8)
    Copy(plain, plain._replace(offset=offset, packed_bits=bits)).run(
        Buffer.borrow(values), Buffer.borrow(packed)
    )
    return packed[offset * bits // 8 :]
