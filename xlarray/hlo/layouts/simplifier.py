"""Remove the work that layouts have made needless.

Instructions are visited in order, so a rule sees operands that are simplified already. A rule
returns an instruction with the same values in the same layout: an earlier one, or a new one under
the old name.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.opcodes import opcode_row
from xlarray.hlo.shape_verifier import check_shapes
from xlarray.shape.algebra.bitcasts import reshape_is_bitcast, transpose_is_bitcast
from xlarray.shape.shape import Shape, layout_of


def simplify(module: Module) -> Module:
    """Remove needless tuples, copies and dead code, and make bitcasts where the layouts allow.

    It trusts the layouts, so it belongs after `assign_layouts`. Fusions only lose dead code.

    >>> module = hlo.parse('''ENTRY main { x = f32[2] parameter(0)
    ... unused = f32[2] abs(x)  ROOT y = f32[2] negate(x) }''')
    >>> [op.name for op in hlo.simplify(module).instructions()]
    ['x', 'y']
    """
    check_shapes(module, lenient=True)
    sealed = {callee for op in module.instructions() for callee in op.callees.get("calls", ())}
    done: dict[Computation, Computation] = {}
    effectful: set[Computation] = set()
    for computation in module.computations:
        rules = {} if computation in sealed else _RULES
        done[computation] = _without_dead_code(_simplified(computation, rules, done), effectful)

    called = {done[module.entry]}
    for computation in reversed(done.values()):
        if computation in called:
            called.update(callee for op in computation.instructions for callee in op.called)
    kept = tuple(computation for computation in done.values() if computation in called)
    return replace(module, computations=kept, entry=done[module.entry])


def _simplified(
    computation: Computation,
    rules: Mapping[str, Callable[[Instruction], Instruction]],
    callees: Mapping[Computation, Computation],
) -> Computation:
    ordered = _in_control_dependencies(computation)
    new: dict[Instruction, Instruction] = {}
    emitted: dict[Instruction, None] = {}
    for old in computation.instructions:
        op = replace(
            old,
            operands=tuple(new[operand] for operand in old.operands),
            callees={key: tuple(callees[c] for c in group) for key, group in old.callees.items()},
        )
        while op not in emitted and op.name not in ordered and op.opcode in rules:
            simpler = rules[op.opcode](op)
            if simpler is op or not _may_stand_for(simpler, op):
                break
            op = simpler
        new[old] = op
        emitted[op] = None
    return replace(computation, instructions=tuple(emitted), root=new[computation.root])


def _may_stand_for(new: Instruction, old: Instruction) -> bool:
    sharding = old.attributes.get("sharding")
    return new.shape == old.shape and sharding in (None, new.attributes.get("sharding"))


def _in_control_dependencies(computation: Computation) -> set[str]:
    """Return the names at either end of a control dependency, which must stay as they are."""
    found: set[str] = set()
    for op in computation.instructions:
        if predecessors := op.control_predecessors:
            found.update((op.name, *predecessors))
    return found


def _without_dead_code(computation: Computation, effectful: set[Computation]) -> Computation:
    """Remove dead code, and add the result to `effectful` if calling it has an effect."""
    effects = {
        op
        for op in computation.instructions
        if opcode_row(op.opcode).has_effect
        or op.flag("custom_call_has_side_effect")
        or not effectful.isdisjoint(op.called)
    }
    ordered = _in_control_dependencies(computation)
    live = {computation.root, *computation.parameters, *effects}
    for op in reversed(computation.instructions):
        if op in live or op.name in ordered:
            live.update((op, *op.operands))
    kept = tuple(op for op in computation.instructions if op in live)
    result = replace(computation, instructions=kept)
    if effects:
        effectful.add(result)
    return result


def _member(op: Instruction) -> Instruction:
    (whole,) = op.operands
    return whole.operands[op.integer("index")] if whole.opcode == "tuple" else op


def _reassembled(op: Instruction) -> Instruction:
    """Replace a tuple of all of another tuple's members, in order, with that tuple."""
    for index, member in enumerate(op.operands):
        if member.opcode != "get-tuple-element" or member.integer("index") != index:
            return op
    wholes = {member.operands[0] for member in op.operands}
    return wholes.pop() if len(wholes) == 1 else op


def _copy(op: Instruction) -> Instruction:
    (operand,) = op.operands
    if operand.shape == op.shape:
        return operand
    if not op.shape.is_array:
        return op
    # A round trip through another memory is there to free this one.
    is_local = layout_of(operand.shape).memory_space == layout_of(op.shape).memory_space
    if operand.opcode == "copy" and is_local:
        (source,) = operand.operands
        if source.shape == op.shape or not _is_bitcast(operand.shape, op.shape, None):
            return replace(op, operands=(source,))
    return _reshape(op)


def _reshape(op: Instruction) -> Instruction:
    axes = op.integers("dimensions", ()) if op.opcode == "transpose" else None
    if not _is_bitcast(op.operands[0].shape, op.shape, axes):
        return op
    own = "dimensions", "inferred_dimension"
    attributes = {key: text for key, text in op.attributes.items() if key not in own}
    return replace(op, opcode="bitcast", attributes=attributes)


def _bitcast(op: Instruction) -> Instruction:
    (operand,) = op.operands
    if operand.shape == op.shape:
        return operand
    return replace(op, operands=operand.operands) if operand.opcode == "bitcast" else op


@functools.lru_cache(maxsize=4096)
def _is_bitcast(source: Shape, target: Shape, axes: tuple[int, ...] | None) -> bool:
    if not (source.is_static and target.is_static and source.layout and target.layout):
        return False
    if axes is None:
        return reshape_is_bitcast(source, target)
    return transpose_is_bitcast(source, target, axes)


_RULES: dict[str, Callable[[Instruction], Instruction]] = {
    "bitcast": _bitcast,
    "copy": _copy,
    "get-tuple-element": _member,
    "reshape": _reshape,
    "transpose": _reshape,
    "tuple": _reassembled,
}
