"""*Planes* are arrays that one pass makes together, such as a weight's codes and scales."""

from __future__ import annotations

from dataclasses import dataclass

from xlarray.graph.access import Access, common_granule
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Derived, Node, Source
from xlarray.graph.rewrites import sliced
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


class Encoder(Derived):
    """An encoder turns each block of its source into a block of each of its planes."""

    block: tuple[int, ...]

    def encode(self, box: Box, band: Band) -> list[tuple[Box, Source]]:
        """Return each plane's part for a box of whole blocks, with its place in that plane."""
        raise NotImplementedError

    def planes_in(self, box: Box, band: Band) -> list[tuple[Box, Source]]:
        return band.once((self, box, "planes"), lambda: self.encode(box, band))


@dataclass(frozen=True, eq=False)
class Plane(Node):
    """A plane is one result of an encoder, with `extents` elements for each block.

    Any axes beyond those belong whole to each block.
    """

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    encoder: Encoder
    index: int
    extents: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Encoder]:
        return (self.encoder,)

    def find_access(self) -> Access:
        access, block = self.encoder.access, self.encoder.block
        triples = zip(common_granule(access.granule, block), block, self.extents, strict=True)
        granule = tuple(size // extent * own for size, extent, own in triples)
        further = tuple(reversed(range(len(block), len(self.dimensions))))
        return access._replace(
            minor_to_major=further + access.minor_to_major,
            granule=granule + self.dimensions[len(block) :],
            held_bytes=(access.held_bytes + 1) * self.encoder.size / max(self.size, 1),
        )

    def part(self, box: Box, band: Band) -> Node:
        encoder, rank = self.encoder, len(self.extents)
        blocks = Box(box.start[:rank], box.dimensions[:rank]).covering(self.extents)
        corners = blocks.start, blocks.limit
        start, limit = (tuple(map(int.__mul__, corner, encoder.block)) for corner in corners)
        wanted = Box.between(start, tuple(map(min, limit, encoder.dimensions)))
        place, values = encoder.planes_in(wanted, band)[self.index]
        return sliced(values, box.relative_to(place))
