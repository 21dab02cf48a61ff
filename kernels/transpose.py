"""The gatherer for blocks whose rows are adjacent in the source: a transposition in registers.

With n cells in 16 bytes, log2(n) rounds of interleaving vector i with vector i + n/2 transpose an
n x n square. Every instruction set has that interleave, and wide registers do it in each of their
16-byte parts at once, whereas moving data between parts is slow. So a wide register holds several
squares, and the parts are sorted in one of three ways:

- *Square* tiles load and store whole vectors, and transpose the parts in registers as well. They
  are the fastest, since they touch each cache line once.
- *Tall* tiles load whole vectors and store 16 bytes at a time, for blocks with few columns.
- *Wide* tiles load 16 bytes at a time and store whole vectors, for blocks with few rows.

The arguments are those of every gatherer (see `gather`). A block is at least one tile each way.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.memory import smaller
from xlarray.kernels.program import WORD
from xlarray.kernels.vectors import INT64, Builder, Value, Vector, join, pointer

_PART = 16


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


@kernel
def transposed(width: int, tile_columns: int, tile_rows: int) -> Callable[..., int]:
    side = _PART // width

    @primitive
    def transpose_tile(
        builder: Builder, source: Value, column_offsets: Value, target: Value, row_offsets: Value
    ) -> None:
        def entry(base: Value, table: Value, index: int) -> Value:
            return builder.add(base, builder.load(pointer(builder, table, INT64, index * WORD)))

        def load(column: int) -> Vector:
            return Vector.load(builder, entry(source, column_offsets, column), 8 * width, tile_rows)

        if tile_rows == tile_columns:
            starts = range(0, tile_columns, side)
            groups = [_transpose_squares([load(s + i) for i in range(side)]) for s in starts]
            for i, vectors in enumerate(map(list, zip(*groups, strict=True))):
                for start, vector in zip(starts, _transpose_parts(vectors), strict=True):
                    vector.store(entry(target, row_offsets, start + i))
            return
        vectors = [join([load(c) for c in range(i, tile_columns, side)]) for i in range(side)]
        for i, vector in enumerate(_transpose_squares(vectors)):
            for row in range(i, tile_rows, side):
                picks = range(row - i, row - i + tile_columns)
                vector.shuffle(picks).store(entry(target, row_offsets, row))

    def gather(
        source: int,
        column_offsets: int,
        columns: int,
        row_stride: int,
        rows: int,
        size: int,
        step: int,
        target: int,
        row_offsets: int,
    ) -> int:
        next_column = 0
        while next_column < columns:
            column = smaller(next_column, columns - tile_columns)
            next_row = 0
            while next_row < rows:
                row = smaller(next_row, rows - tile_rows)
                transpose_tile(
                    source + row * width,
                    column_offsets + column * WORD,
                    target + column * width,
                    row_offsets + row * WORD,
                )
                next_row += tile_rows
            next_column += tile_columns
        return 0

    return gather
