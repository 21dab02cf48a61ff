"""Count the bytes of an array. A dimension that is `?` counts as 1."""

import functools
import math

from xlarray.shape.shape import Shape, stored_bits
from xlarray.shape.storage.padding import logical_bytes


@functools.lru_cache(maxsize=4096)
def moved_bytes(array: Shape) -> int:
    """Return the cost of moving an array, in any layout. Each element takes whole bytes."""
    count = math.prod(size for size in array.dimensions if size != Shape.UNBOUNDED)
    return count * stored_bits(array.element_type, None) // 8


@functools.lru_cache(maxsize=4096)
def stored_bytes(array: Shape) -> int:
    return moved_bytes(array) if Shape.UNBOUNDED in array.dimensions else array.byte_size


@functools.lru_cache(maxsize=4096)
def padding_bytes(array: Shape) -> int:
    has_size = Shape.UNBOUNDED not in array.dimensions and 0 not in array.dimensions
    return array.byte_size - logical_bytes(array) if has_size else 0
