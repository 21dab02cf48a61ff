"""Scans of a dense block, by which a conversion is judged."""

import math
import struct
import sys

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source
from xlarray.engine.buffers import Buffer
from xlarray.engine.operations.comparing import count_between
from xlarray.engine.views import View
from xlarray.kernels.formats import FLOAT32, FLOAT64, Format, Kind, Specials


def count_zeros(block: Buffer, form: Format) -> int:
    if form.specials is Specials.FNU:
        return 0
    return count_near_zero(block, form, 0)


def count_near_zero(block: Buffer, form: Format, steps: int) -> int:
    """Count the numbers that are at most so many codes away from zero."""
    if form.kind is not Kind.FLOAT:
        return count_between(block, form.size, -1, -steps * (form.kind is Kind.SIGNED), steps)
    found = count_between(block, form.size, form.magnitude_mask, 0, steps)
    return found - count_nans(block, form) if form.specials is Specials.FNUZ else found


def count_not_finite(block: Buffer, form: Format) -> int:
    if form.specials in (Specials.NONE, Specials.FNUZ, Specials.FNU):
        return count_nans(block, form)
    mask = form.magnitude_mask
    return count_between(block, form.size, mask, form.largest_code + 1, mask)


def count_nans(block: Buffer, form: Format) -> int:
    if form.specials is Specials.NONE:
        return 0
    if form.specials is Specials.IEEE:
        mask = form.magnitude_mask
        return count_between(block, form.size, mask, form.largest_code + 2, mask)
    mask = form.magnitude_mask if form.specials is Specials.FN else -1
    return count_between(block, form.size, mask, form.nan_code, form.nan_code)


def count_beyond(wide: Buffer, form: Format) -> int:
    """Count the finite f64 that overflow a format which has neither infinity nor NaN."""
    count = 0
    for first in _first_to_overflow(form):
        last = math.copysign(sys.float_info.max, first)
        count += count_between(wide, FLOAT64.size, -1, _bits(first), _bits(last))
    return count


def sum_squares(before: NDArray[np.float32], after: NDArray[np.float32]) -> tuple[float, float]:
    """Sum the squares of some values, and those of their errors."""
    from xlarray.engine.operations.distances import measure_stretches

    view = View(FLOAT32, before.shape, (1,))
    first, second = (Source(view, Buffer.borrow(one), FLOAT32) for one in (before, after))
    found = measure_stretches(first, second, view.count, None)
    return found.squares.item(), found.error_squares.item()


def _first_to_overflow(form: Format) -> tuple[float, float]:
    if form.kind is Kind.FLOAT:
        # Half a step beyond the largest value, whose odd code loses the tie.
        steps = (2 << form.mantissa_bits) - 1
        first = form.largest_value / steps * (steps + 0.5)
        return -first, first
    least = -(2.0 ** (form.bits - 1)) if form.kind is Kind.SIGNED else 0.0
    return min(least - 1, math.nextafter(least, -math.inf)), least + 2.0**form.bits


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)
