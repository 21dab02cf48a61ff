"""Apply a NumPy function to arrays that broadcast against each other.

What a broadcast repeats is computed once. A large array goes block by block, so the
widened operands and the function's temporaries stay in cache, and every thread takes part.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xlarray.engine import budgets, threads
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import prepared_copy
from xlarray.engine.grids import block_grid
from xlarray.engine.views import row_major_order
from xlarray.graph.nodes import Source
from xlarray.hlo.evaluator.machine.arrays import (
    Array,
    assign,
    common_dimensions,
    converted,
    empty,
    inverse,
    repeated,
    unrepeated,
    view_of,
)
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

MOST_AT_ONCE = 1 << 19
_IN_PLACE_BYTES = 16 << 20
_MOST_THREADS = 32


def computed(
    function: Callable[..., Any],
    operands: Sequence[Array],
    working: Sequence[PrimitiveType],
    element_type: PrimitiveType,
) -> Array:
    """Apply `function` to the operands in their working types, and round to `element_type`."""
    parts = list(map(unrepeated, operands))
    dimensions = common_dimensions(parts)
    if math.prod(dimensions) <= MOST_AT_ONCE:
        value = converted(np.asarray(function(*map(converted, parts, working))), element_type)
    else:
        # The result lies in memory as the largest operand does, which then needs no reordering.
        leader = repeated(max(parts, key=np.size), dimensions)
        order = sorted(range(leader.ndim), key=lambda axis: -abs(leader.strides[axis]))
        parts = [repeated(x, dimensions).transpose(order) for x in parts]
        value = _in_blocks(function, parts, working, element_type).transpose(inverse(order))
    return repeated(value, common_dimensions(operands))


def _in_blocks(
    function: Callable[..., Any],
    operands: Sequence[Array],
    working: Sequence[PrimitiveType],
    element_type: PrimitiveType,
) -> Array:
    result = empty(element_type, operands[0].shape)
    fills_result = isinstance(function, np.ufunc) and set(working) == {element_type}
    # NumPy repeats a small operand itself, so only the others are read in blocks.
    read = [at for at, x in enumerate(operands) if unrepeated(x).size > MOST_AT_ONCE] or [0]
    small = {at: converted(x, working[at]) for at, x in enumerate(operands) if at not in read}

    sources = {at: (view_of(operands[at]), Buffer.borrow(operands[at])) for at in read}

    def is_in_place(at: int, box: Box) -> bool:
        view = sources[at][0].sliced(box)
        return view.format == format_of(working[at]) and view.is_block()

    def visit(box: Box) -> None:
        blocks = {at: x[box.slices] for at, x in small.items()}
        for at, (view, memory) in sources.items():
            blocks[at] = operands[at][box.slices]
            if not is_in_place(at, box):
                block = Source.dense(working[at], box.dimensions)
                prepared_copy(view.sliced(box), block.view).run(memory, block.buffer)
                blocks[at] = block.numbers
        arguments = [blocks[at] for at in range(len(operands))]
        with np.errstate(all="ignore"):  # each thread has its own setting
            if fills_result:
                function(*arguments, out=result[box.slices])
            else:
                assign(result[box.slices], function(*arguments))

    order, whole = row_major_order(result.ndim), Box.whole(result.shape)
    copied = [view for at, (view, _) in sources.items() if not is_in_place(at, whole)]
    size = max(format_of(working[at]).size for at in read)
    moved = result.size * size * (len(sources) + len(copied))
    count = threads.available(min(threads.worthwhile(moved), _MOST_THREADS))
    budget = budgets.ELEMENTWISE_BYTES
    if not copied:  # nothing needs to stay in cache, and each block costs some Python
        budget = max(budget, min(result.size * size // (4 * count), _IN_PLACE_BYTES))
    grid = block_grid(copied[-1] if copied else sources[read[-1]][0], order, budget // size)
    threads.for_each(map(grid.box, range(len(grid))), visit, min(count, len(grid)))
    return result
