"""Finding everything in a module that the evaluator cannot run, before anything runs."""

from collections import defaultdict
from collections.abc import Iterator

from xlarray.errors import InvalidValueError
from xlarray.hlo.evaluator.custom_calls import BUILT_IN, CustomCalls, target_of
from xlarray.hlo.evaluator.rules import RULES
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.shape.arguments import MAX_NESTING, brief, some
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.trees import subshapes

MOST_RANK = 32  # a view of windows has twice the axes, and NumPy allows 64
MOST_ELEMENTS = 2**48


def check_support(module: Module, custom_calls: CustomCalls) -> None:
    obstacles: dict[str, list[str]] = defaultdict(list)
    for computation in _reachable(module, custom_calls):
        for op in computation.instructions:
            for obstacle in dict.fromkeys(_obstacles(op, custom_calls)):
                obstacles[obstacle].append(f"%{op.name}")
    if obstacles:
        lines = [f"  {some(names)}: {obstacle}" for obstacle, names in obstacles.items()]
        raise InvalidValueError("\n".join([f"cannot evaluate {brief(module.name)}:", *lines]))


def _reachable(module: Module, custom_calls: CustomCalls) -> list[Computation]:
    depths = {module.entry: 0}
    for computation in reversed(module.computations):
        for op in computation.instructions if computation in depths else ():
            if op.opcode == "custom-call" and target_of(op) in custom_calls:
                continue
            for callee in op.called:
                depths[callee] = max(depths.get(callee, 0), depths[computation] + 1)
                if depths[callee] > MAX_NESTING:
                    raise op._error(f"calls may nest at most {MAX_NESTING} deep")
    return [computation for computation in module.computations if computation in depths]


def _obstacles(op: Instruction, custom_calls: CustomCalls) -> Iterator[str]:
    if op.opcode not in RULES:
        yield f"the opcode {op.opcode} is not supported"
    elif op.opcode == "custom-call":
        if (target := target_of(op)) not in custom_calls and target not in BUILT_IN:
            yield f"no function is given for the custom call {brief(target)}"
    elif op.is_elided:
        yield (
            "the constant was printed as {...}; dump with --xla_dump_large_constants, "
            "or run the module in a snapshot"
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
