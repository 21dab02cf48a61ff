"""Operations on whole literals, tuples included."""

import functools
from collections.abc import Callable, Iterator

from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidTypeError, InvalidValueError, OutOfBoundsError
from xlarray.graph.sinks import comparing, hashing
from xlarray.graph.sinks.targets import assign
from xlarray.literal import selections
from xlarray.literal.moves import check_convertible, filled, move
from xlarray.literal.stored import Form, Stored
from xlarray.shape.arguments import brief
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape
from xlarray.shape.text.values import check_sizes


def subtree(root: Stored, path: tuple[int, ...]) -> Stored:
    for position in path:
        root = root.members[_checked(root, position)]
    return root


def with_subtree(root: Stored, path: tuple[int, ...], member: Stored) -> Stored:
    if not path:
        return member
    members, position = list(root.members), _checked(root, path[0])
    members[position] = with_subtree(members[position], path[1:], member)
    return Stored.of_members(members)


def _checked(parent: Stored, position: int) -> int:
    if not parent.shape.is_tuple:
        raise OutOfBoundsError(f"{parent.shape} has no members")
    if not -len(parent.members) <= position < len(parent.members):
        raise OutOfBoundsError(f"a tuple of {len(parent.members)} has no member {brief(position)}")
    return position


def equal(first: Stored, second: Stored) -> bool:
    def outline(stored: Stored) -> tuple[object, ...]:
        return stored.shape.element_type, len(stored.members)

    if outline(first) != outline(second):
        return False
    if not first.shape.is_array:
        return all(map(equal, first.members, second.members))
    return first.sizes == second.sizes and comparing.equal(first.node, second.node)


def hash_values(stored: Stored) -> int:
    if stored.shape.is_array:
        return _hasher(stored.form)(stored.buffer)
    members = list(map(hash_values, stored.members))
    return hashing.hash_members(str(stored.shape.element_type), members)


@functools.lru_cache(maxsize=256)
def _hasher(form: Form) -> Callable[[Buffer], int]:
    return hashing.hasher(Stored(form.shape, sizes=form.sizes).node)


def clone(stored: Stored) -> Stored:
    if stored.shape.is_tuple:
        return Stored.of_members(map(clone, stored.members))
    return move(stored, layout="K") if stored.shape.is_array else stored


def to_static(stored: Stored) -> Stored:
    if stored.shape.is_tuple:
        return Stored.of_members(map(to_static, stored.members))
    return move(stored, selections.static) if stored.shape.is_array else stored


def conform(stored: Stored, shape: Shape, *, converts: bool, saturate: bool = False) -> Stored:
    """Copy the values into a shape of the same structure. Without a layout, the order is kept."""
    _check_structure(stored.shape, shape)
    if shape.is_tuple:
        pairs = zip(stored.members, shape.elements, strict=True)
        return Stored.of_members(
            conform(*pair, converts=converts, saturate=saturate) for pair in pairs
        )
    if not shape.is_array:
        return stored
    view = stored.view
    _check_types(stored.shape, shape, converts)
    check_sizes(shape, view.dimensions)
    if shape.layout is None:
        order = Layout(selections.IndexSelection.of(stored.shape, view.dimensions).kept_order)
        shape = Shape(shape.element_type, shape.dimensions, order, dynamic_axes=shape.dynamic_axes)
    return filled(shape, stored.node, saturate)


def copy_into(target: Stored, source: Stored) -> None:
    """Copy values and live sizes. Everything is checked before anything is written."""
    pairs = list(_paired_leaves(target, source))
    for ours, theirs in pairs:
        ours.check_writable()
        _check_types(theirs.shape, ours.shape, converts=False)
        check_sizes(ours.shape, theirs.sizes)
    # A member may be read after another has been written, as when two are swapped.
    if len(pairs) > 1 and _any_overlap(pairs):
        pairs = [(ours, move(theirs)) for ours, theirs in pairs]
    for ours, theirs in pairs:
        node = theirs.node
        sizes = node.dimensions
        check_sizes(ours.shape, sizes)
        assign(Stored(ours.shape, ours.buffer, sizes).node, node)
        ours.sizes = sizes


def _any_overlap(pairs: list[tuple[Stored, Stored]]) -> bool:
    """Tell whether any pair's target overlaps any pair's source."""
    spans = [
        (leaf.buffer.address, leaf.buffer.size, side)
        for pair in pairs
        for side, leaf in enumerate(pair)
    ]
    ends = [0, 0]
    for address, size, side in sorted(spans):
        if address < ends[1 - side]:
            return True
        ends[side] = max(ends[side], address + size)
    return False


def _paired_leaves(target: Stored, source: Stored) -> Iterator[tuple[Stored, Stored]]:
    _check_structure(source.shape, target.shape)
    if target.shape.is_array:
        yield target, source
    for pair in zip(target.members, source.members, strict=True):
        yield from _paired_leaves(*pair)


def _check_structure(source: Shape, target: Shape) -> None:
    def outline(shape: Shape) -> tuple[object, ...]:
        return shape.is_array or shape.element_type, len(shape.elements)

    if outline(source) != outline(target):
        raise InvalidValueError(f"{source} and {target} differ in structure")


def _check_types(source: Shape, target: Shape, converts: bool) -> None:
    if not converts and source.element_type is not target.element_type:
        raise InvalidTypeError(f"{source} and {target} differ in element type")
    check_convertible(source.element_type, target.element_type)
