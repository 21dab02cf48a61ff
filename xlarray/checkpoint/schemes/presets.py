"""What a name that `--quantize` takes stands for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from xlarray.checkpoint.naming import listing, warn
from xlarray.checkpoint.schemes.weights import Section, Weight
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

_MOST_BLOCK_ELEMENTS = 1 << 22


class Options(NamedTuple):
    """What the user chose. A preset has a default for each."""

    block: tuple[int, int] | None = None
    scale_format: str | None = None


class Request(NamedTuple):
    """What to quantise, by key, and what to say of the rest, by the names that loaders know."""

    tensors: Mapping[str, Node]
    types: Mapping[str, PrimitiveType]  # that each would have in a plain model
    fused: Sequence[Sequence[str]]  # those that a server joins into one matrix
    spared_modules: Sequence[str]
    spared_subtrees: Sequence[str]  # modules in which nothing is quantised
    options: Options


class Preset(ABC):
    method: ClassVar[str]  # the section's `quant_method`
    is_for_stacked_experts: ClassVar[bool] = False  # rather than for linear modules
    has_experts_in_transformers: bool = True  # whether that joins them rightly on loading

    @abstractmethod
    def quantize(self, request: Request) -> tuple[dict[str, Weight], Section]:
        """The weights by their keys, and the section that declares them."""


def module_list(request: Request) -> list[str]:
    """For loaders that take an entry for the start of a name too."""
    return sorted({*request.spared_modules, *request.spared_subtrees})


def refuse_scale_format(options: Options) -> None:
    if options.scale_format is not None:
        raise InvalidValueError("a scale format is only for --quantize fp8")


def check_square_blocks(tensors: Mapping[str, Node], block: tuple[int, int]) -> None:
    if block[0] * block[1] > _MOST_BLOCK_ELEMENTS:
        raise InvalidValueError(
            f"a block has at most {_MOST_BLOCK_ELEMENTS:,} elements; got {block}"
        )
    ragged = {
        key: tensor.dimensions
        for key, tensor in tensors.items()
        if any(size % extent for size, extent in zip(tensor.dimensions, block, strict=True))
    }
    if ragged:
        sizes = [size for tensor in tensors.values() for size in tensor.dimensions]
        side = dividing(sizes, (128, 64, 32, 16))
        advice = f"; --block {side}x{side} divides them all" if side else ""
        first = next(iter(ragged))
        warn(
            f"{len(ragged):,} of the weights end in partial blocks of {block[0]}x{block[1]}, such "
            f"as {brief(first)} of {list(ragged[first])}, which transformers misreads or refuses "
            f"without a GPU{advice}"
        )


def check_groups(tensors: Mapping[str, Node], width: int, choices: Sequence[int] = ()) -> None:
    """`choices` are the other widths that the scheme has, the best first."""
    rows = {key: tensor.dimensions[-1] for key, tensor in tensors.items()}
    if misfits := [key for key, size in rows.items() if size % width]:
        advice = f"--keep can spare {listing(misfits[:3])}{' and the rest' if misfits[3:] else ''}"
        if other := dividing(list(rows.values()), choices):
            advice = f"--block 1x{other} divides the rows of all weights"
        raise InvalidValueError(
            f"tensor {brief(misfits[0])} has rows of {rows[misfits[0]]}, which groups of {width} "
            f"do not divide; {advice}"
        )


def dividing(sizes: Sequence[int], choices: Sequence[int]) -> int | None:
    return next((n for n in choices if all(size % n == 0 for size in sizes)), None)
