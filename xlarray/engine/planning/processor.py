"""All that the planner assumes about the processor. Only speed depends on it."""

from typing import NamedTuple


class Goal(NamedTuple):
    """The planner aims for these sizes in bytes, of a row in the target and of a block.

    Loops are dealt out so that a column in the source is `aspect` times as long as a row.
    """

    row: int
    block: int
    aspect: int


class Processor(NamedTuple):
    """These figures come from timing many kinds of shapes against memcpy."""

    vector_bytes: int
    shuffles_bytes: bool = False  # whether one instruction can permute 16 bytes
    # Smaller results are likely to be read again from cache, so they are written through it.
    streaming_bytes: int = 8 << 20
    core_cache_bytes: int = 1 << 20
    batch_bytes: int = 16 << 10  # what stays in the first-level cache
    streamed_batch_bytes: int = 16 << 10
    shortens_rows: bool = True  # whether a streamed block with many columns gets shorter rows
    # Lines that lie a multiple of this apart compete for the same few sets of the first cache.
    aliasing_bytes: int = 1024

    shortest_direct_bytes: int = 1024
    smallest_block_bytes: int = 1024
    smallest_layer_bytes: int = 192
    # A streamed row has a partial line at each end, which costs more than short columns do.
    shortest_row_bytes: int = 256
    shortest_column_bytes: int = 32
    whole_row_bytes: int = 768  # a streamed row up to this long is not cut
    # From these numbers on, bytes take fewer shuffles as a tile than picked or interleaved.
    tiled_stride: int = 9
    tiled_ways: int = 13
    # A table of shuffles serves rows up to the first size, in groups of about the second.
    longest_shuffled_bytes: int = 2048
    shuffled_group_bytes: int = 128
    # A streamed row that is shorter is mostly partial lines.
    shortest_streamed_bytes: int = 128
    # A block whose pieces are shorter, on either side, shares many of their lines with another.
    shortest_piece_bytes: int = 512

    transposing: Goal = Goal(512, 64 << 10, 4)
    fetching_transposing: Goal = Goal(64, 32 << 10, 4)
    streaming_transposing: Goal = Goal(256, 256 << 10, 2)
    units: Goal = Goal(1024, 16 << 10, 4)
    tiny_units: Goal = Goal(512, 64 << 10, 4)
    cells: Goal = Goal(128, 32 << 10, 2)


def processor_with(vector_bytes: int, shuffles_bytes: bool) -> Processor:
    """Tune the figures. With narrow vectors, instructions matter more and cache misses less."""
    usual = Processor(vector_bytes, shuffles_bytes)
    if vector_bytes >= 64:
        return usual
    return usual._replace(
        streamed_batch_bytes=32 << 10, shortens_rows=False, tiled_stride=8, tiled_ways=11
    )
