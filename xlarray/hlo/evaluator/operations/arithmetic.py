"""These are the functions in which XLA and NumPy differ, or that NumPy lacks.

Each takes arrays of one working type. Those with a `bits` argument also serve integers narrower
than a byte, which arrive extended to one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, bits_of
from xlarray.kernels.formats import Format

# Integers.


def integer_divide(x: Array, y: Array) -> Any:
    """Divide towards zero. Dividing by zero gives all ones; the least value over -1 is itself."""
    return np.where(y == 0, ~np.zeros((), x.dtype), (x - np.fmod(x, y)) // y)


def integer_remainder(x: Array, y: Array) -> Any:
    return np.where(y == 0, x, np.fmod(x, y))


def integer_power(x: Array, y: Array) -> Any:
    """Raise to a power, wrapping. A negative power truncates to 0 unless the base is 1 or -1."""
    is_negative = y < 0
    power = np.power(x, np.where(is_negative, y & 1, y))
    return np.where(is_negative & (np.abs(x) != 1), np.zeros((), x.dtype), power)


def _unsigned(x: Array, bits: int) -> Any:
    return bits_of(x) if bits >= 8 else bits_of(x) & ((1 << bits) - 1)


def multiply_high(x: Array, y: Array, bits: int) -> Any:
    """Return the upper half of the double-width product."""
    if bits < 64:
        wide = np.multiply(x, y, dtype=f"{x.dtype.kind}8")
        return wide >> bits
    (a, b), (c, d) = (divmod(bits_of(each), 1 << 32) for each in (x, y))
    middle = a * d + ((b * d) >> 32)
    high = (a * c + (middle >> 32) + ((b * c + (middle & 0xFFFFFFFF)) >> 32)).view(x.dtype)
    # Read as unsigned, a negative factor is 2**64 too large.
    return high - np.where(x < 0, y, 0) - np.where(y < 0, x, 0)


# NumPy defines a shift by the width or more as XLA does: every bit is shifted out.
def shift_left(x: Array, amount: Array, bits: int) -> Any:
    return (bits_of(x) << _unsigned(amount, bits)).view(x.dtype)


def shift_right_logical(x: Array, amount: Array, bits: int) -> Any:
    return (_unsigned(x, bits) >> _unsigned(amount, bits)).view(x.dtype)


def shift_right_arithmetic(x: Array, amount: Array, bits: int) -> Any:
    """Shift right and copy the top bit, even in an unsigned type."""
    signed, spare = f"i{x.itemsize}", 8 * x.itemsize - bits
    extended = (x.view(signed) << spare) >> spare
    return (extended >> np.minimum(_unsigned(amount, bits), bits - 1).view(signed)).view(x.dtype)


def population_count(x: Array, bits: int) -> Any:
    return np.bitwise_count(_unsigned(x, bits))


def count_leading_zeros(x: Array, bits: int) -> Any:
    smeared = _unsigned(x, bits)
    for step in range(bits.bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    return bits - np.bitwise_count(smeared)


# Floats.


def _extremum(choose: np.ufunc, merge: np.ufunc) -> Callable[[Array, Array], Any]:
    def extremum(x: Array, y: Array) -> Any:
        # NumPy's choice between 0 and -0 depends on the machine. Other equal values share bits.
        result, is_tie = choose(x, y), x == y
        if not is_tie.any():
            return result
        return np.where(is_tie, merge(bits_of(x), bits_of(y)).view(x.dtype), result)

    return extremum


float_maximum = _extremum(np.maximum, np.bitwise_and)
float_minimum = _extremum(np.minimum, np.bitwise_or)


def float_sign(x: Array) -> Any:
    return np.copysign(np.sign(x), x)


def round_away_from_zero(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def rsqrt(x: Array) -> Any:
    return 1 / np.sqrt(x)


def logistic(x: Array) -> Any:
    # The exponential of a large negative number would overflow where the result is still above 0.
    is_negative = x.real < 0
    small = np.exp(np.where(is_negative, x, -x))
    return np.where(is_negative, small, 1) / (1 + small)


def multiply_add(x: Array, y: Array, z: Array) -> Any:
    return x * y + z


def log_gamma(x: Array) -> Any:
    def of(value: float) -> float:
        try:
            return math.lgamma(value)
        except (OverflowError, ValueError):  # too large, or at a pole
            return math.inf

    return np.vectorize(of, otypes=[np.float64])(x)


def digamma(x: Array) -> Any:
    """Reflect x to the right of 1/2, then shift it by 16, where an asymptotic series holds."""
    is_reflected = x < 0.5
    z = np.where(is_reflected, 1 - x, x)
    far = z + 16
    series = np.polyval([1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0], far**-2)
    value = np.log(far) - 0.5 / far - series - sum(1 / (z + step) for step in range(16))
    fraction = x - np.rint(x)
    reflected = np.where(fraction == 0, np.nan, value - np.pi / np.tan(np.pi * fraction))
    return np.where(is_reflected, reflected, value)


_ERF_STEPS, _ERF_END = 256, 6  # beyond the end, erf rounds to 1 in f64


@functools.cache
def _erf_series() -> Array:
    """Tabulate erf: row n has its nth Taylor coefficient at each multiple of the step."""
    points = np.arange(_ERF_STEPS * _ERF_END + 1) / _ERF_STEPS
    rows = [np.array(list(map(math.erf, points))), 2 / math.sqrt(math.pi) * np.exp(-(points**2))]
    for n in range(5):  # from y'' = -2xy'
        rows.append(-2 * ((n + 1) * points * rows[n + 1] + n * rows[n]) / ((n + 1) * (n + 2)))
    return np.array(rows)


def erf(x: Array) -> Any:
    """Sum a short Taylor series around the nearest point of a table."""
    size = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(np.fmin(size, _ERF_END) * _ERF_STEPS)
    offset, index = size - nearest / _ERF_STEPS, nearest.astype(np.intp)
    *lower, highest = _erf_series()[: 4 if x.itemsize == 4 else None]
    total = highest.take(index)
    for coefficients in reversed(lower):
        total *= offset
        total += coefficients.take(index)
    return np.copysign(total, x)


def reduce_precision(x: Array, form: Format, exponent_bits: int, mantissa_bits: int) -> Any:
    """Round IEEE floats to fewer bits, ties to even. Their subnormals become zeros."""
    original = bits_of(x)
    sign, magnitude = original & form.sign_bit, original & form.magnitude_mask
    infinity = form.largest_code + 1
    is_nan = magnitude > infinity
    if (dropped := form.mantissa_bits - mantissa_bits) > 0:
        half = (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1)
        magnitude = ((magnitude + half) >> dropped) << dropped
    if exponent_bits < form.exponent_bits:
        exponent, bias = magnitude >> form.mantissa_bits, (1 << (exponent_bits - 1)) - 1
        magnitude = np.where(exponent > form.bias + bias, infinity, magnitude)
        magnitude = np.where(exponent <= form.bias - bias, 0, magnitude)
    return np.where(is_nan, original, sign | magnitude).view(x.dtype)


def total_order(x: Array, form: Format) -> Any:
    """Map floats to integers that order them as -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    if not form.sign_bit:
        return bits_of(x)
    magnitude = (bits_of(x) & form.magnitude_mask).view(f"i{x.itemsize}")
    return np.where(bits_of(x) & form.sign_bit, ~magnitude, magnitude)


# Complex numbers.


def make_complex(real: Array, imaginary: Array) -> Array:
    # `real + 1j * imaginary` would turn an infinite part into a NaN.
    dimensions = np.broadcast_shapes(real.shape, imaginary.shape)
    result = np.empty(dimensions, f"c{2 * real.itemsize}")
    result.real, result.imag = real, imaginary
    return result


def complex_log1p(z: Array) -> Any:
    """Compute log(1 + z). NumPy adds 1 first, which loses the real part of a small number."""
    near_zero = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
    real = np.where(np.abs(z) < 0.5, near_zero, np.log(np.abs(1 + z)))
    return make_complex(real, np.arctan2(z.imag, 1 + z.real))


def complex_atan2(y: Array, x: Array) -> Any:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
