"""ggml's block types, in which a record of some bytes holds a run of a row's values."""

import math
from typing import NamedTuple

from xlarray.errors import InvalidValueError


class BlockType(NamedTuple):
    name: str
    length: int  # of a record, in values
    size: int  # in bytes

    def __str__(self) -> str:
        return self.name

    def stored_dimensions(self, dimensions: tuple[int, ...]) -> tuple[int, ...]:
        """Return the dimensions of the bytes that encode values of these dimensions."""
        if not dimensions or dimensions[-1] % self.length:
            raise InvalidValueError(
                f"{self} needs rows of a multiple of {self.length} values; "
                f"got the dimensions {list(dimensions)}"
            )
        return *dimensions[:-1], dimensions[-1] // self.length * self.size


class BlockShape(NamedTuple):
    """A block shape stands in for `Shape` in listings, for an array of a block type."""

    element_type: BlockType
    dimensions: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.element_type}[{','.join(map(str, self.dimensions))}]"

    @property
    def element_count(self) -> int:
        return math.prod(self.dimensions)

    @property
    def byte_size(self) -> int:
        return math.prod(self.element_type.stored_dimensions(self.dimensions))
