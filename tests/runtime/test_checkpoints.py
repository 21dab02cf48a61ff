"""Devices read and write files, on threads and on workers."""

from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.commands import restore
from xlarray.engine import budgets
from xlarray.runtime.execution.dask_backend import DaskBackend

from servers import serving
from support import random_array
from torch_files import save_torch

SPECS = [("x", "y"), (None, ("y", "x")), (("x", "y"),), ("y",), ()]


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(budgets, "SAVED_BAND_BYTES", 64)
    monkeypatch.setattr(budgets, "BAND_BYTES", 128)


@pytest.fixture
def values(rng):
    shapes = {"f32": (9, 7), "bf16": (3, 5, 4), "f8e5m2": (1, 70), "f4e2m1fn": (2, 3, 33)}
    shapes |= {"f6e2m3fn": (4, 37), "s64": (0, 3)}
    return {name: random_array(rng, name, shape) for name, shape in shapes.items()}


def assert_holds(arrays, values):
    assert sorted(arrays) == sorted(values)
    for name, value in values.items():
        found = np.asarray(arrays[name])
        assert (found.dtype, found.shape) == (value.dtype, value.shape)
        assert found.tobytes() == value.tobytes()


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_file_has_the_bytes_that_save_writes(on, values, tmp_path, small_bands, spec):
    xl.save(expected := tmp_path / "expected.safetensors", values, {"step": "7"})
    arrays = checkpoint.load_sharded(expected, on(*spec))
    assert all(array.sharding == on(*spec) and array.ready.done() for array in arrays.values())
    assert_holds(arrays, values)
    checkpoint.save_sharded(path := tmp_path / "ours.safetensors", arrays, {"step": "7"})
    assert path.read_bytes() == expected.read_bytes()


def test_any_layout_is_saved_row_major(on, rng, tmp_path, small_bands):
    x = random_array(rng, "f32", (9, 14))
    layouts = {"columns": "F", "tiles": "{1,0:T(2,4)}"}
    arrays = {name: xl.device_put(x, on("x", "y"), layout=layouts[name]) for name in layouts}
    checkpoint.save_sharded(path := tmp_path / "a.safetensors", arrays)
    assert_holds(safetensors.numpy.load_file(path), dict.fromkeys(layouts, x))


def test_a_split_folder_has_each_shard_in_its_rank(client, on, rng, tmp_path, small_bands):
    values = {"grid": (9, 7), "rows": (3, 5), "everywhere": (6,), "alone": (2, 2), "step": ()}
    values = {name: random_array(rng, "f32", shape) for name, shape in values.items()}
    places = [on("x", "y"), on(("y", "x")), on(), client.devices[2], client.devices[1]]
    shardings = dict(zip(values, places, strict=True))
    arrays = {name: xl.device_put(values[name], shardings[name]) for name in values}
    checkpoint.save_sharded(folder := tmp_path / "ranks", arrays, {"step": "7"}, split=True)

    files = [safetensors.numpy.load_file(path) for path in sorted(folder.iterdir())]
    for file, box in zip(files, on("x", "y").index_domains((9, 7)), strict=True):
        assert file["grid"].tobytes() == values["grid"][box].tobytes()
    assert_holds(xl.load(folder), values)
    assert xl.load(folder).metadata == {"step": "7"}
    others = {"grid": on(None, "x"), "step": on(), "*": on("y")}
    assert_holds(checkpoint.load_sharded(folder, others), values)
    checkpoint.merge(folder, tmp_path / "whole.safetensors")
    assert_holds(safetensors.numpy.load_file(tmp_path / "whole.safetensors"), values)


def test_folders_that_the_commands_make(on, rng, tmp_path):
    values = {"qkv": random_array(rng, "f32", (12, 5)), "norm": random_array(rng, "f32", (5, 1))}
    xl.save(path := tmp_path / "a.safetensors", values)
    rule = checkpoint.Rule("qkv", 0, segments=(8, 2, 2))
    checkpoint.split(path, tmp_path / "ranks", ways=2, rules=[rule])
    checkpoint.convert(path, tmp_path / "indexed", max_size=100)
    for folder in "ranks", "indexed":
        assert_holds(checkpoint.load_sharded(tmp_path / folder, on("x", "y")), values)


def test_names_go_before_globs_and_choose_what_is_loaded(on, tmp_path):
    xl.save(path := tmp_path / "a.safetensors", dict.fromkeys(["w[0]", "w1", "b"], np.ones(4)))
    arrays = checkpoint.load_sharded(path, {"w*": on("x"), "w[0]": on("y")})
    assert {name: a.sharding for name, a in arrays.items()} == {"w[0]": on("y"), "w1": on("x")}
    with pytest.raises(xl.Error, match="no tensor matches 'v"):
        checkpoint.load_sharded(path, {"v*": on()})
    with pytest.raises(xl.Error, match="tensor 'b'"):
        checkpoint.load_sharded(path, on("x", "y"))


def test_replicas_that_disagree_are_named(on, tmp_path):
    arrays = {"norm": xl.device_put(np.ones(8, np.float32), on())}
    checkpoint.save_sharded(tmp_path / "ranks", arrays, split=True)
    last = max((tmp_path / "ranks").iterdir())
    last.write_bytes(last.read_bytes()[:-1] + b"\0")
    with pytest.raises(xl.Error, match=f"'norm'.*{last.name} disagree"):
        checkpoint.load_sharded(tmp_path / "ranks", on("x"))


def test_a_file_that_is_replaced_meanwhile_is_not_mixed_in(client, on, tmp_path, monkeypatch):
    """Threads share the caller's mapping of the old file, and workers refuse the new one."""
    xl.save(path := tmp_path / "a.safetensors", {"w": np.ones(4)})
    open_members = restore.open_members

    def open_then_replace(source):
        found = open_members(source)
        xl.save(path, {"w": np.zeros(2)})
        return found

    monkeypatch.setattr(restore, "open_members", open_then_replace)
    if isinstance(client._scheduler.backend, DaskBackend):
        with pytest.raises(xl.Error, match=r"on device \d: .*this is not the file"):
            checkpoint.load_sharded(path, on("x"))
    else:
        assert_holds(checkpoint.load_sharded(path, on("x")), {"w": np.ones(4)})


def test_devices_read_every_format(on, rng, tmp_path, small_bands):
    values = {"w": random_array(rng, "f32", (9, 7))}
    np.save(tmp_path / "w.npy", values["w"].astype(">f4"))
    np.savez_compressed(tmp_path / "a.npz", w=np.asfortranarray(values["w"]))
    for legacy in False, True:
        save_torch(tmp_path / f"{legacy}.pt", values, legacy=legacy)
    with serving(tmp_path) as server:
        for name in "w.npy", "a.npz", "False.pt", "True.pt":
            for source in tmp_path / name, f"{server.url}/{name}":
                assert_holds(checkpoint.load_sharded(source, on("x", "y")), values)


def test_a_failed_load_keeps_no_memory(open_client, tmp_path):
    (device, *_) = open_client(capacity=100).devices
    xl.save(path := tmp_path / "a.safetensors", {"a": np.ones(8), "b": np.ones(8)})
    with pytest.raises(xl.Error, match=r"'b'.*cannot take") as kept:
        checkpoint.load_sharded(path, device)
    assert xl.device_put(np.ones(12), device).dimensions == (12,), kept


@pytest.mark.parametrize("split", [False, True])
def test_a_failed_save_leaves_nothing(client, tmp_path, split):
    path = tmp_path / "a.safetensors"
    gap = xl.ConcreteSharding(client.devices[:1], [4], [[slice(0, 2)]])
    good = xl.device_put(np.ones(4), client.devices[0])
    refusals = {
        "no device holds": xl.device_put(np.ones(4), gap),
        "expected an xl.Array": np.ones(4),
        "client": xl.device_put(np.ones(4), xl.Client().devices[0]),
        "cannot hold s4": xl.device_put([1, 2], client.devices[0], element_type="s4"),
        "callback gave": xl.Array.from_callback("f32[4]", client.devices[0], lambda _: [1.0]),
    }
    for message, bad in refusals.items():
        with pytest.raises(xl.Error, match=message):
            checkpoint.save_sharded(path, {"good": good, "bad": bad}, split=split)
    assert not list(tmp_path.iterdir())


def test_devices_read_a_proto_but_write_none(client, tmp_path):
    xl.save(path := tmp_path / "a.pb", np.ones(4))
    assert_holds(checkpoint.load_sharded(path, client.devices[0]), {"a": np.ones(4)})
    with pytest.raises(xl.Error, match=r"must end in \.safetensors"):
        checkpoint.save_sharded(path, {"a": xl.device_put(np.ones(4), client.devices[0])})


@pytest.mark.slow
def test_no_element_passes_through_the_caller(dask, tmp_path, monkeypatch):
    x = np.arange(64.0).reshape(8, 8)
    xl.save(path := tmp_path / "a.safetensors", {"x": x})
    gathered, gather = [], dask.gather

    async def noting_gather(*arguments, **options):
        gathered.append(await gather(*arguments, **options))
        return gathered[-1]

    monkeypatch.setattr(dask, "gather", noting_gather)
    monkeypatch.setattr(dask, "scatter", scatter := mock.Mock(wraps=dask.scatter))
    with xl.Client.from_dask(dask) as client:
        columns = xl.GspmdSharding(client.devices, "{devices=[1,4]<=[4]}")
        checkpoint.save_sharded(tmp_path / "b", checkpoint.load_sharded(path, columns), split=True)
        checkpoint.save_sharded(path, checkpoint.load_sharded(tmp_path / "b", columns))
        assert sum(call.args[0].nbytes for call in scatter.call_args_list) == 0
        assert sum(getattr(value, "nbytes", 0) for value in gathered) == 0
        checkpoint.load_sharded(path, columns)["x"].to_literal()  # which does pass through
        assert sum(getattr(value, "nbytes", 0) for value in gathered) == x.nbytes
    assert_holds(safetensors.numpy.load_file(path), {"x": x})
