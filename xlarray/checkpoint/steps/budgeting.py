"""The policy that gives a GGUF's tensors the types with which it is best at a given size.

A tensor's *loss* in a type is its relative squared error, weighted by importance, times a constant
for its role. The sum of the losses stands for the KL divergence from the original model. Usual
errors give a first choice. The types near that are then tried on a few rows of each tensor, and the
choice is made again.
"""

from __future__ import annotations

import decimal
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.checkpoint import Origin, Translated
from xlarray.checkpoint.formats.files.gguf import reading, writing
from xlarray.checkpoint.quantized import listed_shape
from xlarray.checkpoint.schemes import budgets
from xlarray.checkpoint.schemes.budgets import Option
from xlarray.checkpoint.schemes.mixes import NEED_IMPORTANCE, PLAIN, WITH_WIDE_INPUTS
from xlarray.checkpoint.steps.mixing import Encoders, MixPolicy, Weights
from xlarray.checkpoint.steps.policies import Choices
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import map_files
from xlarray.graph.codecs import records
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.naming import naming_tensor, warn
from xlarray.shape.block_types import BlockShape
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_LAST_NORM = "output_norm.weight"
_LEAST_SHARE = 0.97  # of the budget, that a result fills
_SAMPLED_ROWS = 16  # as many as the encoders take at once
_NEAR = 2  # types on each side of the first choice
_LEAST_FACTOR = 0.05  # of the usual error, since other rows may be harder than the sample's
_PART_BYTES = 160  # that a part's header takes at most, without its tensors
_MEGABYTE = 10**6


class BudgetPolicy(MixPolicy):
    def __init__(self, choices: Choices, source: Origin, encoders: Encoders) -> None:
        super().__init__(choices, source, encoders)
        if choices.element_type or choices.pure:
            raise InvalidValueError(
                "--target-size chooses the types, so it takes no --type or --pure"
            )
        assert choices.target_size is not None
        self._budget = choices.target_size

    def choose(
        self, model: Translated, names: Sequence[str], given: Mapping[str, str]
    ) -> dict[str, str]:
        properties = self.properties(model, model.tensors)
        step, free = reading.alignment(properties), set(names)
        shapes = {name: listed_shape(tensor) for name, tensor in model.tensors.items()}
        fixed = len(writing.lay_out(shapes, properties).header) + sum(  # whatever the types
            _padded_size(tensor, given.get(name), step)
            for name, tensor in model.tensors.items()
            if name not in free
        )
        guess = self._head_weights(model)
        importance = guess(0) if guess else np.ones(1)
        factors = budgets.sensitivities(model.tensors, _sum(importance) / importance.size)
        options = [self._options(model, name, factors[name], step) for name in names]
        room = self._budget - fixed - self._part_bytes(self._budget, model, step)
        if (least := sum(own[0].size for own in options)) > room:
            more = "" if self.encoders.importance else "; with --imatrix there are smaller types"
            size = self._least_budget(fixed + least, model, step) / _MEGABYTE
            raise InvalidValueError(f"the least size of this model is {size:f}MB{more}")
        if not self.encoders.importance:
            self.encoders.warn_once(
                "without --imatrix, the types are chosen by the weights alone, which is less good"
            )

        spare = int((1 - _LEAST_SHARE) * self._budget)
        first = budgets.best_within(options, room, spare)

        def measured(at: int) -> list[Option]:
            with naming_tensor(name := names[at]):
                return _measured(
                    model.tensors[name], self.weights(model, name), options[at], first[at]
                )

        is_remote = any(model.tensors[name].access.is_remote for name in names)
        chosen = budgets.best_within(map_files(measured, range(len(names)), is_remote), room, spare)
        if (left := room - sum(option.size for option in chosen)) > spare:
            warn(f"no choice of types comes nearer to the size than {self._budget - left:,} bytes")
        return {name: option.kind for name, option in zip(names, chosen, strict=True)}

    def weights(self, model: Translated, name: str) -> Weights | None:
        """Return a tensor's importance, or an estimate for a head that has none.

        llama-imatrix measures the head only if it is asked to, and the head is not tied.
        """
        given = super().weights(model, name)
        is_head = name == budgets.head_of(model.tensors)
        return self._head_weights(model) if is_head and given is None else given

    def _head_weights(self, model: Translated) -> Weights | None:
        head, norm = map(model.tensors.get, (budgets.head_of(model.tensors), _LAST_NORM))
        if head is None or norm is None or not 0 < norm.size == head.dimensions[-1]:
            return None
        return _Guess(Band().numbers(norm, element_type=PrimitiveType.F32).tobytes())

    def _part_bytes(self, budget: int, model: Translated, step: int) -> int:
        """Bound the bytes that parts' headers add. Two parts in a row exceed the largest size."""
        if (largest := self.choices.max_size) is None:
            return 0
        count = min(2 * budget // largest + 1, len(model.tensors) + 1)
        return count * (_PART_BYTES + step)

    def _least_budget(self, size: int, model: Translated, step: int) -> decimal.Decimal:
        """Return the least budget of four digits that holds `size` bytes and the parts' headers."""
        budget = decimal.Decimal(0)
        while budget < (needed := size + self._part_bytes(int(budget), model, step)):
            budget = decimal.Context(4, decimal.ROUND_CEILING).create_decimal(needed)
        return budget

    def _options(self, model: Translated, name: str, factor: float, step: int) -> list[Option]:
        """List the types that a tensor may have, from the smallest, with their usual losses."""
        tensor = model.tensors[name]
        unsafe = WITH_WIDE_INPUTS if name.endswith(model.overflowing) else ()
        is_weighted, options = self.encoders.weights(name, tensor) is not None, []
        for kind, error in budgets.USUAL_ERRORS.items():
            fits = tensor.dimensions[-1] % records.block_type(kind).length == 0
            if fits and (is_weighted or kind not in NEED_IMPORTANCE):
                options.append(Option(kind, _padded_size(tensor, kind, step), factor * error))
        own = str(tensor.element_type)
        exact = own if own in PLAIN else "f32"
        plain_errors = {"bf16": budgets.BF16_ERROR, exact: 0}  # a bf16 tensor has only the last
        for kind, error in plain_errors.items():
            options.append(Option(kind, _padded_size(tensor, kind, step), factor * error))
        return budgets.useful([option for option in options if option.kind not in unsafe])


@dataclass(frozen=True)
class _Guess:
    """A guess estimates the head's importance. It compares by value, so budgets share an
    encoder.
    """

    gains: bytes

    def __call__(self, expert: int) -> NDArray[np.float32]:
        return budgets.head_importance(np.frombuffer(self.gains, np.float32))


def _measured(
    tensor: Node, weights: Weights | None, options: list[Option], first: Option
) -> list[Option]:
    """Measure the types near the first choice, and scale the others by the nearest result."""
    at, values = options.index(first), _sample(tensor)
    importance = weights(0) if weights else None
    block_types = sum(one.kind not in PLAIN for one in options)
    near = range(max(at - _NEAR, 0), min(at + _NEAR + 1, block_types))
    kinds = [options[index].kind for index in near]
    factors = [_relative_error(values, k, importance) / budgets.USUAL_ERRORS[k] for k in kinds]
    if not (factors and all(map(math.isfinite, factors))):
        return options  # these rows tell nothing, and may be zeros or damaged
    # Values that one type happens to suit need not suit a smaller one.
    smaller = [max(factors[0], 1)] * near.start
    larger = [factors[-1]] * (len(options) - near.stop)
    pairs = zip(options, smaller + factors + larger, strict=True)
    scaled = (one._replace(loss=one.loss * max(factor, _LEAST_FACTOR)) for one, factor in pairs)
    return budgets.useful(list(scaled))


def _sample(tensor: Node) -> Source:
    """Read some rows from the middle of a tensor's first matrix."""
    *outer, rows, columns = tensor.dimensions
    count = min(rows, _SAMPLED_ROWS)
    start = (0,) * len(outer) + ((rows - count) // 2, 0)
    box = Box(start, (1,) * len(outer) + (count, columns))
    return Source.of_numbers(Band().numbers(tensor, box, PrimitiveType.F32).reshape(count, columns))


def _relative_error(values: Source, kind: str, importance: NDArray[np.float32] | None) -> float:
    """Return a type's relative squared error, weighted by importance.

    It is NaN if the values are all zero, or if the type cannot hold them, which writing them will
    report.
    """
    block = records.block_type(kind)
    stored = Source.dense(PrimitiveType.U8, block.stored_dimensions(values.dimensions))
    if records.encode(kind, values, importance, stored.buffer):
        return math.nan
    errors = Band().numbers(records.Records(stored, block)) - values.numbers
    weights = 1 if importance is None else importance
    error, whole = (
        _sum(np.square(one, dtype=np.float64).sum(0) * weights) for one in (errors, values.numbers)
    )
    return error / whole if whole else math.nan


def _sum(terms: NDArray[Any]) -> float:
    """Add exactly, so that every processor makes the same choice."""
    return math.fsum(terms.tolist())


def _padded_size(tensor: Node, kind: str | None, step: int) -> int:
    """Count a tensor's bytes in a type, or in its own if that is None, padded to `step`."""
    if kind is None:
        size = listed_shape(tensor).byte_size
    elif kind in PLAIN:
        size = Shape(kind, tensor.dimensions).byte_size
    else:
        size = BlockShape(records.block_type(kind), tensor.dimensions).byte_size
    return size + -size % step
