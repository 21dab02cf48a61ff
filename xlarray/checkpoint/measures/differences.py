"""How two tensors of one name differ."""

from dataclasses import dataclass
from typing import Any

from xlarray.shape.block_types import BlockShape
from xlarray.shape.shape import Shape


@dataclass(frozen=True)
class Difference:
    """A difference is a tensor that one side lacks, or that differs in type, dimensions or
    values.
    """

    name: str
    first: Shape | BlockShape | None
    second: Shape | BlockShape | None
    changed: int = 0  # how many elements differ by more than the tolerance
    largest_error: float = 0  # among those; infinite where only one side is NaN
    index: tuple[int, ...] | None = None  # of the first element with that error
    values: tuple[Any, Any] | None = None  # of both sides at that index
