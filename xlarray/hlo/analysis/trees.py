"""A value of tuple shape is a tree, whose leaves are the numbers of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from xlarray.hlo.ir import Instruction, Path
from xlarray.shape.shape import Shape

Tree: TypeAlias = "int | tuple[Tree, ...]"
"""A token or an opaque value is an empty tree."""


def tree_of(shape: Shape, leaf: Callable[[Path, Shape], int], path: Path = ()) -> Tree:
    if shape.is_array:
        return leaf(path, shape)
    return tuple(tree_of(member, leaf, (*path, at)) for at, member in enumerate(shape.elements))


def regrouped(op: Instruction, trees: Mapping[Instruction, Tree]) -> Tree | None:
    """Return the tree of a `tuple` or a `get-tuple-element`, or None for any other opcode."""
    if op.opcode == "tuple":
        return tuple(trees[operand] for operand in op.operands)
    if op.opcode == "get-tuple-element":
        return subtree(trees[op.operands[0]], (op.integer("index"),))
    return None


def leaves(tree: Tree) -> list[int]:
    if isinstance(tree, int):
        return [tree]
    found: list[int] = []
    for member in tree:
        if isinstance(member, int):
            found.append(member)
        else:
            found += leaves(member)
    return found


def paired(one: Tree, other: Tree) -> list[tuple[int, int]]:
    """Pair the leaves of two trees."""
    if isinstance(one, int) and isinstance(other, int):
        return [(one, other)]
    return list(zip(leaves(one), leaves(other), strict=False))


def arrays(shape: Shape) -> Iterator[Shape]:
    """Yield a shape's arrays, in the order of its tree's leaves."""
    if shape.is_array:
        yield shape
    for member in shape.elements:
        yield from arrays(member)


def subtree(tree: Tree, path: Path) -> Tree:
    """Follow a path into a tree. A path that leads nowhere gives the empty tree."""
    for index in path:
        tree = tree[index] if isinstance(tree, tuple) and 0 <= index < len(tree) else ()
    return tree


class UnionFind:
    """A union-find keeps disjoint sets of the numbers from 0."""

    def __init__(self, count: int) -> None:
        self._parent = list(range(count))

    def find(self, member: int) -> int:
        parent = self._parent
        while parent[member] != member:
            parent[member] = parent[parent[member]]
            member = parent[member]
        return member

    def join(self, one: int, other: int) -> None:
        """Merge two sets. A set is represented by its lowest member."""
        one, other = self.find(one), self.find(other)
        if one < other:
            self._parent[other] = one
        else:
            self._parent[one] = other

    def numbered(self) -> list[int]:
        """Return the number of each member's set. Sets are numbered in order, from 0."""
        numbers: list[int] = []
        count = 0
        for member, parent in enumerate(self._parent):
            if parent == member:
                numbers.append(count)
                count += 1
            else:
                numbers.append(numbers[parent])
        return numbers


def components(count: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """Return the number of the connected component of each of `count` nodes, from 0."""
    sets = UnionFind(count)
    for one, other in edges:
        sets.join(one, other)
    return sets.numbered()
