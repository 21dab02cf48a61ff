"""A copy plan as the kernels read it: a table of int64. This module does not load Numba."""

from typing import NamedTuple


class Program(NamedTuple):
    """Offsets and strides are in bytes or, on a packed side, in bits.

    A field that names a kernel holds its address, or 0.

    A list of loops is the address of each one's (length, source stride, target stride), innermost
    first.
    """

    worker: int
    blocks: int = 0
    outer_loops: int = 0

    # Each of a block's three extents: the whole, one block's share, and the number of blocks.
    # The last block takes what is left, which may be a little more than a share.
    units: int = 0
    unit_share: int = 0
    unit_blocks: int = 0
    columns: int = 0
    column_share: int = 0
    column_blocks: int = 0
    rows: int = 0
    row_share: int = 0
    row_blocks: int = 0

    unit_source_stride: int = 0
    unit_target_stride: int = 0
    column_loops: int = 0
    column_target_stride: int = 0
    row_loops: int = 0
    row_source_stride: int = 0

    narrow: int = 0
    gather: int = 0
    gather_step: int = 0
    convert: int = 0
    convert_again: int = 0  # the second step of a conversion through a wider format
    convert_streaming: int = 0
    keeps_bytes: int = 0  # 1 if the converter of a direct copy changes nothing
    store: int = 0
    store_step: int = 0

    source_size: int = 0  # bytes of one element
    gathered_size: int = 0
    target_size: int = 0
    unit_elements: int = 0  # elements in one step along the unit
    pitch: int = 0  # elements from one row to the next in scratch memory
    overlap: int = 0  # columns that are gathered beyond a block, to complete its last cache lines
    misalignment: int = 0  # not a whole number of lines if some rows start within a line
    prefetches: int = 0  # 1 to fetch the next block while one is stored
    rows_first: int = 0  # 1 if the next block is the one below, rather than the one beside
    batch: int = 0  # rows that are gathered, converted and stored at a time
    least_batch: int = 0  # fewer rows than this join the batch before
    aligns: int = 0  # 1 if a short first batch should align the loads of the others
    slots: int = 0  # narrowed columns that scratch memory holds
    slot_size: int = 0


LINE = 64  # bytes in a cache line
GRANULE = 64  # converters take whole multiples of this many elements
WORD = 8  # bytes in an entry of a table
AHEAD_BYTES = 8192  # how far ahead a long run is prefetched
STREAMS = 4  # runs to read in turn; the processor's prefetcher is slow to follow one short run
TABLES = 6
TABLE_ENTRIES = 4096  # the most columns or rows in a block
STAGE_BYTES = 1 << 20  # the most bytes of a batch, in any of its formats, or of a narrowed block
SCRATCH_BYTES = TABLES * WORD * TABLE_ENTRIES + 2 * STAGE_BYTES
