"""What holds on every client: each test runs on threads and on Dask's workers."""

import asyncio

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import budgets

from placements import random_sharding
from support import assert_same, dtype_of, random_array, random_layout, stored_bytes

s = np.s_


def assert_holds(array, x):
    shards = array.disassemble()
    assert [shard.sharding.devices[0] for shard in shards] == list(array.sharding.devices)
    for shard, domain in zip(shards, array.sharding.index_domains(x.shape), strict=True):
        assert shard.sharding.memory_kind == array.sharding.memory_kind
        assert bytes(shard.to_literal().data) == stored_bytes(x[(*domain, ...)], array.shape.layout)
    assert_same(array, x)


@pytest.mark.parametrize("name", ["s4", "f8e5m2", "bf16", "c64"])
@pytest.mark.slow
def test_any_sharding_and_layout_to_any_other(rng, client, name):
    for _ in range(40 if client._scheduler.backend.shares_memory else 3):
        x = random_array(rng, name, rng.integers(0, 30, rng.integers(0, 4)).tolist())
        array = xl.device_put(x, random_sharding(rng, client, x.shape))
        for _ in range(2):
            layout = random_layout(rng, x.ndim) if rng.random() < 0.5 else None
            if name == "s4" and rng.random() < 0.5:
                layout = xl.Layout(tuple(range(x.ndim)), element_size_in_bits=4)
            array = array.reshard(random_sharding(rng, client, x.shape), layout=layout)
            assert_holds(array, x)
            assert bytes(array.to_literal().data) == stored_bytes(x, array.shape.layout)
            assert array.hash() == xl.asliteral(x).hash()


def test_large_arrays_stream_on_several_threads(rng, on, as_if_large):
    x = rng.standard_normal((301, 517), np.float32)
    array = xl.device_put(x, on(("x", "y"))).reshard(on("y", "x"), element_type="bf16", layout="F")
    assert str(array.shape) == "bf16[301,517]{0,1}"
    assert_holds(array, x.astype(dtype_of("bf16")))


@pytest.mark.parametrize("spec", [("x",), (None, "y")])
def test_conversion_rounds_once_wherever_it_happens(on, spec):
    x = np.array([[1e9, -np.inf], [17.00001, 0.5]], np.float32)
    array = xl.device_put(x, on("x")).reshard(on(*spec), element_type="f8e4m3fn", saturate=True)
    assert np.asarray(array).tolist() == [[448, -448], [18, 0.5]]
    assert_same(array.reshard(on("y"), element_type="f64"), np.asarray(array).astype(np.float64))
    assert_same(xl.device_put(x, on(*spec), element_type="f8e4m3fn", saturate=True), array)


@pytest.mark.parametrize("dimensions", [(5000,), (300, 20), (9, 1100), (7, 40, 30)])
def test_the_hash_is_taken_in_bands_that_cross_shards(rng, client, dimensions, monkeypatch):
    monkeypatch.setattr(budgets, "HASHED_BAND_BYTES", 4096)
    x = random_array(rng, "f32", dimensions)
    for _ in range(15 if client._scheduler.backend.shares_memory else 2):
        array = xl.device_put(x, random_sharding(rng, client, dimensions))
        assert array.hash() == xl.asliteral(x).hash()


def test_host_data_is_taken_as_users_have_it(rng, on):
    x = random_array(rng, "s32", (10, 6))
    for given in x.T, x[::-2], x.astype(">i4"), np.broadcast_to(x[0], (3, 6)):
        assert_holds(xl.device_put(given, on("x", "y")), given.astype("=i4"))
    assert_same(xl.device_put([2**63 + 1], on(), element_type="u64"), np.uint64([2**63 + 1]))
    assert_holds(xl.Array.from_buffer(x.tobytes(), "s32[6,10]{0,1}", on("y")), x.T)


def test_each_device_makes_its_own_box(on):
    def fill(slices):
        return np.arange(35).reshape(5, 7)[slices]

    array = xl.Array.from_callback("s16[5,7]{0,1:T(2,2)}", on(("x", "y")), fill)
    assert_holds(array, np.arange(35, dtype=np.int16).reshape(5, 7))


def test_a_failure_reaches_everything_that_depends_on_it(client, on):
    def fill(slices):
        return np.ones(2) * (1 // slices[0].start)

    array = xl.Array.from_callback("f32[4]", on("x"), fill)
    later = array.reshard(on("y")).reshard(on(), element_type="f16")
    for future in array.ready, later.ready, later.copy_to_host():
        assert isinstance(future.exception(60), ZeroDivisionError)
    for read in later.to_literal, later.hash, later.block_until_ready:
        with pytest.raises(ZeroDivisionError):
            read()
    assert "failed" in repr(later)
    assert np.asarray(array.disassemble()[3]).tolist() == [0, 0]
    with pytest.raises(xl.Error, match=r"\[0:2\] has dimensions \[2\], but the callback gave"):
        xl.Array.from_callback("f32[4]", on("x"), lambda _: np.ones(3)).block_until_ready()


def test_assembling_undoes_disassembling(rng, on):
    x = random_array(rng, "bf16", (5, 6))
    shards = xl.device_put(x, on("x", "y"), layout="F").disassemble()
    assemble = xl.Array.from_single_device_arrays
    for shape, layout in ("bf16[5,6]", "{1,0}"), (xl.Shape("bf16", (5, 6), None), "{0,1}"):
        assert_holds(whole := assemble(shape, on("x", "y"), shards), x)
        assert str(whole.shape.layout) == layout
    for shape, sharding, arrays, message in [
        ("bf16[5,6]", on("x", "y"), [], "got none"),
        ("bf16[5,6]", on("x", "y"), shards[:3], "4 devices, but there are 3"),
        ("bf16[5,6]", on("x", "y"), shards[::-1], r"Device\(3\), but .* Device\(0\)"),
        ("bf16[5,6]", on("x", "y", memory_kind="pinned_host"), shards, "wants the pinned_host"),
        ("f16[5,6]", on("x", "y"), shards, "is bf16, not f16"),
        ("bf16[6,6]", on("x", "y"), shards, r"array 2 is bf16\[2,3\], but"),
        ("bf16[30]", None, shards, "1 slices"),
        ("bf16[5,6]", on("x", "y"), [whole], "on 4 devices"),
        ("bf16[5,6]", on("x", "y"), [x], "xl.Array"),
    ]:
        with pytest.raises(xl.Error, match=message):
            assemble(shape, sharding, arrays)


def test_shards_without_places_can_move_but_not_be_recut(client):
    devices = client.devices
    pieces = [xl.device_put(np.arange(n, dtype="i1"), devices[n - 2]) for n in (2, 3)]
    array = xl.Array.from_single_device_arrays("s8[5]", None, pieces)
    elsewhere = xl.ConcreteSharding.from_shard_dimensions(devices[2:], [5], [[2], [3]])
    for target in elsewhere, xl.GspmdSharding(devices[2:], "{manual}"):
        moved = array.reshard(target, element_type="f32").disassemble()
        assert [np.asarray(shard).tolist() for shard in moved] == [[0, 1], [0, 1, 2]]
    for use in array.to_literal, array.hash, lambda: array.reshard(devices[0]):
        with pytest.raises(xl.Error, match="does not say where"):
            use()


def test_only_a_replicated_array_has_a_fully_replicated_shard(on):
    shard = xl.device_put([1, 2], on(memory_kind="unpinned_host")).fully_replicated_shard()
    assert shard.sharding == xl.SingleDeviceSharding(on().devices[0], "unpinned_host")
    assert np.asarray(shard).tolist() == [1, 2]
    with pytest.raises(xl.Error, match="does not replicate"):
        xl.device_put([1, 2], on("x")).fully_replicated_shard()


@pytest.mark.parametrize("live", [0, 2, 5, 8])
def test_dynamic_shapes_are_cut_at_their_bounds(rng, on, live):
    x = random_array(rng, "f32", (live, 3))
    literal = xl.asliteral(x).to_bounded_dynamic("f32[<=8,3]")
    array = xl.device_put(literal, on(None, "y")).reshard(on("x", "y"))
    shards = array.disassemble()
    assert str(shards[2].shape) == "f32[<=4,2]{1,0}"
    assert shards[2].dimensions == (max(live - 4, 0), 2)
    array = xl.Array.from_single_device_arrays(literal.shape, array.sharding, shards)
    assert (array.dimensions, array.hash()) == ((live, 3), literal.hash())
    assert bytes(array.to_literal().data) == bytes(literal.data)
    assert_same(array, x)


def test_dynamic_shards_may_not_leave_a_hole(client):
    sharding = xl.GspmdSharding(client.devices[:2], "{devices=[2]<=[2]}")
    short = xl.asliteral([1.0]).to_bounded_dynamic("f64[<=2]")
    shards = [xl.device_put(short, device) for device in sharding.devices]
    with pytest.raises(xl.Error, match="leave a hole"):
        xl.Array.from_single_device_arrays("f64[<=4]", sharding, shards)
    opaque = xl.Array.from_single_device_arrays("f64[<=4]", None, shards)
    assert [shard.dimensions for shard in opaque.disassemble()] == [(1,), (1,)]


def test_tokens_are_allowed_and_strings_and_tuples_are_not(client, on):
    token = xl.Literal("token[]")
    array = xl.device_put(token, on()).reshard(client.devices[1]).disassemble()[0]
    assert array.to_literal() == array.copy_to_host().result(60) == token
    assert array.hash() == token.hash()
    for refused in np.array(["a"]), xl.Literal("(f32[], f32[])"):
        with pytest.raises(xl.Error):
            xl.device_put(refused, on())


def test_copying_to_the_host_with_any_strides(rng, on):
    x = random_array(rng, "c64", (5, 7))
    array = xl.device_put(x, on("x", "y"))
    backing = np.zeros((10, 21), x.dtype)
    for out in backing[::-2, 1::3], np.zeros((7, 5), ">c8").T, np.zeros((5, 7), "u1,c8")["f1"]:
        assert array.copy_to_host(out).result(60) is out
        assert_same(out.byteswap().view("=c8") if not out.dtype.isnative else out, x)
    backing[::-2, 1::3] = 0
    assert not backing.view(np.uint8).any()

    buffer = bytearray(4 * 9 + 6 * 50 + 8)
    array.copy_to_host(buffer, byte_strides=(-9, 50)).result(60)
    assert_same(np.ndarray((5, 7), x.dtype, buffer, 36, (-9, 50)), x)
    out = xl.Literal.from_buffer(bytearray(b"\xff" * 384), "c64[5,7]{0,1:T(2,2)}")
    assert bytes(array.copy_to_host(out).result(60).data) == stored_bytes(x, out.shape.layout)

    for out, strides, message in [
        (np.zeros((5, 7)), None, r"but out is f64\[5, 7\]"),
        (np.broadcast_to(x, x.shape), None, "read-only"),
        (bytes(280), (56, 8), "read-only"),
        (bytearray(279), (56, 8), "span 280 bytes"),
        (bytearray(280), (0, 8), "overlap"),
        (bytearray(280), (8,), "2 strides"),
        (bytearray(280), None, "with byte_strides"),
        (None, (56, 8), "buffer"),
    ]:
        with pytest.raises(xl.Error, match=message):
            array.copy_to_host(out, byte_strides=strides)


def test_copying_to_a_lazy_view_or_take(rng, on):
    x = random_array(rng, "s32", (3, 4))
    pool, expected = np.zeros((5, 4), x.dtype), np.zeros((5, 4), x.dtype)
    xl.device_put(x, on("x", "y")).copy_to_host(xl.lazy(pool)[[4, 1, 4], ::-1]).result(60)
    expected[[1, 4], ::-1] = x[1:]
    assert_same(pool, expected)


def test_torchs_types_and_tensors(client, on):
    torch = pytest.importorskip("torch")
    x = torch.arange(24.0).reshape(4, 6)
    array = xl.device_put(x[:, ::2], on("x"), element_type=torch.float16)
    array = array.reshard(on("y", "x"), element_type=torch.bfloat16)
    out = torch.zeros(3, 8, dtype=torch.bfloat16).T[::2]
    assert array.copy_to_host(out).result(60) is out
    assert torch.equal(out.float(), x[:, ::2])
    buffer = torch.zeros(24, dtype=torch.uint8)
    assert array.copy_to_host(buffer, byte_strides=(2, 8)).result(60) is buffer
    assert torch.equal(buffer.view(torch.bfloat16).reshape(3, 4).T, out)
    plan = xl.plan_reshard("f32[4]", *client.devices[:2], element_type=torch.float16)
    assert plan.bytes_crossing == 8
    for bad, message in (out[:1].expand(4, 3), "overlap"), (out.float(), "but out is f32"):
        with pytest.raises(xl.Error, match=message):
            array.copy_to_host(bad)


def test_length_and_negative_axes(on):
    literal = xl.asliteral(np.ones((3, 2), np.float32)).to_bounded_dynamic("f32[<=8,2]")
    array = xl.device_put(literal, on("x", "y"))
    assert len(array) == 3
    assert str(array.draw([-1])) == str(array.draw([1])) != str(array.draw([0]))
    with pytest.raises(TypeError, match="no first axis"):
        len(xl.device_put(1, on()))


def test_arrays_can_be_awaited_but_not_cancelled(on):
    async def main():
        array = xl.device_put([1, 2, 3], on("x")).reshard(on("y"))
        assert not array.ready.cancel()
        assert await array is array
        return await asyncio.wrap_future(array.copy_to_host())

    assert asyncio.run(main()) == xl.asliteral([1, 2, 3])


def test_only_device_put_crosses_clients(rng, on):
    x = random_array(rng, "f8e5m2", (6, 6))
    with xl.Client(2) as other:
        there = xl.device_put(x, on("x", "y"))
        with pytest.raises(xl.Error, match=r"has devices 0-3; xl\.device_put"):
            there.reshard(other.devices[1])
        assert_holds(xl.device_put(xl.device_put(there, other.devices[1]), on("y")), x)


@pytest.mark.parametrize("name", ["bf16", "s4", "f32"])
def test_dask_arrays_have_a_chunk_for_each_box(rng, request, client, on, name):
    arrays = pytest.importorskip("dask.array")
    is_local = client._scheduler.backend.shares_memory
    scheduler = "sync" if is_local else request.getfixturevalue("dask")
    x = random_array(rng, name, (5, 7))
    chunked = xl.device_put(x, on("y", "x"), layout="{0,1:T(2,2)}").to_dask()
    assert chunked.chunks == ((3, 2), (4, 3))
    assert_same(chunked.compute(scheduler=scheduler), x)
    by_chunks = xl.Array.from_dask(chunked.T, client)
    assert by_chunks.sharding.index_domains((7, 5))[1] == s[0:4, 3:5]
    assert_holds(by_chunks, x.T)
    assert_holds(xl.Array.from_dask(arrays.from_array(x, 2), on(("x", "y"))), x)
    with pytest.raises(xl.Error, match="12 chunks do not fit 4"):
        xl.Array.from_dask(arrays.from_array(x, 2), client)
    drawn = xl.ConcreteSharding(client.devices[:2], [5, 7], [s[:3, :], s[2:, :]])
    with pytest.raises(xl.Error, match="do not form a grid"):
        xl.device_put(x, drawn).to_dask()
