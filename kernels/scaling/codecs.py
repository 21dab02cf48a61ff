"""How codes are stored, and how their scales are chosen. This module does not load LLVM."""

from typing import NamedTuple

from xlarray.kernels.formats import FLOAT32, Format
from xlarray.kernels.primitives.records import Record

# For each code of a unit, the nibble that holds it, counted from the low one of the first byte.
LOW_FIRST, HIGH_FIRST, EVENS_FIRST = (0, 1), (1, 0), (0, 4, 1, 5, 2, 6, 3, 7)


class Codes(NamedTuple):
    """A value is `(code - zero point) * scale`."""

    format: Format
    nibbles: tuple[int, ...] = ()  # if empty, each code has a byte
    is_offset: bool = False  # whether a signed code is stored plus half of its range
    has_zero_points: bool = False
    has_levels: bool = False  # whether a code stands for its entry in a table

    @property
    def stored_bits(self) -> int:
        return 4 if self.nibbles else 8


class ScaleRule(NamedTuple):
    """A scale is a quotient, rounded to its format, unless a rounding makes it a power of two."""

    format: Format = FLOAT32
    rounding: str | None = None  # "floor", "nearest" or "ceil"
    is_full_range: bool = False  # whether the peak maps to half a step beyond the largest integer


class ScalingParameters(Record):
    """These parameters are passed at run time, since they differ between arrays of one shape."""

    zero_points: int  # how far each zero point lies from its scale, in bytes
    # The bits of two f32. A stored scale is multiplied by the one and divided by the other.
    multiplier: int
    divisor: int
    levels: int  # the first bytes of 16 f32, then their second bytes, and so on
    groups: int  # 0, or a table of int64 with the index of each column's scale
