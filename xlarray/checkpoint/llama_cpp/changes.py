"""Defines how a parameter's values change on their way into a GGUF, and each change's inverse.

They take tensors whose dimensions have been checked against the config.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.arrays import regrouped, span, swapped
from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.records import Records
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Derived, Node, Source
from xlarray.graph.rewrites import broadcast, computed, concatenated, converted, reshaped
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

_F32 = PrimitiveType.F32


class Change(Protocol):
    def forward(self, tensor: Node, config: Config) -> Node: ...

    def backward(self, tensor: Node, config: Config) -> Node: ...


@dataclass(frozen=True)
class Regrouped:
    """From `start` on, an axis is made of grids of runs, and each grid is transposed."""

    grid: Callable[[Config], tuple[int, int, int]]  # its rows, its columns, and a run's length
    axis: int = 0
    start: Callable[[Config], int] = lambda config: 0

    def forward(self, tensor: Node, config: Config) -> Node:
        return self._apply(tensor, self.start(config), *self.grid(config))

    def backward(self, tensor: Node, config: Config) -> Node:
        rows, columns, run = self.grid(config)
        return self._apply(tensor, self.start(config), columns, rows, run)

    def _apply(self, tensor: Node, start: int, rows: int, columns: int, run: int) -> Node:
        if 1 in (rows, columns):
            return tensor
        if isinstance(tensor, Records) and self.axis < len(tensor.dimensions) - 1:
            # Moving rows before they are decoded takes a fraction of the memory.
            return Records(self._apply(tensor.stored, start, rows, columns, run), tensor.kind)
        rest = span(tensor, self.axis, start, tensor.dimensions[self.axis])
        rest = regrouped(rest, self.axis, rows, columns, run)
        return concatenated([span(tensor, self.axis, 0, start), rest], self.axis)


@dataclass(frozen=True)
class Reshaped:
    """A tensor is reshaped between two lists of sizes. In each, one size is -1 and stands for the
    rest.
    """

    before: Callable[[Config], tuple[int, ...]]
    after: Callable[[Config], tuple[int, ...]]

    def forward(self, tensor: Node, config: Config) -> Node:
        return _reshaped(tensor, self.after(config))

    def backward(self, tensor: Node, config: Config) -> Node:
        return _reshaped(tensor, self.before(config))


def _reshaped(tensor: Node, sizes: tuple[int, ...]) -> Node:
    rest = tensor.size // -math.prod(sizes)
    return reshaped(tensor, tuple(rest if size < 0 else size for size in sizes))


class Transposed:
    """The last two axes are exchanged."""

    def forward(self, tensor: Node, config: Config) -> Node:
        return swapped(tensor)

    backward = forward


class PlusOne:
    """transformers adds 1 to a norm's gains when it runs them, and llama.cpp does not."""

    def forward(self, tensor: Node, config: Config) -> Node:
        return _with_one("add", tensor)

    def backward(self, tensor: Node, config: Config) -> Node:
        return _with_one("subtract", tensor)


def _with_one(operation: str, tensor: Node) -> Node:
    ones = broadcast(Source.of_numbers(np.ones((), np.float32)), tensor.dimensions)
    return computed(operation, _F32, converted(tensor, _F32), ones)


class NegativeExponential:
    """transformers has the logarithm of a rate of decay, and llama.cpp has its negative."""

    def forward(self, tensor: Node, config: Config) -> Node:
        return _Mapped(tensor, lambda values: -np.exp(values))

    def backward(self, tensor: Node, config: Config) -> Node:
        return _Mapped(tensor, lambda values: np.log(-values))


@dataclass(frozen=True, eq=False)
class _Mapped(Derived):
    """A function is applied to each element. NumPy computes it in f64, so it is only for small
    tensors.
    """

    function: Callable[[NDArray[Any]], NDArray[Any]]

    def __post_init__(self) -> None:
        vars(self)["element_type"] = _F32
        super().__post_init__()

    def part(self, box: Box, band: Band) -> Node:
        values = band.numbers(self.source, box, PrimitiveType.F64)
        with np.errstate(all="ignore"):
            result = self.function(values).astype(np.float32)
        if (wrong := values[~np.isfinite(result)]).size:
            raise InvalidValueError(
                f"a rate of decay is stored as {wrong[0]:g}, which is out of range"
            )
        return Source.of_numbers(result)
