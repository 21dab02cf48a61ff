"""Apply a NumPy function to each element, for the rare file whose stored values need changing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Derived, Node, Source
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


@dataclass(frozen=True, eq=False)
class Applied(Derived):
    """The function maps a vector to one of equal length, which is read as `element_type`."""

    function: Callable[[NDArray[Any]], NDArray[Any]]
    element_type: PrimitiveType

    def find_access(self) -> Access:
        return self.source.access.holding(2 * self.format.size)

    def part(self, box: Box, band: Band) -> Node:
        bits = self.function(band.numbers(self.source, box).ravel())
        return Source.dense(self.element_type, box.dimensions, Buffer.borrow(bits))


def reinterpreted(node: Node, element_type: PrimitiveType) -> Node:
    """Read the same bits as another type of the same size."""
    return Applied(node, np.asarray, element_type)


def shifted(node: Node, amount: int) -> Node:
    """Add a number to integers, which wrap."""
    if not amount:
        return node
    number = np.array(amount).astype(node.element_type.dtype)
    return Applied(node, functools.partial(np.add, number), node.element_type)


def byte_swapped(node: Node) -> Node:
    return Applied(node, _swap, node.element_type) if node.format.size > 1 else node


def _swap(values: NDArray[Any]) -> NDArray[Any]:
    width = values.itemsize // 2 if values.dtype.kind == "c" else values.itemsize
    return values.view(f"u{width}").byteswap()
