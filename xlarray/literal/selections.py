"""What each operation takes from its source, with the checks of its arguments. No data is seen."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError, OutOfBoundsError
from xlarray.graph.maps import IndexMap
from xlarray.graph.nodes import Node, Source
from xlarray.graph.plans import Placeholder
from xlarray.graph.rewrites import viewed
from xlarray.literal.stored import Form, live_view
from xlarray.shape.arguments import brief, check_permutation, from_start
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape

Key = tuple[int | range | None, ...]


class IndexSelection(NamedTuple):
    node: Node
    bounds: tuple[int | None, ...]  # of the dynamic axes
    kept_order: tuple[int, ...]  # the minor_to_major in which the bytes would keep their order
    keeps_order_by_default: bool = True

    @classmethod
    def of(
        cls, shape: Shape, sizes: tuple[int, ...], buffer: Buffer | None = None
    ) -> IndexSelection:
        """Select all of an array, whose buffer is by default the first placeholder."""
        node = Source(shape.element_type, live_view(shape, sizes), buffer or Placeholder(0))
        assert shape.layout is not None
        bounds = (
            n if axis in shape.dynamic_axes else None for axis, n in enumerate(shape.dimensions)
        )
        return cls(node, tuple(bounds), shape.layout.minor_to_major)

    @classmethod
    def of_node(cls, node: Node) -> IndexSelection:
        return cls(node, (None,) * len(node.dimensions), node.access.minor_to_major, False)

    @property
    def capacity(self) -> tuple[int, ...]:
        """Return the result's dimensions: bounds where there are any, else the sizes."""
        pairs = zip(self.node.dimensions, self.bounds, strict=True)
        return tuple(size if bound is None else bound for size, bound in pairs)

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, bound in enumerate(self.bounds) if bound is not None]


def whole(source: IndexSelection) -> IndexSelection:
    return source


def static(source: IndexSelection) -> IndexSelection:
    return source._replace(bounds=(None,) * len(source.bounds))


def transposed(source: IndexSelection, axes: tuple[int, ...]) -> IndexSelection:
    axes = from_start(axes, len(source.bounds))
    check_permutation(axes, len(source.bounds), "axes")
    node = viewed(source.node, IndexMap.transposing(source.node.dimensions, axes))
    bounds = tuple(source.bounds[axis] for axis in axes)
    return IndexSelection(node, bounds, tuple(map(axes.index, source.kept_order)), False)


def check_box(start: tuple[int, ...], limit: tuple[int, ...], dimensions: tuple[int, ...]) -> None:
    for axis, (low, high, size) in enumerate(zip(start, limit, dimensions, strict=True)):
        if not 0 <= low <= high <= size:
            raise OutOfBoundsError(
                f"a slice needs 0 <= start <= limit <= size, "
                f"but axis {axis} has start {brief(low)}, limit {brief(high)} and size {size}"
            )


def check_rank(rank: int, **arguments: tuple[int, ...]) -> None:
    for name, numbers in arguments.items():
        if len(numbers) != rank:
            raise InvalidValueError(
                f"{name} needs an entry for each of {rank} axes; got {brief(numbers)}"
            )


def sliced(
    source: IndexSelection,
    start: tuple[int, ...],
    limit: tuple[int, ...],
    strides: tuple[int, ...],
) -> IndexSelection:
    """Select a box. As in XLA, a dynamic axis is sliced within its bound, and stays dynamic."""
    check_rank(len(source.bounds), start=start, limit=limit, strides=strides)
    if not all(stride > 0 for stride in strides):
        raise InvalidValueError(f"strides must be positive; got {brief(strides)}")
    check_box(start, limit, source.capacity)
    live_limit = map(min, limit, source.node.dimensions)
    sizes = [len(span) for span in map(range, start, live_limit, strides)]
    spans = zip(source.bounds, map(range, start, limit, strides), strict=True)
    bounds = tuple(None if bound is None else len(span) for bound, span in spans)
    node = viewed(source.node, IndexMap.slicing(Box(start, tuple(sizes)), strides))
    return IndexSelection(node, bounds, source.kept_order)


def as_slices(
    source: Form, start: tuple[int, ...], limit: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[slice, ...]:
    """Express the arguments of `sliced` as slices, or as () if it might differ or refuse them."""
    has_rank = len(start) == len(limit) == len(strides) == len(source.sizes)
    if source.shape.dynamic_axes or not has_rank:
        return ()
    for axis, size in enumerate(source.sizes):
        if not (0 <= start[axis] <= limit[axis] <= size and strides[axis] > 0):
            return ()
    return tuple(map(slice, start, limit, strides))


def broadcast(
    source: IndexSelection, dimensions: tuple[int, ...], axes: tuple[int, ...]
) -> IndexSelection:
    """Repeat the source. A dynamic axis stays dynamic, and is given by its bound or live size."""
    rank, sizes, axes = len(dimensions), list(dimensions), from_start(axes, len(dimensions))
    if len(axes) != len(source.bounds) or len(set(axes) & set(range(rank))) != len(axes):
        raise InvalidValueError(
            f"axes must give each of the source's {len(source.bounds)} axes its own place "
            f"among the result's {rank}; got {brief(axes)}"
        )
    bounds: list[int | None] = [None] * rank
    for axis, place in enumerate(axes):
        size, bounds[place] = source.node.dimensions[axis], source.bounds[axis]
        if bounds[place] is not None and dimensions[place] == bounds[place]:
            sizes[place] = size
        elif size != dimensions[place] and (size != 1 or bounds[place] is not None):
            raise InvalidValueError(
                f"the source's axis {axis} has size {size}, "
                f"but it becomes the result's axis {place} of size {brief(dimensions[place])}"
            )
    order = _with_new_axes([axes[axis] for axis in source.kept_order], rank)
    Shape(source.node.element_type, sizes)  # making the shape refuses impossible dimensions
    node = viewed(source.node, IndexMap.broadcasting(source.node.dimensions, tuple(sizes), axes))
    return IndexSelection(node, tuple(bounds), order, False)


def indexed(source: IndexSelection, key: Key) -> IndexSelection:
    """Apply a resolved key: an integer drops an axis, a range slices one, and None adds one."""
    axes, places, bounds = iter(range(len(source.bounds))), {}, list[int | None]()
    for entry in key:
        if entry is None:
            bounds.append(None)
            continue
        axis = next(axes)
        if isinstance(entry, range):
            places[axis] = len(bounds)
            is_whole = len(entry) == source.node.dimensions[axis]
            bounds.append(source.bounds[axis] if is_whole else None)
    order = _with_new_axes([places[a] for a in source.kept_order if a in places], len(bounds))
    return IndexSelection(viewed(source.node, IndexMap.indexing(key)), tuple(bounds), order)


def at_origin(source: Form, key: Key) -> tuple[int, Key]:
    """Split a key into a byte offset and a key that starts at 0, so that one plan serves any start.

    Tiled and packed arrays keep their key, since no offset can stand for a position in them.
    """
    if source.byte_strides is None:
        return 0, key
    strides, offset, moved = iter(source.byte_strides), 0, list[int | range | None]()
    for entry in key:
        if isinstance(entry, range):
            offset += entry.start * next(strides)
            moved.append(range(0, entry.stop - entry.start, entry.step))
        elif entry is None:
            moved.append(None)
        else:
            offset += entry * next(strides)
            moved.append(0)
    return offset, tuple(moved)


def _with_new_axes(order: list[int], rank: int) -> tuple[int, ...]:
    """Extend a minor-to-major order to `rank`. New axes take their row-major places."""
    old = iter(order)
    return tuple(next(old) if axis in order else axis for axis in reversed(range(rank)))


# The names of each selection's arguments, for messages.
ARGUMENTS: dict[Callable[..., IndexSelection], tuple[str, ...]] = {
    whole: (),
    transposed: ("axes",),
    sliced: ("start", "limit", "strides"),
    broadcast: ("dimensions", "axes"),
}
