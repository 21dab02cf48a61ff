"""Compute dot and convolution as batches of matrix products.

Products are summed in f32 or wider and rounded once, as XLA:CPU does. A convolution copies the
windows of its input into the rows of a matrix, a bounded number at a time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xlarray.engine import budgets
from xlarray.hlo.attributes.readers import ConvolutionAxes, WindowAxis
from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    Axes,
    assign,
    converted,
    copied,
    empty,
    inverse,
    other_axes,
    reshaped,
    type_of,
    widened,
)
from xlarray.hlo.evaluator.operations.movement import pad
from xlarray.hlo.evaluator.operations.windows import padding_of, slide
from xlarray.hlo.ir import Instruction
from xlarray.shape.element_types import PrimitiveType


class DotSide(NamedTuple):
    batch: Axes
    contracting: Axes


def dot_side(op: Instruction, side: str) -> DotSide:
    """Read the dimension numbers of the side "lhs" or "rhs"."""
    batch = op.integers(f"{side}_batch_dims", ())
    return DotSide(batch, op.integers(f"{side}_contracting_dims", ()))


def dot(x: Array, y: Array, left: DotSide, right: DotSide, element_type: PrimitiveType) -> Array:
    x_free, y_free = other_axes(x.ndim, *left), other_axes(y.ndim, *right)
    dimensions = [*(x.shape[a] for a in (*left.batch, *x_free)), *(y.shape[a] for a in y_free)]
    working = _working_type(
        x, y, math.prod(x.shape[axis] for axis in left.contracting), element_type
    )
    rows = _grouped(x, left.batch, x_free, left.contracting)
    columns = _grouped(y, right.batch, right.contracting, y_free)
    return _product(rows, columns, working, element_type).reshape(dimensions)


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """Merge each group of axes into one axis."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return reshaped(x.transpose([axis for group in groups for axis in group]), sizes)


def _working_type(x: Array, y: Array, terms: int, result: PrimitiveType) -> PrimitiveType:
    types = type_of(x), type_of(y), result
    if not any(element_type.is_floating or element_type.is_complex for element_type in types):
        # BLAS has no integers, but f64 is exact as long as no sum can exceed its mantissa.
        is_exact = _largest(x) * _largest(y) * terms <= 2**53
        return PrimitiveType.F64 if is_exact else PrimitiveType.S64
    is_double = any(element_type.real_type is PrimitiveType.F64 for element_type in types)
    if any(element_type.is_complex for element_type in types):
        return PrimitiveType.C128 if is_double else PrimitiveType.C64
    return PrimitiveType.F64 if is_double else PrimitiveType.F32


def _largest(x: Array) -> int:
    x = widened(x)
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))


def _product(x: Array, y: Array, working: PrimitiveType, element_type: PrimitiveType) -> Array:
    result = empty(working, (*x.shape[:2], y.shape[2]))
    np.matmul(_for_blas(x, working), _for_blas(y, working), out=result)
    if element_type.is_integer and not (type_of(x).is_floating or type_of(y).is_floating):
        result = converted(result, PrimitiveType.S64)  # from a float it would clamp, not wrap
    return converted(result, element_type)


def _for_blas(x: Array, element_type: PrimitiveType) -> Array:
    """Return matrices of this type with contiguous rows or columns, copying only if needed."""
    minor, major = sorted(x.strides[1:])
    is_usable = type_of(x) is element_type and x.flags.aligned and minor == x.itemsize and major > 0
    return x if is_usable else copied(x, element_type)


def convolution(
    x: Array,
    kernel: Array,
    axes: ConvolutionAxes,
    window: Sequence[WindowAxis],
    feature_groups: int,
    batch_groups: int,
    element_type: PrimitiveType,
) -> Array:
    x, kernel = x.transpose(axes.input), kernel.transpose(axes.kernel).swapaxes(0, 1)
    outputs, inputs, *sizes = kernel.shape
    groups, batch = feature_groups * batch_groups, x.shape[0] // batch_groups
    working = _working_type(x, kernel, inputs * math.prod(sizes), element_type)

    # The kernel becomes (group, window element and input feature, output feature).
    spatial = range(3, 3 + len(window))
    kernel = reshaped(kernel, (groups, outputs // groups, inputs, *sizes))
    kernel = np.flip(kernel, tuple(a for a, each in enumerate(window, 3) if each.reversed))
    weights = _grouped(kernel, [0], [*spatial, 2], [1])

    # The input becomes (group, batch, position..., window element..., input feature).
    if batch_groups > 1:
        x = reshaped(x, (groups, batch, *x.shape[1:]))
    else:
        x = reshaped(x, (batch, groups, inputs, *x.shape[2:])).swapaxes(0, 1)
    padding = [(0, 0, 0), (0, 0, 0), *map(padding_of, window), (0, 0, 0)]
    padded = pad(np.moveaxis(x, 2, -1), converted(np.array(False), type_of(x)), padding)
    windows = np.moveaxis(slide(padded, dict(enumerate(window, 2))), padded.ndim - 1, -1)

    positions = windows.shape[1 : 2 + len(window)]
    result = empty(element_type, (*positions, groups, outputs // groups))
    pending = [(windows, np.moveaxis(result, -2, 0))]
    while pending:
        source, target = pending.pop()
        counts = target.shape[1:-1]
        if source.size > budgets.WINDOW_ELEMENTS and max(counts) > 1:
            axis = next(axis for axis, count in enumerate(counts, 1) if count > 1)
            pending += zip(*(np.array_split(x, 2, axis) for x in (source, target)), strict=True)
        else:
            rows = reshaped(source, (groups, math.prod(counts), weights.shape[1]))
            assign(target, _product(rows, weights, working, element_type).reshape(target.shape))
    result = np.moveaxis(result.reshape(*positions, outputs), -1, 1)
    return result.transpose(inverse(axes.output))
