"""Buffers: aligned memory, and a bounded pool of it.

The first write to fresh memory faults on every page, which costs about as much as the copy. So a
large buffer serves the next result once the last view of it has died.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
import weakref
from collections.abc import Iterator
from ctypes import POINTER, addressof, c_char, c_size_t, cast, sizeof
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import OutOfMemoryError
from xlarray.kernels.program import SCRATCH_BYTES
from xlarray.shape.arguments import integer

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_POOLED_BYTES = 32 << 10
_POOLED_BLOCKS = 256
_DEFAULT_LIMIT = 1 << 30

_POINTER_BYTES = sizeof(c_size_t)
_AFTER_HEADER = cast(object.__basicsize__, POINTER(c_size_t))


def address_of(array: NDArray[Any]) -> int:
    """Return `array.ctypes.data`, in a tenth of the time that NumPy takes.

    In NumPy's binary interface, that pointer follows the header that every Python object has.
    """
    address: int = _AFTER_HEADER[id(array) // _POINTER_BYTES]
    return address


class Buffer:
    """A buffer is a range of bytes at an address. It keeps its owner alive, so the bytes stay
    valid.
    """

    __slots__ = ("address", "owner", "size", "writable")

    def __init__(self, owner: object, address: int, size: int, writable: bool = True) -> None:
        self.owner = owner
        self.address = address
        self.size = size
        self.writable = writable

    @classmethod
    def borrow(cls, array: NDArray[Any]) -> Buffer:
        """Wrap the memory of an array that is dense in some order of its axes."""
        return cls(array, address_of(array), array.nbytes, array.flags.writeable)

    def read_only(self) -> Buffer:
        return Buffer(self, self.address, self.size, writable=False)

    def part(self, offset: int, size: int) -> Buffer:
        return Buffer(self, self.address + offset, size, self.writable)

    def as_array(
        self, dimensions: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> NDArray[Any]:
        """Return NumPy's view of an array that starts where this does. The strides count bytes."""
        return np.ndarray(dimensions, dtype, np.asarray(self), 0, strides)

    def announce_write(self) -> None:
        """Tell the memory's owner, if it needs to know."""

    def overlaps(self, other: Buffer) -> bool:
        return other.address - self.size < self.address < other.address + other.size

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy takes the bytes, since the address would outlive them."""
        return Buffer.borrow, (np.array(self),)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # NumPy makes this object the base of the array, and so of every view of it.
        data = self.address, not self.writable
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": data}


class _PooledBuffer(Buffer):
    __slots__ = ("__weakref__",)


# A loan pairs a block with its borrower. The block is idle once the borrower is gone.
_Loan: TypeAlias = tuple[Buffer, weakref.ref[_PooledBuffer]]


class _BufferPool:
    """The pool tracks the blocks that it lent most recently, oldest first.

    No code runs when a borrower dies, since Python would swallow an interrupt there. So the limit
    is kept on lending. A fork may happen at any moment, so there is no lock either: each change is
    one atomic operation on the list.
    """

    def __init__(self) -> None:
        self.limit = _DEFAULT_LIMIT
        self._loans: list[_Loan] = []

    @property
    def idle_bytes(self) -> int:
        return sum([block.size for block, borrower in self._loans.copy() if borrower() is None])

    def lend(self, size: int) -> Buffer:
        idle = self._take(size)
        block = idle or allocate_zeros(size)
        buffer = _PooledBuffer(block, block.address, size)
        if block.size <= self.limit:
            self._loans.append((block, weakref.ref(buffer)))
            if idle is None:
                self.trim(self.limit)
        return buffer

    def trim(self, limit: int) -> None:
        loans = self._loans
        while len(loans) > _POOLED_BLOCKS or sum([block.size for block, _ in loans.copy()]) > limit:
            del loans[:1]

    def _take(self, size: int) -> Buffer | None:
        """Remove and return the newest idle block that is at most a quarter too large.

        The newest is the most likely to be in cache.
        """
        for loan in self._loans[::-1]:
            block, borrower = loan
            if borrower() is None and size <= block.size <= size + size // 4:
                try:
                    self._loans.remove(loan)
                except ValueError:  # another thread was faster
                    continue
                return block
        return None


_pool = _BufferPool()


def set_pool_limit(nbytes: int) -> None:
    """Keep at most this many freed bytes for reuse (1 GiB at first). 0 empties the pool.

    >>> xl.set_pool_limit(0)
    >>> xl.set_pool_limit(2**30)
    """
    _pool.limit = integer(nbytes, "the pool's limit", 0)
    _pool.trim(_pool.limit)


@contextlib.contextmanager
def without_pool() -> Iterator[None]:
    """Turn the pool off, so that a benchmark can measure the cost of fresh memory."""
    limit = _pool.limit
    set_pool_limit(0)
    try:
        yield
    finally:
        set_pool_limit(limit)


def allocate(size: int) -> Buffer:
    """Return aligned memory with undefined contents."""
    if size < _POOLED_BYTES:
        return _allocate_small(size)
    return _pool.lend(size)


def allocate_block(size: int) -> Buffer:
    """Allocate from power-of-two sizes, so that the pool can reuse a few blocks."""
    return allocate(1 << (size - 1).bit_length()).part(0, size)


def allocate_zeros(size: int) -> Buffer:
    """Return fresh, aligned, zeroed memory, which never comes from the pool."""
    if size < _POOLED_BYTES:
        return _allocate_small(size)
    for _ in range(2):
        with contextlib.suppress(OSError, OverflowError):
            return _map(size)
        _pool.trim(0)
    raise OutOfMemoryError(f"cannot allocate {size:,} bytes")


def _allocate_small(size: int) -> Buffer:
    """Use a ctypes array, which is the quickest zeroed memory to make and to address."""
    owner = _array_type(size // ALIGNMENT + 2)()
    return Buffer(owner, (addressof(owner) + ALIGNMENT - 1) & -ALIGNMENT, size)


@functools.cache
def _array_type(lines: int) -> Any:
    return c_char * (lines * ALIGNMENT)


def _map(size: int) -> Buffer:
    """Map pages straight from the system, so that freeing them really gives them back."""
    huge_bytes = size & -_HUGE_PAGE if hasattr(mmap, "MADV_HUGEPAGE") else 0
    room_to_align = _HUGE_PAGE if huge_bytes else 0
    pages = mmap.mmap(-1, size + room_to_align, access=mmap.ACCESS_COPY)
    start = addressof(c_char.from_buffer(pages))
    skipped = -start % _HUGE_PAGE if huge_bytes else 0
    if huge_bytes:
        # Huge pages mean fewer faults, and far fewer misses of the TLB in a transposition.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, skipped, huge_bytes)
    return Buffer(pages, start + skipped, size)


class _Scratch(threading.local):
    """Each thread has working memory, whose contents last for one kernel call."""

    def __init__(self) -> None:
        self._buffer = allocate_zeros(SCRATCH_BYTES)
        self.address = self._buffer.address


thread_scratch = _Scratch()
