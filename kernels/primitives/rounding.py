"""Conversions between floats are generated from the two formats' fields.

Every float is first widened, exactly, to a *carrier*: bf16, f32 or f64, whichever is the narrowest
that holds it. Narrow lanes matter, since twice as many fit in a register. From the carrier:

- A normal result is rounded in integers: add just under half a step and the last kept bit, which
  breaks ties to even, then shift. A carry runs into the exponent by itself.
- A subnormal result is rounded by one float addition, of a number whose last place is worth one
  subnormal step. Each method errs low outside its own range, so the larger answer is the right one.
- On the way to 8 bits or fewer, f32 is cut to bf16 with a sticky last bit ("round to odd"). At
  least two spare bits remain, so the one real rounding sees the same side of every tie.

A NaN keeps its sign and loses its payload, so results do not depend on the processor.
"""

from xlarray.kernels.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Format,
    Specials,
    float_bits,
)
from xlarray.kernels.machine import HAS_HALF_CONVERSION
from xlarray.kernels.primitives.vectors import Vector

_CARRIERS = BFLOAT16, FLOAT32, FLOAT64
# Adding this f32 rounds to the nearest even integer, and leaves that in the low bits.
ROUNDER = float_bits(1.5 * 2**23)


def convert_float(bits: Vector, source: Format, target: Format, *, saturate: bool) -> Vector:
    if source == target and source.specials is Specials.IEEE:
        return _settle(bits, target, saturate)
    if target in _CARRIERS and (target.bits > source.bits):
        wide = widen(bits, source, target)
        # A narrow source was decoded in software, which leaves no payloads to clear.
        return wide if source.size == 1 and not saturate else _settle(wide, target, saturate)

    carrier = FLOAT32 if FLOAT16 in (source, target) else BFLOAT16
    carrier = source if source.bits > carrier.bits else carrier
    bits = widen(bits, source, carrier)
    if target == FLOAT32 or ((carrier, target) == (FLOAT32, FLOAT16) and HAS_HALF_CONVERSION):
        return _settle(bits.float_resize(target.bits), target, saturate)
    if (carrier, target) == (FLOAT32, BFLOAT16) and not saturate:
        # The commonest pair has one exponent range, so only a NaN needs more than the addition.
        rounded = (_round_upper_half(bits) >> 16).resize(16)
        return rounded.unless_any(bits.has_nan(), lambda: _round(bits, carrier, target, False))
    if carrier == FLOAT32 and target.size == 1:
        bits, carrier = _sticky_upper_half(bits), BFLOAT16
    if target.specials is Specials.FNU:
        return _round_to_power_of_two(bits, carrier, target, saturate)
    return _round(bits, carrier, target, saturate)


def pair_as_bfloat16(even: Vector, odd: Vector) -> Vector:
    """Round two vectors of f32 to bf16, and interleave them. No NaN may have a payload."""
    halves = (_round_upper_half(even) >> 16).regroup(16), _round_upper_half(odd).regroup(16)
    lanes = halves[0].lanes
    return halves[0].shuffle((lane + lane % 2 * lanes for lane in range(lanes)), halves[1])


def _round_upper_half(bits: Vector) -> Vector:
    return bits + 0x7FFF + ((bits >> 16) & 1)


def _sticky_upper_half(bits: Vector) -> Vector:
    """Cut f32 to bf16, and set the last bit if any dropped bit was set.

    The halves are shuffled out, since after a shift LLVM would narrow them anew for each use.
    """
    halves = bits.regroup(16)
    lower, upper = (halves.shuffle(range(first, halves.lanes, 2)) for first in (0, 1))
    return upper | lower.compare("!=", 0).resize(16)


def widen(bits: Vector, source: Format, carrier: Format) -> Vector:
    """Convert exactly to a carrier that holds every value of the source."""
    if source == carrier:
        return bits
    if source == BFLOAT16:
        return widen(bits.resize(32) << 16, FLOAT32, carrier)
    if source == FLOAT32 or (source == FLOAT16 and HAS_HALF_CONVERSION):
        wide = bits.float_resize(2 * source.bits)
        return wide if wide.bits == carrier.bits else wide.float_resize(carrier.bits)
    nearest = FLOAT32 if source == FLOAT16 else BFLOAT16
    return widen(_decode(bits.resize(nearest.bits), source, nearest), nearest, carrier)


def round_to_odd(bits: Vector, dropped: int) -> Vector:
    """Clear the low `dropped` bits, and set the next one if any of them was set."""
    mask = (1 << dropped) - 1
    return (bits | ((bits & mask) + mask)) & ~mask


def _decode(bits: Vector, source: Format, carrier: Format) -> Vector:
    magnitude = bits & source.magnitude_mask
    aligned = magnitude << (carrier.mantissa_bits - source.mantissa_bits)
    value = aligned + ((carrier.bias - source.bias) << carrier.mantissa_bits)
    if source.specials is Specials.FNU:
        value = value.at_least(carrier.power_of_two(-source.bias))
    else:
        # Lend a subnormal the leading 1 of the smallest normal number, then subtract that number.
        lent = aligned + carrier.power_of_two(1 - source.bias)
        value = value.at_most(_add_power_of_two(lent, carrier, 1 - source.bias, negative=True))

    overflow = source.largest_code + 1
    if source.specials is Specials.IEEE:
        value = value.where(magnitude.compare("==", overflow), carrier.largest_code + 1)
        value = value.where(magnitude.compare(">", overflow), carrier.nan_code)
    elif source.specials is not Specials.NONE:
        code = bits if source.specials is Specials.FNUZ else magnitude
        value = value.where(code.compare("==", source.nan_code), carrier.nan_code)
    return value | ((bits & source.sign_bit) << (carrier.bits - source.bits))


def _add_power_of_two(bits: Vector, carrier: Format, exponent: int, *, negative: bool) -> Vector:
    """Add or subtract 2**exponent as floats.

    No processor adds bf16, so those lanes are added as f32, the even ones and the odd ones apart.
    A difference is exact and is read from the high half. A sum is wanted for its low half.
    """
    adder = FLOAT32 if carrier == BFLOAT16 else carrier
    term = adder.power_of_two(exponent) | (adder.sign_bit if negative else 0)
    if carrier != BFLOAT16:
        return bits.float_add(term)
    pairs = bits.regroup(32)
    even, odd = (pairs << 16).float_add(term), (pairs & 0xFFFF0000).float_add(term)
    even, odd = (even >> 16, odd) if negative else (even, odd << 16)
    picks = (lane + lane % 2 * bits.lanes for lane in range(bits.lanes))
    return even.regroup(16).shuffle(picks, odd.regroup(16))


def _round(bits: Vector, carrier: Format, target: Format, saturate: bool) -> Vector:
    magnitude = bits & carrier.magnitude_mask
    shift = carrier.mantissa_bits - target.mantissa_bits
    rebias = (carrier.bias - target.bias) << carrier.mantissa_bits
    code = magnitude + ((1 << (shift - 1)) - 1 - rebias) + ((magnitude >> shift) & 1)
    if rebias:
        code = code.shift_signed(shift).at_least(_round_subnormal(magnitude, carrier, target))
    else:
        code >>= shift

    clamps = saturate or target.specials is Specials.NONE
    overflow = target.largest_code if clamps else target.largest_code + 1
    if rebias or saturate:
        code = code.at_most(overflow)
    if overflow != target.nan_code:
        code = code.where(magnitude.compare(">", carrier.largest_code + 1), target.nan_code)

    width = 8 * target.size
    code = code.resize(width)
    sign = (bits >> (carrier.bits - target.bits)).resize(width) & target.sign_bit
    if target.specials is Specials.FNUZ:
        return code | sign.where(code.compare("==", 0), 0)
    return code ^ sign


def _round_subnormal(magnitude: Vector, carrier: Format, target: Format) -> Vector:
    """Round magnitudes to the target's subnormal codes. Larger ones give its least normal code."""
    small = magnitude.at_most(carrier.power_of_two(1 - target.bias))
    adder = FLOAT32 if carrier == BFLOAT16 else carrier
    exponent = 1 - target.bias - target.mantissa_bits + adder.mantissa_bits
    total = _add_power_of_two(small, carrier, exponent, negative=False)
    return total if carrier == BFLOAT16 else total - carrier.power_of_two(exponent)


def _round_to_power_of_two(bits: Vector, carrier: Format, target: Format, saturate: bool) -> Vector:
    """Round to a power of two, with ties up. Zero and negative numbers become NaN."""
    shift = carrier.mantissa_bits
    code = ((bits + (1 << (shift - 1))) >> shift) - (carrier.bias - target.bias)
    code = code.at_most(target.largest_code if saturate else target.largest_code + 1)
    # The lowest code may lie among the carrier's subnormals, where exponent fields say nothing.
    lowest, second = carrier.power_of_two(-target.bias), carrier.power_of_two(1 - target.bias)
    code = code.where(bits.compare("<", (lowest + second) // 2), 0)
    no_code = bits.compare("<=", 0) | bits.compare(">", carrier.largest_code + 1)
    return code.where(no_code, target.nan_code).resize(8)


def _settle(bits: Vector, form: Format, saturate: bool) -> Vector:
    """Give NaNs the default payload and, if asked, make infinities finite."""
    magnitude = bits & form.magnitude_mask
    value = magnitude.at_most(form.largest_code) if saturate else magnitude
    value = value.where(magnitude.compare(">", form.largest_code + 1), form.nan_code)
    return value | (bits & form.sign_bit)
