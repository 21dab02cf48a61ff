"""Helpers that read, compare and rearrange a checkpoint's tensors, which are lazy nodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.graph import rewrites
from xlarray.graph.bands import pieces_of
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node
from xlarray.graph.sinks.comparing import equal
from xlarray.graph.storing import held
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


def read_numbers(tensor: Node, element_type: PrimitiveType | None = None) -> NDArray[Any]:
    """Read a small tensor."""
    return Band().numbers(tensor, None, element_type)


def first_elements(tensor: Node, count: int, element_type: PrimitiveType | None = None) -> bytes:
    """Return the bytes of a box of at most `count` elements at a tensor's first corner."""
    sizes = []
    for size in reversed(tensor.dimensions):
        sizes.append(min(size, count))
        count //= max(sizes[-1], 1)
    corner = Band().fetch(tensor, Box.whole(tuple(sizes[::-1])))
    # Without a NumPy type, since importing ml_dtypes is slow.
    values = held(rewrites.converted(corner, element_type or tensor.element_type))
    return np.asarray(values.memory).tobytes()


def look_alike(first: Node, second: Node, tolerance: float = 1e-5) -> bool:
    """Tell whether two tensors have the same values, within a relative tolerance."""
    if first.dimensions != second.dimensions:
        return False
    if first == second or (first.shape == second.shape and equal(first, second)):
        return True
    for box, numbers in pieces_of(first, PrimitiveType.F32):
        others = Band().numbers(second, box, PrimitiveType.F32)
        if not np.allclose(numbers, others, rtol=tolerance, atol=1e-6, equal_nan=True):
            return False
    return True


def is_all_zeros(tensor: Node) -> bool:
    """Tell whether a small tensor is all zeros. This reads its values."""
    return not read_numbers(tensor, PrimitiveType.F32).any()


def swapped(tensor: Node) -> Node:
    """Exchange the last two axes."""
    axes = list(range(len(tensor.dimensions)))
    axes[-2:] = reversed(axes[-2:])
    return rewrites.transposed(tensor, axes)


def without_leading_ones(dimensions: tuple[int, ...]) -> tuple[int, ...]:
    """Drop leading dimensions of size 1, as llama-quantize does. The last always stays."""
    while len(dimensions) > 1 and dimensions[0] == 1:
        dimensions = dimensions[1:]
    return dimensions


def span(tensor: Node, axis: int, start: int, stop: int) -> Node:
    """Take a range along one axis."""
    box = Box.whole(tensor.dimensions).with_axes(axis, 1, Box.between((start,), (stop,)))
    return rewrites.sliced(tensor, box)


def regrouped(tensor: Node, axis: int, rows: int, columns: int, run: int = 1) -> Node:
    """View an axis as grids of `rows` x `columns` runs of elements, and transpose each grid."""
    before, (size, *after) = tensor.dimensions[:axis], tensor.dimensions[axis:]
    sizes = *before, size // (rows * columns * run), rows, columns, run, *after
    axes = [*range(axis + 1), axis + 2, axis + 1, *range(axis + 3, len(sizes))]
    grids = rewrites.transposed(rewrites.reshaped(tensor, sizes), axes)
    return rewrites.reshaped(grids, tensor.dimensions)
