"""`collectives` and `flops`."""

from collections.abc import Sequence

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.collectives import Collective, find_collectives
from xlarray.hlo.analysis.flops import find_products
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.ir import Module
from xlarray.hlo.report.tables import (
    Figure,
    Table,
    grouped,
    runs_cell,
    size,
    size_text,
    total_bytes,
    total_text,
)
from xlarray.shape.arguments import counted, numbers
from xlarray.shape.sharding.mesh import NamedMesh


def collectives(module: Module) -> list[Collective]:
    """List the instructions that send data between devices, by falling bytes times runs.

    Args:
        module: one from after partitioning, since before that only those of a `shard_map` exist.

    Each has its `instruction`, `kind`, `groups`, mesh `axes`, `byte_size`, `runs` and `source`.

    >>> module = hlo.parse('''HloModule m, replica_count=4 ENTRY main { x = f32[2] parameter(0)
    ...   y = f32[4] all-gather(x), dimensions={0}, replica_groups=mesh['a'=2,'b'=2] {'a'} }''')
    >>> [(each.kind, each.groups, each.axes, each.byte_size) for each in hlo.collectives(module)]
    [('all-gather', ((0, 2), (1, 3)), ('a',), 16)]
    """
    return collectives_of(Analysis(module))


def collectives_of(analysis: Analysis, mesh: NamedMesh | None = None) -> list[Collective]:
    return sorted(find_collectives(analysis.calls, mesh), key=lambda c: -c.byte_size * c.runs)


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


def collective_groups(found: Sequence[Collective]) -> list[list[Collective]]:
    """Those that differ only in their instruction, as in each layer of a model."""
    groups = grouped(found, lambda each: each[1:])
    return sorted(groups, key=lambda group: -total_bytes(group))


def collectives_summary(found: Sequence[Collective]) -> list[str]:
    if not found:
        return ["No instruction sends data between devices."]
    kinds = sorted(grouped(found, lambda each: each.kind), key=lambda group: -total_bytes(group))
    return [
        f"{counted(len(found), 'collective')}, whose results on a device take {total_text(found)}",
        *(f"  {len(group):,} {group[0].kind}: {size_text(total_bytes(group))}" for group in kinds),
    ]


def collectives_table(found: Sequence[Collective]) -> Table:
    return Table(
        "Collectives, costliest first",
        ("in all", "each", "alike", "runs", "kind", "axes", "groups", "instruction", "source"),
        [
            (
                size(total_bytes(group)),
                size(first.byte_size),
                Figure(len(group), f"{len(group):,}"),
                runs_cell(first),
                first.kind,
                ",".join(first.axes or ()),
                _groups_text(first.groups, first.kind in ("collective-permute", "send")),
                first.instruction.name,
                first.source,
            )
            for group in collective_groups(found)
            for first in group[:1]
        ],
    )


def _groups_text(groups: Groups, are_pairs: bool) -> str:
    """`2 of 4: {0-3} {4-7}`, or `3 pairs: 0>1 1>2 ...`."""
    if are_pairs:
        title, texts = (
            counted(len(groups), "pair"),
            [">".join(map(str, pair)) for pair in groups[:2]],
        )
    else:
        sizes = numbers(sorted(set(map(len, groups))))
        title, texts = (
            f"{len(groups):,} of {sizes}",
            [f"{{{numbers(group)}}}" for group in groups[:2]],
        )
    return " ".join([f"{title}:", *texts, "..." if len(groups) > 2 else ""]).rstrip()
