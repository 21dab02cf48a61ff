"""Pickles and torch files made without torch: ordinary, untrue, hostile, or from elsewhere."""

import io
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.formats.files.torch import pickles

from support import assert_same
from torch_files import (
    STORAGES,
    Raw,
    call,
    dense,
    dtensor,
    instance,
    name,
    opcodes,
    tensor,
    torch_bytes,
)

pytestmark = pytest.mark.usefixtures("in_empty_folder")

X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = dense("0", X)


def load(root, storage=X, **options):
    Path("in.pt").write_bytes(torch_bytes(root, {"0": storage}, **options))
    return xl.load("in.pt")


def plain(value):
    if isinstance(value, pickles.Object):
        return {key: plain(held) for key, held in value.pairs()}
    return type(value)(map(plain, value)) if isinstance(value, tuple | list) else value


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_are_what_pickle_makes(protocol):
    shared = ["é\n", 1.5]
    value = {
        "a": [shared, shared, None, True, -(2**70)],
        3: ((), (1,), (1, 2), (1, 2, 3), (0,) * 4),
    }
    value["many"] = {str(number): [number] for number in range(1500)}
    assert plain(pickles._run(io.BytesIO(pickle.dumps(value, protocol)))) == value


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (tensor("0", 6, (2, 3), (4, 1)), "reaches to byte 28, but its storage has 24"),
        (tensor("0", 6, (2, 3), (3, 1), offset=1), "reaches to byte 28"),
        (tensor("0", 6, (2, 3), (2**62, 1)), "reaches to byte"),
        (tensor("0", 6, (2, 3), (-3, 1), offset=3), "not an integer from 0"),
        (tensor("0", 6, (2, 3), (3,)), "more or fewer strides"),
        (tensor("0", 6, (1,) * 65, (1,) * 65), "at most 64 sizes"),
        (tensor("0", 6, (2**20, 2**20), (0, 0)), "the limit is 17,179,869,184"),
        (tensor("0", 6, (2**62, 2**62, 0), (0, 0, 0)), r"2\*\*63"),
        (tensor("1", 6, (2, 3), (3, 1)), "storage '[01]'"),
        (tensor("0", 7, (2, 3), (3, 1)), "pickle says 28|cut short"),
        (tensor("0", 5, (1, 3), (3, 1)), "pickle says 20|follow the last"),
        (call("torch._utils._rebuild_tensor_v2", 1), "other arguments|storage '0'"),
    ],
)
def test_a_tensor_must_lie_within_its_storage(value, message, legacy):
    with pytest.raises(xl.Error, match=f"^in.pt: .*({message})"):
        load({"w": value}, legacy=legacy)


@pytest.fixture(params=["xlarray", pytest.param("torch", marks=pytest.mark.slow)])
def read(request):
    """Read a tensor with xlarray, or with torch, which confirms the file and what is expected."""
    if request.param == "xlarray":
        return lambda value, storage: load({"w": value}, storage)["w"]
    torch = pytest.importorskip("torch")

    def read(value, storage):
        with zipfile.ZipFile(file := io.BytesIO(torch_bytes(value, {"0": storage})), "a") as zipped:
            zipped.writestr("archive/version", "3")
        file.seek(0)
        x = torch.load(file, weights_only=False).detach().resolve_conj().resolve_neg()
        data = x.view(torch.uint8).numpy()
        if x.dtype == torch.float4_e2m1fn_x2:
            return unpaired(data)
        return data.view(str(x.dtype).removeprefix("torch."))

    return read


def unpaired(pairs):
    halves = np.stack([pairs & 15, pairs >> 4], axis=-1)
    return halves.reshape(len(pairs), -1).view(ml_dtypes.float4_e2m1fn)


NEWER_TYPES = """uint16 uint32 uint64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu"""


@pytest.mark.parametrize("dtype", [*STORAGES, *NEWER_TYPES.split()])
def test_a_view_has_its_type_and_counts_in_its_elements(rng, read, dtype):
    x = rng.integers(0, 2 if dtype == "bool" else 256, (3, 48), np.uint8).view(dtype)
    count, columns = x.size if dtype in STORAGES else x.nbytes, x.shape[1]
    view = tensor("0", count, (2, columns - 1), (columns, 1), columns + 1, dtype)
    assert_same(read(view, x), x[1:, 1:])


def test_a_view_of_fp4_counts_in_pairs(rng, read):
    pairs = rng.integers(0, 256, (3, 4), np.uint8)
    view = tensor("0", 12, (2, 3), (4, 1), 5, "float4_e2m1fn_x2")
    assert_same(read(view, pairs), unpaired(pairs[1:, 1:]))


def test_only_the_operations_that_torch_put_off_are_done(read):
    z = X + np.complex64(1j)
    assert_same(read(dense("0", z, conj=True), z), z.conj())
    assert_same(read(dense("0", z, neg=True), z), -z)
    assert_same(read(dense("0", z, conj=True, neg=True), z), -z.conj())
    assert_same(read(dense("0", X, neg=True), X), -X)
    # torch writes only the flags that are set.
    assert_same(load({"w": dense("0", z, conj=False)}, z)["w"], z)


def moved(dtype):
    function = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
    return call(function, W, name(f"torch.{dtype}"), "cpu", False)


def test_a_wrapped_tensor_keeps_its_values(read):
    parameter = call("torch._utils._rebuild_parameter", W, True, {})
    noted = call("torch._utils._rebuild_parameter_with_state", W, True, {}, {"note": 1})
    inner = name("torch._utils._rebuild_parameter"), name("torch.nn.Parameter"), (W, True, {})
    subclass = call("torch._tensor._rebuild_from_type_v2", *inner, {"note": 1})
    for value in parameter, noted, subclass, moved("float32"):
        assert_same(read(value, X), X)


@pytest.mark.parametrize(
    "value",
    [
        moved("float16"),
        dense("0", X, unknown=True),
        tensor("0", 24, (2, 3), (3, 1), dtype="complex32"),
        tensor("0", 24, (2, 3), (1, 2), dtype="float4_e2m1fn_x2"),
    ],
    ids=["another type on its device", "an unknown flag", "an unknown type", "transposed pairs"],
)
def test_a_tensor_whose_values_are_not_its_elements_is_refused(value):
    Path("in.pt").write_bytes(torch_bytes({"w": W, "odd": value}, {"0": X}))
    with pytest.raises(xl.Error, match="'odd' cannot be read"):
        checkpoint.convert("in.pt", "out.safetensors")


def test_a_dense_tensor_is_loaded_in_its_own_layout():
    loaded = load({"x": W, "turned": tensor("0", 6, (3, 2), (1, 3))})
    assert bytes(loaded["turned"].data) == bytes(loaded["x"].data) == X.tobytes()
    assert_same(loaded["turned"], X.T)
    assert loaded.metadata == {"format": "pt"}


def test_a_lone_tensor_is_named_after_its_file():
    np.save("other.npy", X)
    assert list(load(W)) == ["in"]
    assert checkpoint.diff("in.pt", "other.npy") == []


def test_a_stride_that_is_never_taken_may_be_anything():
    assert_same(load({"w": tensor("0", 6, (1, 2), (2**63 - 1, 3))})["w"], X[None, :, 0])


def test_a_file_from_a_big_endian_machine():
    assert_same(load({"w": W}, X.astype(">f4"), order="big")["w"], X)


def test_a_file_from_python_2():
    state = call("collections.OrderedDict", [[Raw(b"U\x01w"), W]])
    assert_same(load(state, legacy=True)["w"], X)


def test_a_legacy_pickle_of_any_length():
    assert list(load({"notes": "x" * 300_000, "w": W}, legacy=True)) == ["w"]


def test_views_of_a_compressed_storage_in_any_order(rng):
    flat = rng.integers(0, 9, 300_000).astype(np.float32)
    starts = rng.integers(0, flat.size - 100, 50).tolist()
    views = [tensor("0", flat.size, (100,), (1,), start) for start in [*starts, flat.size - 100]]
    found = load(views, flat, compression=zipfile.ZIP_DEFLATED)
    for number, start in enumerate([*starts, flat.size - 100]):
        assert_same(found[str(number)], flat[start : start + 100])


def test_two_paths_cannot_give_one_name():
    with pytest.raises(xl.Error, match=r"both be named 'a\.0'"):
        load({"a": [W], "a.0": W})


def doubling(levels, leaf):
    """A tuple with 2**levels paths to its leaf."""
    return Raw(opcodes(leaf) + (pickle.DUP + pickle.TUPLE2) * levels)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Raw(opcodes(W) + pickle.TUPLE1 * 200_000), "nested more than 64 deep"),
        (doubling(60, ()), "repeats more than|characters"),
        ({"x" * 1_000_000: doubling(10, W)}, "more than 100,000,000 characters"),
        (Raw(b"\x8e" + (2**60).to_bytes(8, "little")), "cut short or makes no sense"),
        (Raw(b"\x82\x01"), "makes no sense"),
        (Raw(b"h\x63"), "makes no sense"),
    ],
)
def test_hostile_pickles_are_refused(value, message):
    with pytest.raises(xl.Error, match=message):
        load({"w": W, "other": value})


@pytest.mark.parametrize(
    "value",
    [
        {doubling(200, 1): 1},
        {Raw(b")" + pickle.TUPLE1 * 500_000): 1},
        call("builtins.exec", doubling(200, "code")),
        Raw(b"Nr\xff\xff\xff\x0f"),
    ],
    ids=["wide key", "deep key", "wide argument", "far memo"],
)
def test_what_would_hang_or_crash_pickle_is_inert(value):
    assert list(load({"w": W, "other": value})) == ["w"]


def test_a_pickle_s_size_is_limited(monkeypatch):
    with pytest.raises(xl.Error, match=r"the pickle would take .* the limit is 2,097,152"):
        load({"w": W, "notes": "xy" * 2**20}, compression=zipfile.ZIP_DEFLATED)
    monkeypatch.setattr(pickles, "MAX_PICKLE_BYTES", 100_000)
    for legacy in False, True:
        with pytest.raises(xl.Error, match=r"the limit.* 100,000"):
            load({"w": W, "notes": "x" * 100_000}, legacy=legacy)


@pytest.mark.parametrize(
    "shape",
    [
        {"mesh": tensor("0", 3, (2, 2), (0, 0))},
        {"_layout": instance("_MeshLayout", shape=(2, (1, 2)))},
    ],
    ids=["a tensor", "a nested shape"],
)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_meshes_of_earlier_releases_and_orders_of_shards(shape, order):
    whole, rows = np.arange(12, dtype=np.float32).reshape(4, 3), call("t.Shard", state={"dim": 0})
    Path("in").mkdir()
    for rank, place in enumerate(np.ndindex(2, 2)):
        mesh = call("torch.DeviceMesh", state=shape | {"_coordinate_on_dim": list(place)})
        own = whole[2 * place[order[0]] + place[order[1]], None]
        entries = (call("torch.ShardOrderEntry", 0, order),)
        root = {
            "w": dtensor(
                whole, dense("0", own), mesh=mesh, placements=(rows, rows), shard_order=entries
            )
        }
        Path(f"in/rank{rank}.pt").write_bytes(torch_bytes(root, {"0": own}))
    assert_same(xl.load("in")["w"], whole)
