"""Kernels that list the address of each run of a block, and that copy runs by such lists.

A run's address is a sum: one part follows from strides, and one more from each table of indices.
A negative index gives a negative address, whose run is left out. That is how all but the last of
repeated indices are kept from writing.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.primitives.loops import LENGTH, LOOP_BYTES, SOURCE, offsets
from xlarray.kernels.primitives.memory import call, prefetch, read, smaller, write
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.vectors import Builder, Value, Vector
from xlarray.kernels.program import LINE, Program

_CELLS_AHEAD = 24


class Listing(Record):
    loops: int  # their source strides lead from run to run, or from index to index
    rows: int  # the iterations of all loops but the first
    stride: int  # what an index is multiplied by


@kernel
def lister(adds_indices: bool) -> Callable[..., int]:
    """Start a list from the address of the first run, or add a table of indices to it."""

    def fill(listing: Listing, addresses: int, start: int) -> int:
        length, step = read(listing.loops, LENGTH), read(listing.loops, SOURCE)
        stride = listing.stride
        for row in range(listing.rows):
            offset, _ = offsets(listing.loops + LOOP_BYTES, row)
            for at in range(length):
                address = start + offset + at * step
                if adds_indices:
                    index, address = read(address, 0), read(addresses, at)
                    address = -1 if (index | address) < 0 else address + index * stride
                write(addresses, at, address)
            addresses += length * WORD
        return 0

    return fill


class Slices(Record):
    copy: Program
    count: int
    ahead: int  # how many slices ahead to prefetch
    prefetched_bytes: int


@kernel
def slice_copier() -> Callable[..., int]:
    def copy_each(slices: Slices, sources: int, targets: int, scratch: int) -> int:
        """Run a copy from each address of one list to the same entry of another."""
        copy, count = slices.copy, slices.count
        for index in range(count):
            later = read(sources, smaller(index + slices.ahead, count - 1))
            for offset in range(0, slices.prefetched_bytes, LINE):
                prefetch(later + offset)
            target = read(targets, index)
            if target >= 0:
                call(copy.worker, copy, read(sources, index), target, scratch, 0, copy.blocks)
        return 0

    return copy_each


@kernel
def cell_mover(piece: int, scatters: bool) -> Callable[..., int]:
    """Gather or scatter cells, which are short runs of at least `piece` bytes.

    A cell's last piece may overlap the one before.
    """

    @primitive
    def move_piece(builder: Builder, listed: Value, dense: Value) -> None:
        origin, destination = (dense, listed) if scatters else (listed, dense)
        Vector.load(builder, origin, 8, piece).store(destination)

    def move_cells(addresses: int, dense: int, count: int, size: int) -> int:
        last = size - piece
        for index in range(count):
            prefetch(read(addresses, smaller(index + _CELLS_AHEAD, count - 1)))
            listed = read(addresses, index)
            if listed >= 0:
                done = 0
                while done < last:
                    move_piece(listed + done, dense + done)
                    done += piece
                move_piece(listed + last, dense + last)
            dense += size
        return 0

    return move_cells
