import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xlarray as xl

from placements import random_sharding
from support import assert_same, random_array

ALWAYS_COPY, REUSE_INPUT, DONATE_INPUT = xl.CopySemantics


def in_use(client, kind=None):
    return [device.memory(kind).bytes_in_use for device in client.devices]


@pytest.mark.parametrize(
    ("semantics", "copies"), [(ALWAYS_COPY, 2), (REUSE_INPUT, 1), (DONATE_INPUT, 1)]
)
@pytest.mark.parametrize("call", ["reshard", "disassemble"])
def test_semantics_decide_what_is_shared(client, on, semantics, copies, call):
    array = xl.device_put(np.ones(8, "u1"), on("x"))
    if call == "reshard":
        results = [array.reshard(on("x"), semantics=semantics)]
    else:
        results = array.disassemble(semantics=semantics)
    assert (in_use(client), array.is_deleted) == ([4 * copies] * 4, semantics is DONATE_INPUT)
    array.delete()
    assert all(np.asarray(result).all() for result in results)
    assert in_use(client) == [4] * 4


def test_donating_across_memory_kinds_frees_the_input(client, on):
    array = xl.device_put(np.ones(8, "u1"), on("x"))
    moved = array.reshard(on("y", memory_kind="pinned_host"), semantics=DONATE_INPUT)
    moved.block_until_ready()
    assert (in_use(client), in_use(client, "pinned_host")) == ([0] * 4, [4] * 4)
    assert client.devices[0].memory().peak_bytes_in_use == 4
    assert moved.copy_to_host(semantics=DONATE_INPUT).result(60).is_all(1)
    assert in_use(client, "pinned_host") == [0] * 4


def test_a_deleted_array_names_the_call_that_ended_it(on):
    deleted, donated = (xl.device_put([1.0], on()) for _ in range(2))
    twin = copy.deepcopy(deleted)
    deleted.delete()
    donated.reshard(on(), semantics=DONATE_INPUT)
    donated.delete()
    for array, ending in (deleted, r"deleted by delete\(\)"), (donated, r"donated to reshard\(\)"):
        uses = [xl.Array.to_literal, xl.Array.hash, xl.Array.disassemble, np.asarray, copy.copy]
        for use in *uses, lambda a: a.ready, lambda a: xl.device_put(a, on()):
            with pytest.raises(xl.Error, match=rf"{ending} at .*test_ownership.py:\d+"):
                use(array)
    assert np.asarray(twin) == 1


def test_a_refused_call_consumes_nothing(on):
    array = xl.device_put([1j], on())
    with pytest.raises(xl.Error, match="imaginary"):
        array.reshard(on(), element_type="f32", semantics=DONATE_INPUT)
    with pytest.raises(xl.Error, match="CopySemantics"):
        array.reshard(on(), semantics=2)
    assert not array.is_deleted


def test_over_capacity_is_an_error_that_takes_nothing(open_client):
    client = open_client(capacity=100)
    rows = xl.GspmdSharding(client.devices, "{devices=[4]<=[4]}")
    blocker = xl.device_put(np.ones(50, "u1"), client.devices[3])
    array = xl.device_put(np.arange(120, dtype="u1"), rows)
    with pytest.raises(MemoryError, match=r"Device\(3\) cannot take 30 more .* 80 of its 100"):
        array.reshard(rows, element_type="s8", semantics=DONATE_INPUT)
    assert in_use(client) == [30, 30, 30, 80]
    with pytest.raises(xl.Error):
        array.disassemble(semantics=ALWAYS_COPY)
    assert_same(array, np.arange(120, dtype="u1"))
    array.reshard(xl.SingleDeviceSharding(client.devices[3], "pinned_host"))

    # What fits does not depend on how far the copies have come.
    blocker.delete()
    for _ in range(20):
        array = array.reshard(rows, semantics=ALWAYS_COPY)
    assert_same(array, np.arange(120, dtype="u1"))
    assert client.devices[0].memory().peak_bytes_in_use <= 100


def test_nothing_changes_an_array_from_outside(client):
    x = np.zeros(100, np.float32)
    array = xl.device_put(x, client.devices[0])
    x[:] = 1
    array.to_literal()[:] = 2
    np.array(array)[:] = 3
    assert not np.asarray(array).flags.writeable
    assert not np.asarray(array).any()


def test_borrowing_shares_the_shards_that_are_dense():
    mesh = xl.Mesh(xl.Client(2).devices, {"x": 2})
    x = np.zeros((4, 4), np.float32)
    rows, columns = (
        xl.device_put(x, xl.NamedSharding(mesh, spec), borrow=True).block_until_ready()
        for spec in (["x"], [None, "x"])
    )
    x[:] = 1
    assert np.asarray(rows).all()
    assert not np.asarray(columns).any()


@pytest.mark.slow
def test_threads_that_put_reshard_donate_delete_and_read_agree_with_a_model(rng, client):
    dimensions, lock, known = (13, 9), threading.Lock(), []

    def play(rng):
        for _ in range(150 if client._scheduler.backend.shares_memory else 15):
            sharding = random_sharding(rng, client, dimensions)
            action = rng.choice(["put", "reshard", "reshard", "delete", "read", "hash"])
            with lock:
                array, x = known[-1 - rng.integers(min(6, len(known)))] if known else (None, None)
            try:
                if action == "put" or array is None:
                    x = random_array(rng, "s16", dimensions)
                    known.append((xl.device_put(x, sharding, borrow=rng.random() < 0.5), x))
                elif action == "reshard":
                    semantics = xl.CopySemantics(rng.integers(3))
                    known.append((array.reshard(sharding, semantics=semantics), x))
                elif action == "delete":
                    array.delete()
                elif action == "hash":
                    assert array.hash() == xl.asliteral(x).hash()
                else:
                    assert_same(array.copy_to_host().result(60), x)
            except xl.Error:
                assert array.is_deleted

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(play, rng.spawn(4)))
    alive = [(array, x) for array, x in known if not array.is_deleted]
    assert 0 < len(alive) < len(known)
    for array, x in alive:
        assert_same(array, x)
        array.delete()
    client.close()
    assert in_use(client) == in_use(client, "pinned_host") == [0] * 4


def test_dropping_frees_at_once_though_a_deleted_array_had_the_same_shards():
    with xl.Client() as client:
        x = np.ones(8)
        memory, donated = weakref.ref(x), xl.device_put(x, client.devices[0], borrow=True)
        heir = donated.reshard(client.devices[0], semantics=DONATE_INPUT)
        del x
        assert memory() is not None
        del heir
        assert memory() is None


def test_what_is_on_devices_is_copied_by_reference_and_never_pickled():
    with xl.Client(2) as client:
        sharding = xl.NamedSharding(xl.Mesh(client.devices, {"x": 2}), ["x"])
        array = xl.device_put([1, 2], sharding)
        values = [client, client.devices[0], client.devices[0].memory(), sharding.mesh, sharding]
        for value in *values, array, array.ready:
            with pytest.raises(xl.Error, match="cannot be pickled"):
                pickle.dumps(value)
        assert copy.deepcopy(values) == list(map(copy.copy, values)) == values
        twin = copy.deepcopy({"array": array})["array"]
        array.delete()
        assert np.asarray(twin).tolist() == [1, 2]
