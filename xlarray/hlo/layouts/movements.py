"""Find the instructions of a laid-out module that move data, and the buffers that are padded."""

import functools
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

from xlarray.hlo.analysis.aliases import before_bitcasts, fused_results, only_carries_a_sharding
from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.calls import Runs, control_callees
from xlarray.hlo.analysis.copies import CONSTANT, DUPLICATE, Cause, CauseName, CopyCauses
from xlarray.hlo.analysis.scans import CARRY_IT, Restacking
from xlarray.hlo.analysis.sizes import padding_bytes, stored_bytes
from xlarray.hlo.analysis.trees import Tree, arrays, subtree
from xlarray.hlo.ir import Computation, Instruction, Path
from xlarray.hlo.layouts.graph import Graph
from xlarray.hlo.layouts.remedies import EntryLayout, Remedies
from xlarray.hlo.layouts.tracing import Crossing, Demand, Tracer
from xlarray.hlo.opcodes import LayoutFamily, opcode_row
from xlarray.shape.shape import Shape, layout_of
from xlarray.shape.storage.padding import tightest_order

_READ_NOTHING = "broadcast", "constant", "iota"


class Movement(NamedTuple):
    """A movement describes an array that a copy, transpose or reshape moves."""

    instruction: Instruction
    computation: Computation
    kind: Literal["layout", "memory", "plain"]
    """It is "layout" if offsets change, else "memory" if the memory space does, else "plain"."""
    byte_size: int
    before: Shape
    after: Shape
    source: str | None
    """Its source line, as in `model.py:12`."""
    fusion: Instruction | None
    runs: int
    """How often it runs, if every branch is taken and a loop of unknown length runs once."""
    repeats: Instruction | None
    """An earlier copy of the same buffer to the same layout."""
    demands: tuple[Demand, ...]
    """For a change of layout, the reasons for the operand's layout and for the result's."""
    remedies: tuple[tuple[EntryLayout, ...], ...]
    """Each is a set of entry layouts that would remove this movement, and add none."""
    cause: CauseName | None = None
    """The cause of a plain copy, if it is one of the usual four."""
    reason: str = ""
    """A plain copy's cause, in words."""
    advice: str = ""
    """What to change in a JAX program to remove it."""
    dimensions: tuple[int, ...] | None = None
    """The dimensions that both demands' texts refer to, if the two sides share such a list."""
    in_branch: bool = False
    """Whether it may run less often than `runs`."""
    in_open_loop: bool = False
    """Whether `runs` is for one trip of a loop of unknown length."""


class Padding(NamedTuple):
    """A padding describes a buffer that takes more bytes than its values need."""

    instruction: Instruction
    computation: Computation
    shape: Shape
    byte_size: int
    """The bytes of the padding alone."""
    source: str | None
    tightest: Shape | None
    """A smaller shape with the same tiles and another order of axes, if there is one."""


def find_movements(analysis: Analysis, graph: Graph, presumes_kernels: bool) -> Iterator[Movement]:
    tracer, calls = Tracer(graph, presumes_kernels), analysis.calls
    moving = {crossing.op for crossing in tracer.crossings if crossing.changes_offsets}
    written = functools.cache(lambda fused: _written_bytes(fused, moving))
    plain = _PlainCopies(analysis, graph, tracer.crossings)
    remedies_of = Remedies(tracer).of
    earlier: dict[tuple[int, Shape], Instruction] = {}
    for crossing in tracer.crossings:
        op, source, target, _, changes_offsets = crossing
        computation, _, _, _, after = graph.nodes[target]
        before, fusion = graph.nodes[source].shape, calls.fusion_of.get(computation)
        size, first = stored_bytes(after), op
        kind: Literal["layout", "memory", "plain"]
        if changes_offsets:
            kind = "layout"
            if fusion:
                is_nested = calls.callers[computation] is not fusion
                size = 0 if is_nested else written(computation).get(op, 0)
            if op.opcode == "copy":
                first = earlier.setdefault((graph.buffer_of[source], after), op)
        elif (
            op.opcode != "bitcast"
            and layout_of(before).memory_space != layout_of(after).memory_space
        ):
            kind = "memory"
        elif crossing in plain.crossings:
            kind = "plain"
        else:
            continue
        if not size:
            continue
        runs = calls.runs.get(computation, Runs(0))
        cause = (plain.cause(crossing) if kind == "plain" else None) or Cause(None, "")
        dimensions, demands = tracer.demands(crossing) if changes_offsets else (None, ())
        remedies, advice = remedies_of(crossing) if changes_offsets else ((), cause.advice)
        yield Movement(
            instruction=op,
            computation=computation,
            kind=kind,
            byte_size=size,
            before=before,
            after=after,
            source=analysis.provenances.of(op, computation).source,
            fusion=fusion,
            runs=runs.most,
            repeats=None if first is op else first,
            demands=demands,
            remedies=remedies,
            cause=cause.name,
            reason=cause.reason,
            advice=advice,
            dimensions=dimensions,
            in_branch=runs.in_branch,
            in_open_loop=runs.in_open_loop,
        )


class _PlainCopies:
    """Plain copies keep their layout and will really run."""

    def __init__(self, analysis: Analysis, graph: Graph, crossings: list[Crossing]) -> None:
        self.analysis, self.graph = analysis, graph
        self.extra_copies = functools.cache(_extra_copies)
        self.causes_in = functools.cache(self._causes_in)
        self.restackings: dict[Shape, Restacking] = {}
        """Each is listed under the shape of its array, and under that of one slice."""
        for restacking in analysis.restackings:
            trips, *sizes = restacking.shape.dimensions
            for count in 1, trips:
                shape = Shape(restacking.shape.element_type, (count, *sizes))
                self.restackings[shape.without_layout()] = restacking
        self.crossings: dict[Crossing, tuple[Computation, int, int] | Cause | None] = {}
        """Each copy maps to its computation, source and copy in a flow, or to a known cause."""
        for crossing in crossings:
            op = crossing.op
            is_plain = op.opcode in ("copy", "copy-start") and not crossing.changes_offsets
            if is_plain and not only_carries_a_sharding(op, analysis.module):
                self._add(crossing)

    def _add(self, crossing: Crossing) -> None:
        op, calls = crossing.op, self.analysis.calls
        computation, _, _, path, _ = self.graph.nodes[crossing.target]
        operand, operand_path = op.operands[0], self.graph.nodes[crossing.source].path
        if computation in calls.fusion_of:
            if op not in self.extra_copies(computation):
                return
            inner, path = before_bitcasts(operand), self.extra_copies(computation)[op]
            if inner.opcode != "parameter":
                self.crossings[crossing] = CONSTANT if inner.opcode == "constant" else DUPLICATE
                return
            op = calls.callers[computation]
            computation, operand = calls.home[op], op.operands[inner.parameter_number]
        self.crossings[crossing] = None
        if flow := self.analysis.flows.get(computation):
            source: Tree = subtree(flow.trees[operand], operand_path)
            copy: Tree = subtree(flow.trees[op], path)
            if isinstance(source, int) and isinstance(copy, int):
                self.causes_in(computation).note(source, copy)
                self.crossings[crossing] = computation, source, copy

    def _causes_in(self, computation: Computation) -> CopyCauses:
        caller = self.analysis.calls.callers.get(computation)
        is_branch = caller is not None and caller.opcode == "conditional"
        return CopyCauses(self.analysis.module, self.analysis.flows[computation], is_branch)

    def cause(self, crossing: Crossing) -> Cause | None:
        found = self.crossings[crossing]
        if found is None or isinstance(found, Cause):
            return found
        computation, source, copy = found
        cause = self.causes_in(computation).cause(source, copy)
        name = cause.name if cause else None
        restacking = self.restackings.get(self.graph.nodes[crossing.target].shape.without_layout())
        if restacking and name in (None, "still needed"):
            return Cause(name, restacking.reason, CARRY_IT)
        return cause


def find_paddings(analysis: Analysis) -> Iterator[Padding]:
    """Yield each padded buffer once, under the instruction that first fills it."""
    shapes = {op.shape for op in analysis.module.instructions()}
    if not any(padding_bytes(array) for shape in shapes for array in arrays(shape)):
        return
    for computation, flow in analysis.flows.items():
        given = set() if computation is analysis.module.entry else set(flow.parameters)
        stored_over = {
            flow.oldest[new] for old, new in flow.successors.items() if flow.oldest[new] != old
        }
        for array, (op, _, shape) in enumerate(flow.arrays):
            is_elsewhere = array in given or array in flow.updates or array in stored_over
            if (padding := padding_bytes(shape)) and not is_elsewhere and not control_callees(op):
                source = analysis.provenances.of(op, computation).source
                yield Padding(op, computation, shape, padding, source, _tighter(shape))


@functools.lru_cache(maxsize=4096)
def _tighter(array: Shape) -> Shape | None:
    best = tightest_order(array)[0] if layout_of(array).tiles else array
    return best if best.byte_size < array.byte_size else None


# Inside a fusion, only the results are written to memory. A transpose that feeds a reduction just
# changes the order in which its operand is read, and two that feed one sum make only one result.


def _written_bytes(fused: Computation, moving: Container[Instruction]) -> dict[Instruction, int]:
    """Charge the bytes of each fusion result to the nearest of `moving` that it comes from."""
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
    """Return the operands of which every element gives an element of the result."""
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


def _extra_copies(fused: Computation) -> dict[Instruction, Path]:
    """Return the results of a fusion that copy what is in memory already, or another result."""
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
