"""Shape rules for operations that combine many elements: products, reductions and indexing."""

from collections.abc import Iterable, Sequence

from xlarray.hlo import attributes
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


def _sizes(array: Shape, axes: Iterable[int]) -> list[int]:
    return [array.dimensions[axis] for axis in axes]


def _others(array: Shape, axes: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(array.dimensions) if axis not in axes]


def dot(check: Check) -> None:
    batch, contracted, kept = [], [], []
    for side, operand in zip(("lhs", "rhs"), check.arrays(), strict=True):
        batch_axes = check.axes(f"{side}_batch_dims", operand.rank)
        axes = check.axes(f"{side}_contracting_dims", operand.rank)
        check.distinct(f"the {side} batch and contracting dims", batch_axes + axes, operand.rank)
        batch.append(_sizes(operand, batch_axes))
        contracted.append(_sizes(operand, axes))
        kept += _others(operand, batch_axes + axes)
    for kind, (left, right) in ("batch", batch), ("contracting", contracted):
        agree = left == right if check.has_sizes else len(left) == len(right)
        check.that(agree, f"the {kind} dimensions must agree; got {left} and {right}")
    check.gives(check.array_result().element_type, batch[0] + kept)


def _windowed(check: Check, sizes: Sequence[int]) -> list[int]:
    """Count the positions of the window along each axis."""
    window = check.op.window
    check.count("window", window, len(sizes))
    counts = []
    for size, axis in zip(sizes, window, strict=True):
        dilated = (size - 1) * axis.base_dilation + 1 if size else 0
        padded = axis.low + dilated + axis.high
        span = (axis.size - 1) * axis.window_dilation + 1
        count = max((padded - span) // axis.stride + 1, 0)
        counts.append(size if size == Shape.UNBOUNDED else count)
    return counts


def convolution(check: Check) -> None:
    (image, kernel), result = check.arrays(), check.array_result()
    axes = check.op._get(attributes.DIM_LABELS)
    for array, labels in zip((image, kernel, result), axes, strict=True):
        check.that(sorted(labels) == list(range(array.rank)), f"dim_labels do not fit {array}")
    batch, features, *spatial = _sizes(image, axes.input)
    inputs, outputs, *taps = _sizes(kernel, axes.kernel)
    groups, batch_groups = (check.op.integer(f"{k}_group_count", 1) for k in ("feature", "batch"))
    check.that(min(groups, batch_groups) > 0, "group counts must be positive")
    counts = _windowed(check, spatial)
    if not check.has_sizes:
        return
    window = [axis.size for axis in check.op.window]
    check.that(window == taps, f"the window must have the kernel's size, {taps}; got {window}")
    check.that(
        inputs * groups == features,
        f"{groups} groups of {inputs} input features must make the operand's {features}",
    )
    check.that(
        outputs % groups == outputs % batch_groups == batch % batch_groups == 0,
        f"the groups must divide {outputs} output features and a batch of {batch}",
    )
    by_axis = dict(zip(axes.output, (batch // batch_groups, outputs, *counts), strict=True))
    check.gives(result.element_type, (by_axis[axis] for axis in range(result.rank)))


def _reduction(check: Check, sizes: Sequence[int]) -> None:
    """Check a reduction, whose operands are some arrays and then as many initial values."""
    count, odd = divmod(len(check.operands), 2)
    check.that(not odd, "each array needs an initial value")
    types = [initial.element_type for initial in check.operands[count:]]
    for number, (element_type, result) in enumerate(zip(types, check.results(count), strict=True)):
        check.operand(number, element_type, check.operands[0].dimensions)
        check.operand(count + number, element_type, ())
        check.array("the result", result, element_type, sizes)
    check.applies("to_apply", types * 2, types)


def reduce(check: Check) -> None:
    first = check.arrays()[0]
    _reduction(check, _others(first, check.axes("dimensions", first.rank)))


def reduce_window(check: Check) -> None:
    _reduction(check, _windowed(check, check.arrays()[0].dimensions))


def select_and_scatter(check: Check) -> None:
    operand, _, _ = check.arrays()
    element_type = operand.element_type
    check.operand(1, element_type, _windowed(check, operand.dimensions))
    check.operand(2, element_type, ())
    check.applies("select", [element_type, element_type], [PrimitiveType.PRED])
    check.applies("scatter", [element_type, element_type], [element_type])
    check.gives(element_type, operand.dimensions)


def sort(check: Check) -> None:
    operands = check.arrays()
    check.axes("dimensions", operands[0].rank, 1)
    for number, result in enumerate(check.results(len(operands))):
        check.operand(number, operands[number].element_type, operands[0].dimensions)
        check.same("the result", result, operands[number])
    if check.op.called:  # older sorts had no comparator
        types = [operand.element_type for operand in operands for _ in range(2)]
        check.applies("to_apply", types, [PrimitiveType.PRED])


def top_k(check: Check) -> None:
    (operand,), count = check.arrays(), check.op.integer("k")
    fits = operand.rank and (0 <= count <= operand.dimensions[-1] or not check.has_sizes)
    check.that(fits, f"the last axis of {operand} has no top {count}")
    values, indices = check.results(2)
    sizes = (*operand.dimensions[:-1], count)
    check.array("the values", values, operand.element_type, sizes)
    check.array("the indices", indices, PrimitiveType.S32, sizes)


def _indexing(
    check: Check, indices: Shape, keys: tuple[str, str, str, str]
) -> tuple[list[int], tuple[int, ...]]:
    """Check the indices of a gather or a scatter.

    Return the batch's sizes, and the operand's axes that a window lacks.
    """
    map_key, dropped_key, batching_key, index_batching_key = keys
    operand, vector_axis = check.operands[0], check.op.integer("index_vector_dim")
    check.that(indices.element_type.is_integer, f"the indices must be integers; got {indices}")
    check.distinct("index_vector_dim", [vector_axis], indices.rank + 1)
    length = indices.dimensions[vector_axis] if vector_axis < indices.rank else 1
    mapped = check.axes(map_key, operand.rank, None if length == Shape.UNBOUNDED else length)
    batching = check.axes(batching_key, operand.rank)
    index_batching = check.axes(index_batching_key, indices.rank, len(batching))
    dropped = check.axes(dropped_key, operand.rank) + batching
    check.distinct(f"{dropped_key} and {batching_key}", dropped, operand.rank)
    check.distinct(f"{map_key} and {batching_key}", mapped + batching, operand.rank)
    check.that(
        vector_axis not in index_batching
        and (_sizes(operand, batching) == _sizes(indices, index_batching) or not check.has_sizes),
        f"{batching_key} and {index_batching_key} must pair axes of equal sizes",
    )
    return _others(indices, [vector_axis]), dropped


def _interleaved(check: Check, key: str, window: Sequence[int], batch: Sequence[int]) -> list[int]:
    """Put the window's sizes at the axes that the attribute lists, and the batch's at the rest."""
    axes = check.axes(key, len(window) + len(batch), len(window))
    check.that(list(axes) == sorted(axes), f"{key} must be in rising order")
    sizes = list(batch)
    for axis, size in zip(axes, window, strict=True):
        sizes.insert(axis, size)
    return sizes


def _fits(check: Check, window: Sequence[int], bounds: Sequence[int]) -> None:
    fits = all(0 <= size <= bound for size, bound in zip(window, bounds, strict=True))
    check.that(fits or not check.has_sizes, f"a window of {window} does not fit in {bounds}")


def gather(check: Check) -> None:
    operand, indices = check.arrays()
    keys = "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims"
    batch, dropped = _indexing(check, indices, ("start_index_map", *keys))
    sizes = check.op.integers("slice_sizes")
    check.count("slice_sizes", sizes, operand.rank)
    _fits(check, list(sizes), list(operand.dimensions))
    check.that(all(sizes[axis] <= 1 for axis in dropped), "a collapsed slice must have size 1")
    window = [size for axis, size in enumerate(sizes) if axis not in dropped]
    check.gives(operand.element_type, _interleaved(check, "offset_dims", window, batch))


def scatter(check: Check) -> None:
    operands = check.arrays()
    count, odd = divmod(len(operands), 2)
    check.that(odd, "the operands must be some arrays, their indices and as many updates")
    keys = "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims"
    batch, dropped = _indexing(check, operands[count], ("scatter_dims_to_operand_dims", *keys))
    bounds = _others(operands[0], dropped)
    window = _sizes(operands[-1], check.axes("update_window_dims", operands[-1].rank, len(bounds)))
    _fits(check, window, bounds)
    sizes = _interleaved(check, "update_window_dims", window, batch)
    types = [operand.element_type for operand in operands[:count]]
    for number, (element_type, result) in enumerate(zip(types, check.results(count), strict=True)):
        check.operand(number, element_type, operands[0].dimensions)
        check.operand(count + 1 + number, element_type, sizes)
        check.same("the result", result, operands[number])
    check.applies("to_apply", types * 2, types)
