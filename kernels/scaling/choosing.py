"""The step that turns each block's largest magnitudes into its scale and its zero point."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.formats import FLOAT32, Format, Kind, float_bits
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.environment import IEEE_MODE, swap_float_mode
from xlarray.kernels.primitives.memory import move
from xlarray.kernels.primitives.rounding import ROUNDER, convert_float, widen
from xlarray.kernels.primitives.vectors import Builder, Value, Vector
from xlarray.kernels.scaling.codecs import Codes, ScaleRule, ScalingParameters
from xlarray.kernels.scaling.sweeping import SCALE

_LANES = VECTOR_BYTES // 2
_STEP = SCALE * _LANES
_INFINITY = FLOAT32.largest_code + 1


def _power_of_two(peak: Vector, code: Format, rounding: str) -> Vector:
    top, shift = float_bits(code.largest_value), FLOAT32.mantissa_bits
    fraction = (1 << shift) - 1
    # What makes the peak's fraction carry into its exponent: to be beyond that of the largest
    # code, or to be nearer to the next power of two than to any code.
    carries = {
        "floor": 0,
        "ceil": fraction - (top & fraction),
        "nearest": 1 << (shift - code.mantissa_bits - 1),
    }
    field = ((peak + carries[rounding]) >> shift) - ((top >> shift) - FLOAT32.bias)
    return (field << shift).at_least(FLOAT32.power_of_two(-127))


def _quotient(span: Vector, steps: float, factor: Vector, form: Format) -> Vector:
    """Return `span / steps * factor`, rounded to `form`. It is a divisor, so it is never zero."""
    exact = span.float_divide(float_bits(steps)).float_multiply(factor)
    scale = exact
    if form != FLOAT32:
        narrow = convert_float(exact, FLOAT32, form, saturate=False)
        scale = widen(narrow.at_least(1), form, FLOAT32)
    return scale.where(exact.compare("==", 0), float_bits(1))


@kernel
def chooser(source: Format, codes: Codes, rule: ScaleRule) -> Callable[..., int]:
    """Build the step. A block gets a NaN if it is not finite, or its scale or values overflow."""
    top, has_zero_points = codes.format.largest_value, codes.has_zero_points
    # `steps` divides a block's span, and `reach` is the most that a scale is multiplied by.
    if has_zero_points:
        steps = reach = 2 * top + 1
    else:
        steps = top + 0.5 if rule.is_full_range else top
        # An integer's lowest code is one further from zero than its highest.
        reach = top if codes.format.kind is Kind.FLOAT else top + 1

    @primitive
    def choose_vector(builder: Builder, scales: Value, zero_points: Value, divisor: Value) -> None:
        def measured(address: Value) -> Vector:
            found = Vector.load(builder, address, 32, _LANES)
            return widen(found.resize(source.bits), source, FLOAT32)

        span, factor = measured(scales), Vector.repeat(builder, divisor, 32, _LANES)
        if has_zero_points:
            below = measured(zero_points)
            span = span.float_add(below) & FLOAT32.magnitude_mask
        if rule.rounding:
            scale = _power_of_two(span, codes.format, rule.rounding)
        else:
            scale = _quotient(span, steps, factor, rule.format)
        largest = scale.float_divide(factor).float_multiply(float_bits(reach))
        is_spoilt = span.at_least(largest & FLOAT32.magnitude_mask).compare(">=", _INFINITY)
        scale.where(is_spoilt, FLOAT32.nan_code).store(scales)
        if has_zero_points:
            depth = below.float_divide(scale).float_add(ROUNDER).at_most(ROUNDER + int(steps))
            zero = (depth - (ROUNDER + int(top) + 1)).integer_to_float(32, signed=True)
            zero.where(is_spoilt, 0).store(zero_points)

    def choose(address: int, count: int, scratch: int, parameters: ScalingParameters) -> int:
        mode, end = swap_float_mode(IEEE_MODE), address + count * SCALE
        distance, divisor = parameters.zero_points, parameters.divisor
        while address + _STEP <= end:
            choose_vector(address, address + distance, divisor)
            address += _STEP
        if address < end:
            move(address, scratch, end - address)
            if has_zero_points:
                move(address + distance, scratch + _STEP, end - address)
            choose_vector(scratch, scratch + _STEP, divisor)
            move(scratch, address, end - address)
            if has_zero_points:
                move(scratch + _STEP, address + distance, end - address)
        swap_float_mode(mode)
        return 0

    return choose
