"""The blocks that a scan hands to its consumer, against NumPy's slices."""

import math

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.schedules import Place, ScheduleWriter
from xlarray.engine.grids import block_grid
from xlarray.engine.scans import Reading, copy_between, scan
from xlarray.engine.views import View
from xlarray.kernels.scanning.compare import comparer
from xlarray.shape.element_types import format_of

from support import dtype_of, permutation, random_array, random_dimensions, random_layout


def scanned(literal, wanted, order, **options):
    """Each block's slices and values, as a consumer that copies it out finds them."""
    form, writer, boxes = format_of(xl.PrimitiveType(wanted)), ScheduleWriter(), []
    kept, done = np.zeros(literal.shape.element_count, dtype_of(wanted)), 0
    for family, (block,) in scan(writer, [Reading(View.of(literal.shape), form)], order, **options):
        size, count = family.first.size, len(family.numbers)
        flat, places = View(form, (size,), (1,)), done + size * np.arange(count)
        copy_between(writer, family, flat, block, flat, Place.in_buffer(1, places * form.size))
        starts = np.transpose([family.offsets(axis) for axis in np.eye(len(order), dtype=int)])
        for start, place in zip(starts.reshape(count, len(order)), places, strict=True):
            slices = map(slice, start, start + family.first.dimensions)
            boxes.append((tuple(slices), kept[place : place + size]))
        done += size * count
    writer.finish(kept.nbytes).run([literal._stored.buffer, Buffer.borrow(kept)])
    return boxes


@pytest.mark.parametrize(
    ("name", "wanted"), [("u16", "s32"), ("u16", "u16"), ("u4", "u4"), ("u2", "f32")]
)
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_blocks_cover_any_layout_once_within_the_budget(rng, name, wanted):
    for _ in range(80):
        x = random_array(rng, name, random_dimensions(rng, 20_000))
        layout = random_layout(rng, x.ndim)
        bits = xl.PrimitiveType(name).bits
        packed = bits if bits < 8 and rng.random() < 0.7 else 0
        layout = xl.Layout(layout.minor_to_major, tiles=layout.tiles, element_size_in_bits=packed)
        order, budget = permutation(rng, x.ndim), int(rng.integers(400, 12_000))
        visits = np.zeros(x.shape, int)
        for place, values in scanned(
            xl.asliteral(x).relayout(layout), wanted, order, block_bytes=budget
        ):
            assert values.nbytes <= budget
            assert np.array_equal(values, x[(*place, ...)].transpose(order[::-1]).ravel()), layout
            visits[place] += 1
        assert (visits == 1).all()


def test_a_block_lies_within_walls_or_holds_whole_rooms(rng):
    for _ in range(100):
        x = random_array(rng, "u8", random_dimensions(rng, 20_000))
        walls = tuple(int(rng.integers(1, size + 2)) for size in x.shape)
        order, visits = permutation(rng, x.ndim), np.zeros(x.shape, int)
        for place, _ in scanned(xl.asliteral(x), "u8", order, walls=walls, block_bytes=500):
            visits[place] += 1
            for part, wall, size in zip(place, walls, x.shape, strict=True):
                is_within = part.start // wall == (part.stop - 1) // wall
                is_whole = part.start % wall == 0 and (part.stop % wall == 0 or part.stop == size)
                assert is_within or is_whole
        assert (visits == 1).all()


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
