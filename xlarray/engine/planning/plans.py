"""A copy plan is an immutable, printable value.

Long runs go directly from source to target. Any other copy is cut into blocks that stay in cache,
each of rows x columns x one unit:

- The *unit* is the innermost stretch of the target, if a vector kernel can fill it: a contiguous
  run, every k-th cell of one, or a few runs interleaved. Otherwise it is a single cell.
- The *columns* are the loops that continue it in the target, so a row is written in one piece.
- The *rows* are the loops that stay close in the source, so its cache lines are used up at once.

The *layers* are one more loop, along which the next block lies. A block may have several of them,
if each is a small matrix that continues the one before.

A *cell* is what a gatherer moves: one element, or a short run that both sides keep together.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from xlarray.engine.planning.loops import Loop, iterations
from xlarray.engine.planning.processor import Processor
from xlarray.engine.planning.routes import ConversionStep
from xlarray.kernels.formats import Format
from xlarray.kernels.program import GRANULE, LINE, Tile


class Packing(NamedTuple):
    """Each field has the bits of a stored element if that side is packed, or else 0."""

    source: int = 0
    target: int = 0


UNPACKED = Packing()


class Traffic(Enum):
    """A copy's source and target are each expected in cache or in main memory."""

    CACHED = auto()
    FETCHING = auto()  # the source is in memory, and the target stays in cache
    STREAMING = auto()  # both are in memory
    BY_SIZE = auto()  # for the planner to judge


class Gatherer(NamedTuple):
    """A gatherer names a gathering kernel in `kernels.copying`, and says what it is
    compiled for.
    """

    name: str
    arguments: tuple[int, ...]
    step: int = 0  # elements between the runs of an interleaved unit, or those of a packed one

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.arguments))})"


class Extent(NamedTuple):
    """Loops, innermost first, whose iterations are dealt out to blocks."""

    loops: tuple[Loop, ...] = ()
    share: int = 1
    least: int = 1  # a shorter remainder joins the block before

    @property
    def total(self) -> int:
        return iterations(self.loops)

    @property
    def blocks(self) -> int:
        return max(1, (self.total + self.share - self.least) // self.share)

    @property
    def largest(self) -> int:
        return max(min(self.share, self.total), self.total - (self.blocks - 1) * self.share)

    @property
    def inside(self) -> int:
        """Count the loops along which a block extends."""
        starts = itertools.accumulate((loop.length for loop in self.loops), operator.mul, initial=1)
        return min(sum(start < self.largest for start in starts), len(self.loops))

    def __str__(self) -> str:
        return f"{self.largest} of {' < '.join(map(str, self.loops)) or 1}"


class CopyPlan(NamedTuple):
    source: Format
    target: Format
    packing: Packing
    conversions: tuple[ConversionStep, ...]
    processor: Processor
    traffic: Traffic
    gatherer: Gatherer | None  # none for a direct copy
    unit: Extent
    outer: tuple[Loop, ...]
    columns: Extent = Extent()
    rows: Extent = Extent()
    unit_elements: int = 1  # elements in one iteration of the unit's loop
    overlap: int = 0  # columns gathered beyond a block's own; see `kernels.copying.staging`
    spacing: int = 1  # between the target's elements within a row
    layers: Extent = Extent()

    @property
    def streaming(self) -> bool:
        return self.traffic is Traffic.STREAMING

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.unit, self.columns, self.rows, self.layers

    @property
    def elements(self) -> int:
        inside = math.prod(extent.total for extent in self.extents)
        return self.unit_elements * inside * iterations(self.outer)

    @property
    def blocks(self) -> int:
        return math.prod(extent.blocks for extent in self.extents) * iterations(self.outer)

    @property
    def row_elements(self) -> int:
        return self.unit_elements * self.unit.largest * (self.columns.largest + self.overlap)

    @property
    def rows_adjoin(self) -> bool:
        """Return whether each row ends where the next begins in the target."""
        return bool(self.rows.loops) and self.rows.loops[0].target == self.row_elements

    @property
    def stretch_elements(self) -> int:
        """Count the elements that are stored as one run, because their rows adjoin."""
        count = self.row_elements
        for loop in self.rows.loops:
            if loop.target != count:
                break
            count *= loop.length
        return count

    @property
    def is_one_stretch(self) -> bool:
        """Return whether each block is contiguous in the target, and staged in the same order."""
        loops, count = self.rows.loops, self.row_elements
        if not (loops and self.unit.blocks == self.columns.blocks == self.spacing == 1):
            return False
        if self.rows.blocks > 1 and self.rows_repeat != self.rows.share * count:
            return False
        for loop in sorted(loops, key=lambda loop: loop.target):
            if loop.target != count:
                return False
            count *= loop.length
        return len(loops) == 1 or self.has_short_stretches

    @property
    def has_short_stretches(self) -> bool:
        return self.stretch_elements * self.target.size < self.processor.shortest_streamed_bytes

    @property
    def rows_repeat(self) -> int:
        """Return the target stride between blocks along the rows, or 0 if their rows differ."""
        if not self.rows.loops:
            return 0
        steps, rest = divmod(self.rows.share, iterations(self.rows.loops[:-1]))
        return 0 if rest else steps * self.rows.loops[-1].target

    @property
    def widest(self) -> int:
        """Return the bytes of an element in the widest format that a batch passes through."""
        return max([self.source.size, *(step.target.size for step in self.conversions)])

    @property
    def pitch(self) -> int:
        """Return the distance in elements from row to row in scratch memory."""
        line = max(LINE // self.source.size, 1)
        if self.rows_adjoin or self.is_one_stretch or self.row_elements < 2 * line:
            return self.row_elements
        return _spread(self.row_elements, line)

    @property
    def stage_bytes(self) -> int:
        rows = min(self.batch + self.rows.least, self.rows.largest)
        return (self.layers.largest * rows * self.pitch + GRANULE) * self.widest

    @property
    def is_staged(self) -> bool:
        """Return whether blocks are gathered into scratch memory, not straight to the target."""
        rows_alias = (
            self.unit.total == 1
            and self.columns.least * self.unit_elements * self.target.size < LINE
            and self.elements * self.target.size > self.processor.core_cache_bytes
            and any(
                loop.target * self.target.size % self.processor.aliasing_bytes == 0
                for loop in self.rows.loops[:1]
            )
        )
        changes = bool(self.conversions) or self.packing.target > 0
        return self.streaming or changes or self.spacing > 1 or rows_alias

    @property
    def misalignment(self) -> int:
        """Return a multiple of `LINE` if all rows of all blocks are aligned like the first."""
        strides = (loop.target for loop in (*self.rows.loops, *self.layers.loops, *self.outer))
        return math.gcd(self.columns.share * self.unit_elements, *strides) * self.target.size

    @property
    def prefetches(self) -> bool:
        """Return whether each column is a stretch of the source that is worth prefetching."""
        span = self.unit.largest * self.unit.loops[0].source
        close = max(span, LINE // self.source.size)
        return (
            self.traffic is not Traffic.CACHED
            and not self.packing.source
            and self.layers.share == 1  # else a block is a few stretches, which need no help
            and span > 0
            and all(0 <= loop.source <= close for loop in self.rows.loops[:1])
        )

    @property
    def span_columns(self) -> int:
        """Count the columns that are prefetched as one span, or return 0 for no prefetching.

        A span is one column, or all of a short first loop that leaves no gaps.
        """
        if not self.prefetches:
            return 0
        if len(self.columns.loops) < 2:
            return 1
        (unit,), first = self.unit.loops, self.columns.loops[0]
        span = unit.length * unit.source * self.rows.largest
        is_dense = 0 < first.source <= span + LINE // self.source.size
        return first.length if is_dense and 4 * first.length <= self.columns.largest else 1

    @property
    def tile(self) -> Tile | None:
        if self.gatherer is None or self.gatherer.name != "transposed":
            return None
        return Tile(*self.gatherer.arguments[:3])

    @property
    def piece(self) -> Tile:
        """Return the part of a tile that is in registers at a time."""
        assert self.gatherer is not None
        _, _, width, columns, rows = self.gatherer.arguments
        return Tile(columns, rows, width)

    @property
    def streams_tiles(self) -> bool:
        """Return whether a tile's rows are whole lines of the target, and need no staging."""
        return (
            self.tile is not None
            and self.streaming
            and not self.conversions
            and self.piece.columns * self.piece.width == self.piece.rows * self.piece.width == LINE
            and self.misalignment % LINE == self.columns.total % self.tile.columns == 0
        )

    @property
    def columns_alias(self) -> bool:
        return aliases(self.columns.loops, self.source, self.processor)

    @property
    def rows_first(self) -> bool:
        """Return whether the next block continues this one's columns, and not its rows.

        The block beside needs no new table of rows, and shares the overlap. But if columns alias,
        it would be prefetched into the sets of the cache that this block is using.
        """
        return self.tile is None or (self.columns_alias and self.traffic is not Traffic.CACHED)

    @property
    def aligns(self) -> bool:
        """Return whether to skip to an aligned row. All columns must start alike within a line.

        NumPy's arrays start 16 bytes into a line. A load that straddles two lines brings both in,
        and if columns alias, the second is gone before the next tile wants it.
        """
        return (
            self.tile is not None
            and not (self.rows_adjoin and self.streaming)
            and not self.is_single_batch
            and (self.streaming or self.columns_alias)
            and self.rows.largest >= 16 * self.rows.least
            and (self.rows.least * self.tile.width).bit_count() == 1
            and all(loop.source * self.source.size % LINE == 0 for loop in self.columns.loops)
        )

    @property
    def is_single_batch(self) -> bool:
        """Return whether a block is contiguous in the target only as a whole."""
        return self.is_one_stretch and (len(self.rows.loops) > 1 or self.layers.share > 1)

    @property
    def batch(self) -> int:
        """Count the rows to gather, convert and store at a time."""
        if self.tile is None or not self.is_staged or self.is_single_batch:
            return self.rows.largest
        # A tile of bytes has so many rows that a larger batch only crowds the cache.
        is_larger = self.streaming and self.tile.width > 1
        size = self.processor.streamed_batch_bytes if is_larger else self.processor.batch_bytes
        rows, multiple = max(size // (self.pitch * self.widest), 1), self.rows.least
        if self.rows_adjoin:
            # They are stored as one, and a break in them would leave a partial line.
            multiple = max(multiple, LINE // math.gcd(self.pitch * self.target.size, LINE))
        return min(rows + -rows % multiple, self.rows.largest)

    def __str__(self) -> str:
        steps = [str(self.gatherer or "direct")]
        steps += [f"convert to {step.target.bits} bits" for step in self.conversions]
        if self.packing.target:
            steps.append("pack")
        else:
            steps.append("stream" if self.streaming else "store")
        parts = {
            "unit": self.unit,
            "columns": self.columns,
            "rows": self.rows,
            "layers": self.layers,
        }
        lines = [f"{name:8} {extent}" for name, extent in parts.items() if extent.loops]
        if self.outer:
            lines.append(f"{'outer':8} {' < '.join(map(str, self.outer))}")
        return "\n  ".join([", ".join(steps), *lines])


def aliases(columns: Sequence[Loop], source: Format, processor: Processor) -> bool:
    return any(loop.source * source.size % processor.aliasing_bytes == 0 for loop in columns[:1])


def _spread(count: int, line: int) -> int:
    """Round up to an odd number of lines, a stride that uses all sets of the cache."""
    return (-(-count // line) | 1) * line
