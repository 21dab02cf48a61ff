"""Arrays in lazy arrays, and lazy arrays on devices: on threads and on Dask's workers."""

import gc
import pickle
import threading
from unittest import mock

import numpy as np
import pytest

import xlarray as xl
from xlarray import hlo
from xlarray.engine import budgets
from xlarray.runtime.execution import dask_backend

from placements import random_sharding
from support import assert_same, dtype_of, random_array, random_layout, stored_bytes


def in_use(client):
    return sum(device.memory().bytes_in_use for device in client.devices)


def test_a_lazy_array_reads_any_sharding_and_layout(rng, client):
    for _ in range(30 if client._scheduler.backend.shares_memory else 2):
        x = random_array(rng, "s16", rng.integers(1, 20, 3).tolist())
        sharding, layout = random_sharding(rng, client, x.shape), random_layout(rng, 3)
        lazy = xl.lazy(xl.device_put(x, sharding, layout=layout))
        rows = rng.integers(0, len(x), 5)
        assert_same(lazy, x)
        assert_same(lazy[rows, ::-2].T, x[rows, ::-2].T)
        assert_same((lazy * 2).reshape([-1])[1:], (x * np.float32(2)).reshape(-1)[1:])
        assert lazy.hash() == xl.asliteral(x).hash()


@pytest.mark.parametrize("live", [0, 3, 8])
def test_a_lazy_array_has_the_live_values(rng, on, live):
    x = random_array(rng, "f32", (live, 3))
    literal = xl.asliteral(x).to_bounded_dynamic("f32[<=8,3]")
    assert_same(xl.lazy(xl.device_put(literal, on("x", "y"))), x)


def test_shards_in_this_process_are_read_in_place():
    x = np.zeros((4, 4), np.float32)
    with xl.Client(2) as client:
        rows = xl.GspmdSharding(client.devices, "{devices=[2,1]<=[2]}")
        lazy = xl.lazy(xl.device_put(x, rows, borrow=True))
        x[3, 1] = 7  # which only a test may do to borrowed memory
        assert np.asarray(lazy)[3, 1] == 7


@pytest.mark.parametrize("ending", ["delete", "donate"])
def test_a_lazy_array_keeps_its_values_and_their_memory(rng, client, on, ending):
    x = random_array(rng, "s32", (200, 200))
    array = xl.device_put(x, on("x", "y"))
    lazy = xl.lazy(array).T
    if ending == "donate":
        array.reshard(on("y"), semantics=xl.CopySemantics.DONATE_INPUT).block_until_ready().delete()
    else:
        array.delete()
    xl.device_put(np.zeros_like(x), on("x", "y")).delete()  # it would reuse freed memory
    with pytest.raises(xl.Error, match=f"array was {ending}d"):
        xl.lazy(array)
    gc.disable()
    try:
        assert_same(lazy, x.T)
        assert in_use(client) == x.nbytes
        del lazy
        assert in_use(client) == 0
    finally:
        gc.enable()


def test_only_computing_waits_for_the_array():
    go = threading.Event()

    def fill(slices):
        assert go.wait(60)
        return np.arange(6.0)[slices]

    with xl.Client(2) as client:
        halves = xl.GspmdSharding(client.devices, "{devices=[2]<=[2]}")
        array = xl.Array.from_callback("f64[6]", halves, fill)
        lazy = xl.lazy(array)[::-1] + 1
        later = xl.device_put(lazy, halves, borrow=True)
        assert not array.ready.done()
        assert not later.ready.done()
        array.delete()
        go.set()
        assert np.asarray(lazy).tolist() == np.asarray(later).tolist() == [6, 5, 4, 3, 2, 1]


def test_what_has_no_values_is_refused(client, on):
    failed = xl.Array.from_callback("f32[4]", on("x"), lambda _: 1 // 0)
    failed.ready.exception(60)
    with pytest.raises(ZeroDivisionError):
        xl.lazy(failed).compute()
    with pytest.raises(ZeroDivisionError):
        xl.device_put(xl.lazy(failed), on("y"))
    gap = xl.ConcreteSharding(client.devices[:1], [4], [[slice(0, 2)]])
    piece = xl.device_put([1], client.devices[0])
    for array, message in [
        (xl.device_put(np.ones(4), gap), "no device holds"),
        (xl.device_put(xl.Literal("token[]"), on()), "needs an array"),
        (xl.Array.from_single_device_arrays("s64[2]", None, [piece]), "does not say where"),
    ]:
        with pytest.raises(xl.Error, match=message):
            xl.lazy(array)


@pytest.mark.parametrize("spec", [(), ("x",)])
def test_an_array_is_never_a_target(on, spec):
    array = xl.device_put(np.arange(4), on(*spec))
    for target in array, xl.lazy(array)[:1], xl.lazy(array)[[3, 0]]:
        with pytest.raises(xl.Error, match="read-only"):
            xl.copyto(target, 9)
    assert np.asarray(array).tolist() == [0, 1, 2, 3]


def test_functions_of_arrays_take_sharded_ones(rng, on, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 1024)
    old = rng.standard_normal((13, 11), np.float32)
    new = np.where(rng.random(old.shape) < 0.1, -old, old)
    ours = xl.device_put(old, on("x"), layout="{0,1:T(2,4)}"), xl.device_put(new, on("y", "x"))
    positions, values = xl.changes(*ours)
    assert_same(positions, np.flatnonzero(old != new))
    assert_same(values, new[old != new])
    xl.copyto(target := np.zeros((11, 13), np.float16).T, ours[1])
    assert_same(target, new.astype(np.float16))
    assert_same(pickle.loads(pickle.dumps(xl.lazy(ours[0])[1:].T - 1)), old[1:].T - 1)


CHAINS = {
    "view": (lambda x: x[::-1, 1:].T, lambda x: x[::-1, 1:].T),
    "take": (lambda x: x[[4, 0, 4]] * 3, lambda x: x[[4, 0, 4]] * 3),
    "reshape": (lambda x: x.T.reshape([-1, 2]), lambda x: x.T.reshape(-1, 2)),
    "pad": (lambda x: x.pad(2), lambda x: np.pad(x, 2)),
    "empty": (lambda x: -x[:0], lambda x: -x[:0]),
}


@pytest.mark.parametrize("length", [7, 5000])
@pytest.mark.parametrize("name", CHAINS)
def test_devices_compute_their_boxes_of_a_lazy_array(rng, on, name, length):
    x = rng.standard_normal((6, length), np.float32)
    ours, numpys = CHAINS[name]
    expected = numpys(x).astype(dtype_of("bf16"))
    array = xl.device_put(ours(xl.lazy(x)), on("y"), element_type="bf16", layout="{0,1:T(2,2)}")
    x[...] = 0
    domains = array.sharding.index_domains(expected.shape)
    for shard, domain in zip(array.disassemble(), domains, strict=True):
        assert bytes(shard.to_literal().data) == stored_bytes(expected[domain], array.shape.layout)


def test_other_calls_take_lazy_arrays(on):
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    array = xl.device_put(xl.lazy(xl.device_put(x, on("x"))) * 100, on(None, "y"))
    assert_same(array, x * 100)
    clamped = xl.device_put(xl.lazy(array) + 0, on("x"), element_type="f8e4m3fn", saturate=True)
    assert np.asarray(clamped)[-1].tolist() == [448, 448]
    assert_same(xl.Array.from_callback("f32[4,2]", on("x"), lambda box: -xl.lazy(x)[box]), -x)
    module = hlo.parse("HloModule m ENTRY main { x = f32[2] parameter(0) y = f32[2] negate(x) }")
    assert_same(hlo.evaluate_sharded(module, xl.lazy(x)[1] + 1)[0], -(x[1] + 1))


def test_a_device_pays_only_for_its_own_box():
    """The whole of this array would fit no machine."""
    side = 1 << 22
    rows = xl.lazy(np.arange(side, dtype=np.float32)).broadcast((side, side), [0])
    with xl.Client() as client:
        corner = xl.ConcreteSharding(client.devices, rows.dimensions, [np.s_[5:7, 9:12]])
        for lazy, first in (rows, 5), (rows * 2, 10):
            (shard,) = xl.device_put(lazy, corner).disassemble()
            assert np.asarray(shard)[0].tolist() == [first] * 3


def test_a_strided_array_keeps_its_order_and_is_not_copied_first():
    side = 1 << 22
    rows = np.broadcast_to(np.arange(side, dtype=np.float32), (side, side))
    with xl.Client() as client:
        corner = xl.ConcreteSharding(client.devices, rows.shape, [np.s_[5:7, 9:12]])
        (shard,) = xl.device_put(rows, corner).disassemble()
        assert np.asarray(shard).tolist() == [[9, 10, 11]] * 2
        columns = xl.device_put(np.ones((6, 4)).T[::2], client.devices[0])
        assert str(columns.shape) == "f64[2,6]{0,1}"


@pytest.mark.slow
def test_a_worker_is_sent_only_its_box_or_a_small_graph(dask, monkeypatch):
    cloudpickle = pytest.importorskip("cloudpickle")
    sealed, pickled = dask_backend._sealed, []

    def noting(call):
        pickled.append(len(cloudpickle.dumps(call)))
        return sealed(call)

    def scattered():
        sizes = [call.args[0].nbytes for call in scatter.call_args_list]
        scatter.reset_mock()
        return sum(sizes)

    monkeypatch.setattr(dask_backend, "_sealed", noting)
    monkeypatch.setattr(dask, "scatter", scatter := mock.Mock(wraps=dask.scatter))
    x = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)
    with xl.Client.from_dask(dask) as client:
        columns = xl.GspmdSharding(client.devices, "{devices=[1,4]<=[4]}")
        assert_same(
            xl.device_put(xl.lazy(x) / 8, columns, element_type="f16"), (x / 8).astype("f2")
        )
        assert scattered() == x.nbytes // 2
        assert_same(xl.device_put(xl.lazy(x)[:2] + 1, columns), x[:2] + 1)
        assert scattered() == x[:2].nbytes
        assert_same(xl.device_put(xl.lazy(x[0]) * x[0, :, None], columns), x[0] * x[0, :, None])
        assert scattered() == 0
    assert max(pickled) < 16 << 10


def test_saving_takes_arrays_and_devices_read_files(rng, on, tmp_path):
    x = rng.standard_normal((9, 7), np.float32)
    array = xl.device_put(x, on("x", "y"), layout="F")
    xl.save(path := tmp_path / "a.safetensors", {"a": array, "b": xl.lazy(array)[::-1] * 3})
    opened = xl.open(path)
    assert_same(xl.device_put((opened["a"] + opened["b"]).T, on("y")), (x + x[::-1] * 3).T)


@pytest.mark.slow
def test_workers_read_a_lazy_arrays_files_themselves(dask, tmp_path, monkeypatch):
    x = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)
    xl.save(path := tmp_path / "a.safetensors", {"x": x})
    monkeypatch.setattr(dask, "scatter", scatter := mock.Mock(wraps=dask.scatter))
    with xl.Client.from_dask(dask) as client:
        columns = xl.GspmdSharding(client.devices, "{devices=[1,4]<=[4]}")
        assert_same(xl.device_put(xl.open(path)["x"].T / 2, columns), x.T / 2)
    assert sum(call.args[0].nbytes for call in scatter.call_args_list) == 0


ON_WORKERS = {
    "view": lambda x, _: x[::-1, 1::2].T * 2,
    "twice": lambda x, _: x[:4] + x[-4:] * x[-4:],
    "take": lambda x, _: x[[11, 0, 4, 4, 3]][:, ::-1],
    "reshape": lambda x, _: x.T.reshape([-1, 5])[3:],
    "joined": lambda x, library: library.concatenate([x * 2, x[:3]], 0).T.reshape([-1, 3])[:9],
    "mixed": lambda x, _: x[:, :1] - np.arange(12 * 5000, dtype=np.float32).reshape(12, -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_WORKERS)
def test_workers_compute_from_each_others_shards(rng, dask, monkeypatch, name):
    x = rng.standard_normal((12, 10), np.float32)
    with xl.Client.from_dask(dask) as client:
        grid = xl.GspmdSharding(client.devices, "{devices=[2,2]<=[4]}")
        source = xl.Array.from_callback("f32[12,10]", grid, lambda box: x[box])
        with monkeypatch.context() as patch:
            patch.setattr(dask, "gather", gather := mock.Mock(wraps=dask.gather))
            lazy, expected = ON_WORKERS[name](xl.lazy(source), xl), ON_WORKERS[name](x, np)
            source.delete()
            targets = grid, random_sharding(rng, client, expected.shape)
            arrays = [xl.device_put(lazy, target) for target in targets]
        assert not gather.called
        for array in arrays:
            assert_same(array, expected)
