"""A copy between two views is a nest of loops, each with a source and a target stride."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Loop(NamedTuple):
    length: int
    source: int  # strides, in elements
    target: int

    def __str__(self) -> str:
        return f"{self.length}x(source{self.source:+}, target{self.target:+})"


def iterations(loops: Iterable[Loop]) -> int:
    return math.prod(loop.length for loop in loops)


def simplify(loops: Iterable[Loop]) -> list[Loop]:
    """Sort the loops by target stride, innermost first, and fuse those that both sides allow."""
    nest: list[Loop] = []
    for loop in sorted(loops, key=lambda loop: loop.target):
        if loop.length == 1:
            continue
        if nest and _continues(nest[-1], loop):
            nest[-1] = nest[-1]._replace(length=nest[-1].length * loop.length)
        else:
            nest.append(loop)
    return nest or [Loop(1, 1, 1)]


def _continues(inner: Loop, outer: Loop) -> bool:
    length = inner.length
    return outer.source == length * inner.source and outer.target == length * inner.target
