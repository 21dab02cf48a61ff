"""A quantised weight, which steps treat as one tensor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from xlarray.errors import InvalidValueError
from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node
from xlarray.shape.block_types import BlockShape, BlockType
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


class Quantized(Node, ABC):
    """This weight is stored as several *planes*, codes first. Reading it gives its values.

    Its methods take the weight's key, from which the keys of the planes follow.
    """

    element_type = PrimitiveType.F32

    @property
    @abstractmethod
    def values(self) -> Node:
        """Return the weight as a plain tensor of f32."""

    @abstractmethod
    def planes(self, name: str) -> dict[str, Node]: ...

    @abstractmethod
    def describe(self, key: str) -> str:
        """Say, for a message, how one can tell that it is quantised."""

    def check_readable(self, key: str) -> None:
        """Refuse if the values cannot be decoded. Such a weight can still be copied and renamed."""
        _ = self.values

    def transposed(self, key: str) -> Quantized:
        raise InvalidValueError(
            f"it is quantised ({self.describe(key)}) in a way that has no transposed form; "
            f"add --dequantize"
        )

    def find_access(self) -> Access:
        return self.values.access

    def part(self, box: Box, band: Band) -> Node:
        return band.fetch(self.values, box)


@dataclass(frozen=True)
class Blocks(Quantized):
    """This weight is in one of ggml's block types. `records` holds each row's blocks as bytes."""

    records: Node
    kind: BlockType

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.values.dimensions

    @property
    def values(self) -> Node:
        from xlarray.graph.codecs.records import Records  # loads LLVM

        return Records(self.records, self.kind)

    @property
    def inputs(self) -> tuple[Node]:
        return (self.records,)

    def planes(self, name: str) -> dict[str, Node]:
        return {name: self}

    def describe(self, key: str) -> str:
        return f"it is {self.kind}"

    def transposed(self, key: str) -> Quantized:
        raise InvalidValueError(
            f"{self.kind} cannot be transposed; dequantise it in a command of its own first"
        )


@dataclass(frozen=True, eq=False)
class Corrected(Quantized):
    """This weight has the planes of `stored`, but its values depend on more than those planes."""

    stored: Node
    corrected: Node

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.corrected.dimensions

    @property
    def values(self) -> Node:
        return self.corrected

    @property
    def inputs(self) -> tuple[Node]:
        return (self.corrected,)

    def planes(self, name: str) -> dict[str, Node]:
        return planes_of(self.stored, name)

    def describe(self, key: str) -> str:
        return "its scheme has changed it"


def planes_of(tensor: Node, name: str) -> dict[str, Node]:
    """Return the tensors that a file stores for a tensor: its planes, or else just itself."""
    return tensor.planes(name) if isinstance(tensor, Quantized) else {name: tensor}


def listed_shape(tensor: Node) -> Shape | BlockShape:
    """Return a tensor's shape as a file lists it, which for `Blocks` has the block type."""
    return (
        BlockShape(tensor.kind, tensor.dimensions) if isinstance(tensor, Blocks) else tensor.shape
    )


def stored_bytes(tensor: Node) -> int:
    """Count the bytes that one copy of a tensor takes in its source files."""
    stored = tensor.records if isinstance(tensor, Blocks) else tensor
    return -(-stored.size * stored.stored_bits // 8)
