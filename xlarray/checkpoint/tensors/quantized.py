"""A quantised weight, which steps treat as one tensor."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from xlarray.checkpoint.tensors.base import Access, Tensor, Window
from xlarray.checkpoint.tensors.derived import Derived
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


class Quantized(Tensor):
    """A weight that is stored as several *planes*, its codes first. Reading it gives its values.

    Its methods take the weight's key, from which the keys of the planes follow.
    """

    element_type = PrimitiveType.F32

    @abstractmethod
    def planes(self, name: str) -> dict[str, Tensor]: ...

    @abstractmethod
    def describe(self, key: str) -> str:
        """For a message: how one can tell that it is quantised."""

    @abstractmethod
    def check_readable(self, key: str) -> None:
        """Refuse if its values cannot be had. It can be copied and renamed all the same."""

    def transposed(self, key: str) -> Quantized:
        raise InvalidValueError(
            f"it is quantised ({self.describe(key)}) in a way that has no transposed form; "
            f"add --dequantize"
        )

    def windows(self, box: Box) -> Iterator[Window]:
        """A scheme implements `read`, since it decodes straight to the type that is wanted."""
        yield Window.dense(box, self.element_type, self.read(box))


@dataclass(frozen=True)
class Dequantized(Derived):
    """The values of a quantised weight, as a plain tensor of f32."""

    @property
    def access(self) -> Access:
        return self.source.access

    def windows(self, box: Box) -> Iterator[Window]:
        return self.source.windows(box)

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        return self.source.read(box, element_type, saturate)
