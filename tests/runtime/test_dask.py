"""What is particular to Dask: where the bytes go, and what happens when a worker does."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
import types

import numpy as np
import pytest

import xlarray as xl
from xlarray.errors import DeviceError

from clusters import local_cluster

pytestmark = pytest.mark.slow


def rows_and_columns(client):
    mesh = xl.Mesh(client.devices, {"x": len(client.devices)})
    return xl.NamedSharding(mesh, ["x"]), xl.NamedSharding(mesh, [None, "x"])


def wait_until_holding(dask, expected):
    def held(dask_worker):
        return sum(value.nbytes for value in dask_worker.data.values())

    deadline = time.monotonic() + 60
    while (actual := list(dask.run(held).values())) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert actual == expected


def received(dask):
    def total(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    return sum(dask.run(total).values())


def test_only_narrowed_overlaps_travel_and_nothing_is_left_behind():
    with local_cluster(2) as dask, xl.Client.from_dask(dask) as client:
        rows, columns = rows_and_columns(client)
        source = xl.Array.from_callback("f32[512,512]", rows, lambda _: np.ones((256, 512), "f4"))
        moved = source.reshard(columns, element_type="f8e5m2").block_until_ready()
        plan = xl.plan_reshard(source.shape, rows, columns, element_type="f8e5m2")
        assert received(dask) == plan.bytes_crossing == 512 * 256
        wait_until_holding(dask, [5 * 256 * 512] * 2)
        source.delete()
        wait_until_holding(dask, [256 * 512] * 2)
        with pytest.raises(xl.Error, match="f8e5m2"):
            moved.to_dask()
        lock = threading.Lock()
        unsent = xl.Array.from_callback("pred[]", client.devices[0], lambda _: lock.locked())
        assert "cannot be sent" in str(unsent.ready.exception(60))
        client.close()
        wait_until_holding(dask, [0, 0])
        with pytest.raises(xl.Error, match="closed"):
            moved.to_literal()


def test_a_callback_that_workers_cannot_import_fails_and_they_live_on(dask, monkeypatch):
    module = types.ModuleType("only_here")
    exec("def fill(slices): return [1, 2]", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    with xl.Client.from_dask(dask) as client:
        kept = xl.device_put(np.arange(3), client.devices[0]).block_until_ready()
        with pytest.raises(ImportError, match=r"worker lacks .* 'only_here'"):
            xl.Array.from_callback("s32[2]", client.devices[0], module.fill).block_until_ready()
        assert np.asarray(kept).tolist() == [0, 1, 2]


def test_whatever_a_callback_raises_reaches_the_caller_and_the_worker_lives_on(dask):
    class TwoPartError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def known_only_there():
        module = sys.modules["only_there"] = types.ModuleType("only_there")
        exec("class Refusal(Exception): pass", vars(module))
        return module.Refusal("no access")

    cases = [
        (lambda: SystemExit("enough"), DeviceError, "SystemExit('enough')"),
        (lambda: KeyboardInterrupt("stop"), DeviceError, "KeyboardInterrupt('stop')"),
        (lambda: TwoPartError(1, 2), TwoPartError, "1 and 2"),
        (lambda: KeyError("held", threading.Lock()), RuntimeError, "KeyError: ('held'"),
        (known_only_there, RuntimeError, "only_there.Refusal: no access"),
    ]
    with xl.Client.from_dask(dask) as client:
        kept = xl.device_put(np.arange(3), client.devices[0])
        for make_error, kind, text in cases:

            def fill(_, make_error=make_error):
                raise make_error()

            error = xl.Array.from_callback("s32[]", client.devices[0], fill).ready.exception(60)
            assert type(error) is kind
            assert text in str(error)
            assert "in fill" in "".join(traceback.format_exception(error))
        assert np.asarray(kept).tolist() == [0, 1, 2]


def test_dask_remembers_no_arrays_that_are_gone(dask):
    gc.collect()  # the tracebacks of other tests' failures hold their tasks
    with xl.Client.from_dask(dask) as client:
        rows, columns = rows_and_columns(client)
        array = xl.Array.from_callback("f32[4,4]", rows, lambda _: np.ones((1, 4), "f4"))
        array = array.reshard(columns).reshard(client.devices[0]).block_until_ready()
        tasks, deadline = dask.cluster.scheduler.tasks, time.monotonic() + 20
        while count_ours(tasks) > 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert count_ours(tasks) == 1
        assert np.asarray(array).all()


def count_ours(keys):
    return sum(str(key).startswith("xlarray_") for key in list(keys))


def test_a_lost_worker_fails_what_needs_it_and_nothing_else():
    with local_cluster(3) as dask, xl.Client.from_dask(dask, timeout=5) as client:
        rows, columns = rows_and_columns(client)
        ids = xl.Array.from_callback("s32[3]", rows, lambda _: [os.getpid()])
        _, killed, stopped = np.asarray(ids).tolist()
        assert {killed, stopped} < set(dask.run(os.getpid).values())
        array = xl.device_put(np.ones((9, 9)), rows)
        chunked = ids.to_dask()
        running = xl.Array.from_callback("f32[]", client.devices[1], lambda _: time.sleep(600))
        os.kill(killed, signal.SIGKILL)
        for future in running.ready, array.reshard(columns).ready, array.copy_to_host():
            assert "device 1 (tcp://127.0.0.1" in str(future.exception(60))
        for call in array.hash, lambda: xl.device_put([1], client.devices[1]):
            with pytest.raises(xl.Error, match="device 1"):
                call()
        orphan = xl.Array.from_dask(chunked + 1, client.devices[0])
        assert "may have been lost" in str(orphan.ready.exception(60))
        survivor = array.disassemble()[0].reshard(client.devices[2])
        assert np.asarray(survivor).all()

        os.kill(stopped, signal.SIGSTOP)
        try:
            with pytest.raises(xl.Error, match=r"device 2 .* silent for 5 seconds"):
                survivor.to_literal()
        finally:
            os.kill(stopped, signal.SIGCONT)
        assert np.asarray(survivor).all()


def test_a_lost_scheduler_fails_everything_that_is_open():
    with local_cluster(1) as dask, xl.Client.from_dask(dask) as client:
        array = xl.device_put([1], client.devices[0])
        running = xl.Array.from_callback("f32[]", client.devices[0], lambda _: time.sleep(5))
        dask.cluster.sync(dask.cluster.scheduler.close)
        for future in running.ready, array.copy_to_host():
            assert isinstance(error := future.exception(60), xl.Error)
            assert "device 0" in str(error)


@pytest.mark.parametrize(("declared", "actual"), [("u1", "i1"), ("?", "u1"), ("u4", "i4")])
def test_chunks_of_another_type_or_with_a_mask_are_refused(dask, declared, actual):
    ones = pytest.importorskip("dask.array").ones(4, chunks=2, dtype=declared)
    mistyped = ones.map_blocks(lambda chunk: chunk.astype(actual), dtype=declared)
    masked = ones.map_blocks(lambda chunk: np.ma.masked_equal(chunk, 1), dtype=declared)
    with xl.Client.from_dask(dask) as client:
        for chunked, message in (mistyped, "promised"), (masked, "mask"):
            with pytest.raises(xl.Error, match=message):
                xl.Array.from_dask(chunked, client).block_until_ready()
