"""Measure how closely a result agrees with XLA's.

Compiled code fuses, reorders sums and approximates functions, so wide floats seldom agree bit for
bit. A sum that cancels keeps the error of its terms, which is why the absolute tolerance follows
the size of an array's typical element.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xlarray.errors import InvalidValueError
from xlarray.graph.bands import run_jobs
from xlarray.graph.nodes import Node
from xlarray.graph.sinks.differences import Comparison, Mismatch, Tolerance
from xlarray.hlo.evaluator.machine.arrays import Array, converted, type_of, widened
from xlarray.hlo.evaluator.machine.values import load
from xlarray.hlo.ir import Instruction, Module, Path
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.literal import Literal, unwrap
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.algebra.trees import subshapes
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_TOLERANCES = {
    PrimitiveType.F64: 1e-10,
    PrimitiveType.F32: 1e-4,
    PrimitiveType.F16: 4e-3,
    PrimitiveType.BF16: 2e-2,
}


class Agreement(NamedTuple):
    """An agreement compares one array of the result with XLA's."""

    path: Path
    shape: Shape
    instruction: Instruction
    """The instruction that computes the array."""
    beyond: int
    """How many values differ by more than the tolerance."""
    largest_error: float
    """The largest beyond the tolerance, or else of all. It is infinite if only one side is NaN."""
    position: tuple[int, ...]
    values: tuple[object, object] | None
    """Our value and XLA's at that position, or None if the arrays are equal."""


def check_comparable(module: Module, expected: Literal) -> None:
    """Check that the result's arrays match XLA's. Tuples are ignored, since XLA flattens them."""
    ours, theirs = [shape for _, shape in _arrays(module)], expected.to_static().leaves()
    if len(ours) != len(theirs) or not all(map(compatible, ours, (x.shape for x in theirs))):
        raise InvalidValueError(
            f"the module gives {module.entry.root.shape.without_layout()}, "
            f"but this run gave {expected.shape.without_layout()}"
        )


def agreements(
    module: Module, result: Literal, expected: Literal, atol: float | None, rtol: float | None
) -> Iterator[Agreement]:
    """Values agree if `abs(ours - theirs) <= atol + rtol * abs(theirs)`, or if both are NaN."""
    rows = zip(_arrays(module), result.leaves(), expected.to_static().leaves(), strict=True)
    for (path, shape), our_leaf, their_leaf in rows:
        nodes = node_of(our_leaf), node_of(their_leaf)
        where = path, shape, _origin(module.entry.root, path)
        ours, theirs = load(unwrap(our_leaf)), load(unwrap(their_leaf))
        beyond = _mismatch(nodes, _tolerance(theirs, atol, rtol))
        worst = beyond if beyond.changed else _mismatch(nodes, Tolerance(0, 0))
        if (index := worst.position) is None:
            yield Agreement(*where, 0, 0, (), None)
        else:
            values = ours[index], theirs[index]
            yield Agreement(*where, beyond.changed, worst.largest_error, index, values)


def _arrays(module: Module) -> list[tuple[Path, Shape]]:
    found = subshapes(module.entry.root.shape.without_layout(), leaves_only=True)
    return [(path, shape) for path, shape in found if shape.is_array]


def _origin(op: Instruction, path: Path) -> Instruction:
    for at in path:
        if op.opcode != "tuple":
            break
        op = op.operands[at]
    # The copies that XLA adds at the end come from no line of the program.
    while not op.metadata and len(op.operands) == 1 and op.operands[0].shape.is_array:
        is_wrapped = op.opcode == "fusion" and len(op.callee("calls").instructions) == 2
        inner = op.callee("calls").root if is_wrapped else op
        if inner.opcode not in ("bitcast", "copy"):
            break
        (op,) = op.operands
    return op


def _mismatch(nodes: tuple[Node, Node], tolerance: Tolerance) -> Mismatch:
    comparison = Comparison(nodes, tolerance)
    run_jobs([comparison.job])
    return comparison.found


def _tolerance(theirs: Array, atol: float | None, rtol: float | None) -> Tolerance:
    element_type = type_of(theirs)
    if not (element_type.is_floating or element_type.is_complex):
        return Tolerance(0, 0)
    if atol is not None or rtol is not None:
        return Tolerance(atol or 0, rtol or 0)
    with np.errstate(all="ignore"):
        sizes = converted(np.asarray(np.abs(widened(theirs))), PrimitiveType.F64)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    relative = _TOLERANCES.get(element_type.real_type, 0)
    return Tolerance(relative * float(np.median(sizes)) if sizes.size else 0, relative)
