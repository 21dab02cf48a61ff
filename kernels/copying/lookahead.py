"""Prefetch the next block of a copy, a little with each line of this one that is stored.

Reads cost next to nothing while streaming stores drain, but only if they come singly and from a
few places in turn: bursts, or one stream, take half as long again. So the block is some *spans* of
the source, of which `STREAMS` take turns.

Each stored line earns `pace` of credit, and each prefetched one costs `COST`, so that the
prefetches end with the stores.
"""

from xlarray.kernels.compiler import subroutine
from xlarray.kernels.primitives.memory import prefetch, quotient, read, smaller, write
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.program import LINE

COST = 4096
STREAMS = 4


class Lookahead(Record):
    """Span i is `size` bytes at source + offsets[i]. It may start anywhere in a line."""

    source: int
    offsets: int  # of the spans whose turn it is
    last_offsets: int
    size: int
    fetched: int  # bytes already prefetched of each of those spans
    step: int  # from one of a stream's lines to the next
    credit: int
    pace: int
    spare_offsets: int  # room for `STREAMS` offsets


@subroutine
def aim(lookahead: Lookahead, source: int, offsets: int, spans: int, size: int, is_run: int) -> int:
    """Start on a block, and return the number of its lines.

    A piece of a long run is fetched in order, since the processor is already following that.
    """
    reach, step = read(offsets, spans - 1) - read(offsets, 0), LINE
    if 0 <= reach <= (spans - 1) * (size + LINE):
        spans, size = 1, reach + size
    if spans < STREAMS:
        parts = quotient(STREAMS, spans)
        if is_run and spans == 1:
            apart, step = LINE, STREAMS * LINE
        else:
            apart = size = quotient(size + parts - 1, parts)
        for stream in range(STREAMS):
            start = read(offsets, smaller(quotient(stream, parts), spans - 1))
            write(lookahead.spare_offsets, stream, start + (stream & (parts - 1)) * apart)
        spans, offsets = STREAMS, lookahead.spare_offsets
    lookahead.source, lookahead.size, lookahead.step = source, size, step
    lookahead.offsets, lookahead.last_offsets = offsets, offsets + (spans - STREAMS) * WORD
    lookahead.fetched = lookahead.credit = 0
    return ((spans + STREAMS - 1) & -STREAMS) * quotient(size + 2 * step - 2, step)


@subroutine
def take_turn(lookahead: Lookahead, lines: int) -> tuple[int, int]:
    """Advance each stream by `lines`. Return a base address, and the streams' offsets from it."""
    offsets, fetched = lookahead.offsets, lookahead.fetched
    final = lookahead.size - 1 - (lines - 1) * LINE
    if fetched < final:
        lookahead.fetched = fetched + lines * lookahead.step
        return lookahead.source + fetched, offsets
    lookahead.fetched = 0
    lookahead.offsets = smaller(offsets + STREAMS * WORD, lookahead.last_offsets)
    return lookahead.source + final, offsets


@subroutine
def spend(lookahead: Lookahead, credit: int) -> int:
    """Prefetch what the credit pays for, and return what is left."""
    while credit > 0:
        address, offsets = take_turn(lookahead, 1)
        for stream in range(STREAMS):
            prefetch(address + read(offsets, stream))
        credit -= STREAMS * COST
    return credit
