"""The gatherer for many small arrays that are all permuted alike, such as matrices of 11 x 13.

No vector fits along any of their axes. But each 16 bytes of a row of the target, a *chunk*, come
from a few 16-byte *windows* of the source, and one instruction picks any bytes out of a window. A
table lists the windows and picks of one row, and serves many rows at a time.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.gather import Gathering
from xlarray.kernels.primitives.memory import emit_read
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.vectors import (
    INT64,
    Builder,
    Value,
    Vector,
    counting,
    join,
    variable,
)
from xlarray.kernels.program import WINDOW

_GROUPS = 8  # groups of rows that are shuffled at a time
_ENTRY_BYTES = WORD + WINDOW


class Shuffles(Record):
    """Rows that are too short for a chunk are taken in groups. A block has at least one group."""

    rows_in_group: int
    chunks: int
    windows: int  # of each chunk
    # For each chunk its offset in the target, and then each window's offset and its picks.
    entries: int


@kernel
def shuffled() -> Callable[..., int]:
    @primitive
    def move_groups(builder: Builder, *values: Value) -> None:
        source, row_stride, target, row_offsets, first, last, group, chunks, windows, table = values
        rows = [builder.add(first, builder.mul(group, INT64(n))) for n in range(_GROUPS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        origins = [builder.add(source, builder.mul(row, row_stride)) for row in rows]
        chunk_bytes = builder.add(builder.mul(windows, INT64(_ENTRY_BYTES)), INT64(WORD))

        with counting(builder, chunks) as index:
            chunk = builder.add(table, builder.mul(index, chunk_bytes))
            found = variable(builder, Vector.repeat(builder, INT64(0), 8, _GROUPS * WINDOW).value)
            with counting(builder, windows) as position:
                entry = builder.add(chunk, builder.mul(position, INT64(_ENTRY_BYTES)))
                offset = emit_read(builder, entry, INT64(1))
                picks = Vector.load(builder, entry, 8, WINDOW, 2 * WORD)
                loads = [Vector.load(builder, builder.add(at, offset), 8, WINDOW) for at in origins]
                picked = join(loads).pick_bytes(join([picks] * _GROUPS))
                builder.store(builder.or_(builder.load(found), picked.value), found)
            whole = Vector(builder, builder.load(found))
            start = builder.add(target, emit_read(builder, chunk, INT64(0)))
            for n, row in enumerate(rows):
                destination = builder.add(start, emit_read(builder, row_offsets, row))
                whole.shuffle(range(n * WINDOW, (n + 1) * WINDOW)).store(destination)

    def gather(job: Gathering) -> int:
        table, row = Shuffles(job.table), 0
        while row < job.rows:
            move_groups(
                job.source,
                job.row_stride,
                job.target,
                job.row_offsets,
                row,
                job.rows - table.rows_in_group,
                table.rows_in_group,
                table.chunks,
                table.windows,
                table.entries,
            )
            row += _GROUPS * table.rows_in_group
        return 0

    return gather
