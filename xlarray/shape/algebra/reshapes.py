"""What a reshape does to axes, whatever the layouts."""

from xlarray.errors import InvalidValueError
from xlarray.shape.shape import Shape, ShapeLike, as_array_shape

# Primes larger than any size. Multiplying by one marks a product as having such an axis in it.
_EMPTY, _DYNAMIC = 2**89 - 1, 2**107 - 1


def unmodified_axes(source: ShapeLike, target: ShapeLike) -> dict[int, int]:
    """Map each source axis along which a reshape keeps every position to its new number.

    >>> xl.algebra.unmodified_axes("f32[2,3,4]", "f32[6,4]")
    {2: 1}
    """
    old, new = reshape_operands(source, target)
    waiting: dict[tuple[int, int], list[int]] = {}
    for axis, span in enumerate(_spans(new)):
        waiting.setdefault(span, []).append(axis)
    return {a: waiting[span].pop(0) for a, span in enumerate(_spans(old)) if waiting.get(span)}


def degenerate_axes_changed(
    source: ShapeLike, target: ShapeLike
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the axes that a reshape deletes and inserts if all have size 1, or else None.

    >>> xl.algebra.degenerate_axes_changed("f32[1,6]", "f32[6,1]")
    ((0,), (1,))
    """
    old, new = as_array_shape(source), as_array_shape(target)
    if old.element_count != new.element_count:
        return None
    kept = unmodified_axes(old, new)
    deleted = tuple(axis for axis in range(old.rank) if axis not in kept)
    inserted = tuple(axis for axis in range(new.rank) if axis not in kept.values())
    if {*deleted} <= {*old.degenerate_axes} and {*inserted} <= {*new.degenerate_axes}:
        return deleted, inserted
    return None


def reshape_operands(source: ShapeLike, target: ShapeLike) -> tuple[Shape, Shape]:
    old, new = as_array_shape(source), as_array_shape(target)
    if old.element_count != new.element_count:
        raise InvalidValueError(
            f"a reshape keeps the number of elements, but {old} has {old.element_count} "
            f"and {new} has {new.element_count}"
        )
    return old, new


def _spans(array: Shape) -> list[tuple[int, int]]:
    """List, for each axis, the product of the sizes before it, without and with its own."""
    spans, before = [], 1
    for axis, size in enumerate(array.dimensions):
        after = before * (size or _EMPTY) * (_DYNAMIC if axis in array.dynamic_axes else 1)
        spans.append((before, after))
        before = after
    return spans
