"""The gatherer for blocks whose rows are adjacent in the source: a transposition in registers.

With n cells in 16 bytes, log2(n) rounds of interleaving vector i with vector i + n/2 transpose an
n x n square. Every instruction set has that interleave, and wide registers do it in each of their
16-byte parts at once, whereas moving data between parts is slow. So a wide register holds several
squares, and the parts are sorted in one of three ways:

- *Square* tiles load and store whole vectors, and transpose the parts in registers as well. They
  are the fastest, since they touch each cache line once.
- *Tall* tiles load whole vectors and store 16 bytes at a time, for blocks with few columns.
- *Wide* tiles load 16 bytes at a time and store whole vectors, for blocks with few rows.

A side of fewer than n cells takes fewer vectors. If its length is no power of two, it is taken as
its first and its last cells, which overlap. A block is at least one tile each way. While a tile is
shuffled it prefetches part of the next block, a line here and there among its loads and stores; see
`lookahead`.
"""

import itertools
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
    """Address i is `base + table[i]`."""

    builder: Builder
    base: Value
    table: Value

    def at(self, index: int) -> Value:
        return self.builder.add(self.base, emit_read(self.builder, self.table, INT64(index)))


def _interleave(vectors: list[Vector], count: int) -> list[Vector]:
    """Interleave vectors, so that `count` cells spread evenly over them become neighbours.

    Each 16-byte part is interleaved on its own.
    """
    lanes, side, middle = vectors[0].lanes, 8 * _PART // vectors[0].bits, len(vectors) // 2
    low = [lane - lane % side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [pick + side // 2 for pick in low]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[:middle], vectors[middle:], strict=True)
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
    """Load a tile's columns, and yield each of its rows with its number."""
    side = _PART // tile.width
    if tile.rows == tile.columns:
        starts = range(0, tile.columns, side)
        groups = [_interleave([load(start + i) for i in range(side)], side) for start in starts]
        for i, vectors in enumerate(map(list, zip(*groups, strict=True))):
            for start, vector in zip(starts, _transpose_parts(vectors), strict=True):
                yield start + i, vector
    elif tile.rows > tile.columns:
        vectors = _interleave([*map(load, range(tile.columns))], tile.columns)
        in_part = side // tile.columns  # rows of each vector
        for i, vector in enumerate(vectors):
            for start, row in itertools.product(range(0, tile.rows, side), range(in_part)):
                lane = start + row * tile.columns
                yield start + i * in_part + row, vector.shuffle(range(lane, lane + tile.columns))
    else:
        in_part, starts = side // tile.rows, range(0, tile.columns, side)
        vectors = [
            join(
                [
                    load(start + i * in_part + column)
                    for start in starts
                    for column in range(in_part)
                ]
            )
            for i in range(tile.rows)
        ]
        yield from enumerate(_interleave(vectors, side))


def _stretches(count: int, side: int) -> list[range]:
    """Cover the cells of a tile's side by one vector, or else by two that overlap."""
    if count >= side or count.bit_count() == 1:
        return [range(count)]
    length = 1 << (count.bit_length() - 1)
    return [range(length), range(count - length, count)]


def _load(builder: Builder, start: Value, tile: Tile, first: int, count: int) -> Vector:
    """Read cells, each into a lane."""
    width, lane = tile.width, tile.lane
    if width == lane:
        return Vector.load(builder, start, 8 * width, count, first * width)
    # Each part of the register is read by itself, and the last one ends with the last cell.
    size, cells, parts = min(_PART, count * width), _PART // lane, []
    for cell in range(0, count, cells):
        offset = min(cell * width, count * width - size)
        found = Vector.load(builder, start, 8, size, first * width + offset)
        picks = ((cell + n) * width + byte % width for n in range(cells) for byte in range(lane))
        parts.append(found.shuffle(pick - offset for pick in picks))
    return join(parts).regroup(8 * lane).fenced()


def _without_padding(cells: Vector, tile: Tile) -> Vector:
    if tile.width == tile.lane:
        return cells
    picks = (cell * tile.lane + byte for cell in range(cells.lanes) for byte in range(tile.width))
    return cells.fenced().regroup(8).shuffle(picks)


def _prefetches(ahead: _Places, lines: int, chances: int) -> Iterator[None]:
    """Spread the prefetches of `lines` lines of each stream over `chances` calls of `next`."""
    streams = [ahead.at(stream) for stream in range(STREAMS)] if lines else []
    places = [(stream, line * LINE) for line in range(lines) for stream in streams]
    for chance in range(chances):
        first, last = (len(places) * at // chances for at in (chance, chance + 1))
        for place in places[first:last]:
            emit_prefetch(ahead.builder, *place, level=2)
        yield


@kernel
def transposed(
    tile: Tile, piece: Tile, prefetched_bytes: int, streaming: bool
) -> Callable[..., int]:
    """Build the gatherer that transposes tiles, a piece at a time.

    With `streaming` it bypasses the caches, and the rows of its pieces must be whole lines.
    """
    tile_columns, tile_rows, width = tile
    lines = prefetched_bytes // (STREAMS * LINE)  # of each stream
    across, down = (_stretches(count, _PART // tile.lane) for count in piece[:2])
    column_of, row_of = [*itertools.chain(*across)], [*itertools.chain(*down)]
    whole = Tile(len(column_of), len(row_of), tile.lane)
    corners = [
        *itertools.product(range(0, tile_columns, piece.columns), range(0, tile_rows, piece.rows))
    ]

    def move_piece(
        columns: _Places, rows: _Places, left: int, top: int, prefetches: Iterator[None]
    ) -> None:
        def load(index: int) -> Vector:
            next(prefetches)
            start = columns.at(left + column_of[index])
            return join([_load(columns.builder, start, tile, top + s.start, len(s)) for s in down])

        for index, vector in transpose_tile(whole, load):
            next(prefetches)
            if row_of.index(row_of[index]) < index:
                continue
            start = rows.at(top + row_of[index])
            for n, stretch in enumerate(across):
                cells = vector.shuffle(range(n * len(stretch), (n + 1) * len(stretch)))
                cells = _without_padding(cells, tile)
                (cells.stream if streaming else cells.store)(start, (left + stretch.start) * width)

    @primitive
    def move_tile(builder: Builder, *tables: Value) -> None:
        columns, rows, ahead = (_Places(builder, *tables[at : at + 2]) for at in (0, 2, 4))
        prefetches = _prefetches(ahead, lines, len(corners) * (whole.columns + whole.rows))
        for corner in corners:
            move_piece(columns, rows, *corner, prefetches)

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
