"""Indexing, and what else a lazy array does with its elements unchanged."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from graph.chains import in_file

import xlarray as xl
from xlarray.engine import budgets

from support import assert_same, random_array

CUBE = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("indices", [[1, 0, -1], [[1], [0]]], ids=str)
def test_the_listed_axis_goes_where_numpy_puts_it(indices):
    for others in itertools.product([1, slice(None, None, -1), None, ...], repeat=3):
        for at in range(4 if others.count(...) < 2 else 0):
            key = *others[:at], indices, *others[at:]
            assert_same(xl.lazy(CUBE)[key], CUBE[key])


@pytest.mark.parametrize(
    "indices",
    [np.uint8([4, 0]), np.uint64([4, 0]), np.array([-1, 0], ">i2"), (4, 0), range(4, -1, -4)],
    ids=repr,
)
def test_indices_may_be_of_any_integer_type(indices):
    for given in indices, xl.lazy(indices), xl.asliteral(indices):
        assert_same(xl.lazy(CUBE)[..., given], CUBE[..., [4, 0]])


@pytest.mark.parametrize(
    "key",
    [2, [2], [-3], [2**63], [0.0], [True, False], ([0], [0]), (..., ...), True, np.ndarray, "a"],
    ids=repr,
)
def test_a_bad_index_is_refused_at_once(key):
    with pytest.raises(xl.Error):
        xl.lazy(CUBE)[key]


def test_rank_0():
    x = xl.lazy(np.float32(3))
    assert_same((x.pad([]) * x.reshape([1])[0]).transpose(()), np.float32(9))
    assert_same(x[None][[0, 0]], np.float32([3, 3]))
    assert [np.asarray(one).tolist() for one in xl.changes(x, -x)] == [[0], [-3]]
    with pytest.raises(xl.Error, match="no first axis"):
        len(x)


def test_empty_arrays():
    x = xl.lazy(CUBE)[:, []]
    assert_same((x + 1).reshape((0, 7)).convert("bf16").convert("f32"), np.empty((0, 7), "f4"))
    assert_same(x.pad(1, 5), np.full((4, 2, 6, 7), 5, "f4"))
    assert_same(xl.concatenate([x, CUBE, x], 1), CUBE)
    assert x.hash() == xl.asliteral(CUBE[:, :0]).hash()
    assert [one.dimensions for one in xl.changes(x, x)] == [(0,), (0,)]


def test_length_and_iteration_follow_the_first_axis():
    x = xl.lazy(CUBE).transpose((-1, 0, -2, 1))
    assert len(x) == 5
    assert_same(np.stack(list(x)), CUBE.transpose(3, 0, 2, 1))


def test_equality_needs_the_same_type_dimensions_and_bits():
    a = np.float32([0, np.nan])
    x = xl.lazy(a)
    assert x == x[::-1].compute()[::-1]
    for other in xl.lazy(np.float32([-0.0, np.nan])), x[None], xl.lazy(a.view("u4")), None:
        assert x != other


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_pickle_holds_the_values_of_its_time(clone):
    def chain(x, join):
        return join([x[:, [2, 0]].T.reshape((20, 4)), x[::-1].reshape((30, 4)) / 3], 0)[[49, 1, 7]]

    for source in CUBE.copy(), CUBE.astype(">f4"), xl.lazy(CUBE).compute("{0,1,2,3:T(2,2)}"):
        cloned = clone(chain(xl.lazy(source), xl.concatenate))
        xl.copyto(source, 0)
        assert_same(cloned, chain(CUBE, np.concatenate))


def test_a_few_rows_of_a_huge_array_cost_little():
    x = xl.lazy(CUBE[0, 0]).broadcast((2**40, 4, 5), (1, 2)).pad([(1, 0), (0, 0), (0, 0)], 9)
    assert_same(x.reshape([-1])[[2**42, 3, 27]], np.float32([2**42 % 20, 9, 7]))
    assert_same(x.T.reshape([-1])[1 :: 2**40 + 1], CUBE[0, 0].T.ravel())


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    "select",
    [
        lambda x: x.T,
        lambda x: x[:, 7],
        lambda x: x[[299, 0, 150]],
        lambda x: x.T.reshape([-1])[::9],
    ],
)
def test_a_file_is_read_in_bounded_ranges(rng, small_budgets, select, is_remote):
    array = rng.normal(size=(300, 100)).astype(np.float32)
    x, file = in_file(array, is_remote=is_remote)
    selected = select(x)
    assert not file.reads
    assert_same(selected, select(array))
    assert max(file.reads) <= 2 * budgets.BAND_BYTES


def test_a_compressed_file_is_read_once(rng, small_budgets):
    array = rng.normal(size=(300, 100)).astype(np.float32)
    x, file = in_file(array, is_compressed=True)
    assert_same((x * x).T, (array * array).T)
    assert file.reads == [array.nbytes]


@pytest.mark.parametrize("share", [0, 0.01, 1])
@pytest.mark.parametrize("layout", ["C", "F", "{1,0:T(8,16)}"])
def test_changes_turn_the_old_array_into_the_new(rng, either_budget, layout, share):
    old = rng.choice(np.float32([0, np.nan, 1]), (150, 131))
    is_changed = rng.random(old.shape) < share
    new = np.where(is_changed, -old, old)
    stored = xl.lazy(old).compute(layout)
    positions, values = xl.changes(stored, in_file(np.asfortranarray(new))[0])
    assert_same(positions, np.flatnonzero(is_changed))
    assert_same(values, new[is_changed])
    xl.copyto(xl.lazy(stored).reshape([-1])[positions], values)
    assert_same(xl.lazy(stored), new)


def test_changes_need_one_type_and_the_same_dimensions():
    for other in CUBE[0], CUBE.view("u4"):
        with pytest.raises(xl.Error, match="one type and the same dimensions"):
            xl.changes(CUBE, other)


def test_spare_bits_are_no_part_of_a_value(rng):
    clean = random_array(rng, "s4", (20, 30))
    dirty = (clean.view("u1") | 0xA0).view(clean.dtype)
    for select in lambda x: x, lambda x: x[[3, 0]], lambda x: x.T.reshape([-1])[1:]:
        x, expected = select(xl.lazy(dirty)), select(clean)
        assert_same(x, expected)
        assert x.hash() == xl.asliteral(expected).hash()
        assert xl.changes(x, expected)[0].dimensions == (0,)


def test_sizes_and_axes_may_be_given_one_by_one():
    x = xl.lazy(np.zeros((2, 3, 4)))
    assert x.transpose(0, 2, 1).dimensions == (2, 4, 3)
    assert x.reshape(6, -1).dimensions == (6, 4)
    assert x.reshape(-1).dimensions == (24,)


def test_a_comparison_with_a_number_is_refused():
    with pytest.raises(xl.Error, match="whole arrays"):
        _ = xl.lazy([0, 0]) == 0


def test_a_huge_range_of_indices_is_refused_before_it_is_listed():
    with pytest.raises(xl.Error, match="has size 2"):
        xl.lazy([1, 2])[range(10**12)]


def test_takes_with_views_between_them_fuse():
    values = np.arange(12)
    x = xl.concatenate([xl.lazy(values[:6]), values[6:]], 0)
    order = np.roll(np.arange(12), 5)
    for _ in range(300):
        x, values = x[order][::-1], values[order][::-1]
    assert np.array_equal(x, values)


@pytest.mark.parametrize("sizes", [(-1,), (4, -1), (-1, 5)], ids=str)
def test_a_join_whose_parts_lie_along_several_axes_is_reshaped(sizes):
    x = xl.lazy(CUBE)
    joined = xl.concatenate([x, xl.concatenate([-x[..., :2], x[..., 2:]], -1)], 0)
    expected = np.concatenate([CUBE, np.concatenate([-CUBE[..., :2], CUBE[..., 2:]], -1)])
    assert_same(joined.reshape(sizes), expected.reshape(sizes))
    assert_same(x.pad(1, 7).reshape([-1]), np.pad(CUBE, 1, constant_values=7).ravel())
