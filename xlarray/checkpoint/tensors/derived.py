"""Tensors that are another one, seen or mended in some way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.tensors.base import Access, Tensor, Window
from xlarray.engine.blocks import row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.shape.boxes import Box


@dataclass(frozen=True)
class Derived(Tensor):
    """Made of one other tensor, whose type and dimensions it has unless it says otherwise."""

    source: Tensor

    def __post_init__(self) -> None:
        vars(self).setdefault("element_type", self.source.element_type)
        vars(self).setdefault("dimensions", self.source.dimensions)

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.source,)


@dataclass(frozen=True)
class Transposed(Derived):
    """With the axes reversed."""

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.source.dimensions[::-1]
        super().__post_init__()

    @property
    def access(self) -> Access:
        access, last = self.source.access, len(self.dimensions) - 1
        order = tuple(last - axis for axis in access.minor_to_major)
        return access._replace(minor_to_major=order, granule=access.granule[::-1])

    def windows(self, box: Box) -> Iterator[Window]:
        axes = row_major_order(len(self.dimensions))
        for part, view, buffer in self.source.windows(_reversed(box)):
            yield Window(_reversed(part), view.transposed(axes), buffer)


def _reversed(box: Box) -> Box:
    return Box(box.start[::-1], box.dimensions[::-1])


@dataclass(frozen=True)
class Elementwise(Derived):
    """With a NumPy function of each element, for the rare file that stores another value."""

    function: Callable[[NDArray[Any]], NDArray[Any]]

    def windows(self, box: Box) -> Iterator[Window]:
        stored = np.asarray(self.source.read(box)).view(self.element_type.dtype)
        yield Window.dense(box, self.element_type, Buffer.borrow(self.function(stored)))


def byte_swapped(tensor: Tensor) -> Tensor:
    """For a big-endian file."""
    return Elementwise(tensor, _swap) if tensor.element_type._format.size > 1 else tensor


def _swap(values: NDArray[Any]) -> NDArray[Any]:
    width = values.itemsize // 2 if values.dtype.kind == "c" else values.itemsize
    return values.view(f"u{width}").byteswap()
