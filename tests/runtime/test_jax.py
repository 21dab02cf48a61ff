import pytest

from support import run_python

pytest.importorskip("jax")


def test_arrays_go_to_jax_and_back_shard_by_shard():
    # JAX fixes its number of devices when it starts.
    code = """
        import jax, ml_dtypes, pytest
        devices = xl.Client(8).devices
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[::-1], (2, 4)), ("x", "y"))
        x = np.arange(64).reshape(8, 8).astype(ml_dtypes.bfloat16)

        def check(ours, theirs):
            expected = {shard.device.id: shard.data for shard in theirs.addressable_shards}
            for shard in ours.disassemble():
                assert np.array_equal(shard, expected.pop(shard.sharding.devices[0].id))
            assert not expected and np.array_equal(theirs, x)

        for spec in [(), ("x",), ("y", "x"), (None, ("y", "x"))]:
            theirs = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
            check(ours := xl.Array.from_jax(theirs, devices), theirs)
            assert ours.sharding.spec == spec
            assert ours.to_jax().sharding == theirs.sharding
            assert np.array_equal(xl.device_put(theirs, devices[3]), x)
        shuffled = "{devices=[2,2,2]3,0,1,7,4,6,5,2 last_tile_dim_replicate}"
        for text in shuffled, "{maximal device=5}":
            ours = xl.device_put(x, xl.GspmdSharding(devices, text, "pinned_host"), layout="F")
            check(ours, theirs := ours.to_jax())
            assert xl.Array.from_jax(theirs, devices).sharding.memory_kind == "pinned_host"

        uneven = xl.device_put(x[:7], xl.GspmdSharding(devices, "{devices=[8,1]<=[8]}"))
        for call, message in [
            (uneven.to_jax, "unevenly"),
            (xl.device_put([0.1], devices[0]).to_jax, "jax_enable_x64"),
            (lambda: xl.Array.from_jax(theirs, devices[:2]), "only 2 devices"),
            (lambda: xl.Array.from_jax(x, devices), "jax.Array"),
        ]:
            with pytest.raises(xl.Error, match=message):
                call()
        print("done")
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES=8) == "done"


def test_a_sharding_comes_back_whole():
    code = """
        import jax, pytest
        devices, x = xl.Client(4).devices, np.ones((8, 8), np.float32)
        types = jax.sharding.AxisType
        mixed = jax.make_mesh((2, 2), ("x", "y"), (types.Auto, types.Explicit))
        explicit = jax.make_mesh((2, 2), ("x", "y"), (types.Explicit,) * 2)
        for sharding in [
            jax.NamedSharding(mixed, jax.P("y", "x"), memory_kind="pinned_host"),
            jax.NamedSharding(explicit, jax.P("x", reduced={"y"})),
            jax.NamedSharding(jax.make_mesh((1,), ("x",), (types.Explicit,)), jax.P("x")),
        ]:
            ours = xl.Array.from_jax(jax.device_put(x, sharding), devices)
            assert ours.to_jax().sharding == sharding
            moved = ours.reshard(xl.NamedSharding(ours.sharding.mesh, [None, "x"]))
            assert moved.to_jax().sharding.mesh == sharding.mesh

        partial = jax.NamedSharding(explicit, jax.P(unreduced={"x"}))
        pieces = [jax.device_put(x, device) for device in explicit.devices.flat]
        sums = jax.make_array_from_single_device_arrays(x.shape, partial, pieces)
        for call in xl.asliteral, lambda sums: xl.Array.from_jax(sums, devices):
            with pytest.raises(xl.Error, match="partial sums"):
                call(sums)
        with jax.set_mesh(explicit):
            assert np.array_equal(xl.asliteral(jax.reshard(sums, jax.P())), 2 * x)
        print("done")
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES=4) == "done"


def test_reading_sharded_arrays_leaves_no_copy_and_saving_them_makes_none(tmp_path):
    code = f"""
        import gc, jax, ml_dtypes, pytest, tracemalloc
        mesh, device = jax.make_mesh((2, 2), ("x", "y")), xl.Client().devices[0]
        x = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
        path, specs = {str(tmp_path / "a.safetensors")!r}, [("x",), ("y", "x"), (None, "y"), ()]

        def state(x):
            shardings = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in specs * 2]
            return {{str(at): jax.device_put(x, one) for at, one in enumerate(shardings)}}

        def read(arrays):
            for array in arrays.values():
                expected = x.astype(array.dtype)
                assert xl.asliteral(array).hash() == xl.asliteral(expected).hash()
                assert xl.device_put(array, device).hash() == xl.asliteral(expected).hash()

        narrow = x.astype(ml_dtypes.int4)
        xl.save(path, state(x)), read(state(x)), read(state(narrow))  # which loads the kernels
        arrays, packed = state(x), state(narrow)
        tracemalloc.start()
        xl.save(path, arrays)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
        read(arrays), read(packed), gc.collect()
        assert tracemalloc.get_traced_memory()[0] < x.nbytes / 2
        assert [np.array_equal(one, x) for one in xl.load(path).values()] == [True] * 8
        xl.save(path, state(x[:0]))
        assert xl.load(path)["1"].dimensions == (0, 512)

        with pytest.raises(xl.Error, match="sharded"):
            xl.asliteral(arrays["0"], copy=False)
        shared = np.asarray(xl.asliteral(single := jax.numpy.array(x), copy=False))
        print(shared.ctypes.data == single.unsafe_buffer_pointer())
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES=4) == "True"
