"""Find the arguments that could give their memory to a result.

JAX gives the donated arrays of each type and dimensions, in order, to the first results of that
kind, whatever they are. That saves a result's memory if the array is no longer needed when the
result is first written. So we try the arguments in order, each with all the arrays of its pytree,
and keep those that mostly fall on such results.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from xlarray.hlo.analysis.copies import argument_name, hoisted_constants
from xlarray.hlo.analysis.liveness import Liveness, Value
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.shape.shape import Shape, layout_of


def possible_donations(liveness: Liveness) -> Iterator[tuple[int, int]]:
    """Yield pairs of an argument and a result's buffer, as the numbers of their first values."""
    values, taken = liveness.values, set(liveness.donated.values())
    buffers: dict[object, list[int]] = defaultdict(list)
    for result in liveness.results:
        if result not in taken:
            buffers[kind_of(values[result].shape)].append(liveness.buffer_of[result])

    # An argument that is updated in a copy only gains from the result that this copy becomes.
    copies = [
        buffer
        for of_one_kind in buffers.values()
        for buffer in of_one_kind
        if values[buffer].instruction.opcode == "copy"
    ]
    updated_in = {values[buffer].operands[0]: buffer for buffer in copies}

    given: Counter[object] = Counter()
    for pytree in _kept_arguments(liveness):
        trial: Counter[object] = Counter()
        pairs, saved, spoilt = [], 0, 0
        for argument in pytree:
            kind, size = kind_of(values[argument].shape), stored_bytes(values[argument].shape)
            if (place := given[kind] + trial[kind]) == len(buffers[kind]):
                continue
            buffer = buffers[kind][place]
            trial[kind] += 1
            is_own = buffer not in liveness.arguments and not liveness.is_constant(buffer)
            is_fitting = updated_in.get(argument, buffer) == buffer
            if is_own and is_fitting and _is_spent(liveness, argument, values[buffer]):
                pairs.append((argument, buffer))
                saved += size
            else:
                spoilt += size
        if saved > 2 * spoilt:  # a pair that saves nothing may cost a copy
            given.update(trial)
            yield from pairs


def _kept_arguments(liveness: Liveness) -> list[list[int]]:
    """Return the arguments that are not donated, grouped by the name that JAX has for them."""
    donors, constants = set(liveness.module._donors), hoisted_constants(liveness.module.entry)
    kept = []
    for argument in liveness.arguments:
        value = liveness.values[argument]
        is_donor = (value.instruction.parameter_number, value.path) in donors
        if not (argument in liveness.donated or is_donor or value.instruction in constants):
            kept.append(argument)
    groups = groupby(kept, lambda at: argument_name(liveness.values[at].instruction) or at)
    return [list(group) for _, group in groups]


def kind_of(shape: Shape) -> object:
    return shape.element_type, shape.dimensions, layout_of(shape).memory_space


def _is_spent(liveness: Liveness, argument: int, result: Value) -> bool:
    last = liveness.values[argument].last
    if last != result.first or argument not in result.operands:
        return last < result.first
    is_copied = result.instruction.opcode == "copy"
    return is_copied or liveness.can_replace(result, result.operands.index(argument))
