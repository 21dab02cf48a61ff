"""Compute reduce-window and select-and-scatter over sliding windows.

The operand is padded and dilated, and then every window is a strided view of it. Padding and holes
take no part, as in XLA, so a mask of the real elements travels with them as one more operand.

A large window is reduced one axis at a time. Where windows overlap much, as in a cumulative sum,
the runs of 1, 2, 4, ... elements from every position are made first, each from two of the last,
and a window is pieced together from those. That takes log(size) passes instead of size.
"""

import math
from collections.abc import Sequence

import numpy as np

from xlarray.hlo.attributes.readers import WindowAxis
from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    empty,
    filled,
    part_of,
    repeated,
    reshaped,
    type_of,
    windows_of,
)
from xlarray.hlo.evaluator.machine.bodies import Arrays, Body, Combine
from xlarray.hlo.evaluator.operations.elementwise import select
from xlarray.hlo.evaluator.operations.indexing import update_elements
from xlarray.hlo.evaluator.operations.movement import pad
from xlarray.hlo.evaluator.operations.reductions import MOST_IN_ORDER, fold

_TRUE, _FALSE = np.array(True), np.array(False)


def padding_of(window: WindowAxis) -> tuple[int, int, int]:
    return window.low, window.high, window.base_dilation - 1


def _span(window: WindowAxis) -> int:
    return (window.size - 1) * window.window_dilation + 1


def _count(window: WindowAxis, padded_size: int) -> int:
    """Count the windows that fit along an axis."""
    return max((padded_size - _span(window)) // window.stride + 1, 0)


def slide(padded: Array, window: dict[int, WindowAxis]) -> Array:
    """View the windows, with their positions in place of the given axes and their elements last."""
    dimensions = [
        _count(window[axis], size) if axis in window else size
        for axis, size in enumerate(padded.shape)
    ]
    if 0 in dimensions:
        return empty(type_of(padded), [*dimensions, *(each.size for each in window.values())])
    view = windows_of(padded, [_span(each) for each in window.values()], list(window))
    steps = [window[axis].stride if axis in window else 1 for axis in range(padded.ndim)]
    steps += [each.window_dilation for each in window.values()]
    return part_of(view, (slice(None, None, step) for step in steps))


def reduce_window(
    operands: Arrays, initial: Arrays | None, window: Sequence[WindowAxis], combine: Combine
) -> Arrays:
    """Reduce each window. Without `initial`, one more result says which hold a real element."""
    window = [*window, *[WindowAxis(1)] * (operands[0].ndim - len(window))]  # for the lanes
    padding = list(map(padding_of, window))
    results = len(operands) + 1 if initial is None else len(operands)
    fillers = initial or [np.zeros((), x.dtype) for x in operands]
    padded: Arrays = [pad(x, value, padding) for x, value in zip(operands, fillers, strict=True)]
    if initial is None or any(max(amounts) > 0 for amounts in padding):
        padded = [*padded, _real_elements(operands[0].shape, padding, padded[0].shape)]
        combine, initial = _skipping(combine), initial and [*initial, _TRUE]

    moving = {a: each for a, each in enumerate(window) if each.size * each.stride > 1}
    if math.prod(each.size for each in window) > MOST_IN_ORDER:
        for axis in reversed(moving):
            padded = _reduce_axis(padded, axis, moving[axis], combine)
        moving = {}
    return fold([slide(x, moving) for x in padded], len(window), combine, initial)[:results]


def _real_elements(
    dimensions: tuple[int, ...], padding: Sequence[tuple[int, int, int]], padded: tuple[int, ...]
) -> Array:
    sizes = [size if any(amounts) else 1 for size, amounts in zip(dimensions, padding, strict=True)]
    return repeated(pad(np.broadcast_to(_TRUE, sizes), _FALSE, padding), padded)


def _skipping(combine: Combine) -> Combine:
    """Wrap a reducer to skip padding. Each side gets a last array that flags the real elements."""

    def skipping(first: Arrays, second: Arrays) -> Arrays:
        (*ours, has_first), (*theirs, has_second) = first, second
        results = combine(ours, theirs)
        if not has_first.all():
            results = [select(has_first, *pair) for pair in zip(results, theirs, strict=True)]
        if not has_second.all():
            results = [select(has_second, *pair) for pair in zip(results, ours, strict=True)]
        return [*results, select(has_first, _TRUE, has_second)]

    return skipping


def _reduce_axis(runs: Arrays, axis: int, window: WindowAxis, combine: Combine) -> Arrays:
    length = runs[0].shape[axis]
    count = _count(window, length)
    if count * window.size <= 4 * length:
        return fold([slide(x, {axis: window}) for x in runs], runs[0].ndim, combine)

    def part(start: int | None, limit: int | None = None, step: int = 1) -> Arrays:
        return [x[(slice(None),) * axis + (slice(start, limit, step),)] for x in runs]

    total, start = None, 0
    for bit in range(window.size.bit_length()):
        if bit:
            half = window.window_dilation << (bit - 1)
            runs = combine(part(None, -half), part(half))
        if (window.size >> bit) & 1:
            pieces = part(start, start + (count - 1) * window.stride + 1, window.stride)
            total = pieces if total is None else combine(total, pieces)
            start += window.window_dilation << bit
    assert total is not None
    return total


def select_and_scatter(
    x: Array, source: Array, initial: Array, window: Sequence[WindowAxis], keeps: Body, body: Body
) -> Array:
    def choose(first: Arrays, second: Arrays) -> Arrays:
        (is_kept,) = keeps.run([first[0], second[0]])
        return [select(is_kept, *pair) for pair in zip(first, second, strict=True)]

    positions = np.arange(x.size).reshape(x.shape)
    _, chosen, is_real = reduce_window([x, positions], None, window, choose)
    result = filled(initial, x.shape)
    update_elements([reshaped(result, (x.size,))], chosen[is_real], [source[is_real]], body)
    return result
