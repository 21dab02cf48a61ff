"""Count the flops of products. As in XLA's cost analysis, a multiply and an add are two."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xlarray.hlo import attributes
from xlarray.hlo.analysis.calls import CallGraph
from xlarray.hlo.asynchronous import synchronous
from xlarray.hlo.attributes.readers import WindowAxis
from xlarray.hlo.ir import Computation, Instruction
from xlarray.shape.shape import Shape

_LONGEST_WINDOW = 1 << 20
_NUMBER = re.compile(r"[0-9]{1,18}")


class Product(NamedTuple):
    instruction: Instruction
    computation: Computation
    flops: int | None
    """The total over all its runs, or None if it is unknown, as for a library's kernel."""


def find_products(calls: CallGraph) -> Iterator[Product]:
    for computation, runs in calls.runs.items():
        for written in computation.instructions:
            op = synchronous(written)
            name = op.string("custom_call_target", "") if op.opcode == "custom-call" else op.opcode
            if count := _COUNTS.get(name):
                try:
                    yield Product(written, computation, count(op) * runs.most)
                except (IndexError, ValueError):  # no rule has checked the shapes of these
                    yield Product(written, computation, None)
            elif op.opcode == "custom-call" and _LIBRARY.match(name):
                yield Product(written, computation, None)


def _sizes(array: Shape) -> list[int]:
    """Return the dimensions, with `?` counted as 1."""
    return [1 if size == Shape.UNBOUNDED else size for size in array.dimensions]


def _matrix_product(op: Instruction, other_axes: Sequence[int]) -> int:
    """Count two flops for each left element and each position on the right's free axes."""
    left, right = (_sizes(operand.shape) for operand in op.operands[:2])
    free = (size for axis, size in enumerate(right) if axis not in other_axes)
    return 2 * math.prod(left) * math.prod(free)


def _dot(op: Instruction) -> int:
    keys = "rhs_batch_dims", "rhs_contracting_dims", "rhs_group_dims"
    return _matrix_product(op, [axis for key in keys for axis in op.integers(key, ())])


def _gemm(op: Instruction) -> int:
    config = op.attributes.get("backend_config", "")
    lists = re.findall(r"rhs_(?:batch|contracting)_dimensions\W{1,6}?\[([^\]]*)\]", config)
    if not lists:
        raise op._error("its backend_config has no dimension numbers")
    return _matrix_product(op, [int(axis) for axes in lists for axis in _NUMBER.findall(axes)])


def _convolution(order: tuple[int, int, int]) -> Callable[[Instruction], int]:
    """Make a counter. `order` gives the input, kernel and output among (lhs, rhs, result)."""

    def count(op: Instruction) -> int:
        result = op.shape.elements[0] if op.shape.is_tuple else op.shape
        shapes = [_sizes(each) for each in (op.operands[0].shape, op.operands[1].shape, result)]
        axes = op._get(attributes.DIM_LABELS)
        image, kernel, output = (
            [shapes[at][axis] for axis in labels] for at, labels in zip(order, axes, strict=True)
        )
        spatial = zip(op.window, image[2:], output[2:], strict=True)
        return (
            2 * output[0] * output[1] * kernel[0] * math.prod(_taps(op, *each) for each in spatial)
        )

    return count


def _taps(op: Instruction, window: WindowAxis, size: int, positions: int) -> int:
    """Count, on one axis, how often a window's element is on the input, not padding or a hole."""
    # They meet at position * stride + tap * dilation - low. Loop over the shorter of the two.
    (few, few_step), (many, step) = sorted(
        [(positions, window.stride), (window.size, window.window_dilation)]
    )
    if few > _LONGEST_WINDOW:
        raise op._error(f"a window may have at most {_LONGEST_WINDOW:,} elements on an axis")
    # For each start, count the i < many for which start + i * step is within the input and is a
    # multiple of the base dilation. Those i are congruent to `on_input`, modulo `period`.
    base, common = window.base_dilation, math.gcd(step, window.base_dilation)
    period, total = base // common, 0
    for start in range(-window.low, few * few_step - window.low, few_step):
        if start % common == 0:
            lowest = max(-(start // step), 0)
            highest = min(((size - 1) * base - start) // step, many - 1)
            on_input = -start // common * pow(step // common, -1, period) % period
            total += max((highest - on_input) // period - (lowest - 1 - on_input) // period, 0)
    return total


_LIBRARY = re.compile(
    r"__(cublas|cudnn|onednn|gpu\$)|.*(triton|mosaic|tpu_custom_call|attention|attn)"
)
_COUNTS: dict[str, Callable[[Instruction], int]] = {
    **dict.fromkeys(("dot", "ragged-dot", "scaled-dot"), _dot),
    **dict.fromkeys(("__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8"), _gemm),
    "convolution": _convolution((0, 1, 2)),
    "__cudnn$convForward": _convolution((0, 1, 2)),
    "__cudnn$convBiasActivationForward": _convolution((0, 1, 2)),
    "__cudnn$convBackwardInput": _convolution((2, 1, 0)),
    "__cudnn$convBackwardFilter": _convolution((0, 2, 1)),
}
