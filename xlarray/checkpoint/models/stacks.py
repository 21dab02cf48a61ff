"""Describes a layer's experts, which a loaded model has in one parameter, however stored."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.naming import listing

# In the order in which transformers' modules of experts declare their parameters.
_DECLARED = [
    name + suffix
    for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias")
]
# The first release of peft to ask a module how it stores its experts. It misread the answer.
_MISREADING_PEFT = 0, 19, 0
_SILENTLY_TRANSPOSED = "llama4", "llama4_text"  # they have inputs first, and do not tell peft


class Stack(NamedTuple):
    """A stack holds the tensors of a file that make up one parameter of stacked experts."""

    experts: int
    outputs: int
    inputs: int
    # For each equal share of the outputs: one key for all the experts, or a key for each.
    keys: Sequence[Sequence[str]]
    has_inputs_first: bool = False


def in_declared_order(parameters: Collection[str]) -> list[str]:
    """Sort targeted parameters in the order in which peft wraps a module for each of them."""
    if len(parameters) < 2:
        return list(parameters)
    if not set(parameters) <= set(_DECLARED):
        raise InvalidValueError(
            f"it is not known which of its updates is for which of {listing(parameters)}"
        )
    return sorted(parameters, key=_DECLARED.index)


def first_factor_takes_inputs(
    model_type: object, loads_inputs_first: bool, peft: tuple[int, ...] | None
) -> bool | None:
    """Tell whether lora_A is as wide as an expert's inputs, rather than as its outputs."""
    now, before = model_type not in _SILENTLY_TRANSPOSED, loads_inputs_first
    if peft is None:
        return now if now == before else None
    if peft == _MISREADING_PEFT:
        return not now
    return now if peft > _MISREADING_PEFT else before
