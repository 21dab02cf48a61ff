"""Measure how far apart two ready nodes of floats are. Importing this module loads LLVM."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine import budgets
from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.schedules import SCRATCH, Place, Schedule
from xlarray.graph.codecs.scaling import working_format
from xlarray.graph.lowering.blocks import Blocks
from xlarray.graph.lowering.steps import Lowering, Region, lower
from xlarray.graph.nodes import Node
from xlarray.graph.plans import Structure, planned, structure_of
from xlarray.kernels.scanning.distances import (
    LANES,
    RESULT_BYTES,
    RESULTS,
    Stretching,
    distance_measurer,
)
from xlarray.shape.sharding.overlaps import Indices
from xlarray.shape.storage.tiling import row_major_strides


class Stretches(NamedTuple):
    """Each field has an entry for each stretch, in row-major order.

    Where a sum is not finite, the other figures mean nothing.
    """

    starts: Indices  # has one more entry: the end of the last stretch
    squares: NDArray[np.float64]  # the sum of the first node's squares
    error_squares: NDArray[np.float64]
    largest_errors: NDArray[np.float64]  # among the elements that differ
    changed: Indices


def measure_stretches(
    first: Node,
    second: Node,
    tolerance: tuple[float, float] | None = None,
    *,
    by_rows: bool = False,
) -> Stretches:
    """Measure each stretch. Without an (absolute, relative) tolerance, bits decide what differs.

    A stretch is short enough for NumPy to look into. With `by_rows`, it is a row of a matrix.
    """
    structure, buffers = structure_of([first, second])
    length = first.dimensions[1] if by_rows else budgets.MEASURED_ELEMENTS
    plan = _plan(structure, length, by_rows, tolerance is None)
    results = np.zeros((len(plan.order), RESULTS, LANES))
    tolerances = np.array(tolerance or (0, 0), np.float64)
    plan.schedule.run(buffers, [Buffer.borrow(results), Buffer.borrow(tolerances)])
    results = results[plan.order]
    with np.errstate(invalid="ignore"):
        squares, error_squares = functools.reduce(np.add, results[:, :2].T)
        largest = results[:, 2].max(1)
    changed = results[:, 3].view(np.int64).sum(1)
    return Stretches(plan.starts, squares, error_squares, largest, changed)


class _Measuring(NamedTuple):
    schedule: Schedule
    order: Indices  # sorts the stretches' results by their starts
    starts: Indices

    @property
    def byte_size(self) -> int:
        return self.schedule.byte_size + 2 * self.order.nbytes


@planned
def _plan(structure: Structure, length: int, by_rows: bool, by_bits: bool) -> _Measuring:
    nodes, listed = structure.nodes(), dict[Lowering, list[Indices]]()
    forms, size = [working_format(node.format) for node in nodes], nodes[0].size
    strides = row_major_strides(nodes[0].dimensions)

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        known = listed.setdefault(lowering, [])  # smaller blocks may be tried after these
        within = np.arange(0, blocks.size, length)
        firsts = sum(map(len, known)) + np.arange(len(blocks.numbers)) * len(within)
        known.append(np.add.outer(blocks.offsets(strides), within).ravel())
        pairs = zip(nodes, forms, strict=True)
        places = [lowering.dense(node, blocks, form).place for node, form in pairs]
        kernel = distance_measurer(forms[0], forms[1], by_bits).address
        job = Stretching(count=blocks.size, length=length)
        results = Place.extra(0, firsts * RESULT_BYTES), Place.extra(1)
        lowering.call(blocks.numbers, kernel, job, *places, SCRATCH, *results)

    region = Region(nodes, emit, (1, length) if by_rows else None, is_flat=True)
    schedule = lower([region], size * sum(form.size for form in forms))
    _, last_attempt = listed.popitem()
    starts = np.concatenate(last_attempt)
    order = np.argsort(starts)
    return _Measuring(schedule, order, np.append(starts[order], size))
