"""Sort by a comparator of the module, which is only ever called on whole arrays.

Nearly every comparator orders by the values of the operands that it reads, up or down. So NumPy
sorts in those ways first, and the comparator judges the outcome: if it puts every element before
its successor, that is the one stable order. Otherwise a sorting network asks it directly, in
about log(n)**2 / 2 rounds.
"""

from collections.abc import Iterator

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, converted, copied, type_of, widened
from xlarray.hlo.evaluator.machine.bodies import Arrays, Body
from xlarray.hlo.evaluator.operations.elementwise import sort_key
from xlarray.shape.element_types import PrimitiveType


def sort(operands: Arrays, axis: int, comparator: Body) -> Arrays:
    """Sort the operands along an axis. The sort is always stable."""
    rows = [np.moveaxis(x, axis, -1) for x in operands]
    order = _order(rows, comparator)
    return [np.moveaxis(np.take_along_axis(x, order, -1), -1, axis) for x in rows]


def top_k(x: Array, k: int, is_largest: bool) -> tuple[Array, Array]:
    """Return the top k values in the total order, and their indices. Ties keep their order."""
    key = sort_key(x, type_of(x))
    order = np.argsort(~key if is_largest else key, kind="stable")[..., :k]
    return np.take_along_axis(x, order, -1), copied(order, PrimitiveType.S32)


def top_k_by(x: Array, k: int, comparator: Body) -> tuple[Array, Array]:
    """Return the top k by a comparator, which takes two values and perhaps their positions."""
    positions = np.broadcast_to(converted(np.arange(x.shape[-1]), PrimitiveType.S32), x.shape)
    order = _order([x, positions][: len(comparator.used) // 2], comparator)[..., :k]
    return np.take_along_axis(x, order, -1), copied(order, PrimitiveType.S32)


def _order(rows: Arrays, comparator: Body) -> Array:
    read = [x for i, x in enumerate(rows) if any(comparator.used[2 * i : 2 * i + 2])]
    for keys in _guesses(read):
        order = np.lexsort(keys[::-1])
        ordered = [*(np.take_along_axis(x, order, -1) for x in rows), order]
        neighbours = [x[..., :-1] for x in ordered], [x[..., 1:] for x in ordered]
        if _precedes(*neighbours, comparator).all():
            return order
    return _merge_exchange(rows, comparator)


def _guesses(rows: Arrays) -> Iterator[list[Array]]:
    """Yield the likely sort orders, each as integer keys with the most significant first."""
    parts = [part for x in rows for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    for key in _numeric_key, lambda x: sort_key(x, type_of(x)):
        if keys := list(map(key, parts)):
            yield keys
            yield [~keys[0], *keys[1:]]
        if len(keys) > 1:
            yield [~each for each in keys]
        if not any(type_of(x).is_floating for x in parts):
            return


def _numeric_key(x: Array) -> Array:
    """Key values as `jnp.sort` does: both zeros are equal, and so are all NaNs, which come last."""
    x = widened(x)
    element_type = type_of(x)
    if not element_type.is_floating:
        return x
    canonical = np.where(np.isnan(x), np.nan, x + 0)  # Adding 0 turns -0 into 0.
    return sort_key(canonical, element_type)


def _precedes(first: Arrays, second: Arrays, comparator: Body) -> Array:
    """Compare elements. The last array of each side is the original position, which breaks ties."""
    pairs = list(zip(first[:-1], second[:-1], strict=True))
    (is_before,) = comparator.run([x for pair in pairs for x in pair])
    (is_after,) = comparator.run([x for pair in pairs for x in reversed(pair)])
    return np.where(is_before == is_after, first[-1] < second[-1], is_before)


def _merge_exchange(rows: Arrays, comparator: Body) -> Array:
    """Sort by Batcher's network, which gives a permutation even if the comparator is no order."""
    count = rows[0].shape[-1]
    positions = np.arange(count)
    columns = [copied(x) for x in (*rows, np.broadcast_to(positions, rows[0].shape))]
    for distance, bit, wanted in _rounds(count):
        low = np.flatnonzero((positions[: count - distance] & bit) == wanted)
        high = low + distance
        first, second = ([x[..., side] for x in columns] for side in (low, high))
        stays = _precedes(first, second, comparator)
        for x, ours, theirs in zip(columns, first, second, strict=True):
            x[..., low], x[..., high] = np.where(stays, ours, theirs), np.where(stays, theirs, ours)
    return columns[-1]


def _rounds(count: int) -> Iterator[tuple[int, int, int]]:
    """Yield (distance, bit, wanted): each i with `i & bit == wanted` meets `i + distance`."""
    bits = [1 << power for power in reversed(range(max(count - 1, 0).bit_length()))]
    for bit in bits:
        yield bit, bit, 0
        yield from ((higher - bit, bit, bit) for higher in bits if higher > bit)
