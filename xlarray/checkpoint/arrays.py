"""Small things that steps do with a checkpoint's tensors, which are nodes of lazy arrays."""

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
    """Give the bytes of a box in a tensor's first corner, which has at most so many elements."""
    sizes = []
    for size in reversed(tensor.dimensions):
        sizes.append(min(size, count))
        count //= max(sizes[-1], 1)
    corner = Band().fetch(tensor, Box.whole(tuple(sizes[::-1])))
    # Without a NumPy type, since importing ml_dtypes is slow.
    values = held(rewrites.converted(corner, element_type or tensor.element_type))
    return np.asarray(values.memory).tobytes()


def look_alike(first: Node, second: Node, tolerance: float = 1e-5) -> bool:
    """Tell whether all their values are the same, but for this relative rounding."""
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
    """Read a small tensor to tell."""
    return not read_numbers(tensor, PrimitiveType.F32).any()


def swapped(tensor: Node) -> Node:
    """Exchange the last two axes."""
    axes = list(range(len(tensor.dimensions)))
    return rewrites.transposed(tensor, axes[:-2] + axes[-2:][::-1])


def interleaved(tensor: Node, rows: int) -> Node:
    """In each group of so many rows, let those of its two halves take turns."""
    count, *rest = tensor.dimensions
    halves = rewrites.reshaped(tensor, (count // rows, 2, rows // 2, *rest))
    pairs = rewrites.transposed(halves, (0, 2, 1, *range(3, 3 + len(rest))))
    return rewrites.reshaped(pairs, tensor.dimensions)
