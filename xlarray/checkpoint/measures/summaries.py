"""How good a conversion is, in a few figures."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from xlarray.checkpoint.measures.differences import Difference
from xlarray.checkpoint.quantized import planes_of, stored_bytes
from xlarray.graph.nodes import Node


class Size(NamedTuple):
    byte_size: int  # as stored, with scales
    weights: int  # the number of values

    @classmethod
    def of(cls, tensors: Mapping[str, Node]) -> "Size":
        planes = (plane for key, one in tensors.items() for plane in planes_of(one, key).values())
        weights = sum(math.prod(tensor.dimensions) for tensor in tensors.values())
        return cls(sum(stored_bytes(plane) for plane in planes), weights)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.byte_size / self.weights if self.weights else 0


class Summary(NamedTuple):
    """A summary has sizes and relative errors, each `norm(first - second) / norm(first)`."""

    first: Size
    second: Size
    relative_error: float | None  # of all floating tensors that both have, if there are any
    errors: dict[str, float]  # of each of those, the worst first

    @classmethod
    def of(cls, sizes: Iterable[Size], squares: Mapping[str, tuple[float, float]]) -> "Summary":
        first, second = sizes
        errors = {name: _relative(*pair) for name, pair in squares.items()}
        totals = [sum(column) for column in zip(*squares.values(), strict=True)]
        worst_first = dict(sorted(errors.items(), key=lambda item: -item[1]))
        return cls(first, second, _relative(*totals) if totals else None, worst_first)


class Differences(list[Difference]):
    """The differences list the tensors that differ, with a summary of all tensors if one was asked
    for.
    """

    def __init__(self, differences: Iterable[Difference], summary: Summary | None = None) -> None:
        super().__init__(differences)
        self.summary = summary


def _relative(values: float, errors: float) -> float:
    if errors in (0, math.inf):
        return errors
    return math.sqrt(errors / values) if values else math.inf
