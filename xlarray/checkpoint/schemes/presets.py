"""Defines a *preset*, which is what a name that `--quantize` takes stands for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

from xlarray.checkpoint.schemes.weights import Section, Weight
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

Extents: TypeAlias = tuple[int, int]
SQUARE_BLOCKS = (128, 128), (64, 64), (32, 32), (16, 16)
_MOST_BLOCK_ELEMENTS = 1 << 22


class Options(NamedTuple):
    """The options are what the user chose. A preset has a default for each."""

    block: Extents | None = None
    scale_format: str | None = None


class Request(NamedTuple):
    """A request says what to quantise, by key, and what to say of the rest, by the names that
    loaders know.
    """

    tensors: Mapping[str, Node]
    types: Mapping[str, PrimitiveType]  # that each would have in a plain model
    fused: Sequence[Sequence[str]]  # those that a server joins into one matrix
    spared_modules: Sequence[str]
    spared_subtrees: Sequence[str]  # modules in which nothing is quantised
    options: Options


class Preset(ABC):
    name: str  # that `--quantize` takes
    method: ClassVar[str]  # the section's `quant_method`
    is_for_stacked_experts: ClassVar[bool] = False  # rather than for linear modules

    @property
    def other_blocks(self) -> Sequence[Extents]:
        """List the blocks to try where the default does not fit, the best first."""
        return ()

    @abstractmethod
    def block_for(self, options: Options) -> Extents | None:
        """Return the block of a linear weight, if it has one, or refuse the options."""

    def misfit(self, tensors: Mapping[str, Node], options: Options) -> str | None:
        """Say why the scheme has no form for one of the weights, whatever loads it."""
        return None

    @abstractmethod
    def quantize(self, request: Request) -> tuple[dict[str, Weight], Section]:
        """Return the weights by their keys, and the section that declares them."""


def module_list(request: Request) -> list[str]:
    """List what is spared, for loaders that also match an entry with the start of a name."""
    return sorted({*request.spared_modules, *request.spared_subtrees})


def refuse_scale_format(options: Options) -> None:
    if options.scale_format is not None:
        raise InvalidValueError("a scale format is only for --quantize fp8")


def checked_block(block: Extents) -> Extents:
    if block[0] * block[1] > _MOST_BLOCK_ELEMENTS:
        raise InvalidValueError(
            f"a block has at most {_MOST_BLOCK_ELEMENTS:,} elements; got {block}"
        )
    return block


def partial_group(tensors: Mapping[str, Node], width: int) -> str | None:
    """Name a weight whose rows are not whole groups."""
    for key, tensor in tensors.items():
        if (size := tensor.dimensions[-1]) % width:
            return f"tensor {brief(key)} has rows of {size}, which groups of {width} do not divide"
    return None
