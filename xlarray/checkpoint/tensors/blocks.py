"""A tensor in one of ggml's block types: bytes that hold its rows, record by record."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.naming import naming_tensor
from xlarray.checkpoint.tensors import counting
from xlarray.checkpoint.tensors.base import (
    Access,
    Tensor,
    Window,
    allocate_block,
    gather,
)
from xlarray.checkpoint.tensors.encoded import Encoder, Plane
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.shape.block_types import BlockShape, BlockType
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.shape import Shape

# The scales of blocks are f16, and may vanish if no value of a tensor reaches this power of two.
_SMALL_EXPONENT = -10
_LARGEST_ERROR = 0.5  # of such a tensor. With sound scales, two bits a weight give about 0.3.


@dataclass(frozen=True)
class Blocks(Quantized):
    records: Tensor
    kind: BlockType

    def __post_init__(self) -> None:
        *rows, size = self.records.dimensions
        vars(self)["dimensions"] = *rows, size // self.kind.size * self.kind.length

    @classmethod
    def encoding(cls, encoder: RowEncoder) -> Blocks:
        dimensions = encoder.kind.stored_dimensions(encoder.source.dimensions)
        extents = encoder.kind.stored_dimensions(encoder.block)
        return cls(
            Plane(encoder, 0, Shape(PrimitiveType.U8, dimensions, None), extents), encoder.kind
        )

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.records,)

    @property
    def access(self) -> Access:
        access = self.records.access
        granule = *access.granule[:-1], self.kind.length
        return access._replace(granule=granule, element_bytes=format_of(self.element_type).size)

    @property
    def listed_shape(self) -> BlockShape:
        return BlockShape(self.kind, self.dimensions)

    @property
    def byte_size(self) -> int:
        return self.records.byte_size

    def planes(self, name: str) -> dict[str, Tensor]:
        return {name: self}

    def describe(self, key: str) -> str:
        return f"it is {self.kind}"

    def check_readable(self, key: str) -> None:
        """All are."""

    def transposed(self, key: str) -> Quantized:
        raise InvalidValueError(
            f"{self.kind} cannot be transposed; dequantise it in a command of its own first"
        )

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        from xlarray.engine.operations.coding import decode

        wanted, (_, length, size) = element_type or self.element_type, self.kind
        own = wanted if wanted.is_floating else self.element_type
        first, limit = box.start[-1] // length, math.ceil(box.limit[-1] / length)
        stored, whole = (_with_columns(box, first * unit, limit * unit) for unit in (size, length))
        values = allocate_block(whole.size * format_of(own).size)
        decode(self.kind.name, self.records.read(stored), format_of(own), values, saturate=saturate)
        return gather([Window.dense(whole, own, values).within(box)], box, wanted)


def _with_columns(box: Box, start: int, limit: int) -> Box:
    return Box.between((*box.start[:-1], start), (*box.limit[:-1], limit))


@dataclass(frozen=True, eq=False)
class RowEncoder(Encoder):
    """`importance` gives the weights of the columns of each expert, by its number."""

    key: str
    source: Tensor
    kind: BlockType
    importance: Callable[[int], NDArray[np.float32]] | None = None
    # By box: the sums of its squares and of its errors', or None unless all its values are small.
    _squares: dict[Box, tuple[float, float] | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        *rows, columns = self.source.dimensions
        # With importance, some types look at a whole row.
        width = max(columns, self.kind.length) if self.importance else self.kind.length
        vars(self)["block"] = *(1,) * len(rows), width

    def encode(self, box: Box) -> list[Window]:
        from xlarray.engine.operations.coding import encode

        values = self.values(box)
        place = Box(*map(self.kind.stored_dimensions, box))
        records, done = allocate_block(place.size), 0
        for part, weights in self._parts(box):
            view, target = values.within(part).view, records.part(done, records.size - done)
            if fault := encode(self.kind.name, view, values.buffer, weights, target):
                with naming_tensor(self.key):
                    raise fault._replace(at=part.moved_by(fault.at).start).error(self.kind.name)
            done += part.size // self.kind.length * self.kind.size
        if None not in list(self._squares.values()):  # other threads may be adding to it
            self._squares[box] = self._measure_if_small(values, records)
        return [Window.dense(place, PrimitiveType.U8, records)]

    def loss(self) -> str | None:
        sums = list(filter(None, self._squares.values()))
        if not sums or len(sums) < len(self._squares):
            return None
        squares, error_squares = map(math.fsum, zip(*sums, strict=True))
        if error_squares <= _LARGEST_ERROR**2 * squares:
            return None
        return (
            f"its values are too small for the scales of {self.kind}, and would be off by "
            f"{math.sqrt(error_squares / squares):.0%}; --keep preserves them"
        )

    def _measure_if_small(self, values: Window, records: Buffer) -> tuple[float, float] | None:
        from xlarray.engine.operations.coding import decode

        box, form, f32 = values.box, values.view.format, PrimitiveType.F32
        small = counting.count_near_zero(values.buffer, form, form.power_of_two(_SMALL_EXPONENT))
        if small < box.size:
            return None
        decoded = allocate_block(box.size * format_of(f32).size)
        decode(self.kind.name, records, format_of(f32), decoded)
        pair = (np.asarray(one).view(np.float32) for one in (gather([values], box, f32), decoded))
        return counting.sum_squares(*pair)

    def _parts(self, box: Box) -> Iterator[tuple[Box, NDArray[np.float32] | None]]:
        """The whole box or, with importance, each of its matrices with the weights for that."""
        if self.importance is None:
            yield box, None
            return
        first = Box(box.start, (1,) * (len(box.start) - 2) + box.dimensions[-2:])
        for corner in np.ndindex(box.dimensions[:-2]):
            matrix = first.moved_by((*corner, 0, 0))
            yield matrix, self.importance(matrix.start[-3] if corner else 0)
