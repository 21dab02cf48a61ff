"""The planner's last steps improve blocks that short axes would leave small or fragmented."""

import math

from xlarray.engine.planning.loops import Loop, iterations
from xlarray.engine.planning.plans import CopyPlan, Extent, Traffic

_MANY_BLOCKS = 8


def arranged(plan: CopyPlan) -> CopyPlan:
    plan = _with_rows_alike(_with_fewest_row_loops(plan))
    # Only whole lines can be streamed, and a short stretch is mostly partial ones.
    if plan.streaming and plan.has_short_stretches and not plan.is_one_stretch:
        plan = plan._replace(traffic=Traffic.FETCHING, overlap=0)
    return _in_layers(plan) or _with_rows_alike(_beside_its_neighbour(plan))


def _with_fewest_row_loops(plan: CopyPlan) -> CopyPlan:
    """Move the later row loops to the outer loops, if the first ones already fill many blocks."""
    rows, count = plan.rows, plan.rows.inside
    if count == len(rows.loops) or iterations(rows.loops[:count]) < _MANY_BLOCKS * rows.share:
        return plan
    kept = rows._replace(loops=rows.loops[:count])
    return plan._replace(rows=kept, outer=(*rows.loops[count:], *plan.outer))


def _with_rows_alike(plan: CopyPlan) -> CopyPlan:
    """Cut the rows only along their last loop, so that one table of them serves all blocks."""
    rows, period = plan.rows, iterations(plan.rows.loops[:-1])
    share = rows.share - rows.share % math.lcm(period, rows.least)
    share = share or rows.share - rows.share % period
    if rows.blocks == 1 or share < rows.least or plan.aligns:
        return plan
    return plan._replace(rows=rows._replace(share=share))


def _in_layers(plan: CopyPlan) -> CopyPlan | None:
    """Make one block of several small matrices, if they follow one another on both sides."""
    count = plan.row_elements * plan.rows.total
    share = plan.processor.batch_bytes // (count * plan.widest)
    if plan.tile is None or not plan.is_one_stretch or plan.rows.blocks > 1 or share < 2:
        return None
    for loop in plan.outer:
        if loop.target == count and 0 < loop.source <= 2 * count:
            outer = tuple(other for other in plan.outer if other != loop)
            return plan._replace(layers=Extent((loop,), share), outer=outer)
    return None


def _beside_its_neighbour(plan: CopyPlan) -> CopyPlan:
    """Let the next block be the one that shares this one's cache lines.

    If a short axis is near the innermost in both the source and the target, then on one of them a
    block is many short pieces. The loop that continues those pieces becomes the layers.
    """
    pieces = [_piece(plan, "source", plan.source.size)]
    if not plan.streaming:
        pieces.append(_piece(plan, "target", plan.target.size))
    size, loop = min(filter(None, pieces), default=(0, None))
    if loop is None or size >= plan.processor.shortest_piece_bytes:
        return plan
    columns, beyond_columns = _ended_before(plan.columns, loop)
    rows, beyond_rows = _ended_before(plan.rows, loop)
    outer = tuple(other for other in (*beyond_columns, *beyond_rows, *plan.outer) if other != loop)
    overlap = plan.overlap if columns.blocks > 1 else 0
    return plan._replace(
        columns=columns, rows=rows, layers=Extent((loop,)), outer=outer, overlap=overlap
    )


def _piece(plan: CopyPlan, side: str, element_size: int) -> tuple[int, Loop] | None:
    """Return the bytes of a block's contiguous piece on one side, and the loop that continues it.

    Return None unless that loop lies outside the block.
    """
    inside = [loop for extent in plan.extents for loop in extent.loops[: extent.inside]]
    cut = [extent.loops[extent.inside - 1] for extent in plan.extents if extent.blocks > 1]
    every = [*(loop for extent in plan.extents for loop in extent.loops), *plan.outer]
    by_stride = {getattr(loop, side): loop for loop in every if loop.length > 1}
    length = plan.unit_elements if plan.unit.total == 1 else 1
    while (loop := by_stride.get(length)) is not None:
        if loop not in inside:
            return length * element_size, loop
        if loop in cut:  # then the usual next block continues it
            break
        length *= loop.length
    return None


def _ended_before(extent: Extent, loop: Loop) -> tuple[Extent, tuple[Loop, ...]]:
    """Cut an extent before `loop`, if it has that loop. Also return the loops that are cut off."""
    end = extent.loops.index(loop) if loop in extent.loops else len(extent.loops)
    return extent._replace(loops=extent.loops[:end]), extent.loops[end:]
