"""Find an argument for every parameter: by position, by name, or at random.

A place is one array of the entry computation's parameters, so a tuple has several.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xlarray.errors import InvalidValueError
from xlarray.hlo.evaluator.machine.arrays import converted, empty
from xlarray.hlo.evaluator.machine.values import Value, accept, grouped
from xlarray.hlo.evaluator.operations.arithmetic import make_complex
from xlarray.hlo.ir import Instruction, Module, Path
from xlarray.literal.literal import Literal
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.algebra.trees import subshapes
from xlarray.shape.arguments import brief, some
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_SUFFIX = re.compile(r"\.[0-9]+$")
_WORD = re.compile(r"[^\W_]+")


class _ParameterLeaf(NamedTuple):
    op: Instruction
    path: Path
    shape: Shape
    is_stacked: bool
    """Whether its first axis counts the devices."""

    def __str__(self) -> str:
        member = "".join(f"[{at}]" for at in self.path)
        return f"parameter {self.op.parameter_number}{member} (%{self.op.name})"

    def names(self) -> list[str]:
        op = self.op
        stems = op.payload, op.name, _SUFFIX.sub("", op.name), op.metadata.get("op_name")
        return [stem + "".join(f".{at}" for at in self.path) for stem in stems if stem]


def _words(name: str) -> tuple[str, ...]:
    """Split a name into words, so that `params['w']`, `params__w__` and `params.w` all match."""
    return tuple(_WORD.findall(name))


class Arguments:
    """Collect the arguments of a module's run."""

    def __init__(self, module: Module, shapes: Sequence[Shape] | None = None) -> None:
        """`shapes` are those of the whole arrays, if the parameters are only their shards."""
        self._parameters = module.entry.parameters
        self._shapes = [op.shape for op in self._parameters] if shapes is None else shapes
        self._places = [
            _ParameterLeaf(op, path, shape, shape.rank > shard.rank)
            for op, whole in zip(self._parameters, self._shapes, strict=True)
            for (path, shape), (_, shard) in zip(subshapes(whole), subshapes(op.shape), strict=True)
            if shape.is_array
        ]
        self._values: dict[_ParameterLeaf, Value] = {}
        self._named: dict[object, dict[_ParameterLeaf, None]] = defaultdict(dict)
        for place in self._places:
            for name in place.names():
                self._named[name][place] = self._named[_words(name)][place] = None

    def add_named(self, values: Mapping[str, Literal], prefix: str | None = None) -> list[str]:
        """Add values by name, and return the unused names. `prefix` alone may name a lone value."""
        unused = []
        for name in values:
            if prefix is None:
                place = self._find(name)
            elif len(values) == 1:
                place = self._find(prefix) or self._find(f"{prefix}.{name}")
            else:
                place = self._find(f"{prefix}.{name}")
            if place:
                self._put(place, values[name])
            else:
                unused.append(name)
        if len(unused) == len(values):
            given = [prefix] if prefix is not None else unused
            raise InvalidValueError(
                f"no parameter is named {some([*map(brief, given)]) or 'in this file'}; there are "
                + (some([f"%{op.name}" for op in self._parameters]) or "none")
            )
        return unused

    def add_next(self, value: Literal) -> None:
        """Put a value's arrays in the first places that are free."""
        leaves, free = value.leaves(), self._free()
        if len(leaves) > len(free):
            raise InvalidValueError(f"no parameter is left for {leaves[len(free)].shape}")
        for place, leaf in zip(free, leaves, strict=False):
            self._put(place, leaf)

    def add_recorded(self, recorded: tuple[Literal, ...]) -> None:
        """Fill the free places from a recorded run, which must have every argument."""
        leaves = [leaf for each in recorded for leaf in each.leaves()]
        if len(leaves) != len(self._places):
            raise InvalidValueError(
                f"the module takes {len(self._places)} arrays, but this run had {len(leaves)}"
            )
        for place, leaf in zip(self._places, leaves, strict=True):
            if place not in self._values:
                self._put(place, leaf)

    def add_random(self, seed: int) -> None:
        """Fill each free place from its own stream, so giving one argument changes no other."""
        for number, place in enumerate(self._places):
            if place not in self._values:
                drawn = _random(np.random.default_rng([seed, number]), place.shape)
                if place.is_stacked and not place.shape.element_type.is_floating:
                    # It may choose a branch or count trips, on which devices must agree.
                    drawn = np.broadcast_to(drawn[0], place.shape.dimensions)
                self._values[place] = drawn

    def missing(self) -> list[str]:
        return [f"{place}, {place.shape.without_layout()}" for place in self._free()]

    def free_place_for(self, value: Literal) -> str | None:
        """Name a place that has no argument yet, and that has this value's shape."""
        fitting = (place for place in self._free() if compatible(place.shape, value.shape))
        return next(map(str, fitting), None)

    def values(self) -> list[Value]:
        arrays = (self._values[place] for place in self._places)
        return [grouped(arrays, shape) for shape in self._shapes]

    def _free(self) -> list[_ParameterLeaf]:
        return [place for place in self._places if place not in self._values]

    def _find(self, name: str) -> _ParameterLeaf | None:
        name = name.removeprefix("%")
        places = list(self._named.get(name) or self._named.get(_words(name), {}))
        if len(places) > 1:
            raise InvalidValueError(f"{brief(name)} could be {places[0]} or {places[1]}")
        return places[0] if places else None

    def _put(self, place: _ParameterLeaf, value: Literal) -> None:
        if place in self._values:
            raise InvalidValueError(f"{place} is given twice")
        self._values[place] = accept(value, place.shape, f"the argument for {place}")


def _random(rng: np.random.Generator, shape: Shape) -> Value:
    """Draw an array. Integers are small and positive, as they are often indices or divisors."""
    element_type, dimensions = shape.element_type, shape.dimensions
    if element_type.is_complex:
        part = Shape(element_type.real_type, dimensions)
        return make_complex(_random(rng, part), _random(rng, part))
    drawn = empty(
        element_type if element_type is PrimitiveType.F64 else PrimitiveType.F32, dimensions
    )
    if element_type.is_floating:
        rng.standard_normal(dtype=drawn.dtype, out=drawn)
        return converted(
            drawn if element_type.is_signed else np.abs(drawn, out=drawn), element_type
        )
    low, limit = (1, 10) if element_type.is_integer else (0, 2)
    return converted(rng.integers(low, limit, dimensions, np.int8), element_type)
