"""The kernel that takes a tile of rows through the steps, group by group."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel
from xlarray.kernels.primitives.environment import IEEE_MODE, swap_float_mode
from xlarray.kernels.primitives.memory import call, quotient, read, smaller
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.program import LINE
from xlarray.kernels.scaling.codecs import ScalingParameters

SCALE = 4  # bytes
STRIP = 4096  # the most columns at a time: their scales stay in the first-level cache
AREA = SCALE * STRIP + 16 * LINE  # the steps have four of these in scratch memory
_GROUP = 4 * AREA
_LEAST_AHEAD = 4096


class Sweep(Record):
    """A sweep names a tile of rows, and the steps to take. A step whose address is 0 is skipped."""

    measure: int
    measure_negative: int  # writes where the zero points will go
    choose: int
    apply: int
    rows: int
    # Each row's offset in the source, in the target and among the scales, band after band.
    source_rows: int
    target_rows: int
    scale_rows: int
    columns: int
    width: int  # of a block
    phase: int  # how far into its block the first column is
    source_bits: int  # of one element
    target_bits: int


class Group(Record):
    """A group is a range of columns of a band, counted from the start of the band's first block."""

    source: int
    source_rows: int
    target: int
    target_rows: int
    height: int
    start: int
    limit: int
    width: int
    scales: int
    ahead: int  # how far to prefetch
    parameters: ScalingParameters


@kernel
def sweeper() -> Callable[..., int]:
    def sweep(
        tile: Sweep,
        source: int,
        target: int,
        scales: int,
        scratch: int,
        parameters: ScalingParameters,
    ) -> int:
        mode, group = swap_float_mode(IEEE_MODE), Group(scratch + _GROUP)
        width, phase, bits = tile.width, tile.phase, tile.source_bits
        group.source = source - ((phase * bits) >> 3)
        group.target = target - ((phase * tile.target_bits) >> 3)
        group.width, group.parameters, end = width, parameters, phase + tile.columns
        step = width if width > STRIP else quotient(STRIP, width) * width
        row = 0
        while row < tile.rows:
            offset, height = read(tile.scale_rows, row), 1
            while row + height < tile.rows and read(tile.scale_rows, row + height) == offset:
                height += 1
            group.source_rows = tile.source_rows + row * WORD
            group.target_rows = tile.target_rows + row * WORD
            group.height, group.scales = height, scales + offset
            start, limit = phase, step
            while start < end:
                group.start, group.limit = start, smaller(limit, end)
                ahead = ((limit - start) * bits) >> 3
                if limit >= end:
                    ahead = ((height * tile.columns - (start - phase)) * bits) >> 3
                group.ahead = ahead if tile.measure and ahead > _LEAST_AHEAD else _LEAST_AHEAD
                if tile.measure:
                    call(tile.measure, group, group.scales, scratch)
                if tile.measure_negative:
                    call(
                        tile.measure_negative, group, group.scales + parameters.zero_points, scratch
                    )
                if tile.choose:
                    first = quotient(start, width)
                    count = quotient(group.limit - 1, width) + 1 - first
                    call(tile.choose, group.scales + first * SCALE, count, scratch, parameters)
                if tile.apply:
                    call(tile.apply, group, scratch)
                start, limit = limit, limit + step
            row += height
        swap_float_mode(mode)
        return 0

    return sweep
