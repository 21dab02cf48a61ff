"""Python numbers as arrays, and the ranges of the formats."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.kernels.formats import FLOAT64, Format, Kind
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType, format_of


def array_from_numbers(numbers: Any, wanted: PrimitiveType | None) -> NDArray[Any]:
    """Put numbers into an array exactly, so that a conversion to `wanted` rounds only once."""
    try:
        array = np.asarray(numbers)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValueError(f"these values do not form an array: {error}") from error
    if array.dtype.kind in "OSU":
        raise InvalidTypeError(
            f"expected numbers, and integers within 64 bits; got {brief(numbers)}"
        )
    if isinstance(numbers, np.generic) or array.size == 0:
        return array

    # NumPy turns integers into floats when they stand beside floats, or fit no one integer type.
    if array.dtype.char in "dD" and (np.abs(array.real) >= 2**53).any():
        array = _without_lost_digits(array, np.asarray(numbers, object))
    if wanted and wanted.is_integer and array.dtype.kind in "iu":
        _check_range(int(array.min()), int(array.max()), wanted)
    return array


def _without_lost_digits(floats: NDArray[Any], objects: NDArray[Any]) -> NDArray[Any]:
    integers = [int(number) for number in objects.ravel() if isinstance(number, int | np.integer)]
    if len(integers) == objects.size and min(integers) >= 0:
        return objects.astype(np.uint64)
    for number in integers:
        if number != float(number):
            raise InvalidValueError(f"no element type holds {number} exactly beside the others")
    return floats


def _check_range(least: int, greatest: int, wanted: PrimitiveType) -> None:
    allowed = integer_range(format_of(wanted))
    for number in least, greatest:
        if number not in allowed:
            raise InvalidValueError(f"{wanted} holds {allowed[0]} to {allowed[-1]}; got {number}")


def integer_range(form: Format) -> range:
    low = -(1 << (form.bits - 1)) if form.kind is Kind.SIGNED else 0
    return range(low, low + (1 << form.bits))


def overflow_threshold(form: Format) -> float:
    """Return the least double that rounds beyond the format's largest finite value."""
    if form == FLOAT64:
        return math.inf
    exponent, fraction = divmod(form.largest_code, 1 << form.mantissa_bits)
    significand = fraction + (1 << form.mantissa_bits)
    tie = math.ldexp(significand + 0.5, exponent - form.bias - form.mantissa_bits)
    return tie if significand % 2 else math.nextafter(tie, math.inf)
