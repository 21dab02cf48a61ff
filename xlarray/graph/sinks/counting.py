"""Count the elements whose bits lie in some ranges, on their own or on the way to a sink."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xlarray.engine import budgets
from xlarray.engine.buffers import Buffer
from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source, Stage
from xlarray.graph.plans import Structure, number_of, planned, structure_of
from xlarray.graph.rewrites import transposed
from xlarray.kernels.formats import Format, Kind, Specials
from xlarray.kernels.primitives.records import WordTable

if TYPE_CHECKING:
    from xlarray.engine.execution.schedules import Place, Schedule
    from xlarray.graph.lowering.blocks import Blocks, Located
    from xlarray.graph.lowering.steps import Lowering


class Range(NamedTuple):
    """An element is in range if its masked bits, as a signed number, are from `low` to `high`.

    The default range is empty.
    """

    mask: int = 0
    low: int = 1
    high: int = 0

    @classmethod
    def of_nans(cls, form: Format) -> Range:
        if form.specials is Specials.NONE:
            return cls()
        if form.specials is Specials.IEEE:
            return cls(form.magnitude_mask, form.largest_code + 2, form.magnitude_mask)
        mask = form.magnitude_mask if form.specials is Specials.FN else -1
        return cls(mask, form.nan_code, form.nan_code)

    @classmethod
    def not_finite(cls, form: Format) -> Range:
        if form.specials is Specials.IEEE:
            return cls(form.magnitude_mask, form.largest_code + 1, form.magnitude_mask)
        return cls.of_nans(form)

    @classmethod
    def near_zero(cls, form: Format, steps: int) -> Range:
        """Cover the codes at most `steps` from zero, including a NaN that has the bits of -0."""
        if form.kind is not Kind.FLOAT:
            return cls(-1, -steps if form.kind is Kind.SIGNED else 0, steps)
        return cls() if form.specials is Specials.FNU else cls(form.magnitude_mask, 0, steps)


def count(node: Node, *ranges: Range) -> list[int]:
    """Count the elements of a ready node that lie in each range."""
    tallies = np.zeros(len(ranges), np.int64)
    structure, buffers = structure_of([node])
    _counting(structure, ranges).run(buffers, [Buffer.borrow(tallies)])
    return tallies.tolist()


def tallied(
    node: Node, ranges: tuple[Range, ...], band: Band, judge: Callable[..., object]
) -> Node:
    """Count a ready node while its blocks are in cache, and review the band with those counts."""
    if isinstance(node, Source):  # a sink may take a source as it is, without running a stage
        band.review(lambda: judge(*count(node, *ranges)))
        return node
    tallies = np.zeros(len(ranges), np.int64)
    band.review(lambda: judge(*tallies.tolist()))
    return _Tallied(node.element_type, node.dimensions, (node, Source.of_numbers(tallies)), ranges)


@dataclass(frozen=True, eq=False)
class _Tallied(Stage):
    ranges: tuple[Range, ...]

    def find_access(self) -> Access:
        return self.operands[0].access

    def write(self, lowering: Lowering, blocks: Blocks, target: Located, saturate: bool) -> None:
        from xlarray.engine.execution.schedules import Place

        values, tallies = self.operands
        block = _tally(lowering, values, blocks, self.ranges, Place.in_buffer(number_of(tallies)))
        lowering.copy(blocks, block, target, saturate)


@planned
def _counting(structure: Structure, ranges: tuple[Range, ...]) -> Schedule:
    from xlarray.engine.execution.schedules import Place
    from xlarray.graph.lowering.steps import Region, lower

    (given,) = structure.nodes()
    node = transposed(given, given.access.minor_to_major[::-1])

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        _tally(lowering, node, blocks, ranges, Place.extra(0))

    region = Region([node], emit, block_bytes=budgets.BLOCK_BYTES)  # reread for each range
    return lower([region], node.size * node.format.size)


def _tally(
    lowering: Lowering, node: Node, blocks: Blocks, ranges: tuple[Range, ...], tallies: Place
) -> Located:
    from xlarray.engine.execution.schedules import SCRATCH
    from xlarray.kernels.scanning.compare import Ranges, counter

    block, kernel = lowering.dense(node, blocks), counter(node.format.size).address
    listed = Ranges(count=len(ranges), table=WordTable(word for one in ranges for word in one))
    lowering.call(blocks.numbers, kernel, listed, block.place, blocks.size, tallies, SCRATCH)
    return block
