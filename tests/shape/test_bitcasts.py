"""An operation is a bitcast exactly when it leaves the stored array as it is."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import xlarray as xl
from xlarray import algebra
from xlarray.shape.algebra import bitcasts

from support import permutation, random_layout, stored_elements


def factored(rng, count, most_rank=4):
    sizes = []
    for _ in range(rng.integers(0, most_rank)):
        sizes.append(int(rng.choice([d for d in range(1, count + 1) if count % d == 0])))
        count //= sizes[-1]
    return rng.permutation([*sizes, count]).tolist()


def random_reshape(rng, tiled):
    """Tiled operands mostly share their tiles, or hardly any pair would be a bitcast."""
    count, options = int(rng.choice([1, 8, 12, 24, 30, 36, 64, 96])), random_layout(rng, 0)
    for _ in range(2):
        sizes = factored(rng, count)
        order = permutation(rng, len(sizes)) if rng.random() < 0.5 else range(len(sizes))[::-1]
        options = random_layout(rng, 0) if rng.random() < 0.2 else options
        layout = replace(options, minor_to_major=order) if tiled else xl.Layout(order)
        yield xl.Shape("f32", sizes, layout)


def numbered(shape):
    return np.arange(1, shape.element_count + 1).reshape(shape.dimensions)


def storage(shape, values=None):
    return stored_elements(numbered(shape) if values is None else values, shape.layout).tolist()


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.slow
def test_a_reshape_is_a_bitcast_when_every_element_keeps_its_offset(rng, tiled):
    answers = []
    for _ in range(1500):
        source, target = random_reshape(rng, tiled)
        answers.append(algebra.reshape_is_bitcast(source, target))
        assert answers[-1] == (storage(source) == storage(target)), (source, target)
    assert 200 < sum(answers) < 1300


def test_formulas_alone_are_never_wrong_and_seldom_miss(rng):
    proved = []
    for _ in range(3000):
        source, target = random_reshape(rng, tiled=True)
        if source.element_count <= 1 or source.byte_size != target.byte_size:
            continue
        if storage(source) == storage(target):
            proved.append(bitcasts.formulas_agree(source, target))
        else:
            assert not bitcasts.formulas_agree(source, target), (source, target)
    assert np.mean(proved) > 0.995


@pytest.mark.parametrize("tiled", [False, True])
def test_a_transpose_is_a_bitcast_when_every_element_keeps_its_offset(rng, tiled):
    for _ in range(600):
        source, other = random_reshape(rng, tiled)
        axes = permutation(rng, source.rank)
        moved = numbered(source).transpose(axes)
        layout = replace(other.layout, minor_to_major=permutation(rng, source.rank))
        target = xl.Shape("f32", moved.shape, layout)
        expected = storage(source) == storage(target, moved)
        assert algebra.transpose_is_bitcast(source, target, axes) == expected
        assert storage(algebra.permute_axes(source, axes), moved) == storage(source)
        physical = numbered(source).transpose(source.layout.minor_to_major[::-1])
        assert storage(algebra.physical_shape(source), physical) == storage(source)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("f32[64,4096,1000]{2,1,0:T(8,128)(2,1)}", "f32[262144,1000]{1,0:T(8,128)(2,1)}", True),
        ("f32[64,4100,1024]{2,1,0:T(8,128)}", "f32[262400,1024]{1,0:T(8,128)}", False),
        ("f32[6000,1001,77]{2,1,0:T(3,5)(2,2)}", "f32[6,1000,1001,77]{3,2,1,0:T(3,5)(2,2)}", True),
        ("f32[1000000000,128]{1,0:T(8,128)}", "f32[128000000000]{0:T(1024)}", True),
        ("f32[1000000000,256]{1,0:T(8,128)}", "f32[256000000000]{0:T(1024)}", False),
        ("f32[999,1001,77]{2,1,0:T(*,8,128)}", "f32[999999,77]{1,0:T(8,128)}", True),
        ("s4[3,5]{1,0:E(4)}", "s4[15]{0:E(4)}", True),
        ("s4[1,1]{1,0:E(4)}", "s4[1]", False),
        ("f32[6]{0:L(4)}", "f32[2,3]", False),
        ("f32[6]{0:S(1)}", "f32[2,3]", False),
        ("f32[6]{0:M(8)}", "f32[2,3]", False),
        ("f32[6]", "s32[2,3]", False),
        ("f32[2,<=3]", "f32[<=6]", False),
        ("f32[1,<=3]{0,1}", "f32[1,<=3]", True),
        ("f32[0,3]{0,1}", "f32[5,0]", True),
    ],
)
def test_large_packed_and_dynamic_reshapes(source, target, expected):
    assert algebra.reshape_is_bitcast(source, target) is expected
    assert algebra.reshape_is_bitcast(target, source) is expected


def test_the_most_tangled_layout_is_decided(rng):
    star = xl.Layout.COMBINED
    tiles = [[star] * 20 + [side, star, star, 2] for side in (3, 5, 7, 3, 5, 7, 3, 5)]
    source = xl.Shape("s8", [2, 3] * 16 + [1] * 32, xl.Layout(permutation(rng, 64), tiles=tiles))
    axes = permutation(rng, 64)
    assert algebra.transpose_is_bitcast(source, algebra.permute_axes(source, axes), axes)


@pytest.mark.parametrize("tiled", [False, True])
def test_layouts_are_aligned_whenever_an_order_exists(rng, tiled):
    for _ in range(400):
        source, target = random_reshape(rng, tiled)
        aligned, stored = algebra.align_layouts(source, target), storage(source)
        if aligned:
            assert aligned.dimensions == target.dimensions
            assert storage(aligned) == stored
        elif not tiled:
            for order in itertools.permutations(range(target.rank)):
                assert storage(target.replace(layout=xl.Layout(order))) != stored


@pytest.mark.parametrize(
    ("source", "target", "layout"),
    [
        ("f32[6,100,7]{1,2,0:T(8,128)S(1)}", "f32[2,3,100,7]", "{2,3,1,0:T(8,128)S(1)}"),
        ("f32[6,1,7]{2,1,0:T(8,128)}", "f32[2,3,7,1]", "{2,3,1,0:T(8,128)}"),
        ("f32[4,4]{1,0:T(2,2)}", "f32[2,2,2,2]", "{3,1,2,0}"),
        ("f32[0,4]{0,1}", "f32[2,0]", "{1,0}"),
    ],
)
def test_tiled_and_empty_sources_are_aligned(source, target, layout):
    assert str(algebra.align_layouts(source, target).layout) == layout


def test_021_transposes_are_found_whenever_three_sizes_describe_the_move(rng):
    found = 0
    for _ in range(400):
        sizes = factored(rng, 72, 5)
        a, b = (xl.Shape("f32", sizes, xl.Layout(permutation(rng, len(sizes)))) for _ in "ab")
        before, after = np.array(storage(a)), storage(b)
        expected = [
            (72 // (rows * columns), columns, rows)
            for rows, columns in itertools.product(range(2, 37), repeat=2)
            if 72 % (rows * columns) == 0
            and before.reshape(-1, rows, columns).swapaxes(1, 2).ravel().tolist() == after
        ]
        assert [algebra.find_transpose_021(a, b)] == (expected or [None])
        found += len(expected)
    assert found > 30
    assert algebra.find_transpose_021("f32[4,6]{1,0:T(2,2)}", "f32[4,6]{0,1}") is None
    assert algebra.find_transpose_021("f32[4,6]", "f32[6,4]{0,1}") is None


def test_unmodified_axes_keep_every_position(rng):
    for _ in range(400):
        source, target = random_reshape(rng, tiled=False)
        old, new = (np.indices(s.dimensions).reshape(s.rank, -1) for s in (source, target))
        same = {(i, o) for i, o in np.ndindex(source.rank, target.rank) if (old[i] == new[o]).all()}
        kept = algebra.unmodified_axes(source, target)
        assert {(i, o) for i, o in same if old[i].any()} <= set(kept.items()) <= same
        assert list(kept.values()) == sorted(set(kept.values()))

        changed = algebra.degenerate_axes_changed(source, target)
        assert bool(changed) == (
            numbered(source).squeeze().shape == numbered(target).squeeze().shape
        )
        if changed:
            deleted, inserted = changed
            assert (
                np.expand_dims(numbered(source).squeeze(deleted), inserted).shape
                == target.dimensions
            )


def test_empty_and_dynamic_axes_are_matched_by_position():
    assert algebra.unmodified_axes("f32[2,0,3,4]", "f32[2,0,12]") == {0: 0, 1: 1}
    assert algebra.unmodified_axes("f32[<=2,3]", "f32[2,3]") == {}
    assert algebra.degenerate_axes_changed("f32[0,1,<=3]", "f32[1,0,<=3]") == ((1,), (0,))
    assert algebra.degenerate_axes_changed("f32[0,3]", "f32[3,0]") is None
    assert algebra.degenerate_axes_changed("f32[2]", "f32[3]") is None
