"""Comparisons of shapes that overlook some differences."""

from collections.abc import Callable, Iterable

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.shape import Shape, ShapeLike, as_shape

_ASPECTS = "layout", "element_type", "float_precision", "dynamic_axes", "dimensions", "leaves"


def equal(a: ShapeLike, b: ShapeLike, *, ignore: str | Iterable[str] = ()) -> bool:
    """Tell whether two shapes are equal, apart from the aspects in `ignore`.

    Args:
        a: a Shape or its text.
        b: another.
        ignore: one or more of "layout", "element_type", "float_precision" (real floats all match),
            "dynamic_axes" (`<=3` matches `3`, and `?` anything), "dimensions" (but not the rank)
            and "leaves" (only the nesting of tuples is left).

    Without `ignore`, it is `a == b`.

    >>> xl.algebra.equal("f32[2]", "bf16[2]", ignore="float_precision")
    True
    """
    ignored = _aspects(ignore)

    def same(x: Shape, y: Shape) -> bool:
        if "leaves" in ignored:
            return True
        if not (x.is_array and y.is_array):
            return x == y
        both_float = x.element_type.is_floating and y.element_type.is_floating
        same_type = x.element_type is y.element_type or "element_type" in ignored
        return (
            (same_type or (both_float and "float_precision" in ignored))
            and x.rank == y.rank
            and ("dimensions" in ignored or all(map(same_size, x.dimensions, y.dimensions)))
            and ("dynamic_axes" in ignored or x.dynamic_axes == y.dynamic_axes)
            and ("layout" in ignored or x.layout == y.layout)
        )

    def same_size(x: int, y: int) -> bool:
        return x == y or ("dynamic_axes" in ignored and Shape.UNBOUNDED in (x, y))

    return _all_leaves(as_shape(a), as_shape(b), same)


def compatible(a: ShapeLike, b: ShapeLike, *, ignore: str | Iterable[str] = ()) -> bool:
    """Tell whether two shapes are `equal` when "layout" and "dynamic_axes" are ignored too.

    >>> xl.algebra.compatible("f32[2,3]{1,0}", "f32[2,3]{0,1}")
    True
    """
    return equal(a, b, ignore={*_aspects(ignore), "layout", "dynamic_axes"})


def fits_within(shape: ShapeLike, bounds: ShapeLike) -> bool:
    """Tell whether nesting and ranks agree and no dimension exceeds its bound, in any types.

    >>> xl.algebra.fits_within("f32[2,3]", "f32[<=4,3]")
    True
    """

    def fits(x: Shape, y: Shape) -> bool:
        if not (x.is_array and y.is_array):
            return x == y
        return x.rank == y.rank and all(
            bound == Shape.UNBOUNDED or 0 <= size <= bound
            for size, bound in zip(x.dimensions, y.dimensions, strict=True)
        )

    return _all_leaves(as_shape(shape), as_shape(bounds), fits)


def _all_leaves(a: Shape, b: Shape, agree: Callable[[Shape, Shape], bool]) -> bool:
    if a.is_tuple != b.is_tuple or len(a.elements) != len(b.elements):
        return False
    if not a.is_tuple:
        return agree(a, b)
    return all(_all_leaves(x, y, agree) for x, y in zip(a.elements, b.elements, strict=True))


def _aspects(ignore: str | Iterable[str]) -> list[str]:
    if not isinstance(ignore, Iterable):
        raise InvalidTypeError(f"ignore takes a name or several; got {brief(ignore)}")
    names = [ignore] if isinstance(ignore, str) else list(ignore)
    for name in names:
        if not isinstance(name, str) or name not in _ASPECTS:
            raise InvalidValueError(f"ignore takes {', '.join(_ASPECTS)}; got {brief(name)}")
    return names
