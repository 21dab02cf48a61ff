"""The record and the limits that all jobs and kernels share. This module does not load LLVM."""

from typing import NamedTuple

from xlarray.kernels.primitives.records import Record


class Program(Record):
    """A program is a job for `driver`. Each worker has a subclass with the fields that it needs.

    A worker is called as `worker(program, source, target, scratch, first, last)` for a range of
    blocks. What the calls return is added up.

    In all records, offsets and strides are in bytes or, on a packed side, in bits. A field that
    names a kernel holds its address, or 0. A list of loops is the address of each one's (length,
    source stride, target stride), innermost first.
    """

    worker: int
    blocks: int


class Tile(NamedTuple):
    """A tile is transposed in registers. Its cells have `width` bytes."""

    columns: int
    rows: int
    width: int

    @property
    def lane(self) -> int:
        """Return the bytes that a cell takes in a register, such as 4 for a pixel of RGB."""
        return 1 << (self.width - 1).bit_length()


MOST_THREADS = 1024  # on one job
LINE = 64  # bytes in a cache line
WINDOW = 16  # bytes among which one instruction picks any
GRANULE = 64  # converters take whole multiples of this many elements
AHEAD_BYTES = 8192  # how far ahead a long run is prefetched
TABLE_ENTRIES = 4096  # the most columns or rows in a block of a copy
STAGE_BYTES = 1 << 20  # the most bytes of a batch, in any of its formats

# A thread's scratch memory is what a worker may use, followed by room for a schedule's blocks.
WORKER_BYTES = 2 * STAGE_BYTES + (256 << 10)
SCRATCH_BYTES = WORKER_BYTES + (6 << 20)
