"""Kernels that write the rows of a finished block from scratch memory to the target.

Row r is `size` bytes at staged + r * pitch, and goes to target + row_offsets[r]. A `start_mask` or
`end_mask` of LINE - 1 moves that end of each row up to the next line boundary.

Stores do not wait for memory, so this is the time to fetch the next block; see `lookahead`.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.lookahead import CREDIT, PACE, prefetch_turn
from xlarray.kernels.memory import move, quotient, read, smaller, write
from xlarray.kernels.program import LINE
from xlarray.kernels.vectors import Builder, Value, Vector


@kernel
def lines(streaming: bool) -> Callable[..., int]:
    """Contiguous rows. With `streaming`, whole cache lines go past the caches."""

    @primitive
    def move_line(builder: Builder, origin: Value, destination: Value) -> None:
        line = Vector.load(builder, origin, 8, LINE)
        (line.stream if streaming else line.store)(destination)

    def store(
        staged: int,
        pitch: int,
        rows: int,
        size: int,
        step: int,
        target: int,
        row_offsets: int,
        start_mask: int,
        end_mask: int,
        lookahead: int,
    ) -> int:
        credit, pace = read(lookahead, CREDIT), read(lookahead, PACE)
        row = 0
        while row < rows:
            origin, destination = staged + row * pitch, target + read(row_offsets, row)
            end = destination + size
            row += 1
            while pitch == size and row < rows and target + read(row_offsets, row) == end:
                end += size
                row += 1

            origin += -destination & start_mask
            destination += -destination & start_mask
            end += -end & end_mask

            head = smaller(-destination & LINE - 1, end - destination)
            if head:
                move(origin, destination, head)
                origin += head
                destination += head
            while destination + LINE <= end:
                move_line(origin, destination)
                origin += LINE
                destination += LINE
                credit += pace
                while credit > 0:
                    credit -= prefetch_turn(lookahead)
            if destination < end:
                move(origin, destination, end - destination)
        write(lookahead, CREDIT, credit)
        return 0

    return store


@kernel
def scattered(width: int) -> Callable[..., int]:
    """Rows whose cells lie `step` bytes apart in the target."""

    @primitive
    def move_cell(builder: Builder, origin: Value, destination: Value) -> None:
        Vector.load(builder, origin, 8, width).store(destination)

    def store(
        staged: int,
        pitch: int,
        rows: int,
        size: int,
        step: int,
        target: int,
        row_offsets: int,
        start_mask: int,
        end_mask: int,
        lookahead: int,
    ) -> int:
        for row in range(rows):
            origin, destination = staged + row * pitch, target + read(row_offsets, row)
            for cell in range(quotient(size, width)):
                move_cell(origin + cell * width, destination + cell * step)
        return 0

    return store
