"""Tensors that are another one, seen or mended in some way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.tensors.base import Access, Tensor, Window
from xlarray.engine.buffers import Buffer
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of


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
    """With the last two axes exchanged."""

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = _exchanged(self.source.dimensions)
        super().__post_init__()

    @property
    def access(self) -> Access:
        access, axes = self.source.access, _exchanged(tuple(range(len(self.dimensions))))
        order = tuple(axes[axis] for axis in access.minor_to_major)
        return access._replace(minor_to_major=order, granule=_exchanged(access.granule))

    def windows(self, box: Box) -> Iterator[Window]:
        axes = _exchanged(tuple(range(len(self.dimensions))))
        for part, view, buffer in self.source.windows(Box(*map(_exchanged, box))):
            yield Window(Box(*map(_exchanged, part)), view.transposed(axes), buffer)


def _exchanged(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return numbers[:-2] + numbers[-2:][::-1]


@dataclass(frozen=True)
class Reinterpreted(Derived):
    """The same bits, as another type of the same size."""

    element_type: PrimitiveType

    def windows(self, box: Box) -> Iterator[Window]:
        for part, view, buffer in self.source.windows(box):
            yield Window(part, view._replace(format=format_of(self.element_type)), buffer)


@dataclass(frozen=True)
class Elementwise(Derived):
    """With a NumPy function of each element, for the rare file that stores another value."""

    function: Callable[[NDArray[Any]], NDArray[Any]]

    def windows(self, box: Box) -> Iterator[Window]:
        stored = np.asarray(self.source.read(box)).view(self.element_type.dtype)
        yield Window.dense(box, self.element_type, Buffer.borrow(self.function(stored)))


def shifted(tensor: Tensor, amount: int) -> Tensor:
    """Integers plus a number. They wrap."""
    if not amount:
        return tensor
    number = np.array(amount).astype(tensor.element_type.dtype)
    return Elementwise(tensor, functools.partial(np.add, number))


def byte_swapped(tensor: Tensor) -> Tensor:
    """For a big-endian file."""
    return Elementwise(tensor, _swap) if format_of(tensor.element_type).size > 1 else tensor


def _swap(values: NDArray[Any]) -> NDArray[Any]:
    width = values.itemsize // 2 if values.dtype.kind == "c" else values.itemsize
    return values.view(f"u{width}").byteswap()
