"""A *rule* gives some of a family's parameters their names in a GGUF, and their changes of value.

A parameter without one keeps its values, under the name that the gguf package has for it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import KW_ONLY, dataclass

from gguf import MODEL_TENSOR, TENSOR_NAMES

from xlarray.checkpoint.arrays import span
from xlarray.checkpoint.llama_cpp.changes import Change, Regrouped
from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import concatenated, converted
from xlarray.shape.element_types import PrimitiveType


def named(tensor: MODEL_TENSOR, suffix: str = ".weight") -> str:
    """Return a name in which `{bid}` stands for the layer."""
    return TENSOR_NAMES[tensor] + suffix


@dataclass(frozen=True)
class Rule:
    pattern: str  # a regular expression for the end of a parameter's name
    changes: Sequence[Change] = ()
    name: str | None = None

    takes_mxfp4 = False  # whether such a weight keeps its bits, in both directions

    def chosen(self, usual: str | None, layer: str, present: Container[str]) -> Rule:
        """Choose the rule for a GGUF with these tensors. `usual` is the gguf package's name."""
        return self

    def names(self, usual: str | None) -> list[str | None]:
        return [self.name or usual]

    def forward(self, tensor: Node, config: Config) -> list[Node]:
        return [_forward(self.changes, tensor, config)]

    def backward(self, tensors: Sequence[Node], config: Config) -> Node:
        return _backward(self.changes, tensors[0], config)


@dataclass(frozen=True)
class Split(Rule):
    """After its changes, a parameter is cut in two. Some GGUFs have it whole instead."""

    _: KW_ONLY
    into: tuple[str, str]
    axis: int = 0
    first_size: Callable[[Config], int] | None = None  # by default a half
    first_changes: Sequence[Change] = ()
    is_usually_whole: bool = False

    def chosen(self, usual: str | None, layer: str, present: Container[str]) -> Rule:
        is_split = self.into[0].format(bid=layer) in present
        is_whole = usual is not None and usual.format(bid=layer) in present
        return Rule(self.pattern) if is_whole or (self.is_usually_whole and not is_split) else self

    def names(self, usual: str | None) -> list[str | None]:
        return [*self.into]

    def forward(self, tensor: Node, config: Config) -> list[Node]:
        whole = _forward(self.changes, tensor, config)
        size = whole.dimensions[self.axis]
        edge = self.first_size(config) if self.first_size else size // 2
        first = _forward(self.first_changes, span(whole, self.axis, 0, edge), config)
        return [first, span(whole, self.axis, edge, size)]

    def backward(self, tensors: Sequence[Node], config: Config) -> Node:
        parts = [_backward(self.first_changes, tensors[0], config), tensors[1]]
        if parts[0].element_type is not parts[1].element_type:
            parts = [converted(part, PrimitiveType.F32) for part in parts]
        return _backward(self.changes, concatenated(parts, self.axis), config)


def _forward(changes: Sequence[Change], tensor: Node, config: Config) -> Node:
    for change in changes:
        tensor = change.forward(tensor, config)
    return tensor


def _backward(changes: Sequence[Change], tensor: Node, config: Config) -> Node:
    for change in reversed(changes):
        tensor = change.backward(tensor, config)
    return tensor


# transformers rotates a head's two halves against each other, and some architectures neighbours.
ROTATED_NEIGHBOURS = Rule(
    r"self_attn\.[qk]_proj\.\w+", [Regrouped(lambda config: (2, config.head_width // 2, 1))]
)
STACKED_EXPERTS = Split(
    r"experts\.gate_up_proj",
    into=(named(MODEL_TENSOR.FFN_GATE_EXP), named(MODEL_TENSOR.FFN_UP_EXP)),
    axis=1,
)
