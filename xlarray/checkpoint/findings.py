"""What a run finds out about the tensors that it writes, by which the result may be refused."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xlarray.graph.bands import pieces_of
from xlarray.graph.nodes import Node, Source
from xlarray.shape.element_types import PrimitiveType


class Judge(Node):
    """A judge is a node that returns a `Finding` for each band that may have lost something."""

    def loss(self, figures: Sequence[Sequence[float]]) -> str | None:
        """Say, from the figures of all those bands, what is lost besides precision."""
        raise NotImplementedError


class Finding(NamedTuple):
    judge: Judge
    figures: Sequence[float]


def losses(tensors: Mapping[str, Node], findings: Iterable[object]) -> dict[str, str]:
    """Give the first loss of each tensor that has one."""
    figures: dict[Node, list[Sequence[float]]] = defaultdict(list)
    for finding in findings:
        assert isinstance(finding, Finding)
        figures[finding.judge].append(finding.figures)
    if not figures:
        return {}
    found = {}
    for key, tensor in tensors.items():
        judges = (node for node in tensor.walk() if isinstance(node, Judge) and node in figures)
        if loss := next(filter(None, (judge.loss(figures[judge]) for judge in judges)), None):
            found[key] = loss
    return found


def sum_squares(before: Node, after: Node) -> tuple[float, float]:
    """Sum the squares of a ready node's values and of their errors, where both are finite."""
    from xlarray.graph.sinks.distances import measure_stretches

    found = measure_stretches(before, after)
    squares, error_squares = math.fsum(found.squares), math.fsum(found.error_squares)
    if math.isfinite(squares + error_squares):
        return squares, error_squares
    sums, sides = [], (pieces_of(node, PrimitiveType.F32) for node in (before, after))
    for (_, ours), (_, theirs) in zip(*sides, strict=True):
        is_finite = np.isfinite(ours) & np.isfinite(theirs)
        sums.append(
            sum_squares(*(Source.of_numbers(np.where(is_finite, x, 0)) for x in (ours, theirs)))
        )
    return math.fsum(own for own, _ in sums), math.fsum(own for _, own in sums)
