"""Reduce with a computation of the module, which is only ever called on whole arrays.

XLA requires a reducer to be associative and leaves the grouping open. Up to 32 elements are folded
one by one. More are first cut into groups of 32, which are all folded at once. This keeps their
order, and along one axis it is how XLA:CPU groups them, so that even sums in bf16 agree.
"""

import itertools
import math
from typing import Any

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    Axes,
    converted,
    copied,
    other_axes,
    repeated,
    reshaped,
    type_of,
    working_type,
)
from xlarray.hlo.evaluator.machine.bodies import ASSOCIATIVE, Arrays, Body, Combine
from xlarray.hlo.evaluator.operations.movement import concatenate
from xlarray.shape.element_types import PrimitiveType

MOST_IN_ORDER = 32
WINNING_ZERO = {"maximum": 0.0, "minimum": -0.0}


def is_exactly(x: Array, zero: float) -> Any:
    return (x == 0) & (np.signbit(x) == np.signbit(zero))


def reduce(operands: Arrays, initial: Arrays, axes: Axes, body: Body) -> Arrays:
    x, axes = operands[0], tuple(sorted(axes))
    pairs = list(zip(operands, body.operations, strict=True))
    is_plain = all(
        opcode in ASSOCIATIVE and working_type(element_type) is element_type
        for _, (opcode, element_type) in pairs
    )
    if is_plain and math.prod(x.shape[axis] for axis in axes) > MOST_IN_ORDER:
        return body.combine(initial, [_reduce_by_opcode(x, axes, each.opcode) for x, each in pairs])
    kept = other_axes(x.ndim, axes)
    return fold([x.transpose(*kept, *axes) for x in operands], len(kept), body.combine, initial)


def _reduce_by_opcode(x: Array, axes: Axes, opcode: str) -> Array:
    element_type = working = type_of(x)
    if opcode == "add" and (element_type.is_floating or element_type.is_complex):
        # NumPy's grouping depends on the strides, which in f64 hardly shows.
        working = PrimitiveType.C128 if element_type.is_complex else PrimitiveType.F64
    result = np.asarray(ASSOCIATIVE[opcode].reduce(x, axes, working.dtype))
    if element_type.is_floating and opcode in WINNING_ZERO and not result.all():
        zero = WINNING_ZERO[opcode]
        result = np.where((result == 0) & is_exactly(x, zero).any(axes), zero, result)
    return converted(result, element_type)


def fold(operands: Arrays, rank: int, combine: Combine, initial: Arrays | None = None) -> Arrays:
    """Reduce all axes but the first `rank`. Without an initial value they cannot be empty."""
    kept, folded = operands[0].shape[:rank], operands[0].shape[rank:]
    if (count := math.prod(folded)) > MOST_IN_ORDER:
        operands = [reshaped(x, (*kept, count)) for x in operands]
        while operands[0].shape[-1] > MOST_IN_ORDER:
            operands = _fold_groups(operands, combine)
        folded = operands[0].shape[rank:]
    total = initial
    for index in np.ndindex(folded):
        elements = [x[(..., *index)] for x in operands]
        total = elements if total is None else combine(total, elements)
    assert total is not None
    return [repeated(x, kept) for x in total]


def _fold_groups(operands: Arrays, combine: Combine) -> Arrays:
    """Fold each group of the last axis. The first and the last group share any shortfall."""
    *kept, count = operands[0].shape
    groups, shortfall = -(-count // MOST_IN_ORDER), -count % MOST_IN_ORDER
    start = MOST_IN_ORDER - shortfall // 2
    limit = start + (groups - 2) * MOST_IN_ORDER
    parts = [
        fold([_in_groups(x[..., low:high], size) for x in operands], len(kept) + 1, combine)
        for low, high in itertools.pairwise((0, start, limit, count))
        if (size := min(high - low, MOST_IN_ORDER))
    ]
    return [concatenate(each, len(kept), (*kept, groups)) for each in zip(*parts, strict=True)]


def _in_groups(x: Array, size: int) -> Array:
    """Split the last axis into groups, stored so that their nth elements lie together."""
    groups = reshaped(x, (*x.shape[:-1], x.shape[-1] // size, size))
    return np.moveaxis(copied(np.moveaxis(groups, -1, 0)), 0, -1)
