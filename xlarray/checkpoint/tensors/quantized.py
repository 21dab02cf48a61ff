"""A quantised weight, which steps treat as one tensor."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator

from xlarray.checkpoint.tensors.base import Tensor, Window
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

    @abstractmethod
    def transposed(self, key: str) -> Quantized: ...

    @property
    @abstractmethod
    def has_known_blocks(self) -> bool:
        """If not, its planes can be cut only by rules of their own."""

    @abstractmethod
    def block_extents(self, key: str, axis: int) -> dict[str, int]:
        """The planes besides the codes that a cut of this axis divides.

        With each comes the number of the weight's indices that one of its own stands for.
        """

    def windows(self, box: Box) -> Iterator[Window]:
        """A scheme implements `read`, since it decodes straight to the type that is wanted."""
        yield Window.dense(box, self.element_type, self.read(box))
