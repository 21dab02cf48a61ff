"""Find the results that XLA must store over operands, and those that it may."""

from collections.abc import Iterator

from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.asynchronous import result_path, stage_of, synchronous
from xlarray.hlo.attributes.readers import Alias
from xlarray.hlo.ir import Computation, Instruction, Module, Path
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.shape import Shape, layout_of

_SHARDING_HINTS = "sharding_constraint", "sharding-constraint", "reshard", "shard_map"


def only_carries_a_sharding(copy: Instruction, module: Module) -> bool:
    """Tell whether a copy only marks where a sharding was asked for. XLA removes those later."""
    if module._is_scheduled or copy.shape != copy.operands[0].shape:
        return False
    names = copy.name, copy.metadata.get("op_name", "").rpartition("/")[2]
    return "sharding" in copy.attributes or any(name.startswith(_SHARDING_HINTS) for name in names)


def in_place(op: Instruction) -> Iterator[Alias]:
    """Yield the parts of the result that update operands. XLA copies one that is still needed."""
    if op.opcode in ("dynamic-update-slice", "set-dimension-size"):
        yield Alias((), 0, ())
    elif op.opcode == "ragged-all-to-all":
        yield Alias((), 1, ())
    elif op.opcode in ("scatter", "all-reduce-start"):
        for number, (path, _) in enumerate(_results(op)):
            yield Alias(path, number, ())
    elif op.opcode == "custom-call":
        yield from op.aliases
    elif op.opcode == "fusion":
        yield from {*op.aliases, *_fused_updates(op.callee("calls"))}
    elif stage_of(op.opcode) == "start":
        for alias in in_place(synchronous(op)):
            yield alias._replace(result_path=(*result_path(op), *alias.result_path))


def _results(op: Instruction) -> list[tuple[Path, Shape]]:
    if op.shape.is_tuple:
        return [((at,), member) for at, member in enumerate(op.shape.elements)]
    return [((), op.shape)]


def fused_results(fused: Computation) -> list[tuple[Path, Instruction]]:
    """List each of a fusion's results as its path and the instruction that computes it."""
    if fused.root.opcode == "tuple":
        return [((at,), op) for at, op in enumerate(fused.root.operands)]
    return [((), fused.root)]


def before_bitcasts(op: Instruction) -> Instruction:
    while op.opcode == "bitcast":
        (op,) = op.operands
    return op


def _fused_updates(fused: Computation) -> Iterator[Alias]:
    for path, result in fused_results(fused):
        update = before_bitcasts(result)
        if update.opcode == "fusion":
            continue
        for alias in in_place(update):
            source = before_bitcasts(update.operands[alias.number])
            if source.opcode == "parameter":
                yield Alias((*path, *alias.result_path), source.parameter_number, alias.path)


def may_work_in_place(op: Instruction) -> bool:
    return op.opcode in ("fusion", "sort") or opcode_row(op.opcode).is_elementwise


def may_overwrite(op: Instruction, path: Path, number: int) -> bool:
    """Tell whether a result can reuse an operand: each element is read just before its write."""
    operand, result = op.operands[number].shape, op.shape
    if not may_work_in_place(op):
        return False
    for index in path:
        result = result.elements[index]
    if not (operand.is_array and stored_bytes(operand) == stored_bytes(result)):
        return False
    if op.opcode == "fusion":
        fused = op.callee("calls")
        is_kernel = op.string("kind", "") == "kCustom"
        return not is_kernel and _is_read_elementwise(fused.parameters[number], fused, path)
    if op.opcode == "sort":
        return path in ((), (number,))
    return operand is result or _lie_alike(operand, result)


def _lie_alike(one: Shape, other: Shape) -> bool:
    return one.dimensions == other.dimensions and layout_of(one) == layout_of(other)


def _is_read_elementwise(parameter: Instruction, fused: Computation, path: Path) -> bool:
    """Tell whether a fusion reads a parameter elementwise, and only for the result at `path`."""
    reached, pending = {parameter}, [parameter]
    while pending:
        op = pending.pop()
        for user in fused.users[op]:
            is_plain_copy = user.opcode == "copy" and _lie_alike(user.shape, op.shape)
            is_elementwise = opcode_row(user.opcode).is_elementwise or is_plain_copy
            if not (is_elementwise or user.opcode in ("bitcast", "tuple")):
                return False
            if user not in reached:
                reached.add(user)
                pending.append(user)
    return [at for at, result in fused_results(fused) if result in reached] == [path]
