"""Which of the copies, transposes and reshapes inside a fusion cost anything.

Only a fusion's results are written to memory. A transpose that feeds a reduction just changes the
order in which its operand is read, and two that feed one sum still make only one result.
"""

from collections.abc import Container, Sequence

from xlarray.hlo.analysis.aliases import before_bitcasts, fused_results
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.ir import Computation, Instruction, Path
from xlarray.hlo.opcodes import LayoutFamily, opcode_row

_READ_NOTHING = "broadcast", "constant", "iota"


def written_bytes(fused: Computation, moving: Container[Instruction]) -> dict[Instruction, int]:
    """For each result, the nearest of `moving` whose elements it holds, and their bytes."""
    found: dict[Instruction, int] = {}
    seen: set[Instruction] = set()
    for _, result in fused_results(fused):
        queue = [result] if result.shape.is_array else []
        for op in queue:
            if op in moving and before_bitcasts(op.operands[0]).opcode not in _READ_NOTHING:
                size = stored_bytes(op.shape) * result.shape.element_type.bits
                size = min(size // op.shape.element_type.bits, stored_bytes(result.shape))
                found.setdefault(op, size)
                break
            fresh = [each for each in _written_whole(op) if each not in seen]
            seen.update(fresh)
            queue += fresh
    return found


def _written_whole(op: Instruction) -> Sequence[Instruction]:
    """The operands of which every element gives one of the result."""
    row = opcode_row(op.opcode)
    if (
        row.is_elementwise
        or row.family is LayoutFamily.MOVING
        or op.opcode in ("concatenate", "reverse")
    ):
        return op.operands
    if op.opcode == "dynamic-update-slice":
        return op.operands[1:2]
    return op.operands[:1] if op.opcode == "pad" else ()


def extra_copies(fused: Computation) -> dict[Instruction, Path]:
    """The results that copy what is in memory already, or is also another result."""
    results = [(path, before_bitcasts(op)) for path, op in fused_results(fused)]
    written, found = {op for _, op in results}, {}
    for path, op in results:
        if op.opcode == "copy":
            source = before_bitcasts(op.operands[0])
            is_repeated = source in written and source.opcode not in _READ_NOTHING
            if is_repeated or source.opcode in ("constant", "parameter"):
                found[op] = path
            written.add(source)
    return found
