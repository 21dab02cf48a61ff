"""The elementwise operations, each a function of a running value and an operand.

Both are vectors of floats of one width. This module does not load LLVM.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xlarray.kernels.primitives.vectors import Vector


def _sign_bit(value: Vector) -> int:
    return 1 << (value.bits - 1)


def _bounded(value: Vector, relation: str, bound: Vector) -> Vector:
    """Keep the value where the relation holds, else the bound. A NaN on either side wins."""
    clamped = bound.where(value.float_compare(relation, bound), value)
    return value.where(value.float_compare("==", value), clamped)


OPERATIONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "load": lambda value, operand: operand,
    "add": lambda value, operand: value.float_add(operand),
    "subtract": lambda value, operand: value.float_subtract(operand),
    "subtract from": lambda value, operand: operand.float_subtract(value),
    "multiply": lambda value, operand: value.float_multiply(operand),
    "divide": lambda value, operand: value.float_divide(operand),
    "divide into": lambda value, operand: operand.float_divide(value),
    "at least": lambda value, operand: _bounded(value, ">=", operand),
    "at most": lambda value, operand: _bounded(value, "<=", operand),
    # These two differ from those above in a tie of 0 with -0, where they give the operand.
    "maximum": lambda value, operand: _bounded(value, ">", operand),
    "minimum": lambda value, operand: _bounded(value, "<", operand),
    "negate": lambda value, _: value ^ _sign_bit(value),
    "absolute": lambda value, _: value & (_sign_bit(value) - 1),
}
UNARY = "negate", "absolute"
# These give the same result when the running value is the second of their two operands.
MIRRORED = {
    "add": "add",
    "subtract": "subtract from",
    "multiply": "multiply",
    "divide": "divide into",
}
