"""Questions about an array's values. Each reads no further than its answer needs."""

import math
from typing import Any

import numpy as np

from xlarray.engine.copies import convert_bits
from xlarray.errors import InvalidTypeError
from xlarray.graph.sinks.comparing import all_match, is_progression
from xlarray.kernels.formats import FLOAT64, Format, Kind, Specials
from xlarray.literal.indexing import element_bytes
from xlarray.literal.numbers import integer_range, overflow_threshold
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import format_of

_DOUBLE_OVERFLOW = 2**1024 - 2**970  # the least integer that `float` refuses


def number(data: bytes, form: Format) -> Any:
    """Decode an element's bytes to the exact Python number."""
    bits = np.frombuffer(data, f"u{form.part.size}")
    if form.part.kind is Kind.FLOAT:
        parts = convert_bits(bits, form.part, FLOAT64).view(np.float64).tolist()
        return complex(*parts) if form.kind is Kind.COMPLEX else parts[0]
    value = int(bits[0])
    return value - (1 << form.bits) if value > integer_range(form)[-1] else value


def element(source: Stored, index: Any, kinds: set[Kind], wanted: str) -> Any:
    form = source.view.format
    if form.kind not in kinds:
        raise InvalidTypeError(f"{source.shape.element_type} cannot be read as {wanted}")
    return number(element_bytes(source, index), form)


def first_integer(source: Stored) -> int | None:
    if not (source.shape.element_type.is_integer and source.view.count):
        return None
    return int(number(element_bytes(source, (0,) * source.shape.rank), source.view.format))


def _encoded(value: int | float | complex, form: Format) -> bytes | None:
    """Encode an integer exactly, or a float rounded. Return None if the format cannot hold it."""
    if form.kind is Kind.COMPLEX:
        real, imaginary = _encoded(value.real, form.part), _encoded(value.imag, form.part)
        return real + imaginary if real and imaginary else None
    if value.imag:
        return None
    value = value.real
    if form.kind is not Kind.FLOAT:
        is_whole = isinstance(value, int) or value.is_integer()
        if not is_whole or int(value) not in integer_range(form):
            return None
        return (int(value) % (1 << form.bits)).to_bytes(form.size, "little")

    if min(overflow_threshold(form), _DOUBLE_OVERFLOW) <= abs(value) < math.inf:
        return None
    data = convert_bits(np.array([float(value)]), FLOAT64, form).tobytes()
    held = number(data, form)
    if math.isnan(value):
        return data if math.isnan(held) else None
    was_rounded = isinstance(value, float) and held and np.isfinite([held, value]).all()
    return data if held == value or was_rounded else None


def is_all(root: Stored, value: Any) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float | complex):
        raise InvalidTypeError(f"expected a number; got {brief(value)}")
    for leaf in root.leaves():
        data = _encoded(value, leaf.view.format)
        if leaf.view.count and not (data and all_match(leaf.node, data)):
            return False
    return True


def is_all_first(root: Stored) -> bool:
    return all(
        leaf.view.count and all_match(leaf.node, element_bytes(leaf, (0,) * leaf.shape.rank))
        for leaf in root.leaves()
    )


def is_zero(root: Stored, index: Any) -> bool:
    if index is not None:
        return bool(number(element_bytes(root, index), root.view.format) == 0)
    return all(map(_is_all_zero, root.leaves()))


def _is_all_zero(leaf: Stored) -> bool:
    view, form = leaf.view, leaf.view.format.part
    if form.specials is Specials.FNU:
        return not view.count
    has_negative_zero = form.kind is Kind.FLOAT and form.specials is not Specials.FNUZ
    mask = form.magnitude_mask.to_bytes(form.size, "little") if has_negative_zero else None
    return all_match(leaf.node, b"\0", mask)


def is_iota(source: Stored) -> bool:
    element_type = source.shape.element_type
    if source.shape.rank != 1 or format_of(element_type).kind is Kind.BOOLEAN:
        return False
    return _counts_by(source, 1)


def iota_stride(source: Stored) -> int | None:
    if source.shape.rank != 1 or not source.shape.element_type.is_integer or source.sizes[0] < 2:
        return None
    stride = int(number(element_bytes(source, 1), source.view.format))
    return stride if stride and _counts_by(source, stride) else None


def _counts_by(source: Stored, stride: int) -> bool:
    view = source.view
    last, form = max(view.count - 1, 0) * stride, view.format.part
    if form.kind is Kind.FLOAT:
        fits = last < overflow_threshold(form) and form.specials is not Specials.FNU
    else:
        fits = last in integer_range(form)
    return fits and is_progression(source.node, stride)
