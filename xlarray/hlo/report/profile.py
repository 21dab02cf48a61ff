"""All that is known of one module, and the few findings that matter most."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.collectives import Collective
from xlarray.hlo.analysis.flops import Product, find_products
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.formats import dump_files
from xlarray.hlo.ir import Module
from xlarray.hlo.report import explanation, memory, traffic
from xlarray.hlo.report.tables import UNKNOWN, plain, size_text, total_bytes, total_text
from xlarray.shape.arguments import counted, some

_MOST_FINDINGS = 5


class Finding(NamedTuple):
    topic: str
    """The part of the page that has more: memory, collectives or copies."""
    byte_size: int
    text: str
    advice: str = ""


class Profile:
    def __init__(self, module: Module | Analysis, path: Path | None = None) -> None:
        """The files beside `path` may tell what the module does not."""
        self.analysis = module if isinstance(module, Analysis) else Analysis(module)
        self.module, self.path = self.analysis.module, path

    @cached_property
    def memory(self) -> memory.MemoryUse:
        return memory.memory_of(
            self.analysis, dump_files.assigned_bytes(self.path) if self.path else None
        )

    @cached_property
    def collectives(self) -> list[Collective]:
        return traffic.collectives_of(
            self.analysis, dump_files.mesh_of(self.path) if self.path else None
        )

    @cached_property
    def explanation(self) -> explanation.Explanation:
        return explanation.explanation_of(self.analysis)

    @cached_property
    def products(self) -> list[Product]:
        return list(find_products(self.analysis.calls))

    @property
    def constant_bytes(self) -> int:
        """They are those of every memory space, and the tables inside fusions and reducers."""
        inner = (
            array
            for computation in self.analysis.calls.runs
            if computation not in self.analysis.flows
            for op in computation.instructions
            if op.opcode == "constant"
            for array in arrays(op.shape)
            if array.rank
        )
        uses = self.memory, *self.memory.other_spaces
        return sum(use.constant_bytes for use in uses) + sum(map(stored_bytes, inner))

    @property
    def totals(self) -> dict[str, int]:
        return {
            "peak_bytes": self.memory.peak_bytes,
            "copied_bytes": total_bytes(self.explanation.movements),
            "collective_bytes": total_bytes(self.collectives),
            "flops": sum(product.flops or 0 for product in self.products),
        }

    @property
    def caveats(self) -> list[str]:
        found = [] if self.module._is_scheduled else [memory.UNSCHEDULED]
        if self.explanation.is_reassigned:
            found.append(explanation.REASSIGNED)
        if unknown := [each.instruction for each in self.products if each.flops is None]:
            names = dict.fromkeys(op.string("custom_call_target", op.opcode) for op in unknown)
            found.append(
                f"The flops leave out {counted(len(unknown), 'call')} of {some([*names])}."
            )
        runs = self.analysis.calls.runs.values()
        if any(each.in_branch for each in runs):
            found.append("Totals count every branch as taken.")
        if any(each.in_open_loop for each in runs):
            found.append("Totals count one trip of each loop of unknown length.")
        return found

    @cached_property
    def findings(self) -> list[Finding]:
        """The peak, and then the largest of the things that might be changed."""
        use = self.memory
        text = f"Memory peaks at {size_text(use.peak_bytes)}, at {use.peak_instruction.name}."
        if line := next((each for each in memory.by_line(use) if each.source != UNKNOWN), None):
            text += f" Of that, {size_text(line.byte_size)} is from {line.source.strip('()')}."
        others = sorted(self._candidates(), key=lambda finding: -finding.byte_size)
        matter = [finding for finding in others if 100 * finding.byte_size > use.peak_bytes]
        return [Finding("memory", use.peak_bytes, text), *matter][:_MOST_FINDINGS]

    def _candidates(self) -> Iterator[Finding]:
        use = self.memory
        if use.donations:
            saved = use.peak_bytes - use.donated_peak_bytes
            text = f"Results take {size_text(saved)} of the peak that arguments could give them."
            yield Finding("memory", saved, text, memory.donation_advice(use))
        if use.padding_bytes:
            worst = max(use.buffers, key=lambda buffer: buffer.padding_bytes)
            text = f"{size_text(use.padding_bytes)} of the peak is padding."
            advice = f"The most is in {worst.instruction.name}: see xlarray shape '{worst.shape}'"
            yield Finding("memory", use.padding_bytes, text, advice)
        for alike in traffic.collective_groups(self.collectives)[:1]:
            first = alike[0]
            over = f" over {','.join(first.axes)}" if first.axes else ""
            subject = counted(len(alike), first.kind) + over + _at(first.source)
            text = f"Collectives give each device {total_text(self.collectives)}."
            text += f" Of that, {size_text(total_bytes(alike))} is from {subject}."
            yield Finding("collectives", total_bytes(self.collectives), text)
        groups = explanation.movement_groups(self.explanation.movements)
        for kind, (one, many) in _COPIES.items():
            if group := next((group for group in groups if group[0].kind == kind), None):
                copy = group[0]
                subject = f"{counted(len(group), one, many)} of {copy.before}{_at(copy.source)}"
                why = f", because {copy.reason}" if copy.reason else ""
                text = f"{subject}: {total_text(group)}{why}."
                yield Finding("copies", total_bytes(group), text, explanation.remedy(copy))

    def to_dict(self) -> dict[str, Any]:
        return {
            "module": self.module.name,
            **self.totals,
            "findings": plain(self.findings),
            "caveats": self.caveats,
            "memory": self.memory.to_dict(),
            "collectives": plain(self.collectives),
            "explanation": self.explanation.to_dict(),
        }


_COPIES = {
    "layout": ("change of layout", "changes of layout"),
    "memory": ("transfer", "transfers"),
    "plain": ("copy", "copies"),
}


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""
