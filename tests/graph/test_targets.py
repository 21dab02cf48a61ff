"""Scatters, overlaps and refusals of `copyto` and `out=`."""

import numpy as np
import pytest
from graph.chains import in_file, scattered

import xlarray as xl

from support import TYPES, assert_same, random_array

SELECTIONS = {
    "rows": lambda x: x[[5, 0, 5, -1, 0]],
    "columns": lambda x: x[:, np.arange(900) % 7],
    "both": lambda x: x[[1, 1, 2]][:, [3, 0, 3]],
    "a matrix of indices": lambda x: x[np.array([[0, 1, 2], [2, 0, 4]])].transpose((1, 0, 2)),
    "merged axes": lambda x: x.T.reshape([-1])[np.arange(3000) * 7 % 600],
    "a merged take": lambda x: x[[4, 2, 4]].T.reshape([-1])[::-2],
    "an axis of size 1 in a take": lambda x: x[[3, 1]][None][[0, 0, -1]],
    "a take of one index": lambda x: x[[3]][[0, 0]],
}


@pytest.mark.parametrize("layout", ["C", "F", "{1,0:T(4,8)}"])
@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_the_last_of_repeated_indices_wins(rng, either_budget, select, layout):
    before = rng.normal(size=(6, 100)).astype(np.float32)
    positions = select(np.arange(600).reshape(6, 100))
    values = rng.normal(size=positions.shape).astype(np.float32)
    for source in values, xl.lazy(values) * 1:
        target = xl.lazy(before).compute(layout)
        xl.copyto(select(xl.lazy(target)), source)
        assert_same(xl.lazy(target), scattered(before, positions, values))


OVERLAPS = {
    "itself": (lambda x: x, lambda x: x),
    "ahead": (lambda x: x[1:], lambda x: x[:-1]),
    "behind": (lambda x: x[:, :-1], lambda x: x[:, 1:]),
    "interleaved": (lambda x: x[:, ::2], lambda x: x[:, 1::2]),
    "flipped": (lambda x: x, lambda x: x[::-1, ::-1]),
    "transposed": (lambda x: x, lambda x: x.T),
    "reshaped": (lambda x: x, lambda x: x.T.reshape([-1])[::-1].reshape((100, 100))),
    "a broadcast row": (lambda x: x, lambda x: x[50]),
    "one element": (lambda x: x[:50], lambda x: x[0, 0]),
    "gathered": (lambda x: x, lambda x: x[np.arange(100) * 3 % 100]),
    "in place": (lambda x: x[:, 3:], lambda x: x[:, 3:] * x[:, 3:] - x[:, 3:] / 2),
    "in place and not": (lambda x: x, lambda x: x - x.T),
}


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x * 2], ids=["moved", "computed"])
@pytest.mark.parametrize(("place", "source"), OVERLAPS.values(), ids=OVERLAPS)
def test_a_source_is_read_before_its_target_is_written(rng, either_budget, place, source, scale):
    array = rng.normal(size=(100, 100)).astype(np.float32)
    expected = array.copy()
    place(expected)[...] = scale(source(array))
    xl.copyto(place(array), scale(source(xl.lazy(array))))
    assert_same(array, expected)


def test_memory_may_be_shared_across_types_and_byte_orders(rng, either_budget):
    numbers = rng.normal(size=5000).astype(np.float32)
    array = numbers.copy()
    xl.copyto(narrow := array.view(xl.PrimitiveType.BF16.dtype)[:5000], xl.lazy(array) * 2)
    assert_same(narrow, (numbers * 2).astype(narrow.dtype))
    array = numbers.copy()
    xl.copyto(array.view(">f4"), xl.lazy(array) * 2)
    assert_same(array.byteswap(), numbers * 2)


def test_indices_are_copied_when_they_are_given():
    array = np.array([2, 0, 1])
    taken = xl.lazy(array)[array]
    xl.copyto(taken, [10, 1000, -70])
    assert array.tolist() == [1000, -70, 10]
    assert np.asarray(taken).tolist() == [10, 1000, -70]


@pytest.mark.parametrize("row", TYPES, ids=str)
def test_every_type_keeps_its_bits_in_a_gather_and_a_scatter(rng, row):
    source, target = random_array(rng, row, (9, 5)), random_array(rng, row, (9, 5))
    expected = target.copy()
    expected[[7, 1]] = source[[0, -1]]
    xl.lazy(target)[[7, 1]] = xl.lazy(source)[[0, -1]]
    assert_same(target, expected)


def test_fields_of_a_structured_array_are_written_apart(rng, either_budget):
    records = np.zeros(3000, [("tag", "u1"), ("ours", "f4"), ("swapped", ">f4")])
    records["tag"], values = 7, rng.normal(size=3000).astype(np.float32)
    xl.copyto(records["ours"], values)
    xl.copyto(records["swapped"], xl.lazy(records["ours"])[::-1] + 1)
    assert_same(records["ours"], values)
    assert_same(records["swapped"].astype("f4"), values[::-1] + 1)
    assert (records["tag"] == 7).all()


def test_out_may_be_an_ndarray_with_any_strides(rng):
    a = rng.normal(size=(4, 6)).astype(np.float32)
    for call in [
        (xl.lazy(a) * 1).compute,
        lambda out: xl.asliteral(a.T).transpose((-1, 0), out=out),
        lambda out: xl.concatenate([a[:, :2], a[:, 2:]], -1, out=out),
    ]:
        whole = np.zeros((12, 4), np.float32)
        out = whole[::-2].T
        assert call(out=out) is out
        assert_same(out, a)
        assert not whole[::2].any()


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def changed_file(array):
    x, file = in_file(array + 1)
    file.has_changed = True
    return x


REFUSALS = {
    "read-only": lambda a: xl.copyto(xl.lazy(read_only(a))[[0]], 1),
    "strides overlap": lambda a: xl.copyto(np.ndarray((3, 3), a.dtype, a, 0, (4, 4)), 1),
    "overlap or interleave": lambda a: xl.copyto(np.ndarray(3, a.dtype, a, 0, (2,)), 1),
    "of a broadcast": lambda a: xl.copyto(xl.lazy(a)[[0]].broadcast((2, 4), (0, 1)), 1),
    "a broadcast do": lambda a: xl.copyto(xl.lazy(a[0]).broadcast((2, 4), [1])[[0, 1]], 1),
    "computed": lambda a: xl.copyto(xl.lazy(a) + 1, 1),
    "joined": lambda a: xl.copyto(xl.lazy(a).pad(1), 1),
    "other byte order": lambda a: xl.copyto(xl.lazy(a.view(">f4"))[1:], 1),
    "got index 3": lambda a: xl.copyto(xl.lazy(a)[[0, 3]], 1),
    "got index -5": lambda a: xl.copyto(xl.lazy(a)[:, [-5]], 1),
    "cannot broadcast": lambda a: xl.copyto(a, [1, 2]),
    "imaginary": lambda a: xl.copyto(a, 1j),
    "u8 holds": lambda a: xl.copyto(a.view("u1")[0, :2], [1, 256]),
    "but out is": lambda a: xl.lazy(np.ones((3, 4))).compute(out=a),
    "its own layout": lambda a: xl.lazy(a + 1).compute("F", out=a),
    "has changed": lambda a: xl.copyto(a, changed_file(a)),
    "NumPy cannot write": lambda a: np.add(a, 1, out=xl.lazy(a)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_leaves_the_target_as_it_was(message):
    array = np.zeros((3, 4), np.float32)
    with pytest.raises(xl.Error, match=message):
        REFUSALS[message](array)
    assert not array.any()
