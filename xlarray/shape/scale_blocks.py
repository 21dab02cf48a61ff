"""The blocks of an array that each share a scale."""

from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_SIZE, brief, integers
from xlarray.shape.boxes import Box

BlockLike: TypeAlias = Iterable[SupportsIndex | None] | None


def block_extents(block: BlockLike, dimensions: tuple[int, ...]) -> tuple[int, ...]:
    """Resolve `block` to an extent along every axis, from 1 up to the axis's size."""
    if block is None:
        block = (None,) * len(dimensions)
    if isinstance(block, tuple | list):
        block = [MAX_SIZE if extent is None else extent for extent in block]
    given = integers(block, "block")  # type: ignore[arg-type]
    if len(given) > len(dimensions):
        raise InvalidValueError(
            f"block has {len(given)} extents, but the rank is {len(dimensions)}"
        )
    if min(given, default=1) < 1:
        raise InvalidValueError(
            f"a block's extents are positive, or None for a whole axis; got {brief(min(given))}"
        )
    padded = (1,) * (len(dimensions) - len(given)) + given
    return tuple(max(min(pair), 1) for pair in zip(padded, dimensions, strict=True))


def scale_dimensions(dimensions: tuple[int, ...], extents: tuple[int, ...]) -> tuple[int, ...]:
    return Box.whole(dimensions).covering(extents).dimensions
