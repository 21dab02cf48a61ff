"""Tensors that one pass makes together, such as a weight's codes and its scales."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from xlarray.checkpoint.tensors.base import Access, Tensor, Window, common_granule
from xlarray.engine.operations.scaling import working_format
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.shape import Shape


class Encoder(ABC):
    """Turns each block of a tensor into a block of each of its *planes*."""

    source: Tensor
    block: tuple[int, ...]

    @abstractmethod
    def encode(self, box: Box) -> list[Window]:
        """Each plane's part for a box of whole blocks, dense and row-major."""

    def loss(self) -> str | None:
        """Say how the blocks that were encoded are ruined, if they are."""
        return None

    def values(self, box: Box) -> Window:
        return working_values(self.source, box)


def working_values(tensor: Tensor, box: Box) -> Window:
    """Dense, in a type that the kernels read."""
    own = tensor.element_type
    working = own if working_format(format_of(own)) == format_of(own) else PrimitiveType.F32
    return Window.dense(box, working, tensor.read(box, working))


class Plane(Tensor):
    """One result of an encoder, which gives it `extents` elements for each block.

    Any axes that it has beyond those belong whole to each block. Reading it encodes the blocks that
    are touched. A writer asks the encoder for all planes at once.
    """

    def __init__(
        self, encoder: Encoder, index: int, shape: Shape, extents: tuple[int, ...]
    ) -> None:
        self.element_type, self.dimensions = shape.element_type, shape.dimensions
        self.encoder, self.index, self._extents = encoder, index, extents

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.encoder.source,)

    @property
    def access(self) -> Access:
        access, block = self.encoder.source.access, self.encoder.block
        triples = zip(common_granule(access.granule, block), block, self._extents, strict=True)
        granule = tuple(size // extent * own for size, extent, own in triples)
        further = tuple(reversed(range(len(block), len(self.dimensions))))
        return access._replace(
            minor_to_major=further + access.minor_to_major,
            granule=granule + self.dimensions[len(block) :],
        )

    def loss(self) -> str | None:
        return self.encoder.loss() or super().loss()

    def windows(self, box: Box) -> Iterator[Window]:
        start, limit = [], []
        for axis, (extent, own) in enumerate(zip(self.encoder.block, self._extents, strict=True)):
            start.append(box.start[axis] // own * extent)
            limit.append(min(-(-box.limit[axis] // own) * extent, self.inputs[0].dimensions[axis]))
        blocks = Box.between(tuple(start), tuple(limit))
        yield self.encoder.encode(blocks)[self.index].within(box)
