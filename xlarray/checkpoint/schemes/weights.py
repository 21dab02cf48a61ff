"""A quantised weight that lies in several tensors, its *parts*.

A kind of weight is a subclass. It names its parts as they are called when the weight itself is
called "weight", and finds them by those names alone. Only a step that needs values, or cuts, has it
`interpret` their shapes. So a weight that makes no sense to us can still be copied and renamed.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from xlarray.checkpoint.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import broadcast, computed, converted
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

SECTION = "quantization_config"  # in config.json or, for a file on its own, in its metadata
Section: TypeAlias = Mapping[str, Any]

WEIGHT = "weight"
# What a module has for quantising its inputs. These mean nothing once it is dequantised.
ACTIVATION_PARTS = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "qscale_act",
    "scale_input",
    "k_scale",
    "v_scale",
)


def part_name(weight: str, part: str) -> str:
    if part.startswith(WEIGHT):
        return weight + part.removeprefix(WEIGHT)
    if weight.rpartition(".")[2] == WEIGHT:
        return weight.removesuffix(WEIGHT) + part
    return f"{weight}.{part}"


def weight_name(name: str, part: str) -> str | None:
    """Return the name of the weight for which a tensor could be this part, or None."""
    ending = part.removeprefix(WEIGHT)
    weight = name.removesuffix(ending) + ("" if part.startswith(WEIGHT) else WEIGHT)
    return weight if name.endswith(ending) and part_name(weight, part) == name else None


class Axis(NamedTuple):
    """An axis of a part runs along one of its weight's."""

    number: int
    extent: int  # how many of the weight's indices one of its own stands for


Axes: TypeAlias = tuple[Axis | None, ...]  # None where the part serves all of the weight's axis


def in_blocks(*extents: int | None) -> Axes:
    """Return the axes of a part whose axes are in the weight's order."""
    return tuple(Axis(axis, extent) if extent else None for axis, extent in enumerate(extents))


class Structure(NamedTuple):
    values: Node
    axes: Mapping[str, Axes]  # by part. One that is missing belongs whole to every piece.
    sizes: str | None = None  # the part that lists the weight's dimensions
    numbering: tuple[str, int] | None = None  # the part that counts groups of so many columns


def fits_columns(matrix: Node, factors: Node) -> bool:
    is_one_each = len(matrix.dimensions) == 2 and factors.dimensions == matrix.dimensions[1:]
    return is_one_each and factors.element_type.is_floating


def with_scaled_columns(matrix: Node, operation: str, factors: Node) -> Node:
    """Multiply or divide each column by its factor, in f32."""
    spread = broadcast(converted(factors, PrimitiveType.F32), matrix.dimensions)
    return computed(operation, PrimitiveType.F32, converted(matrix, PrimitiveType.F32), spread)


@dataclass(frozen=True, eq=False)
class Weight(Quantized):
    parts: Mapping[str, Node]  # the codes first
    section: Section | None = None

    REQUIRED: ClassVar[tuple[str, ...]] = ()
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    # Whether its quantiser makes a linear module of a Conv1D, whose weight has inputs first.
    TRANSPOSES_CONV1D: ClassVar[bool] = False
    ADDS_BIAS: ClassVar[bool] = False  # whether its quantiser may give a module a bias of zeros

    @classmethod
    def find(cls, tensors: Mapping[str, Node], section: Section | None) -> dict[str, Self]:
        found, wanted = {}, cls.REQUIRED + cls.OPTIONAL + ACTIVATION_PARTS
        for name in tensors:
            key = weight_name(name, cls.REQUIRED[0])
            if key is None or (key != name and key in tensors):
                continue
            if all(part_name(key, part) in tensors for part in cls.REQUIRED):
                names = {part: part_name(key, part) for part in wanted}
                parts = {part: tensors[own] for part, own in names.items() if own in tensors}
                if cls.is_one(parts):
                    found[key] = cls(parts, section)
        return found

    @classmethod
    def is_one(cls, parts: Mapping[str, Node]) -> bool:
        """Tell whether parts that have the right names are of this kind, by types and shapes."""
        return True

    def interpret(self) -> Structure:
        """Work out the values and axes. Refuse parts that do not fit each other or the section."""
        raise NotImplementedError

    @functools.cached_property
    def structure(self) -> Structure:
        return self.interpret()

    @functools.cached_property
    def dimensions(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.structure.values.dimensions

    @property
    def inputs(self) -> list[Node]:
        return list(self.parts.values())

    @property
    def values(self) -> Node:
        return self.structure.values

    def planes(self, name: str) -> dict[str, Node]:
        return {part_name(name, part): tensor for part, tensor in self.parts.items()}

    def describe(self, key: str) -> str:
        codes, *others = self.planes(key)
        if codes != key:
            return f"its codes are {brief(codes)}"
        return f"it comes with {brief(others[0])}" if others else f"{SECTION} says so"

    def can_spare(self, part: str) -> bool:
        return part in ACTIVATION_PARTS

    def require(self, condition: object, expected: str) -> None:
        if not condition:
            found = ", ".join(f"{part} is {tensor.shape}" for part, tensor in self.parts.items())
            raise InvalidValueError(f"its parts do not fit {expected}: {found}")


@dataclass(frozen=True, eq=False)
class Opaque(Weight):
    """An opaque weight holds the tensors of a module that is quantised in a way that we cannot
    read.
    """

    reason: str = ""

    def interpret(self) -> Structure:
        raise InvalidValueError(self.reason)
