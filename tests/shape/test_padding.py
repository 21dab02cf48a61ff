import itertools
import math
from dataclasses import replace

import xlarray as xl
from xlarray.shape.storage.padding import padded_extents, tightest_order

from support import random_dimensions, random_layout


def random_tiled(rng):
    sizes = random_dimensions(rng, most_rank=4)
    layout = replace(random_layout(rng, len(sizes)), tail_padding_alignment_in_elements=1)
    return xl.Shape("u8", sizes, layout)


def test_padded_extents_share_out_the_axes_and_the_size(rng):
    for _ in range(300):
        shape = random_tiled(rng)
        extents = padded_extents(shape)
        assert sorted(axis for axes, _ in extents for axis in axes) == list(range(shape.rank))
        assert math.prod(size for _, size in extents) == shape.byte_size
        for axes, size in extents:
            assert size >= math.prod(shape.dimensions[axis] for axis in axes)


def test_no_order_is_smaller_than_the_tightest(rng):
    for _ in range(200):
        shape = random_tiled(rng)
        least = min(
            shape.replace(layout=replace(shape.layout, minor_to_major=order)).byte_size
            for order in itertools.permutations(range(shape.rank))
        )
        best, is_proved = tightest_order(shape)
        assert (best.byte_size, is_proved) == (least, True)
        assert best == shape or least < shape.byte_size


def test_rank_64_is_solved_or_at_least_improved():
    sizes, order = [128, 8, *range(2, 12)] + [1] * 52, range(64)[::-1]
    for tile, expected in ((8, 128), True), ((2,) * 7, False):
        shape = xl.Shape("u8", sizes, xl.Layout(order, tiles=[tile]))
        best, is_proved = tightest_order(shape)
        assert (best.byte_size, is_proved) == (shape.element_count, expected)
