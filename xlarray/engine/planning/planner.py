"""The planner picks kernels and block sizes for a loop nest and two formats. It sees no data.

It simplifies the loops, then takes the first method that fits: a direct conversion, units that are
runs, interleaved runs or strided runs, a transposition in registers, and last of all single cells.
`plans` explains the terms.
"""

from __future__ import annotations

from xlarray.engine.planning.arranging import arranged
from xlarray.engine.planning.loops import Loop, iterations, simplify
from xlarray.engine.planning.plans import (
    UNPACKED,
    CopyPlan,
    Extent,
    Gatherer,
    Packing,
    Traffic,
    aliases,
)
from xlarray.engine.planning.processor import Goal, Processor
from xlarray.engine.planning.routes import ConversionStep, route
from xlarray.kernels.formats import Format, Kind
from xlarray.kernels.program import LINE, TABLE_ENTRIES, WINDOW, Tile

_SMALLEST_VECTOR = 16


def plan_copy(
    loops: tuple[Loop, ...],
    source: Format,
    target: Format,
    saturate: bool,
    processor: Processor,
    packing: Packing = UNPACKED,
    traffic: Traffic = Traffic.BY_SIZE,
) -> CopyPlan:
    """Plan a copy.

    No loop may be empty, target strides must be positive, and no target element may be written
    twice.
    """
    conversions = route(source, target, saturate)
    # Packing drops spare bits by itself, but would take a pred of 2 for false.
    drops_spare_bits = packing.source == source.bits or (
        packing.target == target.bits and target.kind is not Kind.BOOLEAN
    )
    if source == target and not saturate and drops_spare_bits:
        conversions = ()
    nest = simplify(loops)
    is_large = iterations(nest) * target.size >= processor.streaming_bytes
    if traffic is Traffic.BY_SIZE:
        traffic = Traffic.STREAMING if is_large else Traffic.CACHED
    if packing.target:
        traffic = Traffic.CACHED
    return _Planner(nest, source, target, packing, conversions, processor, traffic).plan()


class _Planner:
    def __init__(
        self,
        nest: list[Loop],
        source: Format,
        target: Format,
        packing: Packing,
        conversions: tuple[ConversionStep, ...],
        processor: Processor,
        traffic: Traffic,
    ) -> None:
        self.nest, self.source, self.target, self.processor = nest, source, target, processor
        self.packing, self.conversions, self.traffic = packing, conversions, traffic
        self.streaming = traffic is Traffic.STREAMING
        self.widest = max([source.size, *(step.target.size for step in self.conversions)])
        self.cell = 1

    @property
    def width(self) -> int:
        return self.cell * self.source.size

    def plan(self) -> CopyPlan:
        inner, *outer = self.nest
        if self.packing.source:
            gatherer = Gatherer("unpacked", (self.packing.source,), inner.source)
            return self._around_unit(gatherer, inner, 1, outer)
        if inner[1:] == (1, 1):
            is_long = inner.length * self.widest >= self.processor.shortest_direct_bytes
            if (is_long or not outer) and len(self.conversions) < 2 and not self.packing.target:
                return self._direct()
            size = inner.length * self.source.size
            if outer and outer[0].target == inner.length and (size <= 8 or size == 16):
                self.cell, self.nest = inner.length, outer
            if self.width.bit_count() > 1:  # only a tile can pad such cells to fill its lanes
                if plan := self._transposed():
                    return plan
                self.cell, self.nest = 1, [inner, *outer]
        if self._is_nearly_a_tile():
            plan = self._runs() or self._transposed() or self._interleaved() or self._strided()
        else:
            plan = self._runs() or self._interleaved() or self._strided() or self._transposed()
        return plan or self._cells()

    def _is_nearly_a_tile(self) -> bool:
        inner, processor = self.nest[0], self.processor
        is_wide_stride = processor.tiled_stride <= inner.source < _SMALLEST_VECTOR
        has_many_ways = processor.tiled_ways <= inner.length < _SMALLEST_VECTOR
        return self.width == 1 and (is_wide_stride or has_many_ways)

    def _direct(self) -> CopyPlan:
        inner, *outer = self.nest
        unit = Extent((inner,), self.processor.units.block // self.widest)
        return self._finish(None, 1, unit, Extent(), Extent(), outer)

    def _piece(self, size: int) -> int:
        """Return the bytes of the widest vector that fits in `size` bytes."""
        return min(1 << (size.bit_length() - 1), self.processor.vector_bytes)

    def _runs(self) -> CopyPlan | None:
        inner, *outer = self.nest
        if inner.source != self.cell:
            return None
        size = inner.length * self.width
        piece = self._piece(size)
        gatherer = Gatherer("short_runs" if piece < size <= 2 * piece else "runs", (piece,))
        plan = self._around_unit(gatherer, inner, self.cell, outer)
        if size < WINDOW:
            return self._shuffled(plan) or plan
        return plan

    def _interleaved(self) -> CopyPlan | None:
        ways, *outer = self.nest
        if not outer or ways.target != self.cell or ways.length * self.width > _SMALLEST_VECTOR:
            return None
        run, *outer = outer
        piece = self._piece(run.length * self.width)
        if run[1:] != (self.cell, ways.length * self.cell) or piece < _SMALLEST_VECTOR:
            return None
        if ways.length == _SMALLEST_VECTOR:
            return None
        gatherer = Gatherer("interleaved", (self.width, ways.length, piece), ways.source)
        return self._around_unit(gatherer, run, run.target, outer)

    def _strided(self) -> CopyPlan | None:
        inner, *outer = self.nest
        stride, uneven = divmod(inner.source, self.cell)
        piece = self._piece(inner.length * self.width)
        is_near = abs(stride) * self.width <= _SMALLEST_VECTOR and abs(stride) < _SMALLEST_VECTOR
        if uneven or not is_near or piece < _SMALLEST_VECTOR:
            return None
        is_plain = self.cell == inner.target == 1 and stride >= 0 and not self.conversions
        # A repeated cell needs longer runs, since it has no reads to hide their ragged ends behind.
        shortest = self.processor.shortest_direct_bytes * (1 if stride else 4)
        is_long = inner.length * self.width >= shortest
        shares_lines = any(0 < abs(loop.source) < stride for loop in outer)
        if self.streaming and is_plain and is_long and not shares_lines:
            return self._direct()
        gatherer = Gatherer(
            "strided", (self.width, stride, piece, piece == inner.length * self.width)
        )
        plan = self._around_unit(gatherer, inner, self.cell, outer)
        is_ragged = piece == WINDOW < inner.length * self.width < 2 * WINDOW
        if is_ragged:
            return self._shuffled(plan) or plan
        return plan

    def _transposed(self) -> CopyPlan | None:
        row = next((loop for loop in self.nest[1:] if loop.source == self.cell), None)
        if row is None:
            return None
        unit = self._single_cell()
        goal = {
            Traffic.CACHED: self.processor.transposing,
            Traffic.FETCHING: self.processor.fetching_transposing,
            Traffic.STREAMING: self.processor.streaming_transposing,
        }[self.traffic]
        columns, rows, outer = self._group(self.nest, unit, self.cell, row, goal)
        across, down = iterations(columns) * self.width, iterations(rows) * self.width
        if min(across, down) <= _SMALLEST_VECTOR // 2 and max(across, down) < _SMALLEST_VECTOR:
            return None
        if not columns:
            return None
        if outer and across * iterations(rows) < self.processor.smallest_layer_bytes:
            return None
        if (tiles := self._tiles(iterations(columns), iterations(rows))) is None:
            return None
        tile, piece = tiles
        if self.streaming:
            goal = self._streaming_goal(goal, columns)
        # The goals are in the format that is gathered, since only a batch takes any other.
        batches = max(iterations(rows) // (2 * tile.rows), 1)
        goal = goal._replace(
            row=goal.row * 2 if self.target.size > self.source.size else goal.row,
            block=goal.block * min(self.widest // self.source.size, batches),
        )
        gatherer = Gatherer("transposed", (*tile, *piece[:2]))
        plan = self._blocked(gatherer, unit, self.cell, columns, rows, outer, goal, tile[:2])
        size = plan.layers.largest * across * iterations(rows)
        return None if outer and size < self.processor.smallest_block_bytes // 2 else plan

    def _streaming_goal(self, goal: Goal, columns: list[Loop]) -> Goal:
        row, processor = goal.row, self.processor
        # Narrow cells make many columns, and the caches hold few that alias. A narrower target
        # should have as many columns as it would without the conversion.
        is_crowded = self.width <= 2 and aliases(columns, self.source, processor)
        if processor.shortens_rows and (is_crowded or 1 < self.target.size < self.source.size):
            row //= 2
        whole = iterations(columns) * self.cell * self.target.size
        if whole <= processor.whole_row_bytes:
            row = 2 * whole
        # Wide cells make few columns, which are long enough in a smaller block.
        return goal._replace(row=row, block=goal.block // 2 if self.width >= 4 else goal.block)

    def _tiles(self, across: int, down: int) -> tuple[Tile, Tile] | None:
        """Return the tile, and the piece of it that is in registers at a time."""
        width = self.width
        if width.bit_count() > 1:
            lane = Tile(1, 1, width).lane
            side = self._piece(min(across, down) * lane) // lane
            square = Tile(side, side, width)
            return (square, square) if side >= 4 else None
        piece = self._tile(across, down)
        is_in_place = self.traffic is Traffic.CACHED and not self.conversions
        if not is_in_place or across * width < LINE or piece.columns * width != LINE // 2:
            return piece, piece
        # Half a line that is written in place may have left the cache before its other half comes.
        # So a tile's rows are whole lines. Its loads are short, and then straddle none.
        piece = piece._replace(rows=min(piece.rows, _SMALLEST_VECTOR // width))
        return piece._replace(columns=2 * piece.columns), piece

    def _tile(self, columns: int, rows: int) -> Tile:
        """Choose a square tile if whole vectors fit both ways, or else a tall or a wide one."""
        width, side = self.width, _SMALLEST_VECTOR // self.width
        across, down = self._piece(columns * width) // width, self._piece(rows * width) // width
        if across == down >= side:
            return Tile(across, down, width)
        if down > across or across < side:
            return Tile(min(side, columns), down if down >= side else rows, width)
        return Tile(across, min(side, rows), width)

    def _cells(self) -> CopyPlan:
        gatherer, unit = Gatherer("cells", (self.width,)), self._single_cell()
        plan = self._tabulated(gatherer, unit, self.cell, self.nest, self.processor.cells)
        return self._shuffled(plan) or plan

    def _shuffled(self, plan: CopyPlan) -> CopyPlan | None:
        """Move a plan's cells by a table of shuffles, if its blocks all have the same columns."""
        processor, size = self.processor, plan.unit.total * plan.columns.total * self.width
        if not processor.shuffles_bytes or plan.columns.blocks > 1 or not plan.rows.loops:
            return None
        is_one_loop = plan.is_one_stretch and len(plan.rows.loops) == 1
        group = max(processor.shuffled_group_bytes // size, 1) if is_one_loop else 1
        # Wider cells gain only in shorter rows, where a window holds several of a chunk's.
        if size * self.width**2 > processor.longest_shuffled_bytes or plan.rows.share < 4 * group:
            return None
        loops = *plan.unit.loops, *plan.columns.loops, plan.rows.loops[0]._replace(length=group)
        span = sum((length - 1) * abs(stride) for length, stride, _ in loops) + self.cell
        if min(group * size, span * self.source.size) < WINDOW:
            return None
        return plan._replace(
            gatherer=Gatherer("shuffled", ()), rows=plan.rows._replace(least=group)
        )

    def _single_cell(self) -> Loop:
        return Loop(1, self.cell, self.nest[0].target)

    def _around_unit(
        self, gatherer: Gatherer, unit: Loop, elements: int, free: list[Loop]
    ) -> CopyPlan:
        step_bytes = elements * self.widest
        if unit.length * step_bytes <= self.processor.units.block // 4:
            is_tiny = unit.length * step_bytes < 2 * _SMALLEST_VECTOR
            goal = self.processor.tiny_units if is_tiny else self.processor.units
            return self._tabulated(gatherer, unit, elements, free, goal)
        # A long unit is cut up. Loops that read the same cache lines, such as the other channels
        # of an image, become the rows of its blocks.
        rows = [loop for loop in free if 0 < abs(loop.source) < abs(unit.source)][:1]
        row_share = min(iterations(rows), _SMALLEST_VECTOR)
        share = max((self.processor.units.block // 2 // step_bytes // row_share) & -LINE, LINE)
        outer = [loop for loop in free if loop not in rows]
        extents = Extent((unit,), share, LINE), Extent(), Extent((*rows,), row_share)
        return self._finish(gatherer, elements, *extents, outer)

    def _tabulated(
        self, gatherer: Gatherer, unit: Loop, elements: int, free: list[Loop], goal: Goal
    ) -> CopyPlan:
        """Plan blocks of whole units, compact on both sides if possible, or else in the target."""
        moving = [loop for loop in free if loop.source]
        nearest = min(moving, key=lambda loop: abs(loop.source), default=None)
        if nearest and nearest != free[0]:
            columns, rows, outer = self._group(free, unit, elements, nearest, goal)
            size = iterations([unit, *columns, *rows]) * elements * self.widest
            if size >= self.processor.smallest_block_bytes:
                return self._blocked(gatherer, unit, elements, columns, rows, outer, goal)

        # Short loops stay whole, so that the table of columns is filled once and not per block.
        columns, outer = [], list(free)
        while outer and outer[0].target == unit.target * iterations([unit, *columns]):
            if columns and iterations([*columns, outer[0]]) > TABLE_ENTRIES // 4:
                break
            columns.append(outer.pop(0))
        goal = goal._replace(row=goal.block)
        return self._blocked(gatherer, unit, elements, columns, outer[:1], outer[1:], goal)

    def _group(
        self, loops: list[Loop], unit: Loop, elements: int, row: Loop, goal: Goal
    ) -> tuple[list[Loop], list[Loop], list[Loop]]:
        """Deal loops out to columns and rows, always to the one that is further from its goal."""
        columns: list[Loop] = []
        rows, free = [row], [loop for loop in loops if loop != row]
        while True:
            across, down = iterations(columns), iterations(rows)
            next_column = [
                loop for loop in free if loop.target == unit.target * unit.length * across
            ]
            next_row = [loop for loop in free if loop.source == row.source * down]
            row_bytes, column_bytes = across * self.target.size, down * self.source.size
            row_is_short = row_bytes * goal.aspect <= column_bytes or (
                self.streaming
                and row_bytes * unit.length * elements < self.processor.shortest_row_bytes
                and column_bytes * self.cell >= self.processor.shortest_column_bytes
            )
            if next_column and (row_is_short or not next_row or not columns):
                columns.append(next_column[0])
                free.remove(next_column[0])
            elif next_row:
                rows.append(next_row[0])
                free.remove(next_row[0])
            else:
                return columns, rows, free

    def _blocked(
        self,
        gatherer: Gatherer,
        unit: Loop,
        elements: int,
        columns: list[Loop],
        rows: list[Loop],
        outer: list[Loop],
        goal: Goal,
        tile: tuple[int, int] = (1, 1),
    ) -> CopyPlan:
        unit_elements = unit.length * elements
        budget = goal.block // (unit_elements * self.widest)

        def extent(loops: list[Loop], wanted: int, least: int) -> Extent:
            # A power of two keeps the next block's rows aligned, if this block's are.
            share = max(1 << (max(min(wanted, TABLE_ENTRIES // 2), 1).bit_length() - 1), least)
            total = iterations(loops)
            return Extent((*loops,), total if total < share * 3 // 2 else share, least)

        wanted = max(goal.row // (unit_elements * self.target.size), budget // iterations(rows))
        across = extent(columns, min(wanted, budget), tile[0])
        down = extent(rows, budget // across.share, tile[1])
        return self._finish(gatherer, elements, Extent((unit,), unit.length), across, down, outer)

    def _finish(
        self,
        gatherer: Gatherer | None,
        elements: int,
        unit: Extent,
        columns: Extent,
        rows: Extent,
        outer: list[Loop],
    ) -> CopyPlan:
        spacing = unit.loops[0].target // elements
        overlap = 0
        if self.streaming and spacing == 1 and unit.total == 1:
            overlap = -(-LINE // (elements * self.target.size))
            columns = columns._replace(least=max(columns.least, overlap))
            overlap *= columns.blocks > 1
        if self.streaming and rows.loops:
            # Streamed writes may land anywhere, but reads gain from following one another.
            outer = sorted(outer, key=lambda loop: abs(loop.source))
        plan = CopyPlan(
            self.source,
            self.target,
            self.packing,
            self.conversions,
            self.processor,
            Traffic.CACHED if self.streaming and spacing > 1 else self.traffic,
            gatherer,
            unit,
            (*outer,),
            columns,
            rows,
            elements,
            overlap,
            spacing,
        )
        return arranged(plan) if gatherer else plan
