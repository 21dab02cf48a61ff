"""Gather and scatter both pair each index vector with a window of the operand.

Gather clamps a window that sticks out; scatter skips it whole. Updates of one element are applied
in the order of their index vectors.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    Axes,
    claim,
    converted,
    copied,
    empty,
    inverse,
    other_axes,
    part_of,
    reshaped,
    type_of,
    windows_of,
    working_type,
)
from xlarray.hlo.evaluator.machine.bodies import ASSOCIATIVE, Arrays, Body
from xlarray.hlo.evaluator.operations.reductions import WINNING_ZERO, is_exactly
from xlarray.shape.arguments import MAX_SIZE
from xlarray.shape.element_types import PrimitiveType

_UNBUFFERED = ASSOCIATIVE | {"subtract": np.subtract}


def positions_of(indices: Array) -> Array:
    """Convert indices to s64, clamping a u64 so that it stays out of range instead of wrapping."""
    if type_of(indices) is PrimitiveType.U64:
        indices = np.asarray(np.minimum(indices, MAX_SIZE))
    return converted(indices, PrimitiveType.S64)


class Indexing(NamedTuple):
    """Gather and scatter have these dimension numbers under different names."""

    window_axes: Axes  # of gather's result or scatter's updates
    collapsed_axes: Axes  # of the operand, as are the next two
    indexed_axes: Axes
    batching_axes: Axes
    index_batching_axes: Axes
    index_vector_axis: int

    def starts(self, indices: Array) -> tuple[Axes, dict[int, Array]]:
        """Return the batch's dimensions, and each window's start on the operand's axes."""
        vector_axis, indices = self.index_vector_axis, positions_of(indices)
        if vector_axis == indices.ndim:
            indices = indices[..., None]
        vectors = np.moveaxis(indices, vector_axis, 0)
        batch = vectors.shape[1:]
        starts = {axis: vectors[i, ...] for i, axis in enumerate(self.indexed_axes)}
        counters = np.indices(batch, sparse=True)
        for axis, paired in zip(self.batching_axes, self.index_batching_axes, strict=True):
            starts[axis] = np.broadcast_to(
                counters[paired - 1 if paired > vector_axis else paired], batch
            )
        return batch, starts

    def order(self, rank: int) -> Axes:
        """Order the axes of gather's result or scatter's updates, with the window's last."""
        return (*other_axes(rank, self.window_axes), *self.window_axes)


def gather(x: Array, indices: Array, numbers: Indexing, sizes: Axes, dimensions: Axes) -> Array:
    if 0 in dimensions:
        return empty(type_of(x), dimensions)
    _, starts = numbers.starts(indices)
    key = [
        np.clip(starts.get(axis, 0), 0, whole - size)
        for axis, (whole, size) in enumerate(zip(x.shape, sizes, strict=True))
    ]
    windows = part_of(windows_of(x, sizes, range(x.ndim)), key)
    order = numbers.order(len(dimensions))
    ordered = [dimensions[axis] for axis in order]
    if starts:
        windows = reshaped(windows, ordered)
    else:  # every index vector is empty, and names the same window
        window = ordered[len(ordered) - len(numbers.window_axes) :]
        windows = np.broadcast_to(reshaped(windows, window), ordered)
    return windows.transpose(inverse(order))


def scatter(operands: list[Any], numbers: Indexing, body: Body) -> Arrays:
    count = len(operands) // 2
    targets = [claim(operands, position) for position in range(count)]
    indices, *updates = operands[count:]
    if not updates[0].size:
        return targets

    dimensions, (batch, starts) = targets[0].shape, numbers.starts(indices)
    sizes = [1] * len(dimensions)
    spanned = other_axes(len(dimensions), numbers.collapsed_axes, numbers.batching_axes)
    for axis, window_axis in zip(spanned, numbers.window_axes, strict=True):
        sizes[axis] = updates[0].shape[window_axis]

    corners, offsets, fits = np.zeros(batch, np.int64), np.zeros(1, np.int64), np.ones(batch, bool)
    for axis, (whole, size) in enumerate(zip(dimensions, sizes, strict=True)):
        start = starts.get(axis, 0)
        fits &= (start >= 0) & (start <= whole - size)
        corners = corners * whole + start
        offsets = np.add.outer(offsets * whole, np.arange(size)).ravel()

    order, fits = numbers.order(updates[0].ndim), fits.ravel()
    rows = [reshaped(x.transpose(order), (math.prod(batch), offsets.size)) for x in updates]
    kept = slice(None) if fits.all() else fits
    positions = np.add.outer(corners.ravel()[kept], offsets).ravel()
    flat = [reshaped(x[kept], positions.shape) for x in rows]
    update_elements([x.reshape(-1) for x in targets], positions, flat, body)
    return targets


def update_elements(targets: Arrays, positions: Array, updates: Arrays, body: Body) -> None:
    """For each i in turn, set `targets[positions[i]] = body(targets[positions[i]], updates[i])`."""
    # NumPy rounds f16 and bf16 after each update, as it should, but lacks the narrower types.
    if all(
        opcode in _UNBUFFERED
        and (element_type.bits >= 16 or working_type(element_type) is element_type)
        for opcode, element_type in body.operations
    ):
        for target, values, operation in zip(targets, updates, body.operations, strict=True):
            _update_by_opcode(target, positions, values, *operation)
        return

    # A body need not be associative. Round n applies the nth update of every element at once.
    order = np.argsort(positions, kind="stable")
    ordered = positions[order]
    if body.returns_update:
        rounds = [order[np.diff(ordered, append=-1) != 0]]
    else:
        turns = np.arange(order.size) - np.searchsorted(ordered, ordered)
        order, limits = order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))
        rounds = [order[start:limit] for start, limit in itertools.pairwise([0, *limits])]
    for chosen in rounds:
        places = positions[chosen]
        results = body.combine([x[places] for x in targets], [x[chosen] for x in updates])
        for target, result in zip(targets, results, strict=True):
            target[places] = result


def _update_by_opcode(
    target: Array, positions: Array, updates: Array, opcode: str, element_type: PrimitiveType
) -> None:
    if element_type is not type_of(target):  # only the elements that are updated get rounded
        places, among_them = np.unique(positions, return_inverse=True)
        narrow = copied(target[places], element_type)
        _update_by_opcode(
            narrow, among_them, converted(updates, element_type), opcode, element_type
        )
        target[places] = converted(narrow, type_of(target))
        return
    zero = WINNING_ZERO.get(opcode) if element_type.is_floating else None
    if zero is not None:
        places = positions[is_exactly(target[positions], zero) | is_exactly(updates, zero)]
    _UNBUFFERED[opcode].at(target, positions, updates)
    if zero is not None:
        target[places[target[places] == 0]] = zero
