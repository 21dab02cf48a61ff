"""Kernels that write the rows of a finished batch from scratch memory to the target."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.convert import load_converted
from xlarray.kernels.copying.lookahead import Lookahead, spend
from xlarray.kernels.formats import Format, Rounding
from xlarray.kernels.primitives.memory import move, prefetch, quotient, read, smaller, to_boundary
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.vectors import Builder, Value, Vector
from xlarray.kernels.program import LINE

_ROWS_AHEAD = 8


class Storing(Record):
    """A store takes this record as its argument. Row r is at staged + r * pitch, and goes to target
    + row_offsets[r].
    """

    staged: int
    pitch: int
    rows: int
    size: int  # bytes of a row, in the target's format
    step: int  # between the target's elements, if they are not adjacent
    target: int
    row_offsets: int
    # If not 0, that end of each row moves up to the next line boundary.
    starts_late: int
    ends_late: int
    spare_line: int
    lookahead: Lookahead


@kernel
def lines(
    source: Format, target: Format, rounding: Rounding, streaming: bool
) -> Callable[..., int]:
    """Convert and store contiguous rows. With `streaming`, whole lines bypass the caches."""
    source_size, target_size = source.size, target.size
    keeps_bytes = source == target and not source.has_spare_bits and rounding is Rounding.NEAREST

    def line_at(builder: Builder, origin: Value) -> Vector:
        return load_converted(builder, origin, LINE // target_size, source, target, rounding)

    @primitive
    def write_line(builder: Builder, origin: Value, destination: Value) -> None:
        line = line_at(builder, origin)
        (line.stream if streaming else line.store)(destination)

    @primitive
    def stage_line(builder: Builder, origin: Value, spare: Value) -> Value:
        """Return the address of the line in the target's format, converting it if need be."""
        if keeps_bytes:
            return origin
        line_at(builder, origin).store(spare)
        return spare

    def store(job: Storing) -> int:
        rows, size, pitch, lookahead = job.rows, job.size, job.pitch, job.lookahead
        base, row_offsets = job.target, job.row_offsets
        start_mask = LINE - 1 if job.starts_late else 0
        end_mask = LINE - 1 if job.ends_late else 0
        is_dense = pitch * target_size == size * source_size
        credit, pace = lookahead.credit, lookahead.pace
        row = 0
        while row < rows:
            origin, destination = job.staged + row * pitch, base + read(row_offsets, row)
            end = destination + size
            row += 1
            while is_dense and row < rows and base + read(row_offsets, row) == end:
                end += size
                row += 1
            if streaming and not (start_mask and end_mask) and row + _ROWS_AHEAD < rows:
                # A partial line must be read before it is written.
                later = base + read(row_offsets, row + _ROWS_AHEAD)
                if to_boundary(later, LINE) and not start_mask:
                    prefetch(later)
                if to_boundary(later + size, LINE) and not end_mask:
                    prefetch(later + size)

            skipped = -destination & start_mask
            origin += quotient(skipped, target_size) * source_size
            destination += skipped
            end += -end & end_mask
            while destination < end:
                head = to_boundary(destination, LINE)
                while not head and destination + LINE <= end:
                    write_line(origin, destination)
                    origin += LINE // target_size * source_size
                    destination += LINE
                    credit = spend(lookahead, credit + pace)
                if not head or to_boundary(head, target_size):
                    head = LINE
                head = smaller(head, end - destination)
                if head:
                    move(stage_line(origin, job.spare_line), destination, head)
                    origin += quotient(head, target_size) * source_size
                    destination += head
                    credit += pace * head // LINE
        lookahead.credit = credit
        return 0

    return store


@kernel
def scattered(width: int) -> Callable[..., int]:
    """Store rows whose cells lie `step` bytes apart in the target."""

    @primitive
    def move_cell(builder: Builder, origin: Value, destination: Value) -> None:
        Vector.load(builder, origin, 8, width).store(destination)

    def store(job: Storing) -> int:
        cells, step = quotient(job.size, width), job.step
        for row in range(job.rows):
            origin = job.staged + row * job.pitch
            destination = job.target + read(job.row_offsets, row)
            for cell in range(cells):
                move_cell(origin + cell * width, destination + cell * step)
        return 0

    return store
