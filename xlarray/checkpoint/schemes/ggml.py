"""Encodes a tensor in one of ggml's block types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.findings import Finding, Judge, sum_squares
from xlarray.checkpoint.quantized import Blocks
from xlarray.graph.codecs.planes import Encoder, Plane
from xlarray.graph.codecs.records import Records, encode
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import converted, sliced
from xlarray.graph.sinks.counting import Range, count
from xlarray.naming import naming_tensor
from xlarray.shape.block_types import BlockType
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

# The scales of blocks are f16, and may vanish if no value of a tensor reaches this power of two.
_SMALL_EXPONENT = -10
# Such a tensor may be off by so much. Sound scales give about 0.3 with two bits, and 0.5 with less.
_LARGEST_ERROR, _LARGEST_TERNARY_ERROR = 0.5, 0.7


@dataclass(frozen=True, eq=False)
class RowEncoder(Encoder, Judge):
    """Encode rows as ggml's blocks.

    `importance` gives the weights of the columns of each expert, by its number.
    """

    key: str
    kind: BlockType
    importance: Callable[[int], NDArray[np.float32]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        *rows, columns = self.dimensions
        # With importance, some types look at a whole row.
        width = max(columns, self.kind.length) if self.importance else self.kind.length
        vars(self)["block"] = *(1,) * len(rows), width

    def blocks(self) -> Blocks:
        dimensions, extents = map(self.kind.stored_dimensions, (self.dimensions, self.block))
        return Blocks(Plane(PrimitiveType.U8, dimensions, self, 0, extents), self.kind)

    def encode(self, box: Box, band: Band) -> list[tuple[Box, Source]]:
        values, place = band.fetch(self.source, box), Box(*map(self.kind.stored_dimensions, box))
        records, done = Source.dense(PrimitiveType.U8, place.dimensions), 0
        for part, weights in self._parts(box):
            size = part.size // self.kind.length * self.kind.size
            own, target = sliced(values, part.relative_to(box)), records.buffer.part(done, size)
            if fault := encode(self.kind.name, own, weights, target):
                with naming_tensor(self.key):
                    raise fault._replace(at=part.moved_by(fault.at).start).error(self.kind.name)
            done += size
        band.review(lambda: self._measure_if_small(values, records))
        return [(place, records)]

    def loss(self, figures: Sequence[Sequence[float]]) -> str | None:
        small, squares, error_squares = map(math.fsum, zip(*figures, strict=True))
        is_ternary = 8 * self.kind.size < 2 * self.kind.length
        limit = _LARGEST_TERNARY_ERROR if is_ternary else _LARGEST_ERROR
        if small < self.size or error_squares <= limit**2 * squares:
            return None
        return (
            f"its values are too small for the scales of {self.kind}, and would be off by "
            f"{math.sqrt(error_squares / squares):.0%}; --keep preserves them"
        )

    def _measure_if_small(self, values: Node, records: Source) -> Finding | None:
        wide = converted(values, PrimitiveType.F32)
        small = Range.near_zero(wide.format, wide.format.power_of_two(_SMALL_EXPONENT))
        first_row = sliced(wide, Box.whole((*[1] * (len(self.block) - 1), wide.dimensions[-1])))
        if any(count(node, small) != [node.size] for node in (first_row, wide)):
            return None
        return Finding(
            self, (values.size, *sum_squares(values, Band().fetch(Records(records, self.kind))))
        )

    def _parts(self, box: Box) -> Iterator[tuple[Box, NDArray[np.float32] | None]]:
        """Yield the whole box or, with importance, each of its matrices with its weights."""
        if self.importance is None:
            yield box, None
            return
        first = Box(box.start, (1,) * (len(box.start) - 2) + box.dimensions[-2:])
        for corner in np.ndindex(box.dimensions[:-2]):
            matrix = first.moved_by((*corner, 0, 0))
            yield matrix, self.importance(matrix.start[-3] if corner else 0)
