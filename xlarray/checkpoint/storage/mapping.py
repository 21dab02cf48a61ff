"""Mapping a file without keeping it open, and without keeping its pages.

Python's `mmap` holds a descriptor for as long as the mapping lives, and a checkpoint can have more
files than a process may open. So we call the C library.

A mapped page counts as the process's memory from its first use on. So ranges are *lent*: once the
borrower has dropped one, the next loan takes its pages out of the process. They stay in the
system's cache, and come back by themselves if anyone still reads them.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from typing import NamedTuple

import numpy as np

from xlarray.engine.buffers import Buffer

# Touching one byte may map this many around it.
_NEIGHBOURHOOD = 2 << 20

if sys.platform == "win32":

    def _map(mapping: Mapping, descriptor: int, size: int) -> Buffer:
        pages = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
        return Buffer.borrow(np.frombuffer(pages, np.uint8))

    def _release(address: int, size: int) -> None:
        """Windows trims a process's pages by itself."""

else:
    _libc = ctypes.CDLL(None, use_errno=True)
    _RANGE = ctypes.c_void_p, ctypes.c_size_t
    _libc.mmap.argtypes = *_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.munmap.argtypes = _RANGE
    _libc.madvise.argtypes = *_RANGE, ctypes.c_int

    def _map(mapping: Mapping, descriptor: int, size: int) -> Buffer:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(mapping, _libc.munmap, address, size).atexit = False
        return Buffer(None, address, size)

    def _release(address: int, size: int) -> None:
        _libc.madvise(address, size, mmap.MADV_DONTNEED)


class Mapping:
    """A mapping covers a whole file, read-only, until the last buffer into it is dropped."""

    def __init__(self, descriptor: int, size: int) -> None:
        empty = Buffer.borrow(np.empty(0, np.uint8))
        self._pages = _map(self, descriptor, size) if size else empty

    def lend(self, start: int, stop: int) -> Buffer:
        address, borrower = self._pages.address, _Borrower(self)
        low = max(address, _round_down(address + start))
        high = min(address + self._pages.size, _round_down(address + stop + _NEIGHBOURHOOD - 1))
        _take_back(but=range(low, high))
        _loans.append(_MappingLoan(weakref.ref(borrower), weakref.ref(self), low, high))
        return Buffer(borrower, address + start, stop - start, writable=False)


class _Borrower:
    def __init__(self, mapping: Mapping) -> None:
        self.mapping = mapping


class _MappingLoan(NamedTuple):
    borrower: weakref.ref[_Borrower]
    mapping: weakref.ref[Mapping]
    low: int
    high: int


# A finalizer could release a loan at once, but would swallow any Ctrl-C that came meanwhile.
_loans: collections.deque[_MappingLoan] = collections.deque()


def _take_back(but: range) -> None:
    """Release the pages of dropped loans, except those in `but`, which a new loan takes over."""
    with contextlib.suppress(IndexError):  # another thread was faster
        for _ in range(len(_loans)):
            loan = _loans.popleft()
            if loan.borrower() is not None:
                _loans.append(loan)
            elif loan.low not in but or loan.high > but.stop:
                # While we hold the mapping, its addresses cannot be given to anything else.
                if mapping := loan.mapping():
                    _release(loan.low, loan.high - loan.low)
                del mapping


def _round_down(address: int) -> int:
    return address - address % _NEIGHBOURHOOD
