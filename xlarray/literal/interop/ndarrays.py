"""NumPy's arrays as sources and targets, whatever their strides and byte order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, address_of
from xlarray.engine.copies import Copy
from xlarray.engine.views import View
from xlarray.graph.bands import Job, run_jobs
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import converted
from xlarray.graph.sinks.targets import Sink, check_distinct, check_writable
from xlarray.graph.storing import held
from xlarray.kernels.formats import BYTE
from xlarray.literal.interop.placements import Strided, numpy_placement
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of, primitive_type


def locate(array: NDArray[Any]) -> tuple[Strided, Buffer] | None:
    """Return an array's placement and buffer, or None if no view can describe it."""
    if (placement := numpy_placement(array.dtype, array.shape, array.strides)) is None:
        return None
    address = address_of(array) - placement.first
    return placement, Buffer(array, address, placement.size, array.flags.writeable)


def node_of_ndarray(array: NDArray[Any], is_copy: bool = False) -> Node:
    """Wrap an array as a node. A copy becomes read-only, or writes to it would be lost."""
    if is_copy:
        array = array.view()
        array.flags.writeable = False
    if (found := locate(array)) is None:
        return _Misfit(array.view())  # nobody else can reshape this view
    placement, buffer = found
    return Source(placement.element_type, placement.view, buffer)


def _memory_of(array: NDArray[Any]) -> tuple[Buffer, int]:
    """Give the bytes that an array spans, and how far into them its first element lies."""
    first = address_of(array)
    low, high = (first, first + array.nbytes) if array.flags.forc else byte_bounds(array)
    return Buffer(array, low, high - low, array.flags.writeable), first - low


def _byte_view(array: NDArray[Any]) -> tuple[View, Buffer]:
    """See an array as bytes in native order, along two more axes: a complex part, and its byte."""
    width = format_of(primitive_type(array.dtype)).part.size
    memory, first = _memory_of(array)
    dimensions = *array.shape, array.itemsize // width, width
    if array.dtype.isnative:
        return View(BYTE, dimensions, (*array.strides, width, 1), first), memory
    return View(BYTE, dimensions, (*array.strides, width, -1), first + width - 1), memory


def _copy_bytes(source: NDArray[Any], target: NDArray[Any]) -> None:
    source_view, source_buffer = _byte_view(source)
    target_view, target_buffer = _byte_view(target)
    Copy(source_view, target_view).run(source_buffer, target_buffer)


@dataclass(frozen=True, eq=False)
class _Misfit(Sink):
    """A misfit is an array in the other byte order, or with strides that split its elements."""

    array: NDArray[Any]

    def __post_init__(self) -> None:
        vars(self).update(
            element_type=primitive_type(self.array.dtype), dimensions=self.array.shape
        )

    @property
    def memory(self) -> Buffer:
        return _memory_of(self.array)[0]

    def part(self, box: Box, band: Band) -> Node:
        result = Source.dense(self.element_type, box.dimensions)
        _copy_bytes(self._box(box), result.numbers)
        return result

    def check(self) -> None:
        check_writable(self.memory)
        if self.size:
            check_distinct(
                zip(self.array.shape, self.array.strides, strict=True), self.array.itemsize
            )

    def fill(self, node: Node, saturate: bool) -> None:
        def visit(box: Box, band: Band) -> None:
            values = held(converted(band.fetch(node, box), self.element_type, saturate))
            _copy_bytes(values.numbers, self._box(box))

        run_jobs([Job([node], visit, held_bytes=self.array.itemsize)])

    def _box(self, box: Box) -> NDArray[Any]:
        key: Any = *box.slices, ...
        return np.asarray(self.array[key])
