"""Recipes that take a record's scale straight from its extreme values."""

import math
from itertools import pairwise

from xlarray.kernels.codecs.codec import Block
from xlarray.kernels.codecs.lanes import Floats, Mask, where
from xlarray.kernels.codecs.searches import extremes, peak
from xlarray.kernels.formats import FLOAT32
from xlarray.kernels.primitives.vectors import Vector

_ALMOST_HALF = FLOAT32.power_of_two(-1) - 1  # the bits of the largest f32 below 0.5
_MANTISSA = (1 << FLOAT32.mantissa_bits) - 1


def _reciprocal(scale: Floats) -> tuple[Floats, Mask]:
    """Return the reciprocal, and a mask of where it overflows.

    There the result is 0, since ggml's codes are all zero.
    """
    inverse = scale.reciprocal()
    overflows = abs(inverse).equals(math.inf)
    return where(overflows, 0, inverse), overflows


def _magnitude(block: Block) -> Floats:
    most = block.values.variable(0)
    for i in block.values.indices():
        most.value = abs(block.values[i]).at_least(most.value)
    return most.value


def by_peak(block: Block) -> None:
    """Map the value of the largest magnitude to the lowest code. Ties round up."""
    zero, scale = block.codec.zero, peak(block.values) / -block.codec.zero
    inverse, overflows = _reciprocal(scale)
    offset = where(overflows, 0, zero + 0.5)
    block.put_half("d", scale)
    block.put(
        "codes", block.values, lambda x: (x * inverse + offset).at_most(2 * zero - 1).integers
    )


def by_range(block: Block) -> None:
    top, (least, most) = block.codec.codes[-1], extremes(block.values)
    scale = (most - least) / top
    inverse, _ = _reciprocal(scale)
    block.put_half("d", scale)
    block.put_half("min", least)
    block.put("codes", block.values, lambda x: ((x - least) * inverse + 0.5).at_most(top).integers)


def by_magnitude(block: Block) -> None:
    """Map the largest magnitude to the highest code. Ties round away from zero."""
    scale = _magnitude(block) / block.codec.codes[-1]
    inverse, _ = _reciprocal(scale)

    def code(x: Floats) -> Vector:
        half = Floats.of_bits((x.bits & FLOAT32.sign_bit) | _ALMOST_HALF)
        return (x * inverse + half).integers & 0xFF

    block.put_half("d", scale)
    block.put("codes", block.values, code)


def by_exponent(block: Block) -> None:
    """Scale by a power of two that takes the peak to between 8 and 16. Ties round toward zero."""
    magnitude = _magnitude(block)
    exponent = where(magnitude > 0, _floor_of_log2(magnitude) + (128 - 3), 0).integers & 0xFF
    scale = Floats.of_bits(power_of_two(exponent))
    positive = block.codec.levels[:8]
    bounds = [scale * low + (scale * high - scale * low) * 0.5 for low, high in pairwise(positive)]

    def code(x: Floats) -> Vector:
        index = x.bits.constant(0)
        for bound in bounds:
            index -= Vector(x.builder, (abs(x) > bound).value).resize(32, signed=True)
        return index.where(Vector(x.builder, (x < -bounds[0]).value), index + len(positive))

    block.put_word("d", exponent)
    block.put("codes", block.values, code)


def power_of_two(exponent: Vector) -> Vector:
    """Return the bits of the f32 2**(exponent - 128)."""
    normal = (exponent - 1) << FLOAT32.mantissa_bits
    subnormal = (exponent + 1) << (FLOAT32.mantissa_bits - 2)
    return normal.where(exponent.compare("<", 2), subnormal)


def _floor_of_log2(x: Floats) -> Floats:
    """Return floor(log2(x)), with the logarithm first rounded to f32.

    Just below a power of two, that rounds up to a whole number.
    """
    is_small = x < 2.0**-64
    bits = where(is_small, x * 2.0**64, x).bits
    above = Floats.of_integers((bits >> FLOAT32.mantissa_bits) - (FLOAT32.bias - 1))
    above -= where(is_small, 64, 0)
    shortfall = Floats.of_bits((bits & _MANTISSA) | FLOAT32.power_of_two(-1)) - 1
    return where((above + shortfall * math.log2(math.e)).equals(above), above, above - 1)
