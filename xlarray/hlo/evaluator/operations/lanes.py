"""Run a computation on scalars, such as a reducer, for many sets of arguments at once.

Each set is a lane, and every array inside the computation gets one more axis, the last, that counts
the lanes. So axis numbers keep their meaning, and most kernels serve unchanged. Where all lanes
agree, as in a constant, that axis has size 1, and a scalar may lack it.

Lanes may disagree about a branch or about when a loop ends, so a callee gets only its own lanes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    Axes,
    common_dimensions,
    copied,
    empty,
    repeated,
    reshaped,
)
from xlarray.hlo.evaluator.machine.bodies import Arrays, Body
from xlarray.hlo.evaluator.machine.control import branch_numbers
from xlarray.hlo.evaluator.machine.program import Kernel, SlotProgram, applied_alone
from xlarray.hlo.evaluator.machine.values import Value, leaves, map_leaves
from xlarray.hlo.evaluator.operations import indexing, products
from xlarray.hlo.evaluator.operations.movement import concatenate
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


def run(program: SlotProgram, arguments: Arrays) -> Arrays:
    """Run a program with a lane for each position of the arguments, broadcast together."""
    dimensions = common_dimensions(arguments)
    lanes = (math.prod(dimensions),)
    flat = [reshaped(repeated(x, dimensions), lanes) if x.ndim else x for x in arguments]
    return [repeated(x, lanes).reshape(dimensions) for x in leaves(program.run(flat))]


def spread(*values: Value) -> tuple[Value, ...]:
    """Broadcast the values so that each has all the lanes that any of them has."""
    count = _count(values)
    return tuple(map_leaves(lambda x: repeated(x, (*x.shape[:-1], count)), v) for v in values)


def _count(value: Value) -> int:
    return int(np.broadcast_shapes((1,), *(x.shape[-1:] for x in leaves(value)))[0])


def _empty(shape: Shape, count: int) -> Value:
    if shape.is_tuple:
        return tuple(_empty(member, count) for member in shape.elements)
    return empty(shape.element_type, (*shape.dimensions, count)) if shape.is_array else None


def _take(value: Value, chosen: Array | int) -> Value:
    return map_leaves(lambda x: x[..., chosen], value)


def _put(target: Value, chosen: Array | int, value: Value) -> None:
    for ours, theirs in zip(leaves(target), leaves(value), strict=True):
        ours[..., chosen] = theirs


def loop(state: Value, condition: SlotProgram, body: SlotProgram) -> Value:
    state, running = map_leaves(copied, *spread(state)), np.arange(_count(state))
    while running.size:
        running = running[repeated(condition.run([_take(state, running)]), running.shape)]
        if running.size:
            _put(state, running, body.run([_take(state, running)]))
    return state


def conditional(operands: Sequence[Value], branches: Sequence[SlotProgram], shape: Shape) -> Value:
    choice, *arguments = spread(*operands)
    numbers, result = branch_numbers(choice, len(branches)), _empty(shape, choice.size)
    for number, (branch, argument) in enumerate(zip(branches, arguments, strict=True)):
        if (chosen := numbers == number).any():
            _put(result, chosen, branch.run([_take(argument, chosen)]))
    return result


def one_by_one(kernel: Kernel, shape: Shape, *operands: Value) -> Value:
    """Run a kernel lane by lane, as a last resort, such as for a user's function."""
    operands = spread(*operands)
    result = _empty(shape, count := _count(operands))
    for lane in range(count):
        own = _take(operands, lane)
        _put(result, lane, applied_alone(kernel, [*own]))
    return result


def rearranging(kernel: Callable[..., Array], operands: Sequence[Shape]) -> Callable[..., Array]:
    """Adapt a kernel that only moves elements: run it once on indices, and gather all lanes."""
    limits = [0, *itertools.accumulate(shape.element_count for shape in operands)]
    pairs = zip(itertools.pairwise(limits), operands, strict=True)
    origins = kernel(*(np.arange(*ends).reshape(shape.dimensions) for ends, shape in pairs))

    def rearrange(*arrays: Array) -> Any:
        rows = [reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in spread(*arrays)]
        return concatenate(rows, 0, (limits[-1], rows[0].shape[1]))[origins]

    return rearrange


def _boxes(dimensions: Axes, sizes: Axes, indices: Arrays) -> tuple[Array, ...]:
    """Return the NumPy index that picks each lane's box."""
    starts = [start for x in indices for start in np.atleast_2d(indexing.positions_of(x))]
    *within, lanes = np.indices((*sizes, dimensions[-1]), sparse=True)
    axes = zip(starts, within, dimensions, sizes, strict=False)
    return (*(np.clip(start, 0, whole - size) + at for start, at, whole, size in axes), lanes)


def dynamic_slice(sizes: Axes, *operands: Array) -> Any:
    x, *indices = spread(*operands)
    return x[_boxes(x.shape, sizes, indices)]


def dynamic_update_slice(*operands: Array) -> Array:
    x, update, *indices = spread(*operands)
    result = copied(x)
    result[_boxes(x.shape, update.shape[:-1], indices)] = update
    return result


def dot(
    x: Array, y: Array, left: products.DotSide, right: products.DotSide, element_type: PrimitiveType
) -> Array:
    x, y = spread(x, y)
    left = left._replace(batch=(x.ndim - 1, *left.batch))
    right = right._replace(batch=(y.ndim - 1, *right.batch))
    return np.moveaxis(products.dot(x, y, left, right, element_type), 0, -1)


def _batching(numbers: indexing.Indexing, x: Array, indices: Array) -> indexing.Indexing:
    """Add the lanes as one more batching axis. An implied axis of index vectors stays the last."""
    lanes, vector_axis = indices.ndim - 1, numbers.index_vector_axis
    return numbers._replace(
        batching_axes=(*numbers.batching_axes, x.ndim - 1),
        index_batching_axes=(*numbers.index_batching_axes, lanes),
        index_vector_axis=vector_axis + 1 if vector_axis == lanes else vector_axis,
    )


def gather(
    x: Array, indices: Array, numbers: indexing.Indexing, sizes: Axes, dimensions: Axes
) -> Array:
    x, indices = spread(x, indices)
    numbers = _batching(numbers, x, indices)
    return indexing.gather(x, indices, numbers, (*sizes, 1), (*dimensions, x.shape[-1]))


def scatter(operands: list[Any], numbers: indexing.Indexing, body: Body) -> Arrays:
    operands = [*spread(*operands)]
    numbers = _batching(numbers, operands[0], operands[len(operands) // 2])
    return indexing.scatter(operands, numbers, body)
