"""Operations that run between a start and a done.

A start's value is the operation's state, and XLA has three ways to write one:

    async-start(x), calls=wrapped     ((operands), result, context)
    negate-start(x)                   the same, with the wrapped instruction written in place
    all-gather-start(x)               an opcode of its own, with a state of its own
"""

import functools
from dataclasses import replace

from xlarray.hlo.ir import Instruction, Path
from xlarray.shape.shape import Shape

# The paths of the operands and of the result in the state. An all-reduce keeps only its result.
_STATES: dict[str, tuple[Path | None, Path]] = {"all-reduce": (None, ()), "copy": ((1,), (0,))}
_USUAL_STATE = (0,), (1,)
_TRANSFERS = "send", "recv"


@functools.lru_cache(maxsize=1024)
def stage_of(opcode: str) -> str:
    """Return "start", "update" or "done", or "" for a synchronous opcode or a send or recv."""
    stem, _, stage = opcode.rpartition("-")
    return stage if stage in ("start", "update", "done") and stem not in _TRANSFERS else ""


def operands_path(op: Instruction) -> Path | None:
    """Return the path of the operands in the state. They are a tuple unless there is just one."""
    return _STATES.get(op.opcode.rpartition("-")[0], _USUAL_STATE)[0]


def result_path(op: Instruction) -> Path:
    return _STATES.get(op.opcode.rpartition("-")[0], _USUAL_STATE)[1]


def result_shape(op: Instruction, state: Shape) -> Shape:
    for index in result_path(op):
        if index >= len(state.elements):
            raise op._error(f"the state must be a tuple that holds the result; got {state}")
        state = state.elements[index]
    return state


def synchronous(op: Instruction) -> Instruction:
    """Return the synchronous form of a start. Any other instruction is returned unchanged."""
    if stage_of(op.opcode) != "start":
        return op
    shape = result_shape(op, op.shape)
    if op.opcode == "async-start":
        callees = {"to_apply": (op.callee("calls"),)}
        return replace(op, opcode="call", shape=shape, callees=callees)
    return replace(op, opcode=op.opcode.removesuffix("-start"), shape=shape)
