"""`collectives` lists what a module sends between devices, and `flops` counts its arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.collectives import Collective, awaits_partitioning, find_collectives
from xlarray.hlo.analysis.flops import find_products
from xlarray.hlo.analysis.op_names import unnumbered
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.formats import dump_files
from xlarray.hlo.ir import Module
from xlarray.hlo.report.breakdown import Charge, breakdown_tables, scope_names
from xlarray.hlo.report.tables import Table, grouped, hedged, number, runs_cell, size
from xlarray.shape.arguments import counted, numbers
from xlarray.shape.text.figures import size_text


def collectives(module: Module) -> list[Collective]:
    """List the instructions that send data between devices, by falling `sent_bytes` times `runs`.

    Args:
        module: one from after partitioning. An earlier one is refused if it has shardings.

    Each has its `instruction`, `kind`, `groups`, mesh `axes`, `byte_size`, `source` and `scope`.

    >>> module = hlo.parse('''HloModule m, replica_count=4 ENTRY main { x = f32[2] parameter(0)
    ...   y = f32[4] all-gather(x), dimensions={0}, replica_groups=mesh['a'=2,'b'=2] {'a'} }''')
    >>> [(each.kind, each.groups, each.axes, each.sent_bytes) for each in hlo.collectives(module)]
    [('all-gather', ((0, 2), (1, 3)), ('a',), 8)]
    """
    return collectives_of(Analysis(module))


def collectives_of(analysis: Analysis, path: Path | None = None) -> list[Collective]:
    """List the collectives, costliest first. The files beside `path` may name the mesh's axes."""
    if awaits_partitioning(analysis.module):
        raise InvalidValueError(unpartitioned(path))
    found = find_collectives(analysis, dump_files.mesh_of(path) if path else None)
    return sorted(found, key=lambda each: -each.sent_bytes * each.runs)


def unpartitioned(path: Path | None) -> str:
    """Say why a module's traffic is unknown, and name the module that would show it."""
    later = dump_files.optimized_text(path) if path else None
    compiled = "jax.jit(f).lower(*arguments).compile().as_text()"
    other = later.name if later else f"a dump's *after_optimizations.txt, or {compiled}"
    return f"XLA has yet to partition this module, so what it will send is unknown; use {other}"


def flops(module: Module) -> int:
    """Count the multiplications and additions of a module's dots and convolutions, on one device.

    Args:
        module: from any stage. Calls of cuBLAS's products and cuDNN's convolutions count too,
            but no other library's kernels.

    Each counts as often as it runs. Every branch is taken, and a loop of unknown length runs once.

    >>> hlo.flops(hlo.parse('''ENTRY main { x = f32[3,4] parameter(0)
    ...   y = f32[3,3] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1} }'''))
    72
    """
    return sum(product.flops or 0 for product in find_products(Analysis(module).calls))


def sent_bytes(found: Iterable[Collective]) -> int:
    return sum(each.sent_bytes * each.runs for each in found)


def sent_text(found: Sequence[Collective]) -> str:
    return hedged(size_text(sent_bytes(found)), found)


def traffic_charges(found: Iterable[Collective]) -> list[Charge]:
    return [
        Charge(part.sent_bytes * each.runs, part.source, part.scope, part.phase, part.caller)
        for each in found
        for part in each.parts
    ]


def collective_groups(found: Sequence[Collective]) -> list[list[Collective]]:
    """Group those that differ only in their instruction and their layer, costliest first."""

    def likeness(each: Collective) -> object:
        parts = tuple(part._replace(scope=unnumbered(part.scope)) for part in each.parts)
        _instruction, *fields = each._replace(scope=None, parts=parts)
        return tuple(fields)

    return sorted(grouped(found, likeness), key=lambda group: -sent_bytes(group))


def origin(collective: Collective) -> str | None:
    """Name a collective's line or, if XLA has combined several collectives, count theirs."""
    if len(collective.parts) == 1:
        return collective.source
    lines = {part.source for part in collective.parts}
    arrays = counted(len(collective.parts), "array")
    if len(lines) > 1:
        return f"{arrays} from {len(lines):,} lines"
    return f"{arrays} from {line}" if (line := lines.pop()) else arrays


def collectives_summary(found: Sequence[Collective]) -> list[str]:
    if not found:
        return ["No instruction sends data between devices."]
    kinds = sorted(grouped(found, lambda each: each.kind), key=lambda group: -sent_bytes(group))
    return [
        f"{counted(len(found), 'collective')}, in which a device sends {sent_text(found)}",
        *(f"  {len(group):,} {group[0].kind}: {size_text(sent_bytes(group))}" for group in kinds),
    ]


def traffic_breakdowns(found: Sequence[Collective]) -> Iterator[Table]:
    return breakdown_tables("Sent by a device", "arrays", traffic_charges(found))


def collectives_table(found: Sequence[Collective]) -> Table:
    scopes = scope_names(each.scope for each in found)
    return Table(
        "Collectives, costliest first",
        (
            *("sent in all", "sent", "result", "alike", "runs"),
            *("kind", "axes", "groups", "instruction", "scope", "source"),
        ),
        [
            (
                size(sent_bytes(group)),
                size(first.sent_bytes),
                size(first.byte_size),
                number(len(group)),
                runs_cell(first),
                first.kind,
                ",".join(first.axes or ()),
                _groups_text(first.groups, first.kind in ("collective-permute", "send")),
                first.instruction.name,
                first.scope and scopes[first.scope],
                origin(first),
            )
            for group in collective_groups(found)
            for first in group[:1]
        ],
    )


def _groups_text(groups: Groups, are_pairs: bool) -> str:
    """Summarise groups as `2 of 4: {0-3} {4-7}`, and pairs as `3 pairs: 0>1 1>2 ...`."""
    if are_pairs:
        title = counted(len(groups), "pair")
        texts = [">".join(map(str, pair)) for pair in groups[:2]]
    else:
        sizes = numbers(sorted(set(map(len, groups))))
        title = f"{len(groups):,} of {sizes}"
        texts = [f"{{{numbers(group)}}}" for group in groups[:2]]
    return " ".join([f"{title}:", *texts, "..." if len(groups) > 2 else ""]).rstrip()
