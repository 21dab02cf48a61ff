"""Schedules of kernel calls, and the grids of blocks that they are written for."""

import math

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.schedules import Place, ScheduleWriter
from xlarray.engine.grids import block_grid
from xlarray.engine.views import View
from xlarray.kernels.scanning.compare import comparer


def test_a_transposed_view_is_read_in_blocks_that_are_long_both_ways():
    view = View.of(xl.Shape.parse("f32[100000,100000]{0,1}"))
    extents = block_grid(view, (1, 0), 1 << 20).extents
    assert min(extents) >= 256
    assert math.prod(extents) == 1 << 20


@pytest.mark.parametrize(("stops_early", "total"), [(False, 7), (True, 1)])
def test_a_schedule_adds_up_its_steps_or_stops_at_the_first_that_answers(stops_early, total):
    first, second = np.zeros(10, np.uint8), np.arange(10, dtype=np.uint8) // 3
    writer, blocks = ScheduleWriter(), np.arange(10)
    places = Place.in_buffer(0, blocks), Place.in_buffer(1, blocks)
    writer.call(blocks, comparer().address, *places, 1)
    schedule = writer.finish(0, stops_early=stops_early)
    for _ in range(2):
        assert schedule.run([Buffer.borrow(first), Buffer.borrow(second)]) == total
