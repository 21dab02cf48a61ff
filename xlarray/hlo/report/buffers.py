"""Describe the buffers of a schedule, each with the part of the program that it is charged to."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Literal, NamedTuple

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.copies import argument_name
from xlarray.hlo.analysis.op_names import Phase, phase_of, unnumbered
from xlarray.hlo.analysis.provenance import Place, Provenance
from xlarray.hlo.analysis.sizes import padding_bytes, stored_bytes
from xlarray.hlo.ir import Computation, Instruction
from xlarray.hlo.report.breakdown import Charge
from xlarray.hlo.report.tables import grouped
from xlarray.shape.shape import Shape

ARGUMENTS = "(arguments)"
_MOST_SUCCESSORS = 4


class LiveBuffer(NamedTuple):
    """A live buffer is memory that is in use at the peak."""

    instruction: Instruction
    """The instruction that made the buffer's contents at the peak."""
    shape: Shape
    byte_size: int
    padding_bytes: int
    """The part of `byte_size` that tiles add."""
    kind: Literal["argument", "output", "temporary"]
    source: str | None
    """The line that computes it, as in `model.py:12`."""
    scope: str | None
    """The named scopes around that line, as in `layer_0/mlp`."""
    phase: Phase | None
    function: str | None
    """The function that has that line."""
    caller: str | None
    """The line that calls that function, as in `model.py:30 in block`."""
    stacked_by: str | None
    """The line of the scan that collects one such array from each trip, if one does."""
    is_saved: bool
    """Whether the forward pass makes it, and the backward pass reads it."""


class BufferDescriber:
    def __init__(self, analysis: Analysis) -> None:
        self.liveness, self.provenances = analysis.liveness, analysis.provenances
        self.outputs = {self.liveness.buffer_of[result] for result in self.liveness.results}
        self.members: dict[int, list[int]] = defaultdict(list)
        for number, buffer in enumerate(self.liveness.buffer_of):
            self.members[buffer].append(number)
        self._is_backward: dict[Instruction, bool] = {}

    def describe(self, number: int) -> LiveBuffer:
        """Describe the buffer that holds a value of the schedule."""
        value, buffer = self.liveness.values[number], self.liveness.buffer_of[number]
        op, shape = value.instruction, value.shape
        kind: Literal["argument", "output", "temporary"]
        if number in self.liveness.arguments:
            kind, found = "argument", Provenance(self.liveness.module.source_of(op))
        else:
            kind = "output" if buffer in self.outputs else "temporary"
            found = self._provenance(number)
        reader = self.liveness.steps[self.liveness.values[self.members[buffer][-1]].last]
        is_saved = kind == "temporary" and found.phase == "forward" and self._reads_back(*reader)
        sizes = stored_bytes(shape), padding_bytes(shape)
        return LiveBuffer(op, shape, *sizes, kind, **found._asdict(), is_saved=is_saved)

    def _provenance(self, number: int) -> Provenance:
        """Find a value's origin. A buffer of zeros is charged to what is next stored in it."""
        members = self.members[self.liveness.buffer_of[number]]
        start = bisect_left(members, number)
        for each in members[start : start + _MOST_SUCCESSORS]:
            value = self.liveness.values[each]
            place = Place(value.instruction, value.computation, value.path)
            if found := self.provenances.of_array(place):
                return found
        value = self.liveness.values[number]
        return self.provenances.of(value.instruction, value.computation)

    def _reads_back(self, op: Instruction, computation: Computation) -> bool:
        """Tell whether an instruction, or any part of a fusion, belongs to the backward pass."""
        if op not in self._is_backward:
            inner = (each for callee in op.callees.get("calls", ()) for each in callee.instructions)
            phases = chain(
                [self.provenances.of(op, computation).phase],
                (phase_of(each.attributes.get("metadata", "")) for each in inner),
            )
            self._is_backward[op] = any(phase not in (None, "forward") for phase in phases)
        return self._is_backward[op]


def charge_of(buffer: LiveBuffer) -> Charge:
    if buffer.kind != "argument":
        return Charge(buffer.byte_size, buffer.source, buffer.scope, buffer.phase, buffer.caller)
    name = argument_name(buffer.instruction)
    source = f"(argument {name})" if name else ARGUMENTS
    return Charge(buffer.byte_size, source, ARGUMENTS, ARGUMENTS, None)


def likeness(buffer: LiveBuffer) -> tuple[object, ...]:
    """Give what the buffers of different layers have in common."""
    _, source, scope, phase, caller = charge_of(buffer)
    return buffer.kind, buffer.shape, source, unnumbered(scope), phase, caller, buffer.is_saved


def alike(buffers: Iterable[LiveBuffer]) -> list[list[LiveBuffer]]:
    """Group buffers that differ only in their instruction and their layer, largest group first."""
    return sorted(grouped(buffers, likeness), key=lambda group: -len(group) * group[0].byte_size)
