"""Find the scans that read an array slice by slice, update each slice, and stack them again.

A decoding loop does that to its cache when the cache is among the scan's inputs and outputs. The
old array and the new one are then both in memory, and every slice is copied.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xlarray.hlo.analysis.calls import CallGraph
from xlarray.hlo.analysis.provenance import Place, Provenances
from xlarray.hlo.ir import Instruction
from xlarray.shape.shape import Shape

CARRY_IT = (
    "Put the whole array in the scan's carry, scan over jnp.arange(layers), update it with "
    "cache = cache.at[layer, ...].set(new), and donate it."
)


class Restacking(NamedTuple):
    loop: Instruction
    shape: Shape
    """The shape of the whole array."""
    source: str | None
    """The line of the scan."""

    @property
    def reason(self) -> str:
        scan = f"the scan at {self.source}" if self.source else self.loop.name
        array = self.shape.without_layout()
        return f"{scan} reads {array} slice by slice, and stacks the updated slices in a new array"


def find_restackings(calls: CallGraph, provenances: Provenances) -> Iterator[Restacking]:
    for loop in calls.home:
        if loop.opcode != "while":
            continue
        body = loop.callee("body")
        for index, shape in enumerate(loop.shape.elements):
            member = Place(body.root, body, (index,))
            if shape.rank > 1 and _is_restacked(provenances, member, shape):
                yield Restacking(loop, shape, calls.module.source_of(loop))


def _is_restacked(provenances: Provenances, member: Place, shape: Shape) -> bool:
    *before, (update, computation, _) = provenances.trail(member)
    if update.opcode not in ("dynamic-update-slice", "scatter"):
        return False
    return any(map(provenances.is_stacking, before)) and any(
        op.opcode == "dynamic-slice" and op.operands[0].shape.dimensions == shape.dimensions
        for op, _, _ in provenances.trail(Place(update.operands[0], computation))
    )
