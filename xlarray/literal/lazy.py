"""The Lazy class."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xlarray.errors import ExchangeError, InvalidTypeError, InvalidValueError
from xlarray.graph import rewrites
from xlarray.graph.bands import reading
from xlarray.graph.nodes import Node, Source
from xlarray.graph.sinks import comparing, hashing
from xlarray.literal import indexing, selections
from xlarray.literal.habits import LazyHabits
from xlarray.literal.interop import exporting
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.interop.filling import fill_foreign
from xlarray.literal.literal import Literal, check_layout, wrap, writable
from xlarray.literal.moves import check_convertible, filled, result_shape
from xlarray.literal.reshaping import new_dimensions
from xlarray.literal.selections import IndexSelection
from xlarray.shape.arguments import Integers, brief, integers
from xlarray.shape.element_types import PrimitiveType, TypeLike, primitive_type
from xlarray.shape.layout import LayoutLike
from xlarray.shape.shape import Shape

MAX_DEPTH = 100


class Lazy(LazyHabits):
    """A lazy array is not computed until it is needed, and then in one pass.

    `xl.lazy` and `xl.open` make one. Indexing, the methods below and the operators `+ - * /`, `-x`
    and `abs(x)` give another, and read nothing. Each gives the bits that NumPy would.

    Arithmetic broadcasts. Its operands are widened exactly to f32, or to f64 if one is f64, and
    each operation rounds to that type. A Python number takes that type.

    >>> x = xl.lazy(np.uint8([[1, 2], [3, 4]]))
    >>> (x[::-1] * 0.5).convert("bf16").compute()
    bf16[2,2]{1,0} {
      { 1.5, 2 },
      { 0.5, 1 }
    }
    """

    __slots__ = ("__weakref__", "_node")
    _node: Node

    def __init__(self, x: Any) -> None:
        self._node = node_of(x)

    @property
    def shape(self) -> Shape:
        """Return the element type and dimensions. For a tuple of sizes, use `dimensions`."""
        return Shape(self._node.element_type, self._node.dimensions)

    @property
    def dimensions(self) -> tuple[int, ...]:
        """Return the size of each axis."""
        return self._node.dimensions

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the NumPy dtype of its elements. XLA's type is `shape.element_type`."""
        return self._node.element_type.dtype

    # Views.

    def __getitem__(self, key: Any) -> Lazy:
        """Take NumPy's basic indices, and among them one list or array of integers."""
        return of_node(indexing.select(self._node, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        """Do what `xl.copyto(x[key], value)` does."""
        indexing.put(indexing.select(self._node, key), value)

    def __iter__(self) -> Iterator[Lazy]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value in np.asarray(self)

    def transpose(self, axes: Integers | int, *more: int) -> Lazy:
        """Permute the axes.

        Args:
            axes: the result's axis i is the source's `axes[i]`.
            more: the other axes, if they are given one by one.

        >>> xl.lazy(np.zeros((2, 3, 4))).transpose((0, -1, 1)).dimensions
        (2, 4, 3)
        """
        return of_node(selections.transposed(self._selection, _listed(axes, more, "axes")).node)

    @property
    def T(self) -> Lazy:
        """Return the array with its axes in reverse order."""
        return self.transpose(reversed(range(len(self.dimensions))))

    def reshape(self, dimensions: Integers | int, *more: int) -> Lazy:
        """Give the values, in row-major order, other dimensions.

        Args:
            dimensions: the new sizes. One may be -1, which stands for the size that is left.
            more: the other sizes, if they are given one by one.

        >>> xl.lazy(np.zeros((2, 3))).reshape((-1, 2)).dimensions
        (3, 2)
        """
        wanted = new_dimensions(self._node, _listed(dimensions, more, "dimensions"))
        return of_node(rewrites.reshaped(self._node, wanted))

    def broadcast(self, dimensions: Integers, axes: Integers) -> Lazy:
        """Repeat the values along new axes, or along axes of size 1.

        Args:
            dimensions: the result's sizes.
            axes: the source's axis i becomes the result's `axes[i]`.

        >>> np.asarray(xl.lazy([1, 2]).broadcast((2, 3), axes=[0])).tolist()
        [[1, 1, 1], [2, 2, 2]]
        """
        arguments = integers(dimensions, "dimensions"), integers(axes, "axes")
        return of_node(selections.broadcast(self._selection, *arguments).node)

    def pad(self, widths: Any, value: Any = 0) -> Lazy:
        """Surround the values with a constant.

        Args:
            widths: for each axis, how many elements go before it and after it. One such pair, or
                one number, serves all axes.
            value: a number, which is converted to the array's type.

        >>> xl.lazy([1, 2]).pad([(1, 2)], value=9).compute()
        s64[5]{0} {9, 1, 2, 9, 9}
        """
        node, pairs = self._node, _pairs(widths, len(self.dimensions))
        constant = indexing.values_for(value, node.element_type)
        if constant.dimensions:
            raise InvalidValueError(f"an array is padded with one number; got {constant.shape}")
        check_convertible(constant.element_type, node.element_type)
        scalar = filled(Shape(node.element_type, ()), constant).node
        result = of_node(rewrites.padded(node, pairs, scalar))
        rewrites.check_reads(result._node)
        return result

    # Values.

    def convert(self, element_type: TypeLike, *, saturate: bool = False) -> Lazy:
        """Convert the values to another element type, rounding each once.

        Args:
            element_type: XLA's name such as "bf16", a dtype of NumPy or torch, or a PrimitiveType.
            saturate: whether overflow gives the largest finite value of that type.

        >>> xl.lazy([0.1, 1e6]).convert("f16", saturate=True).compute()
        f16[2]{0} {0.099976, 65504}
        """
        wanted = primitive_type(element_type)
        check_convertible(self._node.element_type, wanted)
        return of_node(rewrites.converted(self._node, wanted, bool(saturate)))

    def clip(self, low: Any = None, high: Any = None) -> Lazy:
        """Limit the values to a range. This is arithmetic, so the result is f32 or f64.

        Args:
            low: the least value, as a number or an array; None for no such limit.
            high: the greatest value, likewise.

        >>> xl.lazy(np.float32([-3, 1, 7])).clip(0, 6).compute()
        f32[3]{0} {0, 1, 6}
        """
        limits = {
            name: limit
            for name, limit in (("maximum", low), ("minimum", high))
            if limit is not None
        }
        wide, operands = _operands(self, *limits.values())
        # Where 0 meets -0, NumPy keeps the value between two numbers, and else gives the limit.
        is_between_numbers = [one.size for one in operands[1:]] == [1, 1]
        names = ["at least", "at most"] if is_between_numbers else list(limits)
        node, *bounds = _broadcast_together(operands)
        for name, bound in zip(names, bounds, strict=True):
            node = rewrites.computed(name, wide, node, bound)
        return of_node(rewrites.converted(node, wide))

    def __add__(self, other: Any) -> Lazy:
        return _computed("add", self, other)

    def __radd__(self, other: Any) -> Lazy:
        return _computed("add", other, self)

    def __sub__(self, other: Any) -> Lazy:
        return _computed("subtract", self, other)

    def __rsub__(self, other: Any) -> Lazy:
        return _computed("subtract", other, self)

    def __mul__(self, other: Any) -> Lazy:
        return _computed("multiply", self, other)

    def __rmul__(self, other: Any) -> Lazy:
        return _computed("multiply", other, self)

    def __truediv__(self, other: Any) -> Lazy:
        return _computed("divide", self, other)

    def __rtruediv__(self, other: Any) -> Lazy:
        return _computed("divide", other, self)

    def __neg__(self) -> Lazy:
        return _computed("negate", self)

    def __abs__(self) -> Lazy:
        return _computed("absolute", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Keep `+ - * /` with an ndarray lazy, and leave every other ufunc to NumPy."""
        if method == "__call__" and not options and ufunc in _UFUNCS:
            return _computed(_UFUNCS[ufunc], *inputs)
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(one, Lazy) for one in written):
            raise InvalidTypeError("NumPy cannot write to a Lazy; use xl.copyto")
        options = {name: _for_numpy(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_for_numpy, inputs), **options)

    # Computing.

    def compute(self, layout: LayoutLike | None = None, out: Any = None) -> Literal:
        """Compute the values, in new row-major memory unless told otherwise.

        Args:
            layout: the result's: a Layout, its text, "C", "F", or "K" for the order of the source.
            out: a writable array of the result's type and dimensions, to fill and return.

        >>> (xl.lazy(np.float32([1, 2])) / 4).compute()
        f32[2]{0} {0.25, 0.5}
        """
        node, selection = self._node, self._selection
        check_layout(layout)
        with reading(node):
            if out is not None and not isinstance(out, Literal):
                fill_foreign(out, node, None, False, layout)
                return out  # type: ignore[no-any-return]
            target = writable(out)
            wanted = None if target is None else target.form
            result = filled(
                result_shape(self.shape, selection, None, layout, wanted), node, out=target
            )
        return wrap(result) if out is None else out

    def hash(self) -> int:
        """Give what `compute().hash()` would, without holding the values.

        >>> xl.lazy([1, 2, 3])[::-1].hash() == xl.asliteral([3, 2, 1]).hash()
        True
        """
        with reading(self._node):
            return hashing.hash_nodes([self._node])[0]

    def __eq__(self, other: object) -> bool:
        """Tell whether type, dimensions and the bits of each value agree, as a Literal does."""
        if isinstance(other, int | float | complex):
            raise InvalidTypeError("== compares whole arrays; for each element, use np.asarray(x)")
        if not isinstance(other, Lazy | Literal):
            return NotImplemented
        if not other.shape.is_array:
            return False
        ours, theirs = self._node, node_of(other)
        with reading(ours, theirs):
            return ours.shape == theirs.shape and comparing.equal(ours, theirs)

    __hash__ = None  # type: ignore[assignment]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Compute the values in new memory."""
        if copy is False:
            raise InvalidValueError("a Lazy has no memory of its own to share, but copy=False")
        return np.asarray(self.compute())

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Compute the values in new memory, for `torch.from_dlpack` and its like."""
        if copy is False:
            raise ExchangeError("a Lazy has no memory of its own to share, but copy=False")
        return self.compute().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.HOST

    def __repr__(self) -> str:
        return f"<Lazy {self._node.shape}>"

    def __reduce__(self) -> tuple[Callable[[Node], Lazy], tuple[Node]]:
        return of_node, (self._node,)

    def _as_node(self) -> Node:
        return self._node

    @property
    def _selection(self) -> IndexSelection:
        return IndexSelection.of_node(self._node)


_UFUNCS: dict[np.ufunc, str] = {
    np.add: "add",
    np.subtract: "subtract",
    np.multiply: "multiply",
    np.divide: "divide",
}


def lazy(x: Any) -> Lazy:
    """Make a Lazy of an array, without a copy. Its values are read when a result is computed.

    Args:
        x: a NumPy, torch, JAX or DLPack array with any strides, a Literal, an Array or numbers.

    >>> xl.lazy(np.zeros((4, 6), np.float32))[1:, ::2]
    <Lazy f32[3,3]>
    """
    return x if isinstance(x, Lazy) else Lazy(x)


def of_node(node: Node) -> Lazy:
    node.shape  # making the shape refuses impossible dimensions  # noqa: B018
    if node.depth > MAX_DEPTH:
        raise InvalidValueError(
            f"a lazy array nests at most {MAX_DEPTH} steps that cannot be fused; "
            f"go on from xl.lazy(x.compute())"
        )
    result = object.__new__(Lazy)
    result._node = node
    return result


def _listed(first: Any, more: tuple[int, ...], name: str) -> tuple[int, ...]:
    is_spread = more or isinstance(first, int | np.integer)
    return integers((first, *more) if is_spread else first, name)


def _for_numpy(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Lazy) else value


def _pairs(widths: Any, rank: int) -> list[tuple[int, int]]:
    try:
        given = np.asarray(widths)
        pairs = np.broadcast_to(given if given.size else given.reshape(0, 2), (rank, 2))
        checked = [(operator.index(before), operator.index(after)) for before, after in pairs]
    except (TypeError, ValueError):
        raise InvalidValueError(
            f"widths are two integers for each of {rank} axes; got {brief(widths)}"
        ) from None
    if (pairs < 0).any():
        raise InvalidValueError(f"widths cannot be negative; got {brief(widths)}")
    return checked


def _computed(operation: str, *values: Any) -> Lazy:
    wide, nodes = _operands(*values)
    return of_node(rewrites.computed(operation, wide, *_broadcast_together(nodes)))


def _operands(*values: Any) -> tuple[PrimitiveType, list[Node]]:
    """Return the type in which the values are computed, and a node for each value."""
    arrays = {at: node_of(x) for at, x in enumerate(values) if type(x) not in (bool, int, float)}
    for node in arrays.values():
        if not rewrites.is_exact_in_floats(node.element_type):
            if node.element_type.is_complex:
                way = "compute with np.asarray(x)"
            else:
                way = 'first give x.convert("f32") or "f64"'
            raise InvalidTypeError(
                f"arithmetic is in f32 or f64, and f32 cannot hold every {node.element_type}; {way}"
            )
    is_wide = any(node.element_type is PrimitiveType.F64 for node in arrays.values())
    wide = PrimitiveType.F64 if is_wide else PrimitiveType.F32
    return wide, [arrays.get(at) or _number(x, wide) for at, x in enumerate(values)]


def _broadcast_together(nodes: list[Node]) -> list[Node]:
    rank = max(len(node.dimensions) for node in nodes)
    padded = ((1,) * (rank - len(node.dimensions)) + node.dimensions for node in nodes)
    sizes = [set(own) - {1} or {1} for own in zip(*padded, strict=True)]
    if any(len(own) > 1 for own in sizes):
        listed = " and ".join(str(node.dimensions) for node in nodes)
        raise InvalidValueError(f"cannot broadcast dimensions {listed} together")
    dimensions = tuple(own.pop() for own in sizes)
    return [rewrites.broadcast(node, dimensions) for node in nodes]


def _number(number: float, wide: PrimitiveType) -> Source:
    try:
        with np.errstate(over="ignore"):
            return Source.of_numbers(np.array(number, wide.dtype))
    except OverflowError:
        raise InvalidValueError(f"no float holds {brief(number)}") from None
