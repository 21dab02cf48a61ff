"""The worker that takes blocks through scratch memory: gather, convert, store.

The steps are separate kernels, called by address, so n gatherers and m conversions make n + m
compilations. They take a *batch* of rows at a time, which stays in the first-level cache, and
meanwhile prefetch the next block into the second; see `lookahead`.

The columns of a block may span several axes, as long as they are evenly spaced in the target, and
so may its rows if they are evenly spaced in the source. Tables give their offsets on the other
side. A permutation of any rank is therefore one matrix transposition, with no ragged edge at
the end of each short axis.

Streaming stores need whole cache lines, but a block's rows may start anywhere. Such a block also
gathers the next line's worth of columns, and each row is stored from its first line boundary to
the one after its end. Only the two ends of the target's whole rows are then partial lines.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, subroutine
from xlarray.kernels.copying.gather import Gathering
from xlarray.kernels.copying.lookahead import COST, Lookahead, aim
from xlarray.kernels.copying.store import Storing
from xlarray.kernels.primitives.loops import LOOP_BYTES, SOURCE, TARGET, offsets, tabulate
from xlarray.kernels.primitives.memory import call, quotient, read, smaller, to_boundary
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.program import GRANULE, LINE, STAGE_BYTES, TABLE_ENTRIES, Program

# Scratch memory: two stages, the records, and the tables.
_FRONT, _BACK = 0, STAGE_BYTES
_BLOCK, _OTHER_BLOCK, _GATHERING, _STORING, _LOOKAHEAD, _SPARE_LINE, _SPARE_OFFSETS, _TABLES = (
    2 * STAGE_BYTES + index * 2 * LINE for index in range(8)
)
_COLUMN_OFFSETS, _OTHER_COLUMN_OFFSETS, _ROW_OFFSETS, _STAGED_OFFSETS, _SPAN_OFFSETS, USED_BYTES = (
    _TABLES + index * (TABLE_ENTRIES * WORD + 8 * LINE) for index in range(6)
)


class Side(Record):
    """A side of the blocks is their layers, units, columns or rows.

    The last block takes what is left, which may be more than `share`.
    """

    total: int
    share: int
    blocks: int
    loops: int
    source_stride: int  # not used for the columns, which have a table
    target_stride: int  # not used for the rows, which have a table


class Stages(Record):
    """The stages are the kernels, in their order. Without a store, the gatherer writes to the
    target.
    """

    gather: int
    gather_streaming: int  # takes the place of all others if every row starts on a line
    gather_step: int
    gather_table: int
    convert: int
    convert_again: int  # the second step of a conversion through a wider format
    store: int
    store_step: int


class Batching(Record):
    rows: int
    least_rows: int  # fewer than this join the batch before
    pitch: int  # elements from one row to the next in scratch memory
    staged_loops: int  # the rows there, as the target's side of a list of loops
    is_one_stretch: int  # 1 if a batch lies there as it will in the target, without gaps
    aligns: int  # 1 if a short first batch should align the loads of the others


class StagedCopy(Program):
    outer_loops: int
    layers: Side
    units: Side
    columns: Side
    rows: Side
    stages: Stages
    batching: Batching

    unit_elements: int  # elements in one step along the unit
    source_size: int  # bytes of one element
    staged_size: int  # bytes of one element, as the store receives it
    target_size: int

    overlap: int  # columns that are gathered beyond a block, to complete its last cache lines
    misalignment: int  # not a whole number of lines if some rows start within a line
    rows_repeat: int  # from a block to the one below in the target, if one table of rows serves all
    rows_first: int  # 1 if the next block is the one below, rather than the one beside
    span_columns: int  # columns prefetched as one: 1, all of the first loop, or 0 for none


class _StagedBlock(Record):
    origin: int
    destination: int
    layers: int
    units: int
    column: int  # the index of its first column
    columns: int
    gathered_columns: int  # with the overlap
    column_offsets: int
    row: int
    rows: int


@subroutine
def _split(index: int, side: Side) -> tuple[int, int, int]:
    """Return a block's start and size along one side, and its index along the remaining sides."""
    if side.blocks == 1:
        return 0, side.total, index
    rest = quotient(index, side.blocks)
    place = index - rest * side.blocks
    start = place * side.share
    return start, (side.total - start if place == side.blocks - 1 else side.share), rest


@subroutine
def _locate(block: _StagedBlock, index: int, program: StagedCopy, source: int, target: int) -> None:
    layer, block.layers, rest = _split(index, program.layers)
    unit, block.units, rest = _split(rest, program.units)
    if program.rows_first:
        block.row, block.rows, rest = _split(rest, program.rows)
    column, block.columns, rest = _split(rest, program.columns)
    if not program.rows_first:
        block.row, block.rows, rest = _split(rest, program.rows)

    origin, destination = offsets(program.outer_loops, rest)
    origin += layer * program.layers.source_stride
    destination += layer * program.layers.target_stride
    origin += unit * program.units.source_stride + block.row * program.rows.source_stride
    destination += unit * program.units.target_stride + column * program.columns.target_stride
    if program.rows_repeat:
        destination += quotient(block.row, program.rows.share) * program.rows_repeat
        block.row = 0
    block.origin, block.destination = source + origin, target + destination

    gathered = block.columns
    is_ragged = to_boundary(target | program.misalignment, LINE)
    if is_ragged and not to_boundary(target, program.target_size):
        gathered = smaller(gathered + program.overlap, program.columns.total - column)
    block.gathered_columns = gathered
    if column != block.column:
        tabulate(block.column_offsets, program.columns.loops, SOURCE, column, gathered)
        block.column = column


@subroutine
def _copy(block: _StagedBlock, program: StagedCopy, scratch: int, starts_late: int) -> None:
    stages, batching, row_stride = program.stages, program.batching, program.rows.source_stride
    gathering, storing = Gathering(scratch + _GATHERING), Storing(scratch + _STORING)
    unit_elements = block.units * program.unit_elements

    gathering.column_offsets, gathering.columns = block.column_offsets, block.gathered_columns
    gathering.size = unit_elements * program.source_size
    row_bytes = block.columns * unit_elements * program.target_size
    storing.target, storing.size = block.destination, row_bytes
    storing.starts_late = starts_late
    storing.ends_late = block.gathered_columns - block.columns
    gather, store, batch_rows = stages.gather, stages.store, batching.rows
    if stages.gather_streaming and not to_boundary(block.destination, LINE):
        gather, store, batch_rows = stages.gather_streaming, 0, block.rows
    gathering.target, gathering.row_offsets = scratch + _FRONT, scratch + _STAGED_OFFSETS

    done = lead = 0
    if batching.aligns and block.rows >= 2 * batching.least_rows:
        start = block.origin + read(block.column_offsets, 0)
        lead = quotient(to_boundary(start, batching.least_rows * row_stride), row_stride)
    while done < block.rows:
        rows = block.rows - done
        if rows >= batch_rows + batching.least_rows:
            rows = batch_rows
        gathering.source, gathering.rows = block.origin + done * row_stride, rows
        if lead:  # a whole tile is gathered, and its last rows again with the next batch
            gathering.rows, rows, lead = batching.least_rows, lead, 0
        storing.row_offsets, storing.rows = scratch + _ROW_OFFSETS + done * WORD, rows
        if not store:
            gathering.target, gathering.row_offsets = block.destination, storing.row_offsets
        first_target, layer = gathering.target, 0
        while layer < block.layers:  # several layers occur only if the block is a single batch
            call(gather, gathering)
            gathering.source += program.layers.source_stride
            gathering.target += rows * batching.pitch * program.source_size
            layer += 1
        gathering.target = first_target

        elements = (block.layers * rows - 1) * batching.pitch
        elements += block.gathered_columns * unit_elements
        elements += to_boundary(elements, GRANULE)
        if stages.convert:
            call(stages.convert, scratch + _FRONT, scratch + _BACK, elements, 0)
        if stages.convert_again:
            call(stages.convert_again, scratch + _BACK, scratch + _FRONT, elements, 0)
        if batching.is_one_stretch:
            storing.rows, storing.size = 1, block.layers * rows * row_bytes
        if store:
            call(store, storing)
        done += rows


@subroutine
def _look_ahead(
    block: _StagedBlock, following: _StagedBlock, program: StagedCopy, scratch: int
) -> None:
    lookahead, group = Lookahead(scratch + _LOOKAHEAD), program.span_columns
    lookahead.pace = lookahead.credit = 0
    if not group:
        return
    size = (following.rows - 1) * program.rows.source_stride
    size += following.units * program.units.source_stride
    size += (following.layers - 1) * program.layers.source_stride
    table, spans = following.column_offsets, following.gathered_columns
    if group > 1:
        first, table = quotient(following.column, group), scratch + _SPAN_OFFSETS
        spans = quotient(following.column + spans - 1, group) + 1 - first
        tabulate(table, program.columns.loops + LOOP_BYTES, SOURCE, first, spans)
        size += (group - 1) * read(program.columns.loops, SOURCE)
    elif following.origin == block.origin and following.column == block.column + block.columns:
        cached = smaller(block.gathered_columns - block.columns, spans - 1)
        table, spans = table + cached * WORD, spans - cached
    lines = aim(lookahead, following.origin, table, spans, size, program.units.blocks > 1)
    units = block.layers * block.rows * block.columns * block.units
    stored = units * program.unit_elements * program.target_size
    lookahead.pace = quotient(lines * COST * LINE, stored)


@subroutine
def _prepare(program: StagedCopy, scratch: int) -> None:
    """Write what is the same for all blocks."""
    stages, batching, lookahead = program.stages, program.batching, Lookahead(scratch + _LOOKAHEAD)

    gathering = Gathering(scratch + _GATHERING)
    gathering.row_stride, gathering.step = program.rows.source_stride, stages.gather_step
    gathering.table = stages.gather_table
    gathering.lookahead, lookahead.spare_offsets = lookahead, scratch + _SPARE_OFFSETS
    if stages.store:
        rows = smaller(batching.rows + batching.least_rows, program.rows.total)
        tabulate(scratch + _STAGED_OFFSETS, batching.staged_loops, TARGET, 0, rows)

    storing = Storing(scratch + _STORING)
    storing.staged = scratch + (_BACK if stages.convert and not stages.convert_again else _FRONT)
    storing.pitch, storing.step = batching.pitch * program.staged_size, stages.store_step
    storing.spare_line, storing.lookahead = scratch + _SPARE_LINE, lookahead


@kernel
def staged() -> Callable[..., int]:
    def work(
        program: StagedCopy, source: int, target: int, scratch: int, first: int, last: int
    ) -> int:
        _prepare(program, scratch)
        block, following = _StagedBlock(scratch + _BLOCK), _StagedBlock(scratch + _OTHER_BLOCK)
        block.column_offsets = scratch + _COLUMN_OFFSETS
        following.column_offsets = scratch + _OTHER_COLUMN_OFFSETS
        block.column = following.column = tabulated_row = tabulated_rows = -1
        is_ragged = to_boundary(target | program.misalignment, LINE)
        overlaps = program.overlap and is_ragged and not to_boundary(target, program.target_size)

        # A turn of this loop finds a block, and copies the one that the turn before found.
        index = first
        while index <= last:
            if index < last:
                _locate(following, index, program, source, target)
            if index > first:
                _look_ahead(block, following if index < last else block, program, scratch)
                if block.row != tabulated_row or block.rows > tabulated_rows:
                    tabulate(
                        scratch + _ROW_OFFSETS, program.rows.loops, TARGET, block.row, block.rows
                    )
                    tabulated_row, tabulated_rows = block.row, block.rows
                _copy(block, program, scratch, block.column if overlaps else 0)
            block, following = following, block
            index += 1
        return 0

    return work
