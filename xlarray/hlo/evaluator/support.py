"""Find what a module needs of the evaluator, and everything in it that the evaluator cannot run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.calls import CallGraph, check_repetition, control_callees
from xlarray.hlo.asynchronous import stage_of, synchronous
from xlarray.hlo.evaluator.custom_calls import CustomCalls, built_in, is_debug_callback, target_of
from xlarray.hlo.evaluator.operations.shard_maps import ENTERING, LEAVING
from xlarray.hlo.evaluator.rules import RULES
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.opcodes import opcode_row
from xlarray.shape.algebra.trees import subshapes
from xlarray.shape.arguments import MAX_NESTING, brief, some
from xlarray.shape.element_types import PrimitiveType

MOST_RANK = 32  # a view of windows has twice the axes, and NumPy allows 64
MOST_ELEMENTS = 2**48
MOST_JOINED_BYTES = 2**36  # a chain of these would fill memory step by step before it failed
MOST_RUNS = 10**9
MOST_NESTED_LOOPS, MOST_NESTED_REDUCERS = 16, 4  # each level multiplies the work
_WITHOUT_A_KEY = "rng draws from a hidden state, so no run can repeat it; jax.random has keys"


class Needs(NamedTuple):
    other_devices: Instruction | None
    """The first instruction that has to know which device it runs on."""
    has_shard_maps: bool
    """Whether it has a `shard_map`, and so is unpartitioned and takes and gives whole arrays."""
    skipped: tuple[Instruction, ...]
    """The callbacks into Python that only print or record, which the evaluator skips."""


def check_support(module: Module, custom_calls: CustomCalls) -> Needs:
    obstacles: dict[str, list[str]] = defaultdict(list)
    with_devices, skipped, has_shard_maps = [], [], False
    for computation, is_on_elements in _reachable(module, custom_calls).items():
        for op in map(synchronous, computation.instructions):
            found = dict.fromkeys(_obstacles(op, custom_calls))
            is_built_in = op.opcode == "custom-call" and target_of(op) not in custom_calls
            if is_built_in and is_debug_callback(op):
                skipped.append(op)
            is_edge = is_built_in and target_of(op) in ENTERING + LEAVING
            has_shard_maps = has_shard_maps or is_edge
            if (
                is_edge
                or opcode_row(op.opcode).is_collective
                or op.opcode in ("partition-id", "replica-id")
            ):
                with_devices.append(op)
                if is_on_elements:
                    found["a reducer or the like cannot depend on its device"] = None
            for obstacle in found:
                obstacles[obstacle].append(f"%{op.name}")
    if obstacles:
        lines = [f"  {some(names)}: {obstacle}" for obstacle, names in obstacles.items()]
        raise InvalidValueError("\n".join([f"cannot evaluate {brief(module.name)}:", *lines]))
    return Needs(next(iter(with_devices), None), has_shard_maps, tuple(skipped))


def check_work(module: Module) -> None:
    """Refuse a module that could not finish. Its shapes must have been checked."""
    runs = CallGraph(module).runs
    sizes = {each: len(each.instructions) for each in module.computations if each in runs}
    check_repetition(sizes, lambda op: op.called)
    if _depth(sizes, lambda op: op.opcode == "while") > MOST_NESTED_LOOPS:
        raise InvalidValueError(f"to be evaluated, loops may nest at most {MOST_NESTED_LOOPS} deep")
    if _depth(sizes, _runs_on_many_elements) > MOST_NESTED_REDUCERS:
        raise InvalidValueError(
            f"to be evaluated, reducers and the like may nest at most {MOST_NESTED_REDUCERS} deep"
        )
    if sum(size * runs[each].most for each, size in sizes.items()) > MOST_RUNS:
        raise InvalidValueError(
            f"cannot evaluate {brief(module.name)}: with the trips of its loops, it may run at "
            f"most {MOST_RUNS:,} instructions; compile it with fewer trips"
        )


def _depth(computations: Iterable[Computation], counts: Callable[[Instruction], bool]) -> int:
    """Find the most instructions of one kind in any chain of calls. Callees come first."""
    depths: dict[Computation, int] = {}
    for computation in computations:
        chains = (
            depths.get(callee, 0) + counts(op)
            for op in computation._callers
            for callee in op.called
        )
        depths[computation] = max(chains, default=0)
    return max(depths.values())


def _runs_on_many_elements(op: Instruction) -> bool:
    if stage_of(op.opcode) in ("update", "done") or _run_whole(op):
        return False
    return any(operand.shape.element_count > 1 for operand in op.operands)


def observable(module: Module) -> Iterator[Instruction]:
    """Yield the instructions that an observer can see. A reducer's run on lanes, so are hidden."""
    reached = {module.entry}
    for computation in reversed(module.computations):
        if computation not in reached:
            continue
        for op in computation.instructions:
            yield op
            reached.update(_run_whole(op))


def _run_whole(op: Instruction) -> tuple[Computation, ...]:
    """Return the callees that run on the instruction's own arrays, not element by element."""
    return op.called if synchronous(op).opcode == "fusion" else control_callees(op)


def _reachable(module: Module, custom_calls: CustomCalls) -> dict[Computation, bool]:
    """Map each reachable computation to whether it is, or is called by, a reducer or the like."""
    depths, on_elements = {module.entry: 0}, set[Computation]()
    for computation in reversed(module.computations):
        if computation not in depths:
            continue
        for op in computation._callers:
            is_users = op.opcode == "custom-call" and target_of(op) in custom_calls
            if is_users or stage_of(op.opcode) in ("update", "done"):
                continue
            for callee in op.called:
                depths[callee] = max(depths.get(callee, 0), depths[computation] + 1)
                if depths[callee] > MAX_NESTING:
                    raise op._error(f"calls may nest at most {MAX_NESTING} deep")
                if computation in on_elements or callee not in _run_whole(op):
                    on_elements.add(callee)
    return {each: each in on_elements for each in module.computations if each in depths}


def _obstacles(op: Instruction, custom_calls: CustomCalls) -> Iterator[str]:
    if op.opcode not in RULES and not stage_of(op.opcode):
        yield (
            _WITHOUT_A_KEY
            if op.opcode.startswith("rng")
            else f"the opcode {op.opcode} is not supported"
        )
    elif op.opcode == "custom-call":
        if (target := target_of(op)) not in custom_calls and not built_in(op):
            yield f"no function is given for the custom call {brief(target)}"
    elif op.is_elided:
        yield (
            "the constant was printed as {...}; dump with --xla_dump_large_constants "
            "or --xla_dump_hlo_as_proto, or run the module in a snapshot"
        )
    for _, shape in subshapes(op.shape, leaves_only=True):
        if shape.element_type is PrimitiveType.OPAQUE:
            yield "opaque values are not supported"
        elif shape.dynamic_axes:
            yield "dynamic dimensions are not supported"
        elif (
            shape.rank > MOST_RANK or max(shape.element_count, *shape.dimensions, 0) > MOST_ELEMENTS
        ):
            yield f"an array may have at most {MOST_RANK} axes and 2**48 elements"
        elif op.opcode in ("concatenate", "pad") and shape.byte_size > MOST_JOINED_BYTES:
            yield f"a {op.opcode} may make at most {MOST_JOINED_BYTES >> 30} GiB"
