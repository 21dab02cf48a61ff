"""A `Profile` gathers every report on one module, and the few findings that matter most.

`explanation` is imported on first use: it loads all of `layouts/`, which `hlo memory` never needs.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.collectives import Collective, awaits_partitioning
from xlarray.hlo.analysis.flops import Product, find_products
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.ir import Module
from xlarray.hlo.report import memory, traffic
from xlarray.hlo.report.advice import Finding
from xlarray.hlo.report.breakdown import Charge, breakdowns
from xlarray.hlo.report.buffers import charge_of
from xlarray.hlo.report.tables import plain, total_bytes, total_text
from xlarray.shape.arguments import counted, some
from xlarray.shape.text.figures import size_text

if TYPE_CHECKING:
    from xlarray.hlo.report.explanation import Explanation


class Profile:
    def __init__(
        self, module: Module | Analysis, path: Path | None = None, assigned_bytes: int | None = None
    ) -> None:
        """The files beside `path` may supply the mesh's names, and a later stage to point to."""
        self.analysis = module if isinstance(module, Analysis) else Analysis(module)
        self.module, self.path, self._assigned_bytes = self.analysis.module, path, assigned_bytes

    @cached_property
    def memory(self) -> memory.MemoryUse:
        return memory.memory_of(self.analysis, self._assigned_bytes)

    @cached_property
    def collectives(self) -> list[Collective] | None:
        """Return the collectives, or None if XLA has yet to partition the module."""
        if awaits_partitioning(self.module):
            return None
        return traffic.collectives_of(self.analysis, self.path)

    @cached_property
    def explanation(self) -> "Explanation":
        from xlarray.hlo.report.explanation import explanation_of

        return explanation_of(self.analysis)

    @cached_property
    def products(self) -> list[Product]:
        return list(find_products(self.analysis.calls))

    @property
    def constant_bytes(self) -> int:
        """Return the bytes of constants in every memory space, and of tables in fusions and
        reducers.
        """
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
        """Give the main figures, as far as they are known."""
        found = {"peak_bytes": self.memory.peak_bytes}
        if self.memory.assigned_bytes is not None:
            found["assigned_bytes"] = self.memory.assigned_bytes
        found["copied_bytes"] = total_bytes(self.explanation.movements)
        if self.collectives is not None:
            found["collective_bytes"] = total_bytes(self.collectives)
            found["sent_bytes"] = traffic.sent_bytes(self.collectives)
        return found | {"flops": sum(product.flops or 0 for product in self.products)}

    @property
    def caveats(self) -> list[str]:
        from xlarray.hlo.report.explanation import REASSIGNED

        found = memory.caveats(self.module)
        if self.collectives is None:
            found.append(f"{traffic.unpartitioned(self.path)}.")
        if self.explanation.is_reassigned:
            found.append(REASSIGNED)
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
        """List the peak, what fills it, and then the traffic and the copies that matter."""
        use = self.memory
        others = sorted((*self._traffic(), *self._copies()), key=lambda each: -each.byte_size)
        matter = [finding for finding in others if 100 * finding.byte_size > use.peak_bytes]
        return [self._peak(), *use.findings, *matter]

    def _peak(self) -> Finding:
        use, liveness = self.memory, self.analysis.liveness
        step = use.timeline.index(use.peak_bytes)
        phase = self.analysis.provenances.of(*liveness.steps[step]).phase
        direction = "forward" if phase == "forward" else "backward"
        when = f", in the {direction} pass" if phase else ""
        reason = f"That much is live at once, at step {step + 1:,} of {len(use.timeline):,}."
        reason += _whose(list(map(charge_of, use.buffers)))
        text = f"Memory peaks at {size_text(use.peak_bytes)}{when}."
        return Finding("memory", use.peak_bytes, text, reason)

    def _traffic(self) -> Iterator[Finding]:
        if not self.collectives:
            return
        group = traffic.collective_groups(self.collectives)[0]
        first = group[0]
        over = f" over {','.join(first.axes)}" if first.axes else ""
        origin = f" ({text})" if (text := traffic.origin(first)) else ""
        reason = (
            f"The most, {size_text(traffic.sent_bytes(group))}, is for "
            f"{counted(len(group), first.kind)}{over}{origin}{_PURPOSES.get(first.kind, '')}."
        )
        reason += _whose(traffic.traffic_charges(self.collectives))
        text = f"Each device sends {traffic.sent_text(self.collectives)}."
        yield Finding("collectives", traffic.sent_bytes(self.collectives), text, reason)

    def _copies(self) -> Iterator[Finding]:
        from xlarray.hlo.report.explanation import movement_groups

        movements = self.explanation.movements
        # Without advice, a duplicate only fills a buffer that would have to be filled anyway.
        groups = movement_groups(
            each for each in movements if each.advice or each.cause != "duplicate"
        )
        for kind, (one, many, why) in _COPIES.items():
            if group := next((group for group in groups if group[0].kind == kind), None):
                copy = group[0]
                place = f" at {copy.source}" if copy.source else ""
                subject = f"{counted(len(group), one, many)} of {copy.before.without_layout()}"
                verb = "moves" if len(group) == 1 else "move"
                text = f"{subject}{place} {verb} {total_text(group)}."
                reason = f"That is because {copy.reason}." if copy.reason else why
                yield Finding("copies", total_bytes(group), text, reason, copy.advice)

    def to_dict(self) -> dict[str, Any]:
        return {
            "module": self.module.name,
            **dict.fromkeys(("assigned_bytes", "collective_bytes", "sent_bytes")),
            **self.totals,
            "findings": plain(self.findings),
            "caveats": self.caveats,
            "memory": self.memory.to_dict(),
            "collectives": plain(self.collectives),
            "explanation": self.explanation.to_dict(),
        }


_COPIES = {
    "layout": (
        "change of layout",
        "changes of layout",
        "The array is stored with its axes in one order, and is needed with them in another.",
    ),
    "memory": (
        "transfer",
        "transfers",
        "The array is in one kind of memory, and is needed in another.",
    ),
    "plain": ("copy", "copies", "XLA wants the same values in a second buffer."),
}
_PURPOSES = {
    "all-gather": ": an array is sharded, and each device needs all of it",
    "all-reduce": ": each device has a partial result, and needs the total",
    "all-to-all": ": an array is sharded along one axis, and is needed along another",
    "collective-permute": ": a device needs what another one holds",
    "reduce-scatter": ": each device has a partial result, and needs its shard of the total",
}


def _whose(charges: list[Charge]) -> str:
    """Name the scope or else the line with the largest share, in a sentence."""
    found, whole = breakdowns(charges), sum(each.byte_size for each in charges)
    for way, words in ("scope", "The scope"), ("source", "The line"):
        for name, count, _ in found.get(way, ()):
            if 10 * count > whole and not name.startswith("("):
                return f" {words} {name} accounts for {count / whole:.0%} of the total."
    return ""
