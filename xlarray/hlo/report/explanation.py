"""`explain` finds why a module copies and pads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.collector import without_cycle_collection
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.layouts.demands import Constraint, RowMajor, checked_constraints
from xlarray.hlo.layouts.graph import computation_modes
from xlarray.hlo.layouts.movements import Movement, Padding, find_movements, find_paddings
from xlarray.hlo.layouts.rules import build_graph
from xlarray.hlo.layouts.stages import with_inner_layouts, with_layouts
from xlarray.hlo.report.drawing import drawing
from xlarray.hlo.report.tables import (
    Table,
    grouped,
    number,
    plain,
    runs_cell,
    size,
    total_bytes,
    total_text,
)
from xlarray.shape.arguments import counted, integer, printable, some
from xlarray.shape.text.figures import byte_text

REASSIGNED = "This module is from before layout assignment, so it was given layouts first."
_HEADINGS = {
    "layout": ("instruction changes a layout", "instructions change a layout"),
    "memory": ("copy goes to another memory space", "copies go to another memory space"),
    "plain": ("copy keeps its layout", "copies keep their layout"),
}
_LAYOUT_OR_NUMBER = re.compile(r"((?:is|gives|needs) \{[^}]*\})|[._]?[0-9]+")


@without_cycle_collection()
def explain(
    module: Module, constraints: Iterable[Constraint] | None = None, *, as_written: bool = False
) -> Explanation:
    """Find each instruction that moves data, with the reason for it, and each padded buffer.

    Args:
        module: one from before layout assignment is given layouts first.
        constraints: what the back end needs. Without them, a dot, a convolution and their like
            are taken to need the layouts that they have or, if they have yet to get any, to need
            row-major ones.
        as_written: trust the layouts, whatever they look like.

    >>> module = hlo.parse('''HloModule m, is_scheduled=true
    ... ENTRY main { x = f32[64] parameter(0)  y = f32[64] copy(x) }''')
    >>> hlo.explain(module).movements[0].cause
    'not donated'
    """
    return explanation_of(Analysis(module), constraints, as_written=as_written)


def explanation_of(
    analysis: Analysis, constraints: Iterable[Constraint] | None = None, *, as_written: bool = False
) -> Explanation:
    hooks = checked_constraints([RowMajor()] if constraints is None else constraints)
    module = analysis.module if as_written else with_layouts(analysis.module, hooks)
    if is_reassigned := module is not analysis.module:
        analysis = Analysis(module)
    modes = computation_modes(module, with_inner_layouts(module))
    graph = build_graph(module, () if constraints is None else hooks, modes=modes)
    found = find_movements(analysis, graph, presumes_kernels=constraints is None)
    movements = sorted(found, key=lambda each: -each.byte_size * (each.runs or 1))
    paddings = sorted(find_paddings(analysis), key=lambda each: -each.byte_size)
    return Explanation(module, is_reassigned, tuple(movements), tuple(paddings))


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """An explanation says where a module moves data and pads it, costliest first. `str()` is a
    report.

    >>> module = hlo.parse('''HloModule m, is_scheduled=true
    ... ENTRY main { x = f32[2,3]{1,0} parameter(0)  y = f32[2,3]{0,1} copy(x) }''')
    >>> hlo.explain(module).moved_bytes
    24
    """

    module: Module
    """The module that is explained."""
    is_reassigned: bool
    """Whether the given module's layouts were placeholders, so that `module` is a new one."""
    movements: tuple[Movement, ...]
    """The instructions that move data, each with its bytes and its cause."""
    paddings: tuple[Padding, ...]
    """The buffers that take more bytes than their values need."""

    @property
    def moved_bytes(self) -> int:
        """Return the bytes of the movements that change a layout, each counted once."""
        return sum(found.byte_size for found in self.movements if found.kind == "layout")

    @property
    def total_bytes(self) -> int:
        """Return the bytes of the movements that change a layout, each counted as often as
        it runs.
        """
        return total_bytes(found for found in self.movements if found.kind == "layout")

    def to_string(self, limit: int | None = None) -> str:
        """Write the report, with at most `limit` entries a list. Similar findings are one entry.

        >>> module = hlo.parse('''HloModule m, is_scheduled=true
        ... ENTRY main { x = f32[2,3]{1,0} parameter(0)  y = f32[2,3]{0,1} copy(x) }''')
        >>> hlo.explain(module).to_string(limit=1).splitlines()[0]
        '1 instruction changes a layout: 24 bytes'
        """
        limit = None if limit is None else integer(limit, "limit", 0)
        sections = [[REASSIGNED]] if self.is_reassigned else []
        for kind, (one, many) in _HEADINGS.items():
            if found := [movement for movement in self.movements if movement.kind == kind]:
                groups = movement_groups(found)
                sections.append(
                    [f"{counted(len(found), one, many)}: {total_text(found, byte_text)}"]
                )
                sections += [list(self._lines(group)) for group in groups[:limit]]
                sections += _rest(groups, limit)
            elif kind == "layout":
                sections.append(["No instruction changes a layout."])
        if self.paddings:
            padded = _padding_groups(self.paddings)
            total = byte_text(sum(padding.byte_size for padding in self.paddings))
            sections.append(
                [f"{counted(len(self.paddings), 'buffer is', 'buffers are')} padded: {total}"]
            )
            sections += [list(self._padding_lines(group)) for group in padded[:limit]]
            sections += _rest(padded, limit)
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)

    def _title(self, found: Movement | Padding, fusion: Instruction | None = None) -> list[str]:
        parts = [f"  {found.instruction.name}", byte_text(found.byte_size)]
        if fusion:
            parts.append(f"fused into {fusion.name}")
        elif found.computation is not self.module.entry:
            parts.append(f"in {found.computation.name}")
        return [*parts, f"at {found.source}"] if found.source else parts

    def _lines(self, group: list[Movement]) -> Iterator[str]:
        first = group[0]
        op, title = first.instruction, self._title(first, first.fusion)
        if first.runs != 1 or first.in_branch or first.in_open_loop:
            times = "once" if first.runs == 1 else f"{first.runs:,} times"
            title.append(f"runs at most {times}" if first.in_branch else f"runs {times}")
            if first.in_open_loop:
                title[-1] += " on each trip of a loop of unknown length"
        yield ", ".join(title)
        yield f"    {op.opcode} of {op.operands[0].name}: {first.before} -> {first.after}"
        yield from (f"    {line}" for line in reasons(first))
        yield from (f"    {line}" for line in first.advice.splitlines())
        if len(group) > 1:
            yield f"    {_alike(group)}. Together: {total_text(group, byte_text)}."

    def _padding_lines(self, group: list[Padding]) -> Iterator[str]:
        first, stored = group[0], group[0].shape.byte_size
        yield ", ".join(self._title(first))
        yield f"    {first.shape} takes {stored / (stored - first.byte_size):.2f}x its values"
        if first.tightest:
            yield f"    {first.tightest} would save {byte_text(stored - first.tightest.byte_size)}."
        if len(group) > 1:
            yield f"    {_alike(group)}. Together: {byte_text(len(group) * first.byte_size)}."

    def to_dict(self) -> dict[str, Any]:
        """Return data for JSON. Instructions and computations are names; shapes and layouts, text.

        >>> module = hlo.parse('''HloModule m, is_scheduled=true
        ... ENTRY main { x = f32[2,3]{1,0} parameter(0)  y = f32[2,3]{0,1} copy(x) }''')
        >>> hlo.explain(module).to_dict()["moved_bytes"]
        24
        """
        return {
            "module": self.module.name,
            "is_reassigned": self.is_reassigned,
            "moved_bytes": self.moved_bytes,
            "total_bytes": self.total_bytes,
            "movements": plain(self.movements),
            "paddings": plain(self.paddings),
        }

    def to_dot(self) -> str:
        """Draw the module for Graphviz, with the movements and their origins marked.

        >>> module = hlo.parse('''HloModule m, is_scheduled=true
        ... ENTRY main { x = f32[2,3]{1,0} parameter(0)  y = f32[2,3]{0,1} copy(x) }''')
        >>> hlo.explain(module).to_dot().startswith("digraph")
        True
        """
        return drawing(self.module, self.movements)

    def __str__(self) -> str:
        return self.to_string()

    def __repr__(self) -> str:
        return f"<Explanation of {len(self.movements)} movements, {len(self.paddings)} paddings>"


def movement_groups(movements: Iterable[Movement]) -> list[list[Movement]]:
    """Group the movements that repeat in every layer, where only numbers in names differ."""

    def likeness(each: Movement) -> tuple[object, ...]:
        texts = [each.reason, *(demand.text for demand in each.demands)]
        unnumbered = tuple(_LAYOUT_OR_NUMBER.sub(r"\1", text) for text in texts)
        runs = each.runs, each.in_branch, each.in_open_loop
        shapes = each.before, each.after, each.byte_size
        return each.kind, each.instruction.opcode, shapes, each.source, runs, unnumbered

    groups = grouped(movements, likeness)
    return sorted(groups, key=lambda group: -len(group) * group[0].byte_size * (group[0].runs or 1))


def _padding_groups(paddings: Iterable[Padding]) -> list[list[Padding]]:
    groups = grouped(paddings, lambda each: (each.shape, each.source))
    return sorted(groups, key=lambda group: -len(group) * group[0].byte_size)


def _alike(group: list[Movement] | list[Padding]) -> str:
    return f"The same goes for {some([each.instruction.name for each in group[1:]])}"


def _rest(groups: Sequence[Sized], limit: int | None) -> list[list[str]]:
    """Return a section that counts the findings beyond the limit, if there are any."""
    count = 0 if limit is None else sum(map(len, groups[limit:]))
    return [[f"  and {count:,} more"]] if count else []


def reasons(movement: Movement) -> Iterator[str]:
    if movement.reason:
        yield f"because {movement.reason}"
    is_plain = movement.instruction.opcode.startswith("copy")
    if movement.dimensions is not None and not is_plain:
        yield f"on the axes of [{','.join(map(str, movement.dimensions))}],"
    for label, demand in zip(("because", "    but"), movement.demands, strict=False):
        trail = ", ".join(step.name for step in demand.trail)
        yield f"{label} {demand.text} (through {trail})" if trail else f"{label} {demand.text}"
    if movement.repeats:
        yield f"It repeats %{movement.repeats.name}."


def explanation_tables(explanation: Explanation) -> Iterator[Table]:
    yield Table(
        "Copies, transposes and reshapes that move data",
        ("in all", "each", "alike", "runs", "kind", "instruction", "source", "why"),
        [
            (
                size(total_bytes(group)),
                size(first.byte_size),
                number(len(group)),
                runs_cell(first),
                first.cause or first.kind,
                f"{first.instruction.name}\n{first.before}\n-> {first.after}",
                first.source,
                "\n".join(filter(None, [*map(str.strip, reasons(first)), first.advice])),
            )
            for group in movement_groups(explanation.movements)
            for first in group[:1]
        ],
    )
    yield Table(
        "Padded buffers",
        ("padding", "each", "alike", "instruction", "shape", "smallest", "source"),
        [
            (
                size(len(group) * first.byte_size),
                size(first.byte_size),
                number(len(group)),
                first.instruction.name,
                str(first.shape),
                str(first.tightest or ""),
                first.source,
            )
            for group in _padding_groups(explanation.paddings)
            for first in group[:1]
        ],
    )
