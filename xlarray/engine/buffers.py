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
    """Give `array.ctypes.data`, in a tenth of its time.

    In NumPy's binary interface, that pointer follows the header that every Python object has.
    """
    address: int = _AFTER_HEADER[id(array) // _POINTER_BYTES]
    return address


class Buffer:
    """Bytes at an address, which stay valid as long as this object and so its owner live."""

    __slots__ = ("address", "owner", "size", "writable")

    def __init__(self, owner: object, address: int, size: int, writable: bool = True) -> None:
        self.owner = owner
        self.address = address
        self.size = size
        self.writable = writable

    @classmethod
    def borrow(cls, array: NDArray[Any]) -> Buffer:
        """The memory of an array that is dense in some order of its axes."""
        return cls(array, address_of(array), array.nbytes, array.flags.writeable)

    def read_only(self) -> Buffer:
        return Buffer(self, self.address, self.size, writable=False)

    def part(self, offset: int, size: int) -> Buffer:
        return Buffer(self, self.address + offset, size, self.writable)

    def as_array(
        self, dimensions: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> NDArray[Any]:
        """Give NumPy's view of an array that starts where this does. The strides count bytes."""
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


# A block, and its borrower. The block is idle once that is gone.
_Loan: TypeAlias = tuple[Buffer, weakref.ref[_PooledBuffer]]


class _BufferPool:
    """The blocks that were lent last, oldest first.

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
        """The newest block that wastes no more than a quarter: it is the likeliest to be cached."""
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
    """For measuring what fresh memory costs."""
    limit = _pool.limit
    set_pool_limit(0)
    try:
        yield
    finally:
        set_pool_limit(limit)


def allocate(size: int) -> Buffer:
    """Aligned memory with undefined contents."""
    if size < _POOLED_BYTES:
        return _allocate_small(size)
    return _pool.lend(size)


def allocate_block(size: int) -> Buffer:
    """Allocate in few sizes, so that the pool can reuse blocks and does not fill up with them."""
    return allocate(1 << (size - 1).bit_length()).part(0, size)


def allocate_zeros(size: int) -> Buffer:
    """Aligned memory that has not been used before."""
    if size < _POOLED_BYTES:
        return _allocate_small(size)
    for _ in range(2):
        with contextlib.suppress(OSError, OverflowError):
            return _map(size)
        _pool.trim(0)
    raise OutOfMemoryError(f"cannot allocate {size:,} bytes")


def _allocate_small(size: int) -> Buffer:
    """Of all zeroed memory, a ctypes array is the quickest to make and to find the address of."""
    owner = _array_type(size // ALIGNMENT + 2)()
    return Buffer(owner, (addressof(owner) + ALIGNMENT - 1) & -ALIGNMENT, size)


@functools.cache
def _array_type(lines: int) -> Any:
    return c_char * (lines * ALIGNMENT)


def _map(size: int) -> Buffer:
    """Pages straight from the system, so that freeing them really gives them back."""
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
    """Each thread's working memory, for the length of one kernel call."""

    def __init__(self) -> None:
        self._buffer = allocate_zeros(SCRATCH_BYTES)
        self.address = self._buffer.address


thread_scratch = _Scratch()
