"""Calls that are repeated in native code give what Python gives, and refuse what it refuses."""

import gc
import itertools
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine.buffers import address_of
from xlarray.engine.execution import driving
from xlarray.literal import literal as module
from xlarray.literal import shortcuts

from support import TYPES, assert_same, guarded, permutation, random_array, run_python

pytestmark = pytest.mark.skipif(not driving.BRIEF_BYTES, reason="needs the GIL")
SIZES = [(8, 8), (3, 5, 7), (), (1,), (300, 400)]


@pytest.fixture(autouse=True)
def learns_at_once(monkeypatch):
    monkeypatch.setattr(shortcuts, "PERIOD", 1)
    shortcuts._install()
    shortcuts._table.clear()


def natively(call, *, first=None):
    """Make the call twice. The second must not reach Python's checks."""
    (first or call)()
    python = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("_move", "_get", "_asliteral", "_copyto"):
            python.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        result = call()
    finally:
        sys.setprofile(None)
    assert not python
    return result


def strided(rng, name, dimensions):
    """An array with gaps, in any order of axes, and perhaps backwards."""
    order, steps = permutation(rng, len(dimensions)), rng.choice([1, 1, 2, -1], len(dimensions))
    whole = random_array(rng, name, [dimensions[axis] * 2 for axis in order])
    whole = whole.transpose(np.argsort(order))
    return whole[*(slice(None, None, step) for step in steps), ...][*map(slice, dimensions), ...]


@pytest.mark.parametrize("dimensions", SIZES, ids=str)
def test_each_method_gives_numpys_values_for_new_data(rng, dimensions):
    first, x = (rng.integers(-99, 99, dimensions).astype(np.int32) for _ in range(2))
    axes, wider = permutation(rng, x.ndim), (3, *dimensions)
    calls = [
        (lambda a, **k: a.convert("f32", **k), x.astype(np.float32)),
        (lambda a, **k: a.transpose(list(axes), **k), x.transpose(axes)),
        (lambda a, **k: a.broadcast(wider, (*range(1, x.ndim + 1),), **k), np.stack([x] * 3)),
    ]
    for call, expected in calls:
        for out in None, xl.asliteral(np.zeros_like(expected, order="C")), np.zeros_like(expected):
            known, new = xl.asliteral(first), xl.asliteral(x)
            result = natively(lambda: call(new, out=out), first=lambda: call(known, out=out))  # noqa: B023
            assert out is None or result is out
            assert_same(result, expected)


def test_a_result_is_aligned_writable_independent_and_outlives_its_literal(rng):
    a = xl.asliteral(x := random_array(rng, "f32", (5, 7)))
    results = [natively(lambda: a.relayout("F")) for _ in range(20)]
    views = list(map(np.asarray, results))
    assert str(results[0].shape) == "f32[5,7]{0,1}"
    assert pickle.loads(pickle.dumps(results[0])) == a
    results[0][0, 0] = 1
    assert views[0][0, 0] == 1
    del results
    gc.collect()
    for view in views[1:]:
        assert view.flags.writeable
        assert view.ctypes.data % 64 == 0
        assert_same(view, x)


def test_a_slice_may_start_anywhere(rng):
    for order, dimensions in itertools.product("CF", [(9,), (6, 7), (4, 5, 3)]):
        x = np.asarray(random_array(rng, "bf16", dimensions), order=order)
        a = xl.asliteral(x)
        for _ in range(1500):
            bounds = [None, None, *range(-11, 11), np.int64(2), 2**70]
            entries = [
                slice(*(bounds[i] for i in rng.integers(len(bounds), size=2)), step)
                for step in rng.choice([None, None, 1, 2, -1, -3], rng.integers(1, x.ndim + 1))
            ]
            if rng.random() < 0.4:
                entries[rng.integers(len(entries))] = int(rng.integers(-3, 3))
            if rng.random() < 0.3:
                entries.insert(rng.integers(len(entries) + 1), [..., None][rng.integers(2)])
            key = entries[0] if len(entries) == 1 else tuple(entries)
            assert_same(a[key], x[key])


def test_a_moving_slice_is_planned_once_and_stays_read_only(rng):
    for rows in 4, 4000:
        a = xl.asliteral(x := random_array(rng, "f32", (5000, 8)))
        part = natively(lambda: a[np.int64(7) : rows + 7], first=lambda: a[:rows])  # noqa: B023
        assert_same(part, x[7 : rows + 7])
        assert not np.asarray(part).flags.writeable
        box = natively(
            lambda: a.slice((9, 3), (rows + 9, 7)),  # noqa: B023
            first=lambda: a.slice((0, 0), (rows, 4)),  # noqa: B023
        )
        assert_same(box, x[9 : rows + 9, 3:7])


def test_without_a_shortcut_the_start_is_in_no_plans_key(rng, monkeypatch):
    monkeypatch.setattr(shortcuts, "PERIOD", 2**62)
    a = xl.asliteral(x := random_array(rng, "f32", (100, 8)))
    a[:3], a.slice((0, 0), (5, 2))
    planned = module.prepare.cache_info().misses
    for start in range(90):
        assert_same(a[start : start + 3], x[start : start + 3])
        assert_same(a.slice((start, 1), (start + 5, 3)), x[start : start + 5, 1:3])
    assert module.prepare.cache_info().misses == planned


@pytest.mark.parametrize("dimensions", SIZES, ids=str)
def test_copies_between_arrays_with_any_strides(rng, dimensions):
    for _ in range(12):
        source, target = strided(rng, "u8", dimensions), strided(rng, "s16", dimensions)
        source = source[-1] if source.ndim > 1 and rng.random() < 0.3 else source

        def call(source=source, target=target):
            target[...] = -1
            return xl.copyto(target, source)

        assert natively(call) is None
        assert_same(target, np.broadcast_to(source, dimensions).astype(np.int16))


@pytest.mark.parametrize("at_end", [False, True])
def test_no_byte_beside_an_array_is_touched(at_end):
    source, target = (guarded(15 * size, at_end).view(f"u{size}") for size in (1, 4))
    source[:] = range(15)
    natively(lambda: xl.copyto(target[::-1], source))
    assert target.tolist() == [*range(15)][::-1]


def test_no_type_is_taken_for_another(rng):
    for _ in range(2):
        for row in TYPES:
            x = random_array(rng, row, (4, 4))
            assert xl.asliteral(x).shape.element_type is row
            xl.copyto(target := np.zeros_like(x), x)
            assert_same(target, x)
    swapped = np.arange(16, dtype=">i4").reshape(4, 4)
    assert_same(xl.asliteral(swapped), swapped.astype("<i4"))


def test_an_adopted_array_is_shared_and_kept_alive():
    x = np.arange(6.0).reshape(2, 3).copy()
    a, alive = natively(lambda: xl.asliteral(x)), weakref.ref(x)  # noqa: F821
    assert address_of(np.asarray(a)) == x.ctypes.data
    frozen = x.copy()
    frozen.flags.writeable = False
    assert not np.asarray(natively(lambda: xl.asliteral(frozen))).flags.writeable
    assert not np.shares_memory(xl.asliteral(frozen, copy=True), frozen)
    del x
    assert alive() is not None
    del a
    assert alive() is None


@pytest.mark.parametrize("size", [16, 100_000])
def test_a_target_may_overlap_its_source(size):
    x = np.arange(3 * size, dtype=np.int32)
    xl.copyto(x[2 * size :], x[size - 1 :: -1])
    expected = x.copy()
    expected[1 : size + 1] = x[size - 1 :: -1].copy()
    xl.copyto(x[1 : size + 1], x[size - 1 :: -1])
    assert_same(x, expected)
    square = xl.asliteral(np.arange(16).reshape(4, 4))
    square.transpose((1, 0), out=xl.Literal("s64[4,4]"))
    assert_same(square.transpose((1, 0), out=square), np.arange(16).reshape(4, 4).T)


def test_what_differs_from_a_known_call_is_still_refused():
    x, out = np.ones((4, 4), np.float32), np.zeros((4, 4), np.float16)
    a, frozen = xl.asliteral(x), out.copy()
    frozen.flags.writeable = False
    xl.copyto(out, x), a.convert("f16", out=out), a.convert("f16", out=xl.asliteral(out))
    a.transpose((1, 0)), a[1], a[1:2], a[..., 1], a.slice((0, 0), (2, 4))
    for cause, call in [
        ("read-only", lambda: xl.copyto(frozen, x)),
        ("read-only", lambda: a.convert("f16", out=frozen)),
        ("read-only", lambda: a.convert("f16", out=xl.asliteral(frozen))),
        ("read-only", lambda: a.convert("f16", out=np.broadcast_to(np.float16(0), (4, 4)))),
        ("its own layout", lambda: a.convert("f16", out=out[:3], layout="C")),
        ("cannot broadcast", lambda: xl.copyto(out[:3], x)),
        ("mask", lambda: xl.copyto(out, np.ma.masked_equal(x, 1))),
        ("but out is", lambda: a.convert("f16", out=out.view(np.int16))),
        ("integers", lambda: a.transpose((1.0, 0))),
        ("each of 2 axes", lambda: a.transpose((1 - 2**64, 0))),
        ("has size 4", lambda: a[4]),
        ("has size 4", lambda: a[-5]),
        ("made of integers", lambda: a[True]),
        ("made of integers", lambda: a[1:2:0]),
        ("made of integers", lambda: a[1.0:2]),
        ("one ellipsis", lambda: a[..., ..., 1]),
        ("too many", lambda: a[..., 1, 1, 1]),
        ("limit <= size", lambda: a.slice((2, 0), (5, 4))),
    ]:
        with pytest.raises(xl.Error, match=cause):
            call()
    assert not frozen.any()


def test_an_argument_that_changes_is_read_again():
    a = xl.asliteral(x := np.full((2, 3, 4), 1e9, np.float32))
    axes, saturate = [0, 2, 1], np.array(False)
    assert a.transpose(axes).dimensions == (2, 4, 3)
    axes.reverse()
    assert a.transpose(axes).dimensions == (3, 4, 2)
    for wanted in False, True, False:
        saturate[()] = wanted
        assert np.isfinite(a.convert("f16", saturate=saturate)).all() == wanted
    bounded = a.to_bounded_dynamic("f32[<=2,3,4]")
    assert_same(bounded.convert("f64"), x.astype(np.float64))
    bounded.set_dynamic_size(0, 1)
    assert_same(bounded.convert("f64"), x[:1].astype(np.float64))


def test_an_argument_that_changes_during_the_copy_teaches_nothing_wrong(monkeypatch):
    x, axes = np.arange(24, dtype=np.int32).reshape(2, 3, 4), [0, 1, 2]
    bounded, out = xl.asliteral(x).to_bounded_dynamic("s32[<=2,3,4]"), np.zeros_like(x)
    changes, learn = [], shortcuts.learn

    def change_and_learn(*arguments):
        while changes:
            changes.pop()()
        learn(*arguments)

    monkeypatch.setattr(shortcuts, "learn", change_and_learn)
    changes.append(axes.reverse)
    xl.asliteral(x).transpose(axes)
    assert_same(xl.asliteral(x).transpose([2, 1, 0]), x.T)

    changes.append(lambda: bounded.set_dynamic_size(0, 1))
    bounded.convert("f32")
    assert bounded.convert("f32").dimensions == (1, 3, 4)

    changes.append(lambda: out.setflags(write=False))
    xl.copyto(out, x)
    with pytest.raises(xl.Error, match="read-only"):
        xl.copyto(out, x)


def test_sharing_loads_no_compiler_and_calls_work_while_the_interpreter_exits():
    code = """
    import sys
    shared = [xl.asliteral(np.ones(3)) for _ in range(200)]
    print("llvmlite" in sys.modules)
    class Last:
        def __del__(self, a=shared[0]):
            print(len([a.convert("f32") for _ in range(200)]))
    shared[0].convert("f32")
    last = Last()
    """
    assert run_python(code) == "False\n200"


@pytest.mark.parametrize("size", [8, 200])
def test_no_reference_is_lost_or_leaked(size):
    x, out, axes = np.ones((size, size)), np.ones((size, size), np.float32), [1, 0]
    a, key = xl.asliteral(x), (slice(1, size), 1)

    def calls():
        xl.copyto(out, x), xl.asliteral(x), a.transpose(axes), a[key], a.convert("f32", out=out)

    def counts():
        watched = x, out, axes, a, key, *key, a._stored.form, *shortcuts._table.values()
        return list(map(sys.getrefcount, watched))

    calls()
    before, blocks = counts(), sys.getallocatedblocks()
    for _ in range(2000):
        calls()
    assert sys.getallocatedblocks() - blocks < 1000
    assert counts()[:6] + counts()[7:] == before[:6] + before[7:]


def test_an_error_within_a_longer_copy_comes_through(monkeypatch):
    a, out = xl.asliteral(np.ones((400, 400))), np.zeros((400, 400), np.float32)
    a.convert("f32"), a.convert("f32", out=out)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(driving.threads, "for_kernels", interrupt)
    for options in {}, {"out": out}:
        with pytest.raises(KeyboardInterrupt):
            a.convert("f32", **options)


def test_threads_may_call_while_the_table_is_emptied(monkeypatch):
    monkeypatch.setattr(shortcuts, "_MOST_SHORTCUTS", 3)
    agreed = []

    def work(seed):
        for size in [5, 6, 7, 130] * 100:
            x = np.arange(size * size, dtype=np.int32).reshape(size, size) + seed
            agreed.append(np.array_equal(xl.asliteral(x).transpose((1, 0)), x.T))

    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert agreed == [True] * 1600


def test_a_tensor_that_lies_like_a_known_one_is_still_checked():
    torch = pytest.importorskip("torch")
    source, target = torch.ones(4, 4, dtype=torch.complex64) * 1j, torch.zeros(4, 4) + 0j
    xl.copyto(target, source)
    version = target._version
    xl.copyto(target, source.conj())
    assert torch.equal(target, -source)
    assert target._version > version
    for kept in 0, 16:
        source.untyped_storage().resize_(kept)
        for call in lambda: xl.copyto(target, source), lambda: xl.copyto(source, target):
            with pytest.raises(xl.Error, match="freed or too short"):
                call()
    shared = xl.asliteral(target)
    target.data = torch.zeros(1)
    assert (np.asarray(shared) == -1j).all()
