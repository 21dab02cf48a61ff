"""What a size budget goes by: the types' usual errors, the tensors' roles, and a knapsack."""

from __future__ import annotations

import heapq
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xlarray.checkpoint.schemes.mixes import EMBEDDINGS, HEAD, layer_of

# The squared error over the squared weights, as is usual for a language model with importance.
USUAL_ERRORS = {
    "iq1_s": 0.22,
    "iq1_m": 0.18,
    "iq2_xxs": 0.11,
    "iq2_xs": 0.08,
    "iq2_s": 0.065,
    "q2_k": 0.06,
    "iq3_xxs": 0.036,
    "iq3_s": 0.02,
    "q3_k": 0.02,
    "iq4_xs": 0.005,
    "iq4_nl": 0.0049,
    "q4_k": 0.0044,
    "q4_1": 0.004,
    "q5_0": 0.0015,
    "q5_k": 0.0011,
    "q5_1": 0.001,
    "q6_k": 0.00028,
    "q8_0": 0.00003,
}

_ROLES = {
    r"attn_[qk]\.": 0.5,
    r"attn_(v|kv_b)\.": 2,
    r"attn_qkv\.": 3,
    r"ffn_(gate|up)": 1.5,
    r"ffn_down": 2,
}
_TRIED_TENSORS = 2  # the largest, whose steps are too coarse to leave to a greedy choice


def sensitivities(names: Collection[str]) -> dict[str, float]:
    """Give the KL divergence that a relative error of each tensor causes, up to one factor."""
    layers = max(map(layer_of, names), default=0) + 1
    found = {
        name: next((v for k, v in _ROLES.items() if re.search(k, name)), 1.0) for name in names
    }
    return (
        found
        | {HEAD: 4.0 * layers}
        | dict.fromkeys(EMBEDDINGS, layers * (0.3 if HEAD in names else 4))
    )


class Option(NamedTuple):
    kind: str
    size: int
    loss: float


def useful(options: Sequence[Option]) -> list[Option]:
    """Sort by size, and leave out those that are no better than a smaller one."""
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

    choices = [first := _greedy(options, room)]
    for at in heapq.nlargest(_TRIED_TENSORS, range(len(options)), lambda at: options[at][0].size):
        position = options[at].index(first[at])
        for option in options[at][max(position - 1, 0) : position + 2]:
            fixed = [*options[:at], [option], *options[at + 1 :]]
            if option != first[at] and sum(own[0].size for own in fixed) <= room:
                choices.append(_greedy(fixed, room))
    return min(choices, key=rank)


def _greedy(options: Sequence[Sequence[Option]], room: int) -> list[Option]:
    """From the smallest types on, always take the step that gains most for each of its bytes."""
    chosen, steps = [own[0] for own in options], list[tuple[float, int, Option]]()
    room -= sum(option.size for option in chosen)

    def offer(at: int) -> None:
        now = chosen[at]
        larger = (one for one in options[at] if 0 < one.size - now.size <= room)
        if step := min(
            (((o.loss - now.loss) / (o.size - now.size), at, o) for o in larger), default=None
        ):
            heapq.heappush(steps, step)

    for at in range(len(options)):
        offer(at)
    while steps:
        _, at, option = heapq.heappop(steps)
        if option.size - chosen[at].size <= room:
            room -= option.size - chosen[at].size
            chosen[at] = option
        offer(at)
    return chosen
