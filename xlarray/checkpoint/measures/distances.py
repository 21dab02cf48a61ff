"""How far apart the elements of two vectors are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View
from xlarray.shape.element_types import PrimitiveType, format_of


def common_type(*types: PrimitiveType) -> PrimitiveType:
    """One that holds both exactly, unless a 64-bit integer meets another kind of number."""
    if any(element_type.is_complex for element_type in types):
        return PrimitiveType.C128
    if any(element_type.is_floating for element_type in types):
        return PrimitiveType.F64
    if PrimitiveType.U64 not in types:
        return PrimitiveType.S64
    return (
        PrimitiveType.F64
        if any(element_type.is_signed for element_type in types)
        else PrimitiveType.U64
    )


def widened(block: Buffer, element_type: PrimitiveType, wide: PrimitiveType) -> NDArray[Any]:
    result = np.empty(block.size // format_of(element_type).size, wide.dtype)
    views = (View(format_of(own), result.shape, (1,)) for own in (element_type, wide))
    prepared_copy(*views).run(block, Buffer.borrow(result))
    return result


def absolute_errors(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Exact for integers. Two NaNs are 0 apart, and a NaN is infinitely far from a number."""
    if a.dtype.kind in "iu":
        return np.asarray(np.maximum(a, b) - np.minimum(a, b)).view(np.uint64)
    with np.errstate(all="ignore"):
        errors = np.asarray(np.abs(a - b))
    if not np.isfinite(errors.max()):
        errors[np.isnan(errors)] = np.inf
        errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return errors


def beyond(errors: NDArray[Any], b: NDArray[Any], atol: float, rtol: float) -> NDArray[np.bool]:
    with np.errstate(all="ignore"):
        allowed = atol + rtol * np.abs(b * 1.0) if rtol else atol
        result: NDArray[np.bool] = (errors > allowed) | (errors == np.inf)
    return result


def unequal(one: Buffer, other: Buffer, count: int) -> NDArray[np.bool]:
    word = f"u{min(one.size // count, 8)}"
    unequal: NDArray[np.bool] = np.asarray(one).view(word) != np.asarray(other).view(word)
    return unequal if len(unequal) == count else unequal[::2] | unequal[1::2]
