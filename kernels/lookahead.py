"""Prefetching the next block, a little with each line of this one that is stored.

The block is some *spans* of the source. A few of them take turns, which keeps the
processor's own prefetcher busy with all of those at once. A *lookahead* is the table in which the
place is kept from one batch to the next. Each stored line earns `PACE` of credit, and each
prefetched one costs 256, so that the prefetches end with the stores.
"""

from xlarray.kernels.compiler import subroutine
from xlarray.kernels.memory import prefetch, quotient, read, smaller, write
from xlarray.kernels.program import LINE, STREAMS, WORD

PACE, CREDIT, _SOURCE, _NEXT, _END, _SIZE, _FETCHED = range(7)
_COST = 256
_NEVER_EARNED = 1 << 60


@subroutine
def look_ahead(
    lookahead: int, source: int, offsets: int, spans: int, size: int, stored_bytes: int
) -> None:
    """Span i is `size` bytes at source + offsets[i]. It may start anywhere in a line."""
    write(lookahead, PACE, quotient(spans * (size + 3 * LINE) * _COST, stored_bytes))
    write(lookahead, CREDIT, 0)
    write(lookahead, _SOURCE, source)
    write(lookahead, _NEXT, offsets)
    write(lookahead, _END, offsets + spans * WORD)
    write(lookahead, _SIZE, size)
    write(lookahead, _FETCHED, 0)


@subroutine
def prefetch_turn(lookahead: int) -> int:
    """Ask for two more lines of each span whose turn it is, and give the cost."""
    entry = read(lookahead, _NEXT)
    end = smaller(entry + STREAMS * WORD, read(lookahead, _END))
    if entry == end:
        return _NEVER_EARNED
    size, fetched = read(lookahead, _SIZE), read(lookahead, _FETCHED)
    if fetched + LINE < size:
        write(lookahead, _FETCHED, fetched + 2 * LINE)
    else:
        write(lookahead, _FETCHED, 0)
        write(lookahead, _NEXT, end)
    source, cost = read(lookahead, _SOURCE), (end - entry) * (2 * _COST // WORD)
    while entry < end:
        span = source + read(entry, 0)
        prefetch(span + smaller(fetched, size - 1))
        prefetch(span + smaller(fetched + LINE, size - 1))
        entry += WORD
    return cost
