"""Loop nests: what a copy is once its views have been paired."""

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
    """The same moves in the target's order, innermost first, in as few loops as possible."""
    nest: list[Loop] = []
    for loop in sorted(loops, key=lambda loop: loop.target):
        if loop.length == 1:
            continue
        if nest and loop[1:] == (
            nest[-1].length * nest[-1].source,
            nest[-1].length * nest[-1].target,
        ):
            nest[-1] = nest[-1]._replace(length=nest[-1].length * loop.length)
        else:
            nest.append(loop)
    return nest or [Loop(1, 1, 1)]
