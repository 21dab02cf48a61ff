"""Kernels that collect one block of a strided source into contiguous rows.

They move *cells* of `width` bytes and never look inside one. None touches a byte outside the
block's first and last cell: a ragged end is one more vector that overlaps the one before, so the
planner only asks for vectors that fit in a unit.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.convert import along_a_run
from xlarray.kernels.copying.lookahead import Lookahead
from xlarray.kernels.primitives.memory import read
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, join


class Gathering(Record):
    """A gathering is a gatherer's argument: `rows` x `columns` units of `size` bytes.

    Unit (r, c) starts at source + column_offsets[c] + r * row_stride, and goes to
    target + row_offsets[r] + c * size.
    """

    source: int
    column_offsets: int
    columns: int
    row_stride: int
    rows: int
    size: int
    step: int  # between the runs of an interleaved unit, or the elements of a packed one
    table: int  # for `shuffling`
    target: int
    row_offsets: int
    lookahead: Lookahead


def _each_vector(piece: int, emit: Callable[..., None]) -> Callable[..., int]:
    """Build a gatherer in which `emit` moves `piece` bytes of a unit at a time."""
    gather_vector = primitive(emit)

    def gather(job: Gathering) -> int:
        rows, size, step = job.rows, job.size, job.step
        target, row_offsets, row_stride = job.target, job.row_offsets, job.row_stride
        last = size - piece
        for column in range(job.columns):
            origin = job.source + read(job.column_offsets, column)
            for row in range(rows):
                destination = target + read(row_offsets, row) + column * size
                done = 0
                while done < last:
                    gather_vector(origin, done, step, destination + done)
                    done += piece
                gather_vector(origin, last, step, destination + last)
                origin += row_stride
        return 0

    return gather


def _each_unit(size: int, emit: Callable[..., None]) -> Callable[..., int]:
    """Build a gatherer for units of a single piece, which need no inner loop."""
    gather_unit = primitive(emit)

    def gather(job: Gathering) -> int:
        columns, column_offsets = job.columns, job.column_offsets
        for row in range(job.rows):
            origin = job.source + row * job.row_stride
            destination = job.target + read(job.row_offsets, row)
            for column in range(columns):
                gather_unit(
                    origin + read(column_offsets, column), 0, 0, destination + column * size
                )
        return 0

    return gather


@kernel
def runs(piece: int) -> Callable[..., int]:
    """Gather units that are contiguous in the source."""

    def emit(builder: Builder, origin: Value, done: Value, step: Value, destination: Value) -> None:
        Vector.load(builder, builder.add(origin, done), 8, piece).store(destination)

    return _each_vector(piece, emit)


@kernel
def short_runs(piece: int) -> Callable[..., int]:
    """Gather contiguous units of more than one piece and at most two, such as RGB pixels.

    Most are moved as two pieces at once. What that reads beyond the unit lies before the end of
    the next row's, and what it writes beyond is overwritten by the next column.
    """

    def mover(size: int) -> Callable[..., int]:
        return primitive(lambda builder, at, to: Vector.load(builder, at, 8, size).store(to))

    move_one, move_two = mover(piece), mover(2 * piece)

    def gather(job: Gathering) -> int:
        rows, size, row_offsets, row_stride = job.rows, job.size, job.row_offsets, job.row_stride
        for column in range(job.columns):
            origin = job.source + read(job.column_offsets, column)
            target, row = job.target + column * size, 0
            loose_rows = rows - 1 if column + 1 < job.columns and row_stride >= size else 0
            while row < loose_rows:
                move_two(origin, target + read(row_offsets, row))
                origin, row = origin + row_stride, row + 1
            while row < rows:
                destination = target + read(row_offsets, row)
                move_one(origin, destination)
                move_one(origin + size - piece, destination + size - piece)
                origin, row = origin + row_stride, row + 1
        return 0

    return gather


def _pick(builder: Builder, first: Value, width: int, stride: int, lanes: int) -> Vector:
    """Load every `stride`-th cell, from `first` on."""
    if stride == 0:
        return Vector.load(builder, first, 8 * width, 1).shuffle([0] * lanes)
    spacing, lowest = abs(stride), min(0, (lanes - 1) * stride)
    # The last load is pulled back, so that it ends with the last cell that is wanted.
    starts = [index * lanes for index in range(spacing)]
    starts[-1] -= spacing - 1
    loads = [Vector.load(builder, first, 8 * width, lanes, (lowest + s) * width) for s in starts]
    wanted = (lane * stride - lowest for lane in range(lanes))
    last_load = (spacing - 1) * lanes
    picks = (cell + spacing - 1 if cell >= last_load else cell for cell in wanted)
    return join(loads).shuffle(picks)


@kernel
def strided(width: int, stride: int, piece: int, is_single: bool) -> Callable[..., int]:
    """Gather every `stride`-th cell: a broadcast (0), a reversal (-1) or an RGB channel (3)."""

    def emit(builder: Builder, origin: Value, done: Value, step: Value, destination: Value) -> None:
        first = builder.add(origin, builder.mul(done, INT64(stride)))
        _pick(builder, first, width, stride, piece // width).store(destination)

    return _each_unit(piece, emit) if is_single else _each_vector(piece, emit)


@kernel
def picker(width: int, stride: int, piece: int, streaming: bool) -> Callable[..., int]:
    """Pick cells like `strided`, but with a converter's arguments, for a direct copy."""
    lanes = piece // width

    def pick(builder: Builder, origin: Value) -> Vector:
        return _pick(builder, origin, width, stride, lanes)

    return along_a_run(pick, lanes, stride * width, width, streaming)


@kernel
def interleaved(width: int, ways: int, piece: int) -> Callable[..., int]:
    """Gather a cell from each of `ways` runs in turn, as from planes to RGB or rows to pairs."""
    lanes = piece // width

    def emit(builder: Builder, origin: Value, done: Value, step: Value, destination: Value) -> None:
        first = builder.add(origin, builder.udiv(done, INT64(ways)))
        starts = (builder.add(first, builder.mul(step, INT64(way))) for way in range(ways))
        loads = [Vector.load(builder, start, 8 * width, lanes) for start in starts]
        picks = (way * lanes + lane for lane in range(lanes) for way in range(ways))
        join(loads).shuffle(picks).store(destination)

    return _each_vector(piece * ways, emit)


@kernel
def cells(width: int) -> Callable[..., int]:
    """Gather single cells from anywhere. This is the fallback when no vector fits."""

    def emit(builder: Builder, origin: Value, done: Value, step: Value, destination: Value) -> None:
        Vector.load(builder, origin, 8, width).store(destination)

    return _each_unit(width, emit)
