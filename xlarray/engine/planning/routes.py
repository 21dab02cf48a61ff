"""A route lists the converters that take one format to another.

Pairs with a common type get a kernel of their own. The others pass through a format that holds
the source exactly, so they still round once, and share their two kernels with many other pairs.
"""

from typing import NamedTuple

from xlarray.kernels.formats import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, Format, Kind, Rounding


class ConversionStep(NamedTuple):
    source: Format
    target: Format
    rounding: Rounding = Rounding.NEAREST


def route(source: Format, target: Format, saturate: bool) -> tuple[ConversionStep, ...]:
    """Return up to two conversions. Even a plain copy needs one if it has spare bits to clear."""
    saturate = saturate and target.part.kind is Kind.FLOAT
    rounding = Rounding.SATURATE if saturate else Rounding.NEAREST
    if source == target and not saturate:
        return (ConversionStep(source, target),) if source.has_spare_bits else ()
    middle = _middle(source, target)
    if middle in (source, target):
        return (ConversionStep(source, target, rounding),)
    # No format holds every 64-bit integer. Rounding to odd keeps what the real rounding needs.
    first = Rounding.ODD if source.bits == 64 and middle == FLOAT64 else Rounding.NEAREST
    return ConversionStep(source, middle, first), ConversionStep(middle, target, rounding)


def _middle(source: Format, target: Format) -> Format:
    is_float = source.part.kind is Kind.FLOAT
    if (is_float and source.bits >= 16) or target.part in (FLOAT32, FLOAT64):
        return source
    if not is_float and target.kind is not Kind.FLOAT:
        return INT64 if 64 in (source.bits, target.bits) else INT32
    return {1: BFLOAT16, 2: FLOAT32}.get(source.size, FLOAT64)
