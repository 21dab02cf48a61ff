"""`scan` loops along one axis, with a body that takes slices and carries and gives new ones."""

from collections.abc import Callable

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, assign, empty, part_of
from xlarray.hlo.evaluator.machine.program import SlotProgram
from xlarray.hlo.evaluator.machine.values import Value, leaves
from xlarray.hlo.ir import Instruction
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.shape import Shape


def scan(op: Instruction, body: SlotProgram) -> Callable[..., Value]:
    axis, stacked = _checked(op)
    count = len(op.operands) - op.integer("num_carries")
    steps = range(op.operands[0].shape.dimensions[axis])

    def run(*operands: Array) -> Value:
        outputs = [empty(each.element_type, each.dimensions) for each in stacked]
        carries = list(operands[count:])
        for step in reversed(steps) if op.flag("is_reverse") else steps:
            slices = [part_of(np.moveaxis(x, axis, 0), [step]) for x in operands[:count]]
            results = list(leaves(body.run([*slices, *carries])))
            for output, result in zip(outputs, results, strict=False):
                assign(part_of(np.moveaxis(output, axis, 0), [step]), result)
            carries = results[len(outputs) :]
        returned = (*outputs, *carries)
        return returned if op.shape.is_tuple else returned[0]

    return run


def _checked(op: Instruction) -> tuple[int, list[Shape]]:
    """Check a scan's shapes, and return its axis and the shapes of its stacked results."""
    check, carried = Check(op), op.integer("num_carries")
    operands, results = check.arrays(), list(check.results(len(op.shape.elements) or 1))
    check.that(0 <= carried < len(operands), "it needs an input besides its carries")
    check.that(carried <= len(results), "it must return its carries")
    inputs, stacked = operands[: len(operands) - carried], results[: len(results) - carried]
    (axis,) = check.axes("dimensions", min(each.rank for each in inputs + stacked), 1)
    lengths = {each.dimensions[axis] for each in inputs + stacked}
    check.that(len(lengths) == 1, f"its inputs and outputs must have one size on axis {axis}")

    def sliced(array: Shape) -> Shape:
        return Shape(array.element_type, array.dimensions[:axis] + array.dimensions[axis + 1 :])

    carries, callee = operands[len(inputs) :], op.callee("to_apply")
    for carry, result in zip(carries, results[len(stacked) :], strict=True):
        check.same("a carry", result, carry)
    returned = [*map(sliced, stacked), *carries]
    is_tuple = callee.root.shape.is_tuple or len(returned) > 1
    root = Shape.from_elements(returned) if is_tuple else returned[0]
    check.calls(callee, [*map(sliced, inputs), *carries], root)
    return axis, stacked
