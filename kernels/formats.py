"""A format says how an element's bits encode its value. Kernels know no more of a type.

This module does not load LLVM, so the table of element types can be written in its terms.
"""

from __future__ import annotations

import math
import struct
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    BOOLEAN = "boolean"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    COMPLEX = "complex"


class Specials(StrEnum):
    """A float's specials say which bit patterns are not ordinary numbers."""

    IEEE = "ieee"  # the top exponent holds infinity and the NaNs
    FN = "fn"  # no infinity; a magnitude of all ones is NaN
    FNUZ = "fnuz"  # no infinity and no -0, whose pattern is the one NaN
    FNU = "fnu"  # powers of two only: no sign, no zero; all ones is NaN
    NONE = "none"  # every pattern is a number


class Rounding(StrEnum):
    """A rounding says what a conversion to a float does with a value that the target cannot
    hold.
    """

    NEAREST = "nearest"
    SATURATE = "saturate"  # to nearest, but overflow gives the largest finite value
    ODD = "odd"  # 64-bit integers to f64 only: leaves a later rounding to nearest exact


class Format(NamedTuple):
    """A format is an element's encoding. A complex format's float fields describe each of its two
    parts.
    """

    kind: Kind
    bits: int
    exponent_bits: int = 0
    mantissa_bits: int = 0
    bias: int = 0
    specials: Specials = Specials.NONE

    @property
    def size(self) -> int:
        """Return the bytes of one unpacked element."""
        return (self.bits + 7) // 8

    @property
    def has_spare_bits(self) -> bool:
        return self.bits < 8

    @property
    def part(self) -> Format:
        """Return the format of a real or imaginary part. A real format is its own part."""
        if self.kind is Kind.COMPLEX:
            return self._replace(kind=Kind.FLOAT, bits=self.bits // 2)
        return self

    @property
    def magnitude_mask(self) -> int:
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @property
    def sign_bit(self) -> int:
        return 0 if self.specials is Specials.FNU else self.magnitude_mask + 1

    @property
    def largest_code(self) -> int:
        """Return the bits of the largest finite value. Overflow gives the next code."""
        reserved = {Specials.IEEE: 1 << self.mantissa_bits, Specials.FN: 1, Specials.FNU: 1}
        return self.magnitude_mask - reserved.get(self.specials, 0)

    @property
    def largest_value(self) -> float:
        """Return the largest finite value of a float or a signed integer."""
        if self.kind is Kind.SIGNED:
            return float((1 << (self.bits - 1)) - 1)
        field, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + mantissa / (1 << self.mantissa_bits), field - self.bias)

    @property
    def nan_code(self) -> int:
        """Return the bits that a positive NaN becomes. In a format without NaN, that is -0."""
        if self.specials is Specials.IEEE:
            return (self.largest_code + 1) | (1 << (self.mantissa_bits - 1))
        return self.largest_code + 1

    def power_of_two(self, exponent: int) -> int:
        """Return the bits of 2**exponent."""
        field = exponent + self.bias
        return field << self.mantissa_bits if field > 0 else 1 << (self.mantissa_bits + field - 1)


def floating(
    exponent_bits: int,
    mantissa_bits: int,
    specials: Specials = Specials.IEEE,
    bias: int | None = None,
) -> Format:
    """Make a float format, with IEEE 754's bias unless another is given."""
    sign_bits = 0 if specials is Specials.FNU else 1
    bits = sign_bits + exponent_bits + mantissa_bits
    if bias is None:
        bias = (1 << (exponent_bits - 1)) - 1
    return Format(Kind.FLOAT, bits, exponent_bits, mantissa_bits, bias, specials)


def float_bits(number: float) -> int:
    """Return the bits of a number as an f32."""
    return int.from_bytes(struct.pack("<f", number), "little")


def complex_of(part: Format) -> Format:
    return part._replace(kind=Kind.COMPLEX, bits=2 * part.bits)


# The formats that processors compute in, through which all others are converted.
BYTE = Format(Kind.UNSIGNED, 8)
INT32 = Format(Kind.SIGNED, 32)
INT64 = Format(Kind.SIGNED, 64)
BFLOAT16 = floating(8, 7)
FLOAT16 = floating(5, 10)
FLOAT32 = floating(8, 23)
FLOAT64 = floating(11, 52)
