"""A weight plus a product of two thin matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.tensors.base import (
    Access,
    Tensor,
    Window,
    allocate_block,
    gather,
    read_numbers,
)
from xlarray.checkpoint.tensors.derived import Derived
from xlarray.checkpoint.tensors.encoded import working_values
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

_F32 = PrimitiveType.F32
Numbers: TypeAlias = NDArray[np.float32] | float


@dataclass(frozen=True, eq=False)
class Updated(Derived):
    """`source * keep + (left @ right) * strength`, in f32. `factors` gives those two for rows."""

    left: Tensor
    right: Tensor
    factors: Callable[[slice], tuple[Numbers, Numbers]]
    subject: str  # in messages

    def __post_init__(self) -> None:
        vars(self)["element_type"] = _F32
        super().__post_init__()

    @property
    def inputs(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.source, self.left, self.right

    @property
    def access(self) -> Access:
        access = self.source.access
        return access._replace(element_bytes=max(access.element_bytes, format_of(_F32).size))

    def windows(self, box: Box) -> Iterator[Window]:
        yield Window.dense(box, _F32, self.read(box))

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        from xlarray.engine.operations.low_rank import LowRank

        wanted = element_type or _F32
        if not wanted.is_floating:
            return gather(self.windows(box), box, wanted, saturate)
        (row, column), (rows, columns), rank = box.start, box.dimensions, self.left.dimensions[1]
        left = read_numbers(self.left, _F32, Box((row, 0), (rows, rank)))
        right = read_numbers(self.right, _F32, Box((0, column), (rank, columns)))
        product = LowRank(left, right, *self.factors(box.slices[0]))
        if not all(np.isfinite(numbers).all() for numbers in product):
            raise InvalidValueError(f"{self.subject} holds NaN or infinity")
        _, view, block = working_values(self.source, box)
        result = allocate_block(box.size * format_of(wanted).size)
        product.add_to(block, view.format, result, format_of(wanted), saturate)
        return result
