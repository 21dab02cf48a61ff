"""The functions that take several arrays of any kind: `copyto`, `concatenate` and `changes`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.rewrites import check_reads
from xlarray.literal import indexing, reshaping, shortcuts
from xlarray.literal.interop.adoption import locate, node_of
from xlarray.literal.interop.filling import plan_copyto, try_copy
from xlarray.literal.lazy import Lazy, of_node
from xlarray.literal.literal import Literal, check_layout, iterate, unwrap, wrap, writable
from xlarray.literal.moves import filled
from xlarray.literal.selections import IndexSelection
from xlarray.literal.stored import Placement
from xlarray.shape.arguments import MAX_RANK, integer
from xlarray.shape.element_types import TypeLike, primitive_type
from xlarray.shape.layout import LayoutLike
from xlarray.shape.shape import Shape


def copyto(target: Any, source: Any, saturate: bool = False) -> None:
    """Write an array's values to another, converting and broadcasting them in one pass.

    Args:
        target: a writable array with any strides, or a view or a take of a lazy one. Of repeated
            indices the last wins. It may share memory with the source.
        source: any array, a Lazy or numbers.
        saturate: whether overflow gives the largest finite value of the target's type.

    >>> x = np.zeros(4, np.float16)
    >>> xl.copyto(xl.lazy(x)[[3, 0]], [0.5, 2])
    >>> x.tolist()
    [2.0, 0.0, 0.0, 0.5]
    """
    shortcuts.call(_copyto, source, target, (), saturate)


def _copyto(source: Any, target: Any, _: tuple[()], saturate: bool) -> None:
    if (written := _locate(target)) and (read := _locate(source)):
        source_placement, source_buffer = read
        target_placement, target_buffer = written
        copy = plan_copyto(source_placement, target_placement, bool(saturate))
        if try_copy(copy, source_buffer, target_buffer, target):
            called = _copyto, source, target, (), saturate
            shortcuts.learn(called, copy, source_placement, target_placement)
            return
    indexing.put(node_of(target), source, bool(saturate))


def _locate(x: Any) -> tuple[Placement, Buffer] | None:
    return (x._stored.form, x._stored.buffer) if type(x) is Literal else locate(x)


def concatenate(
    literals: Iterable[Any],
    axis: int,
    *,
    element_type: TypeLike | None = None,
    saturate: bool = False,
    layout: LayoutLike | None = None,
    out: Any = None,
) -> Any:
    """Join arrays along an axis. The result is a Lazy if any part is, and otherwise a Literal.

    Args:
        literals: lazy arrays, literals, or anything that `asliteral` takes.
        axis: the only one along which their sizes may differ.
        element_type: the type to convert to. Without it, all must have the same type.
        saturate: whether overflow gives the largest finite value of that type.
        layout: the result's: a Layout, its text, "C", "F", or "K" to keep the order in memory.
        out: a writable array of the result's type and dimensions, to fill and return.

    With `layout` or `out`, lazy parts are computed at once.

    >>> xl.concatenate([[1, 2], [3]], axis=0)
    s64[3]{0} {1, 2, 3}
    """
    parts, axis = list(iterate(literals, "arrays")), integer(axis, "the axis", -MAX_RANK)
    wanted = None if element_type is None else primitive_type(element_type)
    if any(isinstance(part, Lazy) for part in parts) or not isinstance(out, Literal | None):
        selections = [IndexSelection.of_node(node_of(part)) for part in parts]
        node = reshaping.joined(selections, axis, wanted, bool(saturate)).node
        whole = of_node(node)
        check_reads(node)
        return whole if layout is None and out is None else whole.compute(layout, out)
    check_layout(layout)
    options = wanted, bool(saturate), layout, writable(out)
    result = reshaping.concatenate(list(map(unwrap, parts)), axis, *options)
    return wrap(result) if out is None else out


def changes(old: Any, new: Any) -> tuple[Literal, Literal]:
    """Find the elements whose bits differ between two arrays of one type and the same dimensions.

    Args:
        old: any array or a Lazy, in any layout or sharding.
        new: another.

    It gives their positions in row-major order, ascending and as s64, and the new values there.

    >>> xl.changes(np.float32([[1, 2], [3, 4]]), np.float32([[1, 2], [7, 4]]))
    (s64[1]{0} {2}, f32[1]{0} {7})
    """
    from xlarray.graph.sinks.changes import changes

    nodes = node_of(old), node_of(new)
    if nodes[0].shape != nodes[1].shape:
        raise InvalidValueError(
            f"only arrays of one type and the same dimensions have changes; "
            f"got {nodes[0].shape} and {nodes[1].shape}"
        )
    with reading(*nodes):
        found = changes(*nodes)
    positions, values = (
        wrap(filled(Shape(one.element_type, one.dimensions), one)) for one in found
    )
    return positions, values
