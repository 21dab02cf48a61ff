"""The steps that evaluate arithmetic.

The kernel goes through *runs*, which span the last axes of a block. It reads an operand where that
lies if it is dense along a run, or has one value for each run. Any other is first copied to a slot,
without its repetitions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xlarray.engine.execution.schedules import SCRATCH
from xlarray.graph.lowering.blocks import IN_SCRATCH, Blocks, Located
from xlarray.graph.lowering.copying import CopyWriter
from xlarray.graph.maps import IndexMap
from xlarray.graph.nodes import Arithmetic
from xlarray.kernels.computing import arithmetic
from xlarray.kernels.formats import Format, Kind, Rounding
from xlarray.kernels.primitives.records import WORD, WordTable
from xlarray.shape.boxes import Box
from xlarray.shape.storage.tiling import row_major_strides

_SHORTEST_RUN = 256  # elements


def evaluate(
    writer: CopyWriter,
    node: Arithmetic,
    operands: Sequence[Located],
    blocks: Blocks,
    target: Located,
    saturate: bool,
) -> None:
    sizes, wide, form = blocks.dimensions, node.format, target.view.format
    # The first `axes` axes count the runs, and the others lie along them.
    axes = max((a for a in range(len(sizes)) if math.prod(sizes[a:]) >= _SHORTEST_RUN), default=0)
    in_runs = [one.view.format for one in operands if not _is_constant(one, axes)]
    narrow = next((own for own in in_runs if own != wide), wide)
    with writer.scope():
        prepared = [_prepared(writer, blocks, one, axes, narrow, wide) for one in operands]
        result = target if target.is_dense(axes) else writer.slot(blocks, form)
        while axes and result.is_dense(axes - 1) and all(_goes_on(*one, axes) for one in prepared):
            axes -= 1

        listed, steps = [located for located, _ in prepared], list[tuple[int, int]]()
        for operation, position in node.steps:
            kind = arithmetic.ABSENT if position is None else prepared[position][1]
            steps.append((arithmetic.STEPS.index((kind, operation)), position or 0))
        for given, (used, _) in zip(operands, prepared, strict=True):
            if used is not given and (upcoming := _upcoming(given, narrow)):
                steps.append((arithmetic.STEPS.index((arithmetic.UPCOMING, "")), len(listed)))
                listed.append(upcoming)

        runs = math.prod(sizes[:axes])
        pitch, lists = runs * WORD, writer.room((len(listed) + 1) * runs * WORD)
        for position, one in enumerate([*listed, result]):
            writer.list_addresses(blocks, one, axes, lists.moved_by(position * pitch))
        formula = arithmetic.Formula(
            steps=WordTable(word for code, at in steps for word in (code, at * pitch)),
            step_count=len(steps),
            target_list=len(listed) * pitch,
            runs=runs,
            length=math.prod(sizes[axes:]),
            streams=writer.streams and result.buffer != IN_SCRATCH,
        )
        clamps = saturate and form.part.kind is Kind.FLOAT
        kernel = arithmetic.evaluator(
            narrow, wide, form, Rounding.SATURATE if clamps else Rounding.NEAREST
        )
        writer.call(blocks.numbers, kernel.address, formula, lists, SCRATCH)
        if result is not target:
            writer.copy(blocks, result, target)


def _upcoming(operand: Located, narrow: Format) -> Located | None:
    """View the next block's bytes as dense runs, or return None if they are not nearly dense.

    The kernel then prefetches them, since a copy has no arithmetic behind which to hide its waits.
    """
    view, count = operand.view, len(operand.offsets)
    if operand.buffer == IN_SCRATCH or view.format != narrow or not view.is_plain or count < 2:
        return None
    is_taken = [not stride and _varies(operand, axis) for axis, stride in enumerate(view.strides)]
    own = tuple(1 if taken else size for size, taken in zip(view.dimensions, is_taken, strict=True))
    span = view.byte_span
    if not 1 <= len(span) / (math.prod(own) * narrow.size) < 1.5:
        return None
    pairs = zip(row_major_strides(own), is_taken, strict=True)
    strides = tuple(0 if taken else stride for stride, taken in pairs)
    dense = view._replace(strides=strides, offset=span.start // narrow.size)
    return operand.only(np.minimum(np.arange(count) + 1, count - 1))._replace(view=dense)


def _varies(operand: Located, axis: int) -> bool:
    views = operand.view, *(table.view for table, _ in operand.terms)
    return any(view.dimensions[axis] > 1 and view.strides[axis] for view in views)


def _is_constant(operand: Located, axes: int) -> bool:
    return not any(_varies(operand, axis) for axis in range(axes, len(operand.view.dimensions)))


def _goes_on(operand: Located, kind: int, axes: int) -> bool:
    """Return whether the runs of an operand could span one more axis."""
    if kind == arithmetic.SCALAR:
        return not _varies(operand, axes - 1)
    return operand.is_dense(axes - 1)


def _prepared(
    writer: CopyWriter, blocks: Blocks, operand: Located, axes: int, narrow: Format, wide: Format
) -> tuple[Located, int]:
    """Return an operand in a form that the kernel can read, and its kind."""
    sizes, tile = blocks.dimensions, arithmetic.tile_length(wide)
    if _is_constant(operand, axes):
        kind, form, is_usable = arithmetic.SCALAR, wide, operand.view.is_plain
    else:
        form = narrow if operand.view.format == narrow else wide
        kind = arithmetic.WIDE if form == wide else arithmetic.NARROW
        is_usable = operand.is_dense(axes) and math.prod(sizes[axes:]) >= tile
    if is_usable and operand.view.format == form:
        return operand, kind
    distinct = tuple(
        size if _varies(operand, axis) or (axis >= axes and kind != arithmetic.SCALAR) else 1
        for axis, size in enumerate(sizes)
    )
    slot = writer.slot(blocks, form, distinct, least=math.prod(distinct) + tile)
    writer.copy(blocks._replace(dimensions=distinct), operand.sliced(Box.whole(distinct)), slot)
    return slot.viewed(IndexMap.broadcasting(distinct, sizes, range(len(sizes)))), kind
