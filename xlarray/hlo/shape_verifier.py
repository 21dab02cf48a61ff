"""Checking a module's shapes against the table of opcodes."""

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.hlo.alias_rules import check_donations, check_operand_aliases
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.opcodes import is_known, opcode_row, unknown_opcode
from xlarray.hlo.shape_check import Check
from xlarray.shape.arguments import brief
from xlarray.shape.comparisons import compatible


def check_shapes(module: Module, *, lenient: bool = False) -> None:
    """`lenient` admits unknown opcodes, and the mixed float precisions that some back ends use."""
    if not isinstance(module, Module):
        raise InvalidTypeError(
            f"expected a Module, from hlo.parse or hlo.load; got {brief(module)}"
        )
    for op in module.instructions():
        if not (lenient or is_known(op.opcode)):
            raise op._error(unknown_opcode(op.opcode))
        _check_instruction(op, lenient)

    entry, layout = module.entry, module.entry_layout
    if len(layout.parameters) != len(entry.parameters):
        raise InvalidValueError(
            f"entry_computation_layout has {len(layout.parameters)} parameters, "
            f"but %{entry.name} has {len(entry.parameters)}"
        )
    promised = (*layout.parameters, layout.result)
    for op, shape in zip((*entry.parameters, entry.root), promised, strict=True):
        if not compatible(op.shape, shape):
            raise op._error(f"entry_computation_layout has {shape} for this {op.shape}")
    check_donations(module)


def _check_instruction(op: Instruction, mixed_precision: bool) -> None:
    row = opcode_row(op.opcode)
    if len(op.operands) not in row.operands:
        counts = row.operands
        wanted = f"at least {counts[0]}" if len(counts) > 2 else " or ".join(map(str, counts))
        raise op._error(f"the number of operands must be {wanted}; got {len(op.operands)}")
    row.shape_rule(Check(op, mixed_precision))
    if op.aliases and op.opcode in ("custom-call", "fusion"):
        check_operand_aliases(op)
