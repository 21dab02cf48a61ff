"""Describe reducers, comparators and the like, so that simple ones need not be run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, working_type
from xlarray.hlo.ir import Computation, Instruction
from xlarray.shape.element_types import PrimitiveType

Arrays: TypeAlias = Sequence[Array]
Combine: TypeAlias = Callable[[Arrays, Arrays], Arrays]

# These are commutative too.
ASSOCIATIVE: dict[str, np.ufunc] = {
    "add": np.add,
    "and": np.bitwise_and,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Operation(NamedTuple):
    """An operation is the single opcode that computes a result from its own two parameters, if
    there is one.
    """

    opcode: str
    """It is empty if the result takes more than one operation."""
    element_type: PrimitiveType


class Body(NamedTuple):
    """A body is a computation on scalars, lifted to arrays that broadcast against each other."""

    run: Callable[[Arrays], Arrays]
    operations: tuple[Operation, ...]
    returns_update: bool
    """Whether its result is the second half of its parameters."""
    used: tuple[bool, ...]
    """For each parameter, whether anything reads it."""

    def combine(self, first: Arrays, second: Arrays) -> Arrays:
        return self.run([*first, *second])


def body_of(computation: Computation, run: Callable[[Arrays], Arrays]) -> Body:
    root, parameters = computation.root, computation.parameters
    results = root.operands if root.opcode == "tuple" else (root,)
    half = len(parameters) // 2  # Result i combines parameters i and half + i.
    operations = tuple(_operation(op, parameters[at :: half or 1]) for at, op in enumerate(results))
    used = tuple(bool(computation.users[op]) or op is root for op in parameters)
    return Body(run, operations, results == parameters[half:], used)


def _operation(result: Instruction, pair: tuple[Instruction, ...]) -> Operation:
    """Recognise a result's operation, also between the conversions that XLA:CPU adds."""
    op, rounded_to = _before_conversions(result)
    inputs = list(map(_before_conversions, op.operands))
    operands = tuple(source for source, _ in inputs)
    is_swapped = op.opcode in ASSOCIATIVE and operands == pair[::-1]
    if len(pair) == 2 and (operands == pair or is_swapped):
        chains = [rounded_to, *(types for _, types in inputs)]
        for element_type in rounded_to:
            if element_type.is_array and all(
                {element_type} <= types <= {element_type, working_type(element_type)}
                for types in chains
            ):
                return Operation(op.opcode, element_type)
    return Operation("", result.shape.element_type)


def _before_conversions(op: Instruction) -> tuple[Instruction, set[PrimitiveType]]:
    """Return the instruction before any conversions, and the types that its value has had."""
    types = {op.shape.element_type}
    while op.opcode == "convert":
        (op,) = op.operands
        types.add(op.shape.element_type)
    return op, types
