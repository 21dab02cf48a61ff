"""Check a module's shapes against the table of opcodes."""

from weakref import WeakSet

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.hlo.asynchronous import stage_of, synchronous
from xlarray.hlo.devices import DeviceCounts, device_counts
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.opcodes import OPCODES, is_known, opcode_row, unknown_opcode
from xlarray.hlo.shape_rules.aliases import check_donations, check_operand_aliases
from xlarray.hlo.shape_rules.check import Check
from xlarray.hlo.shape_text import MemberCounts
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.arguments import brief

_FREE_MEMBERS, _MOST_USES = 50_000, 100
_ONLY_SHAPES = {"copy", "parameter", "reshape"} | {
    name for name, row in OPCODES.items() if row.is_elementwise and not row.attributes
}
"""The rules of these opcodes read no attributes and no callees."""
_CHECKED: WeakSet[Module] = WeakSet()
"""These modules have passed. They are immutable, so a report's later passes skip the check."""


def check_shapes(module: Module, *, lenient: bool = False) -> None:
    """Check every shape. `lenient` admits unknown opcodes and back ends' mixed float precisions."""
    if not isinstance(module, Module):
        raise InvalidTypeError(
            f"expected a Module, from hlo.parse or hlo.load; got {brief(module)}"
        )
    if lenient and module in _CHECKED:
        return
    check_tuples(module)
    devices = DeviceCounts() if lenient else device_counts(module)
    passed: set[object] = set()
    for op in module.instructions():
        if op.opcode == "parameter" and not op.operands:
            continue
        # Most instructions are like an earlier one, down to the objects that are their shapes.
        if (key := _likeness(op)) in passed:
            continue
        passed.add(key)
        if not (lenient or is_known(op.opcode)):
            raise op._error(unknown_opcode(op.opcode))
        _check_instruction(Check(op, is_lenient=lenient, devices=devices))
        if stage_of(op.opcode) == "start":
            _check_instruction(Check(synchronous(op), is_lenient=lenient, devices=devices))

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
    _CHECKED.add(module)


def _likeness(op: Instruction) -> object:
    """Return a key that holds everything that an instruction's check depends on."""
    shapes = id(op.shape), *[id(operand.shape) for operand in op.operands]
    if op.opcode in _ONLY_SHAPES:
        return op.opcode, shapes
    if type(op.attributes) is not dict or (op.callees and op.opcode not in ("fusion", "reduce")):
        return op
    texts: dict[str, object] = op.attributes.copy()
    texts.pop("metadata", None)
    for key, callees in op.callees.items():
        texts[key] = tuple([id(e.shape) for one in callees for e in (*one.parameters, one.root)])
    return op.opcode, shapes, *texts.items()


def check_tuples(module: Module) -> None:
    """Refuse a module whose tuples would take too long to walk.

    Passes walk a tuple wherever it is used, though the text names it there with one word.
    """
    counts, total, size = MemberCounts(), 0, 0
    for computation in module.computations:
        shapes = [op.shape for op in computation.instructions if op.shape.elements]
        if shapes:
            shapes += [
                operand.shape
                for op in computation.instructions
                if op.opcode != "get-tuple-element"
                for operand in op.operands
                if operand.shape.elements
            ]
        total += sum(map(counts.of, shapes))
        size += len(computation.instructions)
    if total > _FREE_MEMBERS + _MOST_USES * (size + counts.distinct):
        raise InvalidValueError(
            f"counted wherever they are used, a module's tuples may have {_FREE_MEMBERS:,} "
            f"members, and {_MOST_USES} more for each instruction and each member that is "
            f"written; pass on only the members that are needed"
        )


def trust_shapes(module: Module) -> None:
    """Mark a module as checked, because a pass made it from a checked one."""
    _CHECKED.add(module)


def _check_instruction(check: Check) -> None:
    op, row = check.op, opcode_row(check.op.opcode)
    if len(op.operands) not in row.operands:
        counts = row.operands
        wanted = f"at least {counts[0]}" if len(counts) > 2 else " or ".join(map(str, counts))
        raise op._error(f"the number of operands must be {wanted}; got {len(op.operands)}")
    row.shape_rule(check)
    if op.opcode in ("custom-call", "fusion") and op.aliases:
        check_operand_aliases(op)
