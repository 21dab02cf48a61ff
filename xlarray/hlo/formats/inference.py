"""Infer the shape of an instruction that is written without one, such as `y = add(x, x)`.

This runs the opcode's shape rule, and records the shape that the rule compares the result with.
"""

import copy
from collections.abc import Iterable

from xlarray.hlo.ir import Instruction
from xlarray.hlo.opcodes import LayoutFamily, opcode_row
from xlarray.hlo.shape_rules import basic
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.algebra.axes import permute_axes
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

MOST_INFERRED_MEMBERS = 50_000
# These take their type or their sizes from the result, so they would agree with any guess.
_READ_THE_RESULT = (
    basic.bitcast_convert,
    basic.convert,
    basic.map_,
    basic.reshape,
)


def inferred_shape(op: Instruction) -> Shape:
    """Return the shape of `op`, whose own `shape` is an empty tuple as a placeholder."""
    row, inference = opcode_row(op.opcode), _Inference(op)
    is_plain = len(op.operands) in row.operands and not any(each.buffers for each in op.operands)
    if is_plain and row.shape_rule not in _READ_THE_RESULT:
        row.shape_rule(inference)
    if inference.result is inference.guess:
        raise op._error("its shape cannot be inferred, so it must be written")
    return inference.result


class _Inference(Check):
    def __init__(self, op: Instruction) -> None:
        super().__init__(op, is_lenient=True)
        # A rule may ask for the result's rank or type, and the first operand has them.
        has_array = self.operands and self.operands[0].is_array
        self.guess = self.result = copy.copy(self.operands[0] if has_array else op.shape)

    def same(self, what: str, found: Shape, wanted: Shape) -> None:
        if found is self.guess:
            self.result = wanted
        elif wanted is self.guess:
            self.result = found

    def array(
        self, what: str, found: Shape, element_type: PrimitiveType, sizes: Iterable[int]
    ) -> None:
        if found is not self.guess:
            return
        op, first, sizes = self.op, self.operands[0], tuple(sizes)
        rule = opcode_row(op.opcode)
        # A product of two types could have either.
        is_mixed = (
            op.opcode in ("convolution", "dot")
            and self.operands[1].element_type is not element_type
        )
        if op.opcode == "transpose":
            self.result = permute_axes(first, op.integers("dimensions", ()))
        elif rule.family is LayoutFamily.SAME and sizes == first.dimensions:
            self.result = first.replace(element_type=element_type)
        elif all(operand.is_static for operand in self.operands) and not is_mixed:
            self.result = Shape(element_type, sizes)
