"""Arrays that feed a program: their shards, and trees of them."""

import asyncio
import collections
import gc
import threading

import numpy as np
import pytest

import xlarray as xl

from placements import random_sharding
from support import assert_same, random_array, random_layout


def in_use(client):
    return [device.memory().bytes_in_use for device in client.devices]


def test_shards_have_their_boxes_in_any_sharding_and_layout(rng, client):
    for _ in range(20 if client._scheduler.backend.shares_memory else 2):
        x = random_array(rng, "s16", rng.integers(0, 9, 2).tolist())
        sharding = random_sharding(rng, client, x.shape)
        array = xl.device_put(x, sharding, layout=random_layout(rng, 2))
        assert [shard.device for shard in array.shards] == list(sharding.devices)
        for shard in array.shards:
            assert_same(shard.data, x[shard.index])
            assert shard.data.shape.layout == array.shape.layout


def test_a_shard_keeps_its_own_memory_and_no_other():
    x = np.arange(1 << 16, dtype=np.float32)
    with xl.Client(2) as client:
        array = xl.device_put(x, xl.GspmdSharding(client.devices, "{devices=[2]<=[2]}"))
    gc.disable()
    try:
        values = np.asarray(array.shards[1].data)
        assert np.shares_memory(values, np.asarray(array.shards[1].data))
        assert not values.flags.writeable
        with pytest.raises(xl.Error, match="read-only"):
            xl.copyto(array.shards[1].data, 0)
        array.delete()
        xl.asliteral(np.zeros_like(values), copy=True)  # it would reuse freed memory
        assert in_use(client) == [0, x.nbytes // 2]
        assert_same(values, x[1 << 15 :])
        del values
        assert in_use(client) == [0, 0]
    finally:
        gc.enable()
    with pytest.raises(xl.Error, match="deleted"):
        _ = array.shards


def test_torch_can_share_a_shard():
    torch = pytest.importorskip("torch")
    (shard,) = xl.device_put(np.ones(4), xl.Client().devices[0]).shards
    tensor = torch.from_dlpack(shard.data, copy=False)
    assert tensor.data_ptr() == np.asarray(shard.data).ctypes.data


def test_shards_of_dynamic_unplaced_and_failed_arrays(client, on):
    dynamic = xl.asliteral(np.arange(3)).to_bounded_dynamic("s64[<=8]")
    shards = xl.device_put(dynamic, on("x")).shards
    assert [np.asarray(shard.data).tolist() for shard in shards] == [[0, 1, 2]] * 2 + [[]] * 2
    assert shards[0].index == (slice(0, 3),)
    piece = xl.device_put([7], client.devices[1])
    (unplaced,) = xl.Array.from_single_device_arrays("s64[2]", None, [piece]).shards
    assert (unplaced.index, unplaced.data) == (None, piece.to_literal())
    assert xl.device_put(xl.Literal("token[]"), on()).shards[0].data == xl.Literal("token[]")
    failed = xl.Array.from_callback("s64[2]", on("x"), lambda box: [1 // box[0].start]).shards
    assert failed[-1].data == xl.asliteral([1])
    with pytest.raises(ZeroDivisionError):
        _ = failed[0].data


def test_a_tree_takes_one_sharding_or_a_tree_of_them(on):
    batch = collections.namedtuple("Batch", "images more")
    more = {"z": [np.arange(4), xl.lazy([1.0, 2.0]) * 2], "ids": [3, 1], "name": "a", "no": None}
    tree = batch(np.ones((4, 2)), more)
    placed = xl.device_put(tree, on("x"), element_type="f32")
    assert (type(placed), list(placed.more)) == (batch, list(more))
    assert (placed.more["name"], placed.more["no"]) == ("a", None)
    assert_same(placed.more["ids"], np.float32([3, 1]))
    assert_same(placed.more["z"][1], np.float32([2, 4]))
    moved = xl.device_put(placed, batch(on("x", "y"), {"z": on("y"), "ids": on()}))
    arrays = moved.images, *moved.more["z"], moved.more["ids"]
    assert [array.sharding for array in arrays] == [on("x", "y"), on("y"), on("y"), on()]
    with pytest.raises(xl.Error, match=r"has none for 'more\.ids'"):
        xl.device_put(tree, batch(on(), {"z": on()}))


def test_a_tree_is_placed_whole_or_not_at_all(open_client):
    client = open_client(capacity=100)
    with pytest.raises(xl.Error, match=r"'b\.0'.*cannot take") as kept:
        xl.device_put({"a": np.ones(8), "b": [np.ones(8)]}, client.devices[0])
    assert not any(in_use(client)), kept


def test_every_future_can_be_awaited(on):
    async def wait(array):
        return await array.ready, await array.copy_to_host()

    assert asyncio.run(wait(xl.device_put([1, 2], on("x")))) == (None, xl.asliteral([1, 2]))


def test_fills_that_wait_hold_up_nothing_else(one_thread):
    leave = threading.Event()
    with xl.Client(2) as client:
        first, second = client.devices
        before = threading.active_count()
        try:
            for _ in range(3):
                xl.Array.from_callback("pred[]", first, lambda _: leave.wait(60))
            quick = xl.Array.from_callback("f32[]", first, lambda _: 1.0)
            assert quick.reshard(second).ready.result(30) is None
            for _ in range(100):
                xl.Array.from_callback("pred[]", first, lambda _: leave.wait(60))
            assert quick.reshard(second).copy_to_host().result(30) == quick.to_literal()
            assert threading.active_count() - before < 64
        finally:
            leave.set()


@pytest.mark.slow
def test_a_fill_that_waits_holds_up_no_worker(dask, tmp_path):
    def fill(_):
        import time

        for _ in range(1200):
            if (tmp_path / "leave").exists():
                return 1.0
            time.sleep(0.05)

    with xl.Client.from_dask(dask) as client:
        source = xl.device_put([1, 2], client.devices[1])
        waiting = [xl.Array.from_callback("f32[]", client.devices[0], fill) for _ in range(4)]
        try:
            for _ in range(3):
                source.reshard(client.devices[0]).ready.result(30)
        finally:
            (tmp_path / "leave").touch()
        assert [np.asarray(array) for array in waiting] == [1] * 4


def test_closing_a_client_waits_for_its_saves(open_client, tmp_path):
    with open_client() as client:
        saving = xl.save_async(f"{tmp_path}/ranks/", [xl.device_put([7], client.devices[1])])
    assert saving.result(0) is None


def test_a_tree_of_arrays_is_saved_and_restored_on_other_shardings(rng, on, tmp_path):
    x = rng.standard_normal((9, 7), np.float32)
    tree = {"w": [xl.device_put(x, on("x", "y"))], "plain": x, "step": 3}
    for path in f"{tmp_path}/a.safetensors", f"{tmp_path}/ranks/":
        xl.save_async(path, tree).result(60)
        like = xl.device_put(x * 0, on(None, "x"), element_type="bf16", layout="F")
        found = xl.restore(path, {"w": [like], "plain": on("y"), "step": 0})
        assert (found["w"][0].shape, found["w"][0].sharding) == (like.shape, like.sharding)
        assert_same(found["w"][0], x.astype(like.dtype))
        assert (found["plain"].sharding, found["step"]) == (on("y"), 3)
        assert_same(found["plain"], x)
        assert xl.restore(path)["w"] == [xl.asliteral(x)]
    assert len(list((tmp_path / "ranks").iterdir())) == 4
