"""Plans, run on guarded memory, against NumPy's strided assignment."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import xlarray as xl
from xlarray.engine.buffers import Buffer
from xlarray.engine.execution import executor
from xlarray.engine.execution.executor import Executable
from xlarray.engine.planning.loops import Loop, iterations, simplify
from xlarray.engine.planning.planner import plan_copy
from xlarray.engine.planning.plans import Traffic
from xlarray.engine.planning.processor import processor_with
from xlarray.kernels.copying import staging
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.program import STAGE_BYTES, TABLE_ENTRIES, WORKER_BYTES
from xlarray.shape.element_types import format_of
from xlarray.shape.storage.tiling import dense_strides, row_major_strides

from support import TYPES, WIDTHS, guarded, permutation, random_dimensions

CONVERSIONS = ["f32 bf16", "u8 f32", "f8e4m3fn f16", "s4 s4", "s64 s32", "s32 u8", "u8 c128"]


def random_strides(rng, dimensions, steps):
    """Those of a box, perhaps strided, of a larger array in any order of axes."""
    chosen = [int(rng.choice(steps)) if rng.random() < 0.2 else 1 for _ in dimensions]
    whole = [
        size * max(abs(step), 1) + int(rng.integers(1, 4)) * (rng.random() < 0.15)
        for size, step in zip(dimensions, chosen, strict=True)
    ]
    strides = dense_strides(tuple(whole), permutation(rng, len(dimensions)))
    return [stride * step for stride, step in zip(strides, chosen, strict=True)]


def random_loops(rng, dimensions):
    sides = random_strides(rng, dimensions, [-1, 0, 2, 3]), random_strides(rng, dimensions, [1, 2])
    return tuple(map(Loop, dimensions, *sides))


def check(rng, loops, source, target, vector_bytes=VECTOR_BYTES, traffic=Traffic.BY_SIZE):
    """Run the plan, and compare all of the target's memory: what it must skip as well."""
    source, target = xl.PrimitiveType(source), xl.PrimitiveType(target)
    processor = processor_with(vector_bytes, executor.PROCESSOR.shuffles_bytes)
    processor = processor._replace(streaming_bytes=executor.PROCESSOR.streaming_bytes)
    plan = plan_copy(loops, format_of(source), format_of(target), False, processor, traffic=traffic)
    lengths, source_strides, target_strides = np.array([(1, 0, 0), *loops]).T

    def span(strides, size):
        reaches = (lengths - 1) * strides * size
        return -int(reaches[reaches < 0].sum()), int(abs(reaches).sum()) + size

    def view(memory, start, strides, dtype):
        first = memory[start : start + dtype.itemsize].view(f"V{dtype.itemsize}")
        return as_strided(first, lengths, strides * dtype.itemsize).view(dtype)

    start, size = span(source_strides, source.dtype.itemsize)
    origin = guarded(size, at_end=rng.random() < 0.5)
    origin[:] = rng.integers(0, min(1 << source.bits, 120), size, np.uint8)
    margin = int(rng.choice([0, 0, 1, 16, 36]))
    size = span(target_strides, target.dtype.itemsize)[1]
    destination = guarded(size + 2 * margin, at_end=rng.random() < 0.5)
    destination[:] = 0xA5

    expected = destination.copy()
    values = view(origin, start, source_strides, source.dtype).astype(target.dtype)
    view(expected, margin, target_strides, target.dtype)[...] = values
    buffers = Buffer.borrow(origin[start:]), Buffer.borrow(destination[margin:])
    Executable(plan).run(buffers[0], 0, buffers[1], 0)
    assert np.array_equal(destination, expected), f"{loops}\n{plan}"
    return plan


@pytest.mark.parametrize("pair", [f"{name} {name}" for name in WIDTHS] + CONVERSIONS)
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_random_nests_match_numpy(rng, pair):
    for traffic in [Traffic.BY_SIZE] * 130 + [Traffic.FETCHING] * 20:
        loops = random_loops(rng, random_dimensions(rng, 60_000))
        check(rng, loops, *pair.split(), traffic=traffic)


KINDS = {
    "direct": lambda n: [Loop(5000 + n, 1, 1), Loop(3, 6000, 5100 + n)],
    "runs": lambda n: [Loop(150, 1, 1), Loop(n, 150 * 9, 150), Loop(9, 150, 150 * n)],
    "short_runs": lambda n: [Loop(19, 1, 1), Loop(n, 19 * 40, 19), Loop(40, 19, 19 * n)],
    "strided": lambda n: [Loop(70 * n, 3, 1), Loop(3, 1, 70 * n)],
    "interleaved": lambda n: [Loop(3, 70 * n, 1), Loop(70 * n, 1, 3)],
    "transposed": lambda n: [Loop(7 * n, 1024, 1), Loop(700 + n, 1, 7 * n)],
    "cells": lambda n: [Loop(n, 37, 1), Loop(18, 2, n), Loop(9, 37 * n, 18 * n)],
}


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_each_method_at_each_vector_width_and_ragged_size(rng, kind, vector_bytes):
    for pair in "u8 u8", "bf16 f32", "f32 f32":
        for n in 64, *rng.integers(65, 200, 4).tolist():
            check(rng, tuple(KINDS[kind](n)), *pair.split(), vector_bytes)


@pytest.mark.usefixtures("as_if_large")
def test_these_nests_reach_every_method(rng):
    """Which nest gets which method is the planner's affair, but none may go untested."""
    nests = [tuple(nest(64)) for nest in KINDS.values()]
    nests += [(Loop(64, 4096, 1), Loop(1024, 1, 65)), (Loop(128, 512, 1), Loop(512, 1, 128))]
    plans = [check(rng, loops, name, name, 64) for loops in nests for name in ("u8", "f32")]
    for kind in KINDS:
        assert any(str(plan).startswith(kind) for plan in plans), kind
    assert any(plan.aligns for plan in plans)
    assert any(plan.streams_tiles for plan in plans)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("pair", ["u8 u8", "bf16 bf16", "bf16 f32", "f32 f32"])
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_a_transposition_from_any_alignment(rng, pair, vector_bytes):
    # A source that ends at a guard page starts wherever its number of rows puts it.
    for rows in rng.integers(1024, 2300, 8).tolist():
        for columns in 64, int(rng.integers(65, 300)):
            loops = Loop(columns, 4096, 1), Loop(rows, 1, columns + 1)
            check(rng, loops, *pair.split(), vector_bytes)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("pair", ["f32 bf16", "bf16 f8e5m2", "s32 u8", "s64 s32"])
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_a_transposition_into_a_narrower_type(rng, pair, vector_bytes):
    for cell in 1, 1, 1, 2:
        columns, rows = (int(rng.integers(128, size)) for size in (700, 3000))
        stride = int(rng.choice([rows, 4096])) * cell
        loops = Loop(cell, 1, 1), Loop(columns, stride, cell), Loop(rows, cell, columns * cell)
        check(rng, loops, *pair.split(), vector_bytes)


@pytest.mark.parametrize("name", ["u8", "bf16", "f32"])
@pytest.mark.usefixtures("either_size")
def test_a_side_that_is_shorter_than_a_vector(rng, name):
    size = xl.PrimitiveType(name).dtype.itemsize
    for short in range(2, 16 // size):
        long = int(rng.integers(500, 900))
        few_columns = Loop(short, long + 20, 1), Loop(long, 1, short + 3)
        few_rows = Loop(long, short + 20, 1), Loop(short, 1, long + 3)
        check(rng, few_columns, name, name)
        check(rng, few_rows, name, name)


def permuting(dimensions, order):
    source = row_major_strides(dimensions)
    target = row_major_strides([dimensions[axis] for axis in order])
    return tuple(Loop(dimensions[axis], source[axis], target[at]) for at, axis in enumerate(order))


@pytest.mark.parametrize("pair", ["u8 u8", "bf16 bf16", "f32 f32", "u8 f32", "f32 bf16"])
@pytest.mark.usefixtures("either_size")
def test_batches_of_small_matrices(rng, pair):
    plans = []
    for rows, columns in (2, 2), (3, 3), (5, 7), (11, 13), (20, 23), (32, 32):
        for count in 1, 7, int(rng.integers(300, 2000)):
            loops = permuting((count, rows, columns), (0, 2, 1))
            plans.append(check(rng, loops, *pair.split()))
    assert any(plan.layers.share > 1 for plan in plans)
    is_shuffled = any(str(plan).startswith("shuffled") for plan in plans)
    assert is_shuffled == executor.PROCESSOR.shuffles_bytes


@pytest.mark.parametrize("pair", ["u8 u8", "bf16 bf16", "f32 f32", "u8 f32", "f32 bf16"])
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_short_axes_around_a_long_one(rng, pair):
    for _ in range(150):
        dimensions = rng.choice([2, 3, 4, 5, 8, 9, 16, 18], rng.integers(2, 5)).tolist()
        long = max(int(rng.integers(50_000, 400_000)) // math.prod(dimensions), 2)
        dimensions.insert(rng.integers(len(dimensions) + 1), long)
        loops = permuting(dimensions, permutation(rng, len(dimensions)))
        check(rng, loops, *pair.split())


@pytest.mark.usefixtures("as_if_large")
def test_these_short_axes_reach_every_arrangement(rng):
    beside = check(rng, permuting((4, 5, 3000, 6), (2, 1, 3, 0)), "u8", "u8")
    assert beside.layers.total == 5
    whole = check(rng, permuting((4, 30, 157, 5), (1, 3, 2, 0)), "u8", "u8")
    assert whole.is_single_batch
    assert whole.rows.blocks > 1


@pytest.mark.parametrize("name", ["u8", "bf16", "f32", "f64"])
@pytest.mark.usefixtures("as_if_large")
def test_rows_of_whole_cache_lines(rng, name):
    for _ in range(12):  # the target starts on a line in some of them
        columns, rows = 64 * int(rng.integers(1, 12)), int(rng.integers(64, 900))
        loops = Loop(columns, rows, 1), Loop(rows, 1, columns)
        check(rng, loops, name, name, 64)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("pair", ["u8 u8", "u8 f32", "bf16 bf16", "bf16 f8e5m2"])
@pytest.mark.usefixtures("either_size")
@pytest.mark.slow
def test_transposing_pixels_of_any_size(rng, pair, vector_bytes):
    for channels in range(2, 9):
        for low, high in (2, 20), (20, 300), (300, 700):
            dimensions = *rng.integers(low, high, 2).tolist(), channels
            check(rng, permuting(dimensions, (1, 0, 2)), *pair.split(), vector_bytes)


@pytest.mark.usefixtures("either_size")
def test_runs_of_every_short_length(rng):
    for n in range(2, 140):
        check(rng, (Loop(n, 1, 1), Loop(37, 11 * n, n), Loop(11, n, 37 * n)), "u8", "u8")


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(
    ("name", "stride"), [("u8", 0), ("u8", 3), ("u8", 15), ("bf16", 2), ("f32", 4), ("c128", 0)]
)
@pytest.mark.usefixtures("as_if_large")
def test_long_strided_runs(rng, name, stride, vector_bytes):
    for length in 1024 if stride else 4096, *rng.integers(4097, 40_000, 5).tolist():
        loops = Loop(length, stride, 1), Loop(9, length * stride + 17, length)
        check(rng, loops, name, name, vector_bytes)


def test_blocks_cover_the_job_and_fit_in_scratch_memory(rng):
    assert staging.USED_BYTES <= WORKER_BYTES
    sizes = [2, 3, 5, 16, 17, 63, 100, 511, 767, 1535, 3071, 5000, 100_000]
    for _ in range(4000):
        loops = random_loops(rng, rng.choice(sizes, rng.integers(1, 5)).tolist())
        source, target = (format_of(TYPES[i]) for i in rng.integers(0, len(TYPES), 2))
        plan = plan_copy(
            loops, source, target, False, processor_with(int(rng.choice([16, 32, 64])), True)
        )
        assert plan.elements == iterations(loops)
        if plan.gatherer:
            assert plan.stage_bytes <= STAGE_BYTES
            assert max(plan.rows.largest, plan.columns.largest + plan.overlap) <= TABLE_ENTRIES


def test_a_flat_transposition_into_a_much_wider_type_fits_in_scratch_memory(rng):
    check(rng, (Loop(5000, 122, 1), Loop(122, 1, 5000)), "u8", "c128")


def test_simplifying_keeps_every_move_and_merges_what_it_can(rng):
    def moves(loops):
        pairs = [(0, 0)]
        for length, source, target in loops:
            pairs = [(s + i * source, t + i * target) for s, t in pairs for i in range(length)]
        return sorted(pairs)

    for _ in range(200):
        loops = random_loops(rng, random_dimensions(rng, 200))
        assert moves(simplify(loops)) == moves(loops)
    assert simplify([Loop(4, 6, 3), Loop(1, 9, 9), Loop(3, 2, 1)]) == [Loop(12, 2, 1)]


@pytest.mark.parametrize("pair", ["s32 u8", "f32 f32"])
@pytest.mark.usefixtures("as_if_large")
def test_rows_that_fill_the_target_only_together_are_not_stored_block_by_block(rng, pair):
    check(rng, permuting((8, 4, 46, 4, 10), (3, 2, 1, 4, 0)), *pair.split())
