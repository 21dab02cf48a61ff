"""`memory` finds the peak of a module's memory, and what is live then."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.copies import argument_name
from xlarray.hlo.analysis.donations import kind_of, possible_donations
from xlarray.hlo.analysis.liveness import Liveness, Span
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.collector import without_cycle_collection
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.report.advice import Finding, memory_findings
from xlarray.hlo.report.breakdown import NO_SOURCES, breakdown_tables, breakdowns, scope_names
from xlarray.hlo.report.buffers import BufferDescriber, LiveBuffer, alike, charge_of
from xlarray.hlo.report.tables import UNKNOWN, Table, grouped, number, plain, share, size
from xlarray.shape.arguments import printable
from xlarray.shape.layout import HOST_MEMORY
from xlarray.shape.shape import Shape, layout_of
from xlarray.shape.text.figures import byte_text, size_text

UNSCHEDULED = (
    "XLA has yet to fuse and schedule this module, and perhaps to partition it, so its memory is "
    "only a rough guide. Use one from after optimizations."
)


class Donation(NamedTuple):
    """A donation names an argument whose memory a result could take."""

    parameter: Instruction
    argument: str | None
    """The name that the jitted function has for it, or for the pytree that holds it."""
    byte_size: int


@dataclass(frozen=True, eq=False, repr=False)
class MemoryUse:
    """A `MemoryUse` says what a module needs of one memory space, on one device. `str()` is a
    report.
    """

    module: Module
    memory_space: int
    peak_bytes: int
    peak_instruction: Instruction
    peak_source: str | None
    argument_bytes: int
    output_bytes: int
    aliased_bytes: int
    """The bytes of the output that are stored over donated arguments."""
    constant_bytes: int
    """The bytes of constants, which are part of the program and not of the peak."""
    buffers: tuple[LiveBuffer, ...]
    """The buffers that are live at the peak, largest first."""
    donations: tuple[Donation, ...]
    """The donations that would lower the peak."""
    donated_peak_bytes: int
    """The peak if all of those donations were made."""
    timeline: tuple[int, ...]
    """The bytes that are live at each step of the schedule."""
    other_spaces: tuple[MemoryUse, ...] = ()
    assigned_bytes: int | None = None
    """The total of XLA's own buffer assignment, which only the command looks for."""
    findings: tuple[Finding, ...] = ()
    """What fills the peak, and what to try."""

    @property
    def padding_bytes(self) -> int:
        """Return the bytes of the peak that tiles add."""
        return sum(buffer.padding_bytes for buffer in self.buffers)

    @property
    def saved_bytes(self) -> int:
        """Return the bytes of the peak that the forward pass has saved for the backward pass."""
        return sum(buffer.byte_size for buffer in self.buffers if buffer.is_saved)

    def to_string(self, limit: int | None = None) -> str:
        """Write the report, with at most `limit` rows in each table."""
        sections = caveats(self.module)
        for use in self, *self.other_spaces:
            sections.append("\n".join(map(printable, summary(use))))
            sections += [finding.to_string() for finding in use.findings]
            tables = *memory_breakdowns(use), buffers_table(use)
            sections += [table.to_string(limit) for table in tables if table.rows]
        return "\n\n".join(sections)

    def to_dict(self) -> dict[str, Any]:
        """Give the members as plain data for JSON, without the timeline."""
        left_out = "module", "timeline", "other_spaces"
        totals = breakdowns(list(map(charge_of, self.buffers)))
        return {
            "module": self.module.name,
            **{key: plain(value) for key, value in vars(self).items() if key not in left_out},
            "padding_bytes": self.padding_bytes,
            "saved_bytes": self.saved_bytes,
            "lines": plain(by_line(self)),
            **{f"{way}s": plain(totals.get(way, ())) for way in ("scope", "phase", "caller")},
            "other_spaces": [use.to_dict() for use in self.other_spaces],
        }

    def __str__(self) -> str:
        return self.to_string(10)

    def __repr__(self) -> str:
        return f"<MemoryUse of {self.module.name}: a peak of {size_text(self.peak_bytes)}>"


@without_cycle_collection()
def memory(module: Module) -> MemoryUse:
    """Find the peak of a module's memory on one device, and what is live then.

    Args:
        module: preferably one from after optimizations, which has XLA's fusions and schedule.

    The result is about the default memory space, and its `other_spaces` about the rest.

    >>> module = hlo.parse('''HloModule m, is_scheduled=true
    ... ENTRY main { x = f32[256] parameter(0)  y = f32[256] negate(x) }''')
    >>> found = hlo.memory(module)
    >>> found.peak_bytes, found.donated_peak_bytes
    (2048, 1024)
    """
    return memory_of(Analysis(module))


def memory_of(analysis: Analysis, assigned_bytes: int | None = None) -> MemoryUse:
    liveness = analysis.liveness
    one_per_shape = {id(value.shape): value for value in liveness.values}
    for value in one_per_shape.values():
        if Shape.UNBOUNDED in value.shape.dimensions:
            raise value.instruction._error("an unbounded dimension has no size in memory")
    spans, donations = spans_by_space(liveness), list(possible_donations(liveness))
    first, *others = (
        _Space(analysis, space, spans[space]).use(donations) for space in sorted(spans)
    )
    if assigned_bytes is not None and assigned_bytes < first.argument_bytes:
        raise InvalidValueError(
            "the buffer assignment beside this module is smaller than its arguments, so it is "
            "cut short or is another module's; remove it"
        )
    findings = tuple(memory_findings(first, analysis))
    return replace(
        first, other_spaces=tuple(others), assigned_bytes=assigned_bytes, findings=findings
    )


def spans_by_space(liveness: Liveness) -> dict[int, list[Span]]:
    spans: dict[int, list[Span]] = {0: []}
    for span in liveness.spans():
        spans.setdefault(layout_of(liveness.values[span.value].shape).memory_space, []).append(span)
    return spans


def caveats(module: Module) -> list[str]:
    """List what a reader should know about this module, before its figures of memory."""
    found = [] if module._is_scheduled else [UNSCHEDULED]
    if not any(map(module.source_of, module.instructions())):
        found.append(NO_SOURCES)
    return found


class _Space:
    def __init__(self, analysis: Analysis, number: int, spans: list[Span]) -> None:
        self.analysis, self.liveness = analysis, analysis.liveness
        self.number, self.spans = number, spans

    def use(self, donations: list[tuple[int, int]]) -> MemoryUse:
        liveness, timeline = self.liveness, self.liveness.timeline(self.spans)
        peak = timeline.index(max(timeline))
        describe = BufferDescriber(self.analysis).describe
        live = [describe(span.value) for span in self.spans if span.first <= peak <= span.last]
        useful, donated_peak = self.useful(donations, timeline)
        return MemoryUse(
            module=liveness.module,
            memory_space=self.number,
            peak_bytes=timeline[peak],
            peak_instruction=liveness.steps[peak].instruction,
            peak_source=self.analysis.provenances.of(*liveness.steps[peak]).source,
            argument_bytes=self.total(liveness.arguments),
            output_bytes=self.total(liveness.results),
            aliased_bytes=self.total(list(liveness.donated)),
            constant_bytes=self.total(liveness.constants()),
            buffers=tuple(sorted(live, key=lambda buffer: -buffer.byte_size)),
            donations=tuple(sorted(useful, key=lambda donation: -donation.byte_size)),
            donated_peak_bytes=donated_peak,
            timeline=tuple(timeline),
        )

    def total(self, values: Sequence[int]) -> int:
        shapes = (self.liveness.values[value].shape for value in values)
        return sum(
            stored_bytes(each) for each in shapes if layout_of(each).memory_space == self.number
        )

    def useful(
        self, pairs: list[tuple[int, int]], timeline: list[int]
    ) -> tuple[list[Donation], int]:
        """Return the donations that help, and the peak with all of them made.

        A donation helps if its result is live at a step that is above the new peak.
        """
        buffer_of = self.liveness.buffer_of
        argument_of = {buffer: argument for argument, buffer in pairs}
        lowest = max(
            self.liveness.timeline(s for s in self.spans if buffer_of[s.value] not in argument_of)
        )
        # For each step, this counts the earlier steps that are above the new peak.
        higher = [0, *accumulate(count > lowest for count in timeline)]
        arguments = {
            argument_of[buffer_of[value]]
            for first, last, value in self.spans
            if buffer_of[value] in argument_of and higher[last + 1] > higher[first]
        }
        # Earlier arguments of the same kind must be donated too, since JAX pairs them in order.
        kinds = {argument: kind_of(self.liveness.values[argument].shape) for argument, _ in pairs}
        latest = {kinds[argument]: argument for argument in sorted(arguments)}
        values = (self.liveness.values[at] for at in kinds if at <= latest.get(kinds[at], -1))
        found = [
            Donation(v.instruction, argument_name(v.instruction), stored_bytes(v.shape))
            for v in values
        ]
        return found, lowest


class Line(NamedTuple):
    """A line groups the buffers at the peak that come from one line of source, or from one
    argument.
    """

    source: str
    byte_size: int
    padding_bytes: int
    buffer_count: int


def by_line(use: MemoryUse) -> list[Line]:
    def line_of(buffer: LiveBuffer) -> str:
        return charge_of(buffer).source or UNKNOWN

    lines = [
        Line(
            line_of(group[0]),
            sum(buffer.byte_size for buffer in group),
            sum(buffer.padding_bytes for buffer in group),
            len(group),
        )
        for group in grouped(use.buffers, line_of)
    ]
    return sorted(lines, key=lambda line: -line.byte_size)


def space_name(use: MemoryUse) -> str:
    if not use.memory_space:
        return "device memory"
    name = "host memory" if use.memory_space == HOST_MEMORY else "memory space"
    return f"{name} S({use.memory_space})"


def summary(use: MemoryUse) -> Iterator[str]:
    place = (
        f"{use.peak_instruction.name} ({use.peak_source})"
        if use.peak_source
        else use.peak_instruction.name
    )
    yield f"Peak of {space_name(use)}, by our estimate: {byte_text(use.peak_bytes)}, at {place}"
    parts = {
        name: sum(buffer.byte_size for buffer in use.buffers if buffer.kind == kind)
        for kind, name in (
            ("argument", "arguments"),
            ("output", "outputs"),
            ("temporary", "temporaries"),
        )
    }
    yield "  " + ", ".join(f"{size_text(count)} of {name}" for name, count in parts.items())
    if use.buffers:
        largest = use.buffers[0]
        yield f"  the largest buffer is {largest.instruction.name}, {largest.shape}"
    if padding := share(use.padding_bytes, use.peak_bytes):
        yield f"  {size_text(use.padding_bytes)} ({padding.text}) of that is padding"
    if use.aliased_bytes:
        yield f"  {size_text(use.aliased_bytes)} of outputs are stored over donated arguments"
    if use.constant_bytes >= 1024:
        yield f"  {size_text(use.constant_bytes)} of constants come on top"
    if use.assigned_bytes is not None:
        yield f"Total of XLA's own buffer assignment: {byte_text(use.assigned_bytes)}"
        yield "  which also counts constants, scratch space and gaps between buffers"


def _title(use: MemoryUse) -> str:
    return f"Live at the peak of {space_name(use)}" if use.memory_space else "Live at the peak"


def memory_breakdowns(use: MemoryUse) -> Iterator[Table]:
    return breakdown_tables(_title(use), "buffers", list(map(charge_of, use.buffers)))


def buffers_table(use: MemoryUse) -> Table:
    scopes = scope_names(buffer.scope for buffer in use.buffers)

    def origin(group: list[LiveBuffer]) -> str | None:
        first = group[0]
        if first.kind != "argument":
            return first.source
        if len(group) == 1:
            return first.instruction.metadata.get("op_name")
        return argument_name(first.instruction)

    return Table(
        f"{_title(use)}, by buffer",
        ("bytes", "share", "padding", "alike", "kind", "instruction", "shape", "scope", "source"),
        [
            (
                size(len(group) * first.byte_size),
                share(len(group) * first.byte_size, use.peak_bytes),
                share(first.padding_bytes, first.byte_size),
                number(len(group)),
                "saved" if first.is_saved else first.kind,
                first.instruction.name,
                str(first.shape),
                first.scope and scopes[first.scope],
                origin(group),
            )
            for group in alike(use.buffers)
            for first in group[:1]
        ],
    )
