"""Elements to and from XLA's text, in bulk. Reading inverts writing, bit for bit."""

import math
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.copies import convert_bits
from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import FLOAT64, INT64, Format, Kind, Specials
from xlarray.literal.numbers import integer_range, overflow_threshold
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType, format_of


def write_elements(bits: NDArray[Any], form: Format) -> list[str]:
    if form.kind is Kind.COMPLEX:
        parts = write_elements(bits, form.part)
        return [
            f"({real}, {imaginary})"
            for real, imaginary in zip(parts[::2], parts[1::2], strict=True)
        ]
    if form.kind is Kind.SIGNED:
        return list(map(str, convert_bits(bits, form, INT64).view(np.int64).tolist()))
    if form.kind is not Kind.FLOAT:
        return list(map(str, bits.tolist()))
    codes, places = np.unique(bits, return_inverse=True)
    texts: list[str] = np.array(_write_floats(codes, form), object)[places].tolist()
    return texts


def _write_floats(codes: NDArray[Any], form: Format) -> list[str]:
    """Print enough digits to read each value back. f32 and f64 try a shorter form first."""
    values = _as_doubles(codes, form)
    numbers, digits = values.tolist(), form.mantissa_bits * math.log10(2)
    enough = math.ceil(digits + math.log10(2)) + 1
    precision = int(digits) if form.bits >= 32 else enough
    texts = [f"{number:.{precision}g}" for number in numbers]
    if form.bits >= 32:
        for index in np.flatnonzero(_round(texts, form)[1] != codes).tolist():
            texts[index] = f"{numbers[index]:.{enough}g}"
    for index in np.flatnonzero(np.isnan(values)).tolist():
        code = int(codes[index])
        has_payload = (
            form.specials is Specials.IEEE and (code & form.magnitude_mask) != form.nan_code
        )
        payload = f"({code & ((1 << form.mantissa_bits) - 1):#x})" if has_payload else ""
        texts[index] = f"-nan{payload}" if code & form.sign_bit else f"nan{payload}"
    return texts


def _as_doubles(codes: NDArray[Any], form: Format) -> NDArray[Any]:
    return convert_bits(codes, form, FLOAT64).view(np.float64)


def _round(tokens: list[str], form: Format) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the doubles that decimal tokens stand for, and the format's nearest codes."""
    values = np.array([float(token.partition("(")[0]) for token in tokens], np.float64)
    if form != FLOAT64:
        # A double with a short significand may be a tie, which the decimal was only close to.
        suspect = (values.view(np.uint64) % 2**28 == 0) & np.isfinite(values) & (values != 0)
        for index in np.flatnonzero(suspect).tolist():
            if side := Decimal(tokens[index]).compare(Decimal.from_float(values[index])):
                values[index] = math.nextafter(values[index], math.copysign(math.inf, side))
    return values, convert_bits(values, FLOAT64, form)


def read_elements(tokens: list[str], element_type: PrimitiveType) -> NDArray[Any]:
    """Convert tokens of the type's syntax to bits. Refuse a value that the type cannot hold."""
    form = format_of(element_type).part
    if form.kind is Kind.BOOLEAN:
        return np.array([token in ("true", "1") for token in tokens], np.uint8)
    if form.kind is not Kind.FLOAT:
        numbers, allowed = list(map(int, tokens)), integer_range(form)
        for number in min(numbers, default=0), max(numbers, default=0):
            if number not in allowed:
                raise _cannot_hold(element_type, str(number))
        return np.array([number % (1 << form.bits) for number in numbers], f"u{form.size}")

    values, codes = _round(tokens, form)
    held = _as_doubles(codes, form)
    is_number = np.abs(values) < overflow_threshold(form)
    for index in np.flatnonzero(~(is_number & np.isfinite(held))).tolist():
        token = tokens[index]
        if "nan" in token and math.isnan(held[index]):
            codes[index] = _with_payload(int(codes[index]), token, element_type)
        elif not ("inf" in token and math.isinf(held[index])):
            raise _cannot_hold(element_type, token)
    return codes


def _with_payload(code: int, token: str, element_type: PrimitiveType) -> int:
    form, digits = format_of(element_type).part, token.partition("(")[2].rstrip(")")
    if not digits:
        return code
    payload, mask = int(digits, 16), (1 << form.mantissa_bits) - 1
    if form.specials is not Specials.IEEE or not 0 < payload <= mask:
        raise _cannot_hold(element_type, token)
    return (code & ~mask) | payload


def _cannot_hold(element_type: PrimitiveType, token: str) -> InvalidValueError:
    return InvalidValueError(f"{element_type} cannot hold {brief(token)}")
