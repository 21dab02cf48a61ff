"""Which element type is the wider, and which conversions lose nothing."""

from __future__ import annotations

from xlarray.kernels.formats import Format, Kind, Specials
from xlarray.shape.element_types import PrimitiveType, TypeLike, format_of, primitive_type
from xlarray.shape.shape import Shape, as_array_shape

# The values besides non-zero numbers that each kind of float holds.
_SPECIAL_VALUES = {
    Specials.IEEE: {"0", "-0", "nan", "inf"},
    Specials.FN: {"0", "-0", "nan"},
    Specials.FNUZ: {"0", "nan"},
    Specials.FNU: {"nan"},
    Specials.NONE: {"0", "-0"},
}


def higher_precision_type(a: TypeLike | Shape, b: TypeLike | Shape) -> PrimitiveType:
    """Return the one of two types, or of two arrays' types, that XLA prefers.

    Complex wins, then the float with more range, more significant digits, more bits, and a sign.

    >>> xl.algebra.higher_precision_type("f16", "bf16")
    PrimitiveType.BF16
    """
    return max(_element_type(a), _element_type(b), key=_precedence)


def can_upcast(
    source: TypeLike | Shape, target: TypeLike | Shape, *, lossless: bool = False
) -> bool:
    """Tell whether `target` is the higher-precision type, which is XLA's rule.

    That rule takes s64 to f16. With `lossless`, the question is instead whether `target` holds
    every value of `source`, infinities, NaN and -0 included.

    >>> xl.algebra.can_upcast("s64", "f16"), xl.algebra.can_upcast("s64", "f16", lossless=True)
    (True, False)
    """
    old, new = _element_type(source), _element_type(target)
    if not lossless:
        return higher_precision_type(old, new) is new
    if old.is_complex and not new.is_complex:
        return False
    have, want = format_of(old).part, format_of(new).part
    (least, most), (floor, ceiling) = _range(have), _range(want)
    if not (floor <= least and most <= ceiling):
        return False
    if want.kind is not Kind.FLOAT:
        return have.kind is not Kind.FLOAT
    if have.kind is Kind.FLOAT:
        digits, step, specials = have.mantissa_bits + 1, _step(have), _SPECIAL_VALUES[have.specials]
    else:
        digits, step, specials = int(most).bit_length(), 0, {"0"}
    return (
        digits <= want.mantissa_bits + 1
        and step >= _step(want)
        and specials <= _SPECIAL_VALUES[want.specials]
    )


def _element_type(spelling: TypeLike | Shape) -> PrimitiveType:
    if isinstance(spelling, Shape) or (isinstance(spelling, str) and "[" in spelling):
        return as_array_shape(spelling).element_type
    return primitive_type(spelling)


def _precedence(element_type: PrimitiveType) -> tuple[int, ...]:
    form = format_of(element_type).part
    floating = (_top_exponent(form), form.mantissa_bits) if form.kind is Kind.FLOAT else (-1, -1)
    # XLA aborts on a tie. The last two entries put u1 over pred, and the finer of two floats first.
    signed = form.kind is Kind.SIGNED
    return element_type.is_complex, *floating, form.bits, signed, element_type.is_integer, form.bias


def _top_exponent(form: Format) -> int:
    return (form.largest_code >> form.mantissa_bits) - form.bias


def _step(form: Format) -> int:
    """Return the exponent of a float's smallest positive value."""
    lowest_field = 0 if form.specials is Specials.FNU else 1
    return lowest_field - form.bias - form.mantissa_bits


def _range(form: Format) -> tuple[float, float]:
    """Return a lower and an upper bound on the finite values."""
    if form.kind is Kind.FLOAT:
        scale = 1 << form.mantissa_bits
        fraction = form.largest_code % scale / scale
        largest = (1 + fraction) * 2.0 ** _top_exponent(form)
        return -largest if form.sign_bit else 0, largest
    if form.kind is Kind.SIGNED:
        return -(1 << (form.bits - 1)), (1 << (form.bits - 1)) - 1
    return 0, (1 << form.bits) - 1
