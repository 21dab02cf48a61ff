"""Chooses types for a size budget, by their usual errors, the tensors' roles and a knapsack."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.schemes.mixes import EMBEDDINGS, HEAD, layer_of

# The squared error over the squared weights, as is usual for a language model with importance.
USUAL_ERRORS = {
    "iq1_s": 0.21,
    "iq1_m": 0.17,
    "iq2_xxs": 0.1,
    "iq2_xs": 0.078,
    "iq2_s": 0.057,
    "iq3_xxs": 0.028,
    "iq3_s": 0.017,
    "q2_k": 0.062,
    "q3_k": 0.021,
    "iq4_xs": 0.0055,
    "iq4_nl": 0.0054,
    "q4_k": 0.0046,
    "q4_1": 0.0044,
    "q5_0": 0.0017,
    "q5_k": 0.0012,
    "q5_1": 0.001,
    "q6_k": 0.0003,
    "q8_0": 0.000034,
}
BF16_ERROR = 0.000003

# How much a tensor's relative error adds to the KL divergence, where a feed-forward matrix has 1.
# These are rounded from the Fisher information of SmolLM2-135M and SmolLM2-360M.
_ROLES = {r"attn_(q|output)\.": 0.5, r"attn_k\.": 0.8, r"attn_qkv\.": 2.5}
_FIRST_LAYER = {r"attn_output\.": 2, r"ffn_(gate|up)": 2, r"ffn_down": 4}
_LAST_LAYER = {r"ffn_gate": 4, r"ffn_(up|down)": 10}
_HEAD, _EMBEDDINGS = 3.5, 0.2  # for each layer
_LEAST_IMPORTANCE = 0.001
_TRIED_TENSORS = 2  # the largest, whose steps are too coarse to leave to a greedy choice


def head_of(names: Collection[str]) -> str:
    """Name the matrix that gives the logits."""
    return HEAD if HEAD in names else EMBEDDINGS[0]


def head_importance(gains: NDArray[np.float32]) -> NDArray[np.float32]:
    """Guess the head's importance from the last norm's gains. Its mean shows how uneven they are.

    A channel that the norm amplifies may well be large already, as in GPT-2, whose head is then
    hundreds of times as sensitive as SmolLM2's. So each gain counts twice.
    """
    squares = np.square(gains, dtype=np.float64)
    if not 0 < (mean := math.fsum(squares) / len(gains)) < math.inf:
        return np.ones_like(gains)
    return (np.square(squares / mean) + _LEAST_IMPORTANCE).astype(np.float32)


def sensitivities(names: Collection[str], unevenness: float) -> dict[str, float]:
    """Return the KL divergence that a relative error of each tensor causes, up to one factor."""
    layers = max([0, *map(layer_of, names)]) + 1

    def factor(table: Mapping[str, float], name: str) -> float:
        return next((value for role, value in table.items() if re.search(role, name)), 1)

    ends = {0: _FIRST_LAYER, layers - 1: _LAST_LAYER}
    found = {n: factor(_ROLES, n) * factor(ends.get(layer_of(n), {}), n) for n in names}
    found |= dict.fromkeys(EMBEDDINGS, layers * _EMBEDDINGS)
    return found | {head_of(names): layers * _HEAD * unevenness}


class Option(NamedTuple):
    kind: str
    size: int
    loss: float


def useful(options: Sequence[Option]) -> list[Option]:
    """Sort options by size, and leave out those that are no better than a smaller one."""
    kept: list[Option] = []
    for option in sorted(options, key=lambda option: (option.size, option.loss)):
        if not kept or option.loss < kept[-1].loss:
            kept.append(option)
    return kept


def best_within(options: Sequence[Sequence[Option]], room: int, spare: int) -> list[Option]:
    """Choose one of each tensor's options, so that their losses are least and their sizes fit.

    A choice that leaves no more than `spare` bytes unused goes before any that does.
    """

    def rank(choice: list[Option]) -> tuple[int, float]:
        unused = room - sum(option.size for option in choice)
        return max(unused - spare, 0), sum(option.loss for option in choice)

    first = _greedy(options, room)
    choices = [first]
    for at in heapq.nlargest(_TRIED_TENSORS, range(len(options)), lambda at: options[at][0].size):
        position = options[at].index(first[at])
        for option in options[at][max(position - 1, 0) : position + 2]:
            fixed = [*options[:at], [option], *options[at + 1 :]]
            if option != first[at] and sum(own[0].size for own in fixed) <= room:
                choices.append(_greedy(fixed, room))
    return min(choices, key=rank)


def _greedy(options: Sequence[Sequence[Option]], room: int) -> list[Option]:
    """Start from the smallest types, and always take the step that gains most for each byte."""
    chosen, steps = [own[0] for own in options], list[tuple[float, int, Option]]()
    room -= sum(option.size for option in chosen)

    def offer(at: int) -> None:
        now = chosen[at]
        candidates = [
            ((option.loss - now.loss) / (option.size - now.size), at, option)
            for option in options[at]
            if 0 < option.size - now.size <= room
        ]
        if candidates:
            heapq.heappush(steps, min(candidates))

    for at in range(len(options)):
        offer(at)
    while steps:
        _, at, option = heapq.heappop(steps)
        if option.size - chosen[at].size <= room:
            room -= option.size - chosen[at].size
            chosen[at] = option
        offer(at)
    return chosen
