"""The kernel that adds a product of two thin matrices to a block of a weight, and rounds once.

A few rows and a few vectors of columns keep their sums in registers while the rank runs. Columns
are taken in panels, so that their part of the right factor stays in cache for all rows. The last
rows repeat, and the last vector overlaps the one before it. Products and sums are rounded to f32
one by one, in order, so every processor gives the same bits.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.convert import convert_lanes
from xlarray.kernels.formats import FLOAT32, Format, Rounding
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.memory import emit_prefetch, quotient, smaller
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.rounding import widen
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, counting, variable
from xlarray.kernels.program import LINE

LANES = VECTOR_BYTES // 2
_ROWS = 4
_SIZE = FLOAT32.size
_PANEL_BYTES = 128 << 10


class Update(Record):
    """Each row becomes `weight * keep + (left @ right) * strength`.

    A row of the left factor has its `rank` numbers, and then `keep` and `strength`.
    """

    rows: int
    columns: int  # at least `LANES`
    rank: int
    right_pitch: int  # in bytes


@kernel
def updater(source: Format, target: Format, saturate: bool) -> Callable[..., int]:
    rounding = Rounding.SATURATE if saturate else Rounding.NEAREST
    source_size, target_size = source.size, target.size

    @primitive
    def update_tile(builder: Builder, *given: Value) -> None:
        origin, destination, left, right, last_row, columns, rank, right_pitch = given

        def at(start: Value, index: Value, size: int) -> Value:
            return builder.add(start, builder.mul(index, INT64(size)))

        def repeated(address: Value, offset: int = 0) -> Vector:
            return Vector.load(builder, address, 32, 1, offset).shuffle([0] * LANES)

        is_beyond = (builder.icmp_signed(">", INT64(row), last_row) for row in range(_ROWS))
        rows = [builder.select(flag, last_row, INT64(row)) for row, flag in enumerate(is_beyond)]
        lefts = [at(left, builder.mul(row, builder.add(rank, INT64(2))), _SIZE) for row in rows]
        sums = [variable(builder, Vector.repeat(builder, INT64(0), 32, LANES).value) for _ in rows]
        with counting(builder, rank) as step:
            across = Vector.load(
                builder, builder.add(right, builder.mul(step, right_pitch)), 32, LANES
            )
            for own, total in zip(lefts, sums, strict=True):
                product = repeated(at(own, step, _SIZE)).float_multiply(across)
                builder.store(Vector(builder, builder.load(total)).float_add(product).value, total)
        for row, own, total in zip(rows, lefts, sums, strict=True):
            start, factors = builder.mul(row, columns), at(own, rank, _SIZE)
            address = at(origin, start, source_size)
            emit_prefetch(builder, address, 8 * LINE)
            weights = widen(Vector.load(builder, address, source.bits, LANES), source, FLOAT32)
            change = Vector(builder, builder.load(total)).float_multiply(repeated(factors, _SIZE))
            updated = weights.float_multiply(repeated(factors)).float_add(change)
            result = convert_lanes(updated, FLOAT32, target, rounding)
            result.store(at(destination, start, target_size))

    def work(job: Update, weight: int, result: int, lefts: int, right: int) -> int:
        columns, rank = job.columns, job.rank
        panel = (quotient(_PANEL_BYTES, (rank + 1) * _SIZE * LANES) + 1) * LANES
        start = 0
        while start < columns:
            for row in range(0, job.rows, _ROWS):
                left, at = lefts + row * (rank + 2) * _SIZE, start
                while at < smaller(start + panel, columns):
                    column = smaller(at, columns - LANES)
                    update_tile(
                        weight + (row * columns + column) * source_size,
                        result + (row * columns + column) * target_size,
                        left,
                        right + column * _SIZE,
                        job.rows - 1 - row,
                        columns,
                        rank,
                        job.right_pitch,
                    )
                    at += LANES
            start += panel
        return 0

    return work
