"""Compute the products that are more than a dot: XLA:GPU's calls of cuBLAS, and `ragged-dot`."""

import json
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, converted, filled, other_axes, working_type
from xlarray.hlo.evaluator.machine.values import Value
from xlarray.hlo.evaluator.operations.movement import concatenate
from xlarray.hlo.evaluator.operations.products import DotSide, dot, dot_side
from xlarray.hlo.ir import Instruction
from xlarray.shape.shape import layout_of


def _gelu(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "DEFAULT": lambda x: x,
    "GELU": _gelu,
    "RELU": lambda x: np.maximum(x, 0),
}


def _gemm_side(numbers: Mapping[str, Iterable[str | int]], side: str) -> DotSide:
    batch = numbers.get(f"{side}_batch_dimensions", ())
    contracting = numbers.get(f"{side}_contracting_dimensions", ())
    return DotSide(tuple(map(int, batch)), tuple(map(int, contracting)))


def gemm(op: Instruction) -> Callable[..., Value]:
    """Prepare `activation(alpha * dot + beta * matrix + vector)`, with any workspace as zeros."""
    try:
        config = json.loads(op.string("backend_config"))
        config = config.get("gemm_backend_config", config)
        numbers = config["dot_dimension_numbers"]
        left, right = _gemm_side(numbers, "lhs"), _gemm_side(numbers, "rhs")
        alpha, beta = float(config.get("alpha_real", 0)), float(config.get("beta", 0))
        imaginary = float(config.get("alpha_imag", 0))
        epilogue = str(config.get("epilogue", "DEFAULT"))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise op._error("its backend_config is not that of a product") from None
    has_vector = epilogue.startswith("BIAS")
    activation = _ACTIVATIONS.get(epilogue.removeprefix("BIAS").lstrip("_") or "DEFAULT")
    bias_count = int(beta != 0) + int(has_vector)
    if activation is None or len(op.operands) != 2 + bias_count:
        raise op._error(
            f"the epilogue {epilogue} with {len(op.operands)} operands is not supported"
        )
    result, *workspace = op.shape.elements or [op.shape]
    working = working_type(result.element_type)

    def run(x: Array, y: Array, *biases: Array) -> Value:
        try:
            total = dot(x, y, left, right, working).reshape(result.dimensions)
            if alpha != 1 or imaginary:
                total = total * (complex(alpha, imaginary) if imaginary else alpha)
            if beta:
                total = total + beta * converted(biases[0], working)
            if has_vector:  # it lies along the result's most minor axis
                others = other_axes(result.rank, layout_of(result).minor_to_major[:1])
                total = total + np.expand_dims(converted(biases[-1], working).ravel(), others)
        except (IndexError, ValueError):
            raise op._error("its shapes do not fit its backend_config") from None
        value = converted(np.asarray(activation(total)), result.element_type)
        unused = (
            np.broadcast_to(np.zeros((), each.element_type.dtype), each.dimensions)
            for each in workspace
        )
        return (value, *unused) if op.shape.is_tuple else value

    return run


def ragged_dot(op: Instruction) -> Callable[..., Value]:
    """Prepare a dot with a matrix for each group of rows, or a sum for each group of terms."""
    left, right = dot_side(op, "lhs"), dot_side(op, "rhs")
    ragged, grouped = op.integers("lhs_ragged_dims"), op.integers("rhs_group_dims", ())
    if len(op.operands) != 3 or len(ragged) != 1 or left.batch or op.operands[2].shape.rank != 1:
        raise op._error("only one without batch dimensions is supported")
    (axis,), element_type, dimensions = ragged, op.shape.element_type, op.shape.dimensions

    def part(x: Array, along: int, start: int, limit: int) -> Array:
        return x[(slice(None),) * along + (slice(start, limit),)]

    def run(x: Array, y: Array, sizes: Array) -> Array:
        ends = np.cumsum(np.maximum(sizes, 0)).tolist()
        spans = list(zip([0, *ends], ends, strict=False))
        if axis in left.contracting:
            other = right.contracting[left.contracting.index(axis)]
            sums = [
                dot(part(x, axis, *span), part(y, other, *span), left, right, element_type)
                for span in spans
            ]
            return concatenate([each[None] for each in sums], 0, dimensions)
        result = filled(converted(np.array(False), element_type), dimensions)
        place = other_axes(x.ndim, left.contracting).index(axis)
        for number, span in enumerate(spans):
            target = part(result, place, *span)
            product = dot(
                part(x, axis, *span),
                part(y, grouped[0], number, number + 1),
                left,
                right,
                element_type,
            )
            target[...] = product.reshape(target.shape)
        return result

    def checked(*operands: Array) -> Array:
        try:
            return run(*operands)
        except (IndexError, ValueError):
            raise op._error("its shapes do not fit its dimension numbers") from None

    return checked
