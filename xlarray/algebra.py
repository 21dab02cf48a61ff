"""The shape algebra: questions about shapes, and shapes made from others.

Wherever a shape is expected, its text will do. Where a layout matters, an array that has none is
taken as row-major.
"""

from collections.abc import Callable, Iterable
from typing import SupportsIndex

from xlarray.engine import threads
from xlarray.shape.algebra.axes import (
    append_axis,
    delete_axes,
    filter_axes,
    move_axis_to_major,
    permute_axes,
    physical_shape,
)
from xlarray.shape.algebra.bitcasts import (
    align_layouts,
    find_transpose_021,
    reshape_is_bitcast,
    transpose_is_bitcast,
)
from xlarray.shape.algebra.comparisons import compatible, equal, fits_within
from xlarray.shape.algebra.precision import can_upcast, higher_precision_type
from xlarray.shape.algebra.reshapes import degenerate_axes_changed, unmodified_axes
from xlarray.shape.algebra.trees import map_subshapes, replace_subshape, subshape, subshapes
from xlarray.shape.arguments import check_callable
from xlarray.shape.shape import ShapeLike
from xlarray.shape.storage.offsets import byte_strides, data_byte_size, index_at, indices, offset_of

__all__ = [
    "align_layouts",
    "append_axis",
    "byte_strides",
    "can_upcast",
    "compatible",
    "data_byte_size",
    "degenerate_axes_changed",
    "delete_axes",
    "equal",
    "filter_axes",
    "find_transpose_021",
    "fits_within",
    "higher_precision_type",
    "index_at",
    "indices",
    "map_subshapes",
    "move_axis_to_major",
    "offset_of",
    "permute_axes",
    "physical_shape",
    "replace_subshape",
    "reshape_is_bitcast",
    "subshape",
    "subshapes",
    "transpose_is_bitcast",
    "unmodified_axes",
    "visit_in_parallel",
]

_MOST_THREADS = 64


def visit_in_parallel(
    shape: ShapeLike,
    visit: Callable[[tuple[int, ...]], object],
    start: Iterable[SupportsIndex] | None = None,
    limit: Iterable[SupportsIndex] | None = None,
    strides: Iterable[SupportsIndex] | None = None,
) -> bool:
    """Call `visit` with each of `indices(shape, start, limit, strides)`, on the pool's threads.

    A visit stops the walk by raising, or by returning a false value other than None; visits that
    have begun still finish. The result is whether nothing stopped it.

    >>> xl.algebra.visit_in_parallel("f32[2,3]", lambda index: sum(index) < 3)
    False
    """
    check_callable(visit, "visit")
    remaining = indices(shape, start, limit, strides)

    def stops(index: tuple[int, ...]) -> bool:
        return (outcome := visit(index)) is not None and not outcome

    return not threads.for_each(remaining, stops, threads.available(_MOST_THREADS))
