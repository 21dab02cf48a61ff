"""The worker that takes blocks through scratch memory: gather, convert, store.

The three steps are separate kernels, called by address, so n gatherers and m converters make n + m
compilations. They take a *batch* of rows at a time, which stays in the first-level cache, while the
stores prefetch the next block into the second.

The columns of a block may span several axes, as long as they are evenly spaced in the target, and
so may its rows if they are evenly spaced in the source. Tables give their offsets on the other
side. A permutation of any rank is therefore one matrix transposition, with no ragged edge at
the end of each short axis.

Streaming stores need whole cache lines, but a block's rows may start anywhere. Such a block also
gathers the next line's worth of columns, and each row is stored from its first line boundary to
the one after its end. Only the two ends of the target's whole rows are then partial lines.

A transposition into a smaller type *narrows* its columns first and gathers from the result. The
arithmetic then runs while memory is read, and there are fewer bytes to shuffle.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel
from xlarray.kernels.lookahead import look_ahead
from xlarray.kernels.loops import SOURCE, TARGET, extent, offsets, program_at, tabulate
from xlarray.kernels.memory import call, quotient, read, smaller, write
from xlarray.kernels.program import GRANULE, LINE, STAGE_BYTES, STREAMS, TABLE_ENTRIES, TABLES, WORD

_TABLE_BYTES = TABLE_ENTRIES * WORD


@kernel
def staged() -> Callable[..., int]:
    def work(address: int, source: int, target: int, scratch: int, first: int, last: int) -> int:
        program = program_at(address)
        row_offsets = scratch + 2 * _TABLE_BYTES
        staged_offsets = scratch + 3 * _TABLE_BYTES
        narrowed_offsets = scratch + 4 * _TABLE_BYTES
        lookahead = scratch + 5 * _TABLE_BYTES
        front = scratch + TABLES * _TABLE_BYTES
        back = front + STAGE_BYTES
        overlap = program.overlap if (target | program.misalignment) & LINE - 1 else 0
        row = 0
        while row < smaller(program.batch + program.least_batch, program.rows):
            write(staged_offsets, row, row * program.pitch * program.gathered_size)
            row += 1

        # A turn of this loop finds the next block, and copies the one that the turn before found.
        next_offsets = column_offsets = scratch
        known_row = column = -1
        origin = destination = units = columns = gathered = shared = rows = 0
        index = first
        while index <= last:
            next_unit, next_units, rest = extent(
                smaller(index, last - 1), program.units, program.unit_share, program.unit_blocks
            )
            next_row = next_rows = 0
            if program.rows_first:
                next_row, next_rows, rest = extent(
                    rest, program.rows, program.row_share, program.row_blocks
                )
            next_column, next_columns, rest = extent(
                rest, program.columns, program.column_share, program.column_blocks
            )
            if not program.rows_first:
                next_row, next_rows, rest = extent(
                    rest, program.rows, program.row_share, program.row_blocks
                )
            next_gathered = smaller(next_columns + overlap, program.columns - next_column)
            next_origin, next_destination = offsets(program.outer_loops, rest)
            next_origin += source + next_unit * program.unit_source_stride
            next_origin += next_row * program.row_source_stride
            next_destination += target + next_unit * program.unit_target_stride
            next_destination += next_column * program.column_target_stride
            if next_column != column:
                next_offsets = scratch + _TABLE_BYTES * (column_offsets == scratch)
                tabulate(next_offsets, program.column_loops, SOURCE, next_column, next_gathered)
            spans = next_gathered * program.prefetches * (index < last)
            span_size = (next_rows - 1) * program.row_source_stride
            span_size += next_units * program.unit_source_stride

            if rows and row != known_row:
                tabulate(row_offsets, program.row_loops, TARGET, row, rows)
                known_row = row
            unit_elements = units * program.unit_elements
            base, table, row_stride = origin, column_offsets, program.row_source_stride
            if rows and program.narrow:
                base, table, row_stride = (
                    back,
                    narrowed_offsets,
                    unit_elements * program.target_size,
                )
                call(
                    program.narrow,
                    address,
                    origin,
                    column_offsets,
                    column,
                    gathered,
                    shared,
                    rows * unit_elements,
                    base,
                    table,
                )

            if rows:
                stored = rows * columns * unit_elements * program.target_size
                look_ahead(lookahead, next_origin, next_offsets, spans, span_size, stored)
            done = lead = 0
            if program.aligns and rows >= 2 * program.least_batch:
                start = origin + read(column_offsets, 0)
                lead = quotient(-start & program.least_batch * row_stride - 1, row_stride)
            while done < rows:
                batch = rows - done
                if batch >= program.batch + program.least_batch:
                    batch = program.batch
                taken = batch
                if lead:  # a whole tile is gathered, and its last rows again with the next batch
                    taken, batch, lead = program.least_batch, lead, 0
                call(
                    program.gather,
                    base + done * row_stride,
                    table,
                    gathered,
                    row_stride,
                    taken,
                    unit_elements * program.gathered_size,
                    program.gather_step,
                    front if program.store else destination,
                    staged_offsets if program.store else row_offsets + done * WORD,
                )
                ready = front
                elements = (batch - 1) * program.pitch + gathered * unit_elements
                elements = elements + GRANULE - 1 & -GRANULE
                if program.convert and not program.narrow:
                    call(program.convert, front, back, elements, 0)
                    ready = back
                if program.convert_again:
                    call(program.convert_again, back, front, elements, 0)
                    ready = front
                if program.store:
                    call(
                        program.store,
                        ready,
                        program.pitch * program.target_size,
                        batch,
                        columns * unit_elements * program.target_size,
                        program.store_step,
                        destination,
                        row_offsets + done * WORD,
                        (LINE - 1) * (overlap * column > 0),
                        (LINE - 1) * (gathered > columns),
                        lookahead,
                    )
                done += batch

            follows = (next_origin == origin) & (next_column == column + columns)
            shared = (gathered - columns) * follows
            origin, destination, units = next_origin, next_destination, next_units
            column, columns, gathered = next_column, next_columns, next_gathered
            column_offsets, row, rows = next_offsets, next_row, next_rows
            index += 1
        return 0

    return work


@kernel
def narrower() -> Callable[..., int]:
    """Converts a block's columns into a ring of slots, where `shared` of them are already.

    A few columns take turns, while the next few are prefetched.
    """

    def narrow(
        address: int,
        source: int,
        column_offsets: int,
        first_column: int,
        columns: int,
        shared: int,
        elements: int,
        ring: int,
        slot_offsets: int,
    ) -> int:
        program = program_at(address)
        slot = first_column - quotient(first_column, program.slots) * program.slots
        column = 0
        while column < columns:
            write(slot_offsets, column, slot * program.slot_size)
            slot = (slot + 1) * (slot + 1 < program.slots)
            column += 1
        step = GRANULE << (program.source_size <= 2)  # four lines or more
        while shared < columns:
            end, done = smaller(shared + STREAMS, columns), 0
            while done < elements:
                count = smaller(step, elements - done) & -GRANULE
                if count == 0:  # a ragged end overlaps what came before
                    done, count = elements - GRANULE, GRANULE
                column = shared
                while column < end:
                    offset = read(column_offsets, column)
                    ahead = read(column_offsets, smaller(column + STREAMS, columns - 1)) - offset
                    origin = source + offset + done * program.source_size
                    destination = ring + read(slot_offsets, column) + done * program.target_size
                    call(program.convert, origin, destination, count, ahead)
                    column += 1
                done += count
            shared = end
        return 0

    return narrow
