"""The gatherer for blocks whose rows are adjacent in the source: a transposition in registers.

With n cells in 16 bytes, log2(n) rounds of interleaving vector i with vector i + n/2 transpose an
n x n square. Every instruction set has that interleave, and wide registers do it in each of their
16-byte parts at once, whereas moving data between parts is slow. So a wide register holds several
squares, and the parts are sorted in one of three ways:

- *Square* tiles load and store whole vectors, and transpose the parts in registers as well. They
  are the fastest, since they touch each cache line once.
- *Tall* tiles load whole vectors and store 16 bytes at a time, for blocks with few columns.
- *Wide* tiles load 16 bytes at a time and store whole vectors, for blocks with few rows.

A side of fewer than n cells is taken as its first and its last n/2, which overlap. A block is at
least one tile each way. While a tile is shuffled it prefetches part of the next block, a line here
and there among its loads and stores; see `lookahead`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.gather import Gathering
from xlarray.kernels.copying.lookahead import COST, STREAMS, spend, take_turn
from xlarray.kernels.primitives.memory import emit_prefetch, emit_read, smaller
from xlarray.kernels.primitives.records import WORD
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, join
from xlarray.kernels.program import LINE, Tile

_PART = 16


class _Places(NamedTuple):
    """Addresses that are a base plus the entries of a table."""

    builder: Builder
    base: Value
    table: Value

    def at(self, index: int) -> Value:
        return self.builder.add(self.base, emit_read(self.builder, self.table, INT64(index)))


def _transpose_squares(vectors: list[Vector]) -> list[Vector]:
    side, lanes = len(vectors), vectors[0].lanes
    half = side // 2
    low = [lane - lane % side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [pick + half for pick in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first.shuffle(picks, second) for first, second in pairs for picks in (low, high)]
    return vectors


def _transpose_parts(vectors: list[Vector]) -> list[Vector]:
    """Part j of vector i becomes part i of vector j."""
    count, lanes = len(vectors), vectors[0].lanes
    side = lanes // count
    even = [part * side + lane for part in range(0, 2 * count, 2) for lane in range(side)]
    odd = [pick + side for pick in even]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [first.shuffle(picks, second) for picks in (even, odd) for first, second in pairs]
    return vectors


def transpose_tile(tile: Tile, load: Callable[[int], Vector]) -> Iterator[tuple[int, Vector]]:
    """The rows of a tile, with their numbers, from its columns."""
    side = _PART // tile.width
    if tile.rows == tile.columns:
        starts = range(0, tile.columns, side)
        groups = [_transpose_squares([load(start + i) for i in range(side)]) for start in starts]
        for i, vectors in enumerate(map(list, zip(*groups, strict=True))):
            for start, vector in zip(starts, _transpose_parts(vectors), strict=True):
                yield start + i, vector
        return
    vectors = [join([load(c) for c in range(i, tile.columns, side)]) for i in range(side)]
    for i, vector in enumerate(_transpose_squares(vectors)):
        for row in range(i, tile.rows, side):
            yield row, vector.shuffle(range(row - i, row - i + tile.columns))


def _prefetches(ahead: _Places, lines: int, chances: int) -> Iterator[None]:
    """Each `next` is one of the chances to prefetch so many lines of each stream."""
    streams = [ahead.at(stream) for stream in range(STREAMS)] if lines else []
    places = [(stream, line * LINE) for line in range(lines) for stream in streams]
    for chance in range(chances):
        first, last = (len(places) * at // chances for at in (chance, chance + 1))
        for place in places[first:last]:
            emit_prefetch(ahead.builder, *place, level=2)
        yield


@kernel
def transposed(tile: Tile, prefetched_bytes: int, streaming: bool) -> Callable[..., int]:
    """A `streaming` one writes past the caches, and needs the rows of its tiles to be lines."""
    tile_columns, tile_rows, width = tile
    lines = prefetched_bytes // (STREAMS * LINE)  # of each stream
    side, half = _PART // width, _PART // width // 2
    column_of, row_of = (
        [*range(count)] if count >= side else [*range(half), *range(count - half, count)]
        for count in (tile_columns, tile_rows)
    )
    whole = Tile(len(column_of), len(row_of), width)

    @primitive
    def move_tile(builder: Builder, *tables: Value) -> None:
        columns, rows, ahead = (_Places(builder, *tables[at : at + 2]) for at in (0, 2, 4))
        prefetches = _prefetches(ahead, lines, whole.columns + whole.rows)

        def load(index: int) -> Vector:
            next(prefetches)
            start = columns.at(column_of[index])
            if tile_rows >= side:
                return Vector.load(builder, start, 8 * width, tile_rows)
            halves = (row_of[0] * width, row_of[half] * width)
            return join([Vector.load(builder, start, 8 * width, half, at) for at in halves])

        for index, vector in transpose_tile(whole, load):
            next(prefetches)
            if row_of.index(row_of[index]) < index:
                continue
            start = rows.at(row_of[index])
            if tile_columns >= side:
                (vector.stream if streaming else vector.store)(start)
                continue
            for at in 0, half:
                vector.shuffle(range(at, at + half)).store(start, column_of[at] * width)

    def gather(job: Gathering) -> int:
        columns, rows, lookahead = job.columns, job.rows, job.lookahead
        column = row = 0
        ahead, ahead_offsets = job.source, job.column_offsets
        while True:
            if lines and lookahead.pace:
                ahead, ahead_offsets = take_turn(lookahead, lines)
                lookahead.credit -= lines * STREAMS * COST
            if streaming:
                lookahead.credit = spend(lookahead, lookahead.credit + lookahead.pace * tile_rows)
            move_tile(
                job.source + row * width,
                job.column_offsets + column * WORD,
                job.target + column * width,
                job.row_offsets + row * WORD,
                ahead,
                ahead_offsets,
            )
            # Streamed lines should follow one another in the target, and others in the source.
            has_right, has_below = column + tile_columns < columns, row + tile_rows < rows
            if has_right and (streaming or not has_below):
                column = smaller(column + tile_columns, columns - tile_columns)
                row = row if streaming else 0
            elif has_below:
                row = smaller(row + tile_rows, rows - tile_rows)
                column = 0 if streaming else column
            else:
                return 0

    return gather
