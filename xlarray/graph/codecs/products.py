"""A low-rank update adds a product of two thin matrices to a matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import InvalidValueError
from xlarray.graph.access import Access, common_granule
from xlarray.graph.codecs.scaling import working_format
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source, Stage
from xlarray.graph.plans import number_of
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

if TYPE_CHECKING:
    from xlarray.graph.lowering.blocks import Blocks, Located
    from xlarray.graph.lowering.steps import Lowering

Numbers: TypeAlias = NDArray[np.float32] | float

_F32 = PrimitiveType.F32
# This many elements follow each row of the right factor. The kernel reads a whole vector however
# narrow a block is, and rows that are a power of two apart would compete for the same cache sets.
_PADDING = 48
_ROWS_IN_BLOCK = 32  # so that the right factor is used many times once it is in cache


@dataclass(frozen=True, eq=False)
class Updated(Node):
    """Compute `source * keep + (left @ right) * strength` in f32.

    `factors` returns `keep` and `strength` for a slice of the rows.
    """

    source: Node
    left: Node
    right: Node
    factors: Callable[[slice], tuple[Numbers, Numbers]]
    subject: str  # names the update in error messages

    def __post_init__(self) -> None:
        vars(self).update(element_type=_F32, dimensions=self.source.dimensions)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.source, self.left, self.right

    def find_access(self) -> Access:
        return self.source.access

    def part(self, box: Box, band: Band) -> Node:
        (row, column), (rows, columns), rank = box.start, box.dimensions, self.left.dimensions[1]
        left = np.empty((rows, rank + 2), np.float32)
        left[:, :rank] = band.numbers(self.left, Box((row, 0), (rows, rank)), _F32)
        left[:, rank], left[:, rank + 1] = self.factors(box.slices[0])
        right = np.zeros((rank, columns + _PADDING), np.float32)
        right[:, :columns] = band.numbers(self.right, Box((0, column), (rank, columns)), _F32)
        if not (np.isfinite(left).all() and np.isfinite(right).all()):
            raise InvalidValueError(f"{self.subject} holds NaN or infinity")
        operands = band.fetch(self.source, box), Source.of_numbers(left), Source.of_numbers(right)
        return _Updating(_F32, box.dimensions, operands)


@dataclass(frozen=True, eq=False)
class _Updating(Stage):
    def find_access(self) -> Access:
        access = self.operands[0].access
        return access._replace(granule=common_granule(access.granule, (_ROWS_IN_BLOCK, 1)))

    def write(self, lowering: Lowering, blocks: Blocks, target: Located, saturate: bool) -> None:
        from xlarray.engine.execution.schedules import Place
        from xlarray.kernels.low_rank import LANES, Update, updater

        weight, left, right = self.operands
        form, size = working_format(weight.format), self.format.size
        rank, pitch = right.dimensions

        def emit(blocks: Blocks, target: Located, saturate: bool) -> None:
            (rows, columns), inside = blocks.dimensions, Box.whole(blocks.dimensions)
            if columns >= LANES:
                weights, result = lowering.dense(weight, blocks, form), target
            else:
                forms = form, target.view.format
                weights, result = (lowering.slot(blocks, own, (rows, LANES)) for own in forms)
                lowering.write(weight, blocks, weights.sliced(inside))
            job = Update(
                rows=rows, columns=max(columns, LANES), rank=rank, right_pitch=pitch * size
            )
            lefts = Place.in_buffer(number_of(left), blocks.offsets((left.dimensions[1] * size, 0)))
            rights = Place.in_buffer(number_of(right), blocks.offsets((0, size)))
            kernel = updater(form, target.view.format, saturate).address
            lowering.call(blocks.numbers, kernel, job, weights.place, result.place, lefts, rights)
            if result is not target:
                lowering.copy(blocks, result.sliced(inside), target)

        lowering.write_in_units(blocks, target, saturate, 1, 0, emit)
