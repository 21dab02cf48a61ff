import asyncio
import concurrent.futures
import queue
import threading

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import buffers
from xlarray.runtime.execution import backend

from support import run_python


@pytest.fixture
def client():
    with xl.Client(4) as client:
        yield client


def test_calls_return_while_the_pool_is_busy(client, on, busy):
    source = xl.device_put(np.arange(8.0), on("x"))
    with busy(client):
        moved = source.reshard(on("y"), semantics=xl.CopySemantics.DONATE_INPUT)
        fetched, borrowed = moved.copy_to_host(), xl.device_put([1], on(), element_type="u8")
        assert not moved.ready.done()
        assert not fetched.done()
        assert not moved.ready.cancel()
        assert "pending" in repr(moved)
        moved.delete()
        assert client.devices[0].memory().bytes_in_use == 32 + 1  # still to be read
        assert np.asarray(borrowed) == 1
    assert fetched.result(60) == xl.asliteral(np.arange(8.0))
    assert client.devices[0].memory().bytes_in_use == 1


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_chain_of_any_length_finishes_on_one_thread(client, busy, divisor):
    with busy(client):
        array = xl.Array.from_callback("s32[]", client.devices[0], lambda _: 7 // divisor)
        for step in range(1, 3000):
            array = array.reshard(client.devices[step % 4])
    if divisor:
        assert array.copy_to_host().result(60).as_integer() == 7
    else:
        assert isinstance(array.ready.exception(60), ZeroDivisionError)


def test_a_callback_may_wait_for_other_arrays(client, on, one_thread):
    source = xl.device_put(np.arange(8), on("x"))
    array = xl.Array.from_callback("s64[8]", on("y"), lambda s: np.asarray(source.reshard(on()))[s])
    assert array.copy_to_host().result(60) == source.to_literal()


def test_the_callback_of_one_shard_may_wait_for_a_later_shard(client, on, busy):
    source, seen = xl.device_put(np.arange(8), on("x")), queue.SimpleQueue()
    with busy(client):
        shards = source.reshard(on(("y", "x"))).disassemble()
        for shard in shards[:-1]:
            shard.ready.add_done_callback(lambda _: seen.put(shards[-1].ready.exception(10)))
    assert [seen.get(timeout=60) for _ in shards[:-1]] == [None] * 3


def test_shards_that_cannot_all_be_allocated_all_fail(client, on, monkeypatch):
    source = xl.device_put(np.arange(8), on("x"))
    monkeypatch.setattr(backend, "allocate", lambda size: buffers.allocate(1 << 60))
    failed = source.reshard(on(("y", "x")))
    assert all(isinstance(shard.ready.exception(60), MemoryError) for shard in failed.disassemble())


def test_closing_waits_for_the_work_and_leaves_no_thread(as_if_large):
    before = set(threading.enumerate())
    with xl.Client(4) as client:
        columns = xl.GspmdSharding(client.devices, "{devices=[1,4]<=[4]}")
        source = xl.device_put(np.ones((999, 999)), client.devices[0])
        source.hash()
        arrays = [source.reshard(columns) for _ in range(20)]
        closer = xl.Array.from_callback("f32[]", client.devices[0], lambda _: client.close())
    assert all(array.ready.done() for array in arrays)
    assert "its own callbacks" in str(closer.ready.exception())
    assert np.asarray(arrays[-1]).all()
    assert not [one for one in set(threading.enumerate()) - before if one.name == "xlarray"]
    with pytest.raises(xl.Error, match="closed"):
        source.reshard(columns)


def test_a_client_that_is_never_closed_ends_its_threads_and_lets_python_exit():
    code = """
        import gc, threading
        xl.Array.from_callback("f32[]", xl.Client().devices[0], lambda _: 1.0).block_until_ready()
        [thread] = [thread for thread in threading.enumerate() if thread.daemon]
        for _ in range(600):
            gc.collect()
            if thread.join(0.1) or not thread.is_alive():
                break
        print(thread.is_alive())
        array = xl.device_put(np.ones((2000, 2000)), xl.Client().devices[0])
        for _ in range(50):
            array = array.reshard(array.sharding, semantics=xl.CopySemantics.ALWAYS_COPY)
    """
    assert run_python(code) == "False"


def test_a_forked_child_fails_pending_arrays_and_goes_on():
    code = """
        import os, threading, warnings
        warnings.simplefilter("ignore")
        first, second = xl.Client(2).devices
        ready, leave = xl.device_put([5], first), threading.Event()
        pending = xl.Array.from_callback("pred[]", first, lambda _: leave.wait())
        if os.fork() == 0:
            print(pending.ready.exception(60), np.asarray(ready.reshard(second)), flush=True)
            os._exit(0)
        os.wait()
        leave.set()
        print(np.asarray(pending))
    """
    assert run_python(code) == "the process was forked while this array was being made [5]\nTrue"


def test_waiting_callbacks_do_not_take_a_thread_each(one_thread):
    with xl.Client(64) as client:
        rows, counts = xl.GspmdSharding(client.devices, "{devices=[64]<=[64]}"), []
        source, before = xl.device_put(np.arange(64), client.devices[0]), set(threading.enumerate())

        def fill(slices):
            values = np.asarray(source.reshard(client.devices[1]))[slices]
            counts.append(sum(thread.is_alive() for thread in {*threading.enumerate()} - before))
            return values

        shards = xl.Array.from_callback("s64[64]", rows, fill).disassemble()
        for shard in shards:
            shard.ready.add_done_callback(lambda _: (shards[-1].block_until_ready(), fill(...)))
        assert [np.asarray(shard).item() for shard in shards] == list(range(64))
    assert max(counts) < 16


def test_futures_work_with_the_standard_library(client, on, busy):
    source = xl.device_put(np.arange(8), on("x"))
    with busy(client):
        futures = [source.reshard(on("y")).ready, source.copy_to_host()]
        assert not concurrent.futures.wait(futures, timeout=0.01).done
        with pytest.raises(TimeoutError):
            futures[0].result(0.01)
    assert set(concurrent.futures.as_completed(futures, 60)) == set(futures)


def test_a_callback_that_waits_or_raises_stalls_nothing(client):
    def raise_cancelled(_):
        raise asyncio.CancelledError

    xl.set_num_threads(2)
    start, leave = threading.Event(), threading.Event()
    array = xl.Array.from_callback("pred[]", client.devices[0], lambda _: start.wait(60))
    for callback in raise_cancelled, lambda _: leave.wait(60):
        array.ready.add_done_callback(callback)
    start.set()
    try:
        for device in client.devices:
            array.block_until_ready().reshard(device).ready.result(30)
    finally:
        leave.set()
        xl.set_num_threads(None)


@pytest.mark.parametrize(
    "kind",
    [
        StopIteration,
        StopAsyncIteration,
        asyncio.CancelledError,
        concurrent.futures.CancelledError,
        GeneratorExit,
        SystemExit,
    ],
)
def test_an_exception_that_steers_control_fails_whoever_waits(client, kind):
    def fill(_):
        raise kind

    array = xl.Array.from_callback("f32[]", client.devices[0], fill)

    async def wait():
        for awaited in array.reshard(client.devices[1]), asyncio.wrap_future(array.copy_to_host()):
            with pytest.raises(xl.Error, match=kind.__name__):
                await asyncio.wait_for(awaited, 60)

    asyncio.run(wait())
    with pytest.raises(xl.Error) as failure:
        list(map(xl.Array.to_literal, [array]))
    assert type(failure.value.__cause__) is kind


def test_an_exception_that_is_false_is_still_raised(client):
    class NoReasonsError(Exception):
        def __len__(self):
            return 0

    def fill(_):
        raise NoReasonsError

    with pytest.raises(NoReasonsError):
        xl.Array.from_callback("f32[]", client.devices[0], fill).copy_to_host().result(60)


def test_failed_and_waiting_work_of_dropped_clients_leaves_no_thread():
    code = """
        import gc, threading
        def work():
            first, second = xl.Client(2).devices
            source = xl.device_put(1.0, first)
            for fill in lambda _: 1 / 0, lambda _: source.reshard(second).to_literal():
                xl.Array.from_callback("f64[]", first, fill).reshard(second).ready.exception()
        for _ in range(50):
            work()
        for _ in range(600):
            gc.collect()
            if not (left := [thread for thread in threading.enumerate() if thread.daemon]):
                break
            left[0].join(0.1)
        print(threading.active_count())
    """
    assert run_python(code) == "1"
