"""Shapes as trees. An index is a path: `(1, 0)` is member 0 of member 1, and `()` the whole."""

from collections.abc import Callable, Iterable, Iterator
from typing import SupportsIndex

from xlarray.errors import OutOfBoundsError
from xlarray.shape.arguments import brief, check_callable, integers
from xlarray.shape.shape import Shape, ShapeLike, as_shape


def subshape(shape: ShapeLike, index: Iterable[SupportsIndex]) -> Shape:
    """Return the shape at `index`, which is a path through nested tuples.

    >>> print(xl.algebra.subshape("(f32[], (s32[], pred[]))", [1, 0]))
    s32[]
    """
    found, path = as_shape(shape), integers(index, "a shape index")
    for position in path:
        if not 0 <= position < len(found.elements):
            raise OutOfBoundsError(
                f"shape index {brief(path)} is invalid: "
                f"{brief(str(found))} has no member {brief(position)}"
            )
        found = found.elements[position]
    return found


def subshapes(
    shape: ShapeLike, *, leaves_only: bool = False
) -> Iterator[tuple[tuple[int, ...], Shape]]:
    """Yield each index and its shape, a tuple before its members. Any non-tuple is a leaf.

    >>> [index for index, _ in xl.algebra.subshapes("(f32[], (s32[]))")]
    [(), (0,), (1,), (1, 0)]
    """

    def walk(index: tuple[int, ...], node: Shape) -> Iterator[tuple[tuple[int, ...], Shape]]:
        if not (leaves_only and node.is_tuple):
            yield index, node
        for position, member in enumerate(node.elements):
            yield from walk((*index, position), member)

    return walk((), as_shape(shape))


def replace_subshape(shape: ShapeLike, index: Iterable[SupportsIndex], new: ShapeLike) -> Shape:
    """Return the shape with `new` at `index`, which is a path through nested tuples.

    >>> print(xl.algebra.replace_subshape("(f32[], s32[])", [1], "pred[]"))
    (f32[], pred[])
    """
    root, path, result = as_shape(shape), integers(index, "a shape index"), as_shape(new)
    subshape(root, path)  # this refuses an invalid path
    for depth in reversed(range(len(path))):
        members = list(subshape(root, path[:depth]).elements)
        members[path[depth]] = result
        result = Shape.from_elements(members)
    return result


def map_subshapes(
    shape: ShapeLike, function: Callable[[tuple[int, ...], Shape], ShapeLike]
) -> Shape:
    """Rebuild a shape from `function(index, subshape)`. A tuple is seen after its new members.

    >>> print(xl.algebra.map_subshapes("(f32[2], s8[3])", lambda _, s: s.without_layout()))
    (f32[2], s8[3])
    """
    check_callable(function, "function")

    def rebuild(index: tuple[int, ...], node: Shape) -> Shape:
        if node.is_tuple:
            members = enumerate(node.elements)
            node = Shape.from_elements([rebuild((*index, at), member) for at, member in members])
        return as_shape(function(index, node))

    return rebuild((), as_shape(shape))
