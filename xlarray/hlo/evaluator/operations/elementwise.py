"""Each elementwise opcode has a function for every kind of type that it takes.

A narrow type is widened, computed on, and rounded back after every operation. Operands broadcast
against each other, so the same functions run a reducer's scalars on whole arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, type_of, widened, working_type
from xlarray.hlo.evaluator.operations import arithmetic
from xlarray.hlo.evaluator.operations.blockwise import computed
from xlarray.kernels.formats import Kind, Specials
from xlarray.shape.element_types import PrimitiveType, format_of

Function: TypeAlias = Callable[..., Any]


class Functions(NamedTuple):
    boolean: Function | None = None
    integer: Function | None = None
    floating: Function | None = None
    complex: Function | None = None
    takes_bits: bool = False
    is_inexact: bool = False
    """Whether to compute in f64 and round once, so that a result hardly depends on the machine."""


def _arithmetic(function: Function, boolean: Function | None = None) -> Functions:
    return Functions(boolean, function, function, function)


def _bitwise(function: Function) -> Functions:
    return Functions(function, function)


def _on_bits(function: Function) -> Functions:
    return Functions(integer=function, takes_bits=True)


def _analytic(function: Function, for_complex: Function | None = None) -> Functions:
    return Functions(floating=function, complex=for_complex or function, is_inexact=True)


FUNCTIONS = {
    "abs": _arithmetic(np.abs),
    "acos": _analytic(np.arccos),
    "acosh": _analytic(np.arccosh),
    "add": _arithmetic(np.add, np.logical_or),
    "and": _bitwise(np.bitwise_and),
    "asin": _analytic(np.arcsin),
    "asinh": _analytic(np.arcsinh),
    "atan2": _analytic(np.arctan2, arithmetic.complex_atan2),
    "atanh": _analytic(np.arctanh),
    "cbrt": Functions(floating=np.cbrt, is_inexact=True),
    "ceil": Functions(floating=np.ceil),
    "complex": Functions(floating=arithmetic.make_complex),
    "cosh": _analytic(np.cosh),
    "cosine": _analytic(np.cos),
    "count-leading-zeros": _on_bits(arithmetic.count_leading_zeros),
    "divide": Functions(None, arithmetic.integer_divide, np.divide, np.divide),
    "erf": Functions(floating=arithmetic.erf),
    "exp2": _analytic(np.exp2),
    "exponential": _analytic(np.exp),
    "exponential-minus-one": _analytic(np.expm1),
    "floor": Functions(floating=np.floor),
    "fma": _arithmetic(arithmetic.multiply_add)._replace(is_inexact=True),
    "imag": Functions(floating=np.zeros_like, complex=np.imag),
    "is-finite": Functions(floating=np.isfinite),
    "log": _analytic(np.log),
    "log2": _analytic(np.log2),
    "log-plus-one": _analytic(np.log1p, arithmetic.complex_log1p),
    "logistic": _analytic(arithmetic.logistic),
    "maximum": Functions(np.maximum, np.maximum, arithmetic.float_maximum, np.maximum),
    "minimum": Functions(np.minimum, np.minimum, arithmetic.float_minimum, np.minimum),
    "mulhi": _on_bits(arithmetic.multiply_high),
    "multiply": _arithmetic(np.multiply, np.logical_and),
    "negate": _arithmetic(np.negative),
    "not": _bitwise(np.invert),
    "or": _bitwise(np.bitwise_or),
    "popcnt": _on_bits(arithmetic.population_count),
    "power": Functions(None, arithmetic.integer_power, np.power, np.power, is_inexact=True),
    "real": Functions(floating=np.real, complex=np.real),
    "remainder": Functions(None, arithmetic.integer_remainder, np.fmod),
    "round-nearest-afz": Functions(floating=arithmetic.round_away_from_zero),
    "round-nearest-even": Functions(floating=np.rint),
    "rsqrt": _analytic(arithmetic.rsqrt),
    "shift-left": _on_bits(arithmetic.shift_left),
    "shift-right-arithmetic": _on_bits(arithmetic.shift_right_arithmetic),
    "shift-right-logical": _on_bits(arithmetic.shift_right_logical),
    "sign": Functions(None, np.sign, arithmetic.float_sign, np.sign),
    "sine": _analytic(np.sin),
    "sinh": _analytic(np.sinh),
    "sqrt": Functions(floating=np.sqrt, complex=np.sqrt),
    "subtract": _arithmetic(np.subtract),
    "tan": _analytic(np.tan),
    "tanh": _analytic(np.tanh),
    "xor": _bitwise(np.bitwise_xor),
}

_DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def function_for(opcode: str, operand: PrimitiveType) -> Function | None:
    row = FUNCTIONS[opcode]
    by_kind = {Kind.BOOLEAN: row.boolean, Kind.FLOAT: row.floating, Kind.COMPLEX: row.complex}
    return by_kind.get(format_of(operand).kind, row.integer)


def elementwise(opcode: str, operand: PrimitiveType, result: PrimitiveType) -> Function:
    row, function = FUNCTIONS[opcode], function_for(opcode, operand)
    assert function is not None
    if row.takes_bits:
        function = partial(function, bits=operand.bits)
    working = working_type(operand)
    if row.is_inexact and not operand.is_integer:
        working = PrimitiveType.C128 if operand.is_complex else PrimitiveType.F64
    return _in_type(function, working, result)


def _in_type(function: Function, working: PrimitiveType, result: PrimitiveType) -> Function:
    return lambda *operands: computed(function, operands, [working] * len(operands), result)


def comparison(operand: PrimitiveType, direction: str, is_total: bool) -> Function:
    function = _DIRECTIONS[direction]
    if not (is_total and operand.is_floating):
        return _in_type(function, working_type(operand), PrimitiveType.PRED)
    key = partial(arithmetic.total_order, form=format_of(operand))
    return _in_type(lambda x, y: function(key(x), key(y)), operand, PrimitiveType.PRED)


def select(predicate: Array, on_true: Array, on_false: Array) -> Array:
    operands = predicate, on_true, on_false
    return computed(np.where, operands, [*map(type_of, operands)], type_of(on_true))


def clamping(element_type: PrimitiveType) -> Function:
    maximum, minimum = (
        elementwise(opcode, element_type, element_type) for opcode in ("maximum", "minimum")
    )
    return lambda low, x, high: minimum(maximum(x, low), high)


def precision_reduction(
    element_type: PrimitiveType, exponent_bits: int, mantissa_bits: int
) -> Function:
    is_ieee = format_of(element_type).specials is Specials.IEEE
    working = element_type if is_ieee else working_type(element_type)
    options = format_of(working), exponent_bits, mantissa_bits
    return _in_type(lambda x: arithmetic.reduce_precision(x, *options), working, element_type)


def sort_key(x: Array, element_type: PrimitiveType) -> Array:
    """Map values to integers in the same order, which for floats is the total order."""
    if element_type.is_floating:
        return np.asarray(arithmetic.total_order(x, format_of(element_type)))
    return widened(x)
